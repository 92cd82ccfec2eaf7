"""Verifies that a kernel's roles keep to the protocol of its pipelines.

Once loops are rotated and guarded, no local rule says which release ends which wait. So this
rehearses the kernel: it runs each role's loops and index arithmetic for a few small trip counts,
and plays the pipelines' ops against one another. That finds faults, but is no proof for all counts.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, cast

from mlir import ir
from mlir.dialects import arith, scf

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Op, Value
from gemmc.dialect.ir.scf_builder import terminator_of, users_of
from gemmc.dialect.ir.types import is_tile
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    Acquire,
    Commit,
    MmaWait,
    Pipeline,
    Release,
    Wait,
)
from gemmc.dialect.ops.stage_access import STAGE_READS, STAGE_WRITES, loads_in_place
from gemmc.dialect.ops.tensor_memory import MmaInto
from gemmc.dialect.ops.tile import Grid
from gemmc.dialect.ops.tile_queue import ClaimTile, NextTile, TileQueue
from gemmc.dialect.ops.warp_specialize import WHOLE_CTA, role_around, roles_in

_PLAYED = (Acquire, Commit, Wait, Release, Mma, MmaWait, *STAGE_READS, *STAGE_WRITES)
_QUEUED = (ClaimTile, NextTile)
# Where constant bounds make a rehearsal longer than this many ops a role, it is cut short.
_MAX_OPS = 10_000
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
# By the numbers of `arith.cmpi`'s predicates: signed, and then unsigned.
_COMPARISONS: Any = (operator.eq, operator.ne, *_ORDERINGS, *_ORDERINGS)
_ARITHMETIC: dict[type, Any] = {
    arith.AddIOp: operator.add,
    arith.SubIOp: operator.sub,
    arith.MulIOp: operator.mul,
    arith.DivUIOp: lambda a, b: b and a // b,
    arith.RemUIOp: lambda a, b: b and a % b,
    arith.AndIOp: operator.and_,
    arith.OrIOp: operator.or_,
    arith.XOrIOp: operator.xor,
    arith.MinSIOp: min,
    arith.MaxSIOp: max,
}


def check_pipelines(ops: list[Op]) -> None:
    """Takes a function's valid ops, in order. Without a grid it is no kernel, and may be a part."""
    grid = next((op for op in ops if isinstance(op, Grid)), None)
    pipelines = [op for op in ops if isinstance(op, Pipeline) and users_of(op.result)]
    if grid is None or not pipelines:
        return
    owners = {pipeline.result: pipeline for pipeline in pipelines}
    for write in (op for op in ops if isinstance(op, STAGE_WRITES)):
        if owners.setdefault(write.buffer, owners[write.pipeline]) != owners[write.pipeline]:
            raise write.error("fills a buffer that belongs to another pipeline")
    for pipeline in pipelines:
        _check_sides(pipeline)
    for op in ops:
        if isinstance(op, STAGE_READS) and op.buffer not in owners:
            raise op.error("reads a buffer that no pipeline fills")
    outline, lap = _Outline(ops), max(pipeline.stages for pipeline in pipelines)
    for trial in (_Trial(2, lap + 1), _Trial(3, 1), _Trial(2, 0)):
        _rehearse(grid.operation.block, outline, trial, owners)
    for source in list(outline.conditions):
        _rehearse(grid.operation.block, outline, _Trial(2, 2, source), owners)


def _check_sides(pipeline: Pipeline) -> None:
    """The roles that a pipeline names, and no others, must have each op of their side."""
    users = users_of(pipeline.result)
    kinds: tuple[type[Op], ...] = (Acquire, Commit, Wait, Release)
    if all(isinstance(op, (Acquire, Release)) for op in users):
        kinds = (Acquire, Release)
    elif pipeline.sync == GROUPS:
        kinds = (Commit, Wait, Release)
    for kind in kinds:
        is_producing = kind in (Acquire, Commit)
        side = "producer" if is_producing else "consumer"
        named = pipeline.producers if is_producing else pipeline.consumers
        found = {role_around(op): op for op in users if isinstance(op, kind)}
        for role in found.keys() - named:
            raise found[role].error(f"is in role '{role}', but its pipeline's {side}s are {named}")
        for role in (role for role in named if role not in found):
            raise pipeline.error(f"has a {side} '{role}' that has no '{kind.OPERATION_NAME}'")


