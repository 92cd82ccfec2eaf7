"""Moves rows from tokens to their experts and back, with gradients that are gathers too.

A gather's gradient adds rows up by index. A routing holds each index's inverse, so here that is
another gather and a sum in a fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmc.frontend.jit.function import jit
from gemmc.frontend.nn.routing import Routing
from gemmc.frontend.tracing.trace import without_product


def dispatched(x: Any, routing: Routing) -> Any:
    """Each sorted row's token."""
    return _gather(x, routing.token, routing.place)


def combined(rows: Any, routing: Routing) -> Any:
    """The sum of each token's rows."""
    return _gather(rows, routing.place, routing.token)


@jit
@without_product
def routed_rows(x: Any, index: Any) -> Any:
    return x[index] if index.ndim == 1 else x[index].sum(1).astype(x.dtype)


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "gemmc::routed_rows",
    mutates_args=(),
    schema="(Tensor x, Tensor index, Tensor inverse) -> Tensor",
)
def _gather(x: Any, index: Any, inverse: Any) -> Any:
    return routed_rows(x, index)


def _fake(x: Any, index: Any, inverse: Any) -> Any:
    return x.new_empty(index.shape[0], x.shape[1])


def _save_indices(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:])


def _gather_back(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
    index, inverse = ctx.saved_tensors
    return _gather(cotangent, inverse, index), None, None


_gather.register_fake(_fake)
_gather.register_autograd(_gather_back, setup_context=_save_indices)
