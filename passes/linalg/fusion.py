"""Walks forward from a product, and takes into its kernel every op that fits.

Those are elementwise ops, reshapes, and what takes fewer elements: slices and reductions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.kernels import needs_cutting
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError, MLIRError, errors_at
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ir.scf_builder import values_read
from gemmc.dialect.ops.problem import Reduce, Slice, Sweep
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.dialect.verify.function import verify
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.elements import Elements
from gemmc.passes.linalg.kernel import (
    SECOND_PRODUCT,
    Fused,
    KernelBuilder,
    Port,
    Scope,
    cast,
    constant,
    create,
    transposed,
)
from gemmc.passes.linalg.labels import (
    ONE,
    ZERO,
    Digit,
    Labels,
    Size,
    blocks_of,
    coarsened,
    extent_of,
    fold,
    frame_of,
    joined,
    product,
    reshaped,
    tensor_type,
)
from gemmc.passes.linalg.ops import Structured
from gemmc.passes.linalg.products import LinalgProduct, ProductEmitter
from gemmc.passes.linalg.remarks import Declined, blaming
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.linalg.terms import Apply, Read, Term, constant_of, gathered, yielded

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
_ARG_MAX = "; for an arg-max, take the least index at which an element equals the maximum"
_NOT_A_WINDOW = "a slice must take every n-th row or column, or one of some equal parts"


@dataclass
class Fusion:
    """Makes attempts at one kernel. `ops` run from its first product to the end of the block."""

    ops: Sequence[ir.OpView]
    # All of the block's products, and those that may be in this kernel.
    products: Mapping[ir.OpView, LinalgProduct]
    members: Sequence[ir.OpView]
    sizes: SizeFacts
    whole: bool
    spreads: bool = True
    _row_counts: list[Size] = field(default_factory=list)

    def row_counts(self) -> Iterator[Size]:
        """The ways to share the leading dimensions between the batch and the rows.

        No batch is best. Then come those that the product's loops show, and an attempt's reshapes.
        """
        first = self.products[self.members[0]]
        extents = first.structured.extents(self.sizes.shape)
        leading = [extents[loop] for loop in first.loops[BATCH] + first.loops[M]]
        counts = (product(leading[start:]) for start in range(len(leading)))
        self._row_counts = list(dict.fromkeys([*counts, first.extent(M, self.sizes)]))
        yield from self._row_counts

    def attempt(self, rows: Size, barred: Mapping[ir.OpView, str]) -> Scope:
        """Builds a kernel with so many rows. Raises only if the first product does not fit."""
        scope = self._start(rows)
        products, block = ProductEmitter(scope, rows), self.ops[0].operation.block
        # The ops that read something of the kernel's, and those that only follow from it.
        awaited: set[ir.OpView | None] = set(self.members)
        awaited.update(user for value in scope.fused for user in ops.users_in(block, value))
        following: set[ir.OpView | None] = set()
        for op in self.ops:
            if not awaited - {None} and not self.whole:
                break
            if op not in awaited and op not in following:
                continue
            if not ops.is_pure(op) and not self.sizes.is_proven(op):
                scope.barrier = op
                break
            with ir.InsertionPoint(scope.kernel.body), op.location:
                self._visit(op, scope, products, barred.get(op))
            awaited.discard(op)
            for result in op.results:
                (awaited if result in scope.fused else following).update(
                    ops.users_in(block, result)
                )
        if (first := self.members[0].results[0]) in scope.left:
            raise scope.left[first]
        self._note_row_counts(scope, rows)
        return scope

    def _start(self, rows: Size) -> Scope:
        return Scope(self.sizes, self.whole, self.products.keys(), self.spreads)

    def _visit(
        self, op: ir.OpView, scope: Scope, products: ProductEmitter, bar: str | None
    ) -> None:
        scope.visited.append(op)
        for number, result in enumerate(op.results):
            try:
                with blaming(op):
                    if bar is not None:
                        raise Declined(bar)
                    is_product = op in self.members and op in self.products
                    if is_product and not _spanning_input(op, scope):
                        scope.fused[result] = products.emit(self.products[op])
                    else:
                        scope.fused[result] = _emit(op, number, scope)
            except Declined as declined:
                scope.left[result] = declined

    def _note_row_counts(self, scope: Scope, rows: Size) -> None:
        first = scope.fused[self.members[0].results[0]].frame
        for fused in scope.fused.values():
            if all(fused.frame[axis] == first[axis] for axis in first if axis in (BATCH, M)):
                for digit in (d for label in fused.labels for d in label if d.axis in (BATCH, M)):
                    count = digit.span * rows if digit.axis == BATCH else digit.span
                    if count not in self._row_counts:
                        self._row_counts.append(count)


@dataclass
class SweepFusion(Fusion):
    """Makes attempts at a kernel without a product. It runs over an input of its one member.

    A dimension that is `moved` becomes the rows, and the other leading ones the batch.
    """

    swept: Value = field(kw_only=True)
    moved: int | None = field(kw_only=True)

    def row_counts(self) -> Iterator[Size]:
        leading = self.sizes.shape(self.swept)[:-1]
        counts = (product(leading[start:]) for start in range(len(leading) or 1))
        yield from dict.fromkeys(counts) if self.moved is None else [leading[self.moved]]

    def _start(self, rows: Size) -> Scope:
        scope, shape = super()._start(rows), self.sizes.shape(self.swept)
        if ZERO in shape or (batch := product(shape[:-1]).over(rows)) is None:
            raise Declined("it is empty")
        frame = ({} if batch == ONE else {BATCH: batch}) | {M: rows, N: product(shape[-1:])}
        whole = tuple(joined([[Digit(axis, ONE, size)]]) for axis, size in frame.items())
        order = sorted(range(len(shape)), key=lambda dim: dim in (self.moved, len(shape) - 1))
        ordered = reshaped(whole, [shape[dim] for dim in order])
        read = Read(self.swept, tuple(ordered[order.index(dim)] for dim in range(len(shape))))
        scope.copies = self.moved is not None
        scope.check_tensor(read, frame, list(frame))
        folding, axes = fold(read.labels, frame, list(frame))
        with ir.InsertionPoint(scope.kernel.body), self.members[0].location:
            array = scope.kernel.argument(Port(self.swept, folding))
            array = array if axes == tuple(frame) else transposed(array)
            value = Sweep.emit([array], [array.type]).result
            value = cast("gemm.convert", value, element_of(self.swept))
        scope.fused[self.swept] = Fused(value, read.labels, frame)
        return scope


def _emit(op: ir.OpView, result: int, scope: Scope) -> Fused:
    name, value = ops.name_of(op), op.results[result]
    if structured := Structured.of(op):
        return _emit_structured(structured, result, scope)
    source = next((scope.fused[x] for x in op.operands if x in scope.fused), None)
    if source is None:
        raise _cause(op, scope)
    if not all(map(ops.is_tensor_or_scalar, [value, *op.operands])):
        raise Declined("it has a tensor that is sparse or has no rank")
    if name in (*ops.RESHAPES, ops.SLICE) and op.operands[0] in scope.fused:
        if name == ops.SLICE:
            return _emit_slice(scope, op, source)
        return replace(source, labels=reshaped(source.labels, scope.sizes.shape(value)))
    if name.startswith(("arith.", "math.")):
        operands = tuple(Read(x, source.labels * ops.is_tensor(x)) for x in op.operands)
        return replace(source, value=Elements(scope, source).tensor(Apply(value, operands)))
    raise Declined("it is neither elementwise, nor a reshape, a slice or a reduction")


def _emit_structured(structured: Structured, result: int, scope: Scope) -> Fused:
    loops = _loops(structured, scope)
    body = yielded(structured, loops.labels, result, scope.sizes)
    if structured.reduced_loops(result):
        return _emit_reduction(scope, structured, result, body, loops)
    position = structured.input_count + result
    labels = structured.labels(position, loops.labels, scope.sizes.shape)
    if structured.solve(position, labels, scope.sizes.shape) != loops.labels:
        raise Declined("it does not write each element of its result once")
    return Fused(Elements(scope, loops).tensor(body), labels, loops.frame)


def _loops(structured: Structured, scope: Scope) -> Fused:
    """A value of the kernel that spans the op's loops, with the labels of those."""
    declined = None
    for position, operand in enumerate(structured.operands):
        is_read = any(True for _ in structured.body.arguments[position].uses)
        if (source := scope.fused.get(operand)) and is_read:
            try:
                loops = structured.solve(position, source.labels, scope.sizes.shape)
                return replace(source, labels=loops)
            except Declined as error:
                declined = error
    if declined and structured.op in scope.products:
        raise Declined(SECOND_PRODUCT)
    raise _cause(structured.op, scope, declined)


