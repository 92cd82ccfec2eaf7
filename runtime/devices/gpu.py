"""One GPU as one CUDA context sees it, with the code and the memory that we keep there."""

from __future__ import annotations

import contextlib
import itertools
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from gemmc.runtime.card import Card
from gemmc.runtime.devices import contexts, modules, tensor_maps
from gemmc.runtime.devices.architectures import capability_of, model_of
from gemmc.runtime.devices.contexts import Context, context_of, primary_context
from gemmc.runtime.devices.default_target import target_for
from gemmc.runtime.devices.driver import bindings, call, device_attribute, require_gpus
from gemmc.runtime.devices.frames import early_attribute
from gemmc.runtime.devices.interface import BoundLaunch, Entry, HostCall, TiledTensor
from gemmc.runtime.devices.streams import Counters, capture_id
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Launch, Variant
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.views import MAX_ALIGNMENT, ArrayView, aligned_bytes, elements, span_size

_MAX_TENSOR_MAPS = 8192

_gpus: dict[tuple[int, Context | None], Gpu] = {}
_opening = threading.RLock()


class StagedCall:
    """Carries host arrays to the current context and back, with their strides and alignment."""

    def __init__(
        self, launch: Callable[[Iterable[BoundLaunch], int], None], counters: Counters, stream: int
    ) -> None:
        self._launch = launch
        self._counters = counters
        self._stream = stream
        self._allocations: list[int] = []
        self._results: list[tuple[ArrayView, int]] = []

    def place(self, view: ArrayView, writable: bool) -> int:
        size, offset = span_size(view), view.address % MAX_ALIGNMENT
        address = self.workspace(offset + size) + offset
        call("cuMemcpyHtoD", address, view.address, size)
        if writable:
            self._results.append((view, address))
        return address

    def workspace(self, size: int) -> int:
        self._allocations.append(int(call("cuMemAlloc", size)))
        return self._allocations[-1]

    def counters(self) -> int:
        return self._counters.address(self._stream)

    def run(self, launches: Iterable[BoundLaunch]) -> None:
        # An upload may still be under way on the default stream, which ours need not wait for.
        call("cuStreamSynchronize", 0)
        self._launch(launches, self._stream)
        call("cuStreamSynchronize", self._stream)
        for view, address in self._results:
            # The gaps between a result's rows belong to someone else, and must stay untouched.
            copy = aligned_bytes(span_size(view))
            call("cuMemcpyDtoH", copy.ctypes.data, address, copy.size)
            elements(view)[...] = elements(view._replace(address=copy.ctypes.data, owner=copy))

    def close(self) -> None:
        for address in self._allocations:
            # After a faulting kernel this fails too, and the first error says more.
            bindings().cuMemFree(address)


def open_gpu(ordinal: int, stream: int = 0) -> Gpu:
    """In the stream's context, or in the primary one if the stream has none on this GPU."""
    require_gpus(ordinal)
    context = context_of(stream)
    return _gpus.get((ordinal, context)) or _open(ordinal, context)


def primary_gpu(ordinal: int) -> Gpu:
    return _open(ordinal, None)


def _open(ordinal: int, context: Context | None) -> Gpu:
    with _opening:
        if (ordinal, context) not in _gpus:
            if context and contexts.is_on(context, ordinal):
                _gpus[ordinal, context] = Gpu(ordinal, context)
            else:
                _gpus[ordinal, context] = _open(ordinal, primary_context(ordinal))
        return _gpus[ordinal, context]


def _launch(bound: BoundLaunch, stream: int) -> None:
    cuda, launch = bindings(), bound.entry.launch
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = bound.ctas, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = cuda.CUstream(stream)
    if launch.early:
        config.attrs, config.numAttrs = [early_attribute()], 1
    slots = [parameter.ljust(8, b"\0") for parameter in bound.parameters]
    values = array("Q", b"".join(slots))
    start = values.buffer_info()[0]
    pointers = array("Q", itertools.accumulate(map(len, slots[:-1]), initial=start))
    call("cuLaunchKernelEx", config, bound.entry.code, pointers.buffer_info()[0], 0)


