"""Ops through which the CTAs that share a tile's K add up their partial sums.

Each writes its *partial* to the workspace and arrives. The last one adds them, so nobody waits.
"""

from __future__ import annotations

import math

from gemmc.dialect.hardware.layouts import CELL_BYTES
from gemmc.dialect.ir.definition import I1, I32, Attribute, Op, Operand, Result, Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.ops.tile_checks import GLOBAL, UNSHARED_TILE, result_of


def tile_bytes(tile: Value) -> int:
    return math.prod(shape_of(tile)) * dtype_of_value(tile).bytes


def _check_partial(op: Op, partials: Value, tile: Value, offset: int) -> None:
    room = shape_of(partials)[-1]
    if offset % CELL_BYTES or not 0 <= offset <= room - tile_bytes(tile):
        raise op.error(
            f"has {tile_bytes(tile)} bytes at offset {offset}; they must lie in a partial "
            f"of {room}, at a multiple of {CELL_BYTES}"
        )


class PartialSums(Op, name="gemm.partial_sums"):
    """Room for `count` partials in the workspace. The host must be able to work the count out.

    %partials = "gemm.partial_sums"(%count) : (i32) -> memref<?x131072xi8, ...>
    """

    count = Operand(I32)
    result = Result(GLOBAL)

    def check(self) -> None:
        shape = shape_of(self.result)
        is_bytes = dtype_of_value(self.result).name == "i8"
        if not is_bytes or len(shape) != 2 or shape[1] < 1 or shape[1] % CELL_BYTES:
            raise self.error(f"gives rows of a multiple of 16 i8, not {self.result.type}")


class PutPartial(Op, name="gemm.put_partial", pure=False):
    """Writes a tile at `offset` in a partial, in an order that only `gemm.splitk_reduce` knows.

    "gemm.put_partial"(%acc, %partials, %partial) {offset = 0} : (...) -> ()
    """

    tile = Operand(UNSHARED_TILE)
    partials = Operand(result_of("gemm.partial_sums"))
    partial = Operand(I32)
    offset = Attribute(int)

    def check(self) -> None:
        _check_partial(self, self.partials, self.tile, self.offset)


class Arrive(Op, name="gemm.arrive", pure=False):
    """Whether this consumer group is the last of `count` to reach a counter.

    %last = "gemm.arrive"(%counter, %count) : (i32, i32) -> i1

    The last sees all that the others wrote before they arrived, and leaves the counter zero.
    """

    counter = Operand(I32)
    count = Operand(I32)
    result = Result(I1)


class SplitKReduce(Op, name="gemm.splitk_reduce", pure=False):
    """The sum of `count` partials from `first` on, in that order. `tile` is partial `index`.

    %sum = "gemm.splitk_reduce"(%acc, %partials, %first, %index, %count) {offset = 0} : (...) -> ...

    With a count of 1 it reads nothing.
    """

    tile = Operand(UNSHARED_TILE)
    partials = Operand(result_of("gemm.partial_sums"))
    first = Operand(I32)
    index = Operand(I32)
    count = Operand(I32)
    offset = Attribute(int)
    result = Result(tile)

    def check(self) -> None:
        _check_partial(self, self.partials, self.tile, self.offset)
