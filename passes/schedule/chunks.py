"""Makes a launch visit one band of tiles at a time, so that bands can share their slots."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import config_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ops.grid_reduce import Chunk
from gemmc.dialect.ops.tile import ForEachTile
from gemmc.passes.utils.rewriting import Cloner, replace, replace_other_uses


def hoist_bands(function: ir.OpView) -> None:
    """Leaves one for each axis, ahead of the loop. A cluster's tiles then lie in one band."""
    (tiles,) = find_all(function, ForEachTile)
    spans = [
        1,
        *(n * size for n, size in zip(config_of(function).cluster, tiles.tile, strict=True)),
    ]
    hoisted: dict[int, Chunk] = {}
    for band in find_all(tiles, Chunk):
        if band.axis not in hoisted:
            with ir.InsertionPoint(tiles):
                hoisted[band.axis] = Cloner({}, tiles.body).clone(band)
            hoisted[band.axis].unit = spans[band.axis] // band.size
        replace(band, list(hoisted[band.axis].results))


def visit_bands(launch: ir.OpView, axes: tuple[int, ...]) -> None:
    """Narrows the loop over tiles to the current band, along those of `axes` that have bands."""
    (tiles,) = find_all(launch, ForEachTile)
    for band in (op for op in find_all(launch, Chunk) if op.axis in axes):
        with ir.InsertionPoint(tiles):
            start = Int(band.first) * band.size
            left = Int(tiles.operands[band.axis]) - start
            tiles.operands[band.axis] = (Int(band.width) * band.size).min(left).value
        index: Value = tiles.body.arguments[band.axis]
        with ir.InsertionPoint.at_block_begin(tiles.body):
            replace_other_uses(index, (Int(index) + start).value)
