"""Reads pass flags and `--pass-pipeline` text, and runs our passes and upstream ones alike."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.passmanager import PassManager

from gemmc.dialect.ir.limits import MAX_NESTING_DEPTH
from gemmc.dialect.printing import Printer
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.isolation import announce
from gemmc.frontend.compile.parsing import Diagnostic, did_you_mean
from gemmc.passes.linalg.convert_linalg import AUTO, NEVER, ConvertLinalg
from gemmc.passes.linalg.remarks import Remark
from gemmc.passes.pipeline import PIPELINE
from gemmc.passes.utils.base import Pass
from gemmc.runtime.errors import Error

MODULE = "builtin.module"
PASSES: dict[str, type[Pass]] = {ConvertLinalg.name: ConvertLinalg}
PASSES |= {kind.name: kind for kind in PIPELINE}
# The bindings cannot list MLIR's registry, so help and hints know only the usual ones.
COMMON_UPSTREAM = (
    "canonicalize",
    "cse",
    "inline",
    "loop-invariant-code-motion",
    "sccp",
    "strip-debuginfo",
    "symbol-dce",
)
_OPTION = re.compile(r"""\s*([\w-]+)(?:=("[^"]*"|'[^']*'|\{[^}]*\}|\S*))?\s*""")


@dataclass(frozen=True)
class PassStep:
    """One pass. `anchors` are the ops that it is nested under, inside the top module."""

    name: str
    action: Pass | PassManager
    anchors: tuple[str, ...] = ()

    def run(self, module: ir.Operation) -> list[Remark]:
        if isinstance(self.action, PassManager):
            self.action.run(module)
            return []
        # Ours visit a module's functions themselves, so a last `func.func` needs no descent.
        modules = [module]
        for _ in range(self.anchors.count(MODULE)):
            children = (op.operation for outer in modules for op in outer.regions[0].blocks[0])
            modules = [op for op in children if op.name == MODULE]
        if isinstance(self.action, ConvertLinalg):
            return [remark for each in modules for remark in self.action.convert(each)]
        for each in modules:
            self.action.run(each)
        return []


def whole_pipeline() -> list[PassStep]:
    return [PassStep(kind.name, kind()) for kind in PIPELINE]


def through_import(
    steps: list[PassStep], needs_kernel: bool
) -> tuple[list[PassStep], list[PassStep]]:
    """For input in linalg: the steps up to the one that makes it a problem, and the rest.

    The import is added where what follows needs it, and may not outline if that is a kernel.
    """
    ours = (place for place, step in enumerate(steps) if isinstance(step.action, Pass))
    place = next(ours, len(steps))
    before, rest = steps[:place], steps[place:]
    if rest and isinstance(rest[0].action, ConvertLinalg):
        step, *rest = rest
    elif needs_kernel or rest:
        step = PassStep(ConvertLinalg.name, ConvertLinalg())
    else:
        return steps, []
    if step.action == ConvertLinalg(AUTO) and needs_kernel:
        step = dataclasses.replace(step, action=ConvertLinalg(NEVER))
    return [*before, step], rest


def step_from_flag(flag: str, context: ir.Context, tool_flags: list[str]) -> PassStep:
    """`name` or `name=options`. As in mlir-opt, the pass nests under the op that it needs."""
    name, _, options = flag.partition("=")
    if name not in PASSES and not _is_upstream(name, context):
        known = [f"--{known}" for known in (*PASSES, *COMMON_UPSTREAM)] + tool_flags
        raise Error(f"unknown pass or option '--{name}'{did_you_mean(f'--{name}', known)}")
    try:
        return _step(name, options, (), context)
    except Error as error:
        needed = re.search(r"restricted to '([\w.]+)'", str(error))
        if not needed:
            raise
        return _step(name, options, (needed[1],), context)


def steps_from_text(text: str, context: ir.Context) -> list[PassStep]:
    """Reads `builtin.module(a{x=1},func.func(b))`."""
    outer = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", text, re.DOTALL)
    if not outer:
        raise Error(f"a pass pipeline has the form '{MODULE}(pass,...)'; got '{text}'")
    return list(_nested_steps(outer[1], (), context))


