"""From a caller's tensors straight to a `Launcher`, by functions written for kinds of call.

A shortcut has the list of `conditions.py` inline. Where one fails, or a case is rare, it returns
None and has done nothing. The caller then takes the general way, which serves every call and words
the errors, and hands the shortcuts a record of it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from gemmc.runtime.arrays import is_array, tensor_library_of
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.conditions import Array, Branch, Check
from gemmc.runtime.call.launcher import Launcher
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.dtypes import DTYPES, dtype_of
from gemmc.runtime.format.description import Definition, Expression
from gemmc.runtime.format.expressions import FUNCTIONS, inlined, python_source
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.eager import is_intercepted, may_have_tangents, torch_if_imported
from gemmc.runtime.views import MAX_ALIGNMENT, TensorLibrary
from gemmc.runtime.weights import Encoding

_MAX_SHORTCUTS = 256
_MAX_RECENT = 8
_MAX_LAUNCHERS = 4096


class CallRecord(NamedTuple):
    """A call that the general way has served. `positions` picks the kernel's arguments."""

    checker: Checker
    launcher: Callable[[int], Launcher]
    positions: Sequence[int]
    args: Sequence[Any]
    outs: Sequence[Any] | None


# Whether the kernel of one call is also that for these classes of its family's sizes.
Serves = Callable[[Sequence[int]], bool]


class _Launchers:
    """A shortcut's launchers. A call has a `kind`, and the `classes` of its family's sizes."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Launcher] = {}
        self._of_kind: dict[Hashable, dict[Hashable, tuple[Launcher, Serves]]] = {}

    def file(
        self, launcher: Launcher, serves: Serves | None, kind: Hashable, classes: tuple[int, ...]
    ) -> None:
        if len(self.known) >= _MAX_LAUNCHERS:
            self.known.clear()
            self._of_kind.clear()
        self.known[kind, classes] = launcher
        if serves:
            self._of_kind.setdefault(kind, {})[classes] = launcher, serves

    def borrow(self, kind: Hashable, classes: tuple[int, ...]) -> Launcher | None:
        """The launcher of other classes, if it serves these too."""
        for launcher, serves in list(self._of_kind.get(kind, {}).values()):
            if serves(classes):
                self.file(launcher, None, kind, classes)
                return launcher
        return None


class _Shortcut(NamedTuple):
    call: Callable[..., Any]
    launchers: _Launchers


class Shortcuts:
    def __init__(self) -> None:
        self.recent: tuple[Callable[..., Any], ...] = ()
        """To be tried in turn. Each takes `args`, `outs` and `stream`."""
        self._known: BoundedCache[_Shortcut] = BoundedCache(_MAX_SHORTCUTS)

    def learn(
        self, record: CallRecord, family: Family | None = None, serves: Serves | None = None
    ) -> Callable[..., Any] | None:
        """The shortcut, if any, that calls which would choose as this one did now take."""
        args, outs = record.args, record.outs
        passed = [*(args[at] for at in record.positions), *(outs or ())]
        first = next(filter(is_array, passed), None)
        library = tensor_library_of(first)
        if library is None or not {*map(type, passed)} <= {int, float, *library.plain_types}:
            return None
        if (ordinal := library.view(first).device) is None:
            return None
        kinds = tuple(getattr(value, "dtype", type(value)) for value in passed)
        constants = (x for at, x in enumerate(args) if at not in record.positions)
        others = tuple((type(x), x if equality_is_exact(x) else id(x)) for x in constants)
        meant = family and family._replace(meaning=id(family.meaning))
        form: Any = record.checker.signature, tuple(record.positions), kinds, others, meant
        shortcut = self._known.get(form) or self._known.put(form, _write(record, library, family))
        file = partial(shortcut.launchers.file, record.launcher(ordinal), serves)
        shortcut.call(args, outs, None, file)
        rest = [call for call in self.recent if call is not shortcut.call]
        self.recent = (shortcut.call, *rest[: _MAX_RECENT - 1])
        return shortcut.call


def _write(record: CallRecord, library: TensorLibrary, family: Family | None) -> _Shortcut:
    writer = Writer(record.checker, library, family)
    source = writer.write(record.positions, record.args, record.outs)
    launchers = _Launchers()
    scope: dict[str, Any] = writer.constants | {
        **FUNCTIONS,
        "launchers": launchers.known,
        "borrow": launchers.borrow,
        "library": library,
        "tensors": library.plain_types,
        "is_intercepted": is_intercepted,
        "may_have_tangents": may_have_tangents,
        "torch": torch_if_imported(),
        "stream_handle": stream_handle,
    }
    exec(compile(source, "<gemmc shortcut>", "exec"), scope)
    return _Shortcut(scope["call"], launchers)


class Family(NamedTuple):
    """How a caller chooses among several kernels of one signature.

    Calls share a kernel if their alignments and their extents agree, except for those that are
    `free`. Those, and the extents `derived` from them, need only agree in whether they are 1, and
    the `sizes` in their `row_class`.
    """

    free: frozenset[str]
    sizes: tuple[Expression, ...]
    derived: tuple[Expression, ...]
    row_class: Callable[[int], int]
    meaning: object
    current_meaning: Callable[[], object]
    """The kernels serve for as long as this returns the very object `meaning`."""
    returns_tuple: bool
    launches: bool = True
    """If not, a shortcut returns a `Reading`, for the caller to launch with others."""


class Reading(NamedTuple):
    kind: Hashable
    """Equal for the calls that would share a kernel."""
    ordinal: int
    values: tuple[Any, ...]
    results: Any


def equality_is_exact(value: object) -> bool:
    """Whether an equal value of its type acts just as it does. A user's `==` may overlook state."""
    return type(value) in (bool, str, tuple, MethodType, Encoding) or isinstance(value, np.dtype)


