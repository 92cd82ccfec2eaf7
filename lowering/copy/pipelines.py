"""Shared buffers, and the ways in which a pipeline hands their stages around."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, MBARRIER_BYTES, PLAIN, TMA, pipeline_bytes
from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import find_all, users_of, when
from gemmc.dialect.ir.types import layout_of, shared_layout
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    Acquire,
    AsyncCopy,
    Commit,
    LocalLoad,
    LocalLoadScales,
    Pipeline,
    Release,
    Shared,
    Wait,
)
from gemmc.dialect.ops.stage_access import STAGE_WRITES, loads_in_place
from gemmc.dialect.ops.tensor_memory import TENSOR_CORES, MmaInto
from gemmc.dialect.ops.warp_specialize import WHOLE_CTA, role_around, roles_in
from gemmc.lowering.copy.tma import Loader
from gemmc.lowering.core.memory import (
    CLUSTER_SPACE,
    SHARED_SPACE,
    SharedTile,
    advance,
    pointer_type,
)
from gemmc.lowering.core.state import State, one_lane, rule, sync_cta, sync_warp
from gemmc.lowering.core.tensor_memory import arrive_after_mmas, fence_after_sync, fence_before_sync

# How long one attempt may sleep before the wait tries again, in nanoseconds.
_SUSPEND_TIME = 10_000_000
_LOADS = (LocalLoad, LocalLoadScales)


def stage_of(buffer: Value, index: Value, state: State) -> SharedTile:
    layout = shared_layout(buffer)
    stage = state.integer(index) % shape_of(buffer)[0]
    return SharedTile(state.shared, stage * layout.bytes + state[buffer], layout)


def fence_async_proxy() -> None:
    """Orders threads' own accesses to shared memory before those of TMA and `wgmma`."""
    nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


class GroupPipeline:
    """`cp.async` groups, and the CTA's barrier."""

    def acquire(self, index: Int, state: State) -> None:
        sync_cta()

    def commit(self, op: Commit, state: State) -> None:
        nvvm.cp_async_commit_group()

    def wait(self, op: Wait, state: State) -> None:
        nvvm.cp_async_wait_group(op.pending)
        sync_cta()

    def release(self, op: Release, state: State) -> None:
        """The next barrier does it."""


@dataclass(frozen=True)
class Barriers(ABC):
    """A `full` and an `empty` mbarrier per stage, whose phase flips on each lap of the pipeline."""

    offset: int
    stages: int

    @property
    def end(self) -> int:
        return self.offset + pipeline_bytes(self.stages)

    @abstractmethod
    def arrivals(self, state: State) -> tuple[int, int]:
        """How many make a stage full, and how many make it empty."""

    def initialize(self, state: State) -> None:
        commits, releases = self.arrivals(state)
        for stage in map(Int, range(self.stages)):
            if commits:
                nvvm.mbarrier_init(self.full(stage, state), Int(commits).value)
            nvvm.mbarrier_init(self.empty(stage, state), Int(releases).value)

    def full(self, index: Int, state: State) -> Value:
        return advance(state.shared, index % self.stages * MBARRIER_BYTES + self.offset)

    def empty(self, index: Int, state: State) -> Value:
        return advance(self.full(index, state), self.stages * MBARRIER_BYTES)

    def acquire(self, index: Int, state: State) -> None:
        # A new barrier counts as having just finished the phase before its first.
        self._await(self.empty(index, state), self._lap(index) ^ 1)

    def await_full(self, index: Int, state: State) -> None:
        self._await(self.full(index, state), self._lap(index))

    def _lap(self, index: Int) -> Int:
        return index // self.stages & 1

    @staticmethod
    def _await(barrier: Value, parity: Int) -> None:
        nvvm.mbarrier_try_wait_parity(barrier, parity.value, Int(_SUSPEND_TIME).value)


