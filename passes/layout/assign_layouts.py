from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from mlir import ir
from mlir.dialects import arith, scf

from gemmc.dialect.hardware.atoms import A_SCALES, METADATA, REGISTERS, SHARED, TiledAtom
from gemmc.dialect.hardware.copy_kinds import PLAIN, TMA, access_width
from gemmc.dialect.hardware.layouts import (
    CELL_BYTES,
    RegisterLayout,
    SharedLayout,
    layout_in_shared,
)
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.function_attrs import plan_of, target_of
from gemmc.dialect.ir.scf_builder import find_all, walk
from gemmc.dialect.ir.types import (
    Layout,
    alignment_of,
    is_tile,
    layout_of,
    register_layout,
    tile_shape,
    tile_type,
)
from gemmc.dialect.ops.mma import Extract, Mma, Scaled, Sparse, Unpack, UnpackInterleaved
from gemmc.dialect.ops.tile import FIXED, Load, Splat, Store
from gemmc.dialect.plan.kernel_plan import OperandCopy
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import (
    accumulator_layout,
    load_behind,
    tiled_atom,
)
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import METADATA_WORDS


class AssignLayouts(Pass):
    """Gives each tile its layout, and each load and store the way in which it moves.

    Before:  %a = load %x[...] : tensor<128x64xf16>
             %c = mma (extract %a), %b, %acc : tensor<128x256xf32>
    After:   %a = load %x[...] {via = "tma"} : tensor<128x64xf16, #smem>
             %c = mma (extract %a), %b, %acc : tensor<128x256xf32, #regs>

    Operands are copied as the plan says, in the order that they have in global memory. From its
    extract on, an operand's chain takes the layout that the instruction wants, and all else the one
    that it gives the accumulator. A tile with one element for each window takes that layout,
    coarsened. So no tile is ever converted from one layout to another.
    """

    name = "gemm-assign-layouts"

    def run_on_function(self, function: ir.OpView) -> None:
        layout, mmas = accumulator_layout(function), find_all(function, Mma)
        tiles = (value for op in walk(function) for value in op.results if is_tile(value))
        if layout is None or all(map(layout_of, tiles)):
            return
        target = target_of(function)
        _splat_constants(function)
        if mmas:
            _assign_operands(mmas, function)

        for op in walk(function):
            carried = op.inner_iter_args if isinstance(op, scf.ForOp) else ()
            for value in (*op.results, *carried):
                if is_tile(value) and layout_of(value) is None:
                    _assign(value, _following(layout, value))
            if isinstance(op, Load) and op.via is None:
                _choose_register_load(op)
            elif isinstance(op, Store):
                op.width = _width(op.destination, op.dims, register_layout(op.tile))
                op.via = TMA if target.has_tma and op.width == CELL_BYTES else PLAIN


def _assign_operands(mmas: list[Mma], function: ir.OpView) -> None:
    plan = plan_of(function)
    for side, mma in itertools.product((0, 1), mmas):
        tile = (mma.lhs, mma.rhs)[side]
        layouts = _OperandLayouts(tiled_atom(mma, function), side, plan.copy(side))
        layouts.assign_operand(tile, mma)
        if isinstance(tile.owner, Scaled):
            layouts.assign_scales(tile.owner.scales, plan.copy(2 + side), mma)
        elif isinstance(tile.owner, Sparse):
            layouts.assign_metadata(tile.owner.metadata, plan.copy(2))


