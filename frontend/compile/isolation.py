"""Runs a job in a child process, where an abort in MLIR or LLVM cannot take the caller with it.

A program that uses gemmc may have threads, JAX or CUDA, so it is never forked:

    caller    starts the fork server once, and sends it a socket and a pipe for each job
    server    a new interpreter that imports the compiler, and forks a keeper for each job
    keeper    forks the worker, and ends it when the socket closes, as it does if the caller dies
    worker    runs the job; its reports go to the socket, and what C++ prints goes to the pipe

The tools own their process, so they fork the keeper themselves.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import importlib
import io
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar
from weakref import WeakSet

from gemmc.runtime.errors import Error

T = TypeVar("T")

_OUT_OF_MEMORY = "out of memory"
# How Python, C++, LLVM, OpenBLAS and the loader say so.
_NO_MEMORY = re.compile(
    r"MemoryError|bad_alloc|out of memory|(cannot|unable to) allocate|allocation.* failed"
    r"|failed to map segment",
    re.IGNORECASE,
)
# A worker that is inside LLVM or CUDA handles no signal, and is killed after this long.
_GRACE_SECONDS = 0.5
# The server takes our import path before it imports anything, so it runs this very gemmc.
_SERVER = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"
# What compiling needs, imported once for all jobs.
_PRELOADED = (
    "gemmc.frontend.compile.compiler",
    "gemmc.frontend.compile.importing",
    "gemmc.frontend.jit.kernels",
    "gemmc.frontend.specialize.to_mlir",
    "gemmc.passes.pipeline",
)

# In a worker, the socket through which it reports to its caller.
_reports: socket.socket | None = None
# A socket's closing is a signal, so a copy in a forked process must not hold it open.
_not_inherited: WeakSet[socket.socket] = WeakSet()

# MLIR, LLVM and ptxas on a large kernel, with room to spare.
_BYTES_PER_WORKER = 768 * 2**20
_CGROUP = Path("/sys/fs/cgroup")


class Crash(Error):
    """The job died, or raised something other than an `Error`."""

    def __init__(self, activity: str, cause: str) -> None:
        self.cause = cause
        super().__init__(f"{activity} failed: {cause}")


def run_isolated(job: Callable[[], T], activity: str, *, fork: bool = False) -> T:
    """Returns what `job` returns, or raises its `Error` again as a plain one."""
    with closing(Child(job, activity, fork=fork)) as child:
        return child.result()


def is_isolated() -> bool:
    return _reports is not None


def announce(activity: str) -> None:
    """Names what an isolated job does from now on, for the message if it crashes."""
    _report("doing", activity)


class Child(Generic[T]):
    """A running job. It must pickle, unless a process that runs none of a user's code `fork`s."""

    def __init__(self, job: Callable[[], T], activity: str, *, fork: bool = False) -> None:
        self._activity = activity
        self._reports, self._output = bytearray(), bytearray()
        self._keeper: int | None = None
        try:
            self._channel, far_end = _socket_pair()
            reading, writing = os.pipe()
            self._log = io.FileIO(reading)
            with far_end, io.FileIO(writing, "w"):
                if fork:
                    self._keeper = _fork(partial(_keep, job, far_end, writing), writing)
                else:
                    _server.submit(far_end, writing)
        except OSError as error:
            raise Error(f"{activity} failed: cannot start a process: {error}") from None
        if not fork:
            with suppress(ConnectionError):  # The log says why the server died.
                self._channel.sendall(pickle.dumps(_in_this_setting(job)))

    def result(self) -> T:
        first_to_end([self])
        activity, output = self._activity, self._output.decode(errors="replace")
        for kind, value in _unpickled(self._reports):
            if kind == "doing":
                activity = value
                continue
            if output:
                sys.stderr.write(output)
            if kind == "returned":
                result: T = value
                return result
            raise Error(value) if kind == "refused" else Crash(activity, value)
        raise Crash(activity, _cause_of_death(output))

    def stop(self) -> None:
        """Has the keeper end the job, and does not wait for that."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Ends the job if it still runs, and returns once its process is gone."""
        self.stop()
        first_to_end([self])
        self._log.close()
        if self._keeper is not None:
            with suppress(ChildProcessError):
                os.waitpid(self._keeper, 0)

    def _receive(self) -> None:
        """Takes what has arrived. The log is whole by the time that the keeper hangs up."""
        if wait([self._channel], 0):
            data = b""
            with suppress(ConnectionError):
                data = self._channel.recv(2**20)
            self._reports += data
            if not data:
                self._channel.close()
        while not self._log.closed and wait([self._log.fileno()], 0):
            self._output += (data := self._log.read(2**16))
            if not data:
                self._log.close()


def first_to_end(children: Collection[Child[T]]) -> Child[T]:
    while all(child._channel.fileno() >= 0 for child in children):
        logs = [child._log.fileno() for child in children if not child._log.closed]
        wait([*logs, *(child._channel for child in children)])
        for child in children:
            child._receive()
    return next(child for child in children if child._channel.fileno() < 0)


