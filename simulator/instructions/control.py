"""Branches, exits, and the hints that have no effect on a result."""

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import Lanes, lanes_where, select
from ..machine import Jump, Run, Warp


@handles("bra")
def branch(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore("uni")
    (label,) = decoder.operands
    index = decoder.target(label).index
    decoder.is_private, decoder.targets = True, [index]
    return lambda warp, lanes: Jump([(index, lanes)])


@handles("brx.idx")
def indexed_branch(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore("uni")
    read = decoder.control(decoder.operands[0], "u32")
    table = [decoder.target(label).index for label in decoder.target(decoder.operands[1]).table]
    decoder.is_private, decoder.targets = True, table

    def run(warp: Warp, lanes: Lanes) -> Jump:
        choices = read(warp)
        chosen = sorted(set(select(choices, lanes).tolist()))
        if chosen[-1] >= len(table):
            raise Fault(f"out of bounds: entry {chosen[-1]} of {len(table)} branch targets")
        return Jump([(table[entry], lanes & lanes_where(choices == entry)) for entry in chosen])

    return run


@handles("ret", "exit")
def leave(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore("uni")

    def run(warp: Warp, lanes: Lanes) -> Jump:
        warp.exit(lanes)
        return Jump([])

    return run


@handles("trap")
def trap(decoder: Decoder, opcode: str) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        raise Fault("the kernel trapped")

    return run


@handles("griddepcontrol")
def dependent_launch(decoder: Decoder, opcode: str) -> Run:
    waits = decoder.require("wait", "launch_dependents") == "wait"

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.has_awaited_prior |= waits

    return run


@handles("nanosleep", "prefetch", "prefetchu", "cp.async.bulk.prefetch")
def hint(decoder: Decoder, opcode: str) -> Run:
    decoder.modifiers.clear()
    return lambda warp, lanes: None


@handles("setmaxnreg.inc", "setmaxnreg.dec")
def set_register_limit(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    decoder.require("u32")
    return lambda warp, lanes: None
