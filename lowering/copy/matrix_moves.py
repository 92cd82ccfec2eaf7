"""Moves fragments from and to shared memory, as 8x8 matrices where the layout is made of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.layouts import WORD_BYTES, Digit, Digits, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import i32
from gemmc.lowering.core.fragments import Fragment, from_struct, run_type, struct_type
from gemmc.lowering.core.memory import SharedTile
from gemmc.lowering.core.state import State

_MATRIX_ROWS = 8


def load_fragment(
    tile: SharedTile, layout: RegisterLayout, element: ir.Type, state: State
) -> Fragment:
    run = _matrix_run(layout, tile)
    if run is None:
        run, addresses = _runs(tile, layout, state)
        type_, size = run_type(element, run), run * tile.layout.element_bytes
        return Fragment(layout, [llvm.load(type_, a, alignment=size) for a in addresses], run)
    words: list[Value] = []
    for address, count in _matrix_groups(tile, layout, run, state):
        type_ = struct_type(i32(), count) if count > 1 else i32()
        loaded = nvvm.ldmatrix(type_, address, count, *_matrix_form(tile, layout))
        words += from_struct(loaded, i32(), count) if count > 1 else [loaded]
    return Fragment(layout, [llvm.bitcast(run_type(element, run), word) for word in words], run)


def run_of(tile: SharedTile, layout: RegisterLayout) -> int:
    """The run of the fragment that `load_fragment` gives."""
    return _matrix_run(layout, tile) or layout.run_length(tile.layout.contiguous)


def store_fragment(tile: SharedTile, fragment: Fragment, state: State) -> None:
    layout = fragment.layout
    run = _matrix_run(layout, tile) if state.target.has_stmatrix else None
    if run is None:
        run, addresses = _runs(tile, layout, state)
        for address, value in zip(addresses, fragment.packed(run), strict=True):
            llvm.store(value, address, alignment=run * tile.layout.element_bytes)
        return
    words = iter([llvm.bitcast(i32(), group) for group in fragment.packed(run)])
    for address, count in _matrix_groups(tile, layout, run, state):
        nvvm.stmatrix(address, [next(words) for _ in range(count)], *_matrix_form(tile, layout))


def _runs(tile: SharedTile, layout: RegisterLayout, state: State) -> tuple[int, list[Value]]:
    """How many of a thread's registers are neighbours in memory, and where each such run lies."""
    run = layout.run_length(tile.layout.contiguous)
    cursor = tile.cursor(state.threads.origin_in(layout))
    return run, [cursor(offset) for offset in layout.offsets[::run]]


def _matrix_run(layout: RegisterLayout, tile: SharedTile) -> int | None:
    """A thread's elements in a matrix of eight 16-byte rows; None if the layout has no such."""
    along, size = layout.lane[0].dim, tile.layout.element_bytes
    run = layout.run_length(along)
    is_made_of_matrices = (
        run * size == WORD_BYTES
        and layout.lane == (Digit(4, along, run), Digit(_MATRIX_ROWS, 1 - along, 1))
        # The instructions transpose 16-bit elements only.
        and (along == tile.layout.contiguous or size == 2)
    )
    return run if is_made_of_matrices else None


def _matrix_form(tile: SharedTile, layout: RegisterLayout) -> tuple[object, ...]:
    transposed = layout.lane[0].dim != tile.layout.contiguous
    return (
        nvvm.MMALayout.col if transposed else nvvm.MMALayout.row,
        ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
        nvvm.LdStMatrixEltType.B16,
    )


def _matrix_groups(
    tile: SharedTile, layout: RegisterLayout, run: int, state: State
) -> Iterator[tuple[Value, int]]:
    """For each instruction, the row that this lane addresses and the number of matrices."""
    matrices = _leading_bits(layout.register[run > 1 :], 2)
    rows = Digit(_MATRIX_ROWS, 1 - tile.layout.contiguous, 1)
    cursor = tile.cursor(state.threads.origin_in(replace(layout, lane=(rows, *matrices))))
    count = 1 << len(matrices)
    for offset in layout.offsets[:: count * run]:
        yield cursor(offset), count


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
