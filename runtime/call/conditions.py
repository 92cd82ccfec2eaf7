"""The checks of a call's arrays, as one list of definitions and conditions on integers.

The list follows from the signature. `argument_checks.py` evaluates it, `fast_path.py`
prints it as Python and `c_header/parameters.py` prints it as C. Each of those reads its own kind of
array, checks the rank and supplies these names, here for parameter 3:

    extent3_1, step3_1    the array's extent along its axis 1, and its stride there in elements
    arg3_address          where it starts
    memory3               its elements, for `meet(a, b)`, which tells whether two share a byte

The list defines the `arg3_size1` and `arg3_stride1` of a kernel's description, and the extents and
steps of each result that is to be allocated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gemmc.runtime.arrays.layout import dense_strides, memory_order
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Definition, Expression, Parameter, Signature
from gemmc.runtime.format.expressions import FUNCTIONS, Values, evaluate, names_in, renamed

MAX_ELEMENTS = 2**56


class Condition(NamedTuple):
    """What a call must satisfy. `rule` says so in words, and `explain` adds the values found."""

    holds: Expression
    rule: str
    explain: Callable[[Values], str] | None = None


class Branch(NamedTuple):
    """Sets apart a case that few calls meet, so that the fast path can simply decline it."""

    is_rare: Expression
    rare: Sequence[Check]
    usual: Sequence[Check] = ()


Check = Definition | Condition | Branch


class Array:
    """An array parameter, with the names that the list has for it."""

    def __init__(self, position: int, parameter: Parameter, label: str) -> None:
        self.position, self.parameter, self.label = position, parameter, label
        self.shape = parameter.shape or ()
        self.extents = [f"extent{position}_{axis}" for axis in range(len(self.shape))]
        self.steps = [f"step{position}_{axis}" for axis in range(len(self.shape))]
        self.sizes = [f"arg{position}_size{dim}" for dim in range(len(parameter.axes))]
        self.strides = [f"arg{position}_stride{dim}" for dim in range(len(parameter.axes))]
        self.address, self.memory = f"arg{position}_address", f"memory{position}"
        self.is_empty = f"not ({_all(self.extents)})"

    def found_shape(self, values: Values) -> tuple[int, ...]:
        return tuple(int(values[name]) for name in self.extents)

    def found_steps(self, values: Values) -> tuple[int, ...]:
        return tuple(int(values[name]) for name in self.steps)

    def require(self, holds: Expression, rule: str, with_example: bool = False) -> Condition:
        """A condition on the array's strides."""

        def explain(values: Values) -> str:
            shape = self.found_shape(values)
            found = f"{self.label} has shape {shape} and strides {self.found_steps(values)}"
            example = f"; for example strides {dense_strides(shape, self.parameter.axes)}"
            return f"{found}, but {rule}{example * with_example}"

        return Condition(holds, f"{self.label}: {rule}", explain)


