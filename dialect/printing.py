"""Prints IR for people to read: with aliases, with names, and in lines that fit a screen.

IRDL gives a dialect no hooks into MLIR's printer, so this edits its text. It parses to the same IR.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlir import ir

from gemmc.dialect.ir.scf_builder import walk
from gemmc.dialect.value_names import Sources, block_arguments, value_names

# A line is longer only if one string is, as MLIR cannot break a string.
WIDTH = 160

_STRING = r'"(?:[^"\\]|\\.)*"'
_ALIASED = re.compile(
    rf"{_STRING}|#gemm\.(?P<layout>regs|smem)<\{{[^{{}}<>]*\}}>"
    r"|!llvm\.struct<\((?P<element>\w+)(?:, (?P=element)){7,}\)>"
)
# MLIR names an op's results as one, so `%a$b:2` and `%a$b#1` stand for `%a, %b` and `%b`.
_RESULTS = re.compile(rf"{_STRING}|%(?P<names>\w+(?:\$\w+)+)(?::\d+|#(?P<index>\d+))")
_PIECE = re.compile(
    rf"{_STRING}|->|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])"
    r'|(?P<space>(?<=[,"]) | (?=: \(|-> |attributes |iter_args)|(?<!=) (?="))'
)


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
    names, nowhere = value_names(ops, sources), ir.Location.unknown(root.context)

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
        for argument in block_arguments(op):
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
