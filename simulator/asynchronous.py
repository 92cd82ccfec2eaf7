"""Work in flight, and the two things that complete it: commit groups and mbarriers.

Nothing completes until a wait needs it to, which is as late as the ISA allows.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .errors import Fault
from .lanes import Lanes
from .ordering import Clock


@dataclass
class Work:
    """An operation that some lanes began. With no `action`, it marks their commit instead."""

    lanes: Lanes
    action: Callable[[Lanes], None] | None

    def complete(self, lanes: Lanes) -> None:
        lanes &= self.lanes
        self.lanes &= ~lanes
        if lanes and self.action:
            self.action(lanes)


class CommitGroups:
    """The cp.async or bulk groups of a warp's threads. Each thread counts its own commits."""

    def __init__(self) -> None:
        self._queue: list[Work] = []

    def add(self, lanes: Lanes, action: Callable[[Lanes], None]) -> None:
        self._queue.append(Work(lanes, action))

    def commit(self, lanes: Lanes) -> None:
        self._queue.append(Work(lanes, None))

    def unfinished(self) -> list[Work]:
        self._queue = [work for work in self._queue if work.lanes]
        return [work for work in self._queue if work.action]

    def wait(self, lanes: Lanes, pending: int) -> None:
        """Completes all but the latest `pending` groups of `lanes`."""
        # Walking back in time, passed[n] holds the lanes that have passed n commits or more.
        passed = [lanes] + [0] * (pending + 1)
        due = []
        for work in reversed(self._queue):
            if work.action is None:
                for count in range(pending, -1, -1):
                    passed[count + 1] |= passed[count] & work.lanes
            due.append(passed[-1])
        for work in self._queue:
            work.complete(due.pop())
        self._queue = [work for work in self._queue if work.lanes]

    def wait_all(self, lanes: Lanes) -> None:
        self.commit(lanes)
        self.wait(lanes, 0)


class Signal(NamedTuple):
    """An operation that reports its completion to an mbarrier."""

    line: int
    noun: str | None  # What to call it, if its CTA may not exit before it lands.
    complete: Callable[[], None]


class Mbarrier:
    """A phase completes when it has had all its arrivals and all the bytes that it expects."""

    LIMIT = (1 << 20) - 1

    def __init__(self, count: int, warps: int) -> None:
        if not 1 <= count <= self.LIMIT:
            raise Fault(f"an mbarrier expects 1 to {self.LIMIT} arrivals, found {count}")
        self.expected = count
        self.pending = count
        self.bytes = 0
        self.phase = 0
        self.signals: deque[Signal] = deque()
        # What all arrivals have released, and what a wait acquires: those of complete phases.
        self.released, self.completed = Clock(warps), Clock(warps)

    def arrive(self, count: int = 1) -> None:
        if count > self.pending:
            raise Fault(f"too many arrivals: {count} more on an mbarrier that is {self}")
        self.pending -= count
        self._advance()

    def expect_bytes(self, count: int) -> None:
        self.bytes += count
        if abs(self.bytes) > self.LIMIT:
            raise Fault(f"an mbarrier tracks at most {self.LIMIT} bytes, found {self.bytes}")
        self._advance()

    def hasten(self) -> bool:
        """Completes work in flight up to the end of this phase. Says whether there was any."""
        phase, any_work = self.phase, bool(self.signals)
        while self.signals and self.phase == phase:
            self.signals.popleft().complete()
        return any_work

    def _advance(self) -> None:
        if self.pending == 0 and self.bytes == 0:
            self.phase += 1
            self.completed.join(self.released)
            self.pending = self.expected

    def __str__(self) -> str:
        return (
            f"in phase {self.phase} with {self.pending} of {self.expected} arrivals "
            f"and {self.bytes} bytes outstanding"
        )
