"""Tells PyTorch's plain eager mode from those that trace or transform, without importing it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


# As `torch.compiler.assume_constant_result` marks it. Dynamo would otherwise walk `sys.modules`,
# and fail when an import changes that meanwhile.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def torch_if_imported() -> Any:
    """The module, or None. Dynamo can trace this."""
    if not _has_torch():
        return None
    import torch

    return torch


def eager(function: F) -> F:
    """Inside a compiled model, a call breaks the graph and runs as it does outside."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (torch := torch_if_imported()) and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def is_intercepted(torch: Any = None) -> bool:
    """Whether something sees each of PyTorch's ops now, and would miss a bare launch.

    That is a dispatch mode, such as `make_fx`'s, a transform of `torch.func`, or `torch.jit.trace`.
    A caller in a hurry passes the module.
    """
    if not (torch := torch or torch_if_imported()):
        return False
    state = torch._C
    if state._are_functorch_transforms_active() or state._is_tracing():
        return True
    # While a mode runs an op, it is off the stack or its key is excluded.
    if state._len_torch_dispatch_stack():
        key = state.DispatchKey.Python
    elif not state._dispatch_tls_is_dispatch_key_included(key := state.DispatchKey.PreDispatch):
        return False
    return not state._dispatch_tls_is_dispatch_key_excluded(key)


def records_gradient(*values: Any) -> bool:
    """Whether autograd would record an op on these, which need not be tensors. Dynamo traces it."""
    if (torch := torch_if_imported()) is None or not torch.is_grad_enabled():
        return False
    return any([isinstance(x, torch.Tensor) and x.requires_grad for x in values])  # noqa: C419


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    forward_ad = sys.modules.get("torch.autograd.forward_ad")
    return forward_ad is not None and forward_ad._current_level >= 0