class _Trial(NamedTuple):
    """What a rehearsal takes for numbers that are known only at run time.

    A loop whose start is unknown runs `work_tiles` times, and any other's unknown bound is
    `k_tiles`. A condition holds, unless it derives from an op of the class `failing`.
    """

    work_tiles: int
    k_tiles: int
    failing: type | None = None


class _Outline:
    """The ops to play in each block, with the control flow around them, and the loops' bounds."""

    def __init__(self, ops: list[Op]) -> None:
        self.blocks: dict[ir.Block, list[Any]] = defaultdict(list)
        self.bounds: set[Value] = set()
        # The classes of op that unknown conditions derive from, as far as rehearsals have met any.
        self.conditions: dict[type, None] = {}
        for op in ops:
            if isinstance(op, _PLAYED + _QUEUED):
                self._add(op)

    def _add(self, op: Any) -> None:
        block = op.operation.block
        if op not in self.blocks[block][-1:]:
            self.blocks[block].append(op)
            if isinstance(op, scf.ForOp):
                self._add_bound(op.upperBound)
            if isinstance(block.owner, (scf.ForOp, scf.WhileOp, scf.IfOp)):
                self._add(block.owner)

    def _add_bound(self, value: Value) -> None:
        self.bounds.add(value)
        for choice in list(value.owner.operands)[1:] if type(value.owner) is arith.SelectOp else ():
            self._add_bound(choice)


class _Runner:
    """Follows one warp's control flow. An unknown number is the class of the op it derives from."""

    def __init__(self, outline: _Outline, trial: _Trial, arguments: dict[Value, Any]) -> None:
        self._outline, self._trial, self._computed = outline, trial, arguments

    def run(self, block: ir.Block) -> Iterator[Any]:
        for op in self._outline.blocks[block]:
            if isinstance(op, scf.ForOp):
                yield from self._loop(op)
            elif isinstance(op, scf.WhileOp):
                yield from self._claimed_tiles(op)
            elif isinstance(op, scf.IfOp):
                for arm in op.regions[0 if self.holds(op.condition) else 1].blocks:
                    yield from self.run(arm)
            else:
                yield op

    def _loop(self, op: Any) -> Iterator[Any]:
        start, stop, step, *carried = map(self.value, op.operands)
        is_counted = all(isinstance(number, int) for number in (start, stop, step)) and step > 0
        indices = range(start, stop, step) if is_counted else [Grid] * self._trial.work_tiles
        return self._repeat(op, op.body, ([index] for index in indices), carried)

    def _claimed_tiles(self, op: Any) -> Iterator[Any]:
        carried = list(map(self.value, op.inits))
        return self._repeat(op, op.after.blocks[0], [[]] * self._trial.work_tiles, carried)

    def _repeat(
        self, op: Any, body: ir.Block, rounds: Iterable[list[Any]], carried: list[Any]
    ) -> Iterator[Any]:
        """Each of the `rounds` has the arguments of the body that come before the carried ones."""
        arguments, yielded = list(body.arguments), list(terminator_of(body).operands)
        outer = self._computed
        for own in rounds:
            self._computed = outer | dict(zip(arguments, [*own, *carried], strict=True))
            yield op
            yield from self.run(body)
            carried = list(map(self.value, yielded))
        self._computed = outer | dict(zip(op.results, carried, strict=True))

    def holds(self, condition: Value) -> bool:
        return bool(self.value(condition))

    def value(self, value: Value) -> Any:
        if value not in self._computed:
            number = self._compute(value)
            if isinstance(number, type) and value in self._outline.bounds:
                number = self._trial.k_tiles
            elif isinstance(number, type) and str(value.type) == "i1":
                self._outline.conditions[number] = None
                number = number is not self._trial.failing
            self._computed[value] = number
        return self._computed[value]

    def _compute(self, value: Value) -> Any:
        op: Any = value.owner
        kind = type(op)
        if is_tile(value):
            return kind
        if kind is arith.ConstantOp:
            return number if isinstance(number := read(op, "value"), int) else kind
        if kind is arith.SelectOp:
            return self.value(op.operands[1 if self.holds(op.condition) else 2])
        if kind is arith.CmpIOp:
            rule = _COMPARISONS[read(op, "predicate")]
        elif (rule := _ARITHMETIC.get(kind)) is None:
            return kind
        unknowns = (number for number in map(self.value, op.operands) if isinstance(number, type))
        return next(unknowns, None) or rule(*map(self.value, op.operands))


