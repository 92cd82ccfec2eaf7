"""Sets of lanes. They are Python integers, one bit a lane, because those are fast to compare."""

from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Lanes = int

WARP_SIZE = 32
ALL: Lanes = (1 << WARP_SIZE) - 1
LANE_IDS = np.arange(WARP_SIZE)


@lru_cache(maxsize=4096)
def flags(lanes: Lanes) -> Array:
    """One boolean for each lane of the warp."""
    return np.array([bool(lanes >> lane & 1) for lane in range(WARP_SIZE)])


@lru_cache(maxsize=4096)
def indices(lanes: Lanes) -> Array:
    return np.flatnonzero(flags(lanes))


def lanes_where(predicate: Array) -> Lanes:
    return _pack(predicate.tobytes())


@lru_cache(maxsize=4096)
def _pack(booleans: bytes) -> Lanes:
    return sum(1 << lane for lane, value in enumerate(booleans) if value)


def lowest(lanes: Lanes) -> int:
    return (lanes & -lanes).bit_length() - 1


def select(values: Array, lanes: Lanes) -> Array:
    """The rows of `values` that belong to `lanes`."""
    return values if lanes == ALL else values[indices(lanes)]


def expand(rows: Array, lanes: Lanes) -> Array:
    """The inverse of `select`, with zeros for the other lanes."""
    if lanes == ALL:
        return rows
    values = np.zeros((WARP_SIZE, *rows.shape[1:]), rows.dtype)
    values[indices(lanes)] = rows
    return values
