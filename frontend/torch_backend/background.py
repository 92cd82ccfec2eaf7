"""Compiles a model's kernels in child processes while Inductor works on the rest of it.

This only saves time. A kernel that it misses, or fails at, is compiled by its first call.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from gemmc.frontend.jit import Jitted
from gemmc.frontend.kernels import Job
from gemmc.frontend.torch_backend.examples import specialize
from gemmc.frontend.workers import worker_limit
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.errors import Error

_started: dict[Jitted, dict[Job, Future[Any]]] = {}


def start(function: Jitted, tensors: Sequence[Any], target: str) -> None:
    """For fake tensors, at the sizes of the call that is being compiled."""
    kernels = function._kernels
    if kernels.options.tune:
        return
    with suppress(Error):
        specialization = specialize(function, tensors)
        tuned = kernels.tuned(specialization, target, lambda: gpu_of(tensors[0].device.index).name)
        job = kernels.job(specialization, target, tuned or kernels.planned(specialization, target))
        started = _started.setdefault(function, {})
        if job not in started:
            started[job] = _pool().submit(kernels.compile_all, [job])


def wait_for(function: Jitted) -> None:
    if started := _started.pop(function, None):
        wait(started.values())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_limit(), thread_name_prefix="gemmc-compile")
