"""Decides what a call compiles to: which rewrites its graph gets, and whether it is one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from gemmc.dialect.rules.graph import Dataflow, ancestors, depends_on_product, works_on_heads
from gemmc.dialect.rules.one_kernel import is_one_kernel
from gemmc.frontend.specialize.fusions import (
    with_factors_moved,
    with_heads_fused,
    with_products_joined,
    with_sums_folded,
)
from gemmc.frontend.specialize.mixed_axes import with_axes_apart, with_tables_spread
from gemmc.frontend.specialize.rewriting import with_views_settled
from gemmc.frontend.specialize.savings import gains_by_storing, may_cut, with_repacks, with_terms
from gemmc.frontend.specialize.sequence import Form, KernelSequence, kernels_of
from gemmc.frontend.specialize.sequencer import sequence_kernels
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.specialize.specialization import specialize
from gemmc.frontend.tracing.arguments import Argument
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.errors import Error


def specialize_function(
    name: str,
    graph: Graph,
    names: Sequence[str],
    arguments: Sequence[Argument],
    outs: Sequence[ArrayView] | None,
    is_faster: Callable[[Form, Form], bool] | None,
) -> Form:
    """`is_faster` compares two forms at the call's sizes. Without it those sizes have no say: the
    function has no kernel that only saves time, no bundles, and no fusion but that of sums."""
    may_add_kernels = is_faster is not None
    views = {i: view for i, view in enumerate(arguments) if isinstance(view, ArrayView)}

    def kernels(graph: Graph, flow: Dataflow) -> KernelSequence:
        return sequence_kernels(name, graph, flow, names, arguments, outs, may_add_kernels)

    def sequence(graph: Graph, flow: Dataflow) -> KernelSequence:
        if (spread := with_tables_spread(graph, flow.shapes)) is graph:
            return kernels(graph, flow)
        with suppress(Error):  # Only where its tables do not fold are they worth a sweep.
            return kernels(graph, flow)
        return kernels(spread, dataflow_of(spread, views))

    def settled(graph: Graph, flow: Dataflow) -> tuple[Graph, Dataflow]:
        found = with_views_settled(graph, flow.shapes)
        return found, flow if found is graph else dataflow_of(found, views)

    def form_of(written: Graph) -> Form:
        written_flow = dataflow_of(written, views)
        graph, flow = settled(written, written_flow)
        # A backward program may have no product, and is then all sweeps.
        multiplies = any(depends_on_product(graph.nodes, result) for result in graph.results)
        is_one = multiplies and is_one_kernel(flow)
        needed = (
            specialize(name, graph, names, arguments, outs) if is_one else sequence(graph, flow)
        )
        if not may_add_kernels:
            return needed
        faster, own = graph, flow
        if (in_terms := with_terms(written, written_flow.shapes)) is not written:
            faster, own = settled(in_terms, dataflow_of(in_terms, views))
        faster = with_repacks(faster, own.shapes, views)
        if faster is not graph or (is_one and gains_by_storing(graph, flow.shapes)):
            with suppress(Error):  # Such as too many kernels.
                longer = sequence(faster, dataflow_of(faster, views))
                if longer.kernels[1:] and (not is_one or may_cut(graph, flow.shapes, longer.cuts)):
                    return longer
        return needed

    def unfused(folded: Graph) -> Form:
        if folded is not graph:
            with suppress(Error):  # Such as a view that does not lie as the other pieces do.
                return form_of(folded)
        return form_of(graph)

    def shorter(fused: Graph, form: Form) -> Form | None:
        with suppress(Error):  # Such as a table whose axes do not fold as the product's do.
            if len(kernels_of(own := form_of(fused))) < len(kernels_of(form)):
                return own
        return None

    chosen = folded = with_sums_folded(graph, views)
    try:
        best = unfused(folded)
    except Error:
        apart = with_axes_apart(graph, dataflow_of(graph, views), views, outs or ())
        if apart is graph:
            raise
        return form_of(apart)
    if is_faster is None:
        return best
    for fused in (with_heads_fused(folded, views), with_products_joined(folded, views)):
        is_safe = fused is not folded and not _may_overwrite(fused, views, outs)
        with suppress(Error):  # No tile may hold its heads.
            if is_safe and (form := shorter(fused, best)) and is_faster(form, best):
                best, chosen = form, fused
    moved = with_factors_moved(chosen, views)
    return (moved is not chosen and shorter(moved, best)) or best


def _may_overwrite(
    fused: Graph, views: Mapping[int, ArrayView], outs: Sequence[ArrayView] | None
) -> bool:
    """Whether a result that has moved into an earlier kernel may replace an argument of that."""
    arguments = {(view.dtype, view.shape) for view in views.values()}
    return any(
        any(works_on_heads(fused.nodes[number]) for number in ancestors(fused.nodes, [result]))
        for result, out in zip(fused.results, outs or (), strict=False)
        if (out.dtype, out.shape) in arguments
    )
