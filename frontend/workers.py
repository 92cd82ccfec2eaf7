"""Spreads jobs over child processes, since MLIR holds the GIL."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from gemmc.frontend.isolation import Crash, run_isolated
from gemmc.runtime.errors import Error

T = TypeVar("T")

# MLIR, LLVM and ptxas on a large kernel, with room to spare.
_BYTES_PER_WORKER = 768 * 2**20
_CGROUP = Path("/sys/fs/cgroup")


def run_all(jobs: Sequence[Callable[[], T]], activity: str) -> list[T | Error]:
    """What each job returns, or its error. A child starts once, and takes a share of the jobs."""
    count = min(len(jobs), worker_limit())
    if count == 0:
        return []
    with ThreadPoolExecutor(count) as pool:
        shares = list(pool.map(lambda i: _run_share(jobs[i::count], activity), range(count)))
    return [shares[index % count][index // count] for index in range(len(jobs))]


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


def _run_share(jobs: Sequence[Callable[[], T]], activity: str) -> list[T | Error]:
    try:
        return run_isolated(partial(_outcomes, jobs), activity)
    except Crash as crash:
        if len(jobs) == 1:
            return [crash]
        # One job took the others with it.
        return [outcome for job in jobs for outcome in _run_share([job], activity)]


def _outcomes(jobs: Sequence[Callable[[], T]]) -> list[T | Error]:
    outcomes: list[T | Error] = []
    for job in jobs:
        try:
            outcomes.append(job())
        except Error as error:
            outcomes.append(Error(str(error)))
    return outcomes
