"""What every pass is: a frozen dataclass whose name is its flag and whose fields are options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from gemmc.dialect.ir.diagnostics import errors_at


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
