"""The small launches that count the set bits of each row of an operand, ahead of the product."""

from __future__ import annotations

import math
from typing import cast

from mlir.dialects import llvm, nvvm
from mlir.dialects import math as math_ops

from gemmc.dialect.hardware.layouts import CELL_BYTES
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import loop, when
from gemmc.dialect.ir.types import alignment_of
from gemmc.dialect.ops.group_table import ListGroups
from gemmc.dialect.ops.mma import CountBits
from gemmc.lowering.copy.stage_masks import bits_between
from gemmc.lowering.core.fragments import unpack
from gemmc.lowering.core.inline_ptx import access_type
from gemmc.lowering.core.memory import GlobalTensor
from gemmc.lowering.core.state import State, launch_before, rule, shuffle
from gemmc.lowering.launch.group_table import entries_of, read_entry
from gemmc.runtime.dtypes import DTYPES

THREADS = 256
_COUNT = DTYPES["i32"]


@rule(CountBits.OPERATION_NAME)
def _counts(op: CountBits, state: State) -> list[GlobalTensor]:
    """Sets aside room for the counts in the workspace."""
    sizes = tuple(size for dim, size in enumerate(state[op.source].sizes) if dim != op.dim)
    if op.groups is not None:
        sizes = (state[cast(ListGroups, op.groups.owner).ends].sizes[0], *sizes)
    address = state.parameters.workspace(op.result, f"{' * '.join(sizes)} * {_COUNT.bytes}")
    return [GlobalTensor(state.parameters, _COUNT, address, sizes, (*sizes[1:], "1"))]


@launch_before(CountBits, "bits", THREADS)
def emit_counting(op: CountBits, state: State) -> str:
    """Emits the body of the op's own kernel, and gives its number of CTAs.

    A warp shares a row whose bytes are neighbours. Otherwise neighbouring threads take one each.
    """
    source, (counts,) = state[op.source], _counts(op, state)
    is_contiguous = op.dim == len(shape_of(op.source)) - 1
    lanes = WARP_SIZE if is_contiguous else 1
    width = math.gcd(alignment_of(op.source), CELL_BYTES) if is_contiguous else 1
    rows_per_cta = THREADS // lanes
    rank = len(counts.sizes)
    rows, length = counts.size(rank - 1), source.size(op.dim)

    cta, ctas_per_matrix = Int(nvvm.read_ptx_sreg_ctaid_x(i32())), rows.ceildiv(rows_per_cta)
    batch = [cta // ctas_per_matrix] * (rank - 1)
    row = cta % ctas_per_matrix * rows_per_cta + state.threads.index // lanes
    lane = state.threads.index % lanes
    matrix, k_range = batch, None
    if op.groups is not None:
        (entries,) = entries_of(cast(ListGroups, op.groups.owner), state)
        matrix, k_range = [], read_entry(entries, batch[0])[1:]

    def bits_at(index: Int, size: int) -> list[Int]:
        indices = [*matrix, row, index] if is_contiguous else [*matrix, index, row]
        value = llvm.load(access_type(size), source.address(indices, size), alignment=size)
        words = unpack(value, size // 4) if size > 4 else [value]
        bits = [Int(word if size >= 4 else llvm.zext(i32(), word)) for word in words]
        if k_range is None:
            return bits
        low, high = (end - index * 8 for end in k_range)
        return [x & bits_between(low - 32 * i, high - 32 * i, 32) for i, x in enumerate(bits)]

    def add(total: Value, words: list[Int]) -> list[Value]:
        return [sum((Int(math_ops.ctpop(word.value)) for word in words), Int(total)).value]

    def add_whole(index: Int, carried: list[Value]) -> list[Value]:
        return add(carried[0], bits_at(index, width))

    def add_byte(index: Int, carried: list[Value]) -> list[Value]:
        mask = Int((1 << (op.tail_bits or 8)) - 1).where(index.equals(length - 1), 0xFF)
        return add(carried[0], [bits_at(index, 1)[0] & mask])

    with when(row < rows):
        whole = (length - int(op.tail_bits > 0)) // width * width
        first, stop = Int(0), whole
        if k_range is not None:
            first, stop = k_range[0] // (8 * width) * width, k_range[1].ceildiv(8).min(whole)
        first += lane * width
        sums = loop(first, stop, Int(lanes * width), [Int(0).value], add_whole).results
        total = Int(loop(whole + lane, length, Int(lanes), list(sums), add_byte).result)
        for level in range(lanes.bit_length() - 1):
            total += shuffle(total, nvvm.ShflKind.bfly, 1 << level)
        with when(lane.equals(0)):
            llvm.store(total.value, counts.address([*batch, row], _COUNT.bytes))
    return " * ".join([*counts.sizes[:-1], f"ceildiv({counts.sizes[-1]}, {rows_per_cta})"])
