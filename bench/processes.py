"""All work happens in forked children. The parent never starts CUDA, so it can always fork more."""

from __future__ import annotations

import importlib
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_FORK = multiprocessing.get_context("fork")
_TIMEOUT_SECONDS = 60
# A peer's layer of experts is a dozen kernels, each of which its own compiler takes seconds over.
_SHARED_TIMEOUT_SECONDS = 240


class JobError(Exception):
    pass


class Worker:
    """Runs jobs in one child, and replaces it after a failure that may have broken CUDA."""

    def __init__(self) -> None:
        self._start()

    def run(self, job: Callable[[], T]) -> T:
        self.submit(job)
        result: T = self.result()
        return result

    def submit(self, job: Callable[[], Any]) -> None:
        self._pipe.send(job)

    def result(self) -> Any:
        try:
            answered = self._pipe.poll(_TIMEOUT_SECONDS)
            outcome, value = self._pipe.recv() if answered else ("broken", "it did not finish")
        except EOFError:
            outcome, value = "broken", "its process crashed"
        if outcome == "broken":
            self.close()
            self._start()
        if outcome != "done":
            raise JobError(value)
        return value

    def fileno(self) -> int:
        """It is readable once the job has ended."""
        return self._pipe.fileno()

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        self._pipe.close()

    def _start(self) -> None:
        self._pipe, far_end = _FORK.Pipe()
        self._child = _FORK.Process(target=_serve, args=(far_end, self._pipe), daemon=True)
        self._child.start()
        far_end.close()


def _serve(pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # So that the parent's death ends the wait for a job.
    while True:
        job = pipe.recv()
        try:
            pipe.send(("done", job()))
        except Exception as error:
            pipe.send(("failed" if _cuda_works() else "broken", f"{type(error).__name__}: {error}"))


def _cuda_works() -> bool:
    """A kernel's fault makes every later call in its process fail."""
    try:
        torch.cuda.synchronize()
    except Exception:
        return False
    return True


def prepare_to_fork() -> None:
    # Unlike `is_available`, this does not start CUDA.
    if not torch.cuda.device_count():
        raise SystemExit("error: the benchmarks need a GPU and a CUDA build of PyTorch")
    importlib.import_module("gemmc.passes.pipeline")  # Once, rather than in every child.


def run_rows(
    rows: Iterable[T],
    label: Callable[[T], str],
    check: Callable[[T], str | None],
    heading: str,
    *questions: Callable[[T], str],
) -> None:
    """Gives each row a worker. All `check` at once, and then they take turns at each question.

    Every answer is printed. A row that fails is asked no more, and ends the program in an error.
    """

    def has_answered(row: T) -> bool:
        try:
            answer = workers[row].result()
        except JobError as error:
            print(f"{label(row)} failed: {error}", flush=True)
            return False
        if answer:
            print(answer, flush=True)
        return True

    with ExitStack() as stack:
        workers = {row: stack.enter_context(closing(Worker())) for row in rows}
        for row, worker in workers.items():
            worker.submit(partial(check, row))
        ready = list(filter(has_answered, workers))
        print(heading)
        for question in questions:
            for row in list(ready):
                workers[row].submit(partial(question, row))
                if not has_answered(row):
                    ready.remove(row)
    if failures := len(workers) - len(ready):
        raise SystemExit(f"error: {failures} of the rows failed")


def share_out(
    jobs: Sequence[Callable[[], object]], loads: Sequence[float], workers: Sequence[Worker]
) -> list[Worker]:
    """Gives each job to a worker that is idle, and returns who had which. Errors are dropped.

    Jobs run together only while their loads add up to at most 1, so a light one may overtake.
    """
    waiting, idle = dict(enumerate(loads)), list(workers)
    owners: dict[int, Worker] = {}
    busy: dict[Any, float] = {}
    while waiting or busy:
        for index, load in list(waiting.items()):
            if idle and (not busy or sum(busy.values()) + load <= 1):
                owners[index] = worker = idle.pop()
                worker.submit(jobs[index])
                busy[worker] = waiting.pop(index)
        done: list[Any] = wait(list(busy), _SHARED_TIMEOUT_SECONDS) or list(busy)[:1]
        for worker in done:
            with suppress(JobError):
                worker.result()
            del busy[worker]
            idle.append(worker)
    return [owners[index] for index in range(len(jobs))]
