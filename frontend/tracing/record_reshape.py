"""Records slices and reductions, with NumPy's meaning."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.ir.limits import STEPS
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import REDUCE, SLICE, SPREAD, Node
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.arithmetic import signless, wrapped
from gemmc.frontend.tracing.constants import axis_of, constant_in, one_of
from gemmc.frontend.tracing.graph import Value, active_recorder, record
from gemmc.frontend.tracing.promotion import Operand, cast, is_float, promote

REDUCTIONS = ("sum", "mean", "max", "min")


def cuttable(what: str, value: Operand, min_rank: int = 0) -> Value:
    if not isinstance(value, Value) or value.ndim < min_rank:
        found = f"rank {value.ndim}" if isinstance(value, Value) else "a number"
        raise error_here(f"{what} takes a value of rank {min_rank} or more, found {found}")
    return value


def indexed(value: Operand, index: object) -> Value:
    """`value[i::p, j::q]`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if any(entry is None for entry in entries):
        raise error_here(
            "a traced value cannot gain an axis; index the array in the call instead, "
            "as in f(x, w, v[:, None]), or reduce with keepdims=True"
        )
    value = cuttable("slicing", value)
    gap = next((at for at, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    before, after = entries[:gap], entries[gap + 1 :]
    if (missing := value.ndim - len(before) - len(after)) < 0:
        raise error_here(f"found {value.ndim - missing} indices for a value of rank {value.ndim}")
    pairs = [_start_and_step(entry) for entry in (*before, *[slice(None)] * missing, *after)]
    if all(step == 1 for _, step in pairs):
        return value
    starts, steps = zip(*pairs, strict=True)
    return sliced(SLICE, value, starts, steps)


def sliced(op: str, value: Value, start: tuple[int, ...], block: tuple[int, ...]) -> Value:
    node = Node(op, value.dtype, value.ndim, (value.number,), block=block, start=start)
    return active_recorder().add(node)


def over_axes(kind: str, value: Operand, axis: object, keepdims: object) -> Value:
    """`value.sum(axis, keepdims)` and the like."""
    value = cuttable(f".{kind}", value)
    if not isinstance(keepdims, bool):
        raise error_here(f".{kind}'s keepdims= is True or False, found {keepdims!r}")
    given = range(value.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if given and not value.ndim:
        raise error_here(f".{kind} of a value of rank 0 takes no axis, found {axis!r}")
    axes = {axis_of(f".{kind}", each, value.ndim) for each in given}
    if len(axes) < len(given):
        raise error_here(f".{kind}'s axes must all differ, found {axis!r}")
    # One axis is too short for a count of bools to wrap, so only its total needs to be wide.
    is_count = value.dtype == "bool" and len(axes) == 1
    (value,) = promote(value, at_least="f32" if kind == "mean" else "i32")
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


def _start_and_step(entry: object) -> tuple[int, int]:
    if not isinstance(entry, slice) or entry.stop is not None:
        raise error_here(
            f"an index of a traced value is ':', 'i::p' or one '...', found {entry!r}; "
            "for a half, use gemmc.split"
        )
    step = 1 if entry.step is None else one_of("a slice's step", entry.step, STEPS)
    what = f"the start of a slice with step {step}"
    return 0 if entry.start is None else constant_in(what, entry.start, 0, step - 1), step
