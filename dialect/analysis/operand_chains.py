"""Reads a verified function as contractions, whose operands are an argument and its scalings.

Transposes disappear into the axes. An exact widening disappears too, since it changes no value.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import (
    Use,
    argument_behind,
    is_loaded,
    operand_uses,
    product_use,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.ir.attributes import argument_attributes, read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.function_attrs import RAGGED_PARTS
from gemmc.dialect.ops.problem import Append, Decompress, Matmul, Scale, Slice
from gemmc.dialect.plan.workload import Contraction, M
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import ZEROS_RANGE

# On a 4-bit argument: its values lie in `runtime.weights.interleaved_order`.
INTERLEAVED = "gemm.interleaved"
# On an argument of ui4: its innermost scaling's zero points are whole and within `ZEROS_RANGE`.
SMALL_ZEROS = "gemm.small_zeros"


@dataclass(frozen=True)
class Scaling:
    """One `gemm.scale`.

    `scales` and `zeros` are arguments, with the axis of each of their dimensions; or they are
    scalars or arguments of rank 0, with no axes. `block` goes by axis, and -1 is the whole of one.
    """

    scales: Use
    zeros: Use | None
    block: dict[str, int]
    swizzled: bool = False


@dataclass(frozen=True)
class OperandChain:
    """An operand: an argument, or one of its equal `parts`, under `scalings` from the innermost.

    `dtype` says how the argument's bits are read, which its MLIR type alone does not: `i1` is "b1"
    here, and `i8` under an `arith.extui` is "u8". A `gemm.take` of an argument counts as one.
    The `appended` arguments have its axes, and follow it along K; or along its other axis, if it
    has the `ends` of all the pieces.
    """

    argument: Use
    dtype: str
    scalings: tuple[Scaling, ...]
    interleaved: bool = False
    parts: int = 1
    # A part may start inside a scale block.
    is_ragged: bool = False
    # If it is 2:4 sparse. The argument then has only half of K.
    metadata: Use | None = None
    appended: tuple[Value, ...] = ()
    ends: tuple[int, ...] = ()


def contractions_of(function: ir.OpView) -> list[Contraction[OperandChain]]:
    """One for each product, or each part of a split one, with the axes that the product sees."""
    (lhs, rhs), *others = pairs = list(map(operand_chains, products_of(function)))
    if others:
        shares_lhs = all(other == lhs for other, _ in others)
        return [Contraction(*p, (0, i) if shares_lhs else (i, 0)) for i, p in enumerate(pairs)]
    for use in uses_in_order(result_uses(function), shapes=True):
        op = use.value.owner
        if isinstance(op, Slice) and op.is_split:
            parts, axis = max(zip(op.divisors, operand_uses(use)[0].axes, strict=True))
            is_ragged = read(function, RAGGED_PARTS, False)
            part = replace(lhs if axis == M else rhs, parts=parts, is_ragged=is_ragged)
            if axis == M:
                return [Contraction(part, rhs, (i, 0)) for i in range(parts)]
            return [Contraction(lhs, part, (0, i)) for i in range(parts)]
    return [Contraction(lhs, rhs)]


def operand_chains(product: Matmul) -> tuple[OperandChain, OperandChain]:
    """With the axes that the product itself sees: (..., m, k) and (..., k, n)."""
    lhs, rhs = operand_uses(product_use(product))
    return _chain(lhs), _chain(rhs)


def links_of(operand: Use) -> list[Use]:
    """Every value from an operand down to its argument, in that order."""
    links = [operand]
    while not is_loaded(links[-1].value):
        links.append(operand_uses(links[-1])[0])
    return links


def operand_dtype(value: Value, unsigned: bool = False) -> str:
    """The type of an operand's elements. `unsigned` reads a signless integer as unsigned."""
    dtype = dtype_of_value(value)
    if dtype.kind == "bool":
        return "b1"
    twin = f"u{dtype.bits}"
    return twin if unsigned and dtype.kind == "signed" and twin in DTYPES else dtype.name


def _chain(operand: Use) -> OperandChain:
    *links, argument = links_of(operand)
    ops: list[Any] = [link.value.owner for link in links]
    unsigned = any(op.operation.name == "arith.extui" for op in ops)
    scalings = [_scaling(link) for link in reversed(links) if isinstance(link.value.owner, Scale)]
    dtype = operand_dtype(argument.value, unsigned)
    metadata = next(
        (Use(x.metadata, argument.axes) for x in ops if isinstance(x, Decompress)), None
    )
    appends = (link for link in reversed(links) if isinstance(link.value.owner, Append))
    tails = (operand_uses(link, shapes=True)[1] for link in appends)
    return OperandChain(
        *(argument, dtype, tuple(scalings), is_interleaved(argument.value)),
        metadata=metadata,
        appended=tuple(links_of(tail)[-1].value for tail in tails),
        ends=tuple(sorted({end for op in ops if isinstance(op, Append) for end in op.ends})),
    )


def is_interleaved(argument: Value) -> bool:
    return _has_attribute(argument, INTERLEAVED)


def centred_digits(chain: OperandChain) -> int | None:
    """The significant bits of a 4-bit integer less its zero point, if the problem bounds those."""
    zeros = [scaling.zeros for scaling in chain.scalings]
    if chain.dtype not in ("i4", "u4") or not zeros or not zeros[0] or any(zeros[1:]):
        return None
    if isinstance(constant := zeros[0].value.owner, arith.ConstantOp):
        low = high = constant.literal_value
    elif _has_attribute(chain.argument.value, SMALL_ZEROS):
        low, high = ZEROS_RANGE
    else:
        return None
    least, greatest = DTYPES[chain.dtype].finite_range
    largest = float(max(greatest - low, high - least))
    # A power of two has one significant bit, so the number below it decides.
    return int(largest - 1).bit_length() if largest.is_integer() and low % 1 == 0 else None


def _has_attribute(argument: Value, name: str) -> bool:
    parameter: Any = ir.BlockArgument(argument_behind(argument))
    return name in argument_attributes(parameter.owner.owner)[parameter.arg_number]


def _scaling(scaled: Use) -> Scaling:
    op = scaled.value.owner
    assert isinstance(op, Scale)
    _, scales, *zeros = (
        links_of(use)[-1] if use.axes else use for use in operand_uses(scaled, shapes=True)
    )
    block = dict(zip(scaled.axes[-2:], op.block, strict=True))
    return Scaling(scales, zeros[0] if zeros else None, block, op.swizzled)
