"""Rewrites `gemmc.run` for Inductor's C++ wrapper, under any backend that runs Inductor.

That wrapper puts a string between quotes without escaping it, takes a list of one tensor for the
tensor itself, and in PyTorch 2.11 has no optional lists. So the program is percent-encoded, a
single result comes bare, and the numbers are always given.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch.fx import Node

from gemmc.frontend.torch_backend.aten.nodes import arguments
from gemmc.frontend.torch_backend.op import RUN, TAGS, before_tracing

_library = torch.library.Library("gemmc", "FRAGMENT")
_decoded = functools.cache(unquote)


def _define(name: str, returns: str, pick: Callable[[list[Any]], Any]) -> Any:
    def run(text: str, *operands: Any) -> Any:
        return pick(RUN(_decoded(text), *operands))

    _library.define(
        f"{name}(str program, Tensor[] tensors, Scalar[] numbers) -> {returns}", tags=TAGS
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmc::{name}", run, lib=_library)
    return getattr(torch.ops.gemmc, name).default


_RUN_ONE = _define("run_one", "Tensor", lambda results: results[0])
_RUN_SEVERAL = _define("run_several", "Tensor[]", list)


def rewrite(call: Node) -> None:
    """Before:  `run(text, tensors)[0]`.  After:  `run_one(quoted, tensors, [])`."""
    text, tensors, numbers = arguments(call).values()
    call.args, call.kwargs = (quote(text), tensors, numbers or []), {}
    call.target = _RUN_SEVERAL
    if len(call.meta["val"]) == 1:
        call.target, call.meta["val"] = _RUN_ONE, call.meta["val"][0]
        for item in list(call.users):
            item.replace_all_uses_with(call)
            call.graph.erase_node(item)


def _register_pattern() -> None:
    """Our backend rewrites its graphs itself. This reaches a jitted call under the others."""
    from torch._inductor import config, pattern_matcher
    from torch._inductor.fx_passes.post_grad import pass_patterns

    pattern_matcher.register_graph_pattern(
        pattern_matcher.CallFunctionVarArgs(RUN, users=pattern_matcher.MULTIPLE),
        extra_check=lambda match: config.cpp_wrapper,
        pass_dict=pass_patterns[0],
    )(lambda match, *args, **kwargs: rewrite(match.output_node()))


before_tracing.append(_register_pattern)