class Gpu:
    def __init__(self, ordinal: int, context: Context) -> None:
        self._cuda = bindings()
        self._attribute = attribute = partial(device_attribute, call("cuDeviceGet", ordinal))
        model = model_of(ordinal)
        model.check_supported(ordinal)
        self.ordinal = ordinal
        self.name = str(model)
        self.targets = model.targets
        self._capability = model.capability
        self.mends_maps = model.capability[0] in tensor_maps.MAJORS_TO_MEND
        self.l2_bytes = attribute("L2_CACHE_SIZE")
        self._shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.context, self.context_key = context[0], context
        self._setup_lock = threading.Lock()
        whole = attribute("MULTIPROCESSOR_COUNT")
        with self.setting_up():
            self._sm_count = contexts.sm_share(self.context) or whole
        if self._sm_count < whole:
            # Tuned configs are filed under the name, and a part of a GPU has winners of its own.
            self.name = f"{self._sm_count} SMs of {self.name}"
        # Never unloaded: a captured graph may still launch a kernel that Python has dropped.
        self._modules: dict[tuple[str, bytes | None], Any] = {}
        self._tensor_maps: BoundedCache[bytes] = BoundedCache(_MAX_TENSOR_MAPS)
        self._dummy_address = 0
        self.counters = Counters(self.setting_up)

    @cached_property
    def target(self) -> str:
        return target_for(self.ordinal)

    @cached_property
    def card(self) -> Card:
        clusters: tuple[int, ...] = ()
        if self._attribute("CLUSTER_LAUNCH"):
            with self.setting_up():
                clusters = modules.cluster_counts(self._shared_bytes, self._sm_count)
        # Clocks are in kHz, and memory transfers twice a cycle.
        hertz, transfers = (1000 * self._attribute(f"{of}CLOCK_RATE") for of in ("", "MEMORY_"))
        bandwidth = 2 * transfers * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
        return Card(self.name, self._sm_count, self.l2_bytes, hertz, bandwidth, clusters)

    def refusal(self, variant: Variant) -> str | None:
        wanted = capability_of(variant.target)
        exact = variant.target.endswith("a")
        if self._capability < wanted or (exact and self._capability != wanted):
            scope = "that architecture only" if exact else "that architecture and newer ones"
            return (
                f"code for {variant.target} runs on {scope}, and this GPU is {self.name}; "
                f"compile for {self.targets[0]}"
            )
        needed = max((launch.shared_bytes for launch in variant.launches), default=0)
        if needed > self._shared_bytes:
            return (
                f"the code for {variant.target} needs {needed} bytes of shared memory a CTA, "
                f"and {self.name} has {self._shared_bytes}; compile for {self.targets[0]}"
            )
        return None

    def load(self, variant: Variant, launch: Launch) -> Entry:
        with self.setting_up():
            key = (variant.ptx, variant.cubin)
            if key not in self._modules:
                self._modules[key] = modules.load_module(variant, self._capability)
            function = modules.load_function(self._modules[key], variant, launch)
            resident = modules.resident_clusters(function, launch, self._sm_count)
        if resident == 0:
            raise Error(
                f"{self.name} cannot hold one cluster of {launch.cluster} x {launch.threads} "
                f"threads with {launch.shared_bytes} bytes of shared memory a CTA"
            )
        return Entry(launch, function, resident)

    def tensor_map(self, tensor: TiledTensor) -> bytes:
        encoded = self._tensor_maps.get(tensor)
        if encoded is None:
            with self.current():
                encoded = self._tensor_maps.put(tensor, tensor_maps.encode(tensor, self.mends_maps))
        return encoded

    def dummy_address(self) -> int:
        if not self._dummy_address:
            with self.setting_up():
                self._dummy_address = self._dummy_address or int(call("cuMemAlloc", 256))
        return self._dummy_address

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return capture_id(stream) is not None

    def launch(self, launches: Iterable[BoundLaunch], stream: int) -> None:
        with self.current():
            for bound in launches:
                _launch(bound, stream)

    @contextlib.contextmanager
    def host_call(self, work: int, stream: int | None) -> Iterator[HostCall]:
        staged = StagedCall(self.launch, self.counters, stream or 0)
        with self.current(), contextlib.closing(staged):
            yield staged

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes our context current on this thread, and then restores the thread's own."""
        status, context = self._cuda.cuCtxGetCurrent()
        if not status and int(context) == self.context:
            return contextlib.nullcontext()
        return contexts.pushed(self.context)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """One-time work. It queues nothing on a stream, so it may interrupt a graph capture."""
        relaxed = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._setup_lock, self.current():
            previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                self._cuda.cuThreadExchangeStreamCaptureMode(previous)
