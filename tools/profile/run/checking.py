"""Judges results against the evaluator's, in float64.

A check is made affordable by sampling a result, or by running the kernel on a smaller problem.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.analysis.extents import extents_of, parameters_of
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.ir.casts import Array
from gemmc.dialect.ops.problem import Broadcast, Convert, Decompress, Matmul, Scale, Transpose
from gemmc.dialect.plan.workload import BATCH, K, M, N, Sizes
from gemmc.tools.check.comparison import Comparison, compare_results
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.type_names import bits
from gemmc.tools.profile.plan.defaults import FAST_ACCUM
from gemmc.tools.profile.plan.problems import Subject, function_of
from gemmc.tools.profile.rows import INCORRECT, PASSED, Outcome
from gemmc.tools.profile.run.data import Data, bits_of

# Of each operand, the reference reads about this many elements.
_ELEMENTS = 2**22
_FEWEST, _MOST, _BATCHES = 128, 1024, 3
# Smaller sizes keep their remainder by this, and so their ragged edges and their whole windows.
_STEP = 128

# CUTLASS's, for whichever of the two flags is left out.
_EPSILON, _NONZERO_FLOOR = 0.05, 2.0**-8
# A tensor core truncates its f32 sum once in about this much of K.
_TRUNCATION_DEPTH = 16


def is_separable(function: ir.OpView) -> bool:
    """Whether a result's element depends only on its own row and column, not on their place."""
    return all(
        type(op) in (Matmul, Scale, Decompress, Transpose, Broadcast, Convert)
        or not op.operation.name.startswith("gemm.")
        for op in body_of(function)
    )


