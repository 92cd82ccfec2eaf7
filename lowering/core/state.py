"""The table of lowering rules, and what they share while one kernel is lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mlir import ir
from mlir.dialects import nvvm

from gemmc.dialect.hardware.layouts import COLUMN, ROW, Digits, RegisterLayout
from gemmc.dialect.hardware.targets import WARP_SIZE, Target
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError, errors_at
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.scf_builder import LoopBody, loop, when
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.tensor_memory import MmaInto
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.kernel_params import Parameters

_ALL_LANES = -1

# A rule emits one op's code, and gives what each of the op's results has become.
Rule = Callable[[Any, "State"], Sequence[Any] | None]
RuleT = TypeVar("RuleT", bound=Rule)
EmitT = TypeVar("EmitT", bound=Callable[[Any, "State"], str])
_RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[RuleT], RuleT]:
    """Registers a rule for ops by their name, or for a whole dialect by its."""

    def register(function: RuleT) -> RuleT:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


class LaunchBefore(NamedTuple):
    """How an op's own kernel is made. `emit` fills its body, and gives its number of CTAs."""

    label: str
    threads: int
    emit: Callable[[Any, State], str]


LAUNCHES_BEFORE: dict[type, LaunchBefore] = {}


def launch_before(kind: type, label: str, threads: int) -> Callable[[EmitT], EmitT]:
    """Registers the kernel that computes an op's result ahead of the product."""

    def register(function: EmitT) -> EmitT:
        LAUNCHES_BEFORE[kind] = LaunchBefore(label, threads, function)
        return function

    return register


@dataclass(frozen=True)
class Threads:
    """The threads that run a piece of code together: a whole CTA, or one copy of a role.

    `warp` counts within them, and `role_warp` within all the copies of their role. Those have a
    named barrier each, from `first_barrier` on.
    """

    count: int
    index: Int
    warp: Int
    role_warp: Int
    first_barrier: int = 1

    @property
    def lane(self) -> Int:
        return self.index % WARP_SIZE

    def origin_in(self, layout: RegisterLayout) -> tuple[Int, Int]:
        """Where in a tile this thread's first register lies."""
        lane_row, lane_column = offset_at(layout.lane, self.lane)
        warp_row, warp_column = offset_at(layout.warp, self.warp)
        return lane_row + warp_row, lane_column + warp_column

    def sync(self) -> None:
        inline_ptx.barrier(self._barrier(), self.count)

    def sync_any(self, condition: Value) -> Value:
        """A barrier that also tells whether `condition` holds for any of the threads."""
        return inline_ptx.barrier_any(self._barrier(), self.count, condition)

    def _barrier(self) -> Value:
        return (self.role_warp // (self.count // WARP_SIZE) + self.first_barrier).value

    @contextmanager
    def one(self) -> Iterator[None]:
        """What is emitted inside runs on one of the threads."""
        with when(self.warp.equals(0)) if self.count > WARP_SIZE else nullcontext(), one_lane():
            yield


@contextmanager
def one_lane() -> Iterator[None]:
    """Always the same lane. Unlike a test of the lane's index, this tells ptxas that it is one."""
    with when(nvvm.elect_sync(integer_type(1))):
        yield


def rolled_loop(start: Int, stop: Int, step: Int, initial: Sequence[Value], body: LoopBody) -> Any:
    return keep_rolled(loop(start, stop, step, initial, body))


def keep_rolled(op: Any) -> Any:
    """LLVM would peel a mainloop, and the copies that this leaves make ptxas serialise `wgmma`."""
    op.attributes["loop_annotation"] = ir.Attribute.parse(
        "#llvm.loop_annotation<unroll = <disable = true>>"
    )
    return op


def sync_warp() -> None:
    nvvm.bar_warp_sync(Int(_ALL_LANES).value)


def sync_cta() -> None:
    nvvm.barrier0()


def shuffle(value: Int, kind: Any, lane: Value | int) -> Int:
    bound = 0 if kind == nvvm.ShflKind.up else WARP_SIZE - 1
    mask, source, clamp = (Int(number).value for number in (_ALL_LANES, lane, bound))
    return Int(nvvm.shfl_sync(i32(), mask, value.value, source, clamp, kind))


def any_lane(flag: Value) -> Value:
    vote: Value = nvvm.vote_sync(flag.type, Int(_ALL_LANES).value, flag, nvvm.VoteSyncKind.any)
    return vote


def uniform(value: Int) -> Int:
    """The same number, in a way that shows ptxas that all lanes agree on it.

    It then keeps what follows from it in uniform registers, which `wgmma` and TMA read.
    """
    return shuffle(value, nvvm.ShflKind.idx, 0)


def offset_at(digits: Digits, number: Int) -> tuple[Int, Int]:
    """`layouts.offset_of` for a number that is known only at run time."""
    position = [Int(0), Int(0)]
    below = 1
    for digit in digits:
        if digit.stride:
            position[digit.dim] += number // below % digit.extent * digit.stride
        below *= digit.extent
    return position[ROW], position[COLUMN]


@dataclass
class State:
    """`values` maps a value of the tile-level kernel to a scalar, a `Fragment` or the like."""

    target: Target
    parameters: Parameters
    threads: Threads
    # The address of shared memory, and the CTA's place in its cluster.
    shared: Value
    cluster: int
    rank: Int
    cluster_index: Value
    values: dict[Value, Any] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> Any:
        return self.values[value]

    def integer(self, value: Value) -> Int:
        return Int(self.values[value])

    def require_instruction(self, op: Mma | MmaInto) -> None:
        if (name := op.instruction.name) not in dict(self.target.mma_rates):
            raise op.error(f"uses {name}, which {self.target.name} lacks")

    def is_leader(self) -> Value:
        """Whether this is the first CTA of its pair."""
        return (self.rank & 1).equals(0)

    def lower_block(self, block: ir.Block) -> list[Any]:
        """Lowers all but the terminator, and gives what its operands have become."""
        *ops, terminator = block
        for op in ops:
            name = op.operation.name
            lower = _RULES.get(name) or _RULES.get(name.partition(".")[0])
            if lower is None:
                raise LocatedError(op.location, f"'{name}' cannot be lowered to NVVM")
            with op.location, errors_at(op.location):
                self.values.update(zip(op.results, lower(op, self) or (), strict=True))
        return [self[operand] for operand in terminator.operands]
