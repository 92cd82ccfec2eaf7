"""Recognises a product by its indexing maps and its body, and emits it.

Each of its two factors is read as a tensor under casts, zero points and scales.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mlir import ir

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Matmul, Scale
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N
from gemmc.dialect.rules.operands import check_block_depth, check_factor_type
from gemmc.passes.linalg.elements import Elements
from gemmc.passes.linalg.kernel import (
    ARRAY_ELEMENTS,
    OPERAND_ELEMENTS,
    Fused,
    Scope,
    cast,
    constant,
    create,
    like,
)
from gemmc.passes.linalg.labels import (
    ONE,
    ZERO,
    Digit,
    Frame,
    Label,
    Labels,
    Size,
    axis_name,
    blocks_of,
    joined,
    product,
    reshaped,
    tensor_type,
)
from gemmc.passes.linalg.ops import Structured, is_tensor
from gemmc.passes.linalg.remarks import Declined, ask
from gemmc.passes.linalg.sizes import SizeFacts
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
from gemmc.runtime.dtypes import DTYPES, OPERAND, DType, is_signless_scale, types_for

_MULTIPLICATIONS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
_LARGEST_EXACT_ZERO_POINT = 256
_SIGNED_CASTS, _UNSIGNED_CASTS = ("arith.extsi", "arith.sitofp"), ("arith.extui", "arith.uitofp")
_CASTS = (*_SIGNED_CASTS, *_UNSIGNED_CASTS, "arith.extf", "arith.truncf")
_OTHER_WORK = "an operand of a product can only be transposed, reshaped, widened and scaled"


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


@dataclass(frozen=True)
class Factor:
    """Scales or zero points: a scalar of the kernel, or a tensor of the host."""

    source: Value | Read
    blocks: tuple[int, ...] = (WHOLE, WHOLE)
    constant: float | None = None


@dataclass(frozen=True)
class LinalgOperand:
    """`(source - zeros) * scales[0] * ...`. `dtype` says how the source's bits are read."""

    source: Read
    dtype: DType
    axes: tuple[str, ...]
    is_cast: bool = False
    zeros: Factor | None = None
    scales: tuple[Factor, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.zeros is None and not self.scales


class OperandReader:
    """Reads and emits the operands on one side, whose axes are those of `frame`."""

    def __init__(self, scope: Scope, frame: Frame) -> None:
        self._scope = scope
        self._frame = frame

    def read(self, term: Term, is_outermost: bool = True) -> LinalgOperand:
        match term:
            case Read():
                deeper = partial(self.read, is_outermost=False)
                return self._scope.resolve(term, deeper, partial(self._tensor, is_outermost))
            case Apply(operands=(source,)) if term.name in _CASTS:
                return _cast(self.read(source, is_outermost), term)
            case Apply(operands=(source, zeros)) if term.name in ("arith.subf", "arith.subi"):
                return self._centred(self.read(source, False), zeros, term)
            case Apply(operands=(source, scales)) if term.name == "arith.scaling_extf":
                return self._block_scaled(_cast(self.read(source, False), term), scales, term)
            case Apply(operands=(a, b)) if term.name == "arith.mulf":
                try:
                    return self._scaled(self.read(a, False), b, term)
                except Declined as declined:
                    try:
                        return self._scaled(self.read(b, False), a, term)
                    except Declined:
                        raise declined from None
        raise Declined(_OTHER_WORK)

    def emit(self, operand: LinalgOperand, as_float: bool) -> Value:
        """Emits an operand. `as_float` makes sure that the product is not one of integers."""
        value = self._scope.argument(operand.source, self._frame, operand.axes)
        if operand.dtype.kind == "unsigned":
            value = cast("arith.extui", value, integer_type(16))
        scales, zeros = list(operand.scales), operand.zeros
        if not scales and (zeros or (as_float and operand.dtype.kind != "float")):
            scales = [Factor(constant(1, ir.F32Type.get()))]
        for factor in scales:
            given = [self._emit_factor(each, operand) for each in (factor, zeros) if each]
            type_ = like(value, ir.F32Type.get())
            value, zeros = Scale.emit([value, *given], [type_], block=factor.blocks).result, None
        return value

    def _tensor(self, copies: bool, term: Read) -> LinalgOperand:
        if not is_tensor(term.value) or _type_name(term.value) not in types_for(OPERAND):
            raise Declined(f"no tensor core multiplies {element_of(term.value)}")
        blocks = blocks_of(term.labels, self._frame)
        if blocks.get(BATCH) == WHOLE:
            del blocks[BATCH]
        if repeated := [axis for axis, block in blocks.items() if block != 1]:
            raise Declined(f"it repeats an operand along the {axis_name(repeated[0])}")
        if (dtype := OPERAND_ELEMENTS[str(element_of(term.value))]).packed:
            self._scope.check_packed(term, self._frame, list(blocks))
        else:
            self._scope.check_tensor(term, self._frame, list(blocks), copies=copies)
        return LinalgOperand(term, dtype, tuple(blocks))

    def _centred(self, operand: LinalgOperand, term: Term, op: Apply) -> LinalgOperand:
        if constant_of(term, self._scope.sizes) == 0:
            return operand
        if not operand.is_plain or not operand.is_cast:
            raise Declined(_OTHER_WORK)
        if str(element_of(op.result)) not in ("f16", "bf16", "f32", "i32", "i64"):
            raise Declined(f"a zero point cannot be subtracted in {element_of(op.result)}")
        return replace(operand, zeros=self._factor(term, "zeros", operand))

    def _scaled(self, operand: LinalgOperand, term: Term, op: Apply) -> LinalgOperand:
        if _is_f64(op):
            raise Declined("an operand is scaled in f32, not in f64")
        scales, zeros = self._factor(term, "scales", operand), operand.zeros
        is_paired = zeros and isinstance(zeros.source, Read) and axes_in(zeros.source)
        if zeros and is_paired and not operand.scales:
            assert isinstance(zeros.source, Read)
            if not isinstance(scales.source, Read) or scales.blocks != zeros.blocks:
                raise Declined("its scales and its zero points have different blocks")
        return replace(operand, scales=(*operand.scales, scales))

    def _block_scaled(self, operand: LinalgOperand, term: Term, op: Apply) -> LinalgOperand:
        """`arith.scaling_extf`, which would first round a scale of any other type to e8m0."""
        owner: Any = op.result.owner
        if _type_name(owner.operands[1]) != "e8m0":
            raise Declined(f"the scales of '{op.name}' must be {DTYPES['e8m0'].mlir}")
        return self._scaled(operand, term, op)

    def _factor(self, term: Term, role: str, operand: LinalgOperand) -> Factor:
        try:
            scalar = Elements(self._scope, None).emit(term)
        except Declined:
            return self._loaded_factor(term, partial(self._blocked, role, operand))
        ask(check_factor_type, _type_name(scalar), role)
        return Factor(scalar, constant=constant_of(term, self._scope.sizes))

    def _loaded_factor(self, term: Term, directly: Callable[[Read], Factor]) -> Factor:
        match term:
            case Read() if is_tensor(term.value):
                deeper = partial(self._loaded_factor, directly=directly)
                return self._scope.resolve(term, deeper, directly)
            case Apply(operands=(source,)) if term.name in ("arith.extf", *_SIGNED_CASTS):
                factor = self._loaded_factor(source, directly)
                assert isinstance(factor.source, Read)
                if _holds(term, ARRAY_ELEMENTS[str(element_of(factor.source.value))]):
                    return factor
        raise Declined("a scale must be a scalar, or a tensor that is only loaded")

    def _blocked(self, role: str, operand: LinalgOperand, term: Read) -> Factor:
        ask(check_factor_type, _type_name(term.value), role)
        frame = {axis: self._frame[axis] for axis in operand.axes}
        found = blocks_of(term.labels, frame)
        blocks = {axis: WHOLE if frame[axis] == ONE else n for axis, n in found.items()}
        if blocks.get(BATCH, 1) > 1:
            raise Declined("a scale must serve one matrix of the batch, or all of them")
        ask(check_block_depth, blocks[K])
        if is_signless_scale(_type_name(term.value), block := tuple(blocks.values())[-2:]):
            raise Declined("a kernel would ignore the signs of its e4m3 scales")
        self._scope.check_tensor(term, frame, list(self._factor_axes(term, operand)))
        return Factor(term, block)

    def _factor_axes(self, term: Read, operand: LinalgOperand) -> tuple[str, ...]:
        if not (varying := axes_in(term)):
            return self._scope.lone_axes(self._frame)
        return operand.axes if BATCH in varying else operand.axes[-2:]

    def _emit_factor(self, factor: Factor, operand: LinalgOperand) -> Value:
        if not isinstance(factor.source, Read):
            return factor.source
        axes = self._factor_axes(factor.source, operand)
        return self._scope.argument(factor.source, self._frame, axes)


def _type_name(value: Value) -> str:
    """Ours, or MLIR's for a type that no array has."""
    spelling = str(element_of(value))
    return OPERAND_ELEMENTS[spelling].name if spelling in OPERAND_ELEMENTS else f"'{spelling}'"


def _cast(operand: LinalgOperand, op: Apply) -> LinalgOperand:
    """Drops a cast whose type holds every value of the source.

    That includes the rounding of a scaled operand, which the kernel does in its own way.
    """
    dtype = operand.dtype
    if op.name in _UNSIGNED_CASTS and not operand.is_cast:
        dtype = DTYPES["u8"]
    is_sign_kept = op.name not in _UNSIGNED_CASTS or (dtype.kind == "unsigned" and operand.is_plain)
    if not is_sign_kept or not _holds(op, dtype) or (_is_f64(op) and not operand.is_plain):
        raise Declined(f"it rounds an operand of a product to {element_of(op.result)}")
    return replace(operand, dtype=dtype, is_cast=True)


def _holds(op: Apply, dtype: DType) -> bool:
    result = ARRAY_ELEMENTS.get(str(element_of(op.result)))
    return result is not None and (result == dtype or is_exact(dtype, result))


def _is_f64(op: Apply) -> bool:
    return isinstance(element_of(op.result), ir.F64Type)
