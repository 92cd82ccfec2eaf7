"""Vector clocks, which tell whether the right waits and fences lie between two accesses.

In shared memory, threads use the generic proxy, and TMA and the tensor cores the async one. A
barrier orders accesses within a proxy only. Across the two, a `fence.proxy.async` must lie on the
chain of barriers that leads from the thread's access to the asynchronous instruction. Any warp on
that chain may execute it.

In tensor memory, the chain starts with a `tcgen05.fence::before_thread_sync` or a commit, in the
warp of the first access, and ends with a `tcgen05.fence::after_thread_sync` in that of the second.
"""

from collections import defaultdict
from enum import IntEnum

import numpy as np

from .lanes import Array


class Progress(IntEnum):
    """The counts of a warp's tcgen05 operations."""

    LOADED = 0
    STORED = 1
    ISSUED = 2  # Products and copies.
    COMPLETED = 3  # Those of them that a commit has seen to their end.


# The rows of a clock: two of epochs, the counts, and the counts as of the warp's last fence.
_SEEN, _FENCED = 0, 1
_COUNTS = slice(2, 2 + len(Progress))
_HANDED_OVER = slice(_COUNTS.stop, _COUNTS.stop + len(Progress))


class Clock:
    """For each warp of a cluster, the last of its epochs that is ordered before this point, and
    the last that has a proxy fence in between; likewise for its tcgen05 operations. A barrier
    carries one from arrival to wait."""

    def __init__(self, warps: int) -> None:
        self._epochs = np.zeros((_HANDED_OVER.stop, warps), np.int32)

    def join(self, other: "Clock") -> None:
        np.maximum(self._epochs, other._epochs, out=self._epochs)


class WarpClock(Clock):
    """A warp's own. Each arrival and each fence ends an epoch."""

    def __init__(self, warps: int, warp: int) -> None:
        super().__init__(warps)
        self.warp = warp
        self.epoch = 1
        self._counts, self._handed_over = self._epochs[_COUNTS], self._epochs[_HANDED_OVER]
        self._taken_over = self._handed_over.copy()

    def arrive_at(self, barrier: Clock) -> None:
        self._end_epoch()
        barrier.join(self)

    def fence(self) -> None:
        self._end_epoch()
        self._epochs[_FENCED] = self._epochs[_SEEN]

    def last_fenced(self, warp: int) -> int:
        return int(self._epochs[_FENCED, warp])

    def advance(self, progress: Progress, count: int) -> None:
        """A warp needs no fence to follow what it has issued or waited for itself."""
        self._counts[progress, self.warp] = self._taken_over[progress, self.warp] = count

    def known(self, progress: Progress) -> Array:
        counts: Array = self._counts[progress].copy()
        return counts

    def fence_before_sync(self) -> None:
        self._handed_over[:, self.warp] = self._counts[:, self.warp]

    def fence_after_sync(self) -> None:
        np.maximum(self._taken_over, self._handed_over, out=self._taken_over)

    def at_commit(self, completed: Array) -> Clock:
        """What the arrival of a commit will release, once these operations have completed."""
        self.fence_before_sync()
        clock = Clock(len(completed))
        for rows in (_COUNTS, _HANDED_OVER):
            clock._epochs[rows][Progress.COMPLETED] = completed
        self.arrive_at(clock)
        return clock

    def follows(self, progress: Progress, other: "WarpClock", count: int) -> bool:
        return bool(self._counts[progress, other.warp] >= count)

    def missing_fence(self, progress: Progress, other: "WarpClock", count: int) -> str | None:
        if self._taken_over[progress, other.warp] >= count:
            return None
        return "after" if self._handed_over[progress, other.warp] >= count else "before"

    def _end_epoch(self) -> None:
        self._epochs[_SEEN, self.warp] = self.epoch
        self.epoch += 1


class AccessLog:
    """The epoch in which each warp last touched each cell through the generic proxy."""

    def __init__(self, cells: int) -> None:
        self._epochs: dict[int, Array] = defaultdict(lambda: np.zeros(cells, np.int32))

    def note(self, cells: Array, clock: WarpClock) -> None:
        self._epochs[clock.warp][cells] = clock.epoch

    def forget(self, cells: Array) -> None:
        for epochs in self._epochs.values():
            epochs[cells] = 0

    def unfenced(self, cells: Array, clock: WarpClock) -> Array | None:
        """Flags the cells with an access that no fence orders before `clock`, if there are any."""
        for warp, epochs in self._epochs.items():
            late: Array = epochs.take(cells) > clock.last_fenced(warp)
            if late.any():
                return late
        return None
