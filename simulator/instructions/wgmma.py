"""wgmma: a warpgroup multiplies B, in shared memory, by A, there or in registers.

Each warp computes its 16 rows as it issues the instruction. That is as good as computing them
later, because until the wait nothing may touch either the operands or the accumulator.
"""

from itertools import product

import numpy as np

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import Array, Lanes
from ..machine import WARPGROUP_WARPS, Accumulating, Multiplying, Run, Wait, Warp
from ..matrix_descriptor import K_BYTES, as_rows, k_major_cells, mn_major_cells, wgmma_descriptor
from ..operands import ELEMENT_BITS, Factor, Fragment, Result, unpacker
from ..parser import Operand
from .mma import require_full_warp
from .sparsity import Metadata

_WARP_ROWS = 16
_FP8 = ["e4m3", "e5m2"]
_FP8_SUM_BITS = 14

_FLOAT_WIDTHS = range(8, 257, 8)
_INTEGER_WIDTHS = (8, 24, *range(16, 257, 16))
# The types of A and B, in any mix, and those of D.
_FAMILIES = [
    (["f16"], ["f16", "f32"]),
    (["bf16"], ["f32"]),
    (["tf32"], ["f32"]),
    (_FP8, ["f16", "f32"]),
    (["s8", "u8"], ["s32"]),
    (["b1"], ["s32"]),
]


def _depth(type_: str) -> int:
    return 8 * K_BYTES // ELEMENT_BITS[type_]


_VARIANTS: dict[tuple[str, ...], int] = {
    (f"m64n{n}k{_depth(a)}", d, a, b): n
    for factors, sums in _FAMILIES
    for a, b, d in product(factors, factors, sums)
    for n in (_INTEGER_WIDTHS if d == "s32" else _FLOAT_WIDTHS)
}
# Of wgmma.sp, tf32 is not modelled.
_SPARSE_VARIANTS: dict[tuple[str, ...], int] = {
    (f"m64n{n}k{2 * _depth(a)}", d, a, b): n
    for (_, d, a, b), n in _VARIANTS.items()
    if ELEMENT_BITS[a] in (8, 16)
}


class _SharedOperand:
    """A, or the transpose of B, with `depth` bytes of each row."""

    def __init__(
        self,
        decoder: Decoder,
        descriptor: Operand,
        type_: str,
        rows: int,
        mn_major: bool,
        depth: int = K_BYTES,
    ) -> None:
        self._depth = depth
        self._descriptor = decoder.uniform(descriptor, "u64")
        self._unpack = unpacker(type_)
        self._rows, self._mn_major, self._line = rows, mn_major, decoder.line

    def begin_read(self, warp: Warp, lanes: Lanes, first: int) -> tuple[Array, Array | None]:
        """Gives values and poison, each with one row for each row of the operand."""
        matrix = wgmma_descriptor(self._descriptor(warp, lanes))
        if self._mn_major:
            # Only 16-bit types can be.
            cells = mn_major_cells(matrix, first, self._rows, 2, self._depth)
        else:
            cells = k_major_cells(matrix, first, self._rows, self._depth)
        try:
            data, poison = warp.cta.shared.begin_read(cells, self._line, warp.clock)
        except Fault as fault:
            raise Fault(str(fault)) from None  # Its position counts cells, not lanes.
        warp.wgmma_reads[-1].append(cells)
        if poison is not None:
            poison = as_rows(poison.reshape(-1, 2).max(axis=1), self._rows, self._mn_major)
        return as_rows(self._unpack(data), self._rows, self._mn_major), poison


class _RegisterOperand:
    """A, of which each warp holds its own rows as it would for mma.sync."""

    def __init__(self, decoder: Decoder, operand: Operand, type_: str) -> None:
        self._factor = Factor(decoder, operand, type_, _WARP_ROWS, _depth(type_))
        self._line = decoder.line

    def begin_read(self, warp: Warp, lanes: Lanes, first: int) -> tuple[Array, Array | None]:
        _hold(warp, self._factor.fragment, self._line)
        return self._factor.read(warp), self._factor.read_poison(warp) if warp.poison else None


def _hold(warp: Warp, fragment: Fragment, line: int) -> None:
    """Keeps registers from being written until the open group has been waited for."""
    group = len(warp.wgmma_reads) - 1
    for number in (number for number in fragment.numbers if number >= 0):
        warp.multiplying[number] = Multiplying(group, line, warp.registers[number])


def _immediates(decoder: Decoder, d_type: str, a_type: str, first: int) -> tuple[bool, bool, bool]:
    """Whether to negate the product, and whether A and B are transposed, from operand `first` on.

    Only floats have signs. Only 16-bit floats have transpositions, and only in shared memory.
    """
    signs = 0 if d_type == "s32" else 2
    in_shared = 1 if isinstance(decoder.operands[1], list) else 2
    expected = first + signs + (in_shared if ELEMENT_BITS[a_type] == 16 else 0)
    if len(decoder.operands) != expected:
        raise Fault(f"expected {expected} operands, found {len(decoder.operands)}")
    values = [decoder.integer(operand) for operand in decoder.operands[first:]]
    *_, transpose_a, transpose_b = 0, 0, *values[signs:]
    return values[:signs].count(-1) == 1, bool(transpose_a), bool(transpose_b)


def _truncated(sums: Array) -> Array:
    """Roughly what fp8 tensor cores keep. They truncate each term; this truncates the total."""
    return (sums.view(np.int64) & -1 << 53 - _FP8_SUM_BITS).view(np.float64)


