"""wgmma: a warpgroup multiplies matrices that lie in shared memory.

Each warp computes its 16 rows as it issues the instruction. That is as good as computing them
later, because until the wait nothing may touch either the operands or the accumulator.
"""

from functools import lru_cache

import numpy as np

from ..decoder import Decoder
from ..errors import Fault
from ..floats import FORMATS
from ..lanes import Array, Lanes
from ..machine import WARPGROUP_WARPS, Accumulating, Run, Wait, Warp
from ..shared import CHUNK, swizzled
from ..symbols import TYPES
from .matrix_move import require_full_warp
from .mma import Accumulator
from .table import handles

_K_BYTES = 32  # The same for every element type.
_WARP_ROWS = 16
_SWIZZLES = (0, 128, 64, 32)
# The types of D, A and B.
_VARIANTS = {("f32", "f16", "f16"), ("f32", "bf16", "bf16")}
_SHAPES = {f"m64n{n}k16": n for n in range(8, 257, 8)}


@lru_cache(maxsize=4096)
def _chunks(descriptor: int, first: int, rows: int, size: int, mn_major: bool) -> Array:
    """The addresses of an operand's chunks, by the ISA's canonical layouts.

    K-major, they run over (row, chunk of K); MN-major, over (k, chunk of rows).
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if descriptor >> 49 & 7:
        raise Fault("a matrix descriptor's base offset is not modelled")
    swizzle = _SWIZZLES[descriptor >> 62]
    width = swizzle or CHUNK  # Of one line of the 8-line atom.
    if mn_major:
        k, offset = np.ogrid[: _K_BYTES // size, first * size : (first + rows) * size : CHUNK]
        across, down = (leading, stride) if swizzle else (stride, leading)
        offsets = offset // width * across + offset % width + k // 8 * down + k % 8 * width
    else:
        row, chunk = np.ogrid[first : first + rows, : _K_BYTES // CHUNK]
        offsets = row // 8 * stride + row % 8 * width + chunk * (CHUNK if swizzle else leading)
    return swizzled((start + offsets).ravel(), swizzle)


class _SharedOperand:
    """A, or the transpose of B."""

    def __init__(self, decoder: Decoder, which: int, type_: str, rows: int) -> None:
        descriptor, sign, transpose = (decoder.operands[at + which] for at in (1, 4, 6))
        if isinstance(descriptor, list):
            raise Fault("unknown instruction: wgmma with A in registers")
        self._descriptor = decoder.uniform(descriptor, "u64")
        self._negate = decoder.integer(sign) == -1
        self._mn_major = bool(decoder.integer(transpose))
        self._type, self._rows, self._line = type_, rows, decoder.line

    def begin_read(self, warp: Warp, lanes: Lanes, first: int) -> tuple[Array, Array | None]:
        """Gives values and poison, each with one row for each row of the operand."""
        dtype = TYPES[self._type]
        descriptor = self._descriptor(warp, lanes)
        chunks = _chunks(descriptor, first, self._rows, dtype.itemsize, self._mn_major)
        try:
            data, poison = warp.block.shared.begin_read(chunks, self._line)
        except Fault as fault:
            raise Fault(str(fault)) from None  # Its position counts chunks, not lanes.
        warp.wgmma_reads[-1].append(chunks)
        values = self._as_rows(FORMATS[self._type].decode(data.view(dtype)))
        if poison is not None:
            poison = self._as_rows(poison.reshape(-1, dtype.itemsize).max(axis=1))
        return -values if self._negate else values, poison

    def _as_rows(self, elements: Array) -> Array:
        if self._mn_major:
            return elements.reshape(-1, self._rows).T
        return elements.reshape(self._rows, -1)


@handles("wgmma.mma_async")
def multiply_accumulate(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    n = _SHAPES[decoder.require(*_SHAPES)]
    variant = tuple(decoder.modifiers)
    if variant not in _VARIANTS:
        raise Fault(f"unknown instruction: no wgmma is known for .{'.'.join(variant)}")
    decoder.modifiers.clear()
    d = Accumulator(decoder, 0, n)
    decoder.touched.clear()  # Successive wgmmas may share an accumulator without a wait.
    a = _SharedOperand(decoder, 0, variant[1], _WARP_ROWS)
    b = _SharedOperand(decoder, 1, variant[2], n)
    read_accumulates = decoder.uniform(decoder.operands[3], "pred")
    numbers, line = d.fragment.numbers, decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        require_full_warp(lanes)
        if len(warp.warpgroup) != WARPGROUP_WARPS:
            raise Fault(f"wgmma needs a warpgroup of 4 warps, found {len(warp.warpgroup)}")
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
        product = a_values.dot(b_values.T)
        d.write(warp, product + d.read(warp) if accumulates else product)
        writer = Accumulating(len(warp.wgmma_reads) - 1, line)
        warp.accumulating.update(dict.fromkeys(numbers, writer))

    return run


@handles("wgmma.fence")
def fence(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.wgmma_fenced = True

    return run


@handles("wgmma.commit_group")
def commit(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    return lambda warp, lanes: warp.wgmma_reads.append([])


@handles("wgmma.wait_group")
def wait(decoder: Decoder, opcode: str) -> Run:
    """A group belongs to the warpgroup: it completes for all four warps once all have issued it."""
    decoder.aligned()
    pending = decoder.integer(decoder.operands[0])

    def run(warp: Warp, lanes: Lanes) -> Wait:
        due, warpgroup = len(warp.wgmma_reads) - 1 - pending, warp.warpgroup

        def late() -> list[int]:
            return [peer.index for peer in warpgroup if len(peer.wgmma_reads) <= due]

        def retire() -> None:
            for peer in warpgroup:
                for group in peer.wgmma_reads[peer.wgmma_retired : max(due, 0)]:
                    while group:
                        warp.block.shared.finish_read(group.pop())
                peer.wgmma_retired = max(peer.wgmma_retired, due)
            warp.accumulating = {
                number: writer
                for number, writer in warp.accumulating.items()
                if writer.group >= due
            }

        return Wait(lambda: not late(), lambda: f"warps {late()} to commit their wgmmas", retire)

    return run
