"""Reads a factor of a product as a tensor under casts, zero points and scales."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mlir import ir

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Scale
from gemmc.dialect.plan.workload import BATCH, WHOLE, K
from gemmc.dialect.rules.operands import check_block_depth, check_factor_type
from gemmc.passes.linalg.elements import Elements
from gemmc.passes.linalg.kernel import cast, constant, like
from gemmc.passes.linalg.labels import ONE, Frame, axis_name, blocks_of
from gemmc.passes.linalg.ops import is_tensor
from gemmc.passes.linalg.remarks import Declined, ask
from gemmc.passes.linalg.scope import Scope
from gemmc.passes.linalg.terms import Apply, Read, Term, axes_in, constant_of
from gemmc.runtime.dtypes import (
    ARRAY_TYPES,
    DTYPES,
    OPERAND,
    DType,
    types_for,
)

_BY_SPELLING = {dtype.mlir: dtype for dtype in ARRAY_TYPES.values()}
_SIGNED_CASTS, _UNSIGNED_CASTS = ("arith.extsi", "arith.sitofp"), ("arith.extui", "arith.uitofp")
_CASTS = (*_SIGNED_CASTS, *_UNSIGNED_CASTS, "arith.extf", "arith.truncf")
_OTHER_WORK = "an operand of a product can only be transposed, reshaped, widened and scaled"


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
        self._scope.folding(term, self._frame, list(blocks), copies=copies)
        return LinalgOperand(term, _BY_SPELLING[str(element_of(term.value))], tuple(blocks))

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
                if _holds(term, _BY_SPELLING[str(element_of(factor.source.value))]):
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
        self._scope.folding(term, frame, _factor_axes(term, operand))
        return Factor(term, tuple(blocks.values())[-2:])

    def _emit_factor(self, factor: Factor, operand: LinalgOperand) -> Value:
        if not isinstance(factor.source, Read):
            return factor.source
        axes = _factor_axes(factor.source, operand)
        return self._scope.argument(factor.source, self._frame, axes)


def _type_name(value: Value) -> str:
    """Ours, or MLIR's for a type that no array has."""
    spelling = str(element_of(value))
    return _BY_SPELLING[spelling].name if spelling in _BY_SPELLING else f"'{spelling}'"


def _factor_axes(term: Read, operand: LinalgOperand) -> tuple[str, ...]:
    varying = axes_in(term)
    return operand.axes if BATCH in varying else operand.axes[-2:] if varying else ()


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
    result = _BY_SPELLING.get(str(element_of(op.result)))
    return result is not None and (result == dtype or is_exact(dtype, result))


def _is_f64(op: Apply) -> bool:
    return isinstance(element_of(op.result), ir.F64Type)
