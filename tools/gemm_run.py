"""gemm-run compiles a function, runs it on random data and checks it against NumPy in float64.

It runs on the GPU, or on the simulator where there is none.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import time

from mlir import ir

from gemmc.dialect.analysis.axes import products_of
from gemmc.dialect.analysis.extents import extents_of, parameters_of
from gemmc.dialect.analysis.kernels import needs_cutting
from gemmc.dialect.analysis.operand_chains import operand_chains
from gemmc.dialect.analysis.signature import (
    alignments,
    hinted_sizes,
    parameter_shapes,
    set_hints,
    signature_of,
)
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import TARGET
from gemmc.dialect.plan.workload import K, Sizes
from gemmc.dialect.rules.signature import for_caller
from gemmc.frontend.compile import compiler
from gemmc.frontend.compile.importing import import_linalg
from gemmc.frontend.compile.isolation import announce
from gemmc.frontend.compile.parsing import decode, parse_module, read_file
from gemmc.passes.pipeline import compile_module
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format import kernel_file
from gemmc.tools.check.comparison import Comparison, compare_results
from gemmc.tools.check.random_arguments import dense_alignments, random_arguments, settle_sizes
from gemmc.tools.command_line import Parser, count, format_field, given_sizes, input_name, run_tool

# Quick on the simulator. They all differ, so that a mix-up of axes shows.
DEFAULT_SIZES = {"batch": 2, "m": 128, "n": 192, "k": 96}
# The reference and the comparison each hold a few float64 copies.
HOST_BYTES_PER_ELEMENT = 96


def main() -> int:
    return run_tool("gemm-run", run)


def run(words: list[str]) -> int:
    options = _parser().parse_all(words)
    name = input_name(options.input)
    announce(f"{name}: reading")
    module, saved = _read(options, name)
    function = _only_function(module, name)
    compiler.configure(
        module, target=options.target, sizes=given_sizes(options), preset=options.config
    )
    sizes = _settle_sizes(function, given_sizes(options))
    _check_memory(function, sizes)
    _check_work(function, sizes)

    announce(f"{name}: compiling")
    kernel = _with_own_signature(saved, function) if saved else _compile(module, function, sizes)
    _print_choices(kernel, function, sizes)

    announce(f"{name}: running")
    arguments = random_arguments(function, sizes, options.seed)
    start = time.perf_counter()
    results = kernel(*arguments)
    seconds = time.perf_counter() - start
    _row("ran on", f"{device_for([]).name}, in {seconds:.2f} s with set-up and copies")

    announce(f"{name}: checking")
    results = results if isinstance(results, tuple) else (results,)
    comparisons = compare_results(function, arguments, results, sizes.k)
    for parameter, comparison in zip(kernel.program.signature.results, comparisons, strict=True):
        _row(parameter.name, f"{parameter.dtype}, {_verdict(comparison)}")
    failed = any(comparison.mismatches for comparison in comparisons)
    print("FAIL" if failed else "PASS")
    return int(failed)


def _parser() -> Parser:
    parser = Parser(prog="gemm-run", usage="%(prog)s [options] input", description=__doc__)
    parser.add_argument("input", help="gemm or linalg text, or a kernel file; - is standard input")
    parser.add_argument("--seed", type=count, default=0, help="of the random data")
    defaults = ", ".join(f"{axis}={size}" for axis, size in DEFAULT_SIZES.items())
    parser.add_problem_options("the size of {} to run")
    parser.epilog = f"Sizes that neither an option nor a type gives are {defaults}."
    return parser


def _read(options: argparse.Namespace, name: str) -> tuple[ir.Module, Kernel | None]:
    data = read_file(options.input, kernel_file.MAX_BYTES)
    if not kernel_file.is_kernel_file(data):
        import_linalg(module := parse_module(decode(data, name)))
        return module, None
    if options.target or options.config:
        raise Error(f"{name}: error: the kernel is compiled already; drop --target and --config")
    try:
        kernel = Kernel.from_bytes(data)
    except Error as error:
        raise Error(f"{name}: error: {error}") from None
    if not kernel.mlir:
        raise Error(f"{name}: error: the kernel holds no MLIR to check it against")
    return parse_module(decode(kernel.mlir, f"{name} (its MLIR)")), kernel


def _only_function(module: ir.Module, name: str) -> ir.OpView:
    functions = compiler.problem_functions(module)
    if len(functions) != 1:
        raise Error(
            f"{name}: error: found {len(functions)} functions that hold a product; "
            "gemm-run needs exactly one, as that is what the reference evaluates"
        )
    if needs_cutting(functions[0]):
        raise Error(
            f"{name}: error: the function is several kernels, and gemm-run checks one; "
            "gemm-opt --gemm-cut-kernels prints each as a function"
        )
    if not products_of(functions[0]):
        raise Error(f"{name}: error: the function is a sweep, and gemm-run checks a product")
    return functions[0]


def _settle_sizes(function: ir.OpView, given: dict[str, int]) -> Sizes:
    """A default grows until every step, window and split divides it."""
    extents, defaults = extents_of(function), dict(DEFAULT_SIZES)
    for axis, name in extents.of_axis.items():
        while not all(d.holds(defaults[axis]) for d in extents.divisions if d.extent == name):
            defaults[axis] += 1
    sizes = settle_sizes(function, Sizes(**defaults), given)
    if extents.of_axis[K] not in extents.static:
        # Between two packed operands, K is all that their bytes hold.
        set_hints(function, k=sizes.k + -sizes.k % min(_per_byte(function).values()))
    return hinted_sizes(function)


def _per_byte(function: ir.OpView) -> dict[Value, int]:
    """For the argument behind each operand, how many elements one of its array's holds."""
    chains = (chain for product in products_of(function) for chain in operand_chains(product))
    return {chain.argument.value: DTYPES[chain.dtype].per_byte for chain in chains}


