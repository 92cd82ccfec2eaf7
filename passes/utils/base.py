"""What every pass is. Its name is its flag, and one with options has them as dataclass fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from mlir import ir

from gemmc.dialect.ir.diagnostics import errors_at
from gemmc.passes.utils.kernel_queries import mainloops_of


@dataclass(frozen=True)
class Pass:
    """A pass leaves alone a function that it has nothing to do on, so it can safely run again."""

    name: ClassVar[str]

    def run(self, module: ir.Operation) -> None:
        for op in list(module.regions[0].blocks[0]):
            if op.operation.name == "func.func" and len(op.regions[0].blocks):
                with op.context, op.location, errors_at(op.location):
                    self.run_on_function(op)

    def run_on_function(self, function: ir.OpView) -> None:
        raise NotImplementedError


class MainloopPass(Pass):
    """A pass that rewrites each mainloop of a function by itself."""

    def run_on_function(self, function: ir.OpView) -> None:
        for mainloop in mainloops_of(function):
            self.run_on_mainloop(mainloop, function)

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        raise NotImplementedError