def _nested_steps(text: str, anchors: tuple[str, ...], context: ir.Context) -> Iterator[PassStep]:
    for element in _split_at_commas(text) if text.strip() else ():
        if nest := re.fullmatch(r"([\w.]+)\s*\((.*)\)", element, re.DOTALL):
            yield from _nested_steps(nest[2], (*anchors, nest[1]), context)
        elif leaf := re.fullmatch(r"([\w-]+)\s*(?:\{(.*)\})?", element, re.DOTALL):
            if leaf[1] not in PASSES and not _is_upstream(leaf[1], context):
                hint = did_you_mean(leaf[1], [*PASSES, *COMMON_UPSTREAM])
                raise Error(f"unknown pass '{leaf[1]}' in the pass pipeline{hint}")
            yield _step(leaf[1], leaf[2] or "", anchors, context)
        else:
            raise Error(
                "expected 'pass', 'pass{option=value}' or 'op(...)' in the pass pipeline; "
                f"got '{element}'"
            )


def _split_at_commas(text: str) -> list[str]:
    elements, depth = [""], 0
    for character in text:
        depth += (character in "({") - (character in ")}")
        if not 0 <= depth <= MAX_NESTING_DEPTH:
            break
        if character == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += character
    if depth:
        raise Error(f"the pass pipeline's brackets do not match, or nest too deep: '{text[:200]}'")
    return [element.strip() for element in elements]


def _is_upstream(name: str, context: ir.Context) -> bool:
    try:
        PassManager.parse(f"any({name})", context)
    except ValueError as error:
        return "does not refer to a registered pass" not in str(error)
    return True


def _step(name: str, options: str, anchors: tuple[str, ...], context: ir.Context) -> PassStep:
    if name in PASSES:
        modules = anchors[:-1] if anchors[-1:] == ("func.func",) else anchors
        if stray := [anchor for anchor in modules if anchor != MODULE]:
            raise Error(f"pass '{name}' runs under {MODULE} or func.func, not {stray[0]}")
        return PassStep(name, _instantiate(PASSES[name], options), anchors)
    text = f"{name}{{{options}}}" if options else name
    for anchor in reversed((MODULE, *anchors)):
        text = f"{anchor}({text})"
    try:
        return PassStep(name, PassManager.parse(text, context), anchors)
    except ValueError as error:
        reason = str(error).strip().partition("\n")[0].removeprefix("<Pass-Options-Parser>: ")
        raise Error(f"pass '{name}': {reason}") from None


def _instantiate(kind: type[Pass], text: str) -> Pass:
    fields = _options_of(kind)
    values: dict[str, Any] = {}
    if _OPTION.sub("", text).strip():
        raise Error(f"pass '{kind.name}' takes options as name=value; got '{text}'")
    for option in _OPTION.finditer(text):
        name, value = option[1].replace("_", "-"), (option[2] or "").strip("\"'{}")
        if name not in fields:
            known = ", ".join(fields) or "none"
            raise Error(f"pass '{kind.name}' has no option '{name}'; its options: {known}")
        wanted = _type_name(fields[name])
        if wanted == "bool" and value.lower() in ("", "true", "1", "false", "0"):
            values[fields[name].name] = value.lower() not in ("false", "0")
        elif wanted == "int" and re.fullmatch(r"-?[0-9]{1,18}", value):
            values[fields[name].name] = int(value)
        elif wanted == "string" and value:
            values[fields[name].name] = value
        else:
            raise Error(f"option '{name}' of pass '{kind.name}' takes <{wanted}>; got '{value}'")
    return kind(**values)


def _options_of(kind: type[Pass]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind)}


def _type_name(field: dataclasses.Field[Any]) -> str:
    found = re.search(r"\b(bool|int)\b", str(field.type))
    return found[1] if found else "string"


def describe_passes() -> str:
    """Our passes and their options, for `--help`."""
    lines = ["passes, in the pipeline's order (options: --pass='option=value ...'):"]
    for name, kind in PASSES.items():
        lines.append(_help_row(f"  --{name}", (inspect.getdoc(kind) or "").partition("\n")[0]))
        for option, field in _options_of(kind).items():
            usage = f"      {option}=<{_type_name(field)}>"
            lines.append(_help_row(usage, field.metadata.get("help", "")))
    upstream = "Every upstream MLIR pass is a flag too: --" + ", --".join(COMMON_UPSTREAM) + ", ..."
    return "\n".join([*lines, "", textwrap.fill(upstream, 100, break_on_hyphens=False)])


def _help_row(usage: str, summary: str) -> str:
    return textwrap.fill(summary, 100, initial_indent=f"{usage:<33} ", subsequent_indent=" " * 34)


@dataclass
class PassRunner:
    """Runs passes one at a time: verifies after each, and prints the IR and times on request."""

    input_name: str
    report: Callable[[Diagnostic], None]
    printer: Printer
    print_before: bool = False
    print_after: bool = False
    seconds: defaultdict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))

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
