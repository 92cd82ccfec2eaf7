"""Specialises a function of several kernels: each of them, and how they are linked.

Each kernel is a traced function of its own, whose arguments include what earlier ones stored. So
it folds its axes, gets its config and is cached as if it were called alone.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gemmc.dialect.plan.workload import M, N, swap_last_two
from gemmc.dialect.rules.axes import Label
from gemmc.dialect.rules.cuts import cut
from gemmc.dialect.rules.epilogue import check_per_group
from gemmc.dialect.rules.graph import ARGUMENT, COPY, GUARD, SWEEP, Dataflow, Node
from gemmc.dialect.rules.operands import check_products
from gemmc.dialect.rules.promises import promised_values
from gemmc.dialect.rules.segments import Cuts, Segment
from gemmc.frontend.errors import error_at, in_python_terms
from gemmc.frontend.specialize.axis_labelling import ROWS
from gemmc.frontend.specialize.binding import Binding, Source, encodings_of, place_alone
from gemmc.frontend.specialize.bundles import bundled
from gemmc.frontend.specialize.free_sizes import Freedom, freedom_of
from gemmc.frontend.specialize.placement import Placement, row_major
from gemmc.frontend.specialize.sequence import KernelSequence, SequencedKernel, place_of
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.specialize.specialization import Specialization, check_outs, specialize
from gemmc.frontend.specialize.stored_sums import with_stored_sums_checked
from gemmc.frontend.tracing.arguments import Argument, Number, Static
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import Strided
from gemmc.runtime.format.description import Parameter, Signature
from gemmc.runtime.format.expressions import names_in
from gemmc.runtime.format.linking import Intermediate, KernelCall, Linkage


def sequence_kernels(
    name: str,
    graph: Graph,
    flow: Dataflow,
    names: Sequence[str],
    arguments: Sequence[Argument],
    outs: Sequence[ArrayView] | None,
    may_bundle: bool,
) -> KernelSequence:
    if outs is not None:
        check_outs(outs, [(graph.nodes[r].dtype, flow.shapes[r]) for r in graph.results])
    with in_python_terms(graph.nodes, graph.sites):
        cuts = cut(flow)
    graph = with_stored_sums_checked(graph, flow.shapes, cuts)
    return _Sequencer(name, graph, names, arguments, flow.shapes, cuts).run(outs, may_bundle)


class _Sequencer:
    def __init__(
        self,
        name: str,
        graph: Graph,
        names: Sequence[str],
        arguments: Sequence[Argument],
        shapes: Sequence[Shape],
        cuts: Cuts,
    ) -> None:
        self._name, self._graph, self._shapes, self._cuts = name, graph, shapes, cuts
        self._arguments, self._promised = arguments, promised_values(graph.nodes, graph.results)
        made = [number for segment in cuts.segments for number in segment.outputs]
        made += [alias.value for alias in cuts.aliases.all]
        guests = cuts.aliases.guests
        between = [n for n in made if n not in graph.results and n not in guests]
        self._stored = dict(enumerate([*graph.results, *between, *guests], len(arguments)))
        self._intermediates = {number: self._layout(number) for number in between}
        self._names = (
            *names,
            *(f"result{index}" for index in range(len(graph.results))),
            *(f"intermediate{index}" for index in range(len(between))),
            *(f"view{index}" for index in range(len(guests))),
        )
        self._arrays = {i: x for i, x in enumerate(arguments) if isinstance(x, ArrayView)}
        self._arrays |= {place: self._new_array(number) for place, number in self._stored.items()}
        # For the places of the arguments and results that share their memory with a view.
        self._shared: dict[int, Placement] = {}

    def run(self, outs: Sequence[ArrayView] | None, may_bundle: bool) -> KernelSequence:
        self._arrays.update(enumerate(outs or (), len(self._arguments)))
        self._lay_views()
        inputs = [list(map(self._place_of, segment.inputs)) for segment in self._cuts.segments]
        # A function takes all its arguments, so the first kernel gets those that none reads.
        given = (at for at, each in enumerate(self._arguments) if not isinstance(each, Static))
        inputs[0] += [at for at in given if not any(at in each for each in (*inputs, self._shared))]
        places = (tuple(sorted(set(each))) for each in inputs)
        kernels = tuple(map(self._kernel, self._cuts.segments, places))
        if may_bundle:
            kernels, self._cuts = bundled(kernels, self._cuts)

        sources, linkage = self._link(kernels)
        first = next((at for at, each in enumerate(self._cuts.segments) if each.swept is None), 0)
        freedom = freedom_of([kernel.specialization for kernel in kernels], linkage.extents)
        rows = _free_rows(kernels[first].specialization, freedom)
        own = kernels[first].specialization.binding.extent_names.get(ROWS, M)
        binding = self._binding(
            kernels, sources, linkage, linkage.extents[first].get(own, ""), rows
        )
        return KernelSequence(
            *(self._name, self._graph, kernels, linkage, binding, freedom),
            *(self._cuts, self._names, self._arrays, self._stored),
        )

    def _layout(self, number: int) -> Intermediate:
        """Only what a product loads is padded: any other array may have to fold into a vector."""
        shape = self._shapes[number]
        order = tuple(range(len(shape)))
        order = swap_last_two(order) if self._cuts.is_column_major(number) else order
        is_matrix = self._cuts.suits_product(number) and len(shape) > 1
        return Intermediate(order, is_matrix and shape[order[-1]] > 1)

    def _new_array(self, number: int) -> ArrayView:
        dtype, shape = self._graph.nodes[number].dtype, self._shapes[number]
        view = next(iter(self._arrays.values()))._replace(dtype=dtype, shape=shape, owner=None)
        if (layout := self._intermediates.get(number)) is None or not shape:
            return row_major(view)
        unit, stored = layout.row_unit(dtype), [shape[axis] for axis in layout.order]
        stored[-1] += -stored[-1] % unit
        strides = (math.prod(stored[layout.order.index(a) + 1 :]) for a in range(len(shape)))
        return view._replace(strides=tuple(strides), address=0)

    def _lay_views(self) -> None:
        """An array of the caller's is copied if its strides do not allow its views."""
        aliases = self._cuts.aliases
        for root in sorted(set(map(aliases.root, aliases.guests))):
            guests = [number for number in aliases.guests if aliases.root(number) == root]
            array = self._arrays[place := self._place_of(root)]
            if root not in self._intermediates:
                placement = place_alone(array, place)
                if placement.copied or not all(self._allows(array, guest) for guest in guests):
                    array = row_major(array)
                    placement = place_alone(array, place)._replace(copied=True)
                self._shared[place] = placement
            if place in self._stored:
                self._arrays[place] = array
            for guest in guests:
                _, steps, address = self._strided(guest, array)
                self._arrays[self._place_of(guest)] = array._replace(
                    shape=self._shapes[guest], strides=tuple(map(int, steps)), address=int(address)
                )

    def _allows(self, root: ArrayView, guest: int) -> bool:
        alias = self._cuts.aliases.guests[guest]
        last_steps = set(self._strided(guest, root).steps[-2:])
        is_usable = "1" in last_steps or last_steps == {"0"} or root.strides[-1] == 1
        return is_usable and alias.joins(self._strided(alias.host, root)) == "1"

    def _strided(self, number: int, root: ArrayView) -> Strided:
        steps = [str(step * (n > 1)) for n, step in zip(root.shape, root.strides, strict=True)]
        whole = Strided(list(map(str, root.shape)), steps, str(root.address))
        width = DTYPES[root.dtype].bytes
        return self._cuts.aliases.array(
            number, whole, width, lambda n: [*map(str, self._shapes[n])]
        )

    def _place_of(self, number: int) -> int:
        return place_of(self._graph, self._stored, number)

    def _places_of(self, number: int) -> list[int]:
        """A function may return one value twice."""
        return [place for place, stored in self._stored.items() if stored == number]

    def _kernel(self, segment: Segment, inputs: tuple[int, ...]) -> SequencedKernel:
        outputs = tuple(place for number in segment.outputs for place in self._places_of(number))
        graph = self._graph_of(segment, inputs, outputs)
        with in_python_terms(graph.nodes, graph.sites):
            check_products(graph.nodes, range(len(graph.nodes)))
            check_per_group(graph.nodes, range(len(graph.nodes)))
        arguments = [self._arrays.get(place) or self._arguments[place] for place in inputs]
        names, outs = [self._names[at] for at in inputs], [self._arrays[at] for at in outputs]
        found = specialize(self._name, graph, names, arguments, outs)

        placed = [(inputs[each.position], each.placement) for each in found.binding.sources]
        for place, placement in zip(outputs, found.binding.results, strict=True):
            if placement.copied and self._stored[place] in self._graph.results:
                self._arrays[place] = row_major(self._arrays[place])  # It stands in for `out=`.
            else:
                placed.append((place, placement))
        for place, own in placed:
            if place in self._stored and own and not own.is_direct:
                raise error_at(
                    self._graph.sites[self._stored[place]], _needs_copy(self._arrays[place])
                )
        return SequencedKernel(found, inputs, outputs)

    def _graph_of(self, segment: Segment, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        whole, sites = self._graph, []
        nodes: list[Node] = []

        def add(node: Node, origin: int) -> int:
            nodes.append(node)
            sites.append(whole.sites[origin])
            return len(nodes) - 1

        def argument(number: int) -> int:
            node, position = whole.nodes[number], inputs.index(self._place_of(number))
            return add(Node(ARGUMENT, node.dtype, node.ndim, detail=position), number)

        def clone(number: int, operands: list[int]) -> dict[int, int]:
            node = whole.nodes[number]
            if node.op == COPY:
                return {number: operands[0]}
            if node.op == GUARD:
                text = re.sub(
                    r"(?<=arg)\d+", lambda m: str(inputs.index(int(m[0]))), f"{node.detail}"
                )
                node = node._replace(detail=text)
            if node.options.symmetric and not self._promised.issuperset(segment.outputs):
                node = node._replace(options=node.options.for_sums_alone())
            return {number: add(node._replace(operands=tuple(operands)), number)}

        def sweep(number: int, source: int) -> int:
            node = whole.nodes[number]
            return add(Node(SWEEP, node.dtype, node.ndim, (source,)), segment.outputs[0])

        given = {number: argument(number) for number in segment.inputs}
        numbers = segment.rebuild(whole.nodes, given, clone, sweep)
        results = tuple(numbers[self._stored[place]] for place in outputs)
        return Graph(tuple(nodes), results, True, tuple(sites))

    def _link(self, kernels: Sequence[SequencedKernel]) -> tuple[list[Source], Linkage]:
        """An argument is one parameter of the whole, unless kernels need it copied differently."""
        uses: dict[tuple[int, Hashable], list[tuple[Source, Parameter]]] = {}
        keys, viewed = [], {}
        for place, placement in self._shared.items():
            if place not in self._stored:
                source = Source(place, self._arrays[place].dtype, placement)
                viewed[place] = place, _staging(source)
                uses[viewed[place]] = [(source, self._outline(place))]
        for kernel in kernels:
            binding = kernel.specialization.binding
            keys.append([(kernel.inputs[x.position], _staging(x)) for x in binding.sources])
            own = zip(binding.sources, binding.signature.arguments, strict=True)
            for key, use in zip(keys[-1], own, strict=True):
                uses.setdefault(key, []).append(use)
        given = sorted((key for key in uses if key[0] not in self._stored), key=lambda key: key[0])
        values = {place: at for at, place in enumerate(self._stored, len(given))}

        sources, parameters, encodings = [], [], encodings_of(self._arguments)
        for place, staging in given:
            (source, parameter), *others = uses[place, staging]
            number = self._arguments[place]
            if isinstance(number, Number) and any(x.dtype != source.dtype for x, _ in others):
                source = source._replace(dtype=number.dtype)
                parameter = replace(parameter, dtype=number.dtype)
            sources.append(source._replace(position=place))
            parameters.append(replace(parameter, encoding=encodings.get(place, "")))
        results = map(self._outline, list(self._stored)[: len(self._graph.results)])
        calls = [
            KernelCall(
                kernel.specialization.binding.signature,
                tuple(values[key[0]] if key[0] in values else given.index(key) for key in read)
                + tuple(values[place] for place in kernel.outputs),
            )
            for kernel, read in zip(kernels, keys, strict=True)
        ]
        outline = Signature(tuple(parameters), tuple(results))

        def value_of(number: int) -> int:
            place = self._place_of(number)
            return given.index(viewed[place]) if place in viewed else values[place]

        aliases = (alias.renumbered(value_of) for alias in self._cuts.aliases.all)
        return sources, Linkage(outline, calls, list(self._intermediates.values()), aliases)

    def _outline(self, place: int) -> Parameter:
        array, axes = self._arrays[place], self._shared[place].axes if place in self._shared else ()
        return Parameter(self._names[place], array.dtype, ("",) * len(array.shape), axes)

    def _binding(
        self,
        kernels: Sequence[SequencedKernel],
        sources: Sequence[Source],
        linkage: Linkage,
        row_name: str,
        rows: Sequence[str],
    ) -> Binding:
        """The whole's arrays are unfolded, and only their rows have labels."""

        def unfolded(placement: Placement, parameter: Parameter) -> Placement:
            shape = parameter.shape or ()
            labels = tuple(
                Label(M, *label[1:]) if label and row_name in names_in(text) else None
                for label, text in zip(placement.labels, shape, strict=True)
            )
            dims = (M if group and shape[group[0]] in rows else N for group in parameter.axes)
            return placement._replace(labels=labels, dims=tuple(dims), axes=parameter.axes)

        signature = linkage.signature
        written = {
            place: placement
            for kernel in kernels
            for place, placement in zip(
                kernel.outputs, kernel.specialization.binding.results, strict=True
            )
        }
        for place, own in self._shared.items():
            written[place] = written.get(place, own)._replace(copied=own.copied)
        arguments = (
            source._replace(placement=source.placement and unfolded(source.placement, parameter))
            for source, parameter in zip(sources, signature.arguments, strict=True)
        )
        returned = enumerate(signature.results, len(self._arguments))
        results = (unfolded(written[place], parameter) for place, parameter in returned)
        return Binding(tuple(arguments), {}, tuple(results), signature, {ROWS: row_name}, None)


def _needs_copy(array: ArrayView) -> str:
    if 1 not in array.strides[-2:]:
        return (
            f"this view of shape {array.shape} has strides {array.strides}, but a kernel needs "
            "neighbours along one of its last two axes; make its last axis the contiguous one"
        )
    return (
        f"this value of shape {array.shape} is a view or passes between kernels, and one would "
        "have to copy it to fold its leading axes; give the arrays the same leading axes, or "
        "only one"
    )


def _staging(source: Source) -> Hashable:
    """What a call does to an array before a kernel gets it."""
    if (own := source.placement) is None:
        return None
    packed_axis = None if own.packed_axis is None else own.packed_axis % len(own.shape)
    return own.shape, packed_axis, own.expanded, own.copied, own.gathered


def _free_rows(kernel: Specialization, freedom: Freedom) -> tuple[str, ...]:
    """The kernel's rows, if they are free, and are all of any other size that has one of them."""
    rows = next((x.factors for x in freedom.sizes if x.kernel is kernel and x.dim == M), ())
    others = (sorted(size.factors) for size in freedom.sizes if size.names.intersection(rows))
    return rows if freedom.names.issuperset(rows) and all(x == sorted(rows) for x in others) else ()
