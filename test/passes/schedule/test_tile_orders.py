"""A triangle's order takes each tile that it needs once, and the cost model counts as many."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ops.tile import LOWER, UPPER
from gemmc.passes.planning.analytic import _in_triangle
from gemmc.passes.schedule.tile_orders import Triangle


@pytest.fixture(autouse=True)
def _conditions_fold_too(monkeypatch):
    monkeypatch.setattr(Int, "__lt__", lambda a, b: a.term < b.term)
    monkeypatch.setattr(Int, "equals", lambda a, b: a.term == b)
    monkeypatch.setattr(Int, "where", lambda a, is_a, b: a if is_a else b)


def places(size, shape, side=LOWER, raster=3):
    order = Triangle(*(Int(-(-size // extent)) for extent in shape), shape, side)
    numbers = range(order.count.term)
    return [tuple(x.term for x in order.place(Int(tile), Int(raster))) for tile in numbers]


@pytest.mark.parametrize("side", [LOWER, UPPER])
@pytest.mark.parametrize("shape", [(2, 2), (2, 4), (4, 2), (1, 4), (6, 2), (2, 3), (5, 2)])
def test_each_tile_is_taken_once(shape, side):
    for size in range(20):
        found, counts = places(size, shape, side), [-(-size // extent) for extent in shape]
        inside = (np.tril_indices if side == LOWER else np.triu_indices)(size)
        needed = {
            (row // shape[0], column // shape[1]) for row, column in zip(*inside, strict=True)
        }
        assert len(found) == len({*found})
        assert needed <= {*found} <= {*itertools.product(*map(range, counts))}
        assert max(shape) % min(shape) or needed == {*found}
        if side == LOWER:
            tile = SimpleNamespace(m=shape[0], n=shape[1])
            assert _in_triangle(tile, *counts) == len(found)


@pytest.mark.parametrize("side", [LOWER, UPPER])
def test_neighbours_share_their_columns_on_either_side(side):
    pairs = list(itertools.pairwise(places(8192, (64, 256), side, raster=8)))
    assert np.mean([first[1] == second[1] for first, second in pairs]) > 0.8


def test_a_wave_reads_few_operands():
    # At best, 132 tiles of 128x256 read 4,160 rows of the operands. Row by row they read 8,192.
    found = places(8192, (128, 256), raster=16)
    waves = (zip(*found[first : first + 132], strict=True) for first in range(0, len(found), 132))
    read = [
        len({*rows} | {2 * x + half for x in columns for half in (0, 1)}) for rows, columns in waves
    ]
    assert 128 * np.mean(read) < 5000
