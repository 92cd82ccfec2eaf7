"""mbarrier objects in shared memory."""

from collections.abc import Callable

import numpy as np

from ..asynchronous import Mbarrier
from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import Lanes, expand, select
from ..machine import Cta, Run, Wait, Warp
from ..parser import Operand
from ..shared import SHARED_START
from ..spaces import SHARED_SPACES, locate_shared


def mbarrier_at(cta: Cta, address: int) -> Mbarrier:
    mbarrier = cta.mbarriers.get(address)
    if mbarrier is None:
        raise Fault(
            f"CTA {cta.index} has no initialised mbarrier "
            f"at offset {address - SHARED_START} of its shared memory"
        )
    return mbarrier


def mbarrier_places(
    decoder: Decoder, operand: Operand
) -> Callable[[Warp, Lanes], list[tuple[Cta, int]]]:
    """Takes the modifiers that all these instructions share. Gives each lane's mbarrier."""
    decoder.ignore_ordering()
    decoder.require("b64")
    decoder.is_private = False
    space = decoder.take(*SHARED_SPACES)
    read = decoder.address(operand)

    def places(warp: Warp, lanes: Lanes) -> list[tuple[Cta, int]]:
        addresses = read(warp, lanes).tolist()
        found = {at: locate_shared(warp, at, space) for at in set(addresses)}
        return [found[at] for at in addresses]

    return places


@handles("mbarrier.init")
def initialise(decoder: Decoder, opcode: str) -> Run:
    places = mbarrier_places(decoder, decoder.operands[0])
    read_count = decoder.control(decoder.operands[1], "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        counts = select(read_count(warp), lanes).tolist()
        for (cta, address), count in zip(places(warp, lanes), counts, strict=True):
            if address not in cta.mbarriers:
                cta.shared.reserve_mbarrier(address)
            cta.mbarriers[address] = Mbarrier(count, cta.cluster.launch.cluster_warps)

    return run


@handles("mbarrier.inval")
def invalidate(decoder: Decoder, opcode: str) -> Run:
    places = mbarrier_places(decoder, decoder.operands[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        for cta, address in dict.fromkeys(places(warp, lanes)):
            mbarrier_at(cta, address)
            del cta.mbarriers[address]
            cta.shared.release_mbarrier(address)

    return run


@handles("mbarrier.arrive")
def arrive(decoder: Decoder, opcode: str) -> Run:
    expects = decoder.take("expect_tx")
    decoder.ignore("noComplete")
    state, address, *rest = decoder.operands
    write, places = decoder.destination(state), mbarrier_places(decoder, address)
    read_count = decoder.control(rest[0] if rest else "1", "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        phases = []
        counts = select(read_count(warp), lanes).tolist()
        mbarriers = [mbarrier_at(*place) for place in places(warp, lanes)]
        for mbarrier in set(mbarriers):
            warp.clock.arrive_at(mbarrier.released)
        for mbarrier, count in zip(mbarriers, counts, strict=True):
            phases.append(mbarrier.phase)
            if expects:
                mbarrier.expect_bytes(count)
            mbarrier.arrive(1 if expects else count)
        write(warp, lanes, expand(np.array(phases, np.uint64), lanes))

    return run


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(decoder: Decoder, opcode: str) -> Run:
    places = mbarrier_places(decoder, decoder.operands[0])
    read_count = decoder.control(decoder.operands[1], "u32")
    sign = 1 if opcode == "mbarrier.expect_tx" else -1

    def run(warp: Warp, lanes: Lanes) -> None:
        counts = select(read_count(warp), lanes).tolist()
        for place, count in zip(places(warp, lanes), counts, strict=True):
            mbarrier_at(*place).expect_bytes(sign * count)

    return run


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def wait(decoder: Decoder, opcode: str) -> Run:
    """Both block until the scheduler times them out: any thread may be held up at any time."""
    type_ = "u32" if decoder.take("parity") else "u64"
    result, address, phase = decoder.operands[:3]
    write, places = decoder.destination(result), mbarrier_places(decoder, address)
    read_phase = decoder.control(phase, type_)

    def run(warp: Warp, lanes: Lanes) -> Wait:
        # Like the hardware, this keeps only the parity of a phase, even of a state token.
        parities = (select(read_phase(warp), lanes) & 1).tolist()
        requests = list(zip(places(warp, lanes), parities, strict=True))
        awaited = {request: mbarrier_at(*request[0]) for request in requests}

        def unfinished() -> list[tuple[tuple[Cta, int], int]]:
            return [key for key, mbarrier in awaited.items() if mbarrier.phase & 1 == key[1]]

        def resume() -> None:
            failed = unfinished()
            for request in awaited.keys() - failed:
                warp.clock.join(awaited[request].completed)
            passed = [request not in failed for request in requests]
            write(warp, lanes, expand(np.array(passed), lanes))

        def describe() -> str:
            (_, address), parity = request = unfinished()[0]
            offset = address - SHARED_START
            return f"parity {parity} of the mbarrier at offset {offset}, {awaited[request]}"

        def hasten() -> bool:
            return any(awaited[request].hasten() for request in unfinished())

        return Wait(lambda: not unfinished(), describe, resume, hasten, may_time_out=True)

    return run
