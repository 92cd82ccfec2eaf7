"""A compiled kernel that can be called, saved and loaded."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from gemmc.runtime.arrays import ArrayLibrary, ArrayView
from gemmc.runtime.arrays.handover import run_in_order
from gemmc.runtime.call import problem_lists
from gemmc.runtime.call.argument_checks import CallPlan, checker_for
from gemmc.runtime.call.fast_path import CallRecord, Shortcuts
from gemmc.runtime.call.launcher import Launcher
from gemmc.runtime.call.variants import CompiledVariant, choose
from gemmc.runtime.devices import Device, device_for, gpu_of, stream_handle
from gemmc.runtime.errors import Error
from gemmc.runtime.format import kernel_file
from gemmc.runtime.format.description import Program
from gemmc.runtime.format.validation import has_table, validate
from gemmc.runtime.support import files
from gemmc.runtime.support.eager import eager


class Kernel:
    """Runs a `Program`. `max_sms` keeps a persistent kernel off the other SMs."""

    def __init__(self, program: Program, *, max_sms: int | None = None) -> None:
        self.program = program
        self.max_sms = max_sms
        try:
            validate(program)
            self._checker = checker_for(program.signature)
            self._variants = [CompiledVariant(v, self._checker, max_sms) for v in program.variants]
        except Error as error:
            raise Error(f"the description of {program.name!r} is invalid: {error}") from None
        _check_max_sms(max_sms, program)
        self._has_table = has_table(program)
        self._launchers: dict[int, Launcher] = {}
        self._shortcuts = Shortcuts()
        self.groups = problem_lists.Groups(self._checker, self._variants)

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

    @eager
    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **others: Any) -> Any:
        """Returns one result bare and several as a tuple: `out`'s arrays, or new ones."""
        if others:
            names = ", ".join(parameter.name for parameter in self.program.signature.arguments)
            raise Error(
                f"{self.name}: takes its arguments ({names}) by position, and only out= and "
                f"stream= by keyword; found {next(iter(others))}="
            )
        outs = out if out is None or isinstance(out, (tuple, list)) else (out,)
        try:
            args = tuple(self._checker.open_weights(args))
        except Error as error:
            raise Error(f"{self.name}: {error}") from None
        for shortcut in self._shortcuts.recent:
            if (results := shortcut(args, outs, stream)) is not None:
                return results
        results = self.run(args, outs, stream)
        self._shortcuts.learn(self.call_record(range(len(args)), args, outs))
        return results

    def call_record(
        self, positions: Sequence[int], args: Sequence[Any], outs: Sequence[Any] | None
    ) -> CallRecord:
        """For a caller's own `Shortcuts`: this kernel served the `args` at `positions`."""
        return CallRecord(self._checker, self._launcher, positions, args, outs)

    def run(self, args: Sequence[Any], outs: Sequence[Any] | None, stream: Any) -> Any:
        """The same call. An array that the caller has read already may come as its `ArrayView`."""
        try:
            if self._has_table:
                raise Error("it was compiled for a list of problems; call .grouped([args, ...])")
            views, numbers = self._checker.read_arguments(args)
            outputs = [] if outs is None else self._checker.read_outputs(outs)
            views += outputs
            plan = self._checker.plan(views)
            handle = None if stream is None else stream_handle(stream)
            results = run_in_order(partial(self._launch, plan, numbers, handle), views, handle)
        except Error as error:
            raise type(error)(f"{self.name}: {error}") from None
        for view in outputs:
            view.library.mark_written(view.owner)
            results.append(view.owner)
        return results[0] if len(results) == 1 else tuple(results)

    @eager
    def grouped(self, problems: Sequence[Sequence[Any]], *, stream: Any = None) -> list[Any]:
        """Runs each tuple of arguments, in shared launches. The kernel must have a table."""
        try:
            if not self._has_table:
                raise Error("it was compiled for one problem; a jitted function has .grouped")
            handle = None if stream is None else stream_handle(stream)
            if not problem_lists.listed_problems(problems):
                return []
            results = self.groups.run(problems, handle)
        except Error as error:
            raise type(error)(f"{self.name}: {error}") from None
        return [each[0] if len(each) == 1 else tuple(each) for each in results]

    def _launch(
        self, plan: CallPlan, numbers: Sequence[Any], stream: int | None, views: Sequence[ArrayView]
    ) -> list[Any]:
        self._checker.check_overlaps(plan, views)
        library, ordinal = views[0].library, views[0].device
        if ordinal is None:
            return self._launch_from_host(plan, numbers, stream, views)
        # A GPU that cannot be used is refused before anything is allocated on it.
        gpu_of(ordinal, library.current_stream(ordinal) if stream is None else stream)
        results, in_order = plan.on_device(views, numbers, stream)
        self.queue(in_order, library, ordinal, stream)
        return results

    def workspace_bytes(self, in_order: tuple[Any, ...], device: Device) -> int:
        """What `queue` would ask its library for."""
        values = self._checker.named(in_order)
        return choose(self._variants, values, device).workspace_bytes(values, device)

    def queue(
        self, in_order: tuple[Any, ...], library: ArrayLibrary, ordinal: int, stream: int | None
    ) -> None:
        """Launches a call that has been checked. Its values follow the checker's `value_names`."""
        if self._launcher(ordinal).run(in_order, library, stream):
            return
        handle = library.current_stream(ordinal) if stream is None else stream
        gpu = gpu_of(ordinal, handle)
        values = self._checker.named(in_order)
        variant = choose(self._variants, values, gpu)
        workspace = 0
        if size := variant.workspace_bytes(values, gpu):
            _owner, workspace = library.empty("u8", (size,), (1,), ordinal, stream)
        with gpu.current():
            counters = gpu.counters.address(handle) if variant.needs_counters else 0
            gpu.launch(variant.bind(values, gpu, workspace, counters), handle)

    def _launch_from_host(
        self, plan: CallPlan, numbers: Sequence[Any], stream: int | None, views: Sequence[ArrayView]
    ) -> list[Any]:
        device = device_for(views, stream)
        is_linked = any(variant.further for variant in self.program.variants)
        with device.host_call(plan.chained_work if is_linked else plan.work, stream) as call:
            count = len(self.program.signature.results)
            results, in_order = plan.from_host(views, numbers, call, count)
            values = self._checker.named(in_order)
            variant = choose(self._variants, values, device)
            size = variant.workspace_bytes(values, device)
            workspace = call.workspace(size) if size else 0
            counters = call.counters() if variant.needs_counters else 0
            call.run(variant.bind(values, device, workspace, counters))
        return results

    def _launcher(self, ordinal: int) -> Launcher:
        if ordinal not in self._launchers:
            self._launchers[ordinal] = Launcher(self._variants, self._checker, ordinal)
        return self._launchers[ordinal]


def _check_max_sms(max_sms: int | None, program: Program) -> None:
    clusters = [launch.cluster for variant in program.variants for launch in variant.launches]
    least = max(clusters, default=1)
    if max_sms is not None and (type(max_sms) is not int or max_sms < least):
        raise Error(
            f"{program.name}: max_sms is {max_sms!r}; it must be an integer of at least {least}, "
            "the CTAs in one cluster"
        )


def load(path: str | os.PathLike[str]) -> Kernel:
    """Reads a kernel that `Kernel.save` or `gemm-opt --emit=kernel` wrote."""
    data = files.read_at_most(path, kernel_file.MAX_BYTES)
    try:
        return Kernel.from_bytes(data)
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}") from None
