"""2:4 sparse weights: from a pruned matrix to its kept half and metadata, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gemmc.dialect.rules.axes import metadata_counts
from gemmc.frontend.weights import floats
from gemmc.frontend.weights.repacking import codes_of, packed, reinterpreted, zeros_for
from gemmc.frontend.weights.tensors import Tensors
from gemmc.runtime.arrays import library_of, view_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import (
    METADATA_DEPTH,
    METADATA_FLIP,
    METADATA_ROWS,
    SPARSE_KEPT,
    SPARSE_RUN,
    SPARSE_TYPES,
    Encoding,
    Weight,
)

FORMAT, NAMES = "2:4", ("weight", "weight_scale")
# The K of the shallowest sparse instruction.
LEAST_DEPTH = 32


def read_sparse(tensors: Tensors) -> Weight:
    """A pruned `weight`. One of 8 bits may have scales, whose shape tells what each covers."""
    if "weight_scale" in tensors:
        dense = floats.read_bytes(tensors, tuple(x for x in SPARSE_TYPES if DTYPES[x].bits == 8))
    else:
        values = tensors.take("weight", SPARSE_TYPES, {"N": None, "K": None})
        encoding = Encoding(str(tensors.type_of("weight")), (1, None), 0, has_scales=False)
        tensors.check_bits(DTYPES[encoding.element].bits)
        if tensors.options.group_size or tensors.options.block:
            raise tensors.error(
                "group_size and block describe scales, and there is no 'weight_scale'"
            )
        dense = Weight(tuple(values.shape), encoding, (values,))
    values, *scales = dense.arrays
    if dense.shape[-1] % SPARSE_RUN:
        raise tensors.error(f"K is {dense.shape[-1]}; pad it with zeros to a multiple of 4")
    if (group := dense.encoding.block[1]) and group % LEAST_DEPTH:
        raise tensors.error(
            f"a scale covers {group} of K, but a sparse instruction sums {LEAST_DEPTH} at a time; "
            "use groups of a multiple of that"
        )
    kept, nibbles = _compressed(tensors, values)
    arrays = kept, *scales, _metadata(nibbles, dense.shape)
    return replace(dense, encoding=dense.encoding._replace(sparse=True), arrays=arrays)


def _compressed(tensors: Tensors, values: Any) -> tuple[Any, Any]:
    """The kept values, and a u8 for each four. Fewer than two non-zeros keep a zero or two."""
    dtype, bits = DTYPES[view_of(values).dtype], _bits_of(values)
    magnitudes = bits & (1 << dtype.bits - 1) - 1 if dtype.kind == "float" else bits
    a, b, c, d = (magnitudes[..., i::SPARSE_RUN] != 0 for i in range(SPARSE_RUN))
    if (is_dense := a & b & (c | d) | (a | b) & c & d).any():
        flags = library_of(is_dense).to_numpy(is_dense)
        *outer, run = map(int, np.unravel_index(flags.argmax(), flags.shape))
        place = ", ".join(map(str, [*outer, f"{SPARSE_RUN * run}:{SPARSE_RUN * (run + 1)}"]))
        raise tensors.error(
            f"weight[{place}] has more than two non-zeros; prune each four elements along K to two"
        )
    # For each of the two kept elements, whether it comes from each position that it can.
    firsts = {0: a, 1: ~a & b, 2: ~(a | b)}
    seconds = {1: a & b, 2: (a | b) & c, 3: ~(a & b | (a | b) & c)}
    kept = zeros_for(bits, (*a.shape[:-1], SPARSE_KEPT * a.shape[-1]))
    nibbles = zeros_for(bits, tuple(a.shape), "u8")
    for slot, choices in enumerate((firsts, seconds)):
        for position, is_chosen in choices.items():
            kept[..., slot::SPARSE_KEPT] |= bits[..., position::SPARSE_RUN] * is_chosen
            nibbles |= reinterpreted(is_chosen, "u8") * (position << 2 * slot)
    return reinterpreted(kept, dtype.name), nibbles


def _metadata(nibbles: Any, shape: tuple[int, ...]) -> Any:
    *leading, down, words = metadata_counts(shape)
    padded = zeros_for(nibbles, (*leading, down * METADATA_ROWS, words // 2))
    padded[..., : shape[-2], : nibbles.shape[-1]] = nibbles ^ METADATA_FLIP
    # A strip has two halves of eight rows, and a row has blocks of four runs of four nibbles.
    split = padded.reshape(*leading, down, 2, 8, 2 * words // METADATA_DEPTH, 4, 4)
    ordered = split.swapaxes(-5, -3).swapaxes(-3, -2).reshape(*leading, down, 8 * words)
    metadata = zeros_for(nibbles, (*leading, down, words), "i32")
    if 0 not in metadata.shape:
        reinterpreted(metadata, "u8")[...] = packed(ordered)
    return metadata


def dense_bytes(weight: Weight) -> Any:
    """The bytes of the matrix that was compressed. Its pruned elements are all positive zeros."""
    (*leading, n, k), kept, metadata = weight.shape, _bits_of(weight.arrays[0]), weight.arrays[-1]
    down, words = metadata.shape[-2:]
    split = codes_of(metadata).reshape(*leading, down, 2 * words // METADATA_DEPTH, 8, 4, 2, 4)
    rows = split.swapaxes(-3, -2).swapaxes(-5, -3).reshape(*leading, down * METADATA_ROWS, -1)
    nibbles = rows[..., :n, : k // SPARSE_RUN] ^ METADATA_FLIP
    dense = zeros_for(kept, weight.shape)
    for slot, position in np.ndindex(SPARSE_KEPT, SPARSE_RUN):
        is_here = nibbles >> 2 * slot & 3 == position
        dense[..., position::SPARSE_RUN] |= kept[..., slot::SPARSE_KEPT] * is_here
    return reinterpreted(dense, "u8")


def _bits_of(values: Any) -> Any:
    return reinterpreted(values, "u8" if DTYPES[view_of(values).dtype].bits == 8 else "i16")
