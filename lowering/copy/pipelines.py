"""Shared buffers, and the two ways in which a pipeline hands their stages around."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mlir.dialects import nvvm

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, MBARRIER_BYTES, PLAIN, TMA, pipeline_bytes
from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import users_of, when
from gemmc.dialect.ir.types import layout_of, shared_layout
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    STAGE_WRITES,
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
from gemmc.dialect.ops.warp_specialize import WHOLE_CTA, role_around, roles_in
from gemmc.lowering.copy.tma import Loader
from gemmc.lowering.core.memory import CLUSTER_SPACE, SharedTile, advance, pointer_type
from gemmc.lowering.core.state import State, rule, sync_cta, sync_warp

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

    def wait(self, index: Int, pending: int, state: State) -> None:
        nvvm.cp_async_wait_group(pending)
        sync_cta()

    def release(self, index: Int, state: State) -> None:
        """The next barrier does it."""


@dataclass(frozen=True)
class MbarrierPipeline:
    """A `full` and an `empty` mbarrier per stage, whose phase flips on each lap of the pipeline."""

    offset: int
    stages: int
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
        return MbarrierPipeline(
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
        )

    @property
    def end(self) -> int:
        return self.offset + pipeline_bytes(self.stages)

    def initialize(self, state: State) -> None:
        warps = {WHOLE_CTA: state.threads.count // WARP_SIZE, **self.warps}
        arrivals = sum(
            1 if way == TMA else warps[role] * WARP_SIZE
            for role, ways in self.ways.items()
            for way in ways
        )
        per_warp = WARP_SIZE * self.threads_read + self._delegates(state)
        releases = per_warp * sum(warps[role] for role in self.consumers)
        for stage in map(Int, range(self.stages)):
            if arrivals:
                nvvm.mbarrier_init(self.full(stage, state), Int(arrivals).value)
            nvvm.mbarrier_init(self._empty(stage, state), Int(releases).value)

    def full(self, index: Int, state: State) -> Value:
        return advance(state.shared, index % self.stages * MBARRIER_BYTES + self.offset)

    def acquire(self, index: Int, state: State) -> None:
        # A new barrier counts as having just finished the phase before its first.
        self._await(self._empty(index, state), self._lap(index) ^ 1)

    def commit(self, op: Commit, state: State) -> None:
        full = self.full(state.integer(op.pipeline_index), state)
        ways = self.ways[role := role_around(op)]
        if TMA in ways:
            expected = Int(self.tma_bytes[role])
            for copy in op.copies:
                expected -= Loader(copy, state).skipped_bytes()
            with state.threads.one():
                nvvm.mbarrier_arrive_expect_tx(None, full, expected.value)
        if CP_ASYNC in ways:
            nvvm.cp_async_mbarrier_arrive(full, noinc=True)
        if PLAIN in ways:
            nvvm.mbarrier_arrive(None, full)

    def wait(self, index: Int, pending: int, state: State) -> None:
        self._await(self.full(index, state), self._lap(index))
        if self.wgmma_reads_after_threads:
            fence_async_proxy()

    def release(self, index: Int, state: State) -> None:
        """A thread that reads the stage releases it itself. An arrival can overtake the thread's
        loads, and so can TMA, unless a fence holds it back."""
        if self.tma_writes_after_threads:
            fence_async_proxy()
        empty, lane = self._empty(index, state), state.threads.lane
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
        """How many lanes arrive for their whole warp: one for each CTA of a cluster."""
        return state.cluster if self.multicast else int(not self.threads_read)

    def _empty(self, index: Int, state: State) -> Value:
        return advance(self.full(index, state), self.stages * MBARRIER_BYTES)

    def _lap(self, index: Int) -> Int:
        return index // self.stages & 1

    @staticmethod
    def _await(barrier: Value, parity: Int) -> None:
        nvvm.mbarrier_try_wait_parity(barrier, parity.value, Int(_SUSPEND_TIME).value)


def shared_bytes(buffers: Sequence[Shared], pipelines: Sequence[MbarrierPipeline]) -> int:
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
    state[op.pipeline].wait(state.integer(op.pipeline_index), op.pending, state)


@rule(Release.OPERATION_NAME)
def _release(op: Release, state: State) -> None:
    state[op.pipeline].release(state.integer(op.pipeline_index), state)