class Conditions:
    """Derives a signature's checks. `result_labels` are what messages call the results."""

    def __init__(self, signature: Signature, result_labels: Sequence[str]) -> None:
        arguments = [(i, p) for i, p in enumerate(signature.arguments) if p.shape is not None]
        self.inputs = [Array(i, parameter, parameter.name) for i, parameter in arguments]
        positions = itertools.count(len(signature.arguments))
        self.results = list(map(Array, positions, signature.results, result_labels))
        self.arrays = self.inputs + self.results
        self._in_place = {(i, self.results[result].position) for i, result in signature.in_place}

        # The first argument axis that bears a name decides that name's extent.
        self._sources: dict[str, tuple[Array, int]] = {}
        for array in self.inputs:
            for axis, text in enumerate(array.shape):
                if text.isidentifier() and text not in FUNCTIONS:
                    self._sources.setdefault(text, (array, axis))
        self.extents = {name: array.extents[axis] for name, (array, axis) in self._sources.items()}
        """For each name in the signature's shapes, the extent that it stands for."""
        self._wanted = {t: renamed(t, self.extents) for array in self.arrays for t in array.shape}

    def of_layouts(self, widths: Mapping[Array, int]) -> Iterator[Check]:
        """The checks that need no address.

        `widths` has the bytes of an element of each array that is passed. A result that it lacks
        is to be allocated.
        """
        for array, width in widths.items():
            if array.parameter.packed_axis is not None and width > 1:
                yield from _as_bytes(array, array.parameter.packed_axis, width)
        for array in widths:
            for axis, text in enumerate(array.shape):
                if self._wanted[text] != array.extents[axis]:
                    yield self._extent(array, axis)
        for array in self.arrays:
            if array in widths:
                yield from _passed(array, is_result=array in self.results)
            else:
                yield from _allocated(array, [self._wanted[text] for text in array.shape])

    def of_overlaps(self) -> Iterator[Check]:
        """The checks that follow those of the layouts, where the results are passed in.

        CTAs run in any order, so a result may overlap only the argument that it replaces.
        """
        for array in self.arrays:
            span = f"({_reach(array, 0)}) * {DTYPES[array.parameter.dtype].bytes}"
            yield Definition(f"end{array.position}", f"{array.address} + {span}")
        for other, result in itertools.combinations(self.arrays, 2):
            if result not in self.results:
                continue
            near = f"{other.address} < end{result.position}"
            near += f" and {result.address} < end{other.position}"
            rule = (
                "it may share memory only with an epilogue input that is indexed the same way, "
                "and that no later launch reads"
            )
            if (other.position, result.position) in self._in_place:
                near += f" and not ({_same_view(other, result)})"
                rule = "to work in place they must be the very same view"
            # Windows of one buffer may interleave, so spans that meet prove nothing.
            apart = f"not meet({other.memory}, {result.memory})"
            yield Branch(near, [Condition(apart, f"{result.label} overlaps {other.label}; {rule}")])

    def _extent(self, array: Array, axis: int) -> Condition:
        text = array.shape[axis]
        rule, wanted = f"its axis {axis} must be {text}", self._wanted[text]

        def explain(values: Values) -> str:
            unit = "" if array.parameter.packed_axis is None else " in bytes"
            problem = f"{array.label} has shape {array.found_shape(values)}{unit}, but {rule}"
            problem += "" if text.isdigit() else f" = {evaluate(wanted, values)}"
            for name in filter(self._sources.__contains__, names_in(text)):
                source, source_axis = self._sources[name]
                problem += (
                    f"; {name} is axis {source_axis} of {source.label}, "
                    f"which has shape {source.found_shape(values)}"
                )
            return problem

        in_full = f"{array.label} must have the shape ({', '.join(array.shape)})"
        return Condition(f"{array.extents[axis]} == ({wanted})", in_full, explain)


def layout_rule(parameter: Parameter) -> str:
    """Says which strides a parameter's `axes` allow."""
    order = tuple(axis for group in parameter.axes for axis in group)
    rules = [f"axis {a} of extent 1" for a in range(len(parameter.shape or ())) if a not in order]
    rules += [f"stride 1 on axis {group[-1]}" for group in parameter.axes[-1:] if group]
    rules += [f"no gaps between axes {group}" for group in parameter.axes if len(group) > 1]
    listed = ", ".join([*rules, "no negative stride"])
    return f"the stride order {order}, outermost first, with {listed}"


def _as_bytes(array: Array, axis: int, width: int) -> Iterator[Check]:
    """Redefines a packed array as its bytes, laid along `axis`."""
    extent, step = array.extents[axis], array.steps[axis]
    rule = f"packed elements wider than a byte need stride 1 on their packed axis, {axis}"
    yield array.require(f"{step} == 1 or {extent} == 1 or {array.is_empty}", rule)
    for name in (extent, *array.steps):
        yield Definition(name, "1" if name == step else f"{name} * {width}")


def _passed(array: Array, is_result: bool) -> Iterator[Check]:
    """Folds a caller's array into the kernel's tensor."""
    holds = []
    for group, stride in zip(array.parameter.axes, array.strides, strict=True):
        for at, axis in enumerate(group[:-1]):
            inner = _product(array.extents[each] for each in group[at + 1 :])
            holds.append(f"{array.steps[axis]} == {stride} * {inner} or {array.extents[axis]} == 1")
    holds += [f"{stride} >= 0" for stride in array.strides[:-1]]
    if array.strides:
        holds.append(f"{array.strides[-1]} == 1 or {array.sizes[-1]} == 1")
    usual = [*_strides(array), *_require_layout(array, holds)]
    if is_result and len(array.sizes) > 1:
        usual.append(_distinct_elements(array))
    yield from _folded(array, Branch(array.is_empty, _strides_if_empty(array), usual))


