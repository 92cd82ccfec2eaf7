"""Random products in groups and with gates, for hypothesis. Their sums are exact in any order."""

import math
from dataclasses import dataclass

from hypothesis import strategies as st
from support.guarded import ROW_MAJOR
from support.products import Product
from support.random_products import products

import gemmc
from gemmc.dialect.workload import K, M


@dataclass(frozen=True)
class Partitioned:
    """With several `gates`, each has a right operand of its own, or if `is_split` a part of one."""

    case: Product
    grouped_axis: str | None
    gates: int
    is_split: bool

    @property
    def structure(self):
        is_split = self.is_split and self.gates > 1
        return {"grouped_axis": self.grouped_axis, "gates": self.gates, "gate_is_split": is_split}

    @property
    def is_batched(self):
        if self.grouped_axis:
            return self.grouped_axis == K
        return self.case.a.batched or self.case.b.batched

    def traced(self, arguments):
        """Takes what it needs from an iterator. Each gate counts with a weight of its own."""
        case = self.case
        a, *weights = (x.traced(arguments, case.count) for x in [case.a] + [case.b] * self._weights)
        ends = next(arguments) if self.grouped_axis else None
        parts = [gemmc.matmul(a, w.mT, ends=ends, **case.options) for w in weights]
        if len(parts) < self.gates:
            parts = gemmc.split(parts[0], self.gates)
        return sum((-index * part for index, part in enumerate(parts[1:], 1)), parts[0])

    def fitted(self, sizes):
        """A part of a split holds whole blocks of scales, and is as aligned as its operand."""
        if self._weights == self.gates:
            return sizes
        blocks = [s.rows or 1 for s in self.case.b.scalings]
        blocks += [16] * (self.case.b.layout.order == "column")
        return sizes | {"n": sizes["n"] + -sizes["n"] % math.lcm(*blocks)}

    def filled(self, arrays, sizes, cuts):
        """`cuts` are the groups' ends, as fractions of their axis."""
        case = self.case
        a_shape, b_shape, _ = case.shapes(sizes | {"n": sizes["n"] * self.gates // self._weights})
        arguments = case.a.filled(arrays, a_shape, 0, small=True)[0]
        for seed in range(1, 1 + self._weights):
            arguments += case.b.filled(arrays, b_shape, seed, small=True)[0]
        if self.grouped_axis:
            ends = [round(cut * sizes[self.grouped_axis]) for cut in cuts[: sizes["b"]]]
            arguments.append(arrays.input(sorted(ends), "i32"))
        return arguments

    @property
    def _weights(self):
        return 1 if self.is_split else self.gates


@st.composite
def partitioned(draw, rng):
    """Hypothesis favours its first choices, and a run has few examples; `rng` is fair."""
    case, axis = draw(products()), rng.choice([M, K, None])
    if axis:
        case = case.but({"batched": False}, {"batched": axis == M})
    if rng.random() < 0.5:
        # Only these go by TMA, and so reach clusters and the producer's crews.
        case = case.but({"layout": ROW_MAJOR}, {"layout": ROW_MAJOR})
    return Partitioned(case, axis, rng.choice([1, 1, 2, 2, 3]), rng.random() < 0.5)
