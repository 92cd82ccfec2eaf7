"""Judges a kernel's results against the evaluator's."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.analysis.axes import Use, product_of, result_uses, uses_in_order
from gemmc.dialect.analysis.operand_chains import OperandChain, operand_chains
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ops.problem import Matmul, Reduce
from gemmc.dialect.plan.workload import WHOLE, K
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES

Array = np.ndarray[Any, Any]

F32_EPSILON = 2.0**-23
# What the epilogue's own roundings may add up to, in units of f32's last place.
EPILOGUE_ULPS = 16
# `fastmath<afn>` allows the hardware's tanh, which has about 11 good bits.
APPROXIMATE_EPSILON = 2.0**-9
# What a sum of the epilogue may be wrong by, in units of the last place of its terms' 2-norm.
SUM_ULPS = 64
EXACT_OPS = ("gemm.transpose", "gemm.broadcast", "gemm.per_group", "gemm.slice", "arith.constant")
# A float that is a hair from a whole number may fall on its other side.
SHARE_OFF_BY_ONE = 1e-3

# Bounds on a product's error, as shares of its size. Each is several standard deviations.
TF32_ERROR = 2.0**-8
# Of a narrow sum over `PROMOTION_DEPTH` of K. Hopper's fp8 instructions keep about 14 bits.
FP8_SUM_ERROR = 2.0**-8
F16_SUM_ERROR = 2.0**-7
PROMOTION_DEPTH = 128
# Of a scaled operand that is rounded to 16 bits, in units of that type's last place.
SCALED_OPERAND_ULPS = 3


@dataclass(frozen=True)
class Comparison:
    """`worst` indexes the element that is furthest from its tolerance."""

    largest_error: float
    mismatches: int
    worst: tuple[int, ...] = ()
    found: float = 0
    expected: float = 0


def compare_results(
    function: ir.OpView, arguments: Sequence[Any], results: Sequence[Array], k: int
) -> list[Comparison]:
    product = product_of(function)
    assert product is not None
    exact, rounded = evaluate(function, arguments, wide=True), evaluate(function, arguments)
    # The epilogue may magnify the product's error or hide it, so it is taken through.
    error, of_sums = product_error(product, k), _sum_error(function)
    edges = [
        evaluate(
            function, arguments, wide=wide, product_error=sign * error, sum_error=sign * of_sums
        )
        for sign in ((-1, 1) if error or of_sums else ())
        for wide in (True, False)
    ]
    with np.errstate(all="ignore"):
        return [
            compare(
                found,
                exact[i],
                rounded[i],
                _epsilon(use),
                k,
                edges=[edge[i] for edge in edges],
                integers_only=_is_all_integer(use),
            )
            for i, (use, found) in enumerate(zip(result_uses(function), results, strict=True))
        ]


def product_error(product: Matmul, k: int) -> float:
    """What the product may be wrong by. It is 0 where sums of the random data are exact."""
    if dtype_of_value(product.result).name != "f32":
        return 0.0
    lhs, rhs = chains = operand_chains(product)
    names = {lhs.dtype, rhs.dtype}
    error = 0.0
    if "f32" in names or lhs.scalings or rhs.scalings:
        error += F32_EPSILON * (EPILOGUE_ULPS + 4 * math.sqrt(k))
    if product.precision == "tf32":
        error += TF32_ERROR
    growth = math.sqrt(max(k / PROMOTION_DEPTH, 1)) if product.fast_accum else 1.0
    if product.acc == "f16":
        error += F16_SUM_ERROR * growth
    elif names & {*FP8_TYPES} and all(DTYPES[name].bits <= 8 for name in names):
        error += FP8_SUM_ERROR * growth
    for wide, narrow in (chains, chains[::-1]):
        is_rounded = _scaled_early(narrow) or DTYPES[narrow.dtype].table
        if DTYPES[wide.dtype].bits == 16 > DTYPES[narrow.dtype].bits and is_rounded:
            error += SCALED_OPERAND_ULPS * 2.0 ** -DTYPES[wide.dtype].mantissa
    return error


def compare(
    found: Array,
    exact: Array,
    rounded: Array,
    epsilon: float,
    k: int,
    *,
    edges: Sequence[Array] = (),
    integers_only: bool = False,
) -> Comparison:
    """An element may be near `exact`, in float64, or `rounded`, in the function's own types.

    The second serves functions whose own rounding or overflow decides the answer. `edges` are the
    results of the least and the greatest product allowed, and anything between them is right too.
    """
    if found.size == 0:
        return Comparison(0, 0)
    is_integer = found.dtype.kind in "iub"
    differs = (found != exact) & (found != rounded) if integers_only else False
    found, exact, rounded = (array.astype(np.float64) for array in (found, exact, rounded))
    from_exact = _distance(found, exact)
    error = np.minimum(from_exact, _distance(found, rounded))
    if edges:
        span = [exact, *(edge.astype(np.float64) for edge in edges)]
        nearest = np.clip(found, reduce(np.fmin, span), reduce(np.fmax, span))
        error = np.minimum(error, np.where(np.isnan(found), np.inf, _distance(found, nearest)))
    if is_integer:
        rare = not integers_only and np.count_nonzero(error) <= SHARE_OFF_BY_ONE * error.size
        # Two i64 that differ may be equal as floats.
        share = error if rare else 2 * np.maximum(error, differs)
    else:
        share = error / _tolerance(exact, epsilon, k)
    worst = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))
    return Comparison(
        float(from_exact.max()),
        int(np.count_nonzero(share > 1)),
        worst,
        float(found[worst]),
        float(exact[worst]),
    )


def _distance(found: Array, expected: Array) -> Array:
    """A NaN or an infinity is at 0 from its like, and infinitely far from anything else."""
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    distance = np.abs(np.where(same, 0, found) - np.where(same, 0, expected))
    return np.where(np.isnan(distance), np.inf, distance)


def _tolerance(exact: Array, epsilon: float, k: int) -> Array:
    """One unit in the last place, of the element or, where terms cancel, of a typical one."""
    magnitude = np.where(np.isfinite(exact), np.abs(exact), 0)
    # A quantile, so that a few huge elements do not excuse errors in all the others.
    typical = np.quantile(magnitude[magnitude > 0], 0.75) if magnitude.any() else 1.0
    unit = min(epsilon, F32_EPSILON) or F32_EPSILON  # Finer only if every step is in f64.
    relative = epsilon + unit * (EPILOGUE_ULPS + math.sqrt(k))
    tolerance: Array = relative * np.maximum(magnitude, typical)
    return tolerance


def _sum_error(function: ir.OpView) -> float:
    """A kernel adds in its own order, and each term brings the error of the steps before it."""
    errors = [
        _epsilon(use) + SUM_ULPS * _rounding_of(use.value)
        for use in uses_in_order(result_uses(function))
        if isinstance(op := use.value.owner, Reduce) and op.kind not in ("max", "min")
    ]
    return max(errors, default=0.0)


def _epsilon(result: Use) -> float:
    """Of the coarsest step from the product to a result."""
    return max(_rounding_of(use.value) for use in uses_in_order([result]) if K not in use.axes)


def _is_all_integer(result: Use) -> bool:
    return all(dtype_of_value(use.value).kind != "float" for use in uses_in_order([result]))


def _scaled_early(chain: OperandChain) -> bool:
    """Whether a scaling cannot wait until the whole sum is known."""
    return any(s.block[K] != WHOLE or s.zeros is not None for s in chain.scalings)


def _rounding_of(value: Value) -> float:
    op: Any = value.owner
    dtype = dtype_of_value(value)
    if isinstance(op, ir.Block) or op.operation.name in EXACT_OPS or dtype.kind != "float":
        return 0.0
    flags = str(op.attributes["fastmath"]) if "fastmath" in op.attributes else ""
    approximate = op.operation.name.startswith("math.") and re.search(r"afn|<fast>", flags)
    return max(2.0**-dtype.mantissa, APPROXIMATE_EPSILON if approximate else 0)
