"""`gemmc.compile`: from MLIR to a kernel."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import is_problem, product_of
from gemmc.dialect.analysis.extents import ALIGN, SHAPE_HINT, parameters_of
from gemmc.dialect.analysis.signature import alignments, hinted_sizes, set_hints
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.hardware.targets import TARGETS, Target, find_target
from gemmc.dialect.ir import attributes
from gemmc.dialect.ir.diagnostics import LocatedError, errors_at
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.function_attrs import CARD, CONFIG, TARGET, preset_of, target_of
from gemmc.dialect.ops.call import caller_in
from gemmc.dialect.plan.config import Preset, parse_preset
from gemmc.dialect.plan.workload import K, N
from gemmc.frontend.compile.isolation import Crash, run_isolated
from gemmc.frontend.compile.parsing import Source, decode, did_you_mean, parse_module
from gemmc.passes.configure.cut_kernels import CutKernels
from gemmc.passes.configure.fold_sums import FoldSums
from gemmc.passes.configure.fuse_heads import FuseHeads
from gemmc.passes.planning import best_candidate
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program


def compile(
    mlir: str | bytes | ir.Module,
    *,
    target: str | None = None,
    config: Mapping[str, Any] | None = None,
) -> Kernel:
    """Compiles the one function in `mlir`, in gemm, linalg or StableHLO, which is left as it is.

    `target` defaults to the function's `gemm.target`, else the local GPU's, else sm_90a.
    `config` presets any of the choices that the selection passes make.
    """
    source = _source_of(mlir)
    if target is not None:
        check_target(target)
    preset = parse_preset(config)
    job = partial(_compile_source, source, target, preset)
    try:
        # Asking the GPU for its target may start a long check, which a named target does not need.
        may_be_named = target is not None or TARGET in source.text
        program = run_isolated(partial(job, None), "compiling") if may_be_named else None
        program = program or run_isolated(partial(job, local_target()), "compiling")
        assert program is not None
        return Kernel(program)
    except Crash as crash:
        raise Error(f"{source.name}: error: {crash}") from None


def _source_of(mlir: object) -> Source:
    # jaxlib's modules, and those of any other build of MLIR, are of classes of their own.
    if type(mlir).__name__ == "Module" and (operation := getattr(mlir, "operation", None)):
        mlir = operation.get_asm(enable_debug_info=True)
    if not isinstance(mlir, (str, bytes)):
        raise Error(f"gemmc.compile takes MLIR text or an ir.Module; got {type(mlir).__name__}")
    if isinstance(mlir, str) and re.fullmatch(r"[^\n{]{1,4096}\.mlir", mlir):
        raise Error(f"gemmc.compile takes MLIR text, not a file's name: read '{mlir}' first")
    return decode(mlir, "<mlir>")


def _compile_source(
    source: Source, target: str | None, preset: Preset, fallback: Target | None
) -> Program | None:
    """None if a function names no target, and there is no `fallback`."""
    # Only the child needs the passes.
    from gemmc.frontend.compile.importing import import_linalg, with_callers_shapes
    from gemmc.passes.pipeline import compile_module

    module = parse_module(source)
    import_linalg(module)
    if not problem_functions(module) and not any(map(_lowered_target, module.body)):
        raise Error(
            f"{source.name}: error: no function holds a 'gemm.matmul' or a product in linalg; "
            "a kernel needs one"
        )
    configure(module, target=target, preset=preset)
    if fallback is not None:
        default_target(module, fallback)
    elif lacks_target(module):
        return None
    return with_callers_shapes(compile_for_any_alignment(module, compile_module))


def check_target(name: object) -> None:
    try:
        find_target(name)
    except Error as error:
        raise Error(f"{error}{did_you_mean(str(name), list(TARGETS))}") from None


def local_target() -> Target:
    device = device_for([])
    return find_target(device.target).on(device.card)


def problem_functions(module: ir.Module) -> list[ir.OpView]:
    return [op for op in module.body if is_problem(op)]


def lacks_target(module: ir.Module) -> bool:
    return any(TARGET not in function.attributes for function in problem_functions(module))


def default_target(module: ir.Module, target: Target) -> None:
    for function in problem_functions(module):
        if TARGET not in function.attributes:
            with module.context:
                attributes.write(function, TARGET, target.name)
                if target != find_target(target.name) and CARD not in function.attributes:
                    attributes.write(function, CARD, asdict(target.card))


def configure(
    module: ir.Module,
    *,
    target: str | None = None,
    sizes: Mapping[str, int] | None = None,
    preset: Preset | None = None,
) -> None:
    """Writes a user's choices on each function. Past the problem level they can only agree."""
    if sizes:
        _cut_kernels(module, has_preset=bool(preset))
    if caller_in(module.operation) and (each_own := {N, K}.intersection(sizes or ())):
        raise Error(
            f"the function is several kernels, each with an {min(each_own)} of its own; "
            f"give its arguments a '{SHAPE_HINT}' instead"
        )
    problems = problem_functions(module)
    for op in module.body:
        with module.context, errors_at(op.location):
            if op in problems:
                _configure_problem(op, target, sizes or {}, preset or {})
            elif lowered_for := _lowered_target(op):
                _check_agreement(op, lowered_for, target, sizes or {}, preset or {})


