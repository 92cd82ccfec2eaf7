"""The device, and the child process that alone talks to it.

A kernel's fault ruins CUDA in its process, and one that hangs cannot be interrupted there. So the
profiler's own process never starts CUDA: it keeps the reports, and replaces the child.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, NoReturn, TypeVar

from gemmc.dialect.hardware.targets import Target
from gemmc.frontend.compile.isolation import Child
from gemmc.runtime import device_for
from gemmc.runtime.card import Card
from gemmc.runtime.devices.default_target import Choice, default_for

T = TypeVar("T")


class DeviceInfo(NamedTuple):
    """The simulator has no card. `notice` says why the target is not the GPU's own."""

    name: str
    target: str
    card: Card | None = None
    notice: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.card is not None

    def card_for(self, target: Target) -> Card | None:
        """Code for another architecture is planned for a typical card of that one."""
        return self.card if target.name == self.target else None

    def roofline_seconds(self, target: Target, atom: str, flops: int, moved: int) -> float | None:
        """The least time that the instruction's peak rate and the memory's allow."""
        card = self.card
        if not (card and card.hertz and card.dram_bytes_per_second):
            return None
        peak = 2 * dict(target.mma_rates)[atom] * card.sms * card.hertz
        return max(flops / peak, moved / card.dram_bytes_per_second)


def describe_device(named: str = "") -> DeviceInfo:
    """A user who has `named` a target does not wait for a check of the GPU."""
    device = device_for([])
    if named or device.card is None:
        choice = Choice(named if named in device.targets else device.targets[0])
    else:
        choice = default_for(0)
    return DeviceInfo(device.name, choice.target, device.card, choice.notice)


class Worker:
    """Runs functions in a child. Any failure ends that child, and the next call starts another."""

    def __init__(self) -> None:
        self._child: Child[NoReturn] | None = None

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        if self._child is None:
            self._pipe, far_end = Pipe()
            with far_end:
                self._child = Child(partial(_serve, far_end), "its process", fork=True)
        try:
            self._pipe.send((function, arguments))
            result: T = self._pipe.recv()
            return result
        except (EOFError, OSError):
            with closing(self):
                self._child.result()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._pipe.close()
            self._child = None


def _serve(pipe: Connection) -> NoReturn:
    # The log is read only at the end, and CUDA's libraries can be told to write without limit.
    os.dup2(sys.stderr.fileno(), 2)
    sys.stderr = io.StringIO()  # The screen is the parent's, which has a progress bar on it.
    while True:
        function, arguments = pipe.recv()
        pipe.send(function(*arguments))
