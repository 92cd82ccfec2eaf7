"""Runs passes one at a time: verifies after each, and prints the IR and the times on request."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mlir import ir

from gemmc.dialect.printing import Printer
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.isolation import announce
from gemmc.frontend.compile.parsing import Diagnostic
from gemmc.tools.opt.pass_pipeline import PassStep


@dataclass
class PassRunner:
    input_name: str
    report: Callable[[Diagnostic], None]
    printer: Printer
    print_before: bool = False
    print_after: bool = False
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def run(self, steps: list[PassStep], module: ir.Module, *, implied: bool = False) -> None:
        """`implied` passes are those that `--emit` adds. Only a dump shows what they make."""
        protocol = not implied or self.print_before or self.print_after
        for step in steps:
            if self.print_before:
                self._dump(f"Before {step.name}", module)
            with self.timed(step.name, f"pass '{step.name}'"):
                for remark in step.run(module.operation):
                    self.report(Diagnostic(remark.position, remark.message, "remark"))
            with self.timed("Verifier", f"verifying the result of pass '{step.name}'"):
                module.operation.verify()
                verify(module.operation, protocol=protocol)
            if self.print_after:
                self._dump(f"After {step.name}", module)

    @contextmanager
    def timed(self, row: str, activity: str) -> Iterator[None]:
        announce(f"{self.input_name}: {activity}")
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[row] += time.perf_counter() - start

    def timing_report(self) -> str:
        total = sum(self.seconds.values())
        rule = f"==={'-' * 73}==="
        lines = [rule, "... Execution time report ...".center(79).rstrip(), rule]
        lines += [f"  Total Execution Time: {total:.4f} seconds", ""]
        lines.append("  ----Wall Time----  ----Name----")
        for row, seconds in [*self.seconds.items(), ("Total", total)]:
            lines.append(f"  {seconds:8.4f} ({100 * seconds / total:5.1f}%)  {row}")
        return "\n".join(lines)

    def _dump(self, title: str, module: ir.Module) -> None:
        text = self.printer.text_of(module.operation)
        print(f"// -----// IR Dump {title} //----- //\n{text}", file=sys.stderr)
