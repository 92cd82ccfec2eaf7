"""Runs a job in a child process, where an abort in MLIR or LLVM cannot take the caller with it."""

from __future__ import annotations

import faulthandler
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NoReturn, TypeVar

from gemmc.runtime.errors import Error

T = TypeVar("T")

# In a child, the file through which it reports to its parent.
_reports: IO[bytes] | None = None

# The child takes our import path before it imports anything, so it runs this very gemmc.
_SPAWNED = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve_spawned()"


class Crash(Error):
    """The job died, or raised something other than an `Error`."""

    def __init__(self, activity: str, cause: str) -> None:
        self.cause = cause
        super().__init__(f"{activity} failed: {cause}")


def run_isolated(job: Callable[[], T], description: str, *, fork: bool = False) -> T:
    """Returns what `job` returns, or raises its `Error` again as a plain one.

    The child is a new interpreter, which is safe beside threads and CUDA, so `job` must pickle.
    A caller that is sure to have neither may `fork`, which is far cheaper.
    """
    with tempfile.TemporaryFile() as reports, tempfile.TemporaryFile() as log:
        status = (_fork if fork else _spawn)(job, reports.fileno(), log.fileno())
        log.seek(0)
        native_output = log.read().decode(errors="replace")
        for kind, value in _read_reports(reports):
            if kind == "doing":
                description = value
                continue
            sys.stderr.write(native_output)
            if kind == "returned":
                result: T = value
                return result
            raise Error(value) if kind == "refused" else Crash(description, value)
    raise Crash(description, _cause_of_death(status, native_output))


def is_isolated() -> bool:
    return _reports is not None


def announce(activity: str) -> None:
    """Names what an isolated job does from now on, for the message if it crashes."""
    _report("doing", activity)


def _fork(job: Callable[[], object], reports: int, log: int) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    child = os.fork()
    if child == 0:
        _serve(job, reports, log)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except KeyboardInterrupt:
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        raise


def _spawn(job: Callable[[], object], reports: int, log: int) -> int:
    command = [sys.executable, "-c", _SPAWNED, *map(str, sys.path)]
    request = pickle.dumps((job, reports, log))
    try:
        child = subprocess.run(command, input=request, pass_fds=(reports, log), stderr=log)
        return child.returncode
    except OSError as error:
        raise Error(f"cannot start the compiler with '{sys.executable}': {error}") from None


def _serve_spawned() -> NoReturn:
    _serve(*pickle.load(sys.stdin.buffer))


def _serve(job: Callable[[], object], reports: int, log: int) -> NoReturn:
    global _reports
    try:
        _reports = os.fdopen(reports, "wb", closefd=False)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # Python's messages still reach the user; what C++ writes as it dies goes to the log.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(log, 2)
        try:
            _report("returned", job())
        except Error as error:
            _report("refused", str(error))
        except Exception as error:
            _report("raised", _describe(error))
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(0)


def _report(kind: str, value: object) -> None:
    if _reports is not None:
        _reports.write(pickle.dumps((kind, value)))
        _reports.flush()


def _read_reports(reports: IO[bytes]) -> Iterator[tuple[str, Any]]:
    reports.seek(0)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(reports)


def _describe(error: Exception) -> str:
    if os.environ.get("GEMMC_TRACEBACK"):
        return "\n" + traceback.format_exc().rstrip()
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return f"{summary} (malformed IR, or a bug in gemmc; GEMMC_TRACEBACK=1 shows where)"


def _cause_of_death(status: int, native_output: str) -> str:
    if found := re.search(r"Assertion .*failed|LLVM ERROR: .*", native_output):
        return found[0][:300]
    last_words = native_output.strip().rpartition("\n")[2].removeprefix("error: ")[:300]
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{ending} ({last_words})" if last_words else f"{ending}"
