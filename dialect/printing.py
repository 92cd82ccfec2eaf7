"""Prints IR for people to read: with aliases, with names, and in lines that fit a screen.

IRDL gives a dialect no hooks into MLIR's printer, so this edits its text. It parses to the same IR.
Names follow from the IR and its source text, so passes carry none and a compile pays nothing.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlir import ir
from mlir.dialects import arith, llvm, scf

from gemmc.dialect.ir.definition import OPERAND_FIELDS, Body, Op, Result, Value
from gemmc.dialect.ir.diagnostics import position_of
from gemmc.dialect.ir.scf_builder import terminator_of, walk
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import Acquire, AsyncCopy, AsyncCopyScales
from gemmc.dialect.ops.tile import Extent, Grid

# A line is longer only if one string is, as MLIR cannot break a string.
WIDTH = 160

_STRING = r'"(?:[^"\\]|\\.)*"'
_ALIASED = re.compile(
    rf"{_STRING}|#gemm\.(?P<layout>regs|smem|tmem)<\{{[^{{}}<>]*\}}>"
    r"|!llvm\.struct<\((?P<element>\w+)(?:, (?P=element)){7,}\)>"
)
# MLIR names an op's results as one, so `%a$b:2` and `%a$b#1` stand for `%a, %b` and `%b`.
_RESULTS = re.compile(rf"{_STRING}|%(?P<names>\w+(?:\$\w+)+)(?::\d+|#(?P<index>\d+))")
_PIECE = re.compile(
    rf"{_STRING}|->|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])"
    r'|(?P<space>(?<=[,"]) | (?=: \(|-> |attributes |iter_args)|(?<!=) (?="))'
)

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


@dataclass(frozen=True)
class Printer:
    """`plain` leaves out the names and line breaks. The next three options are MLIR's own."""

    plain: bool = False
    generic: bool = False
    debug_info: bool = False
    local_scope: bool = False
    sources: Sources = field(default_factory=dict)

    def text_of(self, op: ir.Operation) -> str:
        # Names reach MLIR's printer as locations, which would hide the real ones.
        is_named = not self.plain and not self.debug_info
        if is_named:
            op = op.operation.clone(ip=False).operation
            _locate_at_names(op, self.sources)
        text: str = op.get_asm(  # type: ignore[assignment]
            print_generic_op_form=self.generic,
            enable_debug_info=self.debug_info,
            use_local_scope=self.local_scope,
            use_name_loc_as_prefix=is_named,
        )
        text = _with_single_results(text) if is_named else text
        lines = (text if self.local_scope else _with_aliases(text)).rstrip("\n").split("\n")
        return "".join(f"{line if self.plain else _wrapped(line)}\n" for line in lines)


def _locate_at_names(root: ir.Operation, sources: Sources) -> None:
    ops, uses = walk(root.opview), Counter[str]()
    names, nowhere = _value_names(ops, sources), ir.Location.unknown(root.context)

    def numbered(name: str) -> str:
        uses[name] += 1
        return f"{name}_{uses[name] - 1}" if uses[name] > 1 else name

    def location(*wanted: str | None) -> ir.Location:
        if not wanted or not all(wanted):
            return nowhere
        parts = filter(None, wanted if len(set(wanted)) > 1 else wanted[:1])
        return ir.Location.name("$".join(map(numbered, parts)), context=root.context)

    for op in ops:
        if op.operation.name.endswith(".func"):
            uses.clear()
        op.operation.location = location(*map(names.get, op.results))
        for argument in _block_arguments(op):
            argument.set_location(location(names.get(argument)))


def _with_single_results(text: str) -> str:
    def split(found: re.Match[str]) -> str:
        if not found["names"]:
            return found[0]
        names = [f"%{name}" for name in found["names"].split("$")]
        return names[int(found["index"])] if found["index"] else ", ".join(names)

    return _RESULTS.sub(split, text)


def _with_aliases(text: str) -> str:
    aliases: dict[str, str] = {}

    def alias(found: re.Match[str]) -> str:
        if found["element"]:
            return aliases.setdefault(found[0], f"!{found['element']}x{found[0].count(',') + 1}")
        if found["layout"]:
            earlier = sum(name.startswith(f"#{found['layout']}") for name in aliases.values())
            return aliases.setdefault(found[0], f"#{found['layout']}{earlier or ''}")
        return found[0]

    text = _ALIASED.sub(alias, text)
    return "".join(f"{name} = {meaning}\n" for meaning, name in aliases.items()) + text


