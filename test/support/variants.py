"""The choices that tell one kernel from another, and a table that covers every legal pair of them.

`PYTHONPATH=test python -m support.variants` writes the table again, after a change to `CHOICES`
or to what is legal.
"""

import itertools
import random
from collections import namedtuple
from pathlib import Path

from gemmc.dialect.hardware.atoms import atoms_of
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.plan.config import Config
from gemmc.dialect.plan.workload import Access, Contraction, K, M, N, Workload
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.legality import reason_against

TABLE = Path(__file__).with_name("variants.txt")

CHOICES = {
    "target": ("sm_80", "sm_86", "sm_89", "sm_90a"),
    "atom": ("mma", "wgmma"),
    "schedule": ("multistage", "cooperative", "pingpong"),
    "cluster": ("1x1", "2x1", "1x2", "2x2"),
    "stages": (1, 2, 3, 7),
    "tile_m": (16, 64, 128, 192, 256),
    "tile_n": (8, 16, 24, 48, 64, 208, 256),
    "tile_k": (16, 32, 48, 64, 128),
    "warps": ("1x1", "2x2", "4x1", "8x1", "4x2", "2x4"),
    "raster": (1, 2, 8),
    "swap": ("plain", "swapped"),
    "operands": ("f16", "bf16"),
    "orders": ("row,row", "row,column", "column,row", "column,column"),
    "a_align": (2, 4, 8, 16),
    "b_align": (2, 4, 8, 16),
    "result": ("f16", "bf16", "f32"),
    "out_order": ("row", "column"),
    "out_align": (2, 4, 8, 16),
}
_ATTEMPTS = 4000
_RIVALS = 8


class Variant(namedtuple("Variant", CHOICES)):
    def __str__(self):
        return "-".join(map(str, self))

    @property
    def preset(self):
        return {
            "atom": self.atom,
            "tile": (self.tile_m, self.tile_n, self.tile_k),
            "warps": tuple(map(int, self.warps.split("x"))),
            "stages": self.stages,
            "cluster": tuple(map(int, self.cluster.split("x"))),
            "schedule": self.schedule,
            "split_k": 1,
            "swap_ab": self.swap == "swapped",
            "raster": self.raster,
        }

    @property
    def footprint(self):
        """The rows and columns of the caller's result that one cluster computes."""
        down, across = self.preset["cluster"]
        extents = self.tile_m * down, self.tile_n * across
        return extents[::-1] if self.swap == "swapped" else extents

    def is_legal(self):
        target, dtype = TARGETS[self.target], self.operands
        atoms = [a for a in atoms_of(target) if (a.family, a.lhs) == (self.atom, dtype)]
        atoms = [a for a in atoms if a.ctas == self.preset["cluster"][0]] or atoms
        if not atoms or (self.result == "f32" and self.out_align < 4):
            return False
        a_order, b_order = self.orders.split(",")
        lhs = _access(dtype, (M, K), a_order, self.a_align)
        rhs = _access(dtype, (K, N), b_order, self.b_align)
        workload = Workload(
            (Contraction(lhs, rhs),),
            (),
            (_access(self.result, (M, N), self.out_order, self.out_align),),
        )
        config = Config(**self.preset | {"atom": atoms[0].name})
        oriented = workload.swapped() if config.swap_ab else workload
        return reason_against(Candidate(oriented, target, atoms[0], config)) is None


def _access(dtype, axes, order, align):
    return Access(dtype, axes if order == "row" else axes[::-1], align)


def legal_variants(rng, **fixed):
    """Random ones. It ends if there seem to be no more, so it may be empty."""
    for _ in range(_ATTEMPTS):
        drawn = {name: rng.choice(values) for name, values in CHOICES.items()}
        # Fair draws would seldom reach what needs Hopper, or aligned operands as well.
        if rng.random() < 0.5:
            drawn["target"] = "sm_90a"
            if rng.random() < 0.5:
                drawn["a_align"] = drawn["b_align"] = 16
        if (variant := Variant(**drawn | fixed)).is_legal():
            yield variant


def pairs_of(variant):
    return set(itertools.combinations(zip(CHOICES, variant, strict=True), 2))


def read_table():
    _, *rows = (line.split() for line in TABLE.read_text().splitlines())
    return [Variant(*(int(word) if word.isdigit() else word for word in row)) for row in rows]


def _pairwise_cover(rng):
    """Greedy: of some variants that hold each legal pair, takes those that add the most pairs."""
    pool = []
    for first, second in itertools.combinations(CHOICES, 2):
        for values in itertools.product(CHOICES[first], CHOICES[second]):
            fixed = dict(zip((first, second), values, strict=True))
            pool += itertools.islice(legal_variants(rng, **fixed), 1)
    missing = set().union(*map(pairs_of, pool))

    def gain(variant):
        return len(pairs_of(variant) & missing)

    while missing:
        starts = sorted(pool, key=gain, reverse=True)[:_RIVALS]
        best = max((_improved(start, gain) for start in starts), key=gain)
        missing -= pairs_of(best)
        yield best


def _improved(variant, gain):
    for name, values in CHOICES.items():
        neighbours = [variant._replace(**{name: value}) for value in values]
        variant = max((n for n in [variant, *neighbours] if n.is_legal()), key=gain)
    return variant


if __name__ == "__main__":
    rows = [list(CHOICES), *(list(map(str, v)) for v in sorted(_pairwise_cover(random.Random(0))))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    TABLE.write_text("".join(" ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))
