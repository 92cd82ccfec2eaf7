"""Spreads jobs over child processes, since MLIR holds the GIL."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from gemmc.frontend.compile.isolation import Child, first_to_end
from gemmc.runtime.errors import Error

T = TypeVar("T")

# MLIR, LLVM and ptxas on a large kernel, with room to spare.
_BYTES_PER_WORKER = 768 * 2**20
_CGROUP = Path("/sys/fs/cgroup")


def run_all(jobs: Sequence[Callable[[], T]], activity: str) -> list[T | Error]:
    """What each job returns, or its error. No job outlasts an interrupt."""
    limit = worker_limit() if len(jobs) > 1 else 1
    running: dict[Child[T], int] = {}
    outcomes: dict[int, T | Error] = {}
    try:
        while len(outcomes) < len(jobs):
            index = len(outcomes) + len(running)
            if index < len(jobs) and len(running) < limit:
                running[Child(jobs[index], activity)] = index
                continue
            with closing(first_to_end(running)) as child:
                index = running.pop(child)
                try:
                    outcomes[index] = child.result()
                except Error as error:
                    outcomes[index] = error
    finally:
        for child in running:
            child.stop()
        for child in running:
            child.close()
    return [outcomes[index] for index in range(len(jobs))]


def worker_limit() -> int:
    """One for each core that this process may use, as far as the free memory goes."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *(free // _BYTES_PER_WORKER for free in _free_bytes())]))


def _free_bytes() -> list[int]:
    """Of the machine and of the container, where they say."""
    found: list[int] = []
    with suppress(OSError):
        kibibytes = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
        found += [int(each) * 1024 for each in kibibytes]
    with suppress(OSError, ValueError):
        # The container's use is taken without its page cache, which gives way.
        used = re.findall(r"(?m)^(?:anon|shmem) (\d+)", (_CGROUP / "memory.stat").read_text())
        found.append(int((_CGROUP / "memory.max").read_text()) - sum(map(int, used)))
    return found
