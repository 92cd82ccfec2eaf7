"""`gemmc.compile`: from MLIR to a kernel."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mlir import ir

from gemmc.dialect import attributes
from gemmc.dialect.config import Preset, parse_preset
from gemmc.dialect.diagnostics import LocatedError, errors_at
from gemmc.dialect.elements import dtype_of_value
from gemmc.dialect.indexing import body_of, product_of
from gemmc.dialect.shapes import set_hints
from gemmc.dialect.targets import DEFAULT_TARGET, TARGETS, find_target
from gemmc.frontend.isolation import Crash, run_isolated
from gemmc.frontend.parsing import Source, decode, did_you_mean, parse_module
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.description import Program
from gemmc.runtime.errors import Error


def compile(
    mlir: str | bytes | ir.Module,
    *,
    target: str | None = None,
    config: Mapping[str, Any] | None = None,
) -> Kernel:
    """Compiles the one function in `mlir`, which is left as it is.

    `target` defaults to the function's `gemm.target`, else the local GPU's, else sm_90a.
    `config` presets any of the choices that the selection passes make.
    """
    source = _source_of(mlir)
    if target is not None:
        check_target(target)
    preset = parse_preset(config)
    job = partial(_compile_source, source, target, preset, target or local_target())
    try:
        return Kernel(run_isolated(job, "compiling"))
    except Crash as crash:
        raise Error(f"{source.name}: error: {crash}") from None


def _source_of(mlir: object) -> Source:
    if isinstance(mlir, ir.Module):
        mlir = mlir.operation.get_asm(enable_debug_info=True)
    if not isinstance(mlir, (str, bytes)):
        raise Error(f"gemmc.compile takes MLIR text or an ir.Module; got a {type(mlir).__name__}")
    if isinstance(mlir, str) and re.fullmatch(r"[^\n{]{1,4096}\.mlir", mlir):
        raise Error(f"gemmc.compile takes MLIR text, not a file's name: read '{mlir}' first")
    return decode(mlir, "<mlir>")


def _compile_source(source: Source, target: str | None, preset: Preset, fallback: str) -> Program:
    from gemmc.passes.pipeline import compile_module  # Only the child needs the passes.

    module = parse_module(source)
    configure(module, target=target, preset=preset)
    default_target(module, fallback)
    return compile_for_any_alignment(module, compile_module)


def check_target(name: object) -> None:
    try:
        find_target(name)
    except Error as error:
        raise Error(f"{error}{did_you_mean(str(name), list(TARGETS))}") from None


def local_target() -> str:
    return device_for([]).target or DEFAULT_TARGET


def problem_functions(module: ir.Module) -> list[ir.OpView]:
    return [op for op in module.body if op.operation.name == "func.func" and product_of(op)]


def default_target(module: ir.Module, target: str) -> None:
    for function in problem_functions(module):
        attributes.write(function, "gemm.target", attributes.read(function, "gemm.target", target))


def configure(
    module: ir.Module,
    *,
    target: str | None = None,
    sizes: Mapping[str, int] | None = None,
    preset: Preset | None = None,
) -> None:
    """Writes a user's choices on each function. Past the problem level they can only agree."""
    problems = problem_functions(module)
    for op in module.body:
        with module.context, errors_at(op.location):
            if op in problems:
                _configure_problem(op, target, sizes or {}, preset or {})
            elif lowered_for := _lowered_target(op):
                _check_agreement(op, lowered_for, target, sizes or {}, preset or {})


def _configure_problem(
    function: ir.OpView, target: str | None, sizes: Mapping[str, int], preset: Preset
) -> None:
    if target:
        attributes.write(function, "gemm.target", target)
    if sizes:
        set_hints(function, **sizes)
    if preset:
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
    fallback = _copy(module)
    program = compile_one(module)
    functions = problem_functions(fallback)
    if not functions or not state_alignments(functions[0], lambda _, element_bytes: element_bytes):
        return program
    afresh = _copy(fallback)
    try:
        second = compile_one(fallback)
    except Error:
        # The preset suits aligned arrays only.
        (function,) = problem_functions(afresh)
        if "gemm.config" not in function.attributes:
            raise
        del function.attributes["gemm.config"]
        second = compile_one(afresh)
    return replace(program, variants=program.variants + second.variants)


def state_alignments(function: ir.OpView, alignment: Callable[[int, int], int]) -> bool:
    """Sets `gemm.align` on the tensors that lack it, and says whether there were any.

    `alignment` gets the parameter's number (results follow arguments) and its element's size.
    """
    body = body_of(function)
    *_, terminator = body
    number, changed = 0, False
    for which, values in (("arg_attrs", body.arguments), ("res_attrs", terminator.operands)):
        entries = attributes.argument_attributes(function, which)
        for entry, value in zip(entries, values, strict=True):
            if isinstance(value.type, ir.ShapedType) and "gemm.align" not in entry:
                entry["gemm.align"] = alignment(number, dtype_of_value(value).bytes)
                changed = True
            number += 1
        with function.context:
            attributes.write(function, which, entries)
    return changed


def _copy(module: ir.Module) -> ir.Module:
    return ir.Module.parse(module.operation.get_asm(enable_debug_info=True), module.context)
