"""Times kernels on a GPU, with nothing but cuda-python.

Each candidate's calls are captured as a graph, so the host's cost does not count. The calls rotate
through copies of their arrays, so none finds its inputs in L2. The graphs are replayed in
alternating order, since a GPU's clock follows its power.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from gemmc.runtime.arrays import ArrayView, is_array, view_of
from gemmc.runtime.devices import device_for
from gemmc.runtime.devices.driver import bindings, call
from gemmc.runtime.devices.gpu import Gpu
from gemmc.runtime.devices.private_memory import PrivateMemory
from gemmc.runtime.devices.streams import private_stream, seconds_between
from gemmc.runtime.errors import Error
from gemmc.runtime.kernel import Kernel
from gemmc.runtime.views import span_size
from gemmc.runtime.weights import Weight

Call = Callable[[], object]

DEFAULT_ROUNDS = 9
_WARM_UP_ROUNDS = 2
# Long enough to hide a replay's own cost, and short enough for the candidates to alternate often.
_GRAPH_SECONDS = 1e-3
_MAX_CALLS = 128
_L2_MULTIPLE = 3


def time_kernels(
    kernels: Sequence[Kernel],
    args: Sequence[Any],
    outs: Sequence[Any] | None = None,
    rounds: int = DEFAULT_ROUNDS,
) -> list[float]:
    """The median seconds of a call of each kernel. They take the same arguments.

    The kernels see only copies, so no array changes. `outs` gives no more than the results' layout.
    """
    with stopwatch_for(args) as watch:
        if outs is None:
            made = kernels[0].run(watch.copy(args), None, watch.stream)
            outs = [made] if type(made) is ArrayView else made
        sets = watch.rotating_copies([*args, *outs])
        split = len(sets[0]) - len(outs)
        calls = [
            [partial(kernel.run, each[:split], each[split:], watch.stream) for each in sets]
            for kernel in kernels
        ]
        return watch.seconds(calls, rounds)


@contextlib.contextmanager
def stopwatch_for(args: Sequence[Any]) -> Iterator[Stopwatch]:
    """A stopwatch on the GPU that a call on `args` would use. Its copies end with it."""
    views = [value for value in _read(args) if type(value) is ArrayView]
    gpu = device_for(views)
    if not isinstance(gpu, Gpu):
        raise Error(f"timing needs a GPU, and these arrays run on {gpu.name}")
    on_device = views and views[0].device is not None
    with gpu.current(), private_stream() as stream:
        # The arrays may still be being written, on any stream.
        call("cuCtxSynchronize")
        memory = PrivateMemory(gpu, stream, views[0].library if on_device else None)
        with contextlib.closing(memory):
            yield Stopwatch(gpu, stream, memory)


class Stopwatch:
    """All that it times must be queued on `stream`. The GPU's context is current meanwhile."""

    def __init__(self, gpu: Gpu, stream: int, memory: PrivateMemory) -> None:
        self.gpu = gpu
        self.stream = stream
        self._memory = memory

    def copy(self, args: Sequence[Any]) -> list[Any]:
        """Each array becomes the view of a copy on the GPU, with its strides and its alignment.

        A weight becomes its arrays. `Kernel.run` takes the list, and any result is a view too.
        """
        return [self._memory.copy(x) if type(x) is ArrayView else x for x in _read(args)]

    def rotating_copies(self, args: Sequence[Any]) -> list[list[Any]]:
        """Enough copies to exceed three times L2 together, but no more than 128."""
        first = self.copy(args)
        size = sum(span_size(value) for value in first if type(value) is ArrayView)
        more = min(_L2_MULTIPLE * self.gpu.l2_bytes // max(size, 1), _MAX_CALLS - 1)
        return [first, *(self.copy(first) for _ in range(more))]

    def seconds(
        self, candidates: Sequence[Sequence[Call]], rounds: int = DEFAULT_ROUNDS
    ) -> list[float]:
        """The median seconds of one call of each candidate, which has a call for each copy."""
        for calls in candidates:
            calls[0]()  # Loading code is no part of the time.
        once = self.median_seconds([calls[:1] for calls in candidates], 1, warm_up=0)
        sequences = []
        for calls, rough in zip(candidates, once, strict=True):
            wanted = min(_MAX_CALLS, _GRAPH_SECONDS / max(rough, 1e-6))
            sequences.append(list(calls) * math.ceil(wanted / len(calls)))
        totals = self.median_seconds(sequences, rounds, _WARM_UP_ROUNDS)
        return [total / len(calls) for total, calls in zip(totals, sequences, strict=True)]

    def median_seconds(
        self, sequences: Sequence[Sequence[Call]], rounds: int, warm_up: int
    ) -> list[float]:
        """The median seconds of each whole sequence. Its code must have been loaded."""
        with contextlib.ExitStack() as cleanup:
            graphs = [self._capture(calls, cleanup) for calls in sequences]
            spans: list[list[tuple[Any, Any]]] = [[] for _ in graphs]
            order = list(range(len(graphs)))
            for _ in range(warm_up + rounds):
                for index in order:
                    start = self._mark(cleanup)
                    call("cuGraphLaunch", graphs[index], self.stream)
                    spans[index].append((start, self._mark(cleanup)))
                order.reverse()
            call("cuStreamSynchronize", self.stream)
            return [
                statistics.median(seconds_between(*span) for span in each[warm_up:])
                for each in spans
            ]

    def _capture(self, calls: Sequence[Call], cleanup: contextlib.ExitStack) -> Any:
        cuda = bindings()
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuStreamBeginCapture", self.stream, relaxed)
        try:
            for each in calls:
                each()
        except BaseException:
            cuda.cuStreamEndCapture(self.stream)
            raise
        graph = call("cuStreamEndCapture", self.stream)
        cleanup.callback(cuda.cuGraphDestroy, graph)
        executable = call("cuGraphInstantiate", graph, 0)
        cleanup.callback(cuda.cuGraphExecDestroy, executable)
        return executable

    def _mark(self, cleanup: contextlib.ExitStack) -> Any:
        event = call("cuEventCreate", 0)
        cleanup.callback(bindings().cuEventDestroy, event)
        call("cuEventRecord", event, self.stream)
        return event


def _read(args: Sequence[Any]) -> list[Any]:
    opened = [x for value in args for x in (value.arrays if type(value) is Weight else [value])]
    return [view_of(x) if type(x) is not ArrayView and is_array(x) else x for x in opened]
