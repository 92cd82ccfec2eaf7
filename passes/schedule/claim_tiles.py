from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import scf

from gemmc.dialect.hardware.copy_kinds import QUEUE_BYTES
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import plan_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import find_all, terminator_of, when, while_loop
from gemmc.dialect.ops.group_table import ListGroups
from gemmc.dialect.ops.tile import Grid
from gemmc.dialect.ops.tile_queue import QUEUE_TYPE, ClaimTile, NextTile, TileQueue
from gemmc.dialect.ops.warp_specialize import Role, Specialize
from gemmc.dialect.plan.kernel_plan import TILE_QUEUE
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import move_here, replace

# A claim comes so many k-tiles before the last. At the very end, its trip to L2 would add to that
# for the next tile's coordinates, and the stages would run dry.
_LEAD = 3


class ClaimTiles(Pass):
    """Over groups, gives the next work tile to whichever CTA is first to need one. Optional.

    Before:  role producer:  for tile = index to count step ctas: for k: copy
             role consumer:  for tile = index to count step ctas: ...
    After:   role producer:  tile = index; while tile < count:
                               (for k: copy; if k is near the end: claim_tile); tile = next_tile
             role consumer:  tile = index; while tile < count: ...; tile = next_tile

    Only a few neighbouring tiles read a group's weight. With fixed shares their CTAs can drift
    apart, until each reads it from DRAM. Claimed tiles start in order, however long each takes.
    """

    name = "gemm-claim-tiles"

    def run_on_function(self, function: ir.OpView) -> None:
        roles, lists = find_all(function, Specialize), find_all(function, ListGroups)
        if not roles or not lists or find_all(function, TileQueue):
            return
        plan, (grid,) = plan_of(function), find_all(function, Grid)
        # The CTAs of a cluster would have to claim together.
        if TILE_QUEUE not in plan.shared or grid.cluster > 1 or not grid.persistent:
            return
        plan.check_room(TILE_QUEUE, QUEUE_BYTES)
        tile_loops = list(map(_tile_loop_of, roles[0].roles))
        # A K that is fixed at 0 may have lost its loop.
        if not (copying := _loops_in(tile_loops[0].body)):
            return
        with ir.InsertionPoint(roles[0]):
            operands = [lists[0].result, grid.work_tiles, grid.count]
            offset = plan.region(TILE_QUEUE).offset
            queue = TileQueue.emit(operands, [ir.Type.parse(QUEUE_TYPE)], offset=offset)
        turns = [_follow(queue.result, each) for each in tile_loops]
        _claim_in(copying[0], queue.result, turns[0])


def _loops_in(block: ir.Block) -> list[Any]:
    return [op for op in block if isinstance(op, scf.ForOp)]


def _tile_loop_of(role: Role) -> Any:
    if not (loops := _loops_in(role.body)):
        raise role.error("has no loop over work tiles")
    return loops[0]


def _follow(queue: Value, tile_loop: Any) -> Value:
    """Replaces a role's loop by one over the queue's work tiles, and gives its count of turns."""

    def body(values: list[Value]) -> list[Value]:
        turn, *others = values
        for old, new in zip(tile_loop.body.arguments, others, strict=True):
            old.replace_all_uses_with(new)
        *ops, terminator = tile_loop.body
        move_here(ops)
        following = NextTile.emit([queue, turn], [i32()]).work_tile
        return [(Int(turn) + 1).value, following, *terminator.operands]

    with ir.InsertionPoint(tile_loop):
        initial = [Int(0).value, tile_loop.lowerBound, *tile_loop.initArgs]
        loop = while_loop(initial, lambda values: Int(values[1]) < Int(tile_loop.upperBound), body)
    replace(tile_loop, list(loop.results)[2:])
    turn: Value = loop.after.blocks[0].arguments[0]
    return turn


def _claim_in(k_loop: Any, queue: Value, turn: Value) -> None:
    k_tiles = Int(k_loop.upperBound)
    with ir.InsertionPoint(k_loop):
        late = (k_tiles - 1 - _LEAD).max(0)
        with when(k_tiles < 1):
            ClaimTile.emit([queue, turn])
    with ir.InsertionPoint(terminator_of(k_loop.body)):
        is_late = Int(k_loop.induction_variable).equals(late)
        with when(is_late):
            ClaimTile.emit([queue, turn])
