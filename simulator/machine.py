"""The state of a running kernel: a cluster, its CTAs and their warps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .asynchronous import CommitGroups, Mbarrier
from .errors import Check, Fault, SimulationError
from .lanes import ALL, WARP_SIZE, Array, Lanes
from .memory import GlobalSpace
from .ordering import Clock, WarpClock
from .parser import Instruction
from .shared import RANK_SHIFT, SharedMemory
from .tcgen05.pipeline import Pipeline
from .tcgen05.tensor_memory import TensorMemory

WARPGROUP_WARPS = 4


@dataclass(frozen=True)
class Launch:
    """What all the clusters of a grid have in common."""

    ctas: int
    threads: int
    cluster_size: int
    dynamic_shared_bytes: int
    shared_end: int
    local_bytes: int
    registers: list[Array]
    memory: GlobalSpace
    waived: Check
    forms: set[str]  # See `Module.forms`.

    @property
    def cta_warps(self) -> int:
        return -(-self.threads // WARP_SIZE)

    @property
    def cluster_warps(self) -> int:
        return self.cluster_size * self.cta_warps


@dataclass(eq=False)
class Rendezvous:
    """One use of a named barrier or of the cluster barrier."""

    clock: Clock
    expected: int | None = None  # None: every thread that has not exited.
    arrived: int = 0
    complete: bool = False
    votes: list[bool] = field(default_factory=list)  # For bar.red.


class Accumulating(NamedTuple):
    """The wgmma that is writing a register."""

    group: int
    line: int


class Multiplying(NamedTuple):
    """The wgmma that is reading a register as part of A, and what the register held then."""

    group: int
    line: int
    value: Array


class Cluster:
    def __init__(self, launch: Launch, index: int) -> None:
        self.launch = launch
        self.index = index
        self.pipelines: list[Pipeline] = []
        self.ctas = [Cta(self, rank) for rank in range(launch.cluster_size)]
        self.barrier = Rendezvous(Clock(launch.cluster_warps))

    def cta(self, rank: int) -> "Cta":
        """The target of an access to distributed shared memory."""
        if not 0 <= rank < len(self.ctas):
            raise Fault(f"out of bounds: CTA rank {rank} in a cluster of {len(self.ctas)}")
        cta = self.ctas[rank]
        if cta.exited:
            raise Fault(f"access to the shared memory of CTA {cta.index}, which has exited")
        return cta

    def release_barrier(self) -> None:
        warps = (warp for cta in self.ctas for warp in cta.warps)
        if all(warp.live & ~warp.cluster_arrivals.get(self.barrier, 0) == 0 for warp in warps):
            self.barrier.complete = True
            self.barrier = Rendezvous(Clock(self.launch.cluster_warps))


class Cta:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.rank = rank
        self.index = cluster.index * launch.cluster_size + rank
        self.shared = SharedMemory(launch.shared_end)
        self.shared_base = rank << RANK_SHIFT
        self.pair_arrivals = 0  # At the instructions that a warp of each CTA of a pair executes.
        self.mbarriers: dict[int, Mbarrier] = {}
        self.barriers: dict[int, Rendezvous] = {}
        self.warps = [Warp(self, index) for index in range(launch.cta_warps)]
        # Whether a warp has reached global memory without waiting for the kernel before.
        self.was_early = False

    @property
    def exited(self) -> bool:
        return not any(warp.live for warp in self.warps)

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.cluster.launch.waived)

    def release_barriers(self) -> None:
        everyone = WARP_SIZE * sum(1 for warp in self.warps if warp.live)
        for name, barrier in list(self.barriers.items()):
            if barrier.arrived >= (barrier.expected or everyone):
                barrier.complete = True
                del self.barriers[name]

    def finish(self) -> None:
        """Ends the CTA. Its shared memory may go to another, so nothing may still use it."""
        if self.was_early and any(warp.has_awaited_prior for warp in self.warps):
            raise Fault("a warp reaches global memory ahead of its own `griddepcontrol.wait`")
        if Check.STORE_AT_EXIT in self.cluster.launch.waived:
            for warp in self.warps:
                warp.bulk_reads.wait_all(ALL)
        line = self.shared.line_of_unfinished_read()
        if line is not None:
            raise Fault(f"the CTA exits while line {line} may still read its shared memory")
        for mbarrier in self.mbarriers.values():
            for signal in mbarrier.signals:
                if signal.noun:
                    what = f"the {signal.noun} at line {signal.line}"
                    raise Fault(f"the CTA exits before {what} lands")
        if "tensor_memory" in vars(self):
            for line in self.tensor_memory.allocations.values():
                raise Fault(f"the CTA exits with the tensor memory that line {line} allocated")
        for warp in self.warps:
            warp.bulk_writes.wait_all(ALL)


class Warp:
    def __init__(self, cta: Cta, index: int) -> None:
        launch = cta.cluster.launch
        self.cta = cta
        self.index = index
        self.memory = launch.memory
        self.has_awaited_prior = False
        self.forms = launch.forms
        self.clock = WarpClock(launch.cluster_warps, cta.rank * launch.cta_warps + index)
        self.live: Lanes = (1 << min(WARP_SIZE, launch.threads - index * WARP_SIZE)) - 1
        # A register holds an array that never changes, so a copy or a snapshot is a reference.
        self.registers = list(launch.registers)
        self.poison: dict[int, Array] = {}
        self.local = np.zeros((WARP_SIZE, launch.local_bytes), np.uint8)
        self.local_poison = np.zeros((WARP_SIZE, launch.local_bytes), np.int32)
        self.copies = CommitGroups()
        self.bulk_reads = CommitGroups()
        self.bulk_writes = CommitGroups()
        self.cluster_arrivals: dict[Rendezvous, Lanes] = {}  # Not yet followed by a wait.
        self.wgmma_fenced = False
        self.wgmma_lines: list[int] = []  # Each instruction of that family that it has run.
        self.wgmma_reads: list[list[Array]] = [[]]  # Addresses by group; the last is still open.
        self.wgmma_retired = 0  # How many of those groups are complete.
        self.accumulating: dict[int, Accumulating] = {}
        self.multiplying: dict[int, Multiplying] = {}
        self.pipeline = Pipeline(self.clock, cta.cluster.pipelines)
        cta.cluster.pipelines.append(self.pipeline)

    def global_memory(self) -> GlobalSpace:
        """`memory`, for an access to more than the parameters."""
        self.cta.was_early |= not self.has_awaited_prior
        return self.memory

    @property
    def warpgroup(self) -> list["Warp"]:
        first = self.index - self.index % WARPGROUP_WARPS
        return self.cta.warps[first : first + WARPGROUP_WARPS]

    def exit(self, lanes: Lanes) -> None:
        self.live &= ~lanes
        self.cta.release_barriers()
        self.cta.cluster.release_barrier()
        if self.cta.exited:
            self.cta.finish()

    def error(self, instruction: Instruction, lane: int, problem: object) -> SimulationError:
        thread = self.index * WARP_SIZE + lane
        return SimulationError(f"{instruction}, CTA {self.cta.index}, thread {thread}: {problem}")


class Jump(NamedTuple):
    """Sends sets of lanes to the steps with these indices."""

    targets: list[tuple[int, Lanes]]


class Wait(NamedTuple):
    """Holds the executing lanes until `ready`, then calls `resume` and goes on.

    `hasten` completes asynchronous work that it depends on, and says whether there was any.
    """

    ready: Callable[[], bool]
    describe: Callable[[], str]
    resume: Callable[[], None] | None = None
    hasten: Callable[[], bool] | None = None
    may_time_out: bool = False


Run = Callable[[Warp, Lanes], Jump | Wait | None]
"""A decoded instruction. It acts on the given lanes, of which there is at least one."""
