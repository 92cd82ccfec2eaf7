"""gemm-opt parses and verifies MLIR, runs passes on it, and prints it or compiles it."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

from mlir import ir

from gemmc.dialect.context import create_context
from gemmc.dialect.ir.definition import irdl_text
from gemmc.dialect.ir.diagnostics import LocatedError, MLIRError, position_of
from gemmc.dialect.printing import Printer
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.compiler import compile_for_any_alignment, configure
from gemmc.frontend.compile.importing import with_callers_shapes
from gemmc.frontend.compile.parsing import (
    DiagnosedError,
    Diagnostic,
    Source,
    decode,
    diagnostics_of,
    parse_module,
    read_file,
)
from gemmc.lowering.emit.program import build_program, emit_ptx
from gemmc.passes.linalg.convert_linalg import has_linalg
from gemmc.runtime import Kernel
from gemmc.runtime.c_header import c_header
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program
from gemmc.runtime.support.files import write_atomically
from gemmc.tools.command_line import Parser, given_sizes, input_name, run_tool
from gemmc.tools.opt import pass_pipeline
from gemmc.tools.opt.expectations import unmet_expectations
from gemmc.tools.opt.pass_pipeline import PassRunner

SPLIT_MARKER = "// -----"
BINARY_FORMATS = ("cubin", "kernel")
# Those that hold exactly one kernel, and are no IR.
KERNEL_FORMATS = (*BINARY_FORMATS, "c")
LONGEST_QUOTED_LINE = 200

_SWITCHES = {
    "--split-input-file": f"treat each part between '{SPLIT_MARKER}' lines as its own input",
    "--verify-diagnostics": "check the errors against the input's expected-error comments",
    "--allow-unregistered-dialect": "accept ops of unknown dialects",
    "--plain": "print values as numbers and each op on one line, as mlir-opt does",
    "--mlir-print-ir-before-all": "print the IR to standard error before each pass",
    "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "--mlir-print-op-generic": "print every op in generic form",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-local-scope": "print attributes and locations in place, not as aliases",
    "--mlir-timing": "print each pass's time to standard error",
    "--mlir-disable-threading": "run on one thread, as gemm-opt always does",
    "--print-irdl": "print the dialect's IRDL, which mlir-opt takes as --irdl-file, and stop",
}


def main() -> int:
    return run_tool("gemm-opt", run)


def run(words: list[str]) -> int:
    parser = _parser()
    options, pass_flags = parser.parse_with_rest(words)
    if options.print_irdl:
        _write(options.output, irdl_text().encode())
        return 0
    _check_options(options, pass_flags)
    context = create_context()
    context.allow_unregistered_dialects = options.allow_unregistered_dialect
    if options.pass_pipeline is not None:
        steps = pass_pipeline.steps_from_text(options.pass_pipeline, context)
    else:
        steps = [pass_pipeline.step_from_flag(flag, context, parser.flags) for flag in pass_flags]

    source = decode(read_file(options.input), input_name(options.input))
    job = _Job(options, source, context, steps)
    outputs, failed = [], False
    for part in _split(source) if options.split_input_file else [source]:
        output, diagnostics = job.process(part)
        if options.verify_diagnostics:
            diagnostics = unmet_expectations(part, diagnostics)
        for diagnostic in diagnostics:
            print(_quote(diagnostic, source), file=sys.stderr)
        failed |= any(diagnostic.severity == "error" for diagnostic in diagnostics)
        outputs.append(output)
    # The parts that passed are still worth seeing, but a file is whole or absent.
    if not failed or options.output == "-":
        _write(options.output, f"{SPLIT_MARKER}\n".encode().join(outputs))
    if options.mlir_timing:
        print(job.runner.timing_report(), file=sys.stderr)
    return int(failed)


def _parser() -> Parser:
    parser = Parser(
        prog="gemm-opt",
        usage="%(prog)s [options] [passes] [input]",
        description=__doc__,
        epilog=pass_pipeline.describe_passes(),
    )
    parser.add_argument("input", nargs="?", default="-", help="by default, standard input")
    parser.add_argument("-o", "--output", default="-", help="by default, standard output")
    parser.add_argument(
        "--emit",
        choices=("mlir", "nvvm", "ptx", *KERNEL_FORMATS),
        default="mlir",
        help="all but mlir run the rest of the pipeline",
    )
    parser.add_argument("--name", help="of a C header's functions; by default, the function's")
    parser.add_argument(
        "--pass-pipeline", metavar="TEXT", help="passes, as 'builtin.module(a{option=value},b)'"
    )
    for flag, summary in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=summary)
    parser.add_problem_options("the size of {} to tune for")
    return parser


def _check_options(options: argparse.Namespace, pass_flags: list[str]) -> None:
    if options.pass_pipeline is not None and pass_flags:
        raise Error(f"--pass-pipeline cannot be mixed with pass flags such as '--{pass_flags[0]}'")
    if options.emit in KERNEL_FORMATS and options.split_input_file:
        raise Error(f"--emit={options.emit} writes one kernel; drop --split-input-file")
    if options.name is not None and options.emit != "c":
        raise Error("--name names a C header's functions, and needs --emit=c")
    if options.emit in BINARY_FORMATS and options.output == "-" and sys.stdout.isatty():
        raise Error(f"--emit={options.emit} is binary and not for a terminal; use -o FILE")


def _write(path: str, data: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(data)
    else:
        write_atomically(path, data)


def _split(source: Source) -> Iterator[Source]:
    """Blank lines before each part keep its line numbers those of the file."""
    lines_before = 0
    for text in re.split(rf"^[ \t]*{SPLIT_MARKER}[ \t]*$", source.text, flags=re.MULTILINE):
        yield Source(source.name, "\n" * lines_before + text)
        lines_before += text.count("\n")


def _quote(diagnostic: Diagnostic, source: Source) -> str:
    """The diagnostic, then the line that it points at."""
    if diagnostic.position is None:
        return f"{source.name}: {diagnostic}"
    name, number, column = diagnostic.position
    line = source.line(number).replace("\t", " ") if name == source.name else ""
    if not line.strip() or max(len(line), column) > LONGEST_QUOTED_LINE:
        return str(diagnostic)
    return f"{diagnostic}\n{line}\n{'^':>{column}}"


class _Job:
    """What the options ask to be done to each input."""

    def __init__(
        self,
        options: argparse.Namespace,
        source: Source,
        context: ir.Context,
        steps: list[pass_pipeline.PassStep],
    ) -> None:
        self.options = options
        self.context = context
        self.steps = steps
        self.reported: list[Diagnostic] = []
        printer = Printer(
            plain=options.plain,
            generic=options.mlir_print_op_generic,
            debug_info=options.mlir_print_debuginfo,
            local_scope=options.mlir_print_local_scope,
            sources={source.name: source.text.split("\n")},
        )
        dumps = options.mlir_print_ir_before_all, options.mlir_print_ir_after_all
        self.runner = PassRunner(source.name, self.reported.append, printer, *dumps)

    def process(self, source: Source) -> tuple[bytes, list[Diagnostic]]:
        """The output, which is empty after an error, and everything reported on the way."""
        reported = self.reported
        reported.clear()

        def record(diagnostic: ir.Diagnostic) -> bool:
            severity = diagnostic.severity.name.lower()
            position = position_of(diagnostic.location)
            reported.append(Diagnostic(position, diagnostic.message, severity))
            return True

        handler: Any = self.context.attach_diagnostic_handler(record)
        with self.context, handler:
            try:
                return self._transform(source), reported
            except DiagnosedError as error:
                reported += error.diagnostics
            except LocatedError as error:
                reported.append(Diagnostic(error.position, error.message))
            except Error as error:
                reported.append(Diagnostic(None, str(error)))
            except MLIRError as error:
                reported += diagnostics_of(error, source.name) or [Diagnostic(None, error.message)]
        return b"", reported

    def _transform(self, source: Source) -> bytes:
        options = self.options
        with self.runner.timed("Parser", "parsing"):
            module = parse_module(source, self.context)
        steps = self.steps
        if has_linalg(module.operation):
            importing, steps = pass_pipeline.through_import(steps, options.emit != "mlir")
            self.runner.run(importing, module)
        if options.target or options.config or given_sizes(options):
            sizes = given_sizes(options)
            configure(module, target=options.target, sizes=sizes, preset=options.config)
            verify(module.operation)
        self.runner.run(steps, module)
        if options.emit in KERNEL_FORMATS:
            return self._kernel(module)
        if options.emit != "mlir":
            self.runner.run(pass_pipeline.whole_pipeline(), module, implied=True)
        with self.runner.timed("Output", f"emitting {options.emit}"):
            if options.emit == "ptx":
                return emit_ptx(module.operation).encode()
            return self.runner.printer.text_of(module.operation).encode()

    def _kernel(self, module: ir.Module) -> bytes:
        if self.options.emit != "cubin":
            kernel = Kernel(with_callers_shapes(compile_for_any_alignment(module, self._compile)))
            if self.options.emit == "c":
                return c_header(kernel, name=self.options.name).encode()
            return kernel.to_bytes()
        variant = self._compile(module).variants[0]
        cubin = variant.cubin
        if variant.further:
            raise Error("--emit=cubin writes one kernel, and this is several; use --emit=kernel")
        if cubin is None:
            raise Error("--emit=cubin needs ptxas: pip install nvidia-cuda-nvcc")
        return cubin

    def _compile(self, module: ir.Module) -> Program:
        text = str(module)
        self.runner.run(pass_pipeline.whole_pipeline(), module, implied=True)
        with self.runner.timed("Output", "generating code"):
            return build_program(module.operation, text)


if __name__ == "__main__":
    sys.exit(main())
