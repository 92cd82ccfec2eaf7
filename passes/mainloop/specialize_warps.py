from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

from mlir import ir
from mlir.dialects import gpu, scf

from gemmc.dialect.hardware.copy_kinds import TMA, pipeline_bytes
from gemmc.dialect.hardware.layouts import ScaleLayout
from gemmc.dialect.hardware.targets import KB, WARPGROUP_WARPS
from gemmc.dialect.ir.definition import OpT, Value
from gemmc.dialect.ir.function_attrs import config_of, plan_of, target_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import find_all, loop, terminator_of, values_read, walk, when
from gemmc.dialect.ir.types import is_tile, shared_layout
from gemmc.dialect.ops.group_table import Either, FindEntry, ReadEntry
from gemmc.dialect.ops.mma import Scaled
from gemmc.dialect.ops.pipeline import (
    MBARRIERS,
    Acquire,
    AsyncCopy,
    AsyncCopyScales,
    Commit,
    LocalLoad,
    LocalLoadScales,
    LookUp,
    MaskStage,
    Pipeline,
    Release,
    Wait,
    pipeline_behind,
)
from gemmc.dialect.ops.stage_access import PRODUCER_OPS
from gemmc.dialect.ops.staged_store import AwaitStores
from gemmc.dialect.ops.tensor_memory import MmaInto, TensorCopy
from gemmc.dialect.ops.warp_specialize import LaunchDependents, Role, Specialize
from gemmc.dialect.plan.config import SCHEDULES
from gemmc.dialect.plan.kernel_plan import CONSUMER, PRODUCER
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import mainloop_of, tile_loop_of
from gemmc.passes.utils.rewriting import Cloner, carry_more, defining_ops, erase_unused, move_here

# What a CTA copies in about 8 microseconds.
_SHORT_KERNEL_BYTES = 900 * KB
_ISSUER = "issuer"


