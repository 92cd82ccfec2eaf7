"""Finds the one kernel that serves a list of unrelated problems."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmc.dialect.plan.workload import K, Sizes
from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.array_copies import require_direct
from gemmc.frontend.jit.calls import Call, spelled
from gemmc.frontend.jit.kernels import Kernels
from gemmc.frontend.jit.m_buckets import family_of
from gemmc.frontend.specialize.free_sizes import freedom_alone
from gemmc.frontend.specialize.problem import Problem, with_exact_sums
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.frontend.tracing.arguments import Argument, Number, Static
from gemmc.frontend.tracing.trace import traced_form
from gemmc.runtime import Kernel
from gemmc.runtime.arrays import is_array, view_of
from gemmc.runtime.call.argument_checks import checker_for
from gemmc.runtime.call.fast_path import Reading, Shortcuts
from gemmc.runtime.call.problem_lists import Member, for_each_problem, in_problem, read_members
from gemmc.runtime.card import Card
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.notices import say_once
from gemmc.runtime.views import MAX_ALIGNMENT

_MAX_CHOICES = 1024

Bound = tuple[Sequence[Any], tuple[str, ...]]
Specialize = Callable[[Call], Specialization]


class _Served(NamedTuple):
    """One problem that has run. `shortcut` reads others like it for the same kernel."""

    results: Any
    kernel: Kernel
    shortcut: Callable[..., Any] | None


class Grouper:
    """The grouped calls of one jitted function."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._shortcuts = Shortcuts()
        # For each sort of list, the kernel of each kind of problem in it.
        self._chosen: BoundedCache[dict[Hashable, Kernel]] = BoundedCache(_MAX_CHOICES)

    def run_warm(self, problems: Sequence[Bound], stream: Any) -> list[Any] | None:
        """Runs a list if an earlier one had as many problems, of the same kinds. Else None."""
        for shortcut in self._shortcuts.recent:
            readings, key = _read(shortcut, problems, stream)
            if kernels := self._chosen.get(key):
                handle = None if stream is None else stream_handle(stream)
                library = view_of(next(filter(is_array, problems[0][0]))).library
                by_kernel: defaultdict[Kernel, list[tuple[Any, ...]]] = defaultdict(list)
                for reading in readings:
                    by_kernel[kernels[reading.kind]].append(reading.values)
                for kernel, values in by_kernel.items():
                    kernel.groups.launch(values, library, readings[0].ordinal, handle)
                return [reading.results for reading in readings]
        return None

    def run(
        self,
        calls: Sequence[Call],
        specialize: Specialize,
        target: str,
        card: Card | None,
        stream: Any,
    ) -> list[Any]:
        _check_alike(calls[0].names, [call.arguments for call in calls])
        if self._kernels.options.tune:
            say_once("tune=True does not measure .grouped calls, so the cost model's choice stands")
        served = self._serve(calls, specialize, target, card, stream)
        shortcut = served[0].shortcut
        if shortcut and all(each.shortcut is shortcut for each in served):
            readings, key = _read(shortcut, [(x.values, x.keywords) for x in calls], stream)
            if key:
                pairs = zip(readings, served, strict=True)
                self._chosen.put(key, {reading.kind: each.kernel for reading, each in pairs})
        return [each.results for each in served]

    def _serve(
        self,
        calls: Sequence[Call],
        specialize: Specialize,
        target: str,
        card: Card | None,
        stream: Any,
    ) -> list[_Served]:
        # An extent of 0 or 1 fits any stride order, so such a problem says little of the others.
        number, example = min(enumerate(calls), key=lambda pair: _ambiguity(pair[1]))
        try:
            general = specialize(example)
        except Error as error:
            raise in_problem(number, error) from None
        require_direct(general.binding, "a group")
        positions = [source.position for source in general.binding.sources]
        arguments = [[seen[at] for at in positions] for seen in (call.seen for call in calls)]
        try:
            members = read_members(checker_for(general.binding.signature), arguments)
        except Error as error:
            raise error_here(str(error)) from None
        is_invariant = self._kernels.options.batch_invariant
        own = for_each_problem(specialize, calls) if general.split_axes or is_invariant else []
        if is_invariant and len(layers := _by_layer(own)) > 1:
            lists = ([calls[index] for index in layer] for layer in layers)
            parts = [self._serve(each, specialize, target, card, stream) for each in lists]
            found = dict(zip(itertools.chain(*layers), itertools.chain(*parts), strict=True))
            return [found[index] for index in range(len(calls))]
        problem = replace(general.problem, alignments=_weakest_alignments(general, members))
        for each in own:
            problem = _with_parts_of(each.problem, problem)
        sizes = typical_sizes(
            [member.plan.work for member in members],
            _deepest(general, members),
            lambda index: specialize(calls[index]).sizes,
        )
        whole = replace(general, problem=with_exact_sums(problem, sizes.k), sizes=sizes)
        config = self._kernels.planned(whole, target, card, table=True)
        kernel = self._kernels.get(whole, target, config, table=True)
        results = kernel.grouped(arguments, stream=stream)

        record = kernel.call_record(positions, spelled(example.values, example.keywords), None)
        family = family_of(example, freedom_alone(general))._replace(launches=False)
        shortcut = self._shortcuts.learn(record, family)
        wrap = example.graph.returns_tuple and type(results[0]) is not tuple
        return [_Served((each,) if wrap else each, kernel, shortcut) for each in results]


