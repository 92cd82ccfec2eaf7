"""The work for each element: of an operand in registers, and of an epilogue's array."""

from __future__ import annotations

import math

from gemmc.dialect.plan.workload import WHOLE, Access, Blocking, M, N
from gemmc.passes.planning.recipe import OperandPath
from gemmc.runtime.dtypes import DTYPES

# For each element: a quarter of a `prmt`, and an eighth of a shift that differs between lanes.
_NARROWING_COST = 0.375
# The instructions that widen an element. nf4's count for more, as nearly all share one pipe.
_INTERLEAVED_COSTS, _PLAIN_COSTS = {"u4": 1.4, "e2m1": 1.7, "nf4": 3}, {"e2m1": 3, "nf4": 7}


def chain_cost(path: OperandPath) -> float:
    """The instructions that prepare one element of an operand."""
    access, source = path.access, DTYPES[path.access.dtype]
    scaling = sum(_scaling_cost(path, each) for each in path.scaled_in_place)
    scaling += _NARROWING_COST * path.narrowed
    if access.interleaved:
        return _INTERLEAVED_COSTS[source.name] + scaling
    is_gathered = access.contiguous_axis in (M, N) and source.bits != 16
    # A byte is subtracted from integers two at a time, and anything else in f32.
    zeros = (DTYPES[each.zeros_dtype] for each in access.scalings if each.has_zeros)
    scaling += sum(0.5 if x.bits == 8 and source.kind != "float" else 2 for x in zeros)
    widening = _PLAIN_COSTS.get(source.name, 2) * path.converted
    count = widening + scaling + 5 * path.split + path.rounded + 2 * is_gathered
    return count / DTYPES[path.dtype].per_byte


def _scaling_cost(path: OperandPath, scaling: Blocking) -> float:
    """A thread has a quarter of a scale block's elements, and decodes an 8-bit scale in four."""
    decoding = 16 / scaling.depth * (DTYPES[scaling.dtype].bits == 8)
    return decoding + (0.5 if path.holds(scaling.dtype) else 2.5)


def density(access: Access) -> float:
    """How many elements it has for each of the product's; none to speak of, for a vector."""
    cover = access.block_along(M), access.block_along(N)
    return 0 if WHOLE in cover else access.share / math.prod(cover)
