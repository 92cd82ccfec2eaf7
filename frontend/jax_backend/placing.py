"""Where a call's arrays lie on a mesh of devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec


def placed_alike(arrays: Sequence[Any]) -> list[Any]:
    """A kernel reads whole arrays; under `shard_map`, all differ by device if any does.

    JAX is told so by casts, whose own derivatives sum the gradient of what devices share.
    """
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))

    def placed(array: Any) -> Any:
        type_ = jax.typeof(array)
        if any(type_.sharding.spec):
            array = jax.sharding.reshard(array, type_.sharding.update(spec=PartitionSpec()))
        missing = tuple(sorted(axes - type_.manual_axis_type.varying, key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return list(map(placed, arrays))
