"""Named barriers, the cluster barrier and fences."""

from collections.abc import Callable

import numpy as np

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import WARP_SIZE, Lanes, select
from ..machine import Rendezvous, Run, Wait, Warp
from ..ordering import Clock
from ..parser import Operand

_NAMED_BARRIERS = 16
_TALLIES: dict[str, Callable[[list[bool]], int]] = {"popc": sum, "and": all, "or": any}


def _arrival(
    decoder: Decoder, operands: list[Operand]
) -> Callable[[Warp, Lanes], tuple[Rendezvous, Wait]]:
    """Arrives at `barrier[, threads]`. A warp counts as 32 threads, however many have exited."""
    read_name = decoder.uniform(operands[0], "u32")
    read_count = decoder.uniform(operands[1], "u32") if len(operands) > 1 else None

    def arrive(warp: Warp, lanes: Lanes) -> tuple[Rendezvous, Wait]:
        name = read_name(warp, lanes)
        count = read_count(warp, lanes) if read_count else None
        if name >= _NAMED_BARRIERS:
            raise Fault(f"a CTA has barriers 0 to {_NAMED_BARRIERS - 1}, found {name}")
        if count is not None and (count == 0 or count % WARP_SIZE):
            raise Fault(f"a barrier counts a positive multiple of 32 threads, found {count}")
        clock = Clock(warp.cta.cluster.launch.cluster_warps)
        barrier = warp.cta.barriers.setdefault(name, Rendezvous(clock, count))
        everyone = WARP_SIZE * len(warp.cta.warps)
        expected = barrier.expected or everyone
        if expected != (count or everyone):
            raise Fault(f"barrier {name} is in use for {expected} threads, not {count or everyone}")
        warp.clock.arrive_at(barrier.clock)
        barrier.arrived += WARP_SIZE
        warp.cta.release_barriers()
        return barrier, Wait(
            lambda: barrier.complete,
            lambda: f"barrier {name}, which {barrier.arrived} of {expected} threads have reached",
            lambda: warp.clock.join(barrier.clock),
        )

    return arrive


@handles("bar", "barrier")
def named_barrier(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore("cta")
    kind = decoder.require("sync", "arrive", "red")
    decoder.aligned()
    if kind == "red":
        return _reducing_barrier(decoder)
    arrive = _arrival(decoder, decoder.operands)

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        _, wait = arrive(warp, lanes)
        return wait if kind == "sync" else None

    return run


def _reducing_barrier(decoder: Decoder) -> Run:
    tally = _TALLIES[decoder.require(*_TALLIES)]
    decoder.require("u32", "pred")
    result, *operands, predicate = decoder.operands
    write, read = decoder.destination(result), decoder.control(predicate, "pred")
    arrive = _arrival(decoder, operands)

    def run(warp: Warp, lanes: Lanes) -> Wait:
        barrier, wait = arrive(warp, lanes)
        barrier.votes += select(read(warp), lanes).tolist()

        def resume() -> None:
            warp.clock.join(barrier.clock)
            write(warp, lanes, np.full(WARP_SIZE, tally(barrier.votes)))

        return wait._replace(resume=resume)

    return run


@handles("barrier.cluster.arrive")
def cluster_arrive(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore_ordering()
    if decoder.take("aligned"):
        decoder.aligned()

    def run(warp: Warp, lanes: Lanes) -> None:
        cluster, arrivals = warp.cta.cluster, warp.cluster_arrivals
        if any(arrived & lanes for arrived in arrivals.values()):
            raise Fault("a second arrival at the cluster barrier with no wait in between")
        arrivals[cluster.barrier] = arrivals.get(cluster.barrier, 0) | lanes
        warp.clock.arrive_at(cluster.barrier.clock)
        cluster.release_barrier()

    return run


@handles("barrier.cluster.wait")
def cluster_wait(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore_ordering()
    if decoder.take("aligned"):
        decoder.aligned()

    def run(warp: Warp, lanes: Lanes) -> Wait:
        arrivals = warp.cluster_arrivals
        barrier = next((b for b, arrived in arrivals.items() if not lanes & ~arrived), None)
        if barrier is None:
            raise Fault("a wait at the cluster barrier with no arrival before it")

        def resume() -> None:
            warp.clock.join(barrier.clock)
            arrivals[barrier] &= ~lanes
            if not arrivals[barrier]:
                del arrivals[barrier]

        return Wait(lambda: barrier.complete, lambda: "the cluster barrier", resume)

    return run


@handles("fence", "membar", "fence.mbarrier_init")
@handles("fence.proxy.alias", "fence.proxy.tensormap::generic")
def fence(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore_ordering()
    decoder.ignore("gl")
    return lambda warp, lanes: None


@handles("fence.proxy.async")
def proxy_fence(decoder: Decoder, opcode: str) -> Run:
    space = decoder.take("global", "shared::cta", "shared::cluster")

    def run(warp: Warp, lanes: Lanes) -> None:
        if space != "global":
            warp.clock.fence()

    return run
