"""A compiled kernel that can be called, saved and loaded."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any

from gemmc.runtime import files, kernel_file
from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.arrays.memory import span
from gemmc.runtime.bounded_cache import BoundedCache
from gemmc.runtime.description import Program
from gemmc.runtime.devices import device_for, gpu_of, stream_handle
from gemmc.runtime.devices.gpu import Gpu, PackedLaunch
from gemmc.runtime.errors import Error
from gemmc.runtime.expressions import Values
from gemmc.runtime.planning import Plan, Planner
from gemmc.runtime.validation import validate
from gemmc.runtime.variants import CompiledVariant, choose

_MAX_PLANS = 1024
_MAX_PREPARED_CALLS = 2048
_MAX_WORKSPACES = 8


class Kernel:
    """Runs a `Program`. `max_sms` keeps a persistent kernel off the other SMs."""

    def __init__(self, program: Program, *, max_sms: int | None = None) -> None:
        self.program = program
        self.max_sms = max_sms
        try:
            validate(program)
            self._planner = Planner(program.signature)
            self._variants = [CompiledVariant(v, self._planner, max_sms) for v in program.variants]
        except Error as error:
            raise Error(f"the description of {program.name!r} is invalid: {error}") from None
        _check_max_sms(max_sms, program)
        self._plans: BoundedCache[Plan] = BoundedCache(_MAX_PLANS)
        self._prepared: BoundedCache[_PreparedCall] = BoundedCache(_MAX_PREPARED_CALLS)

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def mlir(self) -> str:
        return self.program.mlir

    @property
    def ptx(self) -> str:
        return self.program.variants[0].ptx

    @property
    def cubin(self) -> bytes | None:
        return self.program.variants[0].cubin

    @property
    def config(self) -> dict[str, Any]:
        return copy.deepcopy(self.program.variants[0].config)

    def to_bytes(self) -> bytes:
        return kernel_file.encode(self.program, self.max_sms)

    @classmethod
    def from_bytes(cls, data: bytes) -> Kernel:
        program, max_sms = kernel_file.decode(data)
        return cls(program, max_sms=max_sms)

    def save(self, path: str | os.PathLike[str]) -> None:
        files.write_atomically(path, self.to_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        targets = dict.fromkeys(variant.target for variant in self.program.variants)
        return f"<gemmc kernel {self.name} for {', '.join(targets)}>"

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **others: Any) -> Any:
        """Returns one result bare and several as a tuple: `out`'s arrays, or new ones."""
        if others:
            names = ", ".join(parameter.name for parameter in self.program.signature.arguments)
            raise Error(
                f"{self.name}: takes its arguments ({names}) by position, and only out= and "
                f"stream= by keyword; found {next(iter(others))}="
            )
        outs = out if out is None or isinstance(out, (tuple, list)) else (out,)
        return self.run(args, outs, stream)

    def run(self, args: Sequence[Any], outs: Sequence[Any] | None, stream: Any) -> Any:
        """The same call. An array that the caller has read already may come as its `ArrayView`."""
        try:
            views, numbers = self._planner.read_arguments(args)
            outputs = [] if outs is None else self._planner.read_outputs(outs)
            views += outputs
            key = tuple([(view.dtype, view.shape, view.strides, view.device) for view in views])
            plan = self._plans.get(key) or self._plans.put(key, self._planner.plan(views))
            handle = None if stream is None else stream_handle(stream)
            ordinal = views[0].device
            if ordinal is None:
                results = self._run_on_host_arrays(plan, views, numbers, handle)
            else:
                results = self._run_on_device_arrays(gpu_of(ordinal), plan, views, numbers, handle)
        except Error as error:
            raise type(error)(f"{self.name}: {error}") from None
        for view in outputs:
            view.library.mark_written(view.owner)
            results.append(view.owner)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_on_device_arrays(
        self,
        gpu: Gpu,
        plan: Plan,
        views: Sequence[ArrayView],
        numbers: Sequence[int | float],
        stream: int | None,
    ) -> list[Any]:
        """The path whose cost counts: a warm call allocates, looks up twice and launches."""
        library = views[0].library
        results, addresses = [], [view.address for view in views]
        for dtype, shape, strides in plan.allocations:
            result, address = library.empty(dtype, shape, strides, gpu.ordinal, stream)
            results.append(result)
            addresses.append(address)

        # `repr` tells -0.0 from 0.0, and lets a NaN equal itself.
        key = (plan, *addresses, *map(repr, numbers))
        call = self._prepared.get(key)
        if call is None:
            self._planner.check_aliasing(views)
            values = self._planner.values(plan, addresses, numbers)
            call = _PreparedCall(choose(self._variants, values, gpu), values, gpu)
            self._prepared.put(key, call)

        workspace = 0
        if call.workspace_bytes:
            # Freed on return. The allocator reuses it only later on the same stream, or graph.
            _owner, workspace = library.empty(
                "u8", (call.workspace_bytes,), (1,), gpu.ordinal, stream
            )
        if stream is None:
            stream = library.current_stream(gpu.ordinal)
        counters = gpu.counters(stream) if call.needs_counters else 0
        gpu.launch(call.launches(workspace, counters), stream)
        return results

    def _run_on_host_arrays(
        self,
        plan: Plan,
        views: Sequence[ArrayView],
        numbers: Sequence[int | float],
        stream: int | None,
    ) -> list[Any]:
        self._planner.check_aliasing(views)
        device = device_for(views)
        with device.host_call(plan.work, stream) as call:
            results = [views[0].library.empty(*new, None, None)[0] for new in plan.allocations]
            fresh = [view_of(result) for result in results]
            for view in fresh:
                if view.address:
                    # An element that the kernel misses then reads as NaN, never as an old answer.
                    span(view).fill(0xFF)
            arrays = [*views, *fresh]
            first_result = len(arrays) - len(self.program.signature.results)
            addresses = [
                call.place(view, writable=index >= first_result) if view.address else 0
                for index, view in enumerate(arrays)
            ]
            values = self._planner.values(plan, addresses, numbers)
            variant = choose(self._variants, values, device)
            size = variant.workspace_bytes(values, device)
            workspace = call.workspace(size) if size else 0
            counters = call.counters() if variant.needs_counters else 0
            call.run(variant.bind(values, device, workspace, counters))
        return results


