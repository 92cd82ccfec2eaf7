"""Runs Inductor with our pass, which sees the ATen ops of the forward and the backward graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch._inductor import config, custom_graph_pass, list_mode_options, list_options
from torch._inductor.compile_fx import compile_fx

from gemmc.frontend.cache import disk
from gemmc.frontend.torch_backend import cpp_wrapper, in_place, op, report
from gemmc.frontend.torch_backend.fusion import fuse_products
from gemmc.runtime.errors import Error

_HOOK = "post_grad_custom_pre_pass"
# Inductor pads a product's operands for cuBLAS's sake, with a copy on every call.
_DEFAULTS = {"shape_padding": False}
# Inductor tells a pass of this class whether its graph is for inference. PyTorch 2.11 has none.
_Pass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass
)


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What `torch.compile(backend="gemmc")` calls. The modes and options are Inductor's."""
    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    if unknown := given.keys() - list_options():
        raise Error(
            f"torch.compile's options are Inductor's, and it has no {min(unknown)!r}; "
            "torch._inductor.list_options() lists them"
        )
    patches = _DEFAULTS | list_mode_options(mode or "default") | given
    patches[_HOOK] = FuseProducts(patches.get(_HOOK, getattr(config, _HOOK)))
    return compile_fx(module, inputs, config_patches=patches)


def _reset() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


# `torch.compiler.reset` calls this, to free the CUDA graphs of `mode="reduce-overhead"`.
compile_graph.reset = _reset  # type: ignore[attr-defined]


class FuseProducts(_Pass):  # type: ignore[misc]
    """Inductor has one slot for such a pass, so this first runs whatever was there."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = (
            list(earlier) if isinstance(earlier, Sequence) else [earlier] * bool(earlier)
        )

    def __call__(self, graph: fx.Graph, **context: bool) -> None:
        for each in self._earlier:
            each(graph, **(context if isinstance(each, _Pass) else {}))
        report.add(fuse_products(graph))
        if config.cpp_wrapper:
            for call in graph.find_nodes(op="call_function", target=op.RUN):
                cpp_wrapper.rewrite(call)
        else:
            in_place.remove_copies(graph)

    def uuid(self) -> str | None:
        """Part of the key of Inductor's caches. None bypasses them: a hit would skip the pass."""
        earlier = [each.uuid() if hasattr(each, "uuid") else None for each in self._earlier]
        if report.is_wanted() or None in earlier:
            return None
        return disk.entry_name("pass", earlier)
