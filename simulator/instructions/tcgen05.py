"""Tensor memory's allocation, its loads, stores and copies, and tcgen05's waits and fences."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..decoder import Decoder, each_lane, handles
from ..errors import Check, Fault
from ..lanes import WARP_SIZE, Array, Lanes, indices
from ..machine import WARPGROUP_WARPS, Cta, Run, Wait, Warp
from ..matrix_descriptor import k_major_cells, tcgen05_descriptor
from ..operands import Vector
from ..parser import Operand
from ..spaces import locate_shared
from ..tcgen05.tensor_memory import LANES, QUARTER, Region, Use, region, split_address
from .mbarrier import mbarrier_at
from .mma import require_full_warp

# The lanes and the columns that each shape of a load or a store covers before it repeats.
_SHAPES = {
    "32x32b": (32, 1),
    "16x32bx2": (16, 1),
    "16x64b": (16, 2),
    "16x128b": (16, 4),
    "16x256b": (16, 8),
}
# The rows of each shape of a copy, and their bytes.
_COPY_SHAPES = {"128x256b": (128, 32), "32x128b": (32, 16)}


def cta_group(decoder: Decoder) -> tuple[int, Callable[[Warp], list[Cta]]]:
    """Takes `.cta_group`. Gives its size, and the CTAs that an instruction acts on."""
    size = int(decoder.require("cta_group::1", "cta_group::2")[-1])

    def ctas(warp: Warp) -> list[Cta]:
        first = warp.cta.rank - warp.cta.rank % size
        return [warp.cta.cluster.cta(rank) for rank in range(first, first + size)]

    return size, ctas


def _meet_peer(warp: Warp, size: int) -> Callable[[], bool]:
    """Arrives at an instruction that a warp of each CTA executes. Tells when both have."""
    cta = warp.cta
    if size > len(cta.cluster.ctas) or len(cta.cluster.ctas) % size:
        raise Fault(f"a cluster of {len(cta.cluster.ctas)} CTAs does not divide into pairs")
    cta.pair_arrivals += 1
    peer, count = cta.cluster.ctas[cta.rank ^ size - 1], cta.pair_arrivals
    return lambda: peer.pair_arrivals >= count


@handles("tcgen05.alloc")
def allocate(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    decoder.require("b32")
    (size, _), space = cta_group(decoder), decoder.take("shared::cta")
    decoder.forms.append(f"tcgen05.alloc cta_group::{size}")
    read_address = decoder.address(decoder.operands[0])
    read_columns, line = decoder.uniform(decoder.operands[1], "u32"), decoder.line

    def run(warp: Warp, lanes: Lanes) -> Wait:
        require_full_warp(lanes)
        memory, columns = warp.cta.tensor_memory, read_columns(warp, lanes)
        first = memory.free_place(columns)
        if first is None:
            raise Fault(f"tensor memory has no {columns} columns free")
        memory.allocate(first, columns, line)
        cta, address = locate_shared(warp, int(read_address(warp, lanes)[0]), space)
        word = np.array([[first]], np.uint32).view(np.uint8)
        cta.shared.store(np.array([address]), word, None, warp.clock)
        return Wait(_meet_peer(warp, size), lambda: "its peer CTA to allocate")

    return run


@handles("tcgen05.dealloc")
def deallocate(decoder: Decoder, opcode: str) -> Run:
    """It may or may not wait for its peer, so here it does in every other cluster."""
    decoder.aligned()
    decoder.require("b32")
    size, _ = cta_group(decoder)
    read_first, read_columns = (decoder.uniform(operand, "u32") for operand in decoder.operands)

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        require_full_warp(lanes)
        first, columns, cta = read_first(warp, lanes), read_columns(warp, lanes), warp.cta
        peer_has_arrived = _meet_peer(warp, size)
        cta.tensor_memory.free(first, columns)
        for rank in {cta.rank, cta.rank ^ size - 1}:
            cta.cluster.ctas[rank].tensor_memory.require_idle(first, columns, warp.clock)
        if cta.cluster.index % 2:
            return Wait(peer_has_arrived, lambda: "its peer CTA to free its tensor memory")
        return None

    return run


@handles("tcgen05.relinquish_alloc_permit")
def relinquish(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    cta_group(decoder)

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.cta.tensor_memory.relinquished = True

    return run


@cache
def _word_order(shape: str, repeats: int) -> Array:
    """For each thread and each of its registers, that word's place in the block that moves."""
    lanes, columns = _SHAPES[shape]
    blocks = 2 if shape == "16x32bx2" else 1
    thread, register = np.indices((WARP_SIZE, blocks * lanes * columns * repeats // WARP_SIZE))
    if columns == 1:
        lane, column = thread, register  # A second block follows the first as more lanes.
    elif columns == 2:
        lane, column = thread // 4 + thread % 2 * 8, register * 2 + thread // 2 % 2
    else:
        run = columns // 4  # As in the fragments of mma.sync.
        lane = thread // 4 + register // run % 2 * 8
        column = register // (2 * run) * columns + thread % 4 * run + register % run
    order: Array = lane * columns * repeats + column
    return order


def _decode_transfer(
    decoder: Decoder, opcode: str, registers: Operand, address: Operand, rest: list[Operand]
) -> tuple[Vector, Callable[[Warp, Lanes], list[Region]], Array]:
    decoder.aligned()
    decoder.require("b32")
    shape = decoder.require(*_SHAPES)
    repeats = int(decoder.require(*(f"x{1 << power}" for power in range(8)))[1:])
    decoder.forms.append(f"{opcode} {shape}")
    (height, width), order = _SHAPES[shape], _word_order(shape, repeats)
    vector = Vector(decoder, registers, "b32")
    if vector.size != 4 * order.shape[1]:
        raise Fault(f"expected {order.shape[1]} registers, found {vector.size // 4}")
    base, offset, _ = decoder.brackets(address)
    read_base = decoder.uniform(base, "u32")
    steps = [0, decoder.integer(rest[0])] if shape == "16x32bx2" else [0]

    def regions(warp: Warp, lanes: Lanes) -> list[Region]:
        require_full_warp(lanes)
        lane, column = split_address(read_base(warp, lanes) + offset)
        own = warp.index % WARPGROUP_WARPS * QUARTER
        if lane not in range(own, own + QUARTER, height):
            raise Fault(
                f"out of bounds: {height} lanes from lane {lane} of tensor memory, "
                f"of which this warp reaches {own} to {own + QUARTER - 1}"
            )
        return [region(range(lane, lane + height), column + at, width * repeats) for at in steps]

    return vector, regions, order


@handles("tcgen05.ld")
def load(decoder: Decoder, opcode: str) -> Run:
    """Its registers need no wait, as the ISA respects true dependencies. Its source does."""
    registers, address, *rest = decoder.operands
    vector, regions, order = _decode_transfer(decoder, opcode, registers, address, rest)
    line = decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        access = warp.pipeline.begin(Use.LOAD, line)
        blocks = [warp.cta.tensor_memory.read(where, access) for where in regions(warp, lanes)]
        data = np.concatenate([words for words, _ in blocks]).take(order).view(np.uint8)
        taint = None
        if any(poison is not None for _, poison in blocks):
            parts = [np.zeros(words.shape, np.int32) if of is None else of for words, of in blocks]
            taint = np.concatenate(parts).take(order).repeat(4, axis=1)
        vector.write(warp, lanes, data, taint)
        if Check.WAIT_AFTER_LOAD in warp.cta.cluster.launch.waived:
            warp.pipeline.wait(Use.LOAD)

    return run


@handles("tcgen05.st")
def store(decoder: Decoder, opcode: str) -> Run:
    address, *rest, registers = decoder.operands
    vector, regions, order = _decode_transfer(decoder, opcode, registers, address, rest)
    inverse, line = np.argsort(order, axis=None), decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        places, access = regions(warp, lanes), warp.pipeline.begin(Use.STORE, line)
        shape = len(places), -1, places[0].column_bits.bit_count()
        data, taint = vector.read(warp)
        words = data.view(np.uint32).take(inverse).reshape(shape)
        if taint is not None:
            taint = _by_word(taint).take(inverse).reshape(shape)
        for block, where in enumerate(places):
            poison = None if taint is None else taint[block]
            warp.cta.tensor_memory.write(where, words[block], poison, access)

    return run


def _by_word(poison: Array) -> Array:
    worst: Array = poison.reshape(-1, 4).max(axis=1)
    return worst


@handles("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    use = Use.LOAD if opcode.endswith("ld") else Use.STORE
    return lambda warp, lanes: warp.pipeline.wait(use)


@handles("tcgen05.cp")
def copy(decoder: Decoder, opcode: str) -> Run:
    (size, ctas), shape = cta_group(decoder), decoder.require(*_COPY_SHAPES)
    rows, depth = _COPY_SHAPES[shape]
    if rows == QUARTER:
        decoder.require("warpx4")
    destination, source = decoder.operands
    read_address = decoder.scalar(decoder.brackets(destination), "u32")
    read_descriptor, line = decoder.scalar(source, "u64"), decoder.line

    def in_all_lanes(words: Array) -> Array:
        return np.tile(words.reshape(rows, -1), (LANES // rows, 1))

    def issue(warp: Warp, lane: int) -> None:
        first, column = split_address(read_address(warp, lane))
        where = region(range(first, first + LANES), column, depth // 4)
        matrix = tcgen05_descriptor(read_descriptor(warp, lane))
        warp.forms.add(f"tcgen05.cp cta_group::{size} {shape}, swizzle {matrix.swizzle}")
        access = warp.pipeline.issue(Use.COPY, lane, line)
        for cta in ctas(warp):
            cells = k_major_cells(matrix, 0, rows, depth)
            data, taint = warp.pipeline.read(cta.shared, cells, line)
            poison = None if taint is None else in_all_lanes(_by_word(taint))
            cta.tensor_memory.write(where, in_all_lanes(data.view(np.uint32)), poison, access)

    return each_lane(issue)


@handles("tcgen05.commit")
def commit(decoder: Decoder, opcode: str) -> Run:
    size, _ = cta_group(decoder)
    decoder.require("mbarrier::arrive::one")
    decoder.require("b64")
    decoder.ignore("shared::cluster")  # A generic address has the same low half.
    read_address = decoder.address(decoder.operands[0])
    is_multicast = bool(decoder.take("multicast::cluster"))
    read_mask = decoder.scalar(decoder.operands[1], "u16") if is_multicast else None
    decoder.forms.append(f"tcgen05.commit cta_group::{size}" + " multicast" * is_multicast)
    instruction = decoder.instruction

    def issue(warp: Warp, lane: int) -> None:
        cta, address = locate_shared(warp, int(read_address(warp, 1 << lane)[0]), "shared::cluster")
        ranks = indices(read_mask(warp, lane)).tolist() if read_mask else [cta.rank]
        mbarriers = [mbarrier_at(cta.cluster.cta(rank), address) for rank in ranks]
        warp.pipeline.commit(
            lane, mbarriers, instruction.line, lambda fault: warp.error(instruction, lane, fault)
        )

    return each_lane(issue)


@handles("tcgen05.fence::before_thread_sync")
def fence_before(decoder: Decoder, opcode: str) -> Run:
    return lambda warp, lanes: warp.clock.fence_before_sync()


@handles("tcgen05.fence::after_thread_sync")
def fence_after(decoder: Decoder, opcode: str) -> Run:
    return lambda warp, lanes: warp.clock.fence_after_sync()
