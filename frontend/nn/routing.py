"""Sorts a mixture's choices by expert, on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmc.frontend.jit.function import jit
from gemmc.frontend.tracing.functions import iota, where
from gemmc.frontend.tracing.trace import without_product

# The work of counting grows with the square of the choices.
_MOST_COUNTED = 1024


class Routing(NamedTuple):
    """One row for each token's each choice, in groups by expert.

    A group stops at its entry of `ends`. A row has the `choice` of that number, which is `token`'s.
    `place` is `[T, top]`, and holds each choice's row.
    """

    ends: Any
    choice: Any
    token: Any
    place: Any


def route(expert_ids: Any, count: int) -> Routing:
    """A choice of no expert follows the last group. Nothing here waits for the device."""
    # Inductor fuses a sort's launches by itself, and a test of the size would split its graphs.
    is_eager = expert_ids.is_cuda and not torch.compiler.is_compiling()
    is_few = is_eager and 0 < expert_ids.numel() <= _MOST_COUNTED
    return (by_counting if is_few else by_sorting)(expert_ids, count)


def by_counting(expert_ids: Any, count: int) -> Routing:
    """Compares every choice with every other, in three launches where sorting takes about ten."""
    ids = expert_ids.contiguous().view(-1)
    spread = ids[:, None], ids.expand(len(ids), -1), ids.expand(count, -1)
    ends, choice, token, place = _counted(*spread, count, expert_ids.shape[1])
    return Routing(ends, choice, token, place.view(expert_ids.shape))


@jit
@without_product
def _counted(own: Any, others: Any, for_experts: Any, count: Any, top: Any) -> tuple[Any, ...]:
    """`own` is the ids as a column. The next two repeat them in a row for each choice or expert."""
    row, column = iota(others, 0), iota(others, 1)
    mine, theirs = (where((ids >= 0) & (ids < count), ids, count) for ids in (own, others))
    place = ((theirs < mine) | ((theirs == mine) & (column < row))).sum(1)
    ends = ((for_experts >= 0) & (for_experts <= iota(for_experts, 0))).sum(1)
    choice = where(place[None, :] == row, column, 0).max(1)
    return ends.astype("i32"), choice.astype("i64"), (choice // top).astype("i64"), place


def by_sorting(expert_ids: Any, count: int) -> Routing:
    # A radix sort takes a pass for each byte of its keys.
    key_type = torch.int16 if count < 2**15 else torch.int32
    keys = expert_ids.reshape(-1).long().clamp(-1, count).remainder(count + 1).to(key_type)
    chosen, choice = keys.sort(stable=True)
    experts = torch.arange(count, dtype=key_type, device=keys.device)
    ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)
    rows = torch.arange(len(choice), device=keys.device)
    place = torch.empty_like(choice).scatter_(0, choice, rows).view(expert_ids.shape)
    return Routing(ends, choice, choice // max(expert_ids.shape[1], 1), place)


def around(products: Callable[[Any, Any], Any], x: Any, weights: Any, routing: Routing) -> Any:
    """The layer, for `products` that take sorted rows and `ends`. PyTorch gathers and combines."""
    y = products(x[routing.token], routing.ends)[routing.place]
    weights = torch.where(routing.place < routing.ends[-1], weights, 0)
    return (y * weights[..., None]).sum(1).to(x.dtype)
