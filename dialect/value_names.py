"""Chooses names for the values of a dump, as `getAsmResultNames` does for a dialect in C++.

They follow from the IR and its source text, so passes carry none and a compile pays nothing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith, llvm, scf

from gemmc.dialect.ir.definition import OPERAND_FIELDS, Body, Op, Result, Value
from gemmc.dialect.ir.diagnostics import position_of
from gemmc.dialect.ir.scf_builder import terminator_of
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import Acquire
from gemmc.dialect.ops.tile import Grid

# The lines of each input, by its name.
Sources = Mapping[str, Sequence[str]]
_Naming = Iterator[tuple[Value, str | None]]

# Fields whose names say nothing of the value.
_VAGUE = ("result", "source", "tile", "like", "scalar", "indices")
_SHORT = {"accumulator": "acc"}
# By an entry of `dims`, of which the last is -1.
_INDICES = ("row", "column", "batch")
# MLIR's own names, and the suffixes that tell equal names apart, are left out.
_NAME = r"%(?!arg\d+\b|c\d|cst|true|false)([A-Za-z]\w*?)(?:_\d+)?\b"


def value_names(ops: Sequence[Any], sources: Sources) -> dict[Value, str]:
    """Names for those values of `ops`, a walk in order, that have one. The first rule wins."""
    names: dict[Value, str] = {}
    rules = _as_written(ops, sources), _by_definition(ops), _by_use(ops), _by_loop(ops, names)
    for rule in rules:
        for value, name in rule:
            if name and name not in _VAGUE and not isinstance(value.owner, arith.ConstantOp):
                names.setdefault(value, re.sub(r"_\d+$", "", re.sub(r"(?a)\W", "_", name)))
    return names


def block_arguments(op: Any) -> list[Any]:
    return [value for region in op.regions for block in region for value in block.arguments]


def _as_written(ops: Sequence[Any], sources: Sources) -> _Naming:
    """The parser drops names, but a location still points at one."""

    def around(location: ir.Location) -> tuple[str, str]:
        file, number, column = position_of(location) or ("", 0, 0)
        line = "".join(sources.get(file, ())[number - 1 : number])
        return line[: column - 1], line[column - 1 :]

    for op in ops:
        for argument in block_arguments(op):
            location = argument.location
            found = re.match(_NAME, around(location)[1])
            yield argument, location.name_str if location.is_a_name() else found and found[1]
        before, after = around(op.location)
        # All that an op is rewritten to have its location. Only its copies take its name.
        is_copy = len(op.results) == 1 and after.lstrip('"').startswith(op.operation.name)
        if is_copy and (found := re.search(rf"{_NAME} = $", before)):
            yield op.results[0], found[1]


def _by_definition(ops: Sequence[Any]) -> _Naming:
    for op in ops:
        if isinstance(op, Op):
            yield from zip(op.results, (field.name for field in op.fields_of(Result)), strict=False)
            for body in op.fields_of(Body):
                yield from zip(getattr(op, body.name).arguments, body.arguments, strict=False)
        elif isinstance(op, scf.ForOp) and isinstance(op.lowerBound.owner, Grid):
            yield op.induction_variable, "work_tile"
        elif _counts_k_tiles(op):
            yield op.induction_variable, "k_tile"
        elif isinstance(op, llvm.ExtractValueOp) and _is_mma(op.container.owner):
            yield op.results[0], "acc"


def _by_use(ops: Sequence[Any]) -> _Naming:
    """A value is called after the first operand that it fills."""
    along_k = {op.induction_variable for op in ops if _counts_k_tiles(op)}
    for op in ops:
        if op.operation.name.startswith("arith.") and along_k.intersection(op.operands):
            along_k.update(op.results)
        if isinstance(op, Op):
            for field in op.fields_of(OPERAND_FIELDS):
                yield from (
                    (value, _SHORT.get(field.name, field.name)) for value in field.values(op)
                )
            indices, dims = (getattr(op, name, ()) for name in ("indices", "dims"))
            for index, dim in zip(indices, dims, strict=False):
                yield index, "k" if index in along_k else _INDICES[dim]


def _by_loop(ops: Sequence[Any], names: Mapping[Value, str]) -> _Naming:
    """What a loop carries has one name before it, inside it and after it."""
    for loop in (op for op in reversed(ops) if isinstance(op, scf.ForOp)):
        yielded = terminator_of(loop.body).operands
        for values in zip(loop.inner_iter_args, yielded, loop.results, strict=True):
            name = next(filter(None, map(names.get, values)), None)
            yield from ((value, name) for value in values)


def _counts_k_tiles(op: Any) -> bool:
    if not isinstance(op, scf.ForOp) or isinstance(op.lowerBound.owner, Grid):
        return False
    return any(isinstance(each, (Mma, Acquire)) for each in op.body)


def _is_mma(op: Any) -> bool:
    if isinstance(op, llvm.InlineAsmOp):
        return "mma" in op.asm_string.value
    return "mma" in getattr(op, "name", "")
