"""Writes the Python function that checks a call against one signature, and launches it.

It makes the planner's checks inline, on integers. Where one fails or is in doubt it returns None.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from gemmc.runtime.arrays.layout import MAX_ALIGNMENT
from gemmc.runtime.arrays.view import TensorLibrary
from gemmc.runtime.call.argument_checks import MAX_ELEMENTS, Planner
from gemmc.runtime.dtypes import DTYPES, dtype_of
from gemmc.runtime.format.description import Parameter
from gemmc.runtime.format.expressions import python_source
from gemmc.runtime.weights import Encoding


class Family(NamedTuple):
    """How a caller chooses among several kernels of one signature.

    Calls share a kernel if their alignments and their extents agree, except that the `rows` need
    only multiply to the same `row_class`.
    """

    rows: tuple[str, ...]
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
    """Parameter `i` is held as `p{i}`, with the extents `e{i}_{axis}` and strides `s{i}_{axis}`."""

    def __init__(self, planner: Planner, library: TensorLibrary, family: Family | None) -> None:
        self._library = library
        self._planner = planner
        self._family = family
        self._launches = family is None or family.launches
        self._lines: list[str] = []
        self._element_bytes: dict[int, int] = {}
        self._extents = {name: f"e{i}_{axis}" for name, (i, axis) in planner.extents.items()}
        self.constants: dict[str, Any] = {}

    def write(
        self, positions: Sequence[int], args: Sequence[Any], outs: Sequence[Any] | None
    ) -> str:
        """`call(args, outs, stream)`. With a `lesson` it runs nothing, but files that launcher."""
        parameters = self._planner.parameters
        results = range(len(positions), len(parameters))
        self._refuse(f"len(args) != {len(args)}")
        self._refuse(
            "outs is not None" if outs is None else f"not outs or len(outs) != {len(outs)}"
        )
        for position in sorted(set(range(len(args))) - set(positions)):
            self._check_constant(f"args[{position}]", args[position])
        given = [(f"args[{at}]", args[at]) for at in positions]
        given += [(f"outs[{at}]", out) for at, out in enumerate(outs or ())]
        for index, (source, example) in enumerate(given):
            read = self._read_number if parameters[index].shape is None else self._read_tensor
            read(index, source, example)
        arrays = list(self._element_bytes)
        for index in arrays:
            self._check_shape(index)
            self._fold(index)
        if outs is None:
            for index in results:
                self._lay_out(index)
        else:
            self._check_overlaps(arrays, results)
        self._find_launcher()
        self._add("if stream is not None: stream = stream_handle(stream)")
        if outs is None:
            for index in results:
                self._allocate(index)
        values = "".join(f"{name}, " for name in self._planner.value_names)
        as_tuple = len(results) > 1 or (self._family is not None and self._family.returns_tuple)
        returned = ", ".join(f"p{index}" for index in results) + "," * as_tuple
        if self._launches:
            self._refuse(f"not launcher.run(({values}), library, stream)")
            self._add(*(f"library.mark_written(p{index})" for index in results if outs))
            self._add(f"return {returned}")
        else:
            reading = self._constant(Reading)
            self._add(f"return {reading}(key, launcher.ordinal, ({values}), ({returned}))")
        return "def call(args, outs, stream, lesson=None):\n" + "".join(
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
        low, high = DTYPES[self._planner.parameters[index].dtype].finite_range
        self._add(f"arg{index} = {source}")
        self._refuse(
            f"type(arg{index}) is not {self._constant(type(example))}",
            f"not {low} <= arg{index} <= {high}",
        )

    def _read_tensor(self, index: int, source: str, example: Any) -> None:
        parameter, tensor = self._planner.parameters[index], f"p{index}"
        self._add(f"{tensor} = {source}")
        self._refuse(
            f"type({tensor}) not in tensors",
            f"{tensor}.dtype is not {self._constant(example.dtype)}",
            f"{tensor}.requires_grad and is_grad_enabled()",
            f"{tensor}.is_neg()",
            *([f"{tensor}.device != device"] if self._element_bytes else []),
        )
        if not self._element_bytes:
            self._add(f"device = {tensor}.device")
        extents, strides = (_variables(letter, index, parameter) for letter in "es")
        self._add(
            "try:",
            f"    [{', '.join(extents)}] = {tensor}.shape",
            f"    [{', '.join(strides)}] = {tensor}.stride()",
            f"    arg{index}_address = {tensor}.data_ptr()",
            "except (ValueError, RuntimeError): return None",
        )
        self._refuse(f"not arg{index}_address", *(f"not {extent}" for extent in extents))
        self._element_bytes[index] = DTYPES[parameter.dtype].bytes
        size, axis = dtype_of(example.dtype).bytes, parameter.packed_axis
        if axis is not None and size > 1:
            self._refuse(f"{strides[axis]} != 1 and {extents[axis]} > 1")
            self._add(*(f"{name} *= {size}" for name in (extents[axis], *strides)))
            self._add(f"{strides[axis]} = 1")

    def _check_shape(self, index: int) -> None:
        parameter = self._planner.parameters[index]
        wanted = [python_source(text, self._extents) for text in parameter.shape or ()]
        pairs = zip(_variables("e", index, parameter), wanted, strict=True)
        self._refuse(*(f"{found} != {extent}" for found, extent in pairs if f"({found})" != extent))

    def _fold(self, index: int) -> None:
        """As `arrays.fold` does, for an array that is not empty and has no negative stride."""
        parameter = self._planner.parameters[index]
        extents, strides = (_variables(letter, index, parameter) for letter in "es")
        used = {axis for group in parameter.axes for axis in group}
        self._refuse(*(f"{name} != 1" for axis, name in enumerate(extents) if axis not in used))
        for dimension, group in enumerate(parameter.axes):
            size, stride = f"arg{index}_size{dimension}", f"arg{index}_stride{dimension}"
            if not group:
                self._add(f"{size}, {stride} = 1, 0")
                continue
            self._add(f"{size} = {extents[group[-1]]}")
            self._add(f"{stride} = {strides[group[-1]]} if {size} > 1 else 0")
            for axis in reversed(group[:-1]):
                self._add(f"if {size} == 1 < {extents[axis]}: {stride} = {strides[axis]}")
                self._refuse(f"{extents[axis]} > 1 and {strides[axis]} != {stride} * {size}")
                self._add(f"{size} *= {extents[axis]}")
            if dimension == len(parameter.axes) - 1:
                self._refuse(f"{stride} != 1 and {size} > 1")

    def _check_overlaps(self, arrays: Sequence[int], results: range) -> None:
        """Only by spans. Arrays that interleave are left to the exact test."""
        parameters = self._planner.parameters
        for index in arrays:
            self._add("reach = 1")
            for dimension in reversed(range(len(parameters[index].axes))):
                size, stride = f"arg{index}_size{dimension}", f"arg{index}_stride{dimension}"
                if index in results:
                    self._refuse(f"{stride} < reach and {size} > 1")
                self._add(f"reach += ({size} - 1) * {stride}")
            self._add(f"end{index} = arg{index}_address + reach * {self._element_bytes[index]}")
        for result in results:
            for other in arrays[: arrays.index(result)]:
                clash = f"arg{other}_address < end{result} and arg{result}_address < end{other}"
                if (other, result - results.start) in self._planner.signature.in_place:
                    clash += f" and p{other} is not p{result}"
                self._refuse(clash)

    def _find_launcher(self) -> None:
        # The caller of a list's shortcut asks once for the whole list.
        self._refuse("may_have_tangents()", *["is_intercepted()"] * self._launches)
        key = ["device"]
        if family := self._family:
            meaning, current = map(self._constant, (family.meaning, family.current_meaning))
            self._refuse(f"{current}() is not {meaning}")
            key += self._extent_classes(family)
            for index in self._element_bytes:
                key += self._stride_classes(index)
        filed_under = "key" if self._launches else "device"
        self._add(
            f"key = {', '.join(key)}",
            "if lesson is not None:",
            f"    launchers[{filed_under}] = lesson",
            "    return None",
            f"launcher = launchers.get({filed_under})",
        )
        self._refuse("launcher is None")

    def _extent_classes(self, family: Family) -> list[str]:
        rows = [self._extents[name] for name in family.rows]
        key = [extent for extent in self._extents.values() if extent not in rows]
        key.append(f"{self._constant(family.row_class)}({' * '.join(rows) or 1})")
        # An extent of 1 may broadcast, or fit another stride order.
        return key + [f"{extent} == 1" for extent in rows]

    def _stride_classes(self, index: int) -> list[str]:
        """The array's alignment, and whether its batches follow on as more rows would."""
        rank, name = len(self._planner.parameters[index].axes), f"arg{index}"
        pitches = [f"{name}_stride{d} * {self._element_bytes[index]}" for d in range(rank - 1)]
        key = [f"({' | '.join([f'{name}_address', *pitches])}) % {MAX_ALIGNMENT}"]
        return key + [f"{name}_stride0 == {name}_size1 * {name}_stride1"] * (rank > 2)

    def _lay_out(self, index: int) -> None:
        """A new result, as `dense_strides` has it. Its address will be aligned."""
        parameter = self._planner.parameters[index]
        extents, strides = (_variables(letter, index, parameter) for letter in "es")
        for extent, text in zip(extents, parameter.shape or (), strict=True):
            self._add(f"{extent} = {python_source(text, self._extents)}")
        order = [axis for group in parameter.axes for axis in group]
        elements = "1"
        for axis in reversed([axis for axis in range(len(extents)) if axis not in order] + order):
            self._add(f"{strides[axis]} = {elements}")
            elements = f"{strides[axis]} * {extents[axis]}"
        self._refuse(*(f"{extent} < 1" for extent in extents), f"{elements} > {MAX_ELEMENTS}")
        self._fold(index)
        self._element_bytes[index] = DTYPES[parameter.dtype].bytes
        self._add(f"arg{index}_address = 0")

    def _allocate(self, index: int) -> None:
        parameter = self._planner.parameters[index]
        extents, strides = (_variables(letter, index, parameter) for letter in "es")
        shape, steps = ("".join(f"{name}, " for name in names) for names in (extents, strides))
        layout = f"({shape}), ({steps}), launcher.ordinal"
        self._add(
            f"if stream is None: p{index} = "
            f"{self._constant(self._library.allocator(parameter.dtype))}({layout})",
            f"else: p{index} = library.empty({parameter.dtype!r}, {layout}, stream)[0]",
            f"arg{index}_address = p{index}.data_ptr()",
        )


def _variables(letter: str, index: int, parameter: Parameter) -> list[str]:
    return [f"{letter}{index}_{axis}" for axis in range(len(parameter.shape or ()))]
