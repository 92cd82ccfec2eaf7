"""Index maps compose: the work tile's with a tensor's own, and either with a lookup."""

import pytest
from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.context import create_context
from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ops.group_table import Clip, Part
from gemmc.dialect.ops.tile import FIXED, Gather, Load
from gemmc.passes.tiling.index_maps import IndexMap, Tensor

SHAPE = 64, 32
KERNEL = """
func.func @f(%x: memref<?x?xf32, strided<[?, 1]>>, %tokens: memref<?xi32, strided<[1]>>,
             %row: i32, %column: i32, %end: i32) { return }
"""


@pytest.fixture
def arguments():
    with create_context(), ir.Location.unknown():
        module = ir.Module.parse(KERNEL)
        block = module.body.operations[0].regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(block):
            yield list(block.arguments)


def test_looked_up_rows_find_their_scale_blocks(arguments):
    x, tokens, row, column, _ = arguments
    rows = Tensor(tokens, ("m",)).load({"m": IndexMap(row, ROW)}, SHAPE)
    scales = Tensor(x, ("m", "k"), (("m", 4), ("k", 128)))
    load = scales.load({"m": IndexMap(rows), "k": IndexMap(column)}, SHAPE).owner
    assert isinstance(load, Gather)
    load.check()
    blocks = load.indices[0].owner
    assert isinstance(blocks, arith.DivUIOp) and blocks.lhs == rows


@pytest.mark.parametrize("offset", [False, True])
def test_an_offset_may_lie_inside_a_scale_block(arguments, offset):
    x, _, row, column, start = arguments
    scales = Tensor(x, ("m", "k"), (("m", 128), ("k", 128)), (("m", start),) * offset)
    load = scales.load({"m": IndexMap(row, ROW), "k": IndexMap(column)}, SHAPE).owner
    assert isinstance(load, Load) and (load.dims, load.block) == ((ROW, FIXED), 128)
    assert ("granule" in load.attributes, load.indices[0] != row) == (offset, offset)


def test_a_store_to_a_part_stops_at_its_maps_end(arguments):
    x, _, row, column, end = arguments
    maps = {"m": IndexMap(row, ROW, end=end), "n": IndexMap(column, COLUMN)}
    tile = Tensor(x, ("m", "n")).load(maps, SHAPE)
    Tensor(x, ("n", "m")).part("n", 1, 2).store(tile, maps)
    (use,) = tile.uses
    clip = use.owner.operands[1].owner
    assert isinstance(clip, Clip) and (clip.dim, clip.end) == (1, end)
    assert isinstance(part := clip.source.owner, Part) and (part.dim, part.part) == (0, 1)
