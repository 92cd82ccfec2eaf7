from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, scf

from gemmc.dialect.atoms import TiledAtom
from gemmc.dialect.attributes import argument_attributes
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value, element_of
from gemmc.dialect.layouts import RegisterLayout
from gemmc.dialect.settings import config_of, target_of
from gemmc.dialect.structure import find_all, walk
from gemmc.dialect.tile_ops import FIXED, Load, Mma, Splat, Store
from gemmc.dialect.tile_types import Layout, is_tile, layout_of, tile_shape, tile_type
from gemmc.dialect.transfers import PLAIN
from gemmc.dialect.workload import DEFAULT_ALIGN
from gemmc.passes.base import Pass
from gemmc.passes.planning import resources
from gemmc.passes.rewriting import replace


@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Decides where each tile lives, and how each load and store moves it.

    Before:  %a = load %x[...] : tensor<128x64xf16>
             %c = mma %a, %b, %acc : tensor<128x256xf32>
    After:   %a = load %x[...] {via = "tma"} : tensor<128x64xf16, {contiguous = 1, swizzle = 128}>
             %c = mma %a, %b, %acc : tensor<128x256xf32, {register = "2c1 2r8 32c8", ...}>

    Operands keep the order that they have in global memory. The whole epilogue takes the layout
    that the instruction gives the accumulator, so no tile is ever converted.
    """

    name = "gemm-assign-layouts"

    def run_on_function(self, function: ir.OpView) -> None:
        mmas = find_all(function, Mma)
        if not mmas or layout_of(mmas[0].result) is not None:
            return
        target = target_of(function)
        rows, columns = tile_shape(mmas[0].result)
        tiled = TiledAtom(mmas[0].instruction, rows, columns, config_of(function).warps)
        for mma in mmas:
            for operand, tile in enumerate((mma.lhs, mma.rhs)):
                if not isinstance(load := tile.owner, Load):
                    raise mma.error("needs operands that come straight from 'gemm.load'")
                size = dtype_of_value(tile).bytes
                contiguous = load.dims[-1]
                _assign(
                    tile, resources.stage_layout(tiled, operand, tile_shape(tile), size, contiguous)
                )
                load.width = resources.access_width(_alignment(function, load.source))
                load.via = resources.load_method(target, load.width)

        _splat_constants(function)
        layout = tiled.accumulator_layout
        for op in walk(function):
            carried = op.inner_iter_args if isinstance(op, scf.ForOp) else ()
            for value in (*op.results, *carried):
                if is_tile(value) and layout_of(value) is None:
                    _assign(value, layout)
            if isinstance(op, Load) and op.via is None:
                op.width = _width(function, op.source, op.dims, layout)
                op.via = PLAIN
            elif isinstance(op, Store):
                op.width = _width(function, op.destination, op.dims, layout)
                op.via = resources.store_method(target, op.width)


def _assign(value: Value, layout: Layout) -> None:
    value.set_type(tile_type(tile_shape(value), element_of(value), layout))


def _splat_constants(function: ir.OpView) -> None:
    """Upstream folds make tensor constants, whose attribute would have to change type as well."""
    for op in find_all(function, arith.ConstantOp):
        if is_tile(op.result):
            scalar = op.attributes["value"].get_splat_value()
            with ir.InsertionPoint(op):
                value = arith.ConstantOp(scalar.type, scalar).result
                replace(op, [Splat.emit([value], [op.result.type]).result])


def _alignment(function: ir.OpView, argument: Value) -> int:
    attributes = argument_attributes(function)[ir.BlockArgument(argument).arg_number]
    return int(attributes.get("gemm.align", DEFAULT_ALIGN))


def _width(
    function: ir.OpView, memory: Value, dims: tuple[int, ...], layout: RegisterLayout
) -> int:
    """Each warp accesses its own elements, which start at multiples of its extent."""
    run = layout.warp_extent(dims[-1]) if dims and dims[-1] != FIXED else 1
    return resources.access_width(_alignment(function, memory), run * dtype_of_value(memory).bytes)