@dataclass(frozen=True)
class MbarrierPipeline(Barriers):
    """Stages of tiles, whose barriers count the arrivals that their copies and loads call for."""

    # For each producer, the ways in which it fills a stage, and how many bytes TMA brings for it.
    ways: dict[str, set[str]]
    tma_bytes: Counter[str]
    consumers: list[str]
    # The warps in one copy of each role but the whole CTA.
    warps: dict[str, int]
    # CTAs write into each other's stages, so a stage is empty once the whole cluster says so.
    multicast: bool
    threads_read: bool
    # Each of these hands data from one proxy to the other, which takes a fence.
    wgmma_reads_after_threads: bool
    tma_writes_after_threads: bool
    # The consumer whose `tcgen05` reads the stages, and for how many CTAs it does that. The first
    # of those has the `full` barriers of all.
    issuer: str | None
    ctas: int

    @staticmethod
    def of(pipeline: Pipeline) -> MbarrierPipeline:
        users = users_of(pipeline.result)
        writes = [op for op in users if isinstance(op, STAGE_WRITES)]
        by_tma = {op.buffer: op.via == TMA for op in writes}
        loads = [op for buffer in by_tma for op in users_of(buffer) if isinstance(op, _LOADS)]
        # For each load, whether TMA filled its buffer and whether `wgmma` reads that in place.
        paths = {
            (by_tma[op.buffer], isinstance(layout_of(op.result), SharedLayout)) for op in loads
        }
        fills = {(role_around(op), op.buffer, op.via) for op in writes}
        ways = {role_around(op): set[str]() for op in users if isinstance(op, Commit)}
        tma_bytes = Counter[str]()
        for role, buffer, via in fills:
            ways.setdefault(role, set()).add(via)
            tma_bytes[role] += shared_layout(buffer).bytes if via == TMA else 0
        mmas = [
            op
            for op in find_all(pipeline.operation.block.owner, MmaInto)
            if op in writes or any(load.buffer in by_tma for load in loads_in_place(op))
        ]
        holds_sums = any(op in writes for op in mmas)
        return (SumsPipeline if holds_sums else MbarrierPipeline)(
            pipeline.offset,
            pipeline.stages,
            # The threads of a producer that writes nothing arrive as if they had stored.
            {role: own or {PLAIN} for role, own in ways.items()},
            tma_bytes,
            pipeline.consumers,
            {role.label: role.warps for role in roles_in(pipeline.operation.block)},
            multicast=any(op.multicast for op in users if isinstance(op, AsyncCopy)),
            threads_read=not all(in_place for _, in_place in paths),
            wgmma_reads_after_threads=(False, True) in paths,
            tma_writes_after_threads=(True, False) in paths,
            issuer=role_around(mmas[0]) if mmas and not holds_sums else None,
            ctas=mmas[0].instruction.ctas if mmas else 1,
        )

    def arrivals(self, state: State) -> tuple[int, int]:
        warps = {WHOLE_CTA: state.threads.count // WARP_SIZE, **self.warps}
        commits = sum(
            1 if way in (TMA, TENSOR_CORES) else warps[role] * WARP_SIZE
            for role, ways in self.ways.items()
            for way in ways
        )
        per_warp = WARP_SIZE * self.threads_read + self._delegates(state)
        releases = sum(1 if x == self.issuer else per_warp * warps[x] for x in self.consumers)
        return commits, releases

    def awaiting_copies(self, index: Int, state: State) -> Value:
        """The barrier that TMA reports to."""
        full = self.full(index, state)
        if self.ctas == 1:
            return full
        address = llvm.ptrtoint(i32(), _in_leader(full, state))
        barrier: Value = llvm.inttoptr(pointer_type(SHARED_SPACE), address)
        return barrier

    def commit(self, op: Commit, state: State) -> None:
        full = self.full(state.integer(op.pipeline_index), state)
        ways = self.ways[role := role_around(op)]
        if TMA in ways:
            expected = Int(self.tma_bytes[role] * self.ctas)
            for copy in op.copies:
                expected -= Loader(copy, state).skipped_bytes()
            with when(state.is_leader()) if self.ctas > 1 else nullcontext(), state.threads.one():
                nvvm.mbarrier_arrive_expect_tx(None, full, expected.value)
        if CP_ASYNC in ways:
            nvvm.cp_async_mbarrier_arrive(full, noinc=True)
        if PLAIN in ways:
            nvvm.mbarrier_arrive(None, full)

    def wait(self, op: Wait, state: State) -> None:
        self.await_full(state.integer(op.pipeline_index), state)
        if self.wgmma_reads_after_threads:
            fence_async_proxy()
        if role_around(op) == self.issuer:
            fence_after_sync()

    def release(self, op: Release, state: State) -> None:
        """A thread that reads the stage releases it itself. An arrival can overtake the thread's
        loads, and so can TMA, unless a fence holds it back."""
        index = state.integer(op.pipeline_index)
        if role_around(op) == self.issuer:
            arrive_after_mmas(self.empty(index, state), self.ctas)
            return
        if self.tma_writes_after_threads:
            fence_async_proxy()
        empty, lane = self.empty(index, state), state.threads.lane
        if self.threads_read:
            nvvm.mbarrier_arrive(None, empty)
        if delegates := self._delegates(state):
            if self.threads_read:
                sync_warp()
            with when(lane < delegates):
                if self.multicast:
                    empty = nvvm.mapa(pointer_type(CLUSTER_SPACE), empty, lane.value)
                nvvm.mbarrier_arrive(None, empty)

    def _delegates(self, state: State) -> int:
        """How many arrivals stand for a whole warp: one for each CTA of a cluster."""
        return state.cluster if self.multicast else int(not self.threads_read)


class SumsPipeline(MbarrierPipeline):
    """Hands tensor memory from the tensor cores to the warps that load it, in one CTA or a pair.

    The first CTA's issuer fills the stages of all, and so has the `empty` barriers of all.
    """

    def acquire(self, index: Int, state: State) -> None:
        super().acquire(index, state)
        fence_after_sync()

    def commit(self, op: Commit, state: State) -> None:
        arrive_after_mmas(self.full(state.integer(op.pipeline_index), state), self.ctas)

    def wait(self, op: Wait, state: State) -> None:
        super().wait(op, state)
        fence_after_sync()

    def release(self, op: Release, state: State) -> None:
        fence_before_sync()
        sync_warp()
        empty = self.empty(state.integer(op.pipeline_index), state)
        with one_lane():
            nvvm.mbarrier_arrive(None, _in_leader(empty, state) if self.ctas > 1 else empty)

    def _delegates(self, state: State) -> int:
        return self.ctas


def _in_leader(barrier: Value, state: State) -> Value:
    remote: Value = nvvm.mapa(pointer_type(CLUSTER_SPACE), barrier, (state.rank & ~1).value)
    return remote


def shared_bytes(buffers: Sequence[Shared], pipelines: Sequence[Barriers]) -> int:
    return max(
        [op.offset + op.bytes for op in buffers] + [pipeline.end for pipeline in pipelines],
        default=0,
    )


@rule(Shared.OPERATION_NAME)
def _shared(op: Shared, state: State) -> list[int]:
    return [op.offset]


@rule(Pipeline.OPERATION_NAME)
def _pipeline(op: Pipeline, state: State) -> list[GroupPipeline | MbarrierPipeline]:
    return [GroupPipeline() if op.sync == GROUPS else MbarrierPipeline.of(op)]


@rule(Acquire.OPERATION_NAME)
def _acquire(op: Acquire, state: State) -> None:
    state[op.pipeline].acquire(state.integer(op.pipeline_index), state)


@rule(Commit.OPERATION_NAME)
def _commit(op: Commit, state: State) -> None:
    state[op.pipeline].commit(op, state)


@rule(Wait.OPERATION_NAME)
def _wait(op: Wait, state: State) -> None:
    state[op.pipeline].wait(op, state)


@rule(Release.OPERATION_NAME)
def _release(op: Release, state: State) -> None:
    state[op.pipeline].release(op, state)
