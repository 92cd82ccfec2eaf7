"""Gathers what a function's types and hints say about the extents of its problem axes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.analysis.axes import ProblemGraph, body_of, products_of
from gemmc.dialect.ir.attributes import argument_attributes, read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError, position_of
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.function_attrs import RAGGED_PARTS, SWAPPED
from gemmc.dialect.ops.problem_checks import spell_shape
from gemmc.dialect.plan.workload import AXIS_AFTER_SWAP, BATCH, K, M, N
from gemmc.dialect.rules.axes import Label, Labels, Use, uses_of
from gemmc.dialect.rules.graph import APPEND, DECOMPRESS, SPLIT
from gemmc.dialect.rules.signature import Division, divisions_of, extent_of_sweep, is_exact, merged

AXES = (BATCH, M, N, K)
ALIGN, SHAPE_HINT, PACKED_AXIS = "gemm.align", "gemm.shape_hint", "gemm.packed_axis"
_APPENDED_DEPTH = 64


@dataclass(frozen=True)
class Extents:
    """Extents go by the caller's names: m and n are those from before any operand swap.

    Axes that an argument ties together, as m and n in `x @ x.T`, are one extent, which takes the
    name of the first. An axis that an index picks from is an extent too, unless it is so tied.
    """

    # For each of the caller's axes that the problem has, its extent.
    of_axis: dict[str, str]
    # For each value that a result needs, its labels, with an extent in place of each axis.
    of_value: dict[Value, Labels]
    # Each with the value that asks for it.
    divisions: dict[Division, Value]
    static: dict[str, int]
    hinted: dict[str, int]

    def shape(self, value: Value, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """A value's shape when the extents have `sizes`; -1 where they do not settle it."""
        return tuple(label.count(sizes.get(label.axis, -1)) for label in self.of_value[value])

    def further_sizes(self, rows: int) -> dict[str, int]:
        """The extents that are no axis of the problem, as a type or a hint has them.

        Failing those, an appended K is short, and any other is as long as the `rows`.
        """
        labels = {label for each in self.of_value.values() for label in each}
        sizes = {x.axis: _APPENDED_DEPTH if x.is_appended else rows for x in labels}
        sizes |= self.hinted | self.static
        return {name: size for name, size in sizes.items() if name not in AXES}

    def spell(self, labels: Labels) -> str:
        """Sizes as a signature writes them."""
        return ", ".join(x.spell(is_exact=is_exact(x, self.divisions)) for x in labels)

    def counts_blocks(self, value: Value) -> bool:
        """Whether a value has an element for each block, of which the last may be short."""
        labels = self.of_value.get(value, ())
        return all(x.each == 1 for x in labels) and not all(
            is_exact(x, self.divisions) for x in labels
        )

    def parts_along(self, name: str) -> int:
        """How many parts a split makes of an extent; 1 if there is none."""
        return max(x.parts for labels in self.of_value.values() for x in labels if x.axis == name)


def extents_of(function: ir.OpView, graph: ProblemGraph | None = None) -> Extents:
    """A function's extents. Raises if types or hints disagree; `graph` spares reading it again."""
    graph = graph or ProblemGraph(body_of(function))
    callers = AXIS_AFTER_SWAP if read(function, SWAPPED) else {axis: axis for axis in AXES}
    is_square = any(op.symmetric or op.symmetric_sums for op in products_of(function))
    uses = _with_own_extents(graph)
    tied = _tie_axes(uses, callers, is_square)
    of_axis = {axis: name for axis, name in tied.items() if axis in AXES}

    def named(label: Label) -> Label:
        return label._replace(axis=tied[callers.get(label.axis, label.axis)])

    divisions = {
        division._replace(label=named(division.label)): graph.values[number]
        for division, number in _divisions(graph, read(function, RAGGED_PARTS, False))
    }
    extents = Extents(of_axis, {}, divisions, {}, {})
    for number, labels in uses:
        _add_value(function, extents, graph.values[number], tuple(map(named, labels)))
    for number, labels in uses:
        node = graph.nodes[number]
        if node.op == APPEND and node.block and (label := labels[int(node.detail)]).is_full:
            extents.static[named(label).axis] = node.block[1]
    for value in extents.of_value:
        _add_static_sizes(function, extents, value)
    for division, value in extents.divisions.items():
        if not division.holds(size := extents.static.get(division.extent, 0)):
            raise LocatedError(location_of(value, function), division.refusal(size))

    def is_coarse(value: Value) -> bool:
        return not all(label.is_full for label in extents.of_value.get(value, ()))

    for value in filter(is_coarse, extents.of_value):
        _check_block_counts(function, extents, value)
    # A count of blocks only bounds an extent, so the hints that state one go first.
    for value, hint in sorted(_hints(function), key=lambda pair: is_coarse(pair[0])):
        # An unused argument runs along no axis.
        if value in extents.of_value:
            _add_hint(function, extents, value, hint)
    return extents


