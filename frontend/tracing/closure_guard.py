"""Tells cheaply whether a function may no longer do what it did when it was traced.

A trace is kept only under a proof. Every value that the code can get from outside itself, by a name
or by attributes of one, is read again before each call. It must be the very same object, and either
one that cannot change or a function of which all this holds too. The lists here say what is known
to be safe. Anything else makes the answer "maybe": tracing again is slower, but never wrong.
"""

from __future__ import annotations

import dis
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Set
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from gemmc.frontend.tracing.arguments import is_dtype
from gemmc.frontend.tracing.tracer import Tracer

_MISSING = object()
# These types exactly: a subclass, such as an enum, brings attributes and methods of its own.
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range)
_ARRAY_LIBRARIES = ("numpy", "ml_dtypes", "torch", "jax")
_PURE = {
    id(function)
    for function in (
        *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map),
        *(max, min, pow, range, reversed, round, sorted, str, sum, tuple, zip),
        *(x for x in (vars(math) | vars(operator)).values() if type(x) is BuiltinFunctionType),
        *(x for x in vars(np).values() if type(x) is np.ufunc),
    )
}
# What code may ask of any value that it holds. Other names, and `format`, could reach anywhere.
_PLAIN_ATTRIBUTES = {
    name
    for kind in (*_IMMUTABLE, tuple, list, dict, set, np.dtype, np.float64, Tracer)
    for name in dir(kind)
    if not name.startswith(("_", "format"))
}

_GLOBAL, _CELL, _LOCAL, _COMPUTED = "global", "cell", "local", "computed"


class Watch:
    """Values, each with the way to read it again."""

    def __init__(self) -> None:
        self._watched: list[tuple[Callable[[], object], object]] = []
        self._is_blind = False

    def may_have_changed(self) -> bool:
        for read, value in self._watched:
            if read() is not value:
                return True
        return self._is_blind

    def _watch(self, read: Callable[..., object], *arguments: object) -> Any:
        read = partial(read, *arguments)
        value = read()
        self._watched.append((read, value))
        return value

    def _watch_declaration(self, function: FunctionType) -> list[object]:
        """Gives the defaults."""
        self._watch(getattr, function, "__code__")
        defaults = [self._watch(getattr, function, "__defaults__")]
        code = function.__code__
        if names := code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
            keywords = self._watch(getattr, function, "__kwdefaults__")
            if keywords is not None:
                defaults += [self._watch(keywords.get, name, _MISSING) for name in names]
        return defaults


class Declaration(Watch):
    """What a callable's parameters and their defaults follow from."""

    def __init__(self, function: object) -> None:
        super().__init__()
        function = function.__func__ if type(function) is MethodType else function
        if type(function) is FunctionType:
            self._watch_declaration(function)
        else:
            self._is_blind = True


class _Read(NamedTuple):
    """A variable or a computed value, and the attributes that are taken of it at once."""

    scope: str
    name: str
    attributes: list[str]


# Reading an attribute through one of these runs none of the user's code.
_PLAIN_DESCRIPTORS = (
    FunctionType,
    staticmethod,
    classmethod,
    MemberDescriptorType,
    type(_Read.name),
)


