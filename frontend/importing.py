"""Reads a `linalg` function as one kernel.

A compile takes both steps, and each does nothing to input that has no `linalg`:

    import_linalg(module)
    program = with_callers_shapes(compile_for_any_alignment(module, compile_module))
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mlir import ir

from gemmc.dialect.attributes import argument_attributes
from gemmc.dialect.context import create_context
from gemmc.dialect.indexing import product_of
from gemmc.passes.convert_linalg import NEVER, ConvertLinalg
from gemmc.passes.linalg.caller import CALLER
from gemmc.runtime.description import Parameter, Program


def import_linalg(module: ir.Module) -> None:
    """Rewrites the module to the problem level, or raises at the op that no kernel can take."""
    ConvertLinalg(outline=NEVER).run(module.operation)


def with_callers_shapes(program: Program) -> Program:
    """Makes an imported kernel take and give the shapes of the `linalg` function.

    A problem has at most three axes, so the importer folds the others and notes how.
    """
    if CALLER not in program.mlir:
        return program
    module = ir.Module.parse(program.mlir, create_context())
    (function,) = (op for op in module.body if op.operation.name == "func.func" and product_of(op))
    own = program.signature
    arguments = map(_as_called, own.arguments, argument_attributes(function))
    results = map(_as_called, own.results, argument_attributes(function, "res_attrs"))
    signature = replace(own, arguments=tuple(arguments), results=tuple(results))
    return replace(program, signature=signature)


def _as_called(parameter: Parameter, attributes: dict[str, Any]) -> Parameter:
    if CALLER not in attributes:
        return parameter
    view = attributes[CALLER]
    axes = tuple(map(tuple, view["axes"]))
    return replace(parameter, dtype=view["dtype"], shape=tuple(view["shape"]), axes=axes)