def _cut_kernels(module: ir.Module, has_preset: bool = False) -> None:
    for pass_type in (FoldSums, CutKernels) if has_preset else (FoldSums, FuseHeads, CutKernels):
        pass_type().run(module.operation)


def _configure_problem(
    function: ir.OpView, target: str | None, sizes: Mapping[str, int], preset: Preset
) -> None:
    if target:
        attributes.write(function, "gemm.target", target)
    if sizes:
        set_hints(function, **sizes)
    if preset and product_of(function):
        merged = attributes.read(function, "gemm.config", {}) | preset
        attributes.write(function, "gemm.config", merged)


def _lowered_target(op: ir.OpView) -> str | None:
    if "targets" in op.attributes:
        chip = re.search(r'chip = "(\w+)"', str(op.attributes["targets"]))
        return chip[1] if chip else None
    name: str | None = attributes.read(op, "gemm.target")
    return name


def _check_agreement(
    op: ir.OpView, lowered_for: str, target: str | None, sizes: Mapping[str, int], preset: Preset
) -> None:
    chosen = attributes.read(op, "gemm.config", {})
    late = [f"the size {axis}={size}" for axis, size in sizes.items()]
    late += [f"{field}={value}" for field, value in preset.items() if chosen.get(field) != value]
    if target not in (None, lowered_for):
        late.insert(0, f"the target {target}")
    if late:
        raise LocatedError(
            op.location,
            f"{late[0]} comes too late: this kernel is already lowered for {lowered_for}; "
            "start from the problem level",
        )


def compile_for_any_alignment(
    module: ir.Module, compile_one: Callable[[ir.Module], Program]
) -> Program:
    """A variant that assumes `gemm.align`'s default, then one for all other arrays."""
    _cut_kernels(module)
    unaligned = _without_default_alignment(module)
    program = compile_one(module)
    if unaligned is None:
        return program
    for function in filter(product_of, problem_functions(unaligned)):
        _relax_preset(function)
    second = compile_one(unaligned)
    return replace(program, variants=program.variants + second.variants)


def _relax_preset(function: ir.OpView) -> None:
    """A preset may suit aligned arrays only. Its cluster gives way first, and then all of it."""
    preset, workload = preset_of(function), describe(function)
    for kept in (preset, {name: value for name, value in preset.items() if name != "cluster"}, {}):
        with contextlib.suppress(Error), function.context:
            best_candidate(workload, hinted_sizes(function), target_of(function), kept)
            attributes.write(function, CONFIG, kept)
            return


def _without_default_alignment(module: ir.Module) -> ir.Module | None:
    """A copy that assumes only the alignments that are stated; None if that changes nothing."""
    if len(problem_functions(module)) != 1 and caller_in(module.operation) is None:
        return None
    copy, is_changed = copy_of(module), False
    for function in problem_functions(copy):
        assumed = alignments(function)
        stated = [
            align if not align or ALIGN in given else dtype_of_value(value).bytes
            for align, (value, given) in zip(assumed, parameters_of(function), strict=True)
        ]
        set_alignments(function, stated)
        is_changed |= stated != assumed
    return copy if is_changed else None


def set_alignments(function: ir.OpView, bytes_each: Sequence[int]) -> None:
    """The inverse of `alignments`: one for each argument, then result, and 0 for a scalar."""
    remaining = iter(bytes_each)
    for which in ("arg_attrs", "res_attrs"):
        entries = attributes.argument_attributes(function, which)
        for entry in entries:
            if align := next(remaining):
                entry[ALIGN] = align
        with function.context:
            attributes.write(function, which, entries)


def copy_of(module: ir.Module) -> ir.Module:
    return ir.Module.parse(str(module.operation.get_asm(enable_debug_info=True)), module.context)
