"""Tells cheaply whether a function may no longer do what it did when it was traced.

It watches every name that the function and its callees read from outside. If one leads to an
object that can change unseen (a list, an instance), the answer is always "maybe": tracing again
is slower, but never wrong.
"""

from __future__ import annotations

import builtins
import dis
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gemmc.frontend.arguments import is_dtype

_MISSING = object()
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_)
_PURE_BUILTINS: tuple[Any, ...] = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map),
    *(max, min, pow, range, reversed, round, sorted, str, sum, tuple, zip),
)
_PURE = {id(x) for x in (*_PURE_BUILTINS, *vars(math).values(), *vars(operator).values())}


class _Read(NamedTuple):
    """A global or a closure variable, and the attributes that are taken of it at once."""

    is_global: bool
    name: str
    attributes: list[str]


class Dependencies:
    def __init__(self, roots: Iterable[object]) -> None:
        self._watched: list[tuple[Callable[[], object], object]] = []
        self._opaque = False
        self._pending = list(roots)
        seen: dict[int, object] = {}
        while self._pending and not self._opaque:
            value = self._pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)

    def may_have_changed(self) -> bool:
        if self._opaque:
            return True
        for read, value in self._watched:  # noqa: SIM110 (every call runs this, and any() is slower)
            if read() is not value:
                return True
        return False

    def _watch(self, read: Callable[[], object]) -> object:
        value = read()
        self._watched.append((read, value))
        return value

    def _visit(self, value: object) -> None:
        if isinstance(value, _IMMUTABLE) or id(value) in _PURE or is_dtype(value):
            return
        if type(value) in (tuple, frozenset):
            self._pending.extend(value)  # type: ignore[arg-type]
        elif isinstance(value, FunctionType):
            if not _is_ours(value.__globals__.get("__name__")):
                self._visit_function(value)
        elif _is_ours(type(value).__module__) and hasattr(value, "__wrapped__"):
            self._pending.append(value.__wrapped__)
        elif value is not _MISSING and not isinstance(value, np.ufunc):
            self._opaque = True

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._watch(partial(getattr, function, "__code__"))
        if function.__defaults__:
            self._pending.append(self._watch(partial(getattr, function, "__defaults__")))
        for name in function.__kwdefaults__ or ():
            self._pending.append(self._watch(partial(_keyword_default, function, name)))
        reads = _reads_of(code)
        if reads is None or vars(function).keys() - {"__wrapped__"}:
            self._opaque = True
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, attributes in reads:
            if is_global:
                value = self._watch(partial(function.__globals__.get, name, _MISSING))
                if value is _MISSING:
                    value = getattr(builtins, name, _MISSING)
            elif name in cells:
                value = self._watch(partial(_contents, cells[name]))
            else:
                continue
            for attribute in attributes:
                if not isinstance(value, ModuleType):
                    break
                value = self._watch(partial(getattr, value, attribute, _MISSING))
            self._pending.append(value)


def _is_ours(module_name: object) -> bool:
    return str(module_name).startswith("gemmc.")


def _keyword_default(function: FunctionType, name: str) -> object:
    return (function.__kwdefaults__ or {}).get(name, _MISSING)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


@lru_cache(maxsize=1024)
def _reads_of(code: CodeType) -> list[_Read] | None:
    """None if the code imports, and so reaches values by a way that we do not follow."""
    reads: list[_Read] = []
    attributes: list[str] = []
    for instruction in _instructions(code):
        if instruction.opname == "IMPORT_NAME":
            return None
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            attributes = []
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                reads.append(_Read(True, instruction.argval, attributes))
            elif instruction.opname.startswith("LOAD_") and instruction.opname.endswith("DEREF"):
                reads.append(_Read(False, instruction.argval, attributes))
    return list({(r.is_global, r.name, *r.attributes): r for r in reads}.values())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
