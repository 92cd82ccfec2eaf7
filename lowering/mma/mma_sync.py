"""`mma.sync`: each warp multiplies fragments that it holds in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.atoms import Atom
from gemmc.dialect.hardware.layouts import COLUMN
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ir.types import register_layout, tile_shape
from gemmc.dialect.ops.mma import Mma
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, Words, from_struct, struct_type
from gemmc.lowering.core.state import State
from gemmc.runtime.dtypes import FP8_TYPES

Instruction = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], list[Value]]


def multiply(op: Mma, atom: Atom, state: State) -> Fragment:
    if op.accumulator is not None and op.accumulates:
        total = state[op.accumulator]
    else:
        layout = register_layout(op.result)
        total = Fragment(layout, [llvm.mlir_zero(element_of(op.result))] * len(layout.offsets))
    lhs_words, rhs_words, sums = (
        Words(tile, operand.register_layout)
        for tile, operand in zip((state[op.lhs], state[op.rhs], total), atom.operands, strict=True)
    )
    instruction = _instruction(atom)
    for k in range(0, tile_shape(op.lhs)[COLUMN], atom.stored_k):
        for row, column in sums.origins:
            a, b = lhs_words[row, k], rhs_words[k, column]
            sums[row, column] = instruction(a, b, sums[row, column])
    return sums.fragment()


def _instruction(atom: Atom) -> Instruction:
    lhs, rhs, total = atom.ptx_types
    if atom.lhs in FP8_TYPES or (lhs == "f64" and atom.m > 8):
        form = f"m{atom.m}n{atom.n}k{atom.k}.row.col.{total}.{lhs}.{rhs}.{total}"
        return lambda a, b, c: inline_ptx.mma_sync(form, a, b, c)

    shape = ir.Attribute.parse(f"#nvvm.shape<m = {atom.m}, n = {atom.n}, k = {atom.k}>")
    options = {
        "multiplicand_a_ptx_type": nvvm.MMATypes[lhs],
        "multiplicand_b_ptx_type": nvvm.MMATypes[rhs],
        "b1_op": nvvm.MMAB1Op[atom.op] if atom.op else None,
        "int_overflow_behavior": nvvm.MMAIntOverflow.wrapped if total == "s32" else None,
    }

    def typed(words: Sequence[Value], dtype: str) -> list[Value]:
        """The op takes f16 as vectors, and every other narrow type as integers."""
        pair = ir.VectorType.get([2], ir.F16Type.get())
        return [llvm.bitcast(pair, word) if dtype == "f16" else word for word in words]

    def emit(a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> list[Value]:
        if lhs == "tf32":
            a, b = ([llvm.bitcast(integer_type(32), w) for w in x] for x in (a, b))
        sums = typed(c, total)
        result = nvvm.mma_sync(
            *(struct_type(sums[0].type, len(c)), shape, nvvm.MMALayout.row, nvvm.MMALayout.col),
            *(typed(a, lhs), typed(b, rhs), sums),
            **options,
        )
        words = from_struct(result, sums[0].type, len(c))
        return [llvm.bitcast(c[0].type, word) for word in words] if total == "f16" else words

    return emit
