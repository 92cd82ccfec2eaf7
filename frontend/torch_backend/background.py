"""Compiles a model's kernels in child processes while Inductor works on the rest of it.

This only saves time. A kernel that it misses, or fails at, is compiled by its first call.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from gemmc.frontend.jit import Jitted
from gemmc.frontend.kernels import Job
from gemmc.frontend.workers import worker_limit
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.errors import Error

_started: dict[Jitted, dict[Job, Future[Any]]] = {}


def start(function: Jitted, tensors: Sequence[Any], target: str) -> None:
    """For fake tensors, at the sizes of the call that is being compiled."""
    kernels = function._kernels
    examples = [_on_meta(tensor) for tensor in tensors]
    if kernels.options.tune or any(example is None for example in examples):
        return
    with suppress(Error), unset_fake_temporarily():
        specialization = function.specialize(*examples)
        tuned = kernels.tuned(specialization, target, lambda: gpu_of(tensors[0].device.index).name)
        job = Job(specialization.problem, target, tuned or kernels.planned(specialization, target))
        started = _started.setdefault(function, {})
        if job not in started:
            started[job] = _pool().submit(kernels.compile_all, [job])


def wait_for(function: Jitted) -> None:
    if started := _started.pop(function, None):
        wait(started.values())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_limit(), thread_name_prefix="gemmc-compile")


def _on_meta(tensor: Any) -> Any:
    """None if a size depends on data."""
    shape, strides, (offset,) = (
        [number if isinstance(number, int) else number.node.hint for number in numbers]
        for numbers in (tensor.shape, tensor.stride(), [tensor.storage_offset()])
    )
    if None in (*shape, *strides, offset):
        return None
    with unset_fake_temporarily():
        return torch.empty(0, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)
