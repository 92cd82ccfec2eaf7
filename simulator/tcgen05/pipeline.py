"""The tcgen05 operations that a warp has begun, and the commits that complete them."""

from collections import deque
from collections.abc import Callable

from ..asynchronous import Mbarrier, Signal
from ..errors import Fault
from ..lanes import Array
from ..ordering import Progress, WarpClock
from ..shared import SharedMemory
from .tensor_memory import Access, Use


class Pipeline:
    """`peers` are those of all the cluster's warps, in the order of the clocks."""

    def __init__(self, clock: WarpClock, peers: list["Pipeline"]) -> None:
        self._clock = clock
        self._peers = peers
        self._begun = dict.fromkeys((Progress.LOADED, Progress.STORED, Progress.COMPLETED), 0)
        self._reads: deque[tuple[int, SharedMemory, Array]] = deque()
        self._commits: deque[Signal] = deque()
        self._uncommitted_lane: int | None = None
        # The operations of each warp that the latest of this one is pipelined after.
        self._covered = clock.known(Progress.ISSUED)

    def begin(self, use: Use, line: int) -> Access:
        """Begins a load or a store, which is the whole warp's."""
        self._begun[use.done] += 1
        return Access(use, self._clock, self._begun[use.done], line)

    def wait(self, use: Use) -> None:
        self._clock.advance(use.done, self._begun[use.done])

    def issue(self, use: Use, lane: int, line: int) -> Access:
        """Begins a product or a copy, which is one thread's."""
        self._require_lane(lane)
        self._uncommitted_lane = lane
        access = self.begin(use, line)
        self._clock.advance(Progress.ISSUED, access.number)
        if use is Use.SUM:
            self._covered = self._clock.known(Progress.ISSUED)
        self._covered[self._clock.warp] = access.number
        return access

    def read(self, shared: SharedMemory, cells: Array, line: int) -> tuple[Array, Array | None]:
        """Reads shared memory for the latest operation, which holds it until it completes."""
        loaded = shared.begin_read(cells, line, self._clock)
        self._reads.append((self._begun[Progress.COMPLETED], shared, cells))
        return loaded

    def commit(
        self, lane: int, mbarriers: list[Mbarrier], line: int, fail: Callable[[Fault], Exception]
    ) -> None:
        """A thread's commits arrive in their order, and none before a wait needs it to."""
        self._require_lane(lane)
        self._uncommitted_lane = None
        covered = self._covered.copy()
        clock = self._clock.at_commit(covered)

        def arrive() -> None:
            while self._commits[0] is not signal:
                self._commits[0].complete()
            self._commits.popleft()
            for peer, count in zip(self._peers, covered.tolist(), strict=True):
                peer._finish_reads(count)
            for mbarrier in mbarriers:
                if signal in mbarrier.signals:
                    mbarrier.signals.remove(signal)
                mbarrier.released.join(clock)
                try:
                    mbarrier.arrive()
                except Fault as fault:
                    raise fail(fault) from None

        signal = Signal(line, "commit", arrive)
        self._commits.append(signal)
        for mbarrier in mbarriers:
            mbarrier.signals.append(signal)

    def _finish_reads(self, count: int) -> None:
        while self._reads and self._reads[0][0] <= count:
            _, shared, cells = self._reads.popleft()
            shared.finish_read(cells)

    def _require_lane(self, lane: int) -> None:
        if self._uncommitted_lane not in (None, lane):
            raise Fault(
                f"lane {self._uncommitted_lane} of this warp has tcgen05 operations that it has "
                "not committed, and another thread's neither follow nor track them"
            )