# The commits and releases so far, by pipeline, kind of op, role and index.
_Signals = dict[tuple[Pipeline, type, str, int], Op]


class _Stall(NamedTuple):
    """An op that cannot go on until a role has signalled an index."""

    pipeline_index: int
    role: str
    signal: str
    op: Op


class _View:
    """The indices of one pipeline that one copy of a role holds."""

    def __init__(self, pipeline: Pipeline, role: str, signals: _Signals) -> None:
        self._pipeline, self._role, self._signals = pipeline, role, signals
        self._stages = pipeline.stages
        self._producers, self._consumers = pipeline.producers, pipeline.consumers
        self._has_data = any(isinstance(op, Commit) for op in users_of(pipeline.result))
        self._writable: set[int] = set()
        self._readable: set[int] = set()

    def stall(self, op: Op, index: int) -> _Stall | None:
        kind: type
        if isinstance(op, Wait):
            kind, roles, verb = Commit, self._producers, "commits"
        elif isinstance(op, Acquire) and index >= self._stages:
            kind, roles, verb = Release, self._consumers, "releases"
            index -= self._stages
        else:
            return None
        for role in roles:
            key, lap_before = (self._pipeline, kind, role), index - self._stages
            # A barrier's phase is one bit, so it cannot tell a lap from the one two before it.
            if lap_before >= 0 and (*key, lap_before) not in self._signals:
                raise op.error(f"comes a lap early, before '{role}' {verb} index {lap_before}")
            if (*key, index) not in self._signals:
                return _Stall(index, role, verb, op)
        return None

    def play(self, op: Op, index: int, reads: bool = False) -> None:
        """An op that writes one pipeline's stage is also played on those that it `reads`."""
        if isinstance(op, (Acquire, Wait)):
            (self._readable if isinstance(op, Wait) else self._writable).add(index)
            return
        is_producing = isinstance(op, (Commit, *STAGE_WRITES)) and not reads
        held = self._writable if is_producing else self._readable
        if self._has_data and index not in held:
            first, last = ("acquire", "commit") if is_producing else ("wait", "release")
            raise op.error(f"uses index {index} outside its 'gemm.{first}' and 'gemm.{last}'")
        if isinstance(op, (Commit, Release)):
            held.discard(index)
            self._signal(op, index)

    def _signal(self, op: Op, index: int) -> None:
        if (key := (self._pipeline, type(op), self._role, index)) in self._signals:
            raise op.error(f"signals index {index}, as role '{self._role}' already has")
        self._signals[key] = op


class _GroupsView(_View):
    """A pipeline of `groups`, on which each barrier acquires all the stages that were released.

    Its copies may run on past the last k-tile, to indices that the next work tile fills again.
    """

    def __init__(self, pipeline: Pipeline, role: str, signals: _Signals) -> None:
        super().__init__(pipeline, role, signals)
        self._commits = 0
        self._group_of: dict[int, int] = {}
        self._read_since_barrier: set[int] = set()

    def stall(self, op: Op, index: int) -> None:
        return None

    def play(self, op: Op, index: int, reads: bool = False) -> None:
        if isinstance(op, (Commit, *STAGE_WRITES)):
            for other in self._readable - {index} | self._read_since_barrier:
                if (other - index) % self._stages == 0:
                    raise op.error(
                        f"overwrites index {other}, before its 'gemm.release' and a later "
                        "'gemm.acquire' or 'gemm.wait'"
                    )
            self._readable.discard(index)
            self._group_of[index] = self._commits
            self._commits += isinstance(op, Commit)
            return
        since = self._commits - self._group_of.get(index, self._commits)
        if isinstance(op, Wait) and since <= op.pending:
            raise op.error(f"needs the 'gemm.commit' of index {index}, and {op.pending} more")
        if isinstance(op, (Acquire, Wait)):
            self._read_since_barrier.clear()
        elif not isinstance(op, Release):
            self._read_since_barrier.add(index)
        super().play(op, index)

    def _signal(self, op: Op, index: int) -> None:
        """No other role listens."""