def _allocated(array: Array, wanted: Sequence[Expression]) -> Iterator[Check]:
    """Lays a new result out without gaps, and folds it."""

    def dense(extents: Sequence[Expression]) -> Iterator[Check]:
        order = memory_order(len(extents), array.parameter.axes)
        for at, axis in enumerate(order, 1):
            yield Definition(array.steps[axis], _product(extents[inner] for inner in order[at:]))
        yield Condition(f"{_product(extents)} <= {MAX_ELEMENTS}", rule)

    rule = f"{array.parameter.name} would have a negative extent or more than 2^56 elements"
    yield from map(Definition, array.extents, wanted)
    rare = [
        Condition(_all(f"{extent} >= 0" for extent in array.extents), rule),
        *dense([f"max({extent}, 1)" for extent in array.extents]),
        *_strides_if_empty(array),
    ]
    is_rare = f"not ({_all(f'{extent} > 0' for extent in array.extents)})"
    yield from _folded(array, Branch(is_rare, rare, [*dense(array.extents), *_strides(array)]))


def _folded(array: Array, strides: Branch) -> Iterator[Check]:
    axes = array.parameter.axes
    for size, group in zip(array.sizes, axes, strict=True):
        yield Definition(size, _product(array.extents[axis] for axis in group))
    yield strides
    left_out = (e for axis, e in enumerate(array.extents) if not any(axis in g for g in axes))
    yield from _require_layout(array, [f"{extent} == 1" for extent in left_out])


def _require_layout(array: Array, conditions: Sequence[Expression]) -> Iterator[Check]:
    if conditions:
        rule = f"the kernel takes {layout_rule(array.parameter)}"
        yield array.require(_all(conditions), rule, with_example=True)


def _strides(array: Array) -> Iterator[Check]:
    """Defines each stride as the step of its innermost axis that has more than one element."""
    for stride, group in zip(array.strides, array.parameter.axes, strict=True):
        cases = (f"{array.steps[a]} if {array.extents[a]} > 1 else " for a in reversed(group))
        yield Definition(stride, f"{''.join(cases)}0")


def _strides_if_empty(array: Array) -> list[Check]:
    """Nothing is read, so any steps fit. The kernel gets strides that every guard accepts."""
    last = [f"1 if {size} > 1 else 0" for size in array.sizes[-1:]]
    return list(map(Definition, array.strides, ["0"] * (len(array.sizes) - 1) + last))


def _distinct_elements(array: Array) -> Branch:
    """Each axis must step over all that the axes with smaller strides reach, in any order."""
    dims = list(zip(array.sizes, array.strides, strict=True))
    in_order, in_any_order = [], []
    for dim, (size, stride) in enumerate(dims):
        others = dims[:dim] + dims[dim + 1 :]
        reach = " + ".join(f"(({n} - 1) * {s} if {s} <= {stride} else 0)" for n, s in others)
        in_any_order.append(f"{stride} > {reach} or {size} == 1")
        in_order.append(f"{stride} >= {_reach(array, dim + 1)} or {size} == 1")
    rule = "its elements overlap; each needs its own memory"
    return Branch(f"not ({_all(in_order[:-1])})", [array.require(_all(in_any_order), rule)])


def _reach(array: Array, first: int) -> Expression:
    """The elements that the kernel's axes span from `first` on. The last one is contiguous."""
    outer = zip(array.sizes[first:-1], array.strides[first:-1], strict=True)
    return " + ".join([*(f"({n} - 1) * {s}" for n, s in outer), *array.sizes[-1:]]) or "1"


def _same_view(a: Array, b: Array) -> Expression:
    if (a.parameter.dtype, len(a.shape)) != (b.parameter.dtype, len(b.shape)):
        return "0"
    axes = zip(a.extents, b.extents, a.steps, b.steps, strict=True)
    alike = (f"{m} == {n} and ({s} == {t} or {n} == 1)" for m, n, s, t in axes)
    return _all([f"{a.address} == {b.address}", *alike])


def _all(conditions: Iterable[Expression]) -> Expression:
    return " and ".join(f"({condition})" for condition in conditions) or "1"


def _product(factors: Iterable[Expression]) -> Expression:
    return " * ".join(factors) or "1"
