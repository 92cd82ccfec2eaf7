"""Judges results against the evaluator's, in float64."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.ir.casts import Array
from gemmc.tools.check.comparison import Comparison, compare_results
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.type_names import bits
from gemmc.tools.profile.plan.defaults import FAST_ACCUM
from gemmc.tools.profile.plan.problems import Subject, function_of
from gemmc.tools.profile.rows import INCORRECT, PASSED, Outcome
from gemmc.tools.profile.run.data import Data, bits_of
from gemmc.tools.profile.run.sampling import Sample

# CUTLASS's, for whichever of the two flags is left out.
_EPSILON, _NONZERO_FLOOR = 0.05, 2.0**-8
# A tensor core truncates its f32 sum once in about this much of K.
_TRUNCATION_DEPTH = 16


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
