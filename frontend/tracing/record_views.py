"""Records ranges, reshapes and concatenations, with NumPy's meaning."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    REDUCE,
    TAKE,
    TRANSPOSE,
    Node,
    depth_first,
    is_elementwise,
)
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.constants import constant_in
from gemmc.frontend.tracing.graph import Value, active_recorder, record
from gemmc.frontend.tracing.promotion import cast, promote
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD

_LARGEST = 2**31 - 1


def end_of_range(given: object) -> int:
    return constant_in("the end of a range", given, -_LARGEST, _LARGEST)


def ranged(value: Value, axis: int, start: int, stop: object) -> Value:
    """`value[start:stop]` along an axis. It goes before a transpose, which then copies nothing."""
    if value.node.op == TRANSPOSE:
        turned = axis if axis < value.ndim - 2 else 2 * value.ndim - 3 - axis
        source = active_recorder().operand_of(value)
        return record(TRANSPOSE, value.dtype, ranged(source, turned, start, stop))
    ends = (start,) if stop is None else (start, end_of_range(stop))
    if ends == (0,):
        return value
    node = Node(RANGE, value.dtype, value.ndim, (value.number,), axis, block=ends)
    return active_recorder().add(node)


def refolded(what: str, value: Value, axis: int, axes: int, shape: object) -> Value:
    """The same elements, with `shape` in place of so many `axes`."""
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = tuple(constant_in(f"a size of {what}", size, -1, _LARGEST) for size in given)
    if not sizes or 0 in sizes or sizes.count(-1) > 1:
        raise error_here(f"{what} takes sizes above 0, and -1 for at most one; found {shape!r}")
    ndim = value.ndim - axes + len(sizes)
    node = Node(REFOLD, value.dtype, ndim, (value.number,), axis, block=sizes, start=(axes,))
    return active_recorder().add(node)


def with_new_axis(value: Value, axis: int) -> Value:
    """Totals that dropped just that axis keep it instead, and so need no view.

    A take gives the axis to its source or to its index, which are in memory in any case.
    """
    recorder = active_recorder()
    nodes = recorder.nodes
    if value.node.op == TAKE:
        source, index = (Value(number, nodes[number]) for number in value.node.operands)
        first = int(value.node.detail)
        if axis <= first:
            source, first = with_new_axis(source, axis), first + 1
        elif axis < first + index.ndim:
            index = with_new_axis(index, axis - first)
        else:
            source = with_new_axis(source, axis - index.ndim + 1)
        arrays = source.number, index.number
        return recorder.add(Node(TAKE, value.dtype, value.ndim + 1, arrays, first))

    def made_of(number: int) -> list[int]:
        operands = nodes[number].operands if is_elementwise(nodes[number]) else ()
        return [x for x in operands if nodes[x].ndim]

    block = tuple(WHOLE if dim == axis else 1 for dim in range(value.ndim + 1))
    work = list(depth_first([value.number], made_of))
    leaves = (nodes[number] for number in work if not is_elementwise(nodes[number]))
    if any((x.op, x.block, x.ndim) != (REDUCE, block, value.ndim) for x in leaves):
        return refolded("a new axis", value, axis, 0, 1)
    kept: dict[int, Value] = {}
    for number in work:
        node, own = nodes[number], made_of(number)
        operands = tuple(kept[x].number if x in own else x for x in node.operands)
        kept[number] = recorder.add(node._replace(ndim=value.ndim + 1, operands=operands))
    return kept[value.number]


def concatenated(values: Sequence[Value], axis: int) -> Value:
    if len({value.ndim for value in values}) > 1:
        ranks = " and ".join(str(value.ndim) for value in values)
        raise error_here(f"concatenate takes values of one rank, found {ranks}")
    if len({value.dtype for value in values}) > 1:
        values = promote(*values)
    return record(CONCAT, values[0].dtype, *values, detail=axis) if values[1:] else values[0]


def cast_early(value: Value, dtype: str) -> Value:
    """A cast that narrows goes before the reshapes of a computed value, so that less is stored."""
    recorder = active_recorder()
    source = value
    while source.node.op == REFOLD:
        source = recorder.operand_of(source)
    narrows = DTYPES[dtype].bits < DTYPES[value.dtype].bits
    if source is value or source.node.op in (ARGUMENT, RANGE) or not narrows:
        return cast(value, dtype)
    inner = cast_early(recorder.operand_of(value), dtype)
    return recorder.add(value.node._replace(dtype=dtype, operands=(inner.number,)))
