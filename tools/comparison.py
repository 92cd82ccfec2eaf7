"""Judges a kernel's results against the evaluator's."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from mlir import ir

from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.indexing import Use, result_uses, uses_in_order

Array = np.ndarray[Any, Any]

F32_EPSILON = 2.0**-23
# What the epilogue's own roundings may add up to, in units of f32's last place.
EPILOGUE_ULPS = 16
# `fastmath<afn>` allows the hardware's tanh, which has about 11 good bits.
APPROXIMATE_EPSILON = 2.0**-9
EXACT_OPS = ("gemm.transpose", "gemm.broadcast", "arith.constant")
# A float that is a hair from a whole number may fall on its other side.
SHARE_OFF_BY_ONE = 1e-3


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
    exact, rounded = evaluate(function, arguments, wide=True), evaluate(function, arguments)
    with np.errstate(all="ignore"):
        return [
            compare(found, wide, narrow, _epsilon(use), k)
            for use, found, wide, narrow in zip(
                result_uses(function), results, exact, rounded, strict=True
            )
        ]


def compare(found: Array, exact: Array, rounded: Array, epsilon: float, k: int) -> Comparison:
    """An element may be near `exact`, in float64, or `rounded`, in the function's own types.

    The second serves functions whose own rounding or overflow decides the answer.
    """
    if found.size == 0:
        return Comparison(0, 0)
    is_integer = found.dtype.kind in "iub"
    found, exact, rounded = (array.astype(np.float64) for array in (found, exact, rounded))
    from_exact = _distance(found, exact)
    error = np.minimum(from_exact, _distance(found, rounded))
    if is_integer:
        rare = np.count_nonzero(error) <= SHARE_OFF_BY_ONE * error.size
        share = error if rare else 2 * error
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
    relative = epsilon + F32_EPSILON * (EPILOGUE_ULPS + math.sqrt(k))
    tolerance: Array = relative * np.maximum(magnitude, typical)
    return tolerance


def _epsilon(result: Use) -> float:
    """Of the coarsest step on the way to a result."""
    return max(_rounding_of(use.value) for use in uses_in_order([result]))


def _rounding_of(value: Value) -> float:
    op: Any = value.owner
    dtype = dtype_of_value(value)
    if isinstance(op, ir.Block) or op.operation.name in EXACT_OPS or dtype.kind != "float":
        return 0.0
    flags = str(op.attributes["fastmath"]) if "fastmath" in op.attributes else ""
    approximate = op.operation.name.startswith("math.") and re.search(r"afn|<fast>", flags)
    return max(float(ml_dtypes.finfo(dtype.numpy).eps), APPROXIMATE_EPSILON if approximate else 0)
