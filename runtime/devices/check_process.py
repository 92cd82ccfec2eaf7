"""Runs the check of a GPU's native kernels in a child process, and judges how that ends.

A kernel's fault ruins CUDA in its process, and one that hangs ends only with its process. The child
is a program of its own, `tools/check/native_kernels.py`, so the runtime imports no compiler. It
announces each step before it takes it, and the step at which it stops tells whose fault that is.
"""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

from gemmc.runtime.devices.architectures import Model
from gemmc.runtime.support.environment import whole_number

# `UNDECIDED` says nothing about the kernels: the machine kept the check from running.
PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
# The steps. Only the second runs a kernel.
PREPARING, RUNNING = "preparing", "running"

# The child takes our import path before it imports anything, so it checks this very gemmc.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from gemmc.tools.check.native_kernels import main; main(int(sys.argv[1]), sys.argv[2])"
)
_ANNOUNCEMENT = re.compile(r"^gemmc check (\w+): (.*)\n", re.MULTILINE)
# Running a kernel includes its copies, and an older driver's compiling of its PTX.
_PREPARING_SECONDS, _RUNNING_SECONDS = 120, 30
# A process that is stuck in the driver may outlive its killing.
_DYING_SECONDS = 5
# These come from the user, or from a system that is short of memory.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""

    def worded(self, model: Model) -> str:
        what = {PASSED: "passed their check", FAILED: "FAILED their check"}
        ending = what.get(self.outcome, "could not be checked")
        reason = self.reason and f": {self.reason}"
        return f"the {model.targets[0]} kernels {ending} on {model}{reason}"


def announce(state: str, detail: str = "") -> None:
    """In the child, reports a step or an outcome."""
    print(f"\ngemmc check {state}: {' '.join(detail.split())[:500]}", flush=True)


def end_if_orphaned() -> None:
    """In the child. Once the parent is dead, nothing else would take a hung kernel off the GPU."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def run_check(ordinal: int, model: Model) -> Verdict:
    seconds = min(max(whole_number("GEMMC_CHECK_SECONDS", _RUNNING_SECONDS), 1), 10**6)
    limits = {PREPARING: max(_PREPARING_SECONDS, seconds), RUNNING: seconds}
    command = [sys.executable, "-c", _CHILD, str(ordinal), str(model), *map(str, sys.path)]
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        return Verdict(UNDECIDED, f"cannot start a process ({error.strerror})")
    assert child.stdout is not None
    try:
        with child.stdout:
            return _follow(child, child.stdout.fileno(), limits)
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_DYING_SECONDS)


def _follow(child: subprocess.Popen[bytes], pipe: int, limits: dict[str, int]) -> Verdict:
    step, detail, output, started = PREPARING, "starting", "", time.monotonic()
    while wait([pipe], max(started + limits[step] - time.monotonic(), 0)):
        if not (data := os.read(pipe, 2**16)):
            ending, is_own_doing = _ending(child, output)
            break
        output += data.decode(errors="replace")
        while found := _ANNOUNCEMENT.search(output):
            step, detail, output = found[1], found[2], output[found.end() :]
            started = time.monotonic()
            if step not in limits:
                return Verdict(step, detail)
    else:
        ending, is_own_doing = f"did not finish in {limits[step]} s", True
    return Verdict(FAILED if step == RUNNING and is_own_doing else UNDECIDED, f"{detail} {ending}")


def _ending(child: subprocess.Popen[bytes], output: str) -> tuple[str, bool]:
    """How a child ended that gave no verdict, and whether it brought that about itself."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(_DYING_SECONDS)
    status = child.returncode or 0
    cause = signal.strsignal(-status) if status < 0 else output.strip().rpartition("\n")[2][:300]
    return f"ended its process ({cause or f'status {status}'})", -status not in _FROM_OUTSIDE
