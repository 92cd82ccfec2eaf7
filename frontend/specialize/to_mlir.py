"""Builds a problem's MLIR. A call that hits the cache never imports this."""

from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import is_problem
from gemmc.dialect.analysis.extents import ALIGN, PACKED_AXIS
from gemmc.dialect.analysis.operand_chains import INTERLEAVED, SMALL_ZEROS
from gemmc.dialect.context import create_context
from gemmc.dialect.ir import attributes
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import element_type
from gemmc.dialect.ir.function_attrs import RAGGED_PARTS
from gemmc.dialect.ops.call import caller_in
from gemmc.dialect.rules.graph import CONSTANT
from gemmc.dialect.rules.violations import Violation
from gemmc.dialect.verify.function import verify
from gemmc.frontend.errors import Site, error_at, in_python_terms
from gemmc.frontend.specialize.problem import Problem, ProblemStep
from gemmc.frontend.tracing.promotion import is_float
from gemmc.runtime.dtypes import DTYPES


def emit_module(problem: Problem) -> tuple[ir.Module, ir.OpView]:
    """A verified module, and the one function in it."""
    count = len(problem.argument_names)
    with create_context(), _location(problem.sites[0]):
        types = [_type_of(step) for step in problem.steps]
        parameters = [{ALIGN: align} if align else {} for align in problem.alignments]
        for position, dim in problem.packed:
            if dim != types[position].rank - 1:
                parameters[position][PACKED_AXIS] = dim
            if problem.depth is not None:
                types[position] = _with_size(types[position], dim, problem.depth)
        for position in problem.interleaved:
            parameters[position][INTERLEAVED] = True
            if str(element_type(types[position])) == DTYPES["u4"].mlir:
                # Only a loaded weight is interleaved, and its zero points had 4 bits too.
                parameters[position][SMALL_ZEROS] = True
        signature = ir.FunctionType.get(types[:count], [types[step] for step in problem.results])
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            function = _create(
                "func.func",
                regions=1,
                sym_name=problem.name,
                function_type=ir.TypeAttr.get(signature),
                arg_attrs=parameters[:count],
                res_attrs=parameters[count:],
            )
        if problem.ragged_parts:
            attributes.write(function, RAGGED_PARTS, True)
        names = [ir.Location.name(name, function.location) for name in problem.argument_names]
        body = ir.Block.create_at_start(function.regions[0], types[:count], names)
        values: list[Value] = list(body.arguments)
        with ir.InsertionPoint(body):
            for number, step in enumerate(problem.steps[count:], count):
                with _location(problem.sites[number]):
                    type_ = types[number]
                    operands = [values[operand] for operand in step.operands]
                    op = _create(step.op, operands, [type_], **_attributes_of(step, type_))
                    values.append(op.results[0])
            _create("func.return", [values[step] for step in problem.results])
        try:
            verify(module.operation)
        except LocatedError as error:
            with in_python_terms(problem.steps, problem.sites):
                if isinstance(error.__cause__, Violation):
                    raise error.__cause__ from None
            raise error_at(error.position and Site(*error.position[:2]), error.message) from None
        module.operation.verify()
    return module, function


def parse_printed(text: str) -> tuple[ir.Module, ir.OpView]:
    """A module that gemmc has printed, and its function, which lives as long as the module does."""
    module = ir.Module.parse(text, create_context())
    return module, caller_in(module.operation) or next(filter(is_problem, module.body))


def _create(
    name: str,
    operands: list[Value] | None = None,
    results: list[ir.Type] | None = None,
    regions: int = 0,
    **values: Any,
) -> ir.OpView:
    given = {key: attributes.to_attribute(value) for key, value in values.items()}
    return ir.Operation.create(name, results, operands, given, regions=regions).opview


def _location(site: Site | None) -> ir.Location:
    return ir.Location.file(site.file, site.line, 1) if site else ir.Location.unknown()


def _with_size(type_: ir.RankedTensorType, dim: int, size: int) -> ir.Type:
    shape = list(type_.shape)
    shape[dim] = size
    return ir.RankedTensorType.get(shape, type_.element_type)


def _type_of(step: ProblemStep) -> Any:
    element = ir.Type.parse(DTYPES[step.dtype].mlir)
    if step.rank is None:
        return element
    return ir.RankedTensorType.get([ir.ShapedType.get_dynamic_size()] * step.rank, element)


def _attributes_of(step: ProblemStep, type_: ir.Type) -> dict[str, Any]:
    if step.op.startswith("gemm."):
        return dict(step.attributes)
    text = str(step.detail)
    if step.op == CONSTANT:
        if is_float(step.dtype):
            return {"value": ir.FloatAttr.get(type_, float(text))}
        return {"value": ir.IntegerAttr.get(type_, int(text))}
    if step.op in _PREDICATES:
        return {"predicate": _PREDICATES[step.op].index(text)}
    return {"fastmath": ir.Attribute.parse(f"#arith.fastmath<{text}>")} if text else {}


# In the order of MLIR's enumerations, which `mlir.dialects.arith` is too slow to import for.
_PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
        *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
    ),
}
