"""Tries and compiles a model's kernels before there is any data, at the sizes of Dynamo's call.

They compile in child processes while Inductor works on the rest of the model. That only saves
time: a kernel that it misses, or fails at, is compiled by its first call.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmc.frontend.compile.isolation import worker_limit
from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.jit.kernels import CompileJob, Kernels
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.errors import Error

# Stands in for a size that depends on data. Every block of scales divides it.
_UNKNOWN_SIZE = 128


def check(function: Dispatcher, tensors: Sequence[tuple[Any, Sequence[Any]]], target: str) -> None:
    """Raises what a call would, on dense tensors of these types and shapes, short of compiling."""
    with _disable_current_modes():
        dense = [torch.empty([*map(_hint, shape)], dtype=t, device="meta") for t, shape in tensors]
        function._kernels.planned(function.specialize(*dense), target)


def specialize(function: Dispatcher, tensors: Sequence[Any]) -> Specialization:
    """Specialises a function for fake tensors, with their strides and alignment."""
    with _disable_current_modes():
        return function.specialize(*map(_on_meta, tensors))


def _on_meta(tensor: Any) -> Any:
    shape, strides = ([*map(_hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    empty = torch.empty(0, dtype=tensor.dtype, device="meta")
    return empty.as_strided(shape, strides, _hint(tensor.storage_offset()))


def _hint(size: Any) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


_started: dict[Dispatcher, dict[CompileJob, threading.Thread]] = {}


def start(function: Dispatcher, tensors: Sequence[Any], target: str) -> None:
    """Starts a compile for fake tensors, at the sizes of the call that is being compiled."""
    kernels = function._kernels
    if kernels.options.tune:
        return
    with suppress(Error):
        specialization = specialize(function, tensors)
        tuned = kernels.tuned(specialization, target, lambda: gpu_of(tensors[0].device.index).name)
        job = kernels.job(specialization, target, tuned or kernels.planned(specialization, target))
        started = _started.setdefault(function, {})
        if job not in started:
            # A daemon, or an interrupted program would wait for every kernel before it exits.
            arguments = kernels, job, _workers()
            started[job] = threading.Thread(target=_compile, args=arguments, daemon=True)
            started[job].start()


def wait_for(function: Dispatcher) -> None:
    for thread in _started.pop(function, {}).values():
        thread.join()


def _compile(kernels: Kernels, job: CompileJob, workers: threading.Semaphore) -> None:
    with workers, suppress(Error):
        kernels.compile_all([job])


@functools.cache
def _workers() -> threading.Semaphore:
    return threading.Semaphore(worker_limit())
