"""Runs one warp: divergence, reconvergence and the checks on registers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from . import poison
from .decoder import DecodedInstruction, whole_warp
from .errors import Fault
from .lanes import Lanes, indices, lowest
from .machine import Jump, Wait, Warp
from .poison import Register

# A path gives way after this many branches, in case it spins on something that another must do.
_BRANCHES_PER_TURN = 2000
# No problem small enough to simulate keeps a warp branching this long between two waits.
_BRANCHES_BEFORE_GIVING_UP = 500_000


@dataclass(slots=True)
class Path:
    """Lanes of a warp that are at the same step."""

    index: int
    lanes: Lanes
    wait: Wait | None = None  # Made by the step before `index`.
    awaited: Lanes = 0  # Lanes that must come to this step before it can run.
    turns: int = 0


class Executor:
    """The path furthest behind runs first, and paths merge wherever they meet.

    That is only a heuristic, since basic blocks can lie in any order. What makes it right is that
    a path stops at a `.sync` or `.aligned` instruction until the lanes that it names join it.
    """

    def __init__(self, warp: Warp, steps: list[DecodedInstruction]) -> None:
        self.warp = warp
        self.paths = [Path(0, warp.live)]
        self._steps = steps
        self._branches_since_wait = 0

    def can_run(self) -> bool:
        return any(map(self._is_ready, self.paths))

    def run(self) -> bool:
        """Runs until every lane waits or has exited. Returns False if its turn ended first."""
        budget = _BRANCHES_PER_TURN
        while path := self._next_path():
            if not budget:
                path.turns += 1
                return False
            self._run_path(path)
            budget -= 1
        return True

    def resume(self, path: Path) -> None:
        wait, path.wait = path.wait, None
        if wait and wait.resume:
            wait.resume()

    def describe(self, path: Path) -> str:
        if path.wait:
            step, what = self._steps[path.index - 1], path.wait.describe()
        else:
            step = self._steps[path.index]
            what = f"lanes {path.awaited & self.warp.live & ~path.lanes:#010x} of its warp"
        lanes = "" if path.lanes == self.warp.live else f" (lanes {path.lanes:#010x})"
        place = f"CTA {self.warp.cta.index}, warp {self.warp.index}{lanes}"
        return f"{place} at {step.instruction} waits for {what}"

    def _is_ready(self, path: Path) -> bool:
        if path.wait:
            return path.wait.ready()
        return not path.awaited & self.warp.live & ~path.lanes

    def _next_path(self) -> Path | None:
        for path in self.paths:
            if path.wait and path.wait.ready():
                self.resume(path)
        if len(self.paths) > 1:
            self._merge()
        return next((path for path in self.paths if self._is_ready(path)), None)

    def _merge(self) -> None:
        running: dict[int, Path] = {}
        for path in self.paths:
            if not path.wait:
                running.setdefault(path.index, path).lanes |= path.lanes
        self.paths = [path for path in self.paths if path.wait or running[path.index] is path]
        self.paths.sort(key=lambda path: (path.turns, path.index))

    def _run_path(self, path: Path) -> None:
        """Runs straight-line code: up to a taken branch, a wait or another path."""
        warp, steps, index, present = self.warp, self._steps, path.index, path.lanes
        ahead = (other.index for other in self.paths if other.index > index)
        stop = min(ahead, default=len(steps))
        path.awaited, outcome, lanes = 0, None, present
        try:
            while outcome is None and index < stop:
                step = steps[index]
                lanes = present
                if step.guard:
                    if warp.poison:
                        self._check_controls(index, lanes, step.controls[-1:])
                    lanes &= step.guard(warp)
                if lanes:
                    if step.members and lanes != warp.live:
                        members = step.members(warp, lanes) & warp.live
                        if members & ~present:
                            path.awaited = members
                            break
                        if members & ~lanes and step.members is whole_warp:
                            raise Fault("only some lanes execute an .aligned instruction")
                    if warp.accumulating:
                        _check_accumulators(warp, step)
                    if warp.poison and not warp.poison.keys().isdisjoint(step.touched):
                        self._check_controls(index, lanes, step.controls)
                        poison.propagate(warp, lanes, step.flow, step.inputs, step.outputs)
                    outcome = step.run(warp, lanes)
                    if warp.multiplying:
                        _check_factors(warp, step)
                index += 1
        except Fault as fault:
            executing = indices(lanes)
            lane = executing[fault.position if fault.position < len(executing) else 0]
            raise warp.error(steps[index].instruction, int(lane), fault) from None
        path.index = index
        if outcome is not None:
            self._divert(path, lanes, outcome)

    def _check_controls(self, index: int, lanes: Lanes, controls: list[Register]) -> None:
        try:
            poison.refuse_in_control(self.warp, lanes, controls)
        except Fault:
            if not (self._steps[index].targets and only_chooses_a_value(self._steps, index)):
                raise

    def _divert(self, path: Path, lanes: Lanes, outcome: Jump | Wait) -> None:
        path.lanes &= ~lanes
        if not path.lanes:
            self.paths.remove(path)
        if isinstance(outcome, Wait):
            self.paths.append(Path(path.index, lanes, outcome, turns=path.turns))
            self._branches_since_wait = 0
            return
        self.paths += [Path(*target, turns=path.turns) for target in outcome.targets]
        self._branches_since_wait += 1
        if self._branches_since_wait > _BRANCHES_BEFORE_GIVING_UP:
            problem = f"endless loop: {_BRANCHES_BEFORE_GIVING_UP} branches with no barrier"
            raise self.warp.error(self._steps[path.index - 1].instruction, lowest(lanes), problem)


def _check_accumulators(warp: Warp, step: DecodedInstruction) -> None:
    accumulating = warp.accumulating
    if accumulating.keys().isdisjoint(step.touched):
        return
    if step.is_copy and step.inputs[0].number in accumulating:
        # LLVM copies accumulators between wgmmas, and ptxas gives both names one register.
        accumulating[step.outputs[0].number] = accumulating[step.inputs[0].number]
        return
    line = max(accumulating[number].line for number in step.touched if number in accumulating)
    raise Fault(f"an accumulator is used before the wait for the wgmma at line {line}")


def _check_factors(warp: Warp, step: DecodedInstruction) -> None:
    """A write, by whatever instruction, gives a register another array."""
    for number in step.touched.intersection(warp.multiplying):
        _, line, value = warp.multiplying[number]
        if warp.registers[number] is not value:
            problem = f"a register of A is overwritten before the wait for the wgmma at line {line}"
            raise Fault(problem)


def only_chooses_a_value(steps: Sequence[DecodedInstruction], start: int) -> bool:
    """Whether all paths from a branch meet again before any does what another thread could see.

    Such branches lie inside `pow` or a 64-bit division. On uninitialised data one is as harmless
    as a `selp`: only where its value goes matters.
    """
    path = _path_to_an_effect(steps, start)
    places = {index: place for place, index in enumerate(path)}
    # The paths meet at the first step of this one that no other leads past.
    furthest, seen = 0, set(path)
    for place, index in enumerate(path):
        if 0 < place == furthest:
            return True
        pending = [index]
        while pending:
            if not steps[index := pending.pop()].is_private:
                return False
            following = _successors(steps, index)
            furthest = max(furthest, *(places.get(each, 0) for each in following))
            pending += following - seen
            seen |= following
    return False


def _path_to_an_effect(steps: Sequence[DecodedInstruction], start: int) -> list[int]:
    """The shortest one. It is empty if the branch leads only into a loop with no end."""
    before, pending = {start: start}, deque([start])
    while pending and steps[pending[0]].is_private:
        index = pending.popleft()
        for following in _successors(steps, index) - before.keys():
            before[following] = index
            pending.append(following)
    path = list(pending)[:1]
    while path and path[-1] != start:
        path.append(before[path[-1]])
    return path[::-1]


def _successors(steps: Sequence[DecodedInstruction], index: int) -> set[int]:
    step = steps[index]
    falls_through = step.guard or not step.targets
    return {*step.targets, index + 1} if falls_through else set(step.targets)
