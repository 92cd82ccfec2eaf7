"""Verifies what IRDL cannot: each `gemm` op, and a problem-level function as a whole.

It runs after parsing and after each pass of gemm-opt, on IR that MLIR's own verifier has accepted.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from gemmc.dialect.analysis.axes import (
    ProblemGraph,
    Use,
    body_of,
    is_reduced_over_batch,
    products_of,
    uses_in_order,
)
from gemmc.dialect.analysis.extents import (
    ALIGN,
    PACKED_AXIS,
    SHAPE_HINT,
    extents_of,
    location_of,
    parameters_of,
)
from gemmc.dialect.analysis.kernels import dataflow_of, outline_kernels
from gemmc.dialect.analysis.operand_chains import INTERLEAVED, SMALL_ZEROS
from gemmc.dialect.evaluator.elementwise import REFUSED, RULES
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Op, Value
from gemmc.dialect.ir.diagnostics import LocatedError, errors_at
from gemmc.dialect.ir.elements import (
    NARROW_FLOATS,
    dtype_of_value,
    element_of,
    element_type,
    is_packed,
    shape_of,
)
from gemmc.dialect.ir.function_attrs import SWAPPED, TABLE, target_of
from gemmc.dialect.ir.limits import MAX_ARGUMENTS, MAX_EPILOGUE_OPS, MAX_RESULTS
from gemmc.dialect.ops import problem, problem_heads, problem_views
from gemmc.dialect.ops.problem import (
    RESULT_TYPES,
    TENSOR_TYPES,
    VALUE_TYPES,
    Matmul,
    Sweep,
    Take,
    Transpose,
)
from gemmc.dialect.ops.problem_checks import MAX_RANK
from gemmc.dialect.plan.config import parse_preset
from gemmc.dialect.plan.workload import BATCH
from gemmc.dialect.rules import epilogue
from gemmc.dialect.rules.axes import axes_of
from gemmc.dialect.rules.graph import MATMUL, ancestors
from gemmc.dialect.rules.one_kernel import is_one_kernel
from gemmc.dialect.rules.stored_arrays import check_uncut_products
from gemmc.dialect.rules.violations import DIALECT_TERMS, Violation
from gemmc.dialect.verify.pipelines import check_pipelines
from gemmc.runtime.dtypes import DTYPES, RESULT, mlir_names
from gemmc.runtime.errors import Error
from gemmc.runtime.weights import INTERLEAVED_TYPES

PROBLEM_OPS = tuple(
    op
    for module in (problem, problem_heads, problem_views)
    for op in Op.registry.values()
    if op.__module__ == module.__name__
)
FLAGS = ("gemm.swapped", "gemm.table", "gemm.persistent", "gemm.ragged_parts")
# Nothing converts to e8m0, but `arith.bitcast` can make scales of it.
_STORED_TYPES = (*RESULT_TYPES, DTYPES["e8m0"].mlir)
FUNCTION_ATTRIBUTES = ("gemm.target", "gemm.card", "gemm.config", *FLAGS)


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
    if any(isinstance(op, Matmul | Sweep) for op in ops):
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
    _check_signature(function)
    for op in ops:
        _check_member(op)
    _check_roots(function, [op for op in ops if isinstance(op, Matmul | Sweep)])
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


def _check_roots(function: ir.OpView, roots: Sequence[Op]) -> None:
    if not roots:
        raise LocatedError(function.location, "the function has no 'gemm.matmul'; it needs one")
    for sweep in (op for op in roots if isinstance(op, Sweep) and products_of(function)):
        raise sweep.error("stands in for a kernel's product, so leave it out beside another")
    for op in body_of(function) if isinstance(roots[0], Sweep) else ():
        if isinstance(op, Take) and not all(isinstance(x.owner, ir.Block) for x in op.operands):
            raise op.error("needs arguments as its source and its index, beside a 'gemm.sweep'")


def _check_rules(function: ir.OpView, graph: ProblemGraph) -> None:
    flow = dataflow_of(function, graph)
    nodes, everything = flow.nodes, range(len(flow.nodes))
    products = [number for number in everything if nodes[number].op == MATMUL]
    check_uncut_products(nodes, everything)
    epilogue.check_per_group(nodes, everything)
    epilogue.check_computed(nodes, graph.results)
    for number in sorted(set(products).difference(ancestors(nodes, graph.results))):
        raise Violation("{op} is one of several products, and no result needs its elements", number)
    if not is_one_kernel(flow):
        _check_kernels(function)
        return
    epilogue.check_sweeps(nodes, graph.results)
    epilogue.check_heads(nodes, graph.known)
    epilogue.check_reshapes(nodes, graph.known)
    epilogue.check_results(nodes, graph.results)
    epilogue.check_groups(nodes, min(graph.known), graph.known, graph.uses)
    epilogue.check_splits(nodes, graph.known)
    _check_needs(function, graph)
    extents_of(function, graph)


def _check_kernels(function: ir.OpView) -> None:
    """A function that will be cut is legal if each of its kernels is."""
    for flag in (flag for flag in (SWAPPED, TABLE) if flag in function.attributes):
        raise LocatedError(function.location, f"'{flag}' is for one kernel, and this is several")
    with function.context, function.location:
        scratch = ir.Module.create()
        for kernel in outline_kernels(function, scratch):
            _check_problem(kernel.function)


def _check_needs(function: ir.OpView, graph: ProblemGraph) -> None:
    """Checks that a kernel would compute no product in vain, and write no result twice."""
    results = [Use(graph.values[number], axes_of(graph.known[number])) for number in graph.results]
    if len(products := products_of(function)) > 1:
        needed = {use.value for use in uses_in_order(results)}
        for product in (product for product in products if product.result not in needed):
            raise product.error("is one of several products, and no result needs its elements")
    for own in graph.results_by_sweep or [list(range(len(results)))]:
        has_batch = (BATCH in results[at].axes or is_reduced_over_batch(results[at]) for at in own)
        if own[1:] and len(set(has_batch)) > 1:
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
        # Only an argument is packed to begin with, and these two only pick among its elements.
        legal = TENSOR_TYPES if isinstance(op, Transpose | Take) else VALUE_TYPES
        _check_value_type(op.location, f"the result of '{name}'", result.type, legal)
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


def _check_signature(function: ir.OpView) -> None:
    with errors_at(function.location):
        _check_function_attributes(function)
    parameters = parameters_of(function)
    count = len(body_of(function).arguments)
    if len(parameters) == count:
        raise LocatedError(function.location, "the function has no result; it needs at least one")
    for position, (value, attributes) in enumerate(parameters):
        is_tensor = isinstance(value.type, ir.ShapedType)
        legal: Sequence[str]
        if position < count:
            location, what = location_of(value, function), f"argument {position}"
            legal = TENSOR_TYPES if is_tensor else VALUE_TYPES
        else:
            location, what, legal = function.location, f"result {position - count}", _STORED_TYPES
        if position >= count and is_tensor and str(element_type(value.type)) == "i1":
            raise LocatedError(
                location,
                f"{what} is a tensor of i1, which means packed bits and is not supported; "
                "a mask of one byte per element is i8",
            )
        _check_value_type(location, what, value.type, legal)
        with errors_at(location):
            _check_parameter_attributes(what, value, attributes)


def _check_value_type(
    location: ir.Location, what: str, type_: ir.Type, legal: Sequence[str] = VALUE_TYPES
) -> None:
    if isinstance(type_, ir.ShapedType) and not (
        isinstance(type_, ir.RankedTensorType) and type_.rank <= MAX_RANK and type_.encoding is None
    ):
        raise LocatedError(
            location,
            f"{what} has type {type_}; it must be a scalar, "
            f"or a tensor of rank 0 to {MAX_RANK} without an encoding",
        )
    element = str(element_type(type_))
    if element not in legal:
        raise LocatedError(
            location, f"{what} has element type {element}; the types are {', '.join(legal)}"
        )


def _check_names(owner: str, names: Iterable[str], legal: Sequence[str]) -> None:
    for name in names:
        if name.startswith("gemm.") and name not in legal:
            allowed = ", ".join(legal) or "none, as it is a scalar"
            raise Error(f"{owner} cannot have '{name}'; its gemm attributes: {allowed}")


def _check_function_attributes(function: ir.OpView) -> None:
    _check_names("the function", map(str, function.attributes), FUNCTION_ATTRIBUTES)
    target_of(function)
    parse_preset(read(function, "gemm.config"))
    for flag in FLAGS:
        if read(function, flag, True) is not True:
            raise Error(f"'{flag}' is {function.attributes[flag]}; it must be true or absent")


def _check_parameter_attributes(what: str, value: Value, attributes: dict[str, object]) -> None:
    is_tensor = isinstance(value.type, ir.ShapedType)
    legal = (ALIGN, SHAPE_HINT, *(PACKED_AXIS, INTERLEAVED, SMALL_ZEROS) * is_packed(value))
    _check_names(what, attributes, legal if is_tensor else ())
    if PACKED_AXIS in attributes:
        _check_packed_axis(what, value, attributes[PACKED_AXIS])
    if INTERLEAVED in attributes and (
        attributes[INTERLEAVED] is not True
        or dtype_of_value(value).name not in INTERLEAVED_TYPES
        or PACKED_AXIS in attributes
    ):
        raise Error(
            f"'{INTERLEAVED}' of {what} must be true, and on one of "
            f"{', '.join(mlir_names(INTERLEAVED_TYPES))} without '{PACKED_AXIS}'"
        )
    if SMALL_ZEROS in attributes and (
        attributes[SMALL_ZEROS] is not True or dtype_of_value(value).name != "u4"
    ):
        raise Error(f"'{SMALL_ZEROS}' of {what} must be true, and on ui4")
    if ALIGN in attributes:
        _check_align(what, value, attributes[ALIGN])
    if SHAPE_HINT in attributes:
        _check_shape_hint(what, value, attributes[SHAPE_HINT])


def _check_packed_axis(what: str, value: Value, dim: object) -> None:
    rank = len(shape_of(value))
    if type(dim) is not int or not 0 <= dim < rank:
        raise Error(
            f"'{PACKED_AXIS}' of {what} is {dim}; it must be a dimension, from 0 and below {rank}"
        )


def _check_align(what: str, value: Value, align: object) -> None:
    least = dtype_of_value(value).bytes
    if type(align) is not int or align < least or align.bit_count() != 1:
        raise Error(
            f"'{ALIGN}' of {what} is {align}; it must be a power of two, in bytes, "
            f"and at least the element's {least}"
        )


def _check_shape_hint(what: str, value: Value, hint: object) -> None:
    shape = shape_of(value)
    shown = list(hint) if isinstance(hint, tuple) else hint
    found = f"'{SHAPE_HINT}' of {what} is {shown}"
    if not isinstance(hint, tuple) or len(hint) != len(shape):
        raise Error(f"{found}; it must be an array<i64: ...> of length {len(shape)}")
    if any(size < 0 for size in hint):
        raise Error(f"{found}; a size must be 0 or more")
    if any(0 <= fixed != size for fixed, size in zip(shape, hint, strict=True)):
        raise Error(f"{found}; it must agree with the static sizes of {value.type}")
