"""Tile-level ops for products whose tensors are cut up: into groups, or into a gate's parts."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.ir.definition import Attribute, Op, Operand, Result, Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.types import is_tile
from gemmc.dialect.ops.tile_checks import (
    check_between,
    check_global,
    check_indices,
    check_registers,
)

# The words of an entry: its group, its start, its end, and one that pads it to 16 bytes.
ENTRY_WORDS = 4


def _check_dimension(op: Op, memory: Value, dim: int) -> None:
    check_global(op, memory)
    if not 0 <= dim < len(shape_of(memory)):
        raise op.error(f"asks for dimension {dim} of {memory.type}")


def _check_view(op: Op, source: Value, result: Value, dim: int) -> None:
    _check_dimension(op, source, dim)
    check_global(op, result)
    if len(shape_of(result)) != len(shape_of(source)) or element_of(result) != element_of(source):
        raise op.error(f"cannot view {source.type} as {result.type}")


def _check_list(op: Op, entries: Value) -> None:
    if not isinstance(entries.owner, ListGroups):
        raise op.error(f"needs the result of a 'gemm.list_groups', not {entries.type}")


class Part(Op, name="gemm.part"):
    """One of `parts` equal runs along a dimension of a tensor. No data moves.

    %up = "gemm.part"(%w) {dim = 0, part = 1, parts = 2} : (memref<?x?xf16, ...>) -> memref<...>
    """

    source = Operand()
    dim = Attribute(int)
    part = Attribute(int)
    parts = Attribute(int)
    result = Result()
    is_view = True

    def check(self) -> None:
        _check_view(self, self.source, self.result, self.dim)
        check_between(self, "part", 0, self.parts - 1)


class Clip(Op, name="gemm.clip"):
    """A tensor that ends at `end` along a dimension, for stores. No data moves.

    %rows = "gemm.clip"(%y, %end) {dim = 0} : (memref<?x?xf16, ...>, i32) -> memref<?x?xf16, ...>
    """

    source = Operand()
    end = Operand()
    dim = Attribute(int)
    result = Result()
    is_view = True

    def check(self) -> None:
        _check_view(self, self.source, self.result, self.dim)
        check_indices(self, self.end)


class UsedRows(Op, name="gemm.used_rows", pure=False):
    """Says that the next mainloop's sums matter only in their first `count` rows. It does nothing.

    "gemm.used_rows"(%count) : (i32) -> ()
    """

    count = Operand()

    def check(self) -> None:
        check_indices(self, self.count)


class ListGroups(Op, name="gemm.list_groups"):
    """The groups along dimension `dim` of `source`, listed by a launch of its own.

    %list = "gemm.list_groups"(%ends, %x) {dim = 0, height = 128} : (...) -> memref<?x4xi32, ...>

    Each end is clamped between the one before and the extent, which is the dimension's size times
    `per_element`. What follows the last end is one more group. With `height`, a group has an entry
    for each run of that many, from its start; empty entries then fill the list to its bound.
    Without, it has one entry; or none, if it is empty and the list is `compact`.
    """

    ends = Operand()
    source = Operand()
    dim = Attribute(int)
    per_element = Attribute(int, 1)
    height = Attribute(int, None)
    compact = Attribute(bool, False)
    result = Result()

    def check(self) -> None:
        _check_dimension(self, self.ends, 0)
        _check_dimension(self, self.source, self.dim)
        check_global(self, self.result)
        check_between(self, "per_element", 1, 8)
        check_between(self, "height", 1, 2**15)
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

    entries = Operand()
    result = Result()

    def check(self) -> None:
        _check_list(self, self.entries)
        check_indices(self, self.result)


class ReadEntry(Op, name="gemm.read_entry"):
    """An entry's group, where the entry starts, and where its group ends.

    %group, %start, %end = "gemm.read_entry"(%list, %index) : (...) -> (i32, i32, i32)
    """

    entries = Operand()
    index = Operand()
    group = Result()
    start = Result()
    end = Result()

    def check(self) -> None:
        _check_list(self, self.entries)
        check_indices(self, self.index, *self.results)


class FindEntry(Op, name="gemm.find_entry"):
    """The first entry whose group ends after `index`, or else the list's last place.

    %entry = "gemm.find_entry"(%list, %row) : (memref<?x4xi32, ...>, i32) -> i32

    For a tile of indices it gives a tile of entries.
    """

    entries = Operand()
    index = Operand()
    result = Result()

    def check(self) -> None:
        _check_list(self, self.entries)
        if is_tile(self.index):
            check_registers(self, self.index, "its index", assigned=False)
        if str(element_of(self.index)) != "i32" or self.result.type != self.index.type:
            raise self.error(
                f"takes i32 or a tile of it, and gives the same; it has {self.index.type} "
                f"and {self.result.type}"
            )