@dataclass(frozen=True)
class _OperandLayouts:
    tiled: TiledAtom
    side: int
    copy: OperandCopy

    def assign_operand(self, tile: Value, mma: Mma) -> None:
        atom, k_dim, op = self.tiled.atom, 1 - self.side, tile.owner
        if isinstance(op, Scaled | Sparse):
            self.assign_operand(op.tile, mma)
            tile.set_type(op.tile.type)
            return
        if atom.reads(self.side, SHARED) and isinstance(op, Extract):
            stage = self._stage(op)
            if atom.operands[self.side].is_read_in_place(stage.contiguous == k_dim):
                _assign(tile, stage)
                return
        if not atom.reads(self.side, REGISTERS):
            name = ("left", "right")[self.side]
            raise mma.error(f"needs its {name} operand straight from a load that it can read")
        count = tile_shape(tile)[k_dim] * atom.sparsity(self.side) // atom.stored_k
        self._assign_chain(tile, self.tiled.operand_layout(self.side, count))

    def assign_scales(self, scales: Value, copy: OperandCopy, mma: Mma) -> None:
        """Those that go on to tensor memory stay in their stage for now."""
        if not isinstance(scales.owner, Extract):
            raise mma.error("needs its block scales straight from a load")
        layout: Layout = replace(self, copy=copy)._stage(scales.owner)
        if (atom := self.tiled.atom).reads(A_SCALES + self.side, REGISTERS):
            count = tile_shape(scales)[1 - self.side] // atom.scales_per_row
            layout = self.tiled.operand_layout(A_SCALES + self.side, count)
        _assign(scales, layout)

    def assign_metadata(self, words: Value, copy: OperandCopy) -> None:
        layout = self.tiled.operand_layout(METADATA, tile_shape(words)[1] // METADATA_WORDS)
        replace(self, copy=copy)._assign_chain(words, layout)

    def _assign_chain(self, tile: Value, layout: RegisterLayout) -> None:
        if layout_of(tile) is not None:
            return
        _assign(tile, layout)
        op: Any = tile.owner
        if isinstance(op, Extract):
            self._stage(op)
        elif isinstance(op, UnpackInterleaved):
            self._assign_chain(op.source, layout.interleaved(op.dim))
        elif isinstance(op, Unpack):
            self._assign_chain(op.source, layout.packed(op.dim, DTYPES[op.packed].per_byte))
        else:
            for operand in filter(is_tile, op.operands):
                self._assign_chain(operand, layout)

    def _stage(self, extract: Extract) -> SharedLayout:
        """Puts the tile that is being sliced into shared memory."""
        tile, load = extract.source, load_behind(extract)
        size, copy = dtype_of_value(tile).bytes, self.copy
        layout = layout_in_shared(tile_shape(tile), size, load.dims[-1], copy.swizzle)
        _assign(tile, layout)
        load.via, load.width = copy.via, copy.width
        if tile != load.result:
            # The bytes pass through the copying threads' registers, and only mark the order here.
            _assign(load.result, SharedLayout.widest(tile_shape(load.result), 1, load.dims[-1]))
        return layout


def _following(layout: RegisterLayout, tile: Value) -> RegisterLayout:
    """The tile's layout. A smaller one has an element for each window of the accumulator."""
    window = (layout.shape[0] // tile_shape(tile)[0], layout.shape[1] // tile_shape(tile)[1])
    if 0 in window or not layout.has_windows(window):
        raise LocatedError(
            tile.location,
            f"a tile of {list(tile_shape(tile))} cannot follow an accumulator of "
            f"{list(layout.shape)}, whose layout has no windows that large",
        )
    return layout.coarsened(window)


def _assign(value: Value, layout: Layout) -> None:
    value.set_type(tile_type(tile_shape(value), element_of(value), layout))


def _splat_constants(function: ir.OpView) -> None:
    """Gives each user of a tensor constant its own splat, as they may need different layouts."""
    for op in find_all(function, arith.ConstantOp):
        if is_tile(op.result):
            scalar = op.attributes["value"].get_splat_value()
            for use in list(op.result.uses):
                with ir.InsertionPoint(use.owner):
                    value = arith.ConstantOp(scalar.type, scalar).result
                    splat = Splat.emit([value], [op.result.type])
                use.owner.operands[use.operand_number] = splat.result
            op.erase()


def _choose_register_load(load: Load) -> None:
    layout = register_layout(load.result)
    load.via = PLAIN
    load.width = _width(load.source, load.dims if load.block == 1 else (), layout)
    if load.dims and load.dims[-1] != FIXED and (period := load.period[load.dims[-1]]):
        load.width = min(load.width, period * dtype_of_value(load.result).bytes)
    if load.block > 1 and "granule" not in load.attributes:
        load.granule = math.gcd(load.block, layout.warp_extent(max(load.dims)))


def _width(memory: Value, dims: tuple[int, ...], layout: RegisterLayout) -> int:
    """The bytes of one access. A warp's elements start at multiples of its extent."""
    run = layout.warp_extent(dims[-1]) if dims and dims[-1] != FIXED else 1
    return access_width(alignment_of(memory), run * dtype_of_value(memory).bytes)
