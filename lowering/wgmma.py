"""`wgmma`: each warpgroup starts a product of operands that stay in shared memory."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.atoms import Atom
from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import CHUNK_BYTES, COLUMN, ROW, SWIZZLE_ROWS, Point
from gemmc.lowering import inline_ptx
from gemmc.lowering.fragments import Fragment, from_struct, to_struct
from gemmc.lowering.memory import SharedTile
from gemmc.lowering.state import State, position_of

# A descriptor holds byte counts in units of 16, in fields of 14 bits at these positions.
_LEADING_OFFSET, _STRIDE_OFFSET, _SWIZZLE_MODE = 16, 32, 62
_FIELD_MASK = 0x3FFF
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3, 16: 0}


def start(
    atom: Atom, lhs: SharedTile, rhs: SharedTile, accumulator: Fragment, depth: int, state: State
) -> Fragment:
    """Commits one group, which covers `depth` of K."""
    layout = accumulator.layout
    # The warps of a warpgroup address its operands alike, from the first one's origin.
    row, column = position_of(layout.warp[1:], state.threads.warp // atom.warps)
    lhs_descriptor = _Descriptor(lhs, (row, Int(0)), k_dim=COLUMN)
    rhs_descriptor = _Descriptor(rhs, (Int(0), column), k_dim=ROW)
    columns = layout.warp_extent(COLUMN)
    count = len(atom.accumulator_layout.offsets) * columns // atom.n
    shape = ir.Attribute.parse(f"#nvvm.shape<m = {atom.m}, n = {columns}, k = {atom.k}>")
    registers = accumulator.elements()
    sums = {
        layout.offsets[first][ROW]: to_struct(registers[first : first + count])
        for first in range(0, len(registers), count)
    }

    nvvm.wgmma_fence_aligned()
    for k in range(0, depth, atom.k):
        for first_row, total in sums.items():
            sums[first_row] = nvvm.wgmma_mma_async(
                total.type,
                total,
                lhs_descriptor.at((first_row, k)),
                rhs_descriptor.at((k, 0)),
                shape,
                nvvm.WGMMATypes[atom.lhs],
                nvvm.WGMMATypes[atom.rhs],
                nvvm.WGMMATypes[atom.accumulator],
                nvvm.WGMMAScaleOut.one,
                nvvm.WGMMAScaleIn.one,
                nvvm.WGMMAScaleIn.one,
                nvvm.MMALayout.row if lhs_descriptor.is_k_major else nvvm.MMALayout.col,
                nvvm.MMALayout.col if rhs_descriptor.is_k_major else nvvm.MMALayout.row,
            )
    nvvm.wgmma_commit_group_sync_aligned()
    element = registers[0].type
    return Fragment(
        layout, [r for total in sums.values() for r in from_struct(total, element, count)]
    )


def wait(accumulator: Fragment, pending: int) -> Fragment:
    nvvm.wgmma_wait_group_sync_aligned(pending)
    if pending:
        return accumulator
    return Fragment(accumulator.layout, [inline_ptx.pin(r) for r in accumulator.elements()])


class _Descriptor:
    """Describes the part of a shared tile from `position` on. The hardware does the swizzling."""

    def __init__(self, tile: SharedTile, position: tuple[Int, Int], k_dim: int) -> None:
        layout = tile.layout
        self._tile = tile
        self.is_k_major = layout.contiguous == k_dim
        # One offset leads to the next panel, and the other to the next eight rows of this one.
        leading, stride = layout.panel_bytes, SWIZZLE_ROWS * layout.swizzle
        if layout.swizzle == CHUNK_BYTES and not self.is_k_major:
            leading, stride = stride, leading
        fields = (
            leading // CHUNK_BYTES << _LEADING_OFFSET
            | stride // CHUNK_BYTES << _STRIDE_OFFSET
            | _SWIZZLE_MODES[layout.swizzle] << _SWIZZLE_MODE
        )
        address = Int(llvm.ptrtoint(i32(), tile.shared)) + tile.offset
        address += tile.unswizzled_offset(position)
        self._first = (address // CHUNK_BYTES & _FIELD_MASK).wide() | fields

    def at(self, distance: Point) -> Value:
        row, column = self._tile.origin
        offset = self._tile.layout.unswizzled_offset(
            (row + distance[ROW], column + distance[COLUMN])
        )
        return (self._first + offset // CHUNK_BYTES).value
