"""Verifies that several products, or the parts of a split, can share one mainloop."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.analysis.axes import (
    body_of,
    dependent_axes,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.analysis.operand_chains import OperandChain, contractions_of, operand_chains
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.limits import MAX_GATES
from gemmc.dialect.ops.problem import Broadcast, Matmul
from gemmc.dialect.ops.problem_reshape import Reduce, Slice


def check_gates(function: ir.OpView) -> None:
    splits = [op for op in body_of(function) if isinstance(op, Slice) and op.is_split]
    if len(products_of(function)) > 1:
        if splits:
            raise splits[0].error("splits a function of several products; use one or the other")
        _check_products(function)
    elif splits:
        _check_splits_agree(function, splits)
        _check_splits_come_first(function)


def _check_products(function: ir.OpView) -> None:
    first, *others = products = products_of(function)
    if len(products) > MAX_GATES:
        raise LocatedError(
            products[MAX_GATES].location,
            f"the function has {len(products)} products; the limit is {MAX_GATES}",
        )
    needed = {use.value for use in uses_in_order(result_uses(function))}
    shared = contractions_of(function)[1].accumulator.index(0)
    own = 1 - shared
    for product in products:
        if product.result not in needed:
            raise product.error("is one of several products, and no result needs its elements")
    for product in others:
        if operand_chains(product)[shared] != operand_chains(first)[shared]:
            raise product.error(
                "shares no operand with the others; the products of a function must all have "
                "the same left operand, or all the same right one"
            )
        if _options(product) != _options(first):
            raise product.error("must have the options, the ends and the type of the first product")
        found, wanted = (_traits(operand_chains(each)[own]) for each in (product, first))
        for trait in wanted:
            if found[trait] != wanted[trait]:
                raise product.error(
                    f"has an operand whose {trait} is {found[trait]}, where the first product's is "
                    f"{wanted[trait]}; they must agree in type, stride order and scaling"
                )


def _options(product: Matmul) -> tuple[object, ...]:
    options = product.op, product.acc, product.precision, product.fast_accum, product.exact
    return (*options, dtype_of_value(product.result), *list(product.operands)[2:])


def _traits(chain: OperandChain) -> dict[str, str]:
    def spell(value: Value, axes: tuple[str, ...]) -> str:
        return f"{dtype_of_value(value).name} ({', '.join(axes)})"

    scalings = [
        f"{spell(*scaling.scales)} in blocks of {list(scaling.block.values())}"
        + (f" with zeros of {spell(*scaling.zeros)}" if scaling.zeros else "")
        for scaling in chain.scalings
    ]
    return {
        "type": f"interleaved {chain.dtype}" if chain.interleaved else chain.dtype,
        "stride order": f"({', '.join(chain.argument.axes)})",
        "scaling": " and ".join(scalings) or "none",
    }


def _check_splits_agree(function: ir.OpView, splits: list[Slice]) -> None:
    axes = dependent_axes(body_of(function))
    (parts, axis), *others = (max(zip(op.divisors, axes[op.source], strict=True)) for op in splits)
    for op, other in zip(splits[1:], others, strict=True):
        if other != (parts, axis):
            raise op.error(
                f"splits {other[1]} into {other[0]}, but another splits {axis} into {parts}; "
                "all the splits of a function must agree"
            )


def _check_splits_come_first(function: ir.OpView) -> None:
    """A value of the full width is computed a part at a time, so only element by element."""
    axes = dependent_axes(body_of(function))
    after_split: set[Value] = set()
    for op in body_of(function):
        if isinstance(op, Slice) and op.is_split:
            if op.source in after_split:
                raise op.error("splits what comes of another split; split the product once")
            after_split.add(op.result)
        elif isinstance(op, Slice | Reduce) and op.source not in after_split:
            raise op.error(_BEFORE_SPLIT)
        elif not after_split.isdisjoint(op.operands):
            if isinstance(op, Broadcast) and op.like in axes and op.like not in after_split:
                raise op.error(_BEFORE_SPLIT)
            after_split.update(op.results)


_BEFORE_SPLIT = (
    "works on the full width of a product that is also split; before a split there may only be "
    "elementwise work, so do this on the parts"
)
