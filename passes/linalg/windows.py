"""Emits what takes fewer elements from the product: slices and reductions."""

from __future__ import annotations

import math
from typing import Any

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Reduce, Slice
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.passes.linalg.elements import Elements
from gemmc.passes.linalg.kernel import Fused, cast, constant, create
from gemmc.passes.linalg.labels import (
    ONE,
    ZERO,
    Digit,
    Labels,
    Size,
    blocks_of,
    coarsened,
    extent_of,
    frame_of,
    joined,
    product,
    reshaped,
    tensor_type,
)
from gemmc.passes.linalg.ops import mixed_list
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.scope import Scope
from gemmc.passes.linalg.structured import Structured
from gemmc.passes.linalg.terms import Read, Term, constant_of, gathered

# For each op that gathers, the kind of reduction and the value that changes nothing, if it has one.
_REDUCTIONS = {
    "arith.addf": ("sum", 0),
    "arith.addi": ("sum", 0),
    "arith.maximumf": ("max", -math.inf),
    "arith.minimumf": ("min", math.inf),
    "arith.maxnumf": ("max", -math.inf),
    "arith.minnumf": ("min", math.inf),
    "arith.maxsi": ("max", -math.inf),
    "arith.minsi": ("min", math.inf),
}
_NOT_A_WINDOW = "a slice must take every n-th row or column, or one of some equal parts"


def emit_reduction(
    scope: Scope, structured: Structured, result: int, body: Term, loops: Fused
) -> Fused:
    """Emits a reduction. `loops` is an input that spans the op's loops, with their labels."""
    name, term = gathered(body, result) or ("", body)
    if name not in _REDUCTIONS:
        raise Declined("its body is no sum, maximum or minimum of elementwise work")
    kind, neutral = _REDUCTIONS[name]
    position = structured.input_count + result
    labels = structured.labels(position, loops.labels, scope.sizes.shape)
    element = element_of(structured.operands[position])
    widen, narrow, wide = _arithmetic_of(element)
    if isinstance(wide, ir.IntegerType):
        neutral = min(max(neutral, -(2 ** (wide.width - 1))), 2 ** (wide.width - 1) - 1)

    source = cast(widen, Elements(scope, loops).tensor(term), wide)
    start = constant_of(Read(structured.operands[position], labels), scope.sizes)
    if name.endswith("numf"):
        if start is None or math.isnan(start):
            raise Declined(f"'{name}' skips NaN, so it must start from a constant number")
        skipped = Elements(scope, loops).filled(constant(neutral, wide))
        source = create(name, [source, skipped], source.type)
    reduced = _reduce(source, kind, labels, loops)
    count = product(loops.frame.values()).over(product(reduced.frame.values()))
    if kind == "sum" and count and count.static is None:
        # Only one axis is sure to have fewer than 2^31 elements.
        axes = sum(block != 1 for block in blocks_of(labels, loops.frame).values())
        ones = Elements(scope, loops).filled(constant(1, integer_type(64 if axes > 1 else 32)))
        scope.counts[count] = _reduce(ones, kind, labels, loops)

    value, initial = reduced.value, Read(structured.operands[position], reduced.labels)
    if start != neutral:
        first = cast(widen, Elements(scope, reduced).tensor(initial), wide)
        value = create(name, [value, first], value.type)
    return Fused(cast(narrow, value, element), reduced.labels, reduced.frame)


def _arithmetic_of(element: Any) -> tuple[str, str, ir.Type]:
    """The casts to and from the type in which a kernel reduces, and that type."""
    if isinstance(element, ir.FloatType):
        return "arith.extf", "arith.truncf", element if element.width > 32 else ir.F32Type.get()
    if isinstance(element, ir.IntegerType) and 8 <= element.width <= 64:
        return "arith.extsi", "arith.trunci", integer_type(32 if element.width <= 32 else 64)
    raise Declined(f"a kernel cannot reduce {element}")


def _reduce(source: Value, kind: str, labels: Labels, loops: Fused) -> Fused:
    blocks = blocks_of(labels, loops.frame)
    labels = coarsened(labels, blocks)
    frame = frame_of(labels, loops.frame)
    if set(blocks.values()) == {1}:
        return Fused(source, labels, frame)
    type_ = tensor_type(frame.values(), element_of(source))
    exact = bool(set(blocks.values()) - {1, WHOLE}) or None
    op = Reduce.emit([source], [type_], kind=kind, block=tuple(blocks.values()), exact=exact)
    return Fused(op.result, labels, frame)


def emit_slice(scope: Scope, op: ir.OpView, source: Fused) -> Fused:
    """A `tensor.extract_slice`, a dimension at a time."""
    fields = (map(scope.sizes.number, mixed_list(op, n)) for n in ("offsets", "sizes", "strides"))
    for dim, (offset, size, step) in enumerate(zip(*fields, strict=True)):
        label = source.labels[dim]
        if (offset, size) == (ZERO, extent_of(label)) and ONE in (step, size):
            continue
        if not (offset and size and step) or len(label) != 1 or label[0].axis == BATCH:
            raise Declined(_NOT_A_WINDOW)
        source = _slice(source, dim, offset, size, step)
    return Fused(source.value, reshaped(source.labels, scope.sizes.shape(op.result)), source.frame)


def _slice(source: Fused, dim: int, offset: Size, size: Size, step: Size) -> Fused:
    (digit,) = source.labels[dim]
    ratio = digit.extent.over(size)
    if not ratio or not (count := ratio.static):
        raise Declined(_NOT_A_WINDOW)
    labels = list(source.labels)
    labels[dim] = joined([[Digit(digit.axis, digit.stride, size)]])

    def along_axis(number: Size | None, otherwise: int) -> tuple[int, ...]:
        if number is None or number.static is None:
            raise Declined(_NOT_A_WINDOW)
        return tuple(number.static if axis == digit.axis else otherwise for axis in (M, N))

    if digit.span == source.frame[digit.axis] and ONE in (step, size):
        part = offset if offset == ZERO else offset.over(size)
        attributes = {"part": along_axis(part, 0), "parts": along_axis(ratio, 1)}
        kept = tuple(labels)
    elif digit.stride == ONE and (step == ratio or size == ONE):
        attributes = {"offset": along_axis(offset, 0), "step": along_axis(ratio, 1)}
        labels[dim] = joined([[Digit(digit.axis, ratio, size)]])
        kept = coarsened(tuple(labels), {digit.axis: count})
    else:
        raise Declined(_NOT_A_WINDOW)
    frame = frame_of(kept, source.frame)
    type_ = tensor_type(frame.values(), element_of(source.value))
    return Fused(Slice.emit([source.value], [type_], **attributes).result, kept, frame)
