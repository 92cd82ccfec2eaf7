"""The ops that prepare operands in registers, and those that use the tensor cores."""

from __future__ import annotations

from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, ROW, WORD_BYTES
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import i32
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.mma import (
    Bricks,
    Mma,
    Narrow,
    RoundToTf32,
    Scaled,
    Sparse,
    Unpack,
    UnpackInterleaved,
)
from gemmc.dialect.ops.pipeline import MmaWait
from gemmc.lowering.core.fragments import Fragment, ScaledOperand, reinterpret
from gemmc.lowering.core.memory import BrickTensor
from gemmc.lowering.core.scalar import Scalar
from gemmc.lowering.core.state import State, rule
from gemmc.lowering.math import conversions, nibbles
from gemmc.lowering.math.elementwise import scalar_type
from gemmc.lowering.mma import mma_sync, wgmma
from gemmc.lowering.mma.metadata import SparseOperand
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import INTERLEAVED_RUN

_FAMILIES = {"mma": mma_sync.multiply, "wgmma": wgmma.multiply}
_SIGN_AND_EXPONENT, _TF32_BITS = 0xFF80_0000, 0xFFFF_E000
_HALF_A_TF32_STEP = 2.0**-11
_NIBBLES = 2 * WORD_BYTES


@rule(Unpack.OPERATION_NAME)
def _unpack(op: Unpack, state: State) -> list[Fragment]:
    source, packed = state[op.source], DTYPES[op.packed]
    element = scalar_type(element_of(op.result))
    values = [nibbles.unpack(group, source.run, packed, element) for group in source.groups]
    return [Fragment(register_layout(op.result), values, 2 * source.run)]


@rule(UnpackInterleaved.OPERATION_NAME)
def _unpack_interleaved(op: UnpackInterleaved, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    packed, element = DTYPES[op.packed], element_of(op.result)
    words = [Scalar(reinterpret(word, i32()), i32()) for word in source.packed(WORD_BYTES)]
    if layout.run_length(op.dim) > 2:
        # Lanes that share their words take different nibbles of them.
        own = state.threads.origin_in(layout)[op.dim] // _NIBBLES * packed.bits
        words = [word >> Scalar(own.value, i32()) for word in words]
    unpacked = {
        offset: nibbles.unpack_interleaved(word, packed, element)
        for offset, word in zip(source.layout.offsets[::WORD_BYTES], words, strict=True)
    }
    pairs = []
    for offset in layout.offsets[::2]:
        run, k = divmod(op.first + offset[op.dim], INTERLEAVED_RUN)
        pair, word = divmod(k // 2, CELL_BYTES // WORD_BYTES)
        byte = run * CELL_BYTES + word * WORD_BYTES
        pairs.append(unpacked[(offset[ROW], byte) if op.dim else (byte, offset[COLUMN])][pair])
    return [Fragment(layout, pairs, 2)]


@rule(Narrow.OPERATION_NAME)
def _narrow(op: Narrow, state: State) -> list[Fragment]:
    pairs, dtype = state[op.source].packed(2), dtype_of_value(op.result)
    words = [conversions.narrowed(pairs[i], pairs[i + 1], dtype) for i in range(0, len(pairs), 2)]
    return [Fragment(register_layout(op.result), words, WORD_BYTES)]


@rule(RoundToTf32.OPERATION_NAME)
def _round_to_tf32(op: RoundToTf32, state: State) -> list[Fragment]:
    """`cvt` turns a NaN whose payload lies in the dropped bits into an infinity, and is slower."""

    def rounded(value: Value) -> Value:
        x = Scalar(value, value.type)
        power = (x.bitcast(i32()) & _SIGN_AND_EXPONENT).bitcast(x.type)
        # Rounding toward zero cannot overflow, and any arithmetic sets a NaN's first bit.
        raised = power.intrinsic("nvvm.fma.rz.f", _HALF_A_TF32_STEP, x)
        return (raised.bitcast(i32()) & _TF32_BITS).bitcast(x.type).value

    return [Fragment(register_layout(op.result), list(map(rounded, state[op.source].elements())))]


@rule(Bricks.OPERATION_NAME)
def _bricks(op: Bricks, state: State) -> list[BrickTensor]:
    return [BrickTensor.of(state[op.source])]


@rule(Scaled.OPERATION_NAME)
def _scaled(op: Scaled, state: State) -> list[ScaledOperand]:
    return [ScaledOperand(state[op.tile], state[op.scales])]


@rule(Sparse.OPERATION_NAME)
def _sparse(op: Sparse, state: State) -> list[SparseOperand]:
    return [SparseOperand(state[op.tile], state[op.metadata], op.first)]


@rule(Mma.OPERATION_NAME)
def _mma(op: Mma, state: State) -> list[Fragment]:
    atom = op.instruction
    state.require_instruction(op)
    if atom.uses_tensor_memory:
        raise op.error("sums in tensor memory; run gemm-stage-sums first")
    return [_FAMILIES[atom.family](op, atom, state)]


@rule(MmaWait.OPERATION_NAME)
def _mma_wait(op: MmaWait, state: State) -> list[Fragment]:
    return [wgmma.wait(state[op.accumulator], op.pending)]
