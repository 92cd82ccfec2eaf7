"""What a call's number of rows decides. A server changes it from call to call, and little else."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from gemmc.dialect.plan.workload import M
from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.calls import Call
from gemmc.frontend.specialize.axis_labelling import ROWS
from gemmc.frontend.specialize.binding import Binding
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.frontend.tracing.tracer import as_number
from gemmc.passes.planning import row_class
from gemmc.runtime.call.fast_path_codegen import Family
from gemmc.runtime.views import MAX_ALIGNMENT

_cached_row_class = functools.lru_cache(maxsize=2**16)(row_class)


def family_of(call: Call, specialization: Specialization) -> Family:
    """The calls that differ from this one only in their rows, as a shortcut knows them."""
    extents = _row_extents(specialization.binding)
    # Where the parts of a split start decides the kernel too.
    is_free = M not in specialization.split_axes
    are_all = math.prod(extents.values()) == specialization.sizes.m
    rows = tuple(extents) if is_free and are_all else ()
    return Family(rows, _cached_row_class, call.graph, call.trace.graph, call.graph.returns_tuple)


def _row_extents(binding: Binding) -> dict[str, int]:
    """The signature's extents that fold into the product's rows and into nothing else."""
    along: dict[bool, dict[str, int]] = {True: {}, False: {}}
    for source, parameter in zip(binding.sources, binding.signature.arguments, strict=True):
        if (placement := source.placement) and parameter.shape:
            for dim, axes in zip(placement.dims, placement.axes, strict=True):
                along[dim == M] |= {parameter.shape[axis]: placement.shape[axis] for axis in axes}
    return {
        name: extent
        for name, extent in along[True].items()
        if name.isidentifier() and name not in along[False]
    }


def row_counts(m: object) -> list[int]:
    counts = [as_number(rows) for rows in (m if isinstance(m, Iterable) else [m])]
    valid = [rows for rows in counts if type(rows) is int and rows >= 0]
    if len(valid) != len(counts):
        raise error_here(f"m= takes numbers of rows, such as range(1, 257), found {m!r}")
    return valid


def distinct_row_counts(counts: Iterable[int], binding: Binding) -> list[int]:
    """The largest of each set of counts that get one kernel, from the least."""
    extents = _row_extents(binding)
    if extents.pop(binding.extent_names.get(ROWS, M), None) is None:
        return sorted(set(counts))
    leading = math.prod(extents.values())
    # The count is also the pitch of a column-major array, and so decides its alignment.
    largest = {
        (row_class(max(1, leading * m)), min(m, 2), math.gcd(m, MAX_ALIGNMENT)): m
        for m in sorted(counts)
    }
    return sorted(largest.values())
