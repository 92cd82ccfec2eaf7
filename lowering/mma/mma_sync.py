"""`mma.sync`: each warp multiplies fragments that it holds in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.atoms import A_SCALES, A, Atom
from gemmc.dialect.hardware.layouts import ROW, WORD_BYTES, Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import Int, integer_type
from gemmc.dialect.ir.types import register_layout, tile_shape
from gemmc.dialect.ops.mma import Mma
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import (
    Fragment,
    Words,
    from_struct,
    reinterpret,
    struct_type,
    with_scales,
)
from gemmc.lowering.core.state import State
from gemmc.lowering.mma.metadata import with_metadata
from gemmc.runtime.dtypes import FP8_TYPES

# It takes the registers of A, of B and of the sums, and any `scales` or `metadata` by name.
Instruction = Callable[..., list[Value]]
_LOWEST_BITS = 0x01010101


def multiply(op: Mma, atom: Atom, state: State) -> Fragment:
    if op.accumulator is not None and op.accumulates:
        total = state[op.accumulator]
    else:
        layout = register_layout(op.result)
        total = Fragment(layout, [llvm.mlir_zero(element_of(op.result))] * len(layout.offsets))
    kept, metadata = with_metadata(state[op.lhs], atom, state.threads.lane)
    left, right = with_scales(kept), with_scales(state[op.rhs])
    lhs_words, rhs_words, sums = (
        Words(tile, operand.register_layout)
        for tile, operand in zip((left.tile, right.tile, total), atom.operands, strict=False)
    )
    count = atom.scales_per_row
    scales = [_scale_words(each.scales, count) for each in (left, right) if count]
    instruction = _instruction(atom.by_planes or atom)
    terms = _planes(lhs_words, rhs_words) if atom.by_planes else [[lhs_words, rhs_words]]
    for lhs, rhs in terms:
        for k in range(0, tile_shape(op.rhs)[ROW], atom.stored_k):
            for row, column in sums.origins:
                first = k // atom.stored_k * count
                further: dict[str, object] = {}
                if scales:
                    further["scales"] = scales[0][row, first], scales[1][first, column]
                if metadata:
                    further["metadata"] = metadata[row, k]
                a, at = lhs[row, k // atom.sparsity(A)], (row, column)
                sums[at] = instruction(a, rhs[k, column], sums[at], **further)
    return sums.fragment()


def _scale_words(scales: Fragment, count: int) -> dict[Point, Value]:
    """Each instruction's `count` scales as a register, by the offset of the first."""
    runs = (reinterpret(run, integer_type(8 * count)) for run in scales.packed(count))
    words = (run if count == WORD_BYTES else llvm.zext(integer_type(32), run) for run in runs)
    return dict(zip(scales.layout.offsets[::count], words, strict=True))


def _planes(*operands: Words) -> Iterator[list[Words]]:
    """The operands with one bit of each byte in its lowest place, for each of the eight in turn."""
    for bit in range(8):
        planes = list(map(copy, operands))
        for plane in planes:
            plane.all = [(Int(word) // (1 << bit) & _LOWEST_BITS).value for word in plane.all]
        yield planes


def _instruction(atom: Atom) -> Instruction:
    lhs, rhs, total = atom.ptx_types
    if atom.scale_block or atom.sparse or atom.lhs in FP8_TYPES or (lhs == "f64" and atom.m > 8):
        types = f"{total}.{lhs}.{rhs}.{total}"
        if atom.scale_block:
            kind = f"{atom.scaled_kind}.scale_vec::{atom.scales_per_row}X"
            types = f"kind::{kind}.{types}.u{atom.operands[A_SCALES].dtype}"
        form = f"m{atom.m}n{atom.n}k{atom.k}.row.col.{types}"
        return partial(inline_ptx.mma_sync, form)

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