class Dependencies(Watch):
    """All that a call of the roots, or any other use of them, can depend on."""

    def __init__(self, roots: Iterable[object]) -> None:
        super().__init__()
        self._pending = list(roots)
        self._names = {"__code__", "__defaults__", "__kwdefaults__"}
        seen: dict[tuple[int, ...], object] = {}
        while self._pending and not self._is_blind:
            value = self._pending.pop()
            parts = (value.__func__, value.__self__) if type(value) is MethodType else (value,)
            if (key := tuple(map(id, parts))) not in seen:
                seen[key] = value
                self._is_blind = not self._visit(value)
        if self._is_blind:
            self._watched.clear()

    def may_include(self, names: Set[str | None]) -> bool:
        """Whether assigning to variables or attributes of these names could be a change."""
        return bool(names) and (self._is_blind or not self._names.isdisjoint(names))

    def _visit(self, value: Any) -> bool:
        """Whether the value is constant, if those that become pending are."""
        kind = type(value)
        if kind in (tuple, frozenset):
            self._pending.extend(value)
            return True
        if kind is MethodType:
            function = value.__func__
            return type(function) is FunctionType and self._visit_code(function, value.__self__)
        if kind is partial:
            self._watch(len, value.keywords)
            self._pending += [
                self._watch(value.keywords.get, name, _MISSING) for name in value.keywords
            ]
            self._pending += [value.func, value.args]
            return not vars(value)
        if kind is FunctionType:
            return _is_ours(value.__globals__.get("__name__")) or self._visit_code(value)
        if _is_ours(kind.__module__) and hasattr(value, "__wrapped__"):
            self._pending.append(value.__wrapped__)
            return _PLAIN_ATTRIBUTES.isdisjoint(vars(value))
        return _is_constant(value)

    def _visit_code(self, function: FunctionType, instance: object = _MISSING) -> bool:
        """Watches all that some code reads. `instance` is a method's first argument."""
        # mypy knows `__builtins__` on a first run, and loses it in its cache.
        builtins = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
        code = function.__code__
        reads = _reads_of(code)
        if reads is None or not _PLAIN_ATTRIBUTES.isdisjoint(vars(function)):
            return False
        if type(function.__globals__) is not dict or type(builtins) is not dict:
            return False
        self._pending += self._watch_declaration(function)
        if not code.co_argcount:
            self._pending.append(instance)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for scope, name, attributes in reads:
            self._names.update(attributes)
            value = _MISSING
            if scope == _GLOBAL:
                self._names.add(name)
                value = self._watch(function.__globals__.get, name, _MISSING)
                if value is _MISSING:
                    value = self._watch(builtins.get, name, _MISSING)
            elif scope == _CELL and name in cells:
                self._names.add("cell_contents")
                value = self._watch(_contents, cells[name])
            elif code.co_argcount and name == code.co_varnames[0]:
                value = instance
            if not self._follow(value, attributes):
                return False
        return True

    def _follow(self, value: object, attributes: list[str]) -> bool:
        """Watches a whole path, so that only the value at its end need be constant."""
        for index, name in enumerate(attributes):
            if _is_constant(value) or not _is_stored(value, name):
                self._pending.append(value)
                return _PLAIN_ATTRIBUTES.issuperset(attributes[index:])
            owner, value = value, getattr(value, name, _MISSING)
            if type(value) is MethodType:  # Each reading makes a new one.
                self._watch(_part_of_method, owner, name, "__func__")
                self._watch(_part_of_method, owner, name, "__self__")
            else:
                value = self._watch(getattr, owner, name, _MISSING)
        self._pending.append(value)
        return True


def _is_constant(value: object) -> bool:
    if value is _MISSING or type(value) in _IMMUTABLE or id(value) in _PURE:
        return True
    if not (isinstance(value, (np.number, np.bool_)) or is_dtype(value)):
        return False
    kind = value if isinstance(value, type) else type(value)
    return kind.__module__.partition(".")[0] in _ARRAY_LIBRARIES


def _is_stored(owner: object, name: str) -> bool:
    """Whether the attribute is data or a method, so that reading it has no effect."""
    found = inspect.getattr_static(owner, name, _MISSING)
    if found is _MISSING:
        return isinstance(owner, ModuleType)  # It may load its names on first use.
    kind = type(found)
    return not hasattr(kind, "__get__") or kind in _PLAIN_DESCRIPTORS or _is_ours(kind.__module__)


def _is_ours(module_name: object) -> bool:
    return str(module_name).startswith("gemmc.")


def _part_of_method(owner: object, name: str, part: str) -> object:
    method = getattr(owner, name, None)
    return getattr(method, part) if type(method) is MethodType else _MISSING


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


@lru_cache(maxsize=1024)
def _reads_of(code: CodeType) -> list[_Read] | None:
    """What code reads; None if it uses a name in a way that we do not follow, as an import does."""
    reads: list[_Read] = []
    attributes: list[str] | None = None
    for instruction in _instructions(code):
        opcode, opname, argument = instruction.opcode, instruction.opname, instruction.argval
        if instruction.is_jump_target:
            attributes = None  # The value may have come either way.
        if opname == "EXTENDED_ARG":
            continue
        if opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if attributes is None:
                reads.append(_Read(_COMPUTED, "", attributes := []))
            attributes.append(argument)
            continue
        attributes = None
        if opname == "LOAD_GLOBAL":
            reads.append(_Read(_GLOBAL, argument, attributes := []))
        elif opcode in dis.hasname:
            return None
        elif opcode in (*dis.hasfree, *dis.haslocal) and "LOAD" in opname:
            # A closure's own code says what it reads. Some instructions load two variables.
            names = [argument] if isinstance(argument, str) else argument
            for name in names if opname != "LOAD_CLOSURE" else ():
                scope = _CELL if opname.endswith("DEREF") else _LOCAL
                reads.append(_Read(scope, name, attributes := []))
    return list({(r.scope, r.name, *r.attributes): r for r in reads}.values())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
