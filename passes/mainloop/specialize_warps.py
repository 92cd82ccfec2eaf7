from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from mlir import ir
from mlir.dialects import gpu, scf

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, TMA, pipeline_bytes
from gemmc.dialect.hardware.targets import KB, WARPGROUP_WARPS
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import config_of, plan_of, target_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import find_all, loop, terminator_of, walk, when
from gemmc.dialect.ir.types import is_tile, shared_layout
from gemmc.dialect.ops.group_table import FindEntry, ReadEntry
from gemmc.dialect.ops.pipeline import MBARRIERS, Acquire, AsyncCopy, Commit, Pipeline, Release
from gemmc.dialect.ops.pipeline_scales import PRODUCER_OPS, AsyncCopyScales
from gemmc.dialect.ops.staged_store import AwaitStores
from gemmc.dialect.ops.warp_specialize import LaunchDependents, Produce, Specialize
from gemmc.dialect.plan.config import SCHEDULES
from gemmc.dialect.plan.kernel_plan import CONSUMER, PRODUCER
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import mainloop_of, tile_loop_of
from gemmc.passes.utils.rewriting import Cloner, carry_more, erase_unused, is_in, move_here

# What a block copies in about 8 microseconds.
_SHORT_KERNEL_BYTES = 900 * KB


@dataclass(frozen=True)
class SpecializeWarps(Pass):
    """Gives the copies to a producer warpgroup and the rest to consumers. Optional.

    Before:  for item: (for step: acquire; copy; commit; wait; mma; release); epilogue
    After:   producer:  for item: for step: acquire; copy; commit
                        launch_dependents
             consumer:  for item: (for step: wait; mma; release); epilogue

    Under the ping-pong schedule two teams of consumers take alternate items. A second pipeline lets
    one team at a time into its mainloop, so each epilogue runs beside the other team's MMAs.
    """

    name = "gemm-specialize-warps"

    def run_on_function(self, function: ir.OpView) -> None:
        copies = find_all(function, AsyncCopy)
        if not copies or find_all(function, Specialize):
            return
        config = config_of(function)
        schedule = SCHEDULES[config.schedule]
        if not schedule.specialized:
            return
        (pipeline,) = find_all(function, Pipeline)
        tile_loop, mainloop = tile_loop_of(function), mainloop_of(function)
        by_tma = all(copy.via == TMA for copy in copies)
        gathers = bool(find_all(function, AsyncCopyScales))
        plan = plan_of(function)
        registers = tuple(plan.role(name).registers for name in (PRODUCER, CONSUMER))

        with ir.InsertionPoint(tile_loop):
            turns = _turn_pipeline(pipeline, schedule.teams) if schedule.teams > 1 else None
            roles = Specialize.emit(
                [],
                teams=schedule.teams,
                registers=registers if len(set(registers)) > 1 else None,
            )
        with ir.InsertionPoint(roles.regions[0].blocks.append()):
            if by_tma and gathers:
                # While `wgmma` has shared memory busy, one warp cannot gather a step in a step.
                crews = min(WARPGROUP_WARPS - 1, pipeline.stages)
                part = _produce(tile_loop, (AsyncCopy,), via=TMA)
                _produce(tile_loop, (AsyncCopyScales,), via=CP_ASYNC, crews=crews)
            else:
                crew_warps = 1 if by_tma else WARPGROUP_WARPS
                part = _produce(tile_loop, (AsyncCopy, AsyncCopyScales), warps=crew_warps)
            gpu.YieldOp([])
        if target_of(function).has_dependent_launch:
            _launch_dependents(part)
        for op in walk(tile_loop):
            if isinstance(op, PRODUCER_OPS):
                op.erase()
        with ir.InsertionPoint(roles.regions[1].blocks.append(i32())):
            move_here([tile_loop, *find_all(function, AwaitStores)])
            gpu.YieldOp([])
        _delay_coordinates(tile_loop, mainloop)
        if turns is not None:
            _take_turns(
                tile_loop, mainloop, turns, Int(roles.consumer.arguments[0]), schedule.teams
            )
        erase_unused(function)


def _produce(
    tile_loop: Any, copies: tuple[type, ...], via: str | None = None, crews: int = 1, warps: int = 1
) -> Produce:
    """Crews take the positions in turn. None can lap another, as there are no more than stages,
    and a loop with scales releases its stages in order."""
    part = Produce.emit([], crews=crews, warps=warps)
    with ir.InsertionPoint(part.regions[0].blocks.append(i32())):
        _clone_producer(tile_loop, Cloner({}), (Acquire, *copies, Commit))
        gpu.YieldOp([])
    (acquire,), (commit,) = find_all(part, Acquire), find_all(part, Commit)
    if via:
        commit.via = via
    if crews > 1:
        ops = list(acquire.operation.block)
        crew, position = Int(part.body.arguments[0]), Int(acquire.position)
        with ir.InsertionPoint(ops[-1]), when((position % crews).equals(crew)):
            move_here(ops[ops.index(acquire) : -1])
    return part