class _PreparedCall:
    """A checked call at known addresses, ready for the driver but for its workspace."""

    def __init__(self, variant: CompiledVariant, values: Values, gpu: Gpu) -> None:
        self._variant = variant
        self._values = values
        self._gpu = gpu
        self._packed: BoundedCache[list[PackedLaunch]] = BoundedCache(_MAX_WORKSPACES)
        self.workspace_bytes = variant.workspace_bytes(values, gpu)
        self.needs_counters = variant.needs_counters

    def launches(self, *scratch: int) -> list[PackedLaunch]:
        packed = self._packed.get(scratch)
        if packed is None:
            bound = self._variant.bind(self._values, self._gpu, *scratch)
            packed = self._packed.put(scratch, [PackedLaunch(launch) for launch in bound])
        return packed


def _check_max_sms(max_sms: int | None, program: Program) -> None:
    clusters = [launch.cluster for variant in program.variants for launch in variant.launches]
    least = max(clusters, default=1)
    if max_sms is not None and (type(max_sms) is not int or max_sms < least):
        raise Error(
            f"{program.name}: max_sms is {max_sms!r}; it must be an integer of at least {least}, "
            "the blocks in one cluster"
        )


def load(path: str | os.PathLike[str]) -> Kernel:
    """Reads a kernel that `Kernel.save` or `gemm-opt --emit=kernel` wrote."""
    data = files.read_at_most(path, kernel_file.MAX_BYTES)
    try:
        return Kernel.from_bytes(data)
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}") from None
