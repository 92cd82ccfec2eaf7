"""Tile-level ops for tensors that are cut up: into groups, a gate's parts or pieces of K."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.ir.definition import (
    ANY,
    I1,
    I32,
    Attribute,
    Constraint,
    Op,
    Operand,
    Result,
    Value,
)
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.types import is_tile
from gemmc.dialect.ops.tile_checks import GLOBAL, UNSHARED_TILE, check_between, result_of

# The words of an entry: its group, its start, its end, and one that pads it to 16 bytes.
ENTRY_WORDS = 4
GROUP_LIST = result_of("gemm.list_groups")
_INDEX_OR_TILE = Constraint(
    "i32 or a tile of it",
    ANY.irdl,
    lambda value: str(element_of(value) if is_tile(value) else value.type) == "i32",
)


def _check_dimension(op: Op, memory: Value, dim: int) -> None:
    if not 0 <= dim < len(shape_of(memory)):
        raise op.error(f"asks for dimension {dim} of {memory.type}")


def _check_view(op: Op, source: Value, result: Value, dim: int) -> None:
    _check_dimension(op, source, dim)
    if len(shape_of(result)) != len(shape_of(source)) or element_of(result) != element_of(source):
        raise op.error(f"cannot view {source.type} as {result.type}")


class Part(Op, name="gemm.part"):
    """One of `parts` equal runs along a dimension of a tensor. No data moves.

    %up = "gemm.part"(%w) {dim = 0, part = 1, parts = 2} : (memref<?x?xf16, ...>) -> memref<...>
    """

    source = Operand(GLOBAL)
    dim = Attribute(int)
    part = Attribute(int)
    parts = Attribute(int)
    result = Result(GLOBAL)
    is_view = True

    def check(self) -> None:
        _check_view(self, self.source, self.result, self.dim)
        check_between(self, "part", 0, self.parts - 1)


class Clip(Op, name="gemm.clip"):
    """A tensor that ends at `end` along a dimension, for stores. No data moves.

    %rows = "gemm.clip"(%y, %end) {dim = 0} : (memref<?x?xf16, ...>, i32) -> memref<?x?xf16, ...>
    """

    source = Operand(GLOBAL)
    end = Operand(I32)
    dim = Attribute(int)
    result = Result(GLOBAL)
    is_view = True

    def check(self) -> None:
        _check_view(self, self.source, self.result, self.dim)


class Either(Op, name="gemm.either"):
    """The first tensor if the condition holds, and else the second, for an operand's load.

    %piece = "gemm.either"(%is_early, %x, %t) : (i1, memref<...>, memref<...>) -> memref<...>

    They differ only in their extents along K, and in where they lie.
    """

    condition = Operand(I1)
    first = Operand(GLOBAL)
    second = Operand(GLOBAL)
    result = Result(GLOBAL)

    def check(self) -> None:
        for source in (self.first, self.second):
            _check_view(self, source, self.result, 0)


class UsedRows(Op, name="gemm.used_rows", pure=False):
    """Says that the next mainloop's sums matter only in their first `count` rows. It does nothing.

    "gemm.used_rows"(%count) : (i32) -> ()
    """

    count = Operand(I32)


class ListGroups(Op, name="gemm.list_groups"):
    """The groups along dimension `dim` of `source`, listed by a launch of its own.

    %list = "gemm.list_groups"(%ends, %x) {dim = 0, height = 128} : (...) -> memref<?x4xi32, ...>

    Each end is clamped between the one before and the extent, which is the dimension's size times
    `per_element`. What follows the last end is one more group. With `height`, a group has an entry
    for each run of that many, from its start; empty entries then fill the list to its bound.
    Without, it has one entry; or none, if it is empty and the list is `compact`.
    """

    ends = Operand(GLOBAL)
    source = Operand(GLOBAL)
    dim = Attribute(int)
    per_element = Attribute(int, 1, among=range(1, 9))
    height = Attribute(int, None, among=range(1, 2**15 + 1))
    compact = Attribute(bool, False)
    result = Result(GLOBAL)

    def check(self) -> None:
        _check_dimension(self, self.source, self.dim)
        if self.compact and self.height:
            raise self.error("takes 'height' or 'compact', not both")
        if not all(isinstance(operand.owner, ir.Block) for operand in self.operands):
            raise self.error("reads arguments only")
        if len(shape_of(self.ends)) != 1 or str(element_of(self.ends)) not in ("i32", "i64"):
            raise self.error(f"needs a vector of i32 or i64 for its ends, not {self.ends.type}")
        if shape_of(self.result)[1:] != (ENTRY_WORDS,) or str(element_of(self.result)) != "i32":
            raise self.error(f"gives rows of {ENTRY_WORDS} i32, not {self.result.type}")


class CountEntries(Op, name="gemm.count_entries"):
    """How many of a list's entries are not filler. The host knows only the list's bound.

    %count = "gemm.count_entries"(%list) : (memref<?x4xi32, ...>) -> i32
    """

    entries = Operand(GROUP_LIST)
    result = Result(I32)


class ReadEntry(Op, name="gemm.read_entry"):
    """An entry's group, where the entry starts, and where its group ends.

    %group, %start, %end = "gemm.read_entry"(%list, %index) : (...) -> (i32, i32, i32)
    """

    entries = Operand(GROUP_LIST)
    index = Operand(I32)
    group = Result(I32)
    start = Result(I32)
    end = Result(I32)


class FindEntry(Op, name="gemm.find_entry"):
    """The first entry whose group ends after `index`, or else the list's last place.

    %entry = "gemm.find_entry"(%list, %row) : (memref<?x4xi32, ...>, i32) -> i32

    For a tile of indices it gives a tile of entries.
    """

    entries = Operand(GROUP_LIST)
    index = Operand(_INDEX_OR_TILE)
    result = Result(index)

    def check(self) -> None:
        if is_tile(self.index):
            UNSHARED_TILE.check(self, self.index, "its index")
