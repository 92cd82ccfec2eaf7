"""The layout that every tile of an epilogue follows."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.atoms import TiledAtom
from gemmc.dialect.attributes import read
from gemmc.dialect.launch_ops import FOLLOWS
from gemmc.dialect.layouts import RegisterLayout
from gemmc.dialect.product_ops import Mma
from gemmc.dialect.settings import config_of
from gemmc.dialect.structure import find_all
from gemmc.dialect.tile_types import tile_shape


def tiled_atom(mma: Mma, function: ir.OpView) -> TiledAtom:
    return TiledAtom(mma.instruction, *tile_shape(mma.result), config_of(function).warps)


def accumulator_layout(function: ir.OpView) -> RegisterLayout | None:
    """None for a function that is no launch at the tile level."""
    if mmas := find_all(function, Mma):
        return tiled_atom(mmas[0], function).accumulator_layout
    digits = read(function, FOLLOWS)
    return RegisterLayout.parse(**digits) if digits else None