def parameters_of(function: ir.OpView) -> list[tuple[Value, dict[str, object]]]:
    """The arguments and then the returned values, each with its attributes."""
    body = body_of(function)
    *_, terminator = body
    attributes = argument_attributes(function) + argument_attributes(function, "res_attrs")
    return list(zip([*body.arguments, *terminator.operands], attributes, strict=True))


def location_of(value: Value, function: ir.OpView) -> ir.Location:
    """Where a value is defined; the function, if that is all that has a place in a file."""
    return value.location if position_of(value.location) else function.location


def _hints(function: ir.OpView) -> Iterator[tuple[Value, tuple[int, ...]]]:
    for value, attributes in parameters_of(function):
        hint = attributes.get(SHAPE_HINT)
        if isinstance(hint, tuple):
            yield value, hint


def _with_own_extents(graph: ProblemGraph) -> list[Use]:
    """The graph's uses. Those of each sweep after the first run along axes of its own."""
    if len(graph.results_by_sweep) < 2:
        return list(graph.uses)
    return [
        Use(number, tuple(x._replace(axis=extent_of_sweep(x.axis, sweep)) for x in labels))
        for sweep, own in enumerate(graph.results_by_sweep)
        for number, labels in uses_of(graph.nodes, [graph.results[at] for at in own], graph.known)
    ]


def _tie_axes(uses: Iterable[Use], callers: Mapping[str, str], is_square: bool) -> dict[str, str]:
    """Two axes have one extent when one dimension of a value runs along both, one to one."""
    first_axis: dict[tuple[int, int], str] = {}
    ties = {(M, N)} if is_square else set()
    for number, labels in uses:
        for dim, label in enumerate(labels):
            axis = callers.get(label.axis, label.axis)
            ties.add((axis, first_axis.setdefault((number, dim), axis) if label.is_full else axis))
    return merged(ties, lambda axis: ((*AXES, axis).index(axis), axis))


def _divisions(graph: ProblemGraph, is_ragged: bool) -> list[tuple[Division, int]]:
    found = list(divisions_of(graph.nodes, graph.uses))
    splits = [pair for pair in found if graph.nodes[pair[1]].op == SPLIT]
    metadata = {node.operands[1] for node in graph.nodes if node.op == DECOMPRESS}
    # A kernel counts a part's blocks from the part's own start.

    def reason(array: int) -> str:
        kind = "metadata" if array in metadata else "scales"
        return f"starting each part on a whole block of {kind}"

    return found + [
        (
            Division(Label(label.axis, 1, split.divisor), label.block, reason(array)),
            number,
        )
        for split, number in splits[-1:]
        for array, labels in graph.uses
        if array in metadata or not is_ragged
        for label in labels
        if label.axis == split.extent and label.parts == 1 and label.block > 1
    ]


def _add_value(function: ir.OpView, extents: Extents, value: Value, labels: Labels) -> None:
    """A signature has one expression for each size, so all uses must come to the same."""
    known = extents.of_value.setdefault(value, labels)
    if any(a != b and not (a.is_whole and b.is_whole) for a, b in zip(known, labels, strict=True)):
        raise LocatedError(
            location_of(value, function),
            f"{value.type} is read both as ({extents.spell(known)}) and as "
            f"({extents.spell(labels)}); pass it as two arguments",
        )


def _add_static_sizes(function: ir.OpView, extents: Extents, value: Value) -> None:
    static = extents.static
    for label, size in zip(extents.of_value[value], shape_of(value), strict=True):
        if label.is_full and size >= 0 and static.setdefault(name := label.axis, size) != size:
            raise LocatedError(
                location_of(value, function),
                f"{value.type} makes {name} {size}, but another type makes it {static[name]}",
            )


def _check_block_counts(function: ir.OpView, extents: Extents, value: Value) -> None:
    wanted = extents.shape(value, extents.static)
    if any(0 <= size != count for size, count in zip(shape_of(value), wanted, strict=True)):
        sizes = extents.spell(extents.of_value[value])
        raise LocatedError(
            location_of(value, function),
            f"{value.type} has one element for each block, ({sizes}), "
            f"so the other types make its shape {spell_shape(wanted)}",
        )


def _add_hint(function: ir.OpView, extents: Extents, value: Value, hint: tuple[int, ...]) -> None:
    for label, size in zip(extents.of_value[value], hint, strict=True):
        if label.is_whole or label.length:
            known, source = label.count(1), "its range or period" if label.length else "its block"
        elif label.axis in extents.static:
            known, source = label.count(extents.static[label.axis]), "a type"
        else:
            largest = min(size // label.each * label.block * label.parts, 2**63 - 1)
            known, source = (
                label.count(extents.hinted.setdefault(label.axis, largest)),
                "another hint",
            )
        if known != size:
            what = "a size" if label.is_whole or label.length else extents.spell((label,))
            raise LocatedError(
                location_of(value, function),
                f"'{SHAPE_HINT}' makes {what} {size}, but {source} makes it {known}",
            )
