"""The layout that every tile of an epilogue follows."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.hardware.atoms import TiledAtom
from gemmc.dialect.hardware.layouts import RegisterLayout
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.function_attrs import config_of
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ir.types import tile_shape
from gemmc.dialect.ops.grid_reduce import FOLLOWS
from gemmc.dialect.ops.mma import Mma


def tiled_atom(mma: Mma, function: ir.OpView) -> TiledAtom:
    return TiledAtom(mma.instruction, *tile_shape(mma.result), config_of(function).warps)


def accumulator_layout(function: ir.OpView) -> RegisterLayout | None:
    """None for a function that is no launch at the tile level."""
    if mmas := find_all(function, Mma):
        return tiled_atom(mmas[0], function).accumulator_layout
    digits = read(function, FOLLOWS)
    return RegisterLayout.parse(**digits) if digits else None
