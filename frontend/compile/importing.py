"""Reads a `linalg` function as one kernel.

A compile takes both steps, and each does nothing to input that has no `linalg`:

    import_linalg(module)
    program = with_callers_shapes(compile_for_any_alignment(module, compile_module))
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from mlir import ir

from gemmc.dialect.ir.attributes import argument_attributes
from gemmc.dialect.rules.signature import for_caller
from gemmc.frontend.specialize.to_mlir import parse_printed
from gemmc.passes.linalg.convert_linalg import CALLER, NEVER, ConvertLinalg
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption, Parameter, Program, Signature

# A kernel's type, and another that its caller may have for the same bits.
_SAME_BITS = (("i8", "bool"), ("i8", "u8"), ("i16", "u16"), ("i32", "u32"))


def import_linalg(module: ir.Module) -> None:
    """Rewrites the module to the problem level, or raises at the op that no kernel can take."""
    ConvertLinalg(outline=NEVER).run(module.operation)


def with_callers_shapes(program: Program) -> Program:
    """Makes an imported kernel take and give the shapes of the `linalg` function.

    A problem has at most three axes, so the importer folds the others and notes how.
    """
    if CALLER not in program.mlir:
        return program
    _module, function = parse_printed(program.mlir)
    own = program.signature
    arguments = map(_as_called, own.arguments, argument_attributes(function))
    results = map(_as_called, own.results, argument_attributes(function, "res_attrs"))
    caller = Signature(tuple(arguments), tuple(results))
    return for_caller(program, caller, tuple(_size_checks(own)))


def _as_called(parameter: Parameter, attributes: dict[str, Any]) -> Parameter:
    match attributes.get(CALLER):
        case None:
            return parameter
        case {"dtype": dtype, "shape": [*shape], "axes": [*axes]} if (
            (dtype == parameter.dtype or (parameter.dtype, dtype) in _SAME_BITS)
            and all(isinstance(extent, str) for extent in shape)
            and all(type(g) is list and all(type(axis) is int for axis in g) for g in axes)
            and parameter.shape is not None
            and len(axes) == len(parameter.shape)
        ):
            packed_axis = None if parameter.packed_axis is None else len(shape) - 1
            return Parameter(
                parameter.name, dtype, tuple(shape), tuple(map(tuple, axes)), packed_axis
            )
    raise Error(
        f"error: '{CALLER}' of {parameter.name} is {attributes[CALLER]}; it needs the tensor's "
        "dtype, a shape of strings, and axes with a list for each of the tensor's dimensions"
    )


def _size_checks(signature: Signature) -> Iterator[Assumption]:
    """What the kernel's own signature checked, so that no `gemmc.caller` can make it unsafe."""
    parameters = enumerate(signature.arguments + signature.results)
    extents = [(i, axis, e) for i, p in parameters for axis, e in enumerate(p.shape or ())]
    sources = {e: f"arg{i}_size{axis}" for i, axis, e in reversed(extents) if e.isidentifier()}
    for i, axis, extent in extents:
        wanted = re.sub(r"\w+", lambda word: sources.get(word[0], word[0]), extent)
        if wanted != (size := f"arg{i}_size{axis}"):
            yield Assumption(
                f"{size} == {wanted}", f"{{arg{i}}}'s folded extent {axis} is {extent}"
            )
