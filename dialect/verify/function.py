"""Verifies what IRDL cannot: each `gemm` op, and a problem-level function as a whole.

It runs after parsing and after every pass, on IR that MLIR's own verifier has accepted.
"""

from __future__ import annotations

from typing import cast

from mlir import ir

from gemmc.dialect.analysis.axes import (
    ProblemGraph,
    Use,
    body_of,
    is_reduced_over_batch,
    products_of,
    uses_in_order,
)
from gemmc.dialect.analysis.extents import PACKED_AXIS, extents_of, location_of, parameters_of
from gemmc.dialect.analysis.operand_chains import INTERLEAVED, operand_dtype
from gemmc.dialect.evaluator.elementwise import REFUSED, RULES
from gemmc.dialect.ir.definition import Op
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import NARROW_FLOATS, element_of, is_packed
from gemmc.dialect.ir.limits import MAX_ARGUMENTS, MAX_EPILOGUE_OPS, MAX_RESULTS
from gemmc.dialect.ops.problem import (
    TENSOR_TYPES,
    VALUE_TYPES,
    Broadcast,
    Convert,
    GroupedMatmul,
    Iota,
    Matmul,
    PerGroup,
    Reduce,
    Scale,
    Slice,
    Transpose,
)
from gemmc.dialect.plan.workload import BATCH
from gemmc.dialect.rules import epilogue, operands
from gemmc.dialect.rules.axes import axes_of
from gemmc.dialect.rules.graph import Packing, ProductOptions
from gemmc.dialect.rules.violations import DIALECT_TERMS, Violation
from gemmc.dialect.verify.pipelines import check_pipelines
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


def verify(module: ir.Operation, *, protocol: bool = True) -> None:
    """Raises a `LocatedError` for the first fault. If a rule found it, that is the cause.

    The `protocol` of a kernel's pipelines takes longer to check than all else together.
    """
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
        elif protocol:
            check_pipelines(ops)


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
    graph = ProblemGraph(body_of(function))
    try:
        _check_rules(function, graph)
    except Violation as violation:
        location, name = terminator.location, None
        if violation.node is not None:
            owner = (value := graph.values[violation.node]).owner
            location = location_of(value, function)
            name = None if isinstance(owner, ir.Block) else owner.operation.name
        raise LocatedError(location, violation.worded(DIALECT_TERMS, name)) from violation
    _check_needs(function, graph)
    extents_of(function, graph)


def _check_rules(function: ir.OpView, graph: ProblemGraph) -> None:
    nodes = list(graph.nodes)
    for number, (value, given) in enumerate(parameters_of(function)[: -len(graph.results)]):
        if is_packed(value):
            rank = nodes[number].ndim
            dim = cast(int, given.get(PACKED_AXIS, rank - 1))
            packing = Packing(dim - rank, None, INTERLEAVED in given)
            nodes[number] = nodes[number]._replace(dtype=operand_dtype(value), packing=packing)
    products = {
        graph.numbers[op.result]: ProductOptions(
            op.op, op.acc, op.precision, op.fast_accum, op.exact
        )
        for op in products_of(function)
    }
    operands.check_products(nodes, products, range(len(nodes)))
    epilogue.check_per_group(nodes, min(products), range(len(nodes)))
    epilogue.check_reshapes(nodes, graph.known)
    epilogue.check_results(nodes, graph.results)
    epilogue.check_groups(nodes, min(products), graph.known, graph.uses)
    epilogue.check_splits(nodes, graph.known)
    if len(products) > 1:
        operands.check_gates(nodes, products)


def _check_needs(function: ir.OpView, graph: ProblemGraph) -> None:
    """Checks that a kernel would compute no product in vain, and write no result twice."""
    results = [Use(graph.values[number], axes_of(graph.known[number])) for number in graph.results]
    if len(products := products_of(function)) > 1:
        needed = {use.value for use in uses_in_order(results)}
        for product in (product for product in products if product.result not in needed):
            raise product.error("is one of several products, and no result needs its elements")
    if len(results) > 1 and len({BATCH in x.axes or is_reduced_over_batch(x) for x in results}) > 1:
        raise LocatedError(
            function.location,
            "some results have a batch axis and some do not; all or none must, "
            "but for those that reduce it",
        )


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