class Sample:
    """Rows, columns and batches from all over a problem, which make a smaller one."""

    def __init__(self, function: ir.OpView, sizes: Sizes, seed: int) -> None:
        extents = extents_of(function)
        values = [value for value, _ in parameters_of(function)]
        # For each dimension of each argument and result, its extent and what one element covers.
        self._dimensions = [
            [(x.axis, x.block) for x in extents.of_value.get(value, ())] for value in values
        ]
        self._indices: dict[str, Array] = {}
        generator = np.random.default_rng(seed)
        wanted = min(max(_ELEMENTS // sizes.k, _FEWEST), _MOST)
        for axis, count in ((BATCH, _BATCHES), (M, wanted), (N, wanted)):
            name, size = extents.of_axis.get(axis), getattr(sizes, axis)
            is_free = name not in (None, extents.of_axis[K], *extents.static)
            if is_free and size > count and is_separable(function):
                blocks = (block for each in self._dimensions for own, block in each if own == name)
                self._indices[str(name)] = _spread(generator, size, count, math.lcm(*blocks))

    def __bool__(self) -> bool:
        return bool(self._indices)

    def __str__(self) -> str:
        return "a sample of " + " ".join(f"{name}={len(x)}" for name, x in self._indices.items())

    def of(self, arrays: list[Any], first: int = 0) -> list[Any]:
        """`first` is the position of the first array among the arguments and the results."""
        return list(map(self._take, arrays, self._dimensions[first:]))

    def _take(self, array: Any, dimensions: list[tuple[str, int]]) -> Any:
        for dim, (name, block) in enumerate(dimensions):
            if name in self._indices and block > 0:
                array = array.take(np.unique(self._indices[name] // block), dim)
        return array


def _spread(generator: np.random.Generator, size: int, count: int, unit: int) -> Array:
    """Whole units, so that they keep their scales: the first, the last, and one of each stretch."""
    units = -(-size // unit)
    edges = np.linspace(0, units, min(max(count // unit, 2), units) + 1).astype(int)
    chosen = np.unique([0, *generator.integers(edges[:-1], edges[1:])[1:-1], units - 1])
    indices: Array = (chosen[:, None] * unit + np.arange(unit)).ravel()
    return indices[indices < size]


def work_of(sizes: Sizes) -> int:
    """Multiply-adds, counting the idle part of a tile."""
    return sizes.batch * max(sizes.m, _STEP) * max(sizes.n, _STEP) * sizes.k


def shrunk(function: ir.OpView, sizes: Sizes, work: int) -> Sizes:
    """Halves the longest extents that no type fixes, until that is all the work or none is left."""
    extents = extents_of(function)
    while work_of(sizes) > work:
        halves = {}
        for axis, name in extents.of_axis.items():
            size = getattr(sizes, axis)
            step = 2 if axis == BATCH else _STEP * extents.parts_along(name)
            if name not in extents.static and size >= 2 * step:
                halves[name] = size // step, size % step + size // step // 2 * step
        if not halves:
            break
        longest = max(halves, key=halves.__getitem__)
        tied = [axis for axis, name in extents.of_axis.items() if name == longest]
        sizes = replace(sizes, **dict.fromkeys(tied, halves[longest][1]))
    return sizes


class Checker:
    """For one problem's data. Kernels often agree to the bit, and then share a verdict."""

    def __init__(self, subject: Subject, data: Data, options: Options) -> None:
        self._subject = subject
        self._data = data
        self._options = options
        self._function = function_of(subject.mlir)
        self._sample = Sample(self._function, data.sizes, options.seed)
        self._arguments = self._sample.of(data.arguments)
        self._verdicts: dict[bytes, Outcome] = {}

    def check(self) -> Outcome:
        """Of what the data's results hold now."""
        results = self._data.results
        if self._sample and (unwritten := sum(map(_count_poison, results))):
            return Outcome(INCORRECT, f"{unwritten:,} elements were never written")
        sampled = self._sample.of(results, len(self._arguments))
        key = hashlib.sha256(b"".join(result.tobytes() for result in sampled)).digest()
        if key not in self._verdicts:
            self._verdicts[key] = self._verdict(self._compare(sampled))
        return self._verdicts[key]

    def reference(self) -> list[Array]:
        return evaluate(self._function, self._data.arguments)

    def _compare(self, results: Sequence[Array]) -> list[Comparison]:
        epsilon, floor = self._options.epsilon, self._options.nonzero_floor
        if epsilon is None and floor is None:
            return compare_results(self._function, self._arguments, results, self._roundings())
        epsilon = _EPSILON if epsilon is None else epsilon
        floor = _NONZERO_FLOOR if floor is None else floor
        pairs = zip(results, evaluate(self._function, self._arguments), strict=True)
        return [compare_as_cutlass(found, expected, epsilon, floor) for found, expected in pairs]

    def _roundings(self) -> int:
        """The tolerance grows with the root of this, as unbiased roundings add up.

        A sum of 16-bit products that never leaves the tensor cores is truncated instead. Its error
        grows with K itself, unless the data is such that it adds up exactly.
        """
        k, product = self._data.sizes.k, self._subject.product
        is_exact = self._subject.is_users and not self._options.dist
        is_truncated = max(map(bits, product.types[:2])) <= 16 and product.math != FAST_ACCUM
        return max(k, (2 * k // _TRUNCATION_DEPTH) ** 2) if is_truncated and not is_exact else k

    def _verdict(self, comparisons: Sequence[Comparison]) -> Outcome:
        where = f", on {self._sample}" if self._sample else ""
        for each in comparisons:
            if each.mismatches:
                return Outcome(
                    INCORRECT,
                    f"{each.mismatches:,} elements are wrong{where}; the worst, at "
                    f"{list(each.worst)}, is {each.found:.8g} and should be {each.expected:.8g}",
                )
        largest = max(each.largest_error for each in comparisons)
        return Outcome(PASSED, f"largest error {largest:.3g}{where}")


def compare_as_cutlass(found: Array, expected: Array, epsilon: float, floor: float) -> Comparison:
    """Integers must be equal, and so must floats if `epsilon` is 0."""
    epsilon = 0 if found.dtype.kind in "iub" else epsilon
    a, b = np.atleast_1d(found.astype(np.float64), expected.astype(np.float64))
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        error, size = np.where(same, 0, np.abs(a - b)), np.abs(a) + np.abs(b)
        bound = epsilon * np.where((a == 0) | (b == 0) | (size < floor), floor, size)
        wrong = ~(same | (error < bound))
    worst = tuple(map(int, np.unravel_index(np.where(wrong, error, -1).argmax(), a.shape)))
    return Comparison(float(error.max()), int(wrong.sum()), worst, float(a[worst]), float(b[worst]))


def _count_poison(result: Array) -> int:
    """Among integers it may be a true value."""
    if result.dtype.kind in "iub":
        return 0
    return int(np.count_nonzero(bits_of(result) == np.iinfo(bits_of(result).dtype).max))
