"""NF4 as bitsandbytes stores it: the whole matrix as one run of codes, in blocks with a scale."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from gemmc.dialect.rules.axes import count_blocks
from gemmc.dialect.rules.operands import K_BLOCK_MULTIPLE
from gemmc.frontend.weights.repacking import (
    broadcast_copy,
    column_major_copy,
    loaded_nibbles,
    reinterpreted,
    row_major_copy,
)
from gemmc.frontend.weights.tensors import SCALE_TYPES, Tensors
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import Encoding, Weight

STATE, SCALES, TABLE = "weight.quant_state.bitsandbytes__nf4", "weight.absmax", "weight.quant_map"
_OUTER_SCALES, _OUTER_TABLE = "weight.nested_absmax", "weight.nested_quant_map"
NAMES = ("weight", SCALES, TABLE, _OUTER_SCALES, _OUTER_TABLE, STATE)


def read_nf4(tensors: Tensors) -> Weight:
    tensors.check_bits(4)
    # For FSDP's sake, the bytes may be viewed as floats.
    stored = tensors.take("weight", ("u8", *SCALE_TYPES), {"bytes": None, "1": 1})
    if tensors.leading:
        raise tensors.error("'weight' has leading axes, but this format has no stacks")
    (n, k), block, nesting = _state(tensors)
    pairs = reinterpreted(stored.reshape(-1), "u8")
    if 2 * len(pairs) != n * k:
        raise tensors.error(f"'weight' has {len(pairs)} bytes; expected {n} x {k} / 2")
    if tensors.numbers(TABLE, ("f32",)).tolist() != list(DTYPES["nf4"].table):
        raise tensors.error(f"'{TABLE}' is not NF4's table, and no other is supported")
    # Blocks run on from one row into the next, so a row is cut where any of them may end.
    if (group := math.gcd(k, block)) % K_BLOCK_MULTIPLE:
        raise tensors.error(
            f"K = {k} and the blocks of {block} must both be multiples of {K_BLOCK_MULTIPLE}"
        )
    tensors.check_block(1, group)
    blocks = {"blocks": (count := count_blocks(n * k, block))}
    if nesting:
        size, offset = nesting
        codes = row_major_copy(tensors.take(SCALES, ("u8",), blocks), "i32")
        table = tensors.take(_OUTER_TABLE, ("f32",), {"256": 256})
        outer = tensors.take(_OUTER_SCALES, ("f32",), {"outer blocks": count_blocks(count, size)})
        scales = table[codes] * _repeated(outer, size)[:count] + offset
    else:
        scales = tensors.take(SCALES, ("f32",), blocks)
    scales = _repeated(scales, block // group)[: n * k // group].reshape(n, k // group)
    values, in_runs = loaded_nibbles(swapped(pairs).reshape(n, k // 2), "nf4")
    encoding = Encoding("nf4", (1, group), 0, in_runs)
    return Weight((n, k), encoding, (values, column_major_copy(scales)))


def _state(tensors: Tensors) -> tuple[tuple[int, int], int, tuple[int, float] | None]:
    """The shape, the block size, and for scales that are quantised their block size and offset."""
    text = tensors.numbers(STATE, ("u8",)).tobytes()
    try:
        state = json.loads(text)
        (n, k), block, nesting = state["shape"], state["blocksize"], None
        if "nested_blocksize" in state:
            nesting = state["nested_blocksize"], float(state["nested_offset"])
        sizes = (n, k, block, nesting[0] if nesting else 1)
        if state["quant_type"] == "nf4" and all(type(size) is int and size > 0 for size in sizes):
            return (n, k), block, nesting
    except (ValueError, TypeError, KeyError):
        pass
    raise tensors.error(f"'{STATE}' does not describe a matrix of nf4: {text[:200]!r}")


def _repeated(vector: Any, count: int) -> Any:
    return broadcast_copy(vector[:, None], (len(vector), count)).reshape(-1)


def swapped(pairs: Any) -> Any:
    """bitsandbytes puts the first of two codes in the upper nibble."""
    return pairs >> 4 | pairs << 4


def state_of(shape: tuple[int, ...], block: int, like: bytes) -> np.ndarray[Any, Any]:
    """A state without nesting, which otherwise is `like` another."""
    kept = {key: value for key, value in json.loads(like).items() if not key.startswith("nested")}
    text = json.dumps(kept | {"shape": shape, "blocksize": block})
    return np.frombuffer(text.encode(), np.uint8).copy()
