from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.scf_builder import users_of, walk
from gemmc.dialect.ir.types import is_tile, layout_of, register_layout, tile_shape, tile_type
from gemmc.dialect.ops.group_table import FindEntry
from gemmc.dialect.ops.problem import Convert
from gemmc.dialect.ops.tile import Gather, Load, Range, Splat, Store
from gemmc.dialect.ops.tile_reduce import CtaReduce, Pick, TileReduce
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.utils.base import Pass

# They give a tile in whichever layout its type names.
_SOURCES = (Pick, TileReduce, Load, Range, Splat)


class DealBlocks(Pass):
    """Spreads the results of windows over the lanes that would each hold them all. Optional.

    Before:  %p = tile_reduce %x : #gemm.regs<{lane = "4c1 2r0 4r1", register = "2r4 8c4"}>
    After:   %p = tile_reduce %x : #gemm.regs<{lane = "4c1 2c4 4r1", register = "2r4 4c8"}>

    Two lanes then exchange one value for every two results, and all that follows is done once. A
    value that is spread back over its window stays as it is, since every lane needs it.
    """

    name = "gemm-deal-blocks"

    def run_on_function(self, function: ir.OpView) -> None:
        seen: set[Value] = set()
        for op in walk(function):
            if (
                not isinstance(op, (Pick, TileReduce))
                or op.result in seen
                or not _is_one_warps(op.result)
            ):
                continue
            family = list(depth_first([op.result], lambda tile: list(_tied_to(tile))))
            seen.update(family)
            if all(map(_can_change, family)):
                layout = register_layout(op.result).dealt()
                for tile in family:
                    tile.set_type(tile_type(tile_shape(tile), element_of(tile), layout))


def _is_one_warps(tile: Value) -> bool:
    return layout_of(tile) is not None and not register_layout(tile).warp


def _is_elementwise(op: Any) -> bool:
    if isinstance(op, ir.Block):
        return False
    return isinstance(op, (Convert, FindEntry, Gather, CtaReduce)) or op.operation.name.startswith(
        ("arith.", "math.")
    )


def _tied_to(tile: Value) -> Iterator[Value]:
    """The tiles that must have the same layout."""
    for op in filter(_is_elementwise, [tile.owner, *users_of(tile)]):
        yield from filter(is_tile, [*op.operands, *op.results])


def _can_change(tile: Value) -> bool:
    is_made = isinstance(tile.owner, _SOURCES) or _is_elementwise(tile.owner)
    return is_made and all(isinstance(op, Store) or _is_elementwise(op) for op in users_of(tile))