def _claiming_once(ops: Iterator[Any]) -> Iterator[Any]:
    """Gives all but the ops on a tile queue, whose claiming role must claim once in each turn."""
    claims = 0
    for op in ops:
        if isinstance(op, ClaimTile):
            claims += 1
        elif not isinstance(op, NextTile):
            yield op
        elif claims != 1 and role_around(op) in cast(TileQueue, op.queue.owner).claimers:
            raise op.error(f"follows {claims} 'gemm.claim_tile' in one turn; it needs one")
        else:
            claims = 0


def _play(block: ir.Block, runner: _Runner, views: dict[Value, _View]) -> Iterator[_Stall | None]:
    """Gives None for each op that it has played, and a stall for as long as one must wait."""
    # For each MMA that is under way, the loads that left its operands in their stages.
    running: list[list[tuple[_View, int]]] = []

    def read_operands(mma: Op) -> list[tuple[_View, int]]:
        reads = [(views[x.buffer], runner.value(x.pipeline_index)) for x in loads_in_place(mma)]
        for view, index in reads:
            view.play(mma, index, reads=True)
        return reads

    for op in _claiming_once(runner.run(block)):
        if isinstance(op, MmaInto):
            # A release waits for it by itself.
            read_operands(op)
        if isinstance(op, MmaWait):
            del running[: max(len(running) - op.pending, 0)]
        elif isinstance(op, Mma):
            reads = read_operands(op)
            running = [*running, reads] if op.asynchronous else []
        elif not isinstance(op, (scf.ForOp, scf.WhileOp)):
            view = views[op.operands[0]]
            if not isinstance(index := runner.value(op.pipeline_index), int):
                raise op.error("needs an index that is counted from a constant, by its loops")
            if isinstance(op, Release) and any((view, index) in reads for reads in running):
                raise op.error(f"frees index {index} before its reader's 'gemm.mma_wait'")
            while stall := view.stall(op, index):
                yield stall
            if (condition := getattr(op, "condition", None)) is None or runner.holds(condition):
                view.play(op, index)
        yield None


def _rehearse(
    body: ir.Block, outline: _Outline, trial: _Trial, owners: dict[Value, Pipeline]
) -> None:
    """`owners` has the pipeline of each buffer, and of its own result."""
    signals: _Signals = {}

    def player(label: str, block: ir.Block, arguments: dict[Value, Any]) -> Iterator[_Stall | None]:
        runner = _Runner(outline, trial, arguments)
        views = {
            op: (_GroupsView if op.sync == GROUPS else _View)(op, label, signals)
            for op in set(owners.values())
        }
        return _play(block, runner, {value: views[op] for value, op in owners.items()})

    players = [player(WHOLE_CTA, body, {})]
    for role in roles_in(body):
        players += [
            player(role.label, role.body, {role.body.arguments[0]: c}) for c in range(role.copies)
        ]
    for _ in range(_MAX_OPS):
        moves = [move for each in players for move in islice(each, 1)]
        if not moves:
            break
        if all(moves):
            index, label, verb, op = min(
                filter(None, moves), key=lambda stall: stall.pipeline_index
            )
            raise op.error(f"waits forever, as role '{label}' never {verb} index {index}")
    else:
        return
    for (pipeline, kind, _, index), op in signals.items():
        for label in pipeline.consumers if kind is Commit else ():
            if (pipeline, Release, label, index) not in signals:
                raise op.error(f"fills index {index}, which role '{label}' never releases")