class SpecializeWarps(Pass):
    """Gives the copies to producer roles and the rest to a consumer role. Optional.

    Before:  for tile: (for k: acquire; copy; commit; wait; mma; release); epilogue
    After:   role producer:  for tile: for k: acquire; copy; commit
                             launch_dependents
             role consumer:  for tile: (for k: wait; mma; release); epilogue

    Beside TMA, scales get a producer role of their own. Under the ping-pong schedule the consumer
    has two copies, which take alternate work tiles. A second pipeline lets one at a time into its
    mainloop, so each epilogue runs beside the other's MMAs.

    MMAs on tensor memory need this pass, which gives them to a role of one warp:
             role issuer:    for tile: acquire t; (for k: wait; mma_into; release); commit t
             role consumer:  for tile: wait t; tensor_load; release t; epilogue
    """

    name = "gemm-specialize-warps"

    def run_on_function(self, function: ir.OpView) -> None:
        copies = find_all(function, AsyncCopy)
        if not copies or find_all(function, Specialize):
            return
        schedule = SCHEDULES[config_of(function).schedule]
        if not schedule.specialized:
            return
        pipeline, plan = pipeline_behind(copies[0].pipeline), plan_of(function)
        tile_loop, mainloop = tile_loop_of(function), mainloop_of(function)
        giving, taking, groups = plan.role(PRODUCER), plan.role(CONSUMER), schedule.consumer_groups
        trades = giving.registers != taking.registers

        def add_role(label: str, warps: int, count: int = 1) -> Role:
            registers = (taking if label == CONSUMER else giving).registers if trades else None
            with ir.InsertionPoint(terminator_of(roles.body)):
                role = Role.emit([], label=label, warps=warps, copies=count, registers=registers)
            return _with_body(role, i32())

        with ir.InsertionPoint(tile_loop):
            turns = _turn_pipeline(pipeline, groups) if groups > 1 else None
            roles = _with_body(Specialize.emit([]))
        by_tma = all(copy.via == TMA for copy in copies if not _copies_scales(copy))
        writes: list[Any] = [*copies, *find_all(function, AsyncCopyScales)]
        gathered = [op for op in writes if by_tma and op.via != TMA]
        mmas = find_all(function, MmaInto)
        producer = add_role(PRODUCER, 1 if by_tma else WARPGROUP_WARPS)
        _produce(producer, tile_loop, [op for op in writes if op not in gathered])
        if gathered:
            # While the MMAs have shared memory busy, one warp cannot gather a k-tile's in its time.
            count = min(giving.warps - 1 - bool(mmas), pipeline.stages)
            _produce(add_role("scale_producer", 1, count), tile_loop, gathered)
        pipeline.producers, pipeline.consumers = [role.label for role in roles.roles], [CONSUMER]
        if target_of(function).has_dependent_launch:
            _launch_dependents(producer)
        if mmas:
            _issue(add_role(_ISSUER, 1), tile_loop, pipeline, mmas[0])
            _drain(producer, pipeline)
        for op in walk(tile_loop):
            if isinstance(op, PRODUCER_OPS):
                op.erase()
        consumer = add_role(CONSUMER, taking.warps // groups, groups)
        with ir.InsertionPoint(terminator_of(consumer.body)):
            move_here([tile_loop, *find_all(function, AwaitStores)])
        erase_unused(tile_loop)
        if len(mainloop.body.operations) == 1:
            mainloop.erase()
        else:
            _delay_coordinates(tile_loop, mainloop)
        if turns is not None:
            _take_turns(tile_loop, mainloop, turns, consumer)
        erase_unused(function)


def _with_body(op: OpT, *arguments: ir.Type) -> OpT:
    with ir.InsertionPoint(op.regions[0].blocks.append(*arguments)):
        gpu.YieldOp([])
    return op


def _copies_scales(copy: AsyncCopy) -> bool:
    return isinstance(shared_layout(copy.buffer), ScaleLayout)


def _produce(role: Role, tile_loop: Any, writes: list[Any]) -> None:
    """Gives a role those writes. Its own copies take the k-tiles in turn.

    None laps another: there are no more than stages, and a loop with scales releases in order.
    """

    def is_own(op: Any) -> bool:
        return op in writes or (
            isinstance(op, (Acquire, Commit)) and op.pipeline == writes[0].pipeline
        )

    with ir.InsertionPoint(terminator_of(role.body)):
        _clone_part(tile_loop, Cloner({}), is_own)
    if role.copies > 1:
        (acquire,) = find_all(role, Acquire)
        ops = list(acquire.operation.block)
        with ir.InsertionPoint(ops[-1]), when(_is_turn_of(role, Int(acquire.pipeline_index))):
            move_here(ops[ops.index(acquire) : -1])


def _issue(role: Role, tile_loop: Any, operands: Pipeline, mma: MmaInto) -> None:
    """Gives a role the MMAs, and with them the reading of `operands` and the writing of sums."""
    sums = pipeline_behind(mma.pipeline)

    def is_own(op: Any) -> bool:
        if isinstance(op, (Acquire, Commit, Wait, Release)):
            return op.pipeline == (operands if isinstance(op, (Wait, Release)) else sums).result
        return isinstance(op, (MaskStage, LocalLoad, TensorCopy, Scaled, MmaInto))

    if mma.instruction.ctas > 1:
        role.leads = True
    with ir.InsertionPoint(terminator_of(role.body)):
        _clone_part(tile_loop, Cloner({}), is_own)
    # The consumer still waits for a k-tile if it takes scales from there, to promote with.
    reads_scales = bool(find_all(tile_loop, LocalLoadScales))
    for op in filter(is_own, reversed(walk(tile_loop))):
        if not (reads_scales and isinstance(op, (Wait, Release))):
            op.erase()
    operands.consumers = [role.label, *[CONSUMER] * reads_scales]
    sums.producers, sums.consumers = [role.label], [CONSUMER]


def _drain(producer: Role, pipeline: Pipeline) -> None:
    """Awaits the last releases. The tensor cores make those late, and the CTA must outlive them."""
    count = Int(find_all(producer, scf.ForOp)[0].results[0])

    def acquire(ahead: Int, _: list[Value]) -> None:
        Acquire.emit([pipeline.result, (count + ahead).value])

    with ir.InsertionPoint(terminator_of(producer.body)):
        loop(Int(0), Int(pipeline.stages), Int(1), [], acquire)


def _is_turn_of(role: Role, number: Int) -> Value:
    return (number % role.copies).equals(Int(role.body.arguments[0]))


def _launch_dependents(producer: Role) -> None:
    """Lets the next kernel start early, if this one is short or shares its reads by multicast.

    CTAs that start early land on whichever SMs come free. On an idle GPU, neighbours land together,
    and L2 then merges their reads, which is otherwise worth more.
    """
    copies, tile_loop = find_all(producer, AsyncCopy), find_all(producer, scf.ForOp)[0]
    stage_bytes = sum(shared_layout(copy.buffer).bytes for copy in copies)
    with ir.InsertionPoint(terminator_of(producer.body)):
        is_short = Int(tile_loop.results[0]) <= _SHORT_KERNEL_BYTES // stage_bytes
        with nullcontext() if any(copy.multicast for copy in copies) else when(is_short):
            LaunchDependents.emit([])


def _is_index_arithmetic(op: Any) -> bool:
    reads_table = isinstance(op, (FindEntry, LookUp, ReadEntry))
    is_arithmetic = op.operation.name.startswith("arith.") or isinstance(op, Either)
    return (is_arithmetic or reads_table) and not any(map(is_tile, op.results))


def _clone_part(original: Any, cloner: Cloner, is_own: Callable[[Any], bool]) -> None:
    """Copies a loop with only a role's own ops, its index arithmetic and its counters."""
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
                _clone_part(op, cloner, is_own)
            elif is_own(op) or (_is_index_arithmetic(op) and skipped.isdisjoint(op.operands)):
                cloner.clone(op)
            else:
                skipped.update(op.results)
        return [cloner.value(terminator.operands[i]) for i in kept]

    start, stop, step, *initial = map(cloner.value, original.operands)
    copy = loop(Int(start), Int(stop), Int(step), [initial[i] for i in kept], body)
    cloner.mapping.update(zip((original.results[i] for i in kept), copy.results, strict=True))


def _delay_coordinates(tile_loop: Any, mainloop: Any) -> None:
    """Moves a tile's coordinates past the mainloop, so that no division delays the first MMA."""
    before = list(takewhile(lambda op: op != mainloop, tile_loop.body))
    staying = [mainloop, *(op for op in before if not _is_index_arithmetic(op))]
    needed = defining_ops([value for op in staying for value in values_read(op)], tile_loop.body)
    with ir.InsertionPoint.after(mainloop):
        move_here(op for op in before if _is_index_arithmetic(op) and op not in needed)


def _turn_pipeline(pipeline: Pipeline, groups: int) -> Value:
    offset = pipeline.offset + pipeline_bytes(pipeline.stages)
    turns = Pipeline.emit([], [pipeline.result.type], stages=groups, sync=MBARRIERS, offset=offset)
    turns.producers = turns.consumers = [CONSUMER]
    return turns.result


def _take_turns(tile_loop: Any, mainloop: Any, turns: Value, consumer: Role) -> None:
    """Runs each copy's own work tiles. It counts them all, to keep its pipeline index right."""
    with ir.InsertionPoint(tile_loop):
        tile_loop = carry_more(tile_loop, [Int(0).value])
    turn = Int(tile_loop.inner_iter_args[-1])
    terminator = terminator_of(tile_loop.body)
    with ir.InsertionPoint(mainloop):
        # An index is free once the one a lap before it is released: that is the last turn.
        Acquire.emit([turns, (turn + (consumer.copies - 1)).value])
    with ir.InsertionPoint.after(mainloop):
        Release.emit([turns, turn.value])

    counting = defining_ops(list(terminator.operands), tile_loop.body)
    work = [op for op in list(tile_loop.body)[:-1] if op not in counting]
    with ir.InsertionPoint(terminator):
        with when(_is_turn_of(consumer, turn)):
            move_here(work)
        terminator.operands[len(terminator.operands) - 1] = (turn + 1).value
