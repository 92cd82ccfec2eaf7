"""Weighs a kernel of fused heads or joined products against the launches that it would replace.

A tile that holds whole heads may leave SMs idle, which can cost more than a launch does. The
answer depends on the rows only through their octave, as all other cuts do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gemmc.frontend.cache.tuning_store import TuningKey
from gemmc.frontend.jit.kernels import Kernels
from gemmc.frontend.specialize.sequence import Form, kernels_of
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.passes.planning import row_octave
from gemmc.runtime.card import Card
from gemmc.runtime.dtypes import DTYPES

# Estimates that lie closer than this are a tie, which goes to the fewer launches.
_TIE = 1.03


def is_faster(kernels: Kernels, target: str, card: Card | None, fused: Form, apart: Form) -> bool:
    """Whether a function takes less time with some kernels `fused` than with them `apart`."""

    def estimates(form: Form, other: Form) -> Iterator[tuple[float, float]]:
        """The cycles of each product that the other form lacks, and of a sweep after it."""
        for kernel in _products(form):
            if kernel not in _products(other):
                usual = replace(kernel, sizes=replace(kernel.sizes, m=row_octave(kernel.sizes.m)))
                key = kernels.tuning_key(usual, target, card)
                config = kernels.planned(usual, target, card)
                yield key.ranked(config.to_dict())[0].cycles, _sweep_cycles(key)

    if (saved := _count_sweeps(apart) - _count_sweeps(fused)) < 0:
        return False
    added = sum(product - _TIE * sweep * (saved > 0) for product, sweep in estimates(fused, apart))
    return added <= _TIE * sum(product for product, _ in estimates(apart, fused))


def _products(form: Form) -> list[Specialization]:
    return [kernel for kernel in kernels_of(form) if not kernel.problem.is_sweep]


def _count_sweeps(form: Form) -> int:
    return sum(len(each.members) or 1 for each in kernels_of(form) if each.problem.is_sweep)


def _sweep_cycles(key: TuningKey) -> float:
    """A launch that reads the product's results, and writes as much."""
    workload, sizes, target = key.problem
    width = sum(DTYPES[result.dtype].bytes * result.share for result in workload.results)
    seconds = 2 * width * sizes.batch * sizes.m * sizes.n / target.card.dram_bytes_per_second
    return target.rates.start + seconds * target.card.hertz
