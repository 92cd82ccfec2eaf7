"""What is measured, behind one interface: a kernel of ours, or cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import numpy as np

from gemmc.dialect.analysis.signature import signature_of
from gemmc.runtime import Kernel
from gemmc.runtime.devices.driver import call
from gemmc.runtime.format.description import Program
from gemmc.runtime.timing import Stopwatch
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.problems import Subject, function_of
from gemmc.tools.profile.run import cublas
from gemmc.tools.profile.run.data import Data


class Contender(Protocol):
    """`problems` has one entry, unless they are a group."""

    def compute(self, problems: Sequence[Data]) -> None:
        """On host arrays, whose results it fills."""

    def launch(self, problems: Sequence[Data], stream: int) -> None:
        """On a stopwatch's copies."""


class Ours:
    def __init__(self, program: Program, max_sms: int | None, launches_early: bool) -> None:
        self._kernel = Kernel(program if launches_early else _in_turn(program), max_sms=max_sms)

    def compute(self, problems: Sequence[Data]) -> None:
        self.launch(problems, None)

    def launch(self, problems: Sequence[Data], stream: int | None) -> None:
        (data,) = problems
        self._kernel.run(data.arguments, data.results, stream)


class OursGrouped(Ours):
    """A grouped launch allocates its own results."""

    def compute(self, problems: Sequence[Data]) -> None:
        results = self._kernel.grouped([data.arguments for data in problems])
        for data, result in zip(problems, results, strict=True):
            data.results[0][...] = result

    def launch(self, problems: Sequence[Data], stream: int | None) -> None:
        # Each copy holds on to its results, so that they rotate as its arguments do.
        for data in problems:
            data.results.clear()
        results = self._kernel.grouped([data.arguments for data in problems], stream=stream)
        for data, result in zip(problems, results, strict=True):
            data.results.append(result)


def _in_turn(program: Program) -> Program:
    """Without programmatic dependent launch."""
    variants = tuple(
        replace(variant, launches=tuple(replace(each, early=False) for each in variant.launches))
        for variant in program.variants
    )
    return replace(program, variants=variants)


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