class _ForkServer:
    """The caller's side of the server, which starts with the first job and again if it dies."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def submit(self, channel: socket.socket, log: int) -> None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start(log)
            with suppress(ConnectionError):  # The job then ends without a report.
                socket.send_fds(self._requests, [b"j"], [channel.fileno(), log])

    def stop(self) -> None:
        if self._process is not None:
            self._requests.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def disown(self) -> None:
        """In a forked process, where polling finds that the server is not its child."""
        self._lock = threading.Lock()
        if self._process is not None:
            self._process.poll()

    def _start(self, log: int) -> None:
        self.stop()
        self._requests, far_end = _socket_pair()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVER, *map(str, sys.path)],
                stdin=far_end.fileno(),
                stdout=log,
                stderr=log,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy then starts no thread.
            )


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end and the far one. They block, whatever `socket.setdefaulttimeout` says."""
    ours, theirs = socket.socketpair()
    _not_inherited.add(ours)
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _after_fork() -> None:
    for each in _not_inherited:
        each.close()
    _server.disown()


_server = _ForkServer()
atexit.register(_server.stop)
os.register_at_fork(after_in_child=_after_fork)


def _in_this_setting(job: Callable[[], T]) -> Callable[[], T]:
    """The server has the folder, the environment and the import path of an earlier time."""
    folder = os.curdir
    with suppress(FileNotFoundError):
        folder = os.getcwd()
    return partial(_run_in, folder, dict(os.environ), sys.path, pickle.dumps(job))


def _run_in(folder: str, environment: dict[str, str], path: list[str], job: bytes) -> Any:
    with suppress(OSError):
        os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    return pickle.loads(job)()


def _serve() -> None:
    # Ctrl-C reaches every process of a terminal's group, and what it means is up to the caller.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # Or each worker's collector would copy every page.
    requests = socket.socket(fileno=os.dup(0))
    _not_inherited.add(requests)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    signal.signal(signal.SIGCHLD, _reap)
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        with socket.socket(fileno=descriptors[0]) as channel, io.FileIO(descriptors[1], "w") as log:
            try:
                _fork(partial(_keep_request, channel, log.fileno()), log.fileno())
            except OSError as error:
                log.write(_describe(error).encode())
    os._exit(0)


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork(task: Callable[[], None], log: int) -> int:
    """The new process's id. Whatever keeps `task` from finishing is the last line of the log."""
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    try:
        task()
    except Exception as error:
        os.write(log, f"{_describe(error)}\n".encode(errors="backslashreplace"))
    finally:
        os._exit(0)


def _keep_request(channel: socket.socket, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    with channel.makefile("rb") as request:
        job = pickle.load(request)
    _keep(job, channel, log)


def _keep(job: Callable[[], object], channel: socket.socket, log: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ended, alive = _socket_pair()
    with alive:
        worker = _fork(partial(_work, job, channel, alive, log), log)
    if ended not in wait([channel, ended]):
        os.kill(worker, signal.SIGTERM)
        if not wait([ended], _GRACE_SECONDS):
            os.kill(worker, signal.SIGKILL)
    if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        os.write(log, f"\n{ending}\n".encode())
    channel.shutdown(socket.SHUT_RDWR)


class _Stopped(BaseException):
    """Unwinds a worker, which so ends `ptxas` and removes its temporary files."""


def _work(
    job: Callable[[], object], channel: socket.socket, alive: socket.socket, log: int
) -> None:
    def stop(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Stopped

    global _reports
    _reports = channel
    _not_inherited.update((channel, alive))
    signal.signal(signal.SIGTERM, stop)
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
    except _Stopped:
        _report("raised", signal.strsignal(signal.SIGTERM))
    with suppress(OSError):  # A job that cares has flushed already.
        sys.stderr.flush()
        sys.stdout.flush()


def _report(kind: str, value: object) -> None:
    if _reports is not None:
        _reports.sendall(pickle.dumps((kind, value)))


def _unpickled(reports: bytearray) -> Iterator[tuple[str, Any]]:
    stream = io.BytesIO(reports)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


def _describe(error: Exception) -> str:
    if os.environ.get("GEMMC_TRACEBACK"):
        return "\n" + traceback.format_exc().rstrip()
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    if _NO_MEMORY.search(summary):
        return f"{_OUT_OF_MEMORY} ({summary.removesuffix(':')})"
    if isinstance(error, OSError):
        return summary
    return f"{summary} (malformed IR, or a bug in gemmc; GEMMC_TRACEBACK=1 shows where)"


def _cause_of_death(output: str) -> str:
    """The keeper's line on how the worker ended comes last."""
    if _NO_MEMORY.search(output):
        return _OUT_OF_MEMORY
    if found := re.search(r"Assertion .*failed|LLVM ERROR: .*", output):
        return found[0][:300]
    *earlier, ending = [line[:300] for line in output.splitlines() if line] or ["it was killed"]
    if ending == signal.strsignal(signal.SIGKILL):
        return f"{ending}, most likely because the system ran {_OUT_OF_MEMORY}"
    return f"{ending} ({earlier[-1].removeprefix('error: ')})" if earlier else ending


def run_all(jobs: Sequence[Callable[[], T]], activity: str) -> list[T | Error]:
    """Spreads jobs over processes, as MLIR holds the GIL. No job outlasts an interrupt."""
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