class Writer:
    """Writes one function, which holds the tensor of parameter `i` as `p{i}`."""

    def __init__(self, checker: Checker, library: TensorLibrary, family: Family | None) -> None:
        self._library = library
        self._checker = checker
        self._family = family
        self._launches = family is None or family.launches
        self._lines: list[str] = []
        self._conditions = checker.conditions
        self.constants: dict[str, Any] = {}

    def write(
        self, positions: Sequence[int], args: Sequence[Any], outs: Sequence[Any] | None
    ) -> str:
        """`call(args, outs, stream)`. Given `file`, it runs nothing, but hands that its key."""
        arrays = {array.position: array for array in self._conditions.arrays}
        results = [array.position for array in self._conditions.results]
        self._refuse(f"len(args) != {len(args)}")
        self._refuse(
            "outs is not None" if outs is None else f"not outs or len(outs) != {len(outs)}"
        )
        for position in sorted(set(range(len(args))) - set(positions)):
            self._check_constant(f"args[{position}]", args[position])
        given = [(f"args[{at}]", args[at]) for at in positions]
        given += [(f"outs[{at}]", out) for at, out in enumerate(outs or ())]
        widths = {}
        for index, (source, example) in enumerate(given):
            if index in arrays:
                self._read_tensor(arrays[index], source, example)
                widths[arrays[index]] = dtype_of(example.dtype).bytes
            else:
                self._read_number(index, source, example)
        checks = [*self._conditions.of_layouts(widths)]
        checks += self._conditions.of_overlaps() if outs else ()
        lines = (f"    {line}" for line in _statements(checks))
        self._add("try:", *lines, "except ZeroDivisionError: return None")
        allocated = [] if outs else self._conditions.results
        self._find_launcher(allocated)
        self._add("if stream is not None: stream = stream_handle(stream)")
        for result in allocated:
            self._allocate(result)
        values = "".join(f"{name}, " for name in self._checker.value_names)
        as_tuple = len(results) > 1 or (self._family is not None and self._family.returns_tuple)
        returned = ", ".join(f"p{index}" for index in results) + "," * as_tuple
        if self._launches:
            self._refuse(f"not launcher.run(({values}), library, stream)")
            self._add(*(f"library.mark_written(p{index})" for index in results if outs))
            self._add(f"return {returned}")
        else:
            reading = self._constant(Reading)
            self._add(f"return {reading}(key, launcher.ordinal, ({values}), ({returned}))")
        return "def call(args, outs, stream, file=None):\n" + "".join(
            f"    {line}\n" for line in self._lines
        )

    def _add(self, *lines: str) -> None:
        self._lines += lines

    def _refuse(self, *conditions: str) -> None:
        if conditions:
            self._add(f"if {' or '.join(conditions)}: return None")

    def _constant(self, value: object) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _check_constant(self, source: str, example: object) -> None:
        kind, value = self._constant(type(example)), self._constant(example)
        # Equal tuples may still differ as 1 does from 1.0.
        same = (
            f"repr({source}) == repr({value})" if type(example) is tuple else f"{source} == {value}"
        )
        unequal = f" and not (type({source}) is {kind} and {same})"
        self._refuse(f"{source} is not {value}" + unequal * equality_is_exact(example))

    def _read_number(self, index: int, source: str, example: object) -> None:
        low, high = DTYPES[self._checker.parameters[index].dtype].finite_range
        self._add(f"arg{index} = {source}")
        self._refuse(
            f"type(arg{index}) is not {self._constant(type(example))}",
            f"not {low} <= arg{index} <= {high}",
        )

    def _read_tensor(self, array: Array, source: str, example: Any) -> None:
        tensor, is_first = f"p{array.position}", array is self._conditions.arrays[0]
        accessors, width = self._library.accessors, dtype_of(example.dtype).bytes
        device = accessors.device.format(tensor)
        self._add(f"{tensor} = {source}")
        self._refuse(
            f"type({tensor}) not in tensors",
            f"{tensor}.dtype is not {self._constant(example.dtype)}",
            *filter(None, [accessors.is_unusual.format(tensor)]),
            *([] if is_first else [f"{device} != device"]),
        )
        if is_first:
            self._add(f"device = {device}")
        self._add(
            "try:",
            f"    [{', '.join(array.extents)}] = {tensor}.shape",
            f"    [{', '.join(array.steps)}] = {accessors.strides.format(tensor)}",
            f"    {array.address} = {accessors.address.format(tensor)}",
            "except (ValueError, RuntimeError): return None",
        )
        self._refuse(f"not {array.address}")
        if accessors.counts_bytes and width > 1:
            self._refuse(f"({' | '.join([array.address, *array.steps])}) % {width}")
            self._add(*(f"{step} //= {width}" for step in array.steps))

    def _find_launcher(self, allocated: Sequence[Array]) -> None:
        # The caller of a list's shortcut asks once for the whole list.
        self._refuse("may_have_tangents()", *["is_intercepted(torch)"] * self._launches)
        kind, classes = ["device"], []
        if family := self._family:
            meaning, current = map(self._constant, (family.meaning, family.current_meaning))
            self._refuse(f"{current}() is not {meaning}")
            extents, row_class = self._conditions.extents, self._constant(family.row_class)
            # An extent of 1 may broadcast, or fit another stride order.
            kind += [f"{x} == 1" if name in family.free else x for name, x in extents.items()]
            kind += [f"{python_source(text, extents)} == 1" for text in family.derived]
            for array in self._conditions.arrays:
                kind += _stride_classes(array, is_new=array in allocated)
            classes = [f"{row_class}{python_source(size, extents)}, " for size in family.sizes]
        filed_under = "key" if self._launches else "(device, ())"
        self._add(
            f"key = ({', '.join(kind)}), ({''.join(classes)})",
            f"if file is not None: return file(*{filed_under})",
            f"launcher = launchers.get({filed_under}) or borrow(*{filed_under})",
        )
        self._refuse("launcher is None")

    def _allocate(self, result: Array) -> None:
        tensor, dtype = f"p{result.position}", result.parameter.dtype
        shape, steps = (
            "".join(f"{n}, " for n in names) for names in (result.extents, result.steps)
        )
        layout = f"({shape}), ({steps}), launcher.ordinal"
        allocate = self._constant(self._library.allocator(dtype))
        self._add(
            f"if stream is None: {tensor} = {allocate}({layout})",
            f"else: {tensor} = library.empty({dtype!r}, {layout}, stream)[0]",
            f"{result.address} = {self._library.accessors.address.format(tensor)}",
        )


def _statements(checks: Iterable[Check]) -> Iterator[str]:
    for check in checks:
        if isinstance(check, Definition):
            yield f"{check.name} = {inlined(check.value)}"
        elif isinstance(check, Branch):
            yield f"if {inlined(check.is_rare)}: return None"
            yield from _statements(check.usual)
        else:
            yield f"if not ({inlined(check.holds)}): return None"


def _stride_classes(array: Array, is_new: bool) -> list[str]:
    """The array's alignment, and whether its batches follow on as more rows would."""
    sizes, strides, width = array.sizes, array.strides, DTYPES[array.parameter.dtype].bytes
    pitches = [f"{stride} * {width}" for stride in strides[:-1]]
    # A new result's address will be aligned.
    offsets = " | ".join(pitches if is_new else [array.address, *pitches])
    key = [f"({offsets or 0}) % {MAX_ALIGNMENT}"]
    return [*key, f"{strides[0]} == {sizes[1]} * {strides[1]}"] if len(sizes) > 2 else key
