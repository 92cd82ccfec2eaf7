"""Random products in groups and with gates, for hypothesis. Their sums are exact in any order."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from hypothesis import strategies as st
from support.fuzzing.products import products
from support.gathers import picks, take
from support.guarded import ROW_MAJOR
from support.products import Product

import gemmc
from gemmc.dialect.plan.workload import K, M, N, WorkTiles
from gemmc.runtime.dtypes import DTYPES


@dataclass(frozen=True)
class Partitioned:
    """Each of the `gates` has its own operand along `gate_axis`, or if `is_split` a part of one.

    With a `window`, further results combine that many rows. Along a `gathered_axis`, an index picks
    from the left operand if that is M, and else from the right one.
    """

    case: Product
    grouped_axis: str | None
    gates: int
    is_split: bool
    gate_axis: str
    window: int | None
    gathered_axis: str | None = None

    @property
    def structure(self):
        is_split = self.is_split and self.gates > 1
        combines_rows = bool(self.window) or (is_split and self.gate_axis == M)
        return {
            "accumulators": (self.gates, 1) if self.gate_axis == M else (1, self.gates),
            "is_split": is_split,
            "gathered": self.gathered_axis and self._gathered_side,
            "tiles": WorkTiles(self.grouped_axis, self.grouped_axis == M and combines_rows),
        }

    @property
    def planned_case(self):
        """An operand loses its alignment if groups or an index cut its contiguous axis."""
        cut = [{self.structure["tiles"].unaligned_axis} - {K}, set()]
        cut[self._gathered_side].add(self.gathered_axis)
        changes = [
            {"layout": replace(x.layout, align=1)}
            if (K if x.layout.order == "row" else axis) in own
            else {}
            for x, axis, own in zip((self.case.a, self.case.b), (M, N), cut, strict=True)
        ]
        return self.case.but(*changes)

    @property
    def can_gather(self):
        """Whether one kernel takes the index: lines share no scales, and gates share the lines."""
        (operand, *others), is_depth = self._operands[self._gathered_side], self.gathered_axis == K
        blocks = [(s.depth if is_depth else s.rows, s) for s in operand.scalings]
        is_plain = all((n == 1 and not s.swizzled) or not (n or s.zero) for n, s in blocks)
        is_packed = operand.dtype == "b1" or (is_depth and DTYPES[operand.dtype].packed)
        return is_plain and not (others or is_packed)

    @property
    def is_batched(self):
        if self.grouped_axis:
            return self.grouped_axis == K
        return self.case.a.batched or self.case.b.batched

    def traced(self, arguments):
        """Takes what it needs from an iterator."""
        case = self.case
        lhs, rhs = ([x.traced(arguments, case.count) for x in side] for side in self._operands)
        ends = next(arguments) if self.grouped_axis else None
        if self.gathered_axis:
            side, index = (lhs, rhs)[self._gathered_side], next(arguments)
            side[0] = side[0][..., index] if self.gathered_axis == K else side[0][..., index, :]
        parts = [gemmc.matmul(a, w.mT, ends=ends, **case.options) for a in lhs for w in rhs]
        return self._combined(parts, gemmc.split)

    def windows(self, product):
        if not self.window:
            return ()
        return gemmc.pool(product, (self.window, 1), "min"), product[..., 1 :: self.window, :] + 1

    def fitted(self, sizes):
        """A part of a split holds whole blocks of scales, and is as aligned as its operand."""
        units = {M: [self.window or 1], N: []}
        if self._copies < self.gates:
            operand = self.case.a if self.gate_axis == M else self.case.b
            units[self.gate_axis] += [s.rows or 1 for s in operand.scalings]
            units[self.gate_axis] += [16] * (operand.layout.order == "column")
        return sizes | {x: sizes[x] + -sizes[x] % math.lcm(*units[x]) for x in units}

    def filled(self, arrays, sizes, cuts):
        """The arguments, and NumPy's result. `cuts` are the groups' ends, as fractions."""
        sizes = sizes | {self.gate_axis: sizes[self.gate_axis] * self.gates // self._copies}
        sides = zip(self._operands, self.case.shapes(sizes), strict=False)
        arguments, matrices, ends = [], [], []
        for seed, (x, shape) in enumerate((x, shape) for side, shape in sides for x in side):
            parts, matrix = x.filled(arrays, shape, seed, small=True)
            arguments += parts
            matrices.append(matrix)
        if self.grouped_axis:
            ends = sorted(round(cut * sizes[self.grouped_axis]) for cut in cuts[: sizes["b"]])
            arguments.append(arrays.input(ends, "i32"))
        lefts = len(self._operands[0])
        if self.gathered_axis:
            at, axis = lefts * self._gathered_side, -1 if self.gathered_axis == K else -2
            index = picks(count := matrices[at].shape[axis], among=count)
            arguments.append(arrays.input(index, "i32"))
            matrices[at] = take(matrices[at], index, axis)
        parts = [self._multiplied(a, w, ends) for a in matrices[:lefts] for w in matrices[lefts:]]
        return arguments, self._combined(parts, np.split)

    def _multiplied(self, a, w, ends):
        def times(a, w):
            w = w.swapaxes(-1, -2)
            return (1 - a) @ w + a @ (1 - w) if self.case.options.get("op") == "xor_popc" else a @ w

        groups = [slice(*bounds) for bounds in pairwise([0, *ends])]
        if self.grouped_axis == K:
            return np.stack([times(a[:, group], w[:, group]) for group in groups])
        if self.grouped_axis == M:
            rows = np.vstack([times(a[group], w[index]) for index, group in enumerate(groups)])
            return np.pad(rows, [(0, len(a) - len(rows)), (0, 0)])
        return times(a, w)

    def _combined(self, parts, split):
        """Each gate counts with a weight of its own."""
        if len(parts) < self.gates:
            parts = split(parts[0], self.gates, axis=-2 if self.gate_axis == M else -1)
        return sum((-index * part for index, part in enumerate(parts[1:], 1)), parts[0])

    @property
    def _gathered_side(self):
        return int(self.gathered_axis != M)

    @property
    def _copies(self):
        return 1 if self.is_split else self.gates

    @property
    def _operands(self):
        """The left ones, and the right."""
        sides = ((M, self.case.a), (N, self.case.b))
        return [[x] * (self._copies if axis == self.gate_axis else 1) for axis, x in sides]


@st.composite
def partitioned(draw, rng):
    """Hypothesis favours its first choices, and a run has few examples; `rng` is fair."""
    case, axis = draw(products()), rng.choice([M, K, None])
    if axis:
        case = case.but({"batched": False}, {"batched": axis == M})
    if rng.random() < 0.5:
        # Only these go by TMA, and so reach clusters and the producer of scales.
        case = case.but({"layout": ROW_MAJOR}, {"layout": ROW_MAJOR})
    gates, is_split = rng.choice([1, 1, 2, 2, 3]), rng.random() < 0.5
    gate_axis = rng.choice([M, N, N]) if gates > 1 else N
    window = rng.choice([None, None, 2, 8]) if axis == M else None
    problem = Partitioned(case, axis, gates, is_split, gate_axis, window)
    gathered = replace(problem, gathered_axis=rng.choice([M, M, N, K]))
    return gathered if gathered.can_gather and rng.random() < 0.6 else problem