def _wrapped(line: str) -> str:
    """Breaks a line where it is least nested: an item stays whole if a line can hold it."""
    if len(line) <= WIDTH:
        return line
    margin, spaces = len(line) - len(line.lstrip()) + 2, list(_spaces(line))
    lines, start, indent, nesting = [], 0, 0, 0
    for index, (at, depth) in enumerate(spaces):
        end = next((later for later, d in spaces[index + 1 :] if d <= depth), len(line))
        # An item also starts a line if the one before it took several.
        if indent + end - start > WIDTH or depth < nesting:
            lines.append(" " * indent + line[start:at])
            start, indent, nesting = at + 1, margin + 2 * max(depth + 1, 0), depth
    return "\n".join([*lines, " " * indent + line[start:]])


def _spaces(line: str) -> Iterator[tuple[int, int]]:
    """The place of each space at which a line may break, and the number of brackets around it."""
    depth = 0
    for piece in _PIECE.finditer(line, len(line) - len(line.lstrip())):
        depth += bool(piece["open"]) - bool(piece["close"])
        if piece["space"]:
            yield piece.start(), depth


def _value_names(ops: Sequence[Any], sources: Sources) -> dict[Value, str]:
    """Does for `ops`, a walk in order, what `getAsmResultNames` would. The first rule wins."""
    names: dict[Value, str] = {}
    rules = _as_written(ops, sources), _by_argument(ops, names), _by_definition(ops), _by_use(ops)
    for rule in (*rules, _by_loop(ops, names)):
        for value, name in rule:
            if name and name not in _VAGUE and not isinstance(value.owner, arith.ConstantOp):
                names.setdefault(value, re.sub(r"_\d+$", "", re.sub(r"(?a)\W", "_", name)))
    return names


def _block_arguments(op: Any) -> list[Any]:
    return [value for region in op.regions for block in region for value in block.arguments]


def _as_written(ops: Sequence[Any], sources: Sources) -> _Naming:
    """The parser drops names, but a location still points at one."""

    def around(location: ir.Location) -> tuple[str, str]:
        file, number, column = position_of(location) or ("", 0, 0)
        line = "".join(sources.get(file, ())[number - 1 : number])
        return line[: column - 1], line[column - 1 :]

    for op in ops:
        for argument in _block_arguments(op):
            location = argument.location
            found = re.match(_NAME, around(location)[1])
            yield argument, location.name_str if location.is_a_name() else found and found[1]
        before, after = around(op.location)
        # All that an op is rewritten to have its location. Only its copies take its name.
        is_copy = len(op.results) == 1 and after.lstrip('"').startswith(op.operation.name)
        if is_copy and (found := re.search(rf"{_NAME} = $", before)):
            yield op.results[0], found[1]


def _by_argument(ops: Sequence[Any], names: Mapping[Value, str]) -> _Naming:
    """An argument lends its name to its extents, and to the stages that it is copied into."""
    for op in ops:
        if isinstance(op, Extent) and op.source in names:
            yield op.result, f"{names[op.source]}_size{op.dim}"
        elif isinstance(op, (AsyncCopy, AsyncCopyScales)) and op.source in names:
            yield op.buffer, f"{names[op.source]}_stages"


def _by_definition(ops: Sequence[Any]) -> _Naming:
    for op in ops:
        if isinstance(op, Op):
            yield from zip(op.results, (field.name for field in op.fields_of(Result)), strict=False)
            for body in op.fields_of(Body):
                yield from zip(getattr(op, body.name).arguments, body.arguments, strict=False)
        elif isinstance(op, scf.ForOp) and isinstance(op.lowerBound.owner, Grid):
            yield op.induction_variable, "work_tile"
        elif isinstance(op, scf.WhileOp):
            for (block,) in (region.blocks for region in op.regions):
                yield from zip(block.arguments, ("turn", "work_tile"), strict=False)
        elif _counts_k_tiles(op):
            yield op.induction_variable, "k_tile"
            yield op.upperBound, "k_tiles"
        elif isinstance(op, llvm.ExtractValueOp) and _is_mma(op.container.owner):
            yield op.results[0], "acc"


def _by_use(ops: Sequence[Any]) -> _Naming:
    """A value is called after the first operand that it fills."""
    along_k = {op.induction_variable for op in ops if _counts_k_tiles(op)}
    for op in ops:
        if op.operation.name.startswith("arith.") and along_k.intersection(op.operands):
            along_k.update(op.results)
        if isinstance(op, Op):
            for each in op.fields_of(OPERAND_FIELDS):
                yield from ((value, _SHORT.get(each.name, each.name)) for value in each.values(op))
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
