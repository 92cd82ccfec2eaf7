"""Recognises a product by its indexing maps and its body, and emits it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Matmul
from gemmc.dialect.plan.workload import BATCH, K, M, N
from gemmc.passes.linalg.elements import Elements
from gemmc.passes.linalg.kernel import Fused, cast, create
from gemmc.passes.linalg.labels import (
    ONE,
    ZERO,
    Digit,
    Frame,
    Label,
    Labels,
    Size,
    joined,
    product,
    reshaped,
    tensor_type,
)
from gemmc.passes.linalg.operands import LinalgOperand, OperandReader
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.scope import Scope
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.linalg.structured import Structured
from gemmc.passes.linalg.terms import (
    Apply,
    Read,
    Term,
    axes_in,
    constant_of,
    gathered,
    opened,
    yielded,
)

_MULTIPLICATIONS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
_LARGEST_EXACT_ZERO_POINT = 256


@dataclass(frozen=True)
class LinalgProduct:
    """A structured op that sums products. `loops` has its loops along each axis, outermost first.

    `swapped` names the right factor first, so that the result's columns are its last dimension.
    """

    structured: Structured
    loops: dict[str, list[int]]
    swapped: bool

    @property
    def op(self) -> ir.OpView:
        return self.structured.op

    def extent(self, axis: str, sizes: SizeFacts) -> Size:
        extents = self.structured.extents(sizes.shape)
        return product(extents[loop] for loop in self.loops[axis])


def recognise(op: ir.OpView, sizes: SizeFacts) -> LinalgProduct | None:
    structured = Structured.of(op)
    if structured is None or len(op.results) != 1 or not (summed := structured.reduced_loops(0)):
        return None
    extents = structured.extents(sizes.shape)
    own = tuple(joined([[Digit(str(loop), ONE, size)]]) for loop, size in enumerate(extents))
    try:
        *factors, is_own = _factors(structured, own, sizes)
    except Declined:
        return None
    left, right = ({int(axis) for axis in axes_in(factor)} for factor in factors)
    if any(own[loop] and loop not in left & right for loop in summed):
        return None
    kept = [loop for loop in structured.loops_in(structured.input_count) if own[loop]]
    batch = [loop for loop in kept if loop in left & right]
    columns = [loop for loop in kept if loop in right - left]
    rows = [loop for loop in kept if loop not in right]
    # A sum over the result of a multiplication is no product if that pairs off two matrices.
    if not is_own and not rows and not columns and structured.loop_count > 1:
        return None
    if swapped := bool(rows and columns and kept.index(rows[-1]) > kept.index(columns[-1])):
        rows, columns = columns, rows
    # Columns that lie outside the rows are a batch that shares the left operand.
    if rows and not batch:
        batch = kept[: kept.index(rows[0])]
        columns = [loop for loop in columns if loop not in batch]
    depth = list(dict.fromkeys([*(n for n in structured.loops_in(0) if n in summed), *summed]))
    return LinalgProduct(structured, {BATCH: batch, M: rows, N: columns, K: depth}, swapped)


def _factors(structured: Structured, loops: Labels, sizes: SizeFacts) -> tuple[Term, Term, bool]:
    """A product's two factors, and whether its own body multiplies them or one before it does."""
    name, element = gathered(yielded(structured, loops, 0, sizes), 0) or ("", None)
    term = element
    while isinstance(term, Read):
        term = opened(term, sizes)
    if not isinstance(term, Apply) or term.name != _MULTIPLICATIONS.get(name):
        raise Declined("it is no sum of products")
    return term.operands[0], term.operands[1], term is element


