"""The pass: replaces each run of products, and what is worth fusing around them, by one call."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import networkx
import torch
from torch._inductor import config
from torch.fx import Graph, Node

from gemmc.dialect.ir.limits import MAX_KERNELS
from gemmc.frontend.torch_backend import in_place
from gemmc.frontend.torch_backend.aten import nodes, products
from gemmc.frontend.torch_backend.aten.nodes import Refusal, aten, example
from gemmc.frontend.torch_backend.aten.tails import may_be_zero
from gemmc.frontend.torch_backend.growth import Region
from gemmc.frontend.torch_backend.replacement import Replacement
from gemmc.frontend.torch_backend.report import Fused, Left
from gemmc.frontend.torch_backend.steps import (
    AtenStep,
    Kind,
    is_staged,
    is_written_anyway,
    traffic,
    walk,
)

_CALL, _OUTSIDE = "call", "outside"
# Stands for the columns of a frame whose width is symbolic.
_USUAL_WIDTH = 4096
# The partials of so many rows fit a kernel's workspace.
_MAX_REDUCED_ROWS = 1 << 18
_UNPAID = "fusing it would move more bytes"
_TAIL = "a kernel zeroes the rows past the last group, which it may fill"


def fuse_products(graph: Graph) -> list[Fused | Left]:
    """Before:  `mm -> add -> norm -> mm -> relu`.  After:  `gemmc.run -> reshape`."""
    fences = [node for node in graph.nodes if nodes.mutates(node) or node.op == "output"]
    effects = [node for node in graph.nodes if _has_effect(node)]
    pending = [node for node in graph.nodes if products.is_product(node) and node.users]
    entries: list[Fused | Left] = []
    while pending:
        seed = pending[0]
        fence, effect = (next(x for x in each if x > seed) for each in (fences, effects))
        try:
            replacement = _best([*takewhile(effect.__gt__, pending[:MAX_KERNELS])], fence)
        except Refusal as refusal:
            entries.append(Left(nodes.site(seed), products.describe(seed), str(refusal)))
            del pending[0]
            continue
        entries += _entries(replacement)
        replacement.apply()
        del pending[: len(replacement.region.products)]
    return entries


def _has_effect(node: Node) -> bool:
    """Whether no product should move before it, as before a collective that it overlaps."""
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims", "gemmc")
    return is_foreign or node.op == "output"


def _best(candidates: Sequence[Node], fence: Node) -> Replacement:
    """The largest region that is worth fusing and compiles, down to the first product alone."""
    barred: dict[Node, str] = {}
    while True:
        region = Region(candidates, fence, barred)
        if config.epilogue_fusion:
            region.grow()
        if region.better_apart:
            barred[region.better_apart[0]] = "it fuses more in a call of its own"
            continue
        live = region.live_steps()
        steps = worth_fusing(region, live)
        left = set(live).difference(steps)
        if cut_off := [x.node for x in region.products if not left.isdisjoint(x.sources)]:
            barred[cut_off[0]] = _UNPAID
            continue
        try:
            return Replacement(region, steps, left)
        except Refusal as refusal:
            if not steps[1:]:
                raise
            barred |= dict.fromkeys(_suspects(steps), str(refusal))


def _suspects(steps: Sequence[AtenStep]) -> list[Node]:
    """What to give up when a region is refused: the last of the least certain kind, or all."""
    if on_heads := [step.node for step in steps if step.kind is Kind.HEADS]:
        return on_heads
    for kind in (Kind.PRODUCT, Kind.HALF, Kind.REDUCTION):
        if found := [step.node for step in steps[1:] if step.kind is kind]:
            return found[-1:]
    return [step.node for step in steps[1:]]


def _entries(replacement: Replacement) -> Iterator[Fused]:
    region = replacement.region
    reasons = {step.node: _UNPAID for step in replacement.left} | region.stops
    for kernel in replacement.kernels:
        own = {step.node for step in (*kernel.prologue, *kernel.steps)}
        stops = (
            f"{nodes.op_name(node)}: {reason}"
            for node, reason in sorted(reasons.items())
            if not own.isdisjoint(map(nodes.unshaped, node.all_input_nodes))
        )
        multiplied = [step.node for step in kernel.steps if step.kind is Kind.PRODUCT]
        yield Fused(
            nodes.site(multiplied[0]),
            tuple(map(products.describe, multiplied)),
            tuple(step.name for step in kernel.steps if step.kind is not Kind.PRODUCT),
            kernel.results,
            tuple(dict.fromkeys(stops)),
            tuple(step.name for step in kernel.prologue),
        )


def worth_fusing(region: Region, live: Sequence[AtenStep]) -> list[AtenStep]:
    """Chooses how much of a region to fuse, by the memory traffic that follows.

    Whatever a call leaves, Inductor fuses into the loop that uses it. So the cast to f32 before a
    last layer norm is better left: it would double the bytes that are written and read back. The
    best choice is a minimum cut between the products and the users outside the region, with the
    most steps before it if cuts tie. Only an edge with a capacity is cut.
    """
    network = networkx.DiGraph()
    network.add_node(_OUTSIDE)
    network.add_edges_from((_CALL, step) for step in region.products)
    feeding = set(walk(region.products))
    for step in live:
        network.add_edge(step, (step, "stored"), **_cost_of_storing(step))
        if region.is_used_outside(step):
            network.add_edge((step, "stored"), _OUTSIDE)
        if step.kind is Kind.PRODUCT:
            continue
        sources = [x for x in step.sources if region.holds(x)]
        network.add_edges_from(edge for x in sources for edge in [((x, "stored"), step), (step, x)])
        if step.kind is Kind.REDUCTION:  # Inductor would read its source again.
            network.add_edge(_CALL, step, capacity=_width(sources[0]))
        if reason := _reason_to_leave(step, region, live, step in feeding):
            region.stops[step.node] = reason
            network.add_edge(step, _OUTSIDE)
        else:
            network.add_edge(step, _OUTSIDE, capacity=_staged_bytes(step, region) * _width(step))
    _, (inside, _) = networkx.minimum_cut(network, _CALL, _OUTSIDE)
    for step in live:
        if step not in inside and not may_be_zero(step.tail):
            region.stops[step.node] = _TAIL
    return [step for step in live if step in inside]


def _cost_of_storing(step: AtenStep) -> dict[str, int]:
    """A write and a read, unless they happen whoever computes the value."""
    # The half of a gate is a view, whose users outside count on its strides.
    if step.kind is Kind.HALF or not may_be_zero(step.tail):
        return {}
    # A product would read what lies under a widening.
    users = nodes.users_of(step.node)
    is_skipped = products.is_widening(step.node) and all(map(products.is_product, users))
    is_free = (is_written_anyway(step.node) and not is_skipped) or in_place.destination(step.node)
    return {"capacity": 0 if is_free else 2 * example(step.node).element_size() * _width(step)}


def _reason_to_leave(
    step: AtenStep, region: Region, live: Collection[AtenStep], feeds_product: bool
) -> str | None:
    """What speaks against a step, whatever bytes it would save."""
    if _takes_sweep(step, region, live):
        return None if feeds_product else "its total is spread back, and no product follows"
    rows = math.prod(step.frame.shape[:-1])
    if step.kind is Kind.REDUCTION and not nodes.at_most(rows, _MAX_REDUCED_ROWS):
        return f"it may have more than {_MAX_REDUCED_ROWS} rows"
    return None


def _takes_sweep(step: AtenStep, region: Region, live: Collection[AtenStep]) -> bool:
    """Whether it spreads a total back, or gives one that is. Inductor does both in one launch."""
    if step.kind is not Kind.REDUCTION:
        return step.kind is Kind.SPREAD
    pending, count = [step.node], example(step.node).numel()
    seen: set[Node] = set()
    while pending:
        for user in set(nodes.users_of(pending.pop())) - seen:
            seen.add(user)
            is_skipped = user in region.steps and region.steps[user] not in live
            if not is_skipped and _is_elementwise(user):
                if not nodes.equal(example(user).numel(), count):
                    return True
                pending.append(user)
    return False


def _is_elementwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or node.target in (nodes.CAST, aten.expand.default)


def _staged_bytes(step: AtenStep, region: Region) -> int:
    return sum(map(traffic, filter(is_staged, region.side_inputs_of(step))))


def _width(step: AtenStep) -> int:
    return width if isinstance(width := step.frame.width, int) else _USUAL_WIDTH
