"""The queue of a CTA's work tiles: a pipeline whose stages each hold one number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.copy_kinds import QUEUE_BYTES, QUEUE_SLOTS, pipeline_bytes
from gemmc.dialect.hardware.layouts import WORD_BYTES
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import branch
from gemmc.dialect.ops.tile_queue import ClaimTile, NextTile, TileQueue
from gemmc.dialect.ops.warp_specialize import roles_in
from gemmc.lowering.copy.pipelines import Barriers
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.memory import advance
from gemmc.lowering.core.state import State, rule, uniform
from gemmc.lowering.launch.group_table import tile_counter


@dataclass(frozen=True)
class Slots(Barriers):
    """One thread fills a slot, and all the `readers` empty it."""

    readers: int

    @staticmethod
    def of(queue: TileQueue) -> Slots:
        warps = sum(role.warps * role.copies for role in roles_in(queue.operation.block))
        return Slots(queue.offset, QUEUE_SLOTS, warps * WARP_SIZE)

    @property
    def end(self) -> int:
        return self.offset + QUEUE_BYTES

    def arrivals(self, state: State) -> tuple[int, int]:
        return 1, self.readers

    def word(self, turn: Int, state: State) -> Value:
        first = self.offset + pipeline_bytes(self.stages)
        return advance(state.shared, turn % self.stages * WORD_BYTES + first)


@rule(TileQueue.OPERATION_NAME)
def _tile_queue(op: TileQueue, state: State) -> list[Slots]:
    return [Slots.of(op)]


@rule(ClaimTile.OPERATION_NAME)
def _claim_tile(op: ClaimTile, state: State) -> None:
    """A single wave leaves nothing to claim, and is spared the trip to L2."""
    slots, queue, turn = state[op.queue], cast(TileQueue, op.queue.owner), state.integer(op.turn)
    work_tiles, ctas = state.integer(queue.work_tiles), state.integer(queue.ctas)

    def claim() -> list[Value]:
        counter = tile_counter(state[queue.entries])
        return [(Int(inline_ptx.take_number(counter, (work_tiles - 1).value)) + ctas).value]

    slots.acquire(turn, state)
    with state.threads.one():
        (claimed,) = branch(ctas < work_tiles, [i32()], claim, lambda: [work_tiles.value])
        llvm.store(claimed, slots.word(turn, state), alignment=WORD_BYTES)
        nvvm.mbarrier_arrive(None, slots.full(turn, state))


@rule(NextTile.OPERATION_NAME)
def _next_tile(op: NextTile, state: State) -> list[Value]:
    slots, turn = state[op.queue], state.integer(op.turn)
    slots.await_full(turn, state)
    work_tile = uniform(Int(llvm.load(i32(), slots.word(turn, state), alignment=WORD_BYTES)))
    nvvm.mbarrier_arrive(None, slots.empty(turn, state))
    return [work_tile.value]
