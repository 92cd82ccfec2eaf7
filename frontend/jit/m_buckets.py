"""What a call's number of rows decides. A server changes it from call to call, and little else."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from gemmc.dialect.plan.workload import M
from gemmc.dialect.rules.axes import Label
from gemmc.frontend.cache.tuning_store import winners
from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.calls import Call
from gemmc.frontend.jit.kernels import Kernels
from gemmc.frontend.specialize.axis_labelling import ROWS
from gemmc.frontend.specialize.binding import Binding
from gemmc.frontend.specialize.free_sizes import Freedom, FreeSize
from gemmc.frontend.specialize.placement import Placement
from gemmc.frontend.tracing.tracer import as_number
from gemmc.passes.planning import is_layer, row_class, row_octave
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.call.fast_path import Family
from gemmc.runtime.card import Card
from gemmc.runtime.format.aliases import product
from gemmc.runtime.views import MAX_ALIGNMENT

_cached_row_class = functools.lru_cache(maxsize=2**16)(row_class)


def family_of(call: Call, freedom: Freedom) -> Family:
    """The calls that differ from this one only in what is free, for a shortcut."""
    sizes = tuple(product(size.factors) for size in freedom.sizes)
    return Family(
        *(freedom.names, sizes, freedom.derived, _cached_row_class),
        *(call.graph, call.trace.graph, call.graph.returns_tuple),
    )


def keeps_kernels(
    kernels: Kernels, free: Sequence[FreeSize], target: str, card: Card | None, sizes: Sequence[int]
) -> bool:
    """Whether a call would get the same kernels with other `sizes` for those that are `free`.

    Its cuts and its sweeps' tiles go by octaves. So within one that has no tuned config, only the
    plan of a layer can differ. Asking that takes microseconds, and specialising milliseconds.
    """
    known = (getattr(size.kernel.sizes, size.dim) for size in free)
    pairs = list(zip(free, known, sizes, strict=True))
    if kernels.options.tune or any(row_octave(old) != row_octave(new) for _, old, new in pairs):
        return False
    for (kernel, _, _), old, new in pairs:
        if kernel.problem.is_sweep or row_class(old) == row_class(new):
            continue
        key = kernels.tuning_key(kernel, target)
        if not is_layer(key.workload, kernel.sizes) or winners(key):
            return False
        if card:
            kernels.start_layer(kernel, target, card)
        resized = replace(kernel, sizes=replace(kernel.sizes, m=new))
        if kernels.planned(resized, target, card) != kernels.planned(kernel, target, card):
            return False
    return True


def row_counts(m: object) -> list[int]:
    counts = [as_number(rows) for rows in (m if isinstance(m, Iterable) else [m])]
    valid = [rows for rows in counts if type(rows) is int and rows >= 0]
    if len(valid) != len(counts):
        raise error_here(f"m= takes numbers of rows, such as range(1, 257), found {m!r}")
    return valid


def distinct_row_counts(counts: Iterable[int], binding: Binding) -> list[int]:
    """The largest of each set of counts that get one kernel, from the least."""
    extents = binding.row_extents()
    if extents.pop(binding.extent_names.get(ROWS, M), None) is None:
        return sorted(set(counts))
    leading = math.prod(extents.values())
    # The count is also the pitch of a column-major array, and so decides its alignment.
    largest = {
        (row_class(max(1, leading * m)), min(m, 2), math.gcd(m, MAX_ALIGNMENT)): m
        for m in sorted(counts)
    }
    return sorted(largest.values())


def with_rows(rows: int, binding: Binding, call: Call) -> Call:
    """An example with another number of rows. Its `binding` tells which axes those are."""
    names, arguments = binding.extent_names, call.arguments

    def new_extent(label: Label | None, extent: int) -> int:
        is_rows = label and names.get(label.full, label.axis) == names.get(ROWS, M)
        return label.count(rows) if label and is_rows else extent

    def resized(view: ArrayView, placement: Placement) -> ArrayView:
        labels = placement.labels[len(placement.labels) - len(view.shape) :]
        shape = tuple(map(new_extent, labels, view.shape))
        return view._replace(shape=shape, strides=_strides_for(shape, view))

    _check_example(binding)
    changed = list(arguments)
    for position, _, placement in binding.sources:
        if placement and isinstance(view := arguments[position], ArrayView):
            changed[position] = resized(view, placement)
    outs = call.outs and list(map(resized, call.outs, binding.results))
    return call._replace(arguments=changed, outs=outs)


def _check_example(binding: Binding) -> None:
    along_rows = [
        (parameter.name, placement.shape[placement.labels.index(ROWS)])
        for (_, _, placement), parameter in zip(
            binding.sources, binding.signature.arguments, strict=True
        )
        if placement and ROWS in placement.labels
    ]
    if not along_rows:
        raise error_here("m= needs a product with rows, but its left operand is a vector")
    names = list(dict.fromkeys(name for name, _ in along_rows))
    if len(names) > 1 and along_rows[0][1] == 1:
        listed = ", ".join(map(repr, names))
        raise error_here(
            f"with one row, the example does not show which of {listed} grow with the rows, or in "
            "what stride order; m= needs an example of two rows or more, which needs no data"
        )


def _strides_for(shape: tuple[int, ...], view: ArrayView) -> tuple[int, ...]:
    """An axis that follows the next inner one without a gap still does; other strides stay."""
    strides = list(view.strides)
    inner_first = sorted(range(len(shape)), key=lambda axis: (view.strides[axis], -axis))
    for inner, outer in pairwise(inner_first):
        if view.strides[outer] == view.strides[inner] * view.shape[inner]:
            strides[outer] = strides[inner] * shape[inner]
    return tuple(strides)