def _keep_in_step(warp: Warp, line: int) -> None:
    """A warpgroup's warps must all run the same wgmma instructions, and not merely like ones."""
    count = len(warp.wgmma_lines)
    for peer in warp.warpgroup:
        if len(peer.wgmma_lines) > count and (theirs := peer.wgmma_lines[count]) != line:
            raise Fault(f"the warpgroup has diverged: warp {peer.index} ran line {theirs} instead")
    warp.wgmma_lines.append(line)


@handles("wgmma.mma_async")
def multiply_accumulate(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    is_sparse = bool(decoder.take("sp"))
    variants, sparsity = (_SPARSE_VARIANTS, 2) if is_sparse else (_VARIANTS, 1)
    saturates = "b1" not in decoder.modifiers and bool(decoder.take("satfinite"))
    if "b1" in decoder.modifiers:
        decoder.require("and")
        decoder.require("popc")
    variant = tuple(decoder.modifiers)
    if variant not in variants:
        raise Fault(f"unknown instruction: no wgmma is known for .{'.'.join(variant)}")
    decoder.modifiers.clear()
    n, (_, d_type, a_type, b_type) = variants[variant], variant
    count = 6 if is_sparse else 4
    negates, transpose_a, transpose_b = _immediates(decoder, d_type, a_type, count)
    a_operand, b_operand, *further, scale_d = decoder.operands[1:count]
    d = Result(decoder, d_type, _WARP_ROWS, n, saturates)
    decoder.touched.clear()  # Successive wgmmas may share an accumulator without a wait.
    a = (
        _RegisterOperand(decoder, a_operand, a_type)
        if isinstance(a_operand, list)
        else _SharedOperand(decoder, a_operand, a_type, _WARP_ROWS, transpose_a)
    )
    b = _SharedOperand(decoder, b_operand, b_type, n, transpose_b, sparsity * K_BYTES)
    metadata = Metadata(decoder, further[0], further[1], 2 * _depth(a_type)) if further else None
    read_accumulates = decoder.uniform(scale_d, "pred")
    numbers, line, truncates = d.fragment.numbers, decoder.line, a_type in _FP8

    def run(warp: Warp, lanes: Lanes) -> None:
        require_full_warp(lanes)
        if len(warp.warpgroup) != WARPGROUP_WARPS:
            raise Fault(f"wgmma needs a warpgroup of 4 warps, found {len(warp.warpgroup)}")
        _keep_in_step(warp, line)
        if not warp.wgmma_fenced:
            raise Fault("no wgmma.fence comes before the first wgmma")
        a_values, a_poison = a.begin_read(warp, lanes, warp.index % WARPGROUP_WARPS * _WARP_ROWS)
        b_values, b_poison = b.begin_read(warp, lanes, 0)
        accumulates = read_accumulates(warp, lanes)
        if warp.poison or a_poison is not None or b_poison is not None:
            d.write_poison(
                warp,
                np.zeros((_WARP_ROWS, 1), np.int32) if a_poison is None else a_poison,
                np.zeros((1, n), np.int32) if b_poison is None else b_poison.T,
                d.read_poison(warp) if accumulates else 0,
            )
        factors = -a_values if negates else a_values, b_values.T
        sums = metadata.multiply(warp, *factors) if metadata else np.dot(*factors)
        if metadata:
            # The ISA does not say when it is read, and CUTLASS keeps it until the wait.
            _hold(warp, metadata.fragment, line)
        if accumulates:
            sums += d.read(warp)
        d.write(warp, _truncated(sums) if truncates else sums)
        writer = Accumulating(len(warp.wgmma_reads) - 1, line)
        warp.accumulating.update(dict.fromkeys(numbers, writer))

    return run


@handles("wgmma.fence")
def fence(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    line = decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        _keep_in_step(warp, line)
        warp.wgmma_fenced = True

    return run


@handles("wgmma.commit_group")
def commit(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    line = decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        _keep_in_step(warp, line)
        warp.wgmma_reads.append([])

    return run


@handles("wgmma.wait_group")
def wait(decoder: Decoder, opcode: str) -> Run:
    """A group belongs to the warpgroup: it completes for all four warps once all have issued it.

    It does so only when no warp can do anything else, so that a producer has the chance to refill
    a stage that was released ahead of this wait.
    """
    decoder.aligned()
    pending, line = decoder.integer(decoder.operands[0]), decoder.line

    def run(warp: Warp, lanes: Lanes) -> Wait:
        _keep_in_step(warp, line)
        due, warpgroup = len(warp.wgmma_reads) - 1 - pending, warp.warpgroup

        def late() -> list[int]:
            return [peer.index for peer in warpgroup if len(peer.wgmma_reads) <= due]

        def is_complete() -> bool:
            return warp.wgmma_retired >= due

        def complete() -> bool:
            if is_complete() or late():
                return False
            for peer in warpgroup:
                for group in peer.wgmma_reads[peer.wgmma_retired : due]:
                    while group:
                        warp.cta.shared.finish_read(group.pop())
                peer.wgmma_retired = max(peer.wgmma_retired, due)
            return True

        def free_registers() -> None:
            warp.accumulating = {
                number: writer
                for number, writer in warp.accumulating.items()
                if writer.group >= due
            }
            warp.multiplying = {
                number: reader for number, reader in warp.multiplying.items() if reader.group >= due
            }

        def describe() -> str:
            return f"warps {late()} to commit their wgmmas"

        return Wait(is_complete, describe, free_registers, complete)

    return run
