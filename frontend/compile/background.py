"""Compiles kernels before a call needs them, while the program gets on with its work.

That only saves time. A call takes the same kernel whether or not it is ready, and waits for it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress

from gemmc.frontend.compile.isolation import worker_limit
from gemmc.runtime.errors import Error

Task = Callable[[], object]


class Background:
    """Runs each task once, on threads that wait for child processes. Urgent ones go first.

    The others take at most half of the cores, since a server is answering requests beside them.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._urgent: dict[Hashable, Task] = {}
        self._later: dict[Hashable, Task] = {}
        self._running: set[Hashable] = set()

    def submit(self, tasks: dict[Hashable, Task], is_urgent: bool = False) -> None:
        with self._changed:
            for key, task in tasks.items():
                if key not in self._running and key not in self._urgent:
                    self._later.pop(key, None)
                    (self._urgent if is_urgent else self._later)[key] = task
            self._start_some()

    def take_over(self, key: Hashable) -> None:
        """Waits for the task if it runs, and else drops it, as the caller is about to do it."""
        with self._changed:
            self._urgent.pop(key, None)
            self._later.pop(key, None)
            self._changed.wait_for(lambda: key not in self._running)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)

    def _start_some(self) -> None:
        cores = worker_limit()
        for queue, limit in ((self._urgent, cores), (self._later, max(cores // 2, 1))):
            while queue and len(self._running) < limit:
                self._running.add(key := next(iter(queue)))
                # A daemon, or a program would wait for every kernel before it exits.
                threading.Thread(target=self._run, args=(key, queue.pop(key)), daemon=True).start()

    def _run(self, key: Hashable, task: Task) -> None:
        try:
            with suppress(Error):  # The call that needs the kernel reports it.
                task()
        finally:
            with self._changed:
                self._running.remove(key)
                self._start_some()
                self._changed.notify_all()


BACKGROUND = Background()
# A forked process has none of the threads.
os.register_at_fork(after_in_child=BACKGROUND.forget)
