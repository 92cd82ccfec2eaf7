"""Walks forward from a product, and takes into its kernel every op that fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlir import ir

from gemmc.dialect.ir.diagnostics import LocatedError, MLIRError, errors_at
from gemmc.dialect.ir.scf_builder import values_read
from gemmc.dialect.plan.workload import BATCH, M
from gemmc.dialect.verify.function import verify
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.elements import Elements
from gemmc.passes.linalg.kernel import Fused, KernelBuilder
from gemmc.passes.linalg.labels import Size, product, reshaped
from gemmc.passes.linalg.products import LinalgProduct, ProductEmitter
from gemmc.passes.linalg.remarks import Declined, blaming
from gemmc.passes.linalg.scope import SECOND_PRODUCT, Scope
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.linalg.structured import Structured
from gemmc.passes.linalg.terms import Apply, Read, yielded
from gemmc.passes.linalg.windows import emit_reduction, emit_slice


@dataclass
class Fusion:
    """Makes attempts at one kernel. `ops` run from its first product to the end of the block."""

    ops: Sequence[ir.OpView]
    # All of the block's products, and those that may be in this kernel.
    products: Mapping[ir.OpView, LinalgProduct]
    members: Sequence[ir.OpView]
    sizes: SizeFacts
    whole: bool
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
        scope = Scope(self.sizes, self.whole, self.products.keys())
        products, block = ProductEmitter(scope, rows), self.ops[0].operation.block
        # The ops that read something of the kernel's, and those that only follow from it.
        awaited: set[ir.OpView | None] = set(self.members)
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

    def _visit(
        self, op: ir.OpView, scope: Scope, products: ProductEmitter, bar: str | None
    ) -> None:
        scope.visited.append(op)
        for number, result in enumerate(op.results):
            try:
                with blaming(op):
                    if bar is not None:
                        raise Declined(bar)
                    if op in self.members and not _spanning_input(op, scope):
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
            return emit_slice(scope, op, source)
        return replace(source, labels=reshaped(source.labels, scope.sizes.shape(value)))
    if name.startswith(("arith.", "math.")):
        operands = tuple(Read(x, source.labels * ops.is_tensor(x)) for x in op.operands)
        return replace(source, value=Elements(scope, source).tensor(Apply(value, operands)))
    raise Declined("it is neither elementwise, nor a reshape, a slice or a reduction")


def _emit_structured(structured: Structured, result: int, scope: Scope) -> Fused:
    loops = _loops(structured, scope)
    body = yielded(structured, loops.labels, result, scope.sizes)
    if structured.reduced_loops(result):
        return emit_reduction(scope, structured, result, body, loops)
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
    """An op that reads what stayed out shares its reason."""
    inherited = [scope.left[x] for x in values_read(op) if x in scope.left]
    return own or next(iter(inherited), Declined("it does not read the product element by element"))


def refusal(kernel: KernelBuilder) -> LocatedError | None:
    """The dialect's verifier has the last word on what one kernel can hold."""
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
    return None
