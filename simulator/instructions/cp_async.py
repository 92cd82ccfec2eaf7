"""cp.async: each thread copies a few bytes from global to shared memory."""

from collections import Counter
from functools import partial

import numpy as np

from ..asynchronous import Mbarrier, Signal, Work
from ..decoder import Decoder, handles
from ..errors import Fault, check_alignment, first_offender
from ..lanes import Array, Lanes, flags, indices, lowest, select
from ..machine import Run, Warp
from ..memory import GlobalSpace
from ..spaces import own_shared
from .mbarrier import mbarrier_at, mbarrier_places


def _read_source(memory: GlobalSpace, addresses: Array, lengths: Array, size: int) -> Array:
    """Reads the first `lengths` bytes of each row and fills the rest with zeros."""
    distinct = set(lengths.tolist())
    if distinct == {size}:
        return memory.load(addresses, size)
    data = np.zeros((len(addresses), size), np.uint8)
    if distinct == {0}:
        return data
    if max(distinct) > size:
        at = first_offender(lengths > size)
        raise Fault(f"a source size of {lengths[at]} in a copy of {size} bytes", at)
    check_alignment(np.where(lengths, addresses, 0), size, "global")
    whole = lengths == size
    rows = np.flatnonzero(whole)
    try:
        if len(rows):
            data[rows] = memory.load(addresses[rows], size)
        rows, columns = np.nonzero((np.arange(size) < lengths[:, None]) & ~whole[:, None])
        if len(rows):
            data[rows, columns] = memory.load(addresses[rows] + columns, 1)[:, 0]
    except Fault as fault:
        raise Fault(str(fault), int(rows[fault.position])) from None
    return data


@handles("cp.async.ca", "cp.async.cg")
def copy(decoder: Decoder, opcode: str) -> Run:
    space = decoder.require("shared", "shared::cta")
    decoder.require("global")
    decoder.ignore_cache_hints()
    destination, source, size_operand, *rest = decoder.operands
    size = decoder.integer(size_operand)
    sizes = (16,) if opcode == "cp.async.cg" else (4, 8, 16)
    if size not in sizes:
        raise Fault(f"{opcode} copies {' or '.join(map(str, sizes))} bytes, found {size}")
    read_destination, read_source = decoder.address(destination), decoder.address(source)
    length = rest[0] if rest else size_operand
    register = decoder.register(length)
    is_ignore_flag = register is not None and register.size == 1
    read_length = decoder.control(length, "pred" if is_ignore_flag else "u32")
    instruction = decoder.instruction

    def run(warp: Warp, lanes: Lanes) -> None:
        memory, shared = warp.global_memory(), warp.cta.shared
        sources, lengths = read_source(warp, lanes), select(read_length(warp), lanes)
        if is_ignore_flag:
            lengths = np.where(lengths, 0, size)
        data, stores = _read_source(memory, sources, lengths, size), memory.count_stores()
        destinations = own_shared(warp, read_destination(warp, lanes), space)
        shared.begin_write(destinations, size, instruction.line)

        def land(due: Lanes) -> None:
            which = slice(None) if due == lanes else flags(due)[indices(lanes)]
            if memory.count_stores() != stores:
                changed = _read_source(memory, sources[which], lengths[which], size) != data[which]
                if changed.any():
                    lane = int(indices(due)[first_offender(changed)])
                    raise warp.error(instruction, lane, "its source is overwritten in flight")
            shared.finish_write(destinations[which], data[which], warp.clock)

        warp.copies.add(lanes, land)

    return run


@handles("cp.async.commit_group")
def commit(decoder: Decoder, opcode: str) -> Run:
    return lambda warp, lanes: warp.copies.commit(lanes)


@handles("cp.async.wait_group")
def wait(decoder: Decoder, opcode: str) -> Run:
    pending = decoder.integer(decoder.operands[0])
    return lambda warp, lanes: warp.copies.wait(lanes, pending)


@handles("cp.async.wait_all")
def wait_all(decoder: Decoder, opcode: str) -> Run:
    return lambda warp, lanes: warp.copies.wait_all(lanes)


@handles("cp.async.mbarrier.arrive")
def arrive_when_copied(decoder: Decoder, opcode: str) -> Run:
    is_extra_arrival = not decoder.take("noinc")
    places = mbarrier_places(decoder, decoder.operands[0])
    instruction = decoder.instruction

    def complete(warp: Warp, lanes: Lanes, copies: list[Work], mbarrier: Mbarrier) -> None:
        for work in copies:
            work.complete(lanes)
        warp.clock.arrive_at(mbarrier.released)
        try:
            for _ in range(lanes.bit_count()):
                mbarrier.arrive()
        except Fault as fault:
            raise warp.error(instruction, lowest(lanes), fault) from None

    def run(warp: Warp, lanes: Lanes) -> None:
        copies = warp.copies.unfinished()
        arriving: Counter[Mbarrier] = Counter()
        for lane, place in zip(indices(lanes).tolist(), places(warp, lanes), strict=True):
            arriving[mbarrier_at(*place)] |= 1 << lane
        for mbarrier, some in arriving.items():
            if is_extra_arrival:
                mbarrier.pending += some.bit_count()
            action = partial(complete, warp, some, copies, mbarrier)
            mbarrier.signals.append(Signal(instruction.line, None, action))

    return run
