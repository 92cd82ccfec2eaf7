"""Exchanges between the lanes of a warp."""

from collections.abc import Callable

import numpy as np

from ..decoder import Decoder, handles
from ..lanes import LANE_IDS, WARP_SIZE, Array, Lanes, lanes_where, lowest, select
from ..machine import Run, Warp


@handles("bar.warp.sync")
def synchronise(decoder: Decoder, opcode: str) -> Run:
    decoder.synchronises(decoder.operands[0])
    return lambda warp, lanes: None


@handles("shfl.sync")
def shuffle(decoder: Decoder, opcode: str) -> Run:
    mode = decoder.require("up", "down", "bfly", "idx")
    results, value, selector, bounds, mask = decoder.operands
    decoder.synchronises(mask)
    writes = [decoder.destination(name) for name in decoder.items(results)]
    read = decoder.source(value, decoder.require("b32"))
    # Any index names some lane, so a stale one spoils only its own result.
    read_selector = (decoder.source if mode == "idx" else decoder.control)(selector, "s32")
    read_bounds = decoder.control(bounds, "s32")

    def sources(warp: Warp) -> tuple[Array, Array]:
        b, c = read_selector(warp) & 31, read_bounds(warp)
        segment = c >> 8 & 31
        first = LANE_IDS & segment
        limit = first | c & 31 & ~segment
        if mode == "up":
            lane = LANE_IDS - b
        elif mode == "down":
            lane = LANE_IDS + b
        else:
            lane = LANE_IDS ^ b if mode == "bfly" else first | b & ~segment
        valid = lane >= limit if mode == "up" else lane <= limit
        return np.where(valid, lane, LANE_IDS), valid

    def run(warp: Warp, lanes: Lanes) -> None:
        lane, valid = sources(warp)
        for write, result in zip(writes, (read(warp)[lane], valid), strict=False):
            write(warp, lanes, result)

    def flow(warp: Warp, inputs: list[Array]) -> Array:
        # The extra column is the predicate's.
        moved: Array = np.pad(inputs[0][sources(warp)[0]], ((0, 0), (0, 1)))
        return np.maximum(moved, inputs[1][:, :1]) if mode == "idx" else moved

    decoder.flow = flow
    return run


# Each takes the lanes that vote yes and the lanes that vote.
_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "all": np.equal,
    "any": lambda yes, voters: yes != 0,
    "uni": lambda yes, voters: (yes == 0) | (yes == voters),
    "ballot": lambda yes, voters: yes,
}


@handles("vote.sync")
def vote(decoder: Decoder, opcode: str) -> Run:
    tally = _VOTES[decoder.require(*_VOTES)]
    decoder.require("pred", "b32")
    result, predicate, mask = decoder.operands
    decoder.synchronises(mask)
    write, read = decoder.destination(result), decoder.control(predicate, "pred")
    read_mask = decoder.control(mask, "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        voters = read_mask(warp) & np.uint32(lanes)
        write(warp, lanes, tally(voters & np.uint32(lanes_where(read(warp))), voters))

    return run


REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@handles("redux.sync")
def reduce(decoder: Decoder, opcode: str) -> Run:
    operation = REDUCTIONS[decoder.require(*REDUCTIONS)]
    result, value, mask = decoder.operands
    decoder.synchronises(mask)
    write = decoder.destination(result)
    read = decoder.control(value, decoder.require("u32", "s32", "b32"))
    read_mask = decoder.control(mask, "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        values = read(warp)
        for members in set(select(read_mask(warp), lanes).tolist()):
            total = operation.reduce(select(values, members & lanes))
            write(warp, members & lanes, np.full(WARP_SIZE, total))

    return run


@handles("elect.sync")
def elect(decoder: Decoder, opcode: str) -> Run:
    results, mask = decoder.operands
    decoder.synchronises(mask)
    write_leader, write_elected = map(decoder.destination, decoder.items(results))

    def run(warp: Warp, lanes: Lanes) -> None:
        leader = np.full(WARP_SIZE, lowest(lanes))
        write_leader(warp, lanes, leader)
        write_elected(warp, lanes, leader == LANE_IDS)

    return run


@handles("activemask")
def active_mask(decoder: Decoder, opcode: str) -> Run:
    decoder.require("b32")
    write = decoder.destination(decoder.operands[0])
    return lambda warp, lanes: write(warp, lanes, np.full(WARP_SIZE, lanes, np.uint32))
