"""Verifies what IRDL cannot: each `gemm` op, and a problem-level function as a whole.

It runs after parsing and after every pass, on IR that MLIR's own verifier has accepted.
"""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.analysis.axes import body_of, products_of
from gemmc.dialect.analysis.extents import extents_of
from gemmc.dialect.evaluator.elementwise import REFUSED, RULES
from gemmc.dialect.ir.definition import Op
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import NARROW_FLOATS, element_of
from gemmc.dialect.ir.limits import MAX_ARGUMENTS, MAX_EPILOGUE_OPS, MAX_RESULTS
from gemmc.dialect.ops.problem import (
    TENSOR_TYPES,
    VALUE_TYPES,
    Broadcast,
    Convert,
    Iota,
    Matmul,
    Scale,
    Transpose,
)
from gemmc.dialect.ops.problem_groups import GroupedMatmul, PerGroup
from gemmc.dialect.ops.problem_reshape import Reduce, Slice
from gemmc.dialect.verify.epilogue import check_epilogue
from gemmc.dialect.verify.matmul import check_products
from gemmc.dialect.verify.shared_operands import check_gates
from gemmc.dialect.verify.signature import check_signature, check_value_type
from gemmc.runtime.dtypes import RESULT

PROBLEM_OPS = (
    Matmul,
    GroupedMatmul,
    Scale,
    Transpose,
    Broadcast,
    PerGroup,
    Reduce,
    Slice,
    Iota,
    Convert,
)


def verify(module: ir.Operation) -> None:
    """Raises a `LocatedError` for the first fault."""
    for unit in _find(module, "func.func", "gemm."):
        if isinstance(unit, PROBLEM_OPS):
            raise unit.error("must be inside a 'func.func'")
        ops = [op for op in _find(unit.operation, "gemm.", nested=True) if isinstance(op, Op)]
        is_problem = _is_problem(ops)
        if is_problem:
            _check_limits(unit)
        for op in ops:
            op.check_fields()
            op.check()
        if is_problem:
            _check_problem(unit)


def _find(root: ir.Operation, *prefixes: str, nested: bool = False) -> list[ir.OpView]:
    """The ops whose names start with a prefix; with `nested`, also those inside one another."""
    found: list[ir.OpView] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        name = op.name
        matches = name.startswith(prefixes)
        if matches:
            found.append(op.opview)
        # A `gpu.module` holds thousands of ops and none of ours.
        skip = name == "gpu.module" or (matches and not nested)
        return ir.WalkResult.SKIP if skip else ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _is_problem(ops: list[Op]) -> bool:
    """Tiling replaces the product by tile ops, but may keep an op such as `gemm.convert`."""
    if any(isinstance(op, Matmul) for op in ops):
        return True
    return bool(ops) and all(isinstance(op, PROBLEM_OPS) for op in ops)


def _check_limits(function: ir.OpView) -> None:
    signature = ir.FunctionType(ir.TypeAttr(function.attributes["function_type"]).value)
    for count, what, limit in (
        (len(signature.inputs), "arguments", MAX_ARGUMENTS),
        (len(signature.results), "results", MAX_RESULTS),
        (len(body_of(function).operations) - 2, "epilogue ops", MAX_EPILOGUE_OPS),
    ):
        if count > limit:
            raise LocatedError(
                function.location, f"the function has {count} {what}; the limit is {limit}"
            )


def _check_problem(function: ir.OpView) -> None:
    blocks = len(function.regions[0].blocks)
    if blocks != 1:
        raise LocatedError(function.location, f"the function has {blocks} blocks; it must have one")
    *ops, terminator = body_of(function)
    if terminator.name != "func.return":
        raise LocatedError(
            terminator.location, f"the function ends in '{terminator.name}', not in 'return'"
        )
    check_signature(function)
    for op in ops:
        _check_member(op)
    if not products_of(function):
        raise LocatedError(function.location, "the function has no 'gemm.matmul'; it needs one")
    check_products(function)
    check_epilogue(function)
    check_gates(function)
    extents_of(function)


def _check_member(op: ir.OpView) -> None:
    name = op.operation.name
    if name in REFUSED:
        raise LocatedError(op.location, f"'{name}' is not supported: {REFUSED[name]}")
    if name not in RULES and not isinstance(op, PROBLEM_OPS):
        ours = ", ".join(kind.OPERATION_NAME for kind in PROBLEM_OPS)
        raise LocatedError(
            op.location,
            f"'{name}' is not allowed beside a product; the ops are {ours} "
            "and the elementwise ops of arith and math",
        )
    for result in op.results:
        # Only an argument is packed to begin with, and a transpose is a view of it.
        legal = TENSOR_TYPES if isinstance(op, Transpose) else VALUE_TYPES
        check_value_type(op.location, f"the result of '{name}'", result.type, legal)
    _check_fp8(op)
    if name == "arith.constant" and isinstance(op.results[0].type, ir.ShapedType):
        value = op.attributes["value"]
        if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
            raise LocatedError(
                op.location,
                "a tensor constant must hold one repeated value; pass other data as an argument",
            )
    if name == "arith.truncf" and "roundingmode" in op.attributes:
        raise LocatedError(
            op.location,
            "'arith.truncf' with a rounding mode is not supported; "
            "without one it rounds to nearest even",
        )


def _check_fp8(op: ir.OpView) -> None:
    """The 8-bit floats are for storage, and upstream's cast to them does not saturate."""
    name = op.operation.name
    if isinstance(op, PROBLEM_OPS) or name in ("arith.extf", "arith.bitcast"):
        return
    for value in (*op.results, *op.operands):
        element = str(element_of(value))
        if element in NARROW_FLOATS:
            advice = (
                "write 'gemm.convert', which saturates"
                if name == "arith.truncf" and RESULT in NARROW_FLOATS[element].serves_as
                else "compute in f32, with 'gemm.convert' before or after"
            )
            raise LocatedError(op.location, f"'{name}' is not supported on {element}; {advice}")
