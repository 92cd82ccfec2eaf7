"""Records what NumPy would find in two passes over an axis as one reduction."""

from __future__ import annotations

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import IOTA, LONE, NARROW_RANK, REDUCE, Node
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.arithmetic import (
    add,
    bitwise,
    compare,
    invert,
    minimum,
    shift,
    subtract,
    where,
)
from gemmc.frontend.tracing.constants import axis_of
from gemmc.frontend.tracing.graph import Value, active_recorder, record
from gemmc.frontend.tracing.promotion import Operand, cast, is_float, known, promote
from gemmc.frontend.tracing.record_reshape import cuttable, over_axes, reduced
from gemmc.runtime.dtypes import DTYPES

_LEAST_I32, _GREATEST_I32 = -(2**31), 2**31 - 1


def _position_of(kind: str, x: Operand, axis: object, keepdims: object) -> Value:
    """The index of the first "max" or "min": the least key of a value's rank above its index."""
    name = f".arg{kind}"
    (value,) = promote(cuttable(name, x, min_rank=1))
    if axis is None and value.ndim > 1:
        raise error_here(f"{name} of a value of rank {value.ndim} needs an axis, such as -1")
    dim = axis_of(name, -1 if axis is None else axis, value.ndim)
    index = cast(record(IOTA, "i32", value, detail=dim), "i64")
    if DTYPES[value.dtype].bits == 64:  # It leaves a key no room.
        is_best = compare("==", value, over_axes(kind, value, dim, True))
        rank = invert(bitwise("|", is_best, compare("!=", value, value)))
    else:
        rank = _rank(value, kind)
    wide = record(NARROW_RANK, "i64", rank) if rank.dtype == "i32" else cast(rank, "i64")
    key = bitwise("|", shift("<<", wide, 32), index)
    return shift(">>", shift("<<", over_axes("min", key, dim, keepdims, name), 32), 32)


def _rank(value: Value, kind: str) -> Value:
    """What fits an i32, and is the less the better. NaN is best, and the two zeros are equal."""
    if value.dtype == "u32":
        return _rank(cast(add(cast(value, "i64"), _LEAST_I32), "i32"), kind)
    if not is_float(value.dtype):
        return invert(value) if kind == "max" else value
    bits = record("arith.bitcast", "i32", subtract(0, value) if kind == "max" else add(value, 0))
    ordered = bitwise("^", bits, bitwise("&", shift(">>", bits, 31), _GREATEST_I32))
    return where(compare("!=", value, value), _LEAST_I32, ordered)


def taken(x: Operand, indices: Operand, axis: object) -> Value:
    """`take_along_axis`, as the sum of a line in which all other elements are zero."""
    value = cuttable("take_along_axis", x, min_rank=1)
    dim = axis_of("take_along_axis", axis, value.ndim)
    chosen = cuttable("take_along_axis", indices)
    if is_float(chosen.dtype) or chosen.dtype == "bool" or chosen.ndim != value.ndim:
        raise error_here(
            f"take_along_axis takes indices that are integers of rank {value.ndim}, with extent 1 "
            f"along the axis; found {chosen.dtype} of rank {chosen.ndim}"
        )
    chosen = record(LONE, chosen.dtype, chosen, detail=dim)
    line = where(compare("==", record(IOTA, "i32", value, detail=dim), chosen), value, 0)
    block = [WHOLE if each == dim else 1 for each in range(line.ndim)]
    return cast(reduced(REDUCE, line, "sum", block), line.dtype)


def reduce_axes(kind: str, x: Operand, axis: object, keepdims: object) -> Value:
    """A reduction. It knows `where(y == y.max(axis, True), iota(y, axis), n).min(axis)`."""
    if kind.startswith("arg"):
        return _position_of(kind.removeprefix("arg"), x, axis, keepdims)
    plain, recorder = over_axes(kind, x, axis, keepdims), active_recorder()
    if kind != "min" or not isinstance(x, Value) or (x.node.op, x.dtype) != ("arith.select", "i32"):
        return plain
    test, index, other = (Value(number, recorder.nodes[number]) for number in x.node.operands)
    limit, is_equality = known(other), test.node.detail in ("oeq", "eq")
    if not is_equality or index.node.op != IOTA or limit is None or limit < 0:
        return plain
    y, best = (Value(number, recorder.nodes[number]) for number in test.node.operands)
    block = tuple(WHOLE if dim == index.node.detail else 1 for dim in range(x.ndim))
    is_search = index.node.operands == (y.number,) and plain.node.block == block
    total = Node(REDUCE, y.dtype, y.ndim, (y.number,), best.node.detail, block=block)
    if not is_search or best.node != total or total.detail not in ("max", "min"):
        return plain
    first = cast(_position_of(str(total.detail), y, axis, keepdims), "i32")
    top = over_axes(str(total.detail), y, axis, keepdims)
    found = where(compare("==", top, top), minimum(first, other), other)
    return where(compare("<", first, 0), _GREATEST_I32, found)


def added(a: Operand, b: Operand) -> Value:
    """A sum. It knows `top + log(exp(y - top).sum(axes))`, where `top` is `y.max(axes)`."""
    return add(_shifted_logsumexp(a, b) or a, _shifted_logsumexp(b, a) or b)


def _shifted_logsumexp(x: Operand, other: Operand) -> Value | None:
    """`x` from one pass. That rounds at the maximum's size, so the `other` term must be it."""
    if not isinstance(x, Value) or not isinstance(other, Value) or x.node.op != "math.log":
        return None
    recorder = active_recorder()
    total = recorder.operand_of(x)
    if (total.node.op, total.node.detail) != (REDUCE, "sum") or WHOLE not in total.node.block:
        return None
    if (power := recorder.operand_of(total)).node.op != "math.exp":
        return None
    if (shifted := recorder.operand_of(power)).node.op != "arith.subf":
        return None
    y, top = recorder.operand_of(shifted), recorder.nodes[shifted.node.operands[1]]
    maximum = total.node._replace(operands=(y.number,), detail="max")
    if other.node != maximum or top != maximum._replace(ndim=y.ndim):
        return None
    return subtract(recorder.add(maximum._replace(detail="logsumexp")), other)
