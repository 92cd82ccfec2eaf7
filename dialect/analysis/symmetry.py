"""Finds whether a kernel's results are symmetric matrices, so that one triangle gives them all.

Each value has a *term*: the expression for its element (m, n). A result is symmetric if exchanging
m and n gives the same term. Only the order of a commutative op's operands may differ, since any
other law of algebra changes how floats round.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import (
    Use,
    is_loaded,
    operand_uses,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.analysis.operand_chains import operand_chains
from gemmc.dialect.ops.problem import (
    Append,
    Broadcast,
    Iota,
    Matmul,
    Reduce,
    Scale,
    Slice,
    Transpose,
)
from gemmc.dialect.ops.problem_heads import Crop, Exchange
from gemmc.dialect.plan.workload import AXIS_AFTER_SWAP, IN_BITS, IN_VALUE

_COMMUTATIVE = {
    *(f"arith.{name}" for name in ("addf", "addi", "mulf", "muli", "andi", "ori", "xori")),
    *(f"arith.{end}{kind}" for end in ("max", "min") for kind in ("imumf", "numf", "si", "ui")),
}
# The predicates that test for equality or for NaN, as MLIR numbers them.
_UNDIRECTED = {"arith.cmpi": (0, 1), "arith.cmpf": (1, 6, 7, 8, 13, 14)}
_AS_WRITTEN = {axis: axis for axis in AXIS_AFTER_SWAP}


def symmetry_of(function: ir.OpView) -> str | None:
    """How far a kernel's results are symmetric, as `Workload.symmetry` has it."""
    products = products_of(function)
    lhs, rhs = operand_chains(products[0])
    is_gram = lhs.argument.value == rhs.argument.value
    if products[0].grouped_axis or not (is_gram or any(map(_is_vouched_for, products))):
        return None
    results = result_uses(function)
    uses = list(uses_in_order(results, shapes=True))
    ops = [use.value.owner for use in uses]
    if any(isinstance(op, Crop | Exchange | Slice | Reduce) for op in ops):
        return None
    if any(isinstance(op, Broadcast) and op.period for op in ops):
        return None
    if all(product.symmetric for product in products) and all(map(_reads_product, results)):
        return IN_VALUE
    numbers: dict[Hashable, int] = {}
    plain, mirrored = (_terms(uses, axes, numbers) for axes in (_AS_WRITTEN, AXIS_AFTER_SWAP))
    if any(plain[result] != mirrored[result] for result in results):
        return None
    # An FMA takes one of two mirrored products unrounded. Scales and the terms of an f32 operand
    # are applied in an order too.
    may_fuse = any(plain[x] != mirrored[x] and _may_end_in_multiply(x) for x in uses)
    is_ordered = not is_gram or bool(lhs.scalings) or lhs.dtype == "f32"
    return IN_VALUE if may_fuse or is_ordered else IN_BITS


def _is_vouched_for(product: Matmul) -> bool:
    return product.symmetric or product.symmetric_sums


def _reads_product(result: Use) -> bool:
    """A mask of indices takes only its shape from the product, so no promise covers it."""
    return any(isinstance(use.value.owner, Matmul) for use in uses_in_order([result]))


def _may_end_in_multiply(use: Use) -> bool:
    """Functions such as `exp` do once they are lowered, and so does a division by 2."""
    name = "" if is_loaded(use.value) else use.value.owner.operation.name
    return name in ("arith.mulf", "arith.divf") or name.startswith("math.")


def _terms(
    uses: list[Use], axes: Mapping[str, str], numbers: dict[Hashable, int]
) -> dict[Use, int]:
    """Each use's term, with its axes renamed. Equal terms get one of the `numbers`."""
    terms: dict[Use, int] = {}
    for use in uses:
        op: Any = use.value.owner
        along = tuple(axes.get(axis, axis) for axis in use.axes)
        operands = [terms[operand] for operand in operand_uses(use, shapes=True)]
        if isinstance(op, Transpose) or (isinstance(op, Broadcast) and {*op.blocks} <= {1}):
            terms[use] = operands[0]
        else:
            terms[use] = numbers.setdefault(_term(use, along, operands), len(numbers))
    return terms


def _term(use: Use, along: tuple[str, ...], operands: list[int]) -> Hashable:
    op: Any = use.value.owner
    if is_loaded(use.value):
        return use.value, along
    name = op.operation.name
    match op:
        case Matmul() if _is_vouched_for(op):
            return use.value
        case Iota():
            return name, along[op.axis]
        case Broadcast():
            blocks = zip((along[dim] for dim in op.dims), op.blocks, strict=True)
            return name, frozenset(blocks), operands[0]
        case Append():
            return name, *operands
        case Scale():
            return name, frozenset(zip(along[-2:], op.block, strict=True)), op.swizzled, *operands
    if name == "arith.constant" and use.axes:
        return name, op.attributes["value"].get_splat_value()
    attributes = {key: op.attributes[key] for key in op.attributes}
    is_undirected = name in _UNDIRECTED and attributes["predicate"].value in _UNDIRECTED[name]
    if isinstance(op, Matmul) or name in _COMMUTATIVE or is_undirected:
        operands = sorted(operands)
    element = getattr(use.value.type, "element_type", use.value.type)
    number = list(op.results).index(use.value)
    return name, number, element, frozenset(attributes.items()), *operands
