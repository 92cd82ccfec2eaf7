"""The simulator as a device: it runs the PTX of any target on the CPU."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gemmc.runtime.devices.interface import COUNTER_BYTES, BoundLaunch, Entry, HostCall, TiledTensor
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Launch, Variant
from gemmc.runtime.support.environment import whole_number
from gemmc.runtime.support.notices import say_once
from gemmc.runtime.views import ArrayView, aligned_bytes, span

DEFAULT_WORK_LIMIT = 2**31

# So few that a persistent kernel's tile loop iterates even on a small problem.
RESIDENT_CLUSTERS = 3

_SECONDS_BEFORE_PROGRESS = 1.0


class SimulatorError(Error):
    """The simulator caught a kernel doing something wrong, or could not read its PTX."""


class SimulatedDevice:
    name = "the simulator"
    target = "sm_90a"
    targets: tuple[str, ...] = (target,)
    card = None

    def refusal(self, variant: Variant) -> str | None:
        return None

    def load(self, variant: Variant, launch: Launch) -> Entry:
        return Entry(launch, _load_module(variant.ptx), RESIDENT_CLUSTERS)

    def tensor_map(self, tensor: TiledTensor) -> bytes:
        tensor.check()
        with _simulator() as simulator:
            return bytes(simulator.encode_tensor_map(*tensor[:-1], tf32=tensor.tf32))

    def dummy_address(self) -> int:
        # Nothing is mapped there, so a kernel that does use the map is caught.
        return 256

    @contextlib.contextmanager
    def host_call(self, work: int, stream: int | None) -> Iterator[HostCall]:
        if stream is not None:
            raise Error("stream= was given, but the call runs on the simulator, which has none")
        limit = whole_number("GEMMC_SIMULATOR_LIMIT", DEFAULT_WORK_LIMIT)
        if work > limit:
            raise Error(
                f"the problem is too large to simulate: about {work:,} multiply-adds, and the "
                f"limit is {limit:,}; use a GPU, or set GEMMC_SIMULATOR_LIMIT={work} and wait"
            )
        seed = whole_number("GEMMC_SIMULATOR_SEED", 0)
        with _simulator() as simulator:
            yield _SimulatedCall(simulator.Memory(), seed)


class _SimulatedCall:
    """Maps each array's exact span, so that the simulator catches the smallest overrun."""

    def __init__(self, memory: Any, seed: int) -> None:
        self._memory = memory
        self._seed = seed
        self._counters = aligned_bytes(COUNTER_BYTES)
        self._counters.fill(0)

    def place(self, view: ArrayView, writable: bool) -> int:
        return int(self._memory.map(span(view), writable=writable))

    def workspace(self, size: int) -> int:
        # A GPU's workspace holds whatever was there before, so this one must not hold zeros.
        workspace = aligned_bytes(size)
        workspace.fill(0xFF)
        return int(self._memory.map(workspace, scratch=True))

    def counters(self) -> int:
        return int(self._memory.map(self._counters))

    def run(self, launches: Iterable[BoundLaunch]) -> None:
        _announce()
        for (launch, module, _), ctas, parameters in launches:
            with _progress_bar(launch.entry) as progress:
                module.launch(
                    launch.entry,
                    blocks=ctas,
                    threads=launch.threads,
                    cluster=launch.cluster,
                    shared_bytes=launch.shared_bytes,
                    parameters=parameters,
                    memory=self._memory,
                    seed=self._seed,
                    progress=progress,
                )
            self._check_counters(launch.entry)

    def _check_counters(self, entry: str) -> None:
        words = self._counters.view("<u4")
        for index in words.nonzero()[0][:1]:
            raise SimulatorError(
                f"on the simulator: {entry} left counter {index} at {words[index]}; "
                "the next launch needs them all zero"
            )


@contextlib.contextmanager
def _simulator() -> Iterator[Any]:
    import gemmc.simulator as simulator

    try:
        yield simulator
    except simulator.SimulationError as error:
        raise SimulatorError(f"on the simulator: {error}") from None


@functools.lru_cache(maxsize=16)
def _load_module(ptx: str) -> Any:
    with _simulator() as simulator:
        try:
            return simulator.load_module(ptx)
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
            # The simulator's parser expects what `ptxas` accepts, and a file may hold anything.
            raise SimulatorError(f"the simulator cannot read the PTX: {error!r}") from error


def _announce() -> None:
    forced = os.environ.get("GEMMC_DEVICE") == "simulator"
    why = "GEMMC_DEVICE=simulator" if forced else "there is no GPU"
    say_once(f"{why}, so kernels run on the CPU simulator, which is slow")


@contextlib.contextmanager
def _progress_bar(entry: str) -> Iterator[Callable[[int, int], None] | None]:
    """On a terminal, a bar that appears only once the launch has proved to be a long one."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(f"simulating {entry}")
    start = time.monotonic()

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if done < total and time.monotonic() - start >= _SECONDS_BEFORE_PROGRESS:
            bar.start()

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