class ProductEmitter:
    """Emits a kernel's products. Their batch and rows, taken as one, are cut into `rows` each."""

    def __init__(self, scope: Scope, rows: Size) -> None:
        self._scope = scope
        self._rows = rows
        # Products that share an operand must share its ops.
        self._emitted: dict[tuple[str, Term], tuple[LinalgOperand, Value]] = {}

    def emit(self, found: LinalgProduct) -> Fused:
        scope, structured = self._scope, found.structured
        extents, loops = self._label_loops(found)
        lhs, rhs, _ = _factors(structured, loops, scope.sizes)
        lhs, rhs = (rhs, lhs) if found.swapped else (lhs, rhs)
        element = element_of(found.op.results[0])
        frame = _frame(extents, M, N)
        labels = structured.labels(structured.input_count, loops, scope.sizes.shape)
        total = Fused(self._multiply(lhs, rhs, extents, element), labels, frame)

        value, initial = total.value, Read(structured.operands[-1], labels)
        is_float = isinstance(element, ir.FloatType)
        if not is_float:
            value = _resized_integer(cast("arith.fptosi", value, integer_type(32)), element)
        if constant_of(initial, scope.sizes) != 0:
            addend = cast("arith.extf", Elements(scope, total).tensor(initial), element_of(value))
            value = create("arith.addf" if is_float else "arith.addi", [value, addend], value.type)
        return Fused(cast("arith.truncf", value, element), labels, frame)

    def _label_loops(self, found: LinalgProduct) -> tuple[Frame, Labels]:
        sizes = self._scope.sizes
        batch, rows, columns, depth = (found.extent(axis, sizes) for axis in (BATCH, M, N, K))
        if ZERO in (batch, rows, columns, depth):
            raise Declined("it is empty")
        if (count := (batch * rows).over(self._rows)) is None:
            raise Declined("its rows are not those of the other product")
        extents = {BATCH: count, M: self._rows, N: columns, K: depth}
        loop_extents = found.structured.extents(sizes.shape)
        labels: dict[int, Label] = {}
        for axes in ((BATCH, M), (N,), (K,)):
            loops = [loop for axis in axes for loop in found.loops[axis]]
            whole = tuple((Digit(axis, ONE, extents[axis]),) for axis in axes)
            labels.update(
                zip(loops, reshaped(whole, [loop_extents[n] for n in loops]), strict=True)
            )
        return extents, tuple(labels.get(loop, ()) for loop in range(len(loop_extents)))

    def _multiply(self, lhs: Term, rhs: Term, extents: Frame, element: ir.Type) -> Value:
        readers = [OperandReader(self._scope, _frame(extents, *axes)) for axes in ((M, K), (K, N))]
        keys = [(M, lhs), (N, rhs)]
        a, b = (
            self._emitted[key][0] if key in self._emitted else reader.read(key[1])
            for reader, key in zip(readers, keys, strict=True)
        )
        total = _sum_type(a, b, extents[K], element)
        is_wide = isinstance(total, ir.F64Type)
        as_float = isinstance(total, ir.F32Type) and "float" not in (a.dtype.kind, b.dtype.kind)
        values = []
        for reader, key, operand in zip(readers, keys, (a, b), strict=True):
            if key not in self._emitted:
                value = reader.emit(
                    operand, as_float and a.is_plain and b.is_plain and operand is a
                )
                if is_wide and operand.dtype.kind != "unsigned":
                    value = cast("gemm.convert", value, total)
                self._emitted[key] = operand, value
            values.append(self._emitted[key][1])
        shape = _frame(extents, M, N).values()
        return Matmul.emit(values, [tensor_type(shape, total)]).result


def _frame(extents: Frame, *axes: str) -> Frame:
    batch = () if extents[BATCH] == ONE else (BATCH,)
    return {axis: extents[axis] for axis in (*batch, *axes)}


def _sum_type(a: LinalgOperand, b: LinalgOperand, depth: Size, element: Any) -> ir.Type:
    """The type in which the kernel sums. A sum of integers has to come out exactly."""
    if isinstance(element, ir.F64Type):
        return element
    if isinstance(element, ir.FloatType) and element.width >= 16:
        return ir.F32Type.get()
    if not isinstance(element, ir.IntegerType) or not element.is_signless or element.width < 8:
        raise Declined(f"no tensor core sums in {element}")
    is_plain = a.is_plain and b.is_plain
    if is_plain and element.width <= 32:
        return integer_type(32)
    bits = 31 if is_plain else 24  # Zero points are subtracted in floats.
    if depth.static is None or depth.static * _largest(a) * _largest(b) >= 2**bits:
        raise Declined(f"its sum could pass the 2^{bits} that the kernel would hold exactly")
    return integer_type(32) if is_plain else ir.F32Type.get()


def _largest(operand: LinalgOperand) -> float:
    zero = operand.zeros.constant if operand.zeros else 0
    if zero is None or abs(zero) > _LARGEST_EXACT_ZERO_POINT:
        raise Declined(
            f"an exact sum needs zero points that are constants within {_LARGEST_EXACT_ZERO_POINT}"
        )
    ends = (0, 255) if operand.dtype.kind == "unsigned" else (-128, 127)
    return max(abs(end - zero) for end in ends)


def _resized_integer(value: Value, element: Any) -> Value:
    return cast("arith.trunci" if element.width < 32 else "arith.extsi", value, element)
