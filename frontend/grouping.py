"""Finds the one kernel that serves a list of unrelated problems."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gemmc.dialect.workload import K, Sizes
from gemmc.frontend.arguments import Argument, Number, Static
from gemmc.frontend.errors import error_here
from gemmc.frontend.kernels import Kernels
from gemmc.frontend.specialization import Specialization
from gemmc.frontend.staging import require_direct
from gemmc.frontend.tracing import traced_form
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.arrays.layout import MAX_ALIGNMENT
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.grouping import Member, read_members
from gemmc.runtime.planning import planner_for


def check_alike(names: Sequence[str], problems: Sequence[Sequence[Argument]]) -> None:
    """One kernel has one trace."""
    rule = "the problems of a group may differ only in sizes, addresses and numbers"
    for index, arguments in enumerate(problems):
        for name, first, own in zip(names, problems[0], arguments, strict=False):
            if traced_form(own) != traced_form(first) or type(own) is not type(first):
                raise error_here(
                    f"'{name}' is {_kind(own)} in problem {index}, but {_kind(first)} in "
                    f"problem 0; {rule}"
                )
        if len(arguments) != len(names):
            raise error_here(f"problem {index} has other arguments than problem 0; {rule}")


def _kind(argument: Argument) -> str:
    if isinstance(argument, Static):
        return repr(argument.value)
    if isinstance(argument, Number):
        return f"an {argument.dtype} number"
    return f"{argument.dtype} of rank {len(argument.shape)}"


def run_grouped(
    kernels: Kernels,
    target: str,
    problems: Sequence[Sequence[Any]],
    specialize: Callable[[int], Specialization],
    stream: Any,
) -> list[Any]:
    """`problems` hold views and plain values, and `specialize` takes a problem's index."""
    # An extent of 0 or 1 fits any stride order, so such a problem says little of the others.
    general = specialize(min(range(len(problems)), key=lambda i: _ambiguity(problems[i])))
    require_direct(general.binding, "a group")
    binding = general.binding
    arguments = [[values[source.position] for source in binding.sources] for values in problems]
    try:
        members = read_members(planner_for(binding.signature), arguments)
    except Error as error:
        raise error_here(str(error)) from None
    problem = replace(general.problem, alignments=_weakest_alignments(general, members))
    whole = replace(general, problem=problem, sizes=_typical_sizes(general, members, specialize))
    kernel = kernels.get(whole, target, kernels.planned(whole, target, table=True), table=True)
    return kernel.grouped(arguments, stream=stream)


def _ambiguity(values: Sequence[Any]) -> int:
    shapes = [value.shape for value in values if isinstance(value, ArrayView)]
    return sum(2 - min(extent, 2) for shape in shapes for extent in shape)


def _weakest_alignments(
    general: Specialization, members: Sequence[Member]
) -> tuple[int | None, ...]:
    signature = general.binding.signature
    parameters = signature.arguments + signature.results
    arrays = [index for index, parameter in enumerate(parameters) if parameter.shape is not None]
    weakest = list(general.problem.alignments)
    for member in members:
        addresses = (view.address for view in member.views)
        for index, address in itertools.zip_longest(arrays, addresses, fillvalue=MAX_ALIGNMENT):
            size, outer = DTYPES[parameters[index].dtype].bytes, len(parameters[index].axes) - 1
            pitches = (size * member.plan.geometry[f"arg{index}_stride{d}"] for d in range(outer))
            weakest[index] = math.gcd(weakest[index] or 0, address, *pitches)
    return tuple(weakest)


def _typical_sizes(
    general: Specialization, members: Sequence[Member], specialize: Callable[[int], Specialization]
) -> Sizes:
    """A batch of the problem that half of the work lies below, as deep as the deepest.

    The depth decides whether an instruction's sum can overflow, so no problem may exceed it.
    """
    works = [member.plan.work for member in members]
    order = sorted(range(len(works)), key=works.__getitem__)
    totals = itertools.accumulate(works[index] for index in order)
    half = sum(works) / 2
    median = next(index for index, total in zip(order, totals, strict=True) if total >= half)
    depth = next(
        f"arg{index}_size{source.placement.dims.index(K)}"
        for index, source in enumerate(general.binding.sources)
        if source.placement and K in source.placement.dims
    )
    deepest = max(range(len(members)), key=lambda index: members[index].plan.geometry[depth])
    sizes = specialize(median).sizes
    # In powers of two, so that a list of another length seldom needs another kernel.
    count = 1 << max(sum(works) // max(works[median], 1) - 1, 0).bit_length()
    k = sizes.k if deepest == median else specialize(deepest).sizes.k
    return replace(sizes, k=k, batch=sizes.batch * count)
