"""Records slices and reductions, with NumPy's meaning."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.ir.limits import STEPS
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import REDUCE, SLICE, SPREAD, Node
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.arithmetic import signless, wrapped
from gemmc.frontend.tracing.constants import axis_of, one_of
from gemmc.frontend.tracing.graph import Value, active_recorder, record
from gemmc.frontend.tracing.promotion import Operand, cast, is_float, promote
from gemmc.frontend.tracing.record_gather import gathered
from gemmc.frontend.tracing.record_views import end_of_range, ranged, with_new_axis

REDUCTIONS = ("sum", "mean", "max", "min")


def cuttable(what: str, value: Operand, min_rank: int = 0) -> Value:
    if not isinstance(value, Value) or value.ndim < min_rank:
        found = f"rank {value.ndim}" if isinstance(value, Value) else "a number"
        raise error_here(f"{what} takes a value of rank {min_rank} or more, found {found}")
    return value


def indexed(value: Operand, entries: list[object]) -> Value:
    """`value[a:b:p, None, ..., c:d:q]`, in which one entry may be an array of indices."""
    value = cuttable("slicing", value, min_rank=int(any(entry is None for entry in entries)))
    gap = next((at for at, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    before, after = entries[:gap], entries[gap + 1 :]
    if (missing := value.ndim - sum(entry is not None for entry in before + after)) < 0:
        raise error_here(f"found {value.ndim - missing} indices for a value of rank {value.ndim}")
    entries = [*before, *[slice(None)] * missing, *after]
    arrays = {axis: entry for axis, entry in enumerate(entries) if isinstance(entry, Value)}
    if len(arrays) > 1:
        raise error_here("a subscript takes one array of indices; for two axes, write x[i][:, j]")
    for axis, index in arrays.items():
        entries[axis] = slice(None)
        return gathered(indexed(value, entries), index, axis)
    starts, steps = [], []
    for axis, entry in enumerate(entry for entry in entries if entry is not None):
        if not isinstance(entry, slice):
            raise error_here(
                "an index of a traced value is a slice, None, one '...' or an array of integers "
                f"that the function takes or computes, found {entry!r}; "
                "for one line, write a range such as 0:1"
            )
        step = 1 if entry.step is None else one_of("a slice's step", entry.step, STEPS)
        steps.append(step)
        # A kernel takes steps in passing, from a start below the step.
        is_stepped = entry.stop is None and step > 1
        start = 0 if entry.start is None else end_of_range(entry.start)
        starts.append(start if is_stepped and 0 <= start < step else 0)
        value = ranged(value, axis, start - starts[-1], entry.stop)
    if max(steps, default=1) > 1:
        value = sliced(SLICE, value, tuple(starts), tuple(steps))
    for axis in (axis for axis, entry in enumerate(entries) if entry is None):
        value = with_new_axis(value, axis)
    return value


def sliced(op: str, value: Value, start: tuple[int, ...], block: tuple[int, ...]) -> Value:
    node = Node(op, value.dtype, value.ndim, (value.number,), block=block, start=start)
    return active_recorder().add(node)


def over_axes(kind: str, value: Operand, axis: object, keepdims: object, name: str = "") -> Value:
    """`value.sum(axis, keepdims)` and the like. Errors call it `name`, or else a method."""
    name = name or f".{kind}"
    value = cuttable(name, value)
    if not isinstance(keepdims, bool):
        raise error_here(f"{name}'s keepdims= is True or False, found {keepdims!r}")
    given = range(value.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if given and not value.ndim:
        raise error_here(f"{name} of a value of rank 0 takes no axis, found {axis!r}")
    axes = {axis_of(name, each, value.ndim) for each in given}
    if len(axes) < len(given):
        raise error_here(f"{name}'s axes must all differ, found {axis!r}")
    # One axis is too short for a count of bools to wrap, so only its total needs to be wide.
    is_count = value.dtype == "bool" and len(axes) == 1
    (value,) = promote(value, at_least="f32" if kind in ("mean", "logsumexp") else "i32")
    dtype = "i64" if kind == "sum" and not is_float(value.dtype) else value.dtype
    block = tuple(WHOLE if dim in axes else 1 for dim in range(value.ndim))
    ndim = value.ndim if keepdims else value.ndim - len(axes)
    return cast(
        _reduction(REDUCE, value if is_count else cast(value, dtype), kind, block, ndim), dtype
    )


def reduced(op: str, value: Value, kind: str, block: Sequence[int]) -> Value:
    """One element for each block of the last axes."""
    (value,) = promote(value, at_least="f32" if kind == "mean" else "i32")
    return _reduction(op, value, kind, (*(1,) * (value.ndim - len(block)), *block), value.ndim)


def _reduction(op: str, value: Value, kind: str, block: tuple[int, ...], ndim: int) -> Value:
    source = signless(value)
    node = Node(op, source.dtype, ndim, (source.number,), kind, block=block)
    return wrapped(active_recorder().add(node), value.dtype)


def spread(value: Value, like: Value) -> Value:
    """Gives each element of `like` the value of its block."""
    return record(SPREAD, value.dtype, value, like)
