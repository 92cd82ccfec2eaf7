"""Compiles a model's kernels in child processes while Inductor works on the rest of it.

This only saves time. A kernel that it misses, or fails at, is compiled by its first call.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gemmc.frontend.compile.workers import worker_limit
from gemmc.frontend.jit.function import Jitted
from gemmc.frontend.jit.kernels import Job, Kernels
from gemmc.frontend.torch_backend.examples import specialize
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.errors import Error

_started: dict[Jitted, dict[Job, threading.Thread]] = {}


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
            # A daemon, or an interrupted program would wait for every kernel before it exits.
            arguments = kernels, job, _workers()
            started[job] = threading.Thread(target=_compile, args=arguments, daemon=True)
            started[job].start()


def wait_for(function: Jitted) -> None:
    for thread in _started.pop(function, {}).values():
        thread.join()


def _compile(kernels: Kernels, job: Job, workers: threading.Semaphore) -> None:
    with workers, suppress(Error):
        kernels.compile_all([job])


@functools.cache
def _workers() -> threading.Semaphore:
    return threading.Semaphore(worker_limit())