def _read(
    shortcut: Callable[..., Any], problems: Sequence[Bound], stream: Any
) -> tuple[list[Reading], Hashable]:
    """Reads the problems, and what decides their kernel: None if the shortcut declines one."""
    readings: list[Reading] = []
    for values, keywords in problems:
        reading = shortcut(spelled(values, keywords), None, stream)
        if reading is None or (readings and reading.ordinal != readings[0].ordinal):
            return [], None
        readings.append(reading)
    return readings, (shortcut, len(readings), frozenset([each.kind for each in readings]))


def _check_alike(names: Sequence[str], problems: Sequence[Sequence[Argument]]) -> None:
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
    if isinstance(argument, Number) and argument.weak:
        return "a Python int" if argument.dtype == "i64" else "a Python float"
    if isinstance(argument, Number):
        return f"a NumPy scalar of {argument.dtype}"
    return f"{argument.dtype} of rank {len(argument.shape)}"


def _ambiguity(call: Call) -> int:
    return sum(2 - min(extent, 2) for view in call.views for extent in view.shape)


def _by_layer(problems: Sequence[Specialization]) -> list[list[int]]:
    """The indices of those that would be summed in one order if each were called alone."""
    layers: dict[Hashable, list[int]] = {}
    for index, each in enumerate(problems):
        layers.setdefault((each.problem, each.sizes.n, each.sizes.k), []).append(index)
    return list(layers.values())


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


def _with_parts_of(other: Problem, problem: Problem) -> Problem:
    """Weakens `problem` so that the parts of a split may also start where they do in `other`."""
    alignments = problem.alignments
    # An extent of 1 can make two views of an argument one parameter.
    if other.argument_names == problem.argument_names:
        pairs = zip(alignments, other.alignments, strict=True)
        alignments = tuple(own and math.gcd(own, theirs or 0) for own, theirs in pairs)
    ragged_parts = problem.ragged_parts or other.ragged_parts
    return replace(problem, alignments=alignments, ragged_parts=ragged_parts)


def _deepest(general: Specialization, members: Sequence[Member]) -> int:
    depth = next(
        f"arg{index}_size{source.placement.dims.index(K)}"
        for index, source in enumerate(general.binding.sources)
        if source.placement and K in source.placement.dims
    )
    return max(range(len(members)), key=lambda index: members[index].plan.geometry[depth])


def typical_sizes(works: Sequence[int], deepest: int, sizes_of: Callable[[int], Sizes]) -> Sizes:
    """A batch of the problem that half of the work lies below, as deep as the `deepest` one.

    The depth decides whether an instruction's sum can overflow, so no problem may exceed it.
    """
    order = sorted(range(len(works)), key=works.__getitem__)
    totals = itertools.accumulate(works[index] for index in order)
    half = sum(works) / 2
    median = next(index for index, total in zip(order, totals, strict=True) if total >= half)
    sizes = sizes_of(median)
    # In powers of two, so that a list of another length seldom needs another kernel.
    count = 1 << max(sum(works) // max(works[median], 1) - 1, 0).bit_length()
    k = sizes.k if deepest == median else sizes_of(deepest).k
    return replace(sizes, k=k, batch=sizes.batch * count)
