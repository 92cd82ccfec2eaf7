"""Joins the programs of kernels that feed one another into one program.

The linked program takes each array once, with its axes unfolded, and each kernel's own view of it
becomes expressions in those. What a kernel's signature checked becomes part of the guard. So a
linked program needs nothing of its runtime but code from several modules.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import Alias, Aliases, Strided, folded, product
from gemmc.runtime.format.description import (
    VIEWED_EXTENT,
    WORKSPACE_ALIGNMENT,
    Assumption,
    Definition,
    Expression,
    Launch,
    Module,
    Parameter,
    Program,
    Scalar,
    Signature,
    TensorMap,
    Variant,
)
from gemmc.runtime.format.expressions import substituted
from gemmc.runtime.views import MAX_ALIGNMENT

_KERNELS_OFFSET = "kernels_offset"


class Intermediate(NamedTuple):
    """An array in the workspace, which one kernel writes and later ones read.

    Its axes lie in memory in `order`, outermost first. A padded one has rows that TMA can copy.
    """

    order: tuple[int, ...]
    is_padded: bool

    def row_unit(self, dtype: str) -> int:
        """The elements that divide its pitch."""
        return MAX_ALIGNMENT // DTYPES[dtype].bytes if self.is_padded else 1

    def folds_to(self, axes: Sequence[Sequence[int]]) -> bool:
        """Whether a kernel can take it so, whatever its sizes."""
        groups = [tuple(group) for group in axes if group]
        return sum(groups, ()) == self.order and not (self.is_padded and len(groups[-1]) > 1)


class KernelCall(NamedTuple):
    """A kernel's signature, and the value that each of its arguments and then results is.

    Values are numbered through the linked program's arguments, its results, the intermediates and
    the values that lie in another's memory.
    """

    signature: Signature
    values: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.values[: len(self.signature.arguments)]

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.values[len(self.signature.arguments) :]

    @property
    def parameters(self) -> list[tuple[int, Parameter]]:
        own = self.signature.arguments + self.signature.results
        return list(zip(self.values, own, strict=True))


class Linkage:
    """How `calls` make up a function, whose parameters get their names and types from `outline`.

    Shapes and axes follow from the kernels'. But `outline` has the rank and the axes of an argument
    that one of the `aliases` views, and of a result that is such a view.
    """

    def __init__(
        self,
        outline: Signature,
        calls: Sequence[KernelCall],
        intermediates: Sequence[Intermediate],
        aliases: Iterable[Alias] = (),
    ) -> None:
        self.calls, self.aliases = calls, Aliases(aliases)
        named = outline.arguments + outline.results
        self.intermediates = dict(enumerate(intermediates, len(named)))
        self._argument_count, self._named_count = len(outline.arguments), len(named)
        # Each value as the first kernel that has it sees it, with the linked program's names.
        self._values: dict[int, Parameter] = {}
        self.extents: list[dict[str, Expression]] = []
        """For each kernel, what each of its extents is in the linked signature."""
        sources = {source for alias in self.aliases.all for source in alias.sources}
        for value in sources.intersection(range(self._argument_count)):
            dims = range(len(named[value].shape or ()))
            shape = tuple(f"{VIEWED_EXTENT}{value}_{axis}" for axis in dims)
            self._values[value] = replace(named[value], shape=shape)
        self._add_views()
        for call in calls:
            self._add(call)
            self._add_views()
        views = {alias.value for alias in self.aliases.all}
        for value, given in enumerate(named):
            own = self._values[value]
            groups = (given if value in views else own).axes
            axes = tuple(part for group in groups for part in (zip(group) if group else [()]))
            self._values[value] = replace(
                own, name=given.name, dtype=given.dtype, encoding=given.encoding, axes=axes
            )
        parameters = [self._values[value] for value in range(len(named))]
        self.signature = Signature(
            tuple(parameters[: self._argument_count]), tuple(parameters[self._argument_count :])
        )

    def link(self, name: str, mlir: str, programs: Sequence[Program]) -> Program:
        """Links a program for each call. Its n-th variant takes each one's n-th, or else last."""
        count = max(len(program.variants) for program in programs)
        variants = (
            self._variant([each.variants[min(index, len(each.variants) - 1)] for each in programs])
            for index in range(count)
        )
        signature = replace(self.signature, in_place=tuple(self._in_place(programs)))
        return Program(name, mlir, signature, tuple(variants))

    def _add(self, call: KernelCall) -> None:
        """An extent is that of an array which an earlier kernel had; failing that, it is new."""
        extents: dict[str, Expression] = {}
        taken = {name for known in self._values.values() for name in known.shape or ()}
        for value, own in sorted(call.parameters, key=lambda pair: pair[0] not in self._values):
            for axis, text in enumerate(own.shape or ()):
                if not text.isidentifier() or text in extents:
                    continue
                if value in self._values:
                    extents[text] = (self._values[value].shape or ())[axis]
                else:
                    spellings = (text + "_" * bool(n) + str(n or "") for n in range(len(taken) + 1))
                    extents[text] = next(each for each in spellings if each not in taken)
                    taken.add(extents[text])
        self.extents.append(extents)
        for value, own in call.parameters:
            self._values.setdefault(value, with_extents(own, extents))
            for axis, text in enumerate(own.shape or ()):
                wanted, known = substituted(text, extents), (self._values[value].shape or ())[axis]
                if wanted != known and wanted.isidentifier() and known.isidentifier():
                    self._equate(*sorted((wanted, known), key=lambda name: (len(name), name)))

    def _add_views(self) -> None:
        """Gives a shape to each whose sources have one."""
        for view, sources, value, _ in self.aliases.all:
            if value not in self._values and all(source in self._values for source in sources):
                shape = view.shape([self._values[source].shape or () for source in sources])
                self._values[value] = replace(self._values[sources[0]], shape=shape)

    def _equate(self, kept: str, dropped: str) -> None:
        names = {dropped: kept}
        self._values = {value: with_extents(own, names) for value, own in self._values.items()}
        for extents in self.extents:
            extents.update({own: substituted(text, names) for own, text in extents.items()})

    def _in_place(self, programs: Sequence[Program]) -> Iterator[tuple[int, int]]:
        """A result may replace an argument that no later kernel reads, if its own lets it."""
        results = range(self._argument_count, self._named_count)
        for index, (call, program) in enumerate(zip(self.calls, programs, strict=True)):
            remaining = [self.aliases.root(x) for each in self.calls[index:] for x in each.inputs]
            for argument, result in program.signature.in_place:
                read, written = call.inputs[argument], call.outputs[result]
                if (
                    remaining.count(read) == 1
                    and read < self._argument_count
                    and written in results
                ):
                    yield read, written - self._argument_count
            done = set(range(self._argument_count)).difference(remaining)
            for read, written in itertools.product(sorted(done), call.outputs):
                own, other = self._values[read], self._values[written]
                # Extents of different names may be equal, so a call compares those.
                is_alike = own.shape is not None and len(own.shape) == len(other.shape or ())
                if is_alike and own.dtype == other.dtype and written in results:
                    yield read, written - self._argument_count

    def _variant(self, variants: Sequence[Variant]) -> Variant:
        definitions, launches, workspaces = list(self._offsets()), [], []
        guard = list(self._checks_of_views())
        modules: list[Module] = []
        for index, variant in enumerate(variants):
            call, (module,) = self.calls[index], variant.modules
            modules += [module] * (module not in modules)
            names = self._names_of(call)
            own = {each.name: f"{each.name}_{index}" for each in variant.definitions}
            guard += self._checks(call, self.extents[index])
            guard += self._guard(variant.guard, call, names)
            names |= own | {"workspace": f"workspace + {_KERNELS_OFFSET}"}
            definitions += [
                Definition(own[each.name], substituted(each.value, names))
                for each in variant.definitions
            ]
            launches += [_moved(each, names, modules.index(module)) for each in variant.launches]
            workspaces.append(substituted(variant.workspace_bytes, names))
        first, *further = modules
        return Variant(
            target=variants[0].target,
            config=first.config,
            guard=tuple({x.condition: x for x in guard if folded(x.condition) != "1"}.values()),
            launches=tuple(launches),
            workspace_bytes=f"{_KERNELS_OFFSET} + {_largest(workspaces)}",
            ptx=first.ptx,
            cubin=first.cubin,
            definitions=tuple(definitions),
            further=tuple(further),
        )

    @cached_property
    def _slots(self) -> list[list[int]]:
        """The intermediates that share memory. One takes a slot whose readers have all ended."""
        uses: dict[int, list[int]] = {}
        for at, call in enumerate(self.calls):
            for value in filter(
                self.intermediates.__contains__, map(self.aliases.root, call.values)
            ):
                uses.setdefault(value, []).append(at)
        slots: list[list[int]] = []
        for value, (first, *_) in uses.items():
            if free := next((slot for slot in slots if uses[slot[-1]][-1] < first), None):
                free.append(value)
            else:
                slots.append([value])
        return slots

    def _offsets(self) -> Iterator[Definition]:
        """Where each slot starts, and then the workspace that the kernels take turns to use."""
        end, step = "0", WORKSPACE_ALIGNMENT
        for number, slot in enumerate(self._slots):
            yield Definition(f"slot{number}", end)
            size = _largest(map(self._bytes, slot))
            end = f"slot{number} + ceildiv({size}, {step}) * {step}"
        yield Definition(_KERNELS_OFFSET, end)

    def _stored_extents(self, value: int) -> list[Expression]:
        """An intermediate's extents in memory, outermost first, with the padding of its rows."""
        layout, parameter = self.intermediates[value], self._values[value]
        stored = [self._in_variant((parameter.shape or ())[axis]) for axis in layout.order]
        if (unit := layout.row_unit(parameter.dtype)) > 1:
            stored[-1] = f"ceildiv({stored[-1]}, {unit}) * {unit}"
        return stored

    def _bytes(self, value: int) -> Expression:
        return product([*self._stored_extents(value), str(DTYPES[self._values[value].dtype].bytes)])

    def _array(self, value: int) -> Strided:
        parameter = self._values[value]
        axes = range(len(parameter.shape or ()))
        if (root := self.aliases.root(value)) != value:
            width = DTYPES[parameter.dtype].bytes
            return self.aliases.array(value, self._array(root), width, self._extents)
        if value not in self.intermediates:
            dims = {group[0]: dim for dim, group in enumerate(parameter.axes) if group}
            return Strided(
                [f"arg{value}_size{dims[axis]}" if axis in dims else "1" for axis in axes],
                [f"arg{value}_stride{dims[axis]}" if axis in dims else "0" for axis in axes],
                f"arg{value}_address",
            )
        steps = [self._dense_stride(value, [axis]) for axis in axes]
        slot = next(number for number, slot in enumerate(self._slots) if value in slot)
        return Strided(self._extents(value), steps, f"workspace + slot{slot}")

    def _extents(self, value: int) -> list[Expression]:
        return list(map(self._in_variant, self._values[value].shape or ()))

    def _dense_stride(self, value: int, group: Sequence[int]) -> Expression:
        """The stride of axes that follow one another in an intermediate."""
        order, stored = self.intermediates[value].order, self._stored_extents(value)
        size = product(self._in_variant((self._values[value].shape or ())[a]) for a in group)
        return product([f"{size} > 1", *stored[order.index(group[-1]) + 1 :]]) if group else "0"

    def _always_folds(self, value: int, own: Parameter) -> bool:
        layout = self.intermediates.get(value)
        return layout is not None and layout.folds_to(own.axes)

    def _in_variant(self, extent: Expression) -> Expression:
        """An expression of the signature, in the sizes of the arguments that give its names."""
        return substituted(extent, self._argument_sizes)

    @cached_property
    def _argument_sizes(self) -> dict[str, Expression]:
        sizes: dict[str, Expression] = {}
        for value, parameter in enumerate(self.signature.arguments):
            for text, size in zip(parameter.shape or (), self._array(value).extents, strict=True):
                sizes.setdefault(text, size)
        return sizes

    def _names_of(self, call: KernelCall) -> dict[str, Expression]:
        """What each name for a kernel's parameters stands for."""
        names: dict[str, Expression] = {}
        for position, (value, own) in enumerate(call.parameters):
            name, array = f"arg{position}", self._array(value)
            names |= {name: f"arg{value}", f"{name}_address": array.address}
            # An empty array has no pitches, as `fold` has seen to for the caller's own.
            is_given = value < self._named_count and value == self.aliases.root(value)
            has_pitches = "1" if is_given else f"{product(array.extents)} > 0"
            for dim, group in enumerate(own.axes):
                names[f"{name}_size{dim}"] = product(array.extents[axis] for axis in group)
                is_dense = self._always_folds(value, own)
                stride = self._dense_stride(value, group) if is_dense else array.stride(group)
                is_pitch = dim < len(own.axes) - 1
                names[f"{name}_stride{dim}"] = (
                    product([has_pitches, stride]) if is_pitch else stride
                )
        return names

    def _checks_of_views(self) -> Iterator[Assumption]:
        for alias in self.aliases.all:
            label = self._label(self.aliases.root(alias.value))
            for need in alias.view.needs(list(map(self._extents, alias.sources))):
                yield replace(need, message=f"in a view of {label}, {need.message}")
            joins = alias.joins(self._array(alias.host))
            yield Assumption(joins, f"the strides of {label} let a reshape join its axes")

    def _checks(self, call: KernelCall, extents: Mapping[str, Expression]) -> Iterator[Assumption]:
        """What a kernel's signature asks, and the linked one does not."""
        for value, own in call.parameters:
            known, array, label = self._values[value], self._array(value), self._label(value)
            for axis, text in enumerate(own.shape or ()):
                if (wanted := substituted(text, extents)) != (known.shape or ())[axis]:
                    condition = f"({array.extents[axis]}) == ({self._in_variant(wanted)})"
                    yield Assumption(condition, f"axis {axis} of {label} is {wanted}")
            is_checked = value < self._named_count and own.axes == known.axes
            if not is_checked and not self._always_folds(value, own):
                yield Assumption(
                    array.unless_empty(_fold_conditions(array, own)),
                    f"the strides of {label} let its axes fold to {own.axes}",
                )

    def _guard(
        self, guard: Iterable[Assumption], call: KernelCall, names: Mapping[str, Expression]
    ) -> Iterator[Assumption]:
        """A guard cannot know where an intermediate lies. It is as aligned as address 0."""
        origins = {"workspace": "0"} | {f"slot{at}": "0" for at in range(len(self.intermediates))}
        names = {name: substituted(text, origins) for name, text in names.items()}
        for condition, message in ((each.condition, each.message) for each in guard):
            worded = re.sub(r"\{arg(\d+)\}", lambda m: self._label(call.values[int(m[1])]), message)
            yield Assumption(substituted(condition, names), worded)

    def _label(self, value: int) -> str:
        if (root := self.aliases.root(value)) != value:
            return f"a view of {self._label(root)}"
        return "an intermediate" if value in self.intermediates else f"{{arg{value}}}"


