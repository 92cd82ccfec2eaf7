"""Sorts a mixture's choices by expert, on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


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
