"""Vector clocks, which tell whether a proxy fence lies between two accesses to shared memory.

Threads use the generic proxy, and TMA and wgmma the async one. A barrier orders accesses within a
proxy only. Across the two, a `fence.proxy.async` must lie on the chain of barriers that leads from
the thread's access to the asynchronous instruction. Any warp on that chain may execute it.
"""

from collections import defaultdict

import numpy as np

from .lanes import Array

_SEEN, _FENCED = 0, 1


class Clock:
    """For each warp of a cluster, the last of its epochs that is ordered before this point, and
    the last that has a proxy fence in between. A barrier carries one from arrival to wait."""

    def __init__(self, warps: int) -> None:
        self._epochs = np.zeros((2, warps), np.int32)

    def join(self, other: "Clock") -> None:
        np.maximum(self._epochs, other._epochs, out=self._epochs)


class WarpClock(Clock):
    """A warp's own. Each arrival and each fence ends an epoch."""

    def __init__(self, warps: int, warp: int) -> None:
        super().__init__(warps)
        self.warp = warp
        self.epoch = 1

    def arrive_at(self, barrier: Clock) -> None:
        self._end_epoch()
        barrier.join(self)

    def fence(self) -> None:
        self._end_epoch()
        self._epochs[_FENCED] = self._epochs[_SEEN]

    def last_fenced(self, warp: int) -> int:
        return int(self._epochs[_FENCED, warp])

    def _end_epoch(self) -> None:
        self._epochs[_SEEN, self.warp] = self.epoch
        self.epoch += 1


class AccessLog:
    """The epoch in which each warp last touched each cell through the generic proxy."""

    def __init__(self, cells: int) -> None:
        self._epochs: dict[int, Array] = defaultdict(lambda: np.zeros(cells, np.int32))

    def note(self, cells: Array, clock: WarpClock) -> None:
        self._epochs[clock.warp][cells] = clock.epoch

    def unfenced(self, cells: Array, clock: WarpClock) -> Array | None:
        """Flags the cells with an access that no fence orders before `clock`, if there are any."""
        for warp, epochs in self._epochs.items():
            late: Array = epochs.take(cells) > clock.last_fenced(warp)
            if late.any():
                return late
        return None