def _spanning_input(op: ir.OpView, scope: Scope) -> bool:
    """Whether a product is only a weighted sum of an earlier one, and so part of its epilogue."""
    structured = Structured.of(op)
    assert structured is not None
    try:
        return bool(_loops(structured, scope))
    except Declined:
        return False


def _cause(op: ir.OpView, scope: Scope, own: Declined | None = None) -> Declined:
    """Why an op stays out. One that reads what stayed out shares its reason."""
    inherited = [scope.left[x] for x in values_read(op) if x in scope.left]
    return own or next(iter(inherited), Declined("it does not read the product element by element"))


def refusal(kernel: KernelBuilder, may_cut: bool = False) -> LocatedError | None:
    """The error of the dialect's verifier, which has the last word on what a kernel can hold."""
    location = kernel.function.location
    try:
        kernel.module.operation.verify()
        with errors_at(location):
            verify(kernel.module.operation)
    except MLIRError as error:
        messages = (diagnostic.message for diagnostic in error.error_diagnostics)
        return LocatedError(location, next(messages, error.message))
    except LocatedError as error:
        return error
    if not may_cut and needs_cutting(kernel.function):
        return LocatedError(location, "its products are not the gates of one kernel")
    return None


def _emit_reduction(
    scope: Scope, structured: Structured, result: int, body: Term, loops: Fused
) -> Fused:
    """Emits a reduction. `loops` is an input that spans the op's loops, with their labels."""
    name, term = gathered(body, result) or ("", body)
    if name not in _REDUCTIONS:
        advice = _ARG_MAX if len(structured.op.results) > 1 else ""
        raise Declined(f"its body is no sum, maximum or minimum of elementwise work{advice}")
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


def _emit_slice(scope: Scope, op: ir.OpView, source: Fused) -> Fused:
    """A `tensor.extract_slice`, a dimension at a time."""
    fields = (
        map(scope.sizes.number, ops.mixed_list(op, n)) for n in ("offsets", "sizes", "strides")
    )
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
