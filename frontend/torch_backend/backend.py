"""Runs Inductor with our pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from gemmc.runtime.errors import Error

_HOOK = "post_grad_custom_pre_pass"
# Inductor pads a product's operands for cuBLAS's sake, with a copy on every call.
_DEFAULTS = {"shape_padding": False}


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What `torch.compile(backend="gemmc")` calls. The modes and options are Inductor's."""
    # Importing Inductor starts CUDA's driver, after which a process cannot fork workers.
    from torch._inductor import config, list_mode_options, list_options
    from torch._inductor.compile_fx import compile_fx

    from gemmc.frontend.torch_backend.graph_pass import FuseProducts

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