def with_extents(parameter: Parameter, names: Mapping[str, Expression]) -> Parameter:
    """The parameter with these expressions in place of the names in its shape."""
    shape = parameter.shape and tuple(substituted(text, names) for text in parameter.shape)
    return replace(parameter, shape=shape)


def _moved(launch: Launch, names: Mapping[str, Expression], module: int) -> Launch:
    def moved(text: Expression) -> Expression:
        return text and substituted(text, names)

    def parameter(own: Scalar | TensorMap) -> Scalar | TensorMap:
        if isinstance(own, Scalar):
            return replace(own, value=moved(own.value))
        sizes, strides = (tuple(map(moved, texts)) for texts in (own.sizes, own.strides))
        address, rows = moved(own.address), moved(own.rows)
        return replace(own, address=address, sizes=sizes, strides=strides, rows=rows)

    return replace(
        launch,
        blocks=moved(launch.blocks),
        repeats=moved(launch.repeats),
        parameters=tuple(map(parameter, launch.parameters)),
        module=module,
    )


def _fold_conditions(array: Strided, parameter: Parameter) -> Iterator[Expression]:
    for axis, extent in enumerate(array.extents):
        if not any(axis in group for group in parameter.axes):
            yield f"{extent} == 1"
    for group in parameter.axes:
        yield from array.joins(group)
    for group in filter(None, parameter.axes[-1:]):
        size = product(array.extents[axis] for axis in group)
        yield f"{size} == 1 or ({array.stride(group)}) == 1"


def _largest(sizes: Iterable[Expression]) -> Expression:
    first, *others = dict.fromkeys(sizes)
    return f"max({', '.join([first, *others])})" if others else f"({first})"