def _launch_dependents(part: Produce) -> None:
    """Blocks that start early land on whichever SMs come free. On an idle GPU, neighbours land
    together, and L2 then merges their reads. That is worth more, unless the kernel is short or
    shares its reads by multicast."""
    copies, tile_loop = find_all(part, AsyncCopy), find_all(part, scf.ForOp)[0]
    stage_bytes = sum(shared_layout(copy.buffer).bytes for copy in copies)
    with ir.InsertionPoint(terminator_of(part.body)):
        is_short = Int(tile_loop.results[-1]) <= _SHORT_KERNEL_BYTES // stage_bytes
        with nullcontext() if any(copy.multicast for copy in copies) else when(is_short):
            LaunchDependents.emit([])


def _is_index_arithmetic(op: Any) -> bool:
    is_arithmetic = op.operation.name.startswith("arith.") or isinstance(op, (FindEntry, ReadEntry))
    return is_arithmetic and not any(map(is_tile, op.results))


def _clone_producer(original: Any, cloner: Cloner, kinds: tuple[type, ...]) -> None:
    """Copies a loop with only its ops of those kinds, its index arithmetic and its counters."""
    kept = [index for index, value in enumerate(original.results) if not is_tile(value)]
    *ops, terminator = original.body

    def body(index: Int, carried: list[Value]) -> list[Value]:
        cloner.mapping[original.induction_variable] = index.value
        cloner.mapping.update(
            zip((original.inner_iter_args[i] for i in kept), carried, strict=True)
        )
        skipped: set[Value] = set()
        for op in ops:
            if isinstance(op, scf.ForOp):
                _clone_producer(op, cloner, kinds)
            elif isinstance(op, kinds) or (
                _is_index_arithmetic(op) and skipped.isdisjoint(op.operands)
            ):
                cloner.clone(op)
            else:
                skipped.update(op.results)
        return [cloner.value(terminator.operands[i]) for i in kept]

    start, stop, step, *initial = map(cloner.value, original.operands)
    copy = loop(Int(start), Int(stop), Int(step), [initial[i] for i in kept], body)
    cloner.mapping.update(zip((original.results[i] for i in kept), copy.results, strict=True))


def _delay_coordinates(tile_loop: Any, mainloop: Any) -> None:
    """A consumer needs them only in the epilogue, so it need not divide before its first MMA."""
    erase_unused(tile_loop)
    before = list(takewhile(lambda op: op != mainloop, tile_loop.body))
    staying = [mainloop, *(op for op in before if not _is_index_arithmetic(op))]
    operands = [operand for op in staying for each in (op, *walk(op)) for operand in each.operands]
    needed = _defining_ops(operands, tile_loop.body)
    with ir.InsertionPoint.after(mainloop):
        move_here(op for op in before if _is_index_arithmetic(op) and op not in needed)


def _turn_pipeline(pipeline: Pipeline, teams: int) -> Value:
    offset = pipeline.offset + pipeline_bytes(pipeline.stages)
    return Pipeline.emit(
        [], [pipeline.result.type], stages=teams, sync=MBARRIERS, offset=offset
    ).result


def _take_turns(tile_loop: Any, mainloop: Any, turns: Value, team: Int, teams: int) -> None:
    """Every team counts all the items, which keeps its position right, and runs its own."""
    with ir.InsertionPoint(tile_loop):
        tile_loop = carry_more(tile_loop, [Int(0).value])
    turn = Int(tile_loop.inner_iter_args[-1])
    terminator = terminator_of(tile_loop.body)
    with ir.InsertionPoint(mainloop):
        # A position is free once the one `teams` before it is released: that is the last turn.
        Acquire.emit([turns, (turn + (teams - 1)).value])
    with ir.InsertionPoint.after(mainloop):
        Release.emit([turns, turn.value])

    counting = _defining_ops(list(terminator.operands), tile_loop.body)
    work = [op for op in list(tile_loop.body)[:-1] if op not in counting]
    with ir.InsertionPoint(terminator):
        with when((turn % teams).equals(team)):
            move_here(work)
        terminator.operands[len(terminator.operands) - 1] = (turn + 1).value


def _defining_ops(values: list[Value], block: ir.Block) -> set[Any]:
    """The ops of `block` that `values` are computed from."""
    found = set()
    while values:
        op = values.pop().owner
        if is_in(op, block) and op not in found:
            found.add(op)
            values += op.operands
    return found
