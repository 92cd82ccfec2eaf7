"""What is measured, behind one interface: a kernel of ours, or cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import numpy as np

from gemmc.dialect.shapes import signature_of
from gemmc.runtime import Kernel
from gemmc.runtime.description import Program
from gemmc.runtime.devices.driver import call
from gemmc.runtime.timing import Stopwatch
from gemmc.tools.profile import cublas
from gemmc.tools.profile.arguments import GROUPED
from gemmc.tools.profile.data import Data
from gemmc.tools.profile.subjects import Subject, function_of
from gemmc.tools.profile.values import NoKernel


class Contender(Protocol):
    """`problems` has one entry, unless they are a group."""

    def compute(self, problems: Sequence[Data]) -> None:
        """On host arrays, whose results it fills."""

    def launch(self, problems: Sequence[Data], stream: int) -> None:
        """On a stopwatch's copies."""


class Ours:
    def __init__(
        self, subject: Subject, program: Program, max_sms: int | None, early: bool
    ) -> None:
        variants = tuple(
            replace(
                each, launches=tuple(replace(x, early=x.early and early) for x in each.launches)
            )
            for each in program.variants
        )
        self._kernel = Kernel(replace(program, variants=variants), max_sms=max_sms)
        self._is_grouped = subject.operation == GROUPED

    def compute(self, problems: Sequence[Data]) -> None:
        self.launch(problems, None)

    def launch(self, problems: Sequence[Data], stream: int | None) -> None:
        if self._is_grouped:
            raise NoKernel("grouped")
        else:
            self._kernel.run(problems[0].arguments, problems[0].results, stream)


class Cublas:
    """A group is one launch for each of its problems."""

    def __init__(self, subject: Subject, watch: Stopwatch, cleanup: ExitStack) -> None:
        if subject.is_users:
            raise NoKernel("it cannot run a function of the user's")
        numbers = subject.source.numbers
        self._plans = {}
        for sizes in dict.fromkeys(subject.shapes):
            plan = cublas.Matmul(
                subject.product, sizes, numbers.get("alpha", 1), numbers.get("beta", 0)
            )
            cleanup.callback(plan.close)
            self._plans[sizes] = plan
        names = [each.name for each in signature_of(function_of(subject.mlir)).arguments]
        self._addend = names.index("c") if "c" in names else None
        self._watch = watch
        (self._workspace,) = watch.copy([np.zeros(cublas.WORKSPACE_BYTES, np.uint8)])

    def compute(self, problems: Sequence[Data]) -> None:
        watch = self._watch
        for data in problems:
            copy = on_device(watch, data)
            self.launch([copy], watch.stream)
            call("cuStreamSynchronize", watch.stream)
            (result,) = data.results
            call("cuMemcpyDtoH", result.ctypes.data, copy.results[0].address, result.nbytes)

    def launch(self, problems: Sequence[Data], stream: int) -> None:
        for sizes, arguments, (d,) in problems:
            c = d if self._addend is None else arguments[self._addend]
            addresses = [view.address for view in (*arguments[:2], c, d)]
            self._plans[sizes].launch(addresses, self._workspace.address, stream)


def on_device(watch: Stopwatch, data: Data) -> Data:
    return Data(data.sizes, watch.copy(data.arguments), watch.copy(data.results))
