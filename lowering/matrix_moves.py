"""Moves fragments from and to shared memory, as 8x8 matrices where the layout is made of them."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import i32
from gemmc.dialect.layouts import Digit, Digits, RegisterLayout
from gemmc.lowering.fragments import Fragment, as_word, from_struct, struct_type
from gemmc.lowering.memory import SharedTile
from gemmc.lowering.state import State, position_of
from gemmc.runtime.errors import Error

_MATRIX_SIDE = 8
_PAIR = 2


def load_fragment(
    tile: SharedTile, layout: RegisterLayout, element: ir.Type, state: State
) -> Fragment:
    if not _is_made_of_matrices(layout, tile):
        raise Error("'gemm.fetch' needs a register layout that is made of 8x8 16-bit matrices")
    pair = ir.VectorType.get([_PAIR], element)
    words: list[Value] = []
    for address, count in _matrix_groups(tile, layout, state):
        type_ = struct_type(i32(), count) if count > 1 else i32()
        loaded = nvvm.ldmatrix(type_, address, count, *_matrix_form(tile, layout))
        words += from_struct(loaded, i32(), count) if count > 1 else [loaded]
    return Fragment(layout, [llvm.bitcast(pair, word) for word in words], _PAIR)


def store_fragment(tile: SharedTile, fragment: Fragment, state: State) -> None:
    layout = fragment.layout
    if state.target.has_stmatrix and _is_made_of_matrices(layout, tile):
        words = iter([as_word(pair) for pair in fragment.packed(_PAIR)])
        for address, count in _matrix_groups(tile, layout, state):
            nvvm.stmatrix(address, [next(words) for _ in range(count)], *_matrix_form(tile, layout))
        return
    run = layout.run_length(tile.layout.contiguous)
    cursor = tile.cursor(position_of(layout.lane, state.threads.lane))
    for offset, value in zip(layout.offsets[::run], fragment.packed(run), strict=True):
        llvm.store(value, cursor.address(offset), alignment=run * tile.layout.element_bytes)


def _is_made_of_matrices(layout: RegisterLayout, tile: SharedTile) -> bool:
    along = layout.register[0].dim
    return (
        tile.layout.element_bytes == 2
        and layout.run_length(along) == _PAIR
        and layout.lane == (Digit(4, along, _PAIR), Digit(_MATRIX_SIDE, 1 - along, 1))
    )


def _matrix_form(tile: SharedTile, layout: RegisterLayout) -> tuple[object, ...]:
    """The instruction transposes if a thread's pair of elements are not neighbours in memory."""
    transposed = layout.register[0].dim != tile.layout.contiguous
    return (
        nvvm.MMALayout.col if transposed else nvvm.MMALayout.row,
        ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
        nvvm.LdStMatrixEltType.B16,
    )


def _matrix_groups(
    tile: SharedTile, layout: RegisterLayout, state: State
) -> Iterator[tuple[Value, int]]:
    """For each instruction, the row that this lane addresses and the number of matrices."""
    matrices = _leading_bits(layout.register[1:], 2)
    rows = Digit(_MATRIX_SIDE, 1 - tile.layout.contiguous, 1)
    lane_row, lane_column = position_of((rows, *matrices), state.threads.lane)
    warp_row, warp_column = position_of(layout.warp, state.threads.warp)
    cursor = tile.cursor((lane_row + warp_row, lane_column + warp_column))
    count = 1 << len(matrices)
    for offset in layout.offsets[:: count * _PAIR]:
        yield cursor.address(offset), count


def _leading_bits(digits: Digits, most: int) -> Digits:
    """Up to `most` of the lowest binary digits, stopping at an odd factor."""
    bits: list[Digit] = []
    for extent, dim, stride in digits:
        while extent % 2 == 0:
            bits.append(Digit(2, dim, stride))
            extent, stride = extent // 2, stride * 2
        if extent > 1:
            break
    return tuple(bits[:most])