def _check_memory(function: ir.OpView, sizes: Sizes) -> None:
    per_byte, shapes = _per_byte(function), parameter_shapes(function, sizes)
    elements = sum(
        per_byte.get(value, 1) * math.prod(max(size, 1) for size in shape or ())
        for (value, _), shape in zip(parameters_of(function), shapes, strict=True)
    )
    needed = elements * HOST_BYTES_PER_ELEMENT
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise Error(
            f"checking these sizes takes about {needed / 2**30:,.0f} GiB of memory, and this "
            f"machine has {present / 2**30:,.0f}; pass a smaller --m, --n or --k"
        )


def _check_work(function: ir.OpView, sizes: Sizes) -> None:
    """Lets the simulator refuse now, and not after the compile and gigabytes of random data."""
    products = products_of(function)
    count = len(products) * (1 if products[0].grouped_axis else sizes.batch)
    with device_for([]).host_call(count * sizes.m * sizes.n * sizes.k, None):
        pass


def _compile(module: ir.Module, function: ir.OpView, sizes: Sizes) -> Kernel:
    """One variant, for the pitches of dense arrays. It lowers a copy: the reference needs this."""
    if TARGET not in function.attributes:
        compiler.default_target(module, compiler.local_target())
    real = dense_alignments(function, sizes, alignments(function, sizes))
    compiler.set_alignments(function, real)
    return Kernel(compile_module(compiler.copy_of(module)))


def _with_own_signature(kernel: Kernel, function: ir.OpView) -> Kernel:
    """A traced kernel takes its caller's layouts; the reference takes the function's."""
    program = for_caller(kernel.program, signature_of(function))
    return Kernel(program, max_sms=kernel.max_sms)


def _print_choices(kernel: Kernel, function: ir.OpView, sizes: Sizes) -> None:
    axes = [axis for axis in DEFAULT_SIZES if axis in extents_of(function).of_axis]
    print(f"{kernel.name}: " + " ".join(f"{axis}={getattr(sizes, axis)}" for axis in axes))
    variants = kernel.program.variants
    for number, variant in enumerate(variants, 1):
        if len(variants) > 1:
            _row("variant", f"{number} of {len(variants)}")
        _row("target", variant.target)
        for field, value in variant.config.items():
            _row(field, format_field(value))
        for launch in variant.launches:
            shared = f"{launch.shared_bytes / 1024:.1f} KB of shared memory"
            _row("CTA", f"{launch.threads} threads, {shared}")


def _verdict(comparison: Comparison) -> str:
    if not comparison.mismatches:
        return f"largest error {comparison.largest_error:.3g} against float64: within tolerance"
    return (
        f"{comparison.mismatches:,} elements are wrong; the worst, at {list(comparison.worst)}, "
        f"is {comparison.found:.8g} and should be {comparison.expected:.8g}"
    )


def _row(label: str, text: str) -> None:
    print(f"  {label:<9} {text}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
