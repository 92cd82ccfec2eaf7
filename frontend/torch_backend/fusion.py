"""The pass: replaces each product, and what is worth fusing after it, by a call of a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import networkx
from torch._inductor import config
from torch.fx import Graph, Node

from gemmc.frontend.torch_backend import nodes, products
from gemmc.frontend.torch_backend.growth import (
    AtenStep,
    Region,
    inputs_of,
    is_in_memory,
    is_written_anyway,
    traffic,
    walk,
)
from gemmc.frontend.torch_backend.nodes import Refusal
from gemmc.frontend.torch_backend.replacement import Replacement
from gemmc.frontend.torch_backend.report import Fused, Left

# How many of the following products may be the other half of a gate.
_TWIN_DISTANCE = 3
_KERNEL, _OUTSIDE = "kernel", "outside"


def fuse_products(graph: Graph) -> list[Fused | Left]:
    """Before:  `mm -> reshape -> add(bias) -> relu`.  After:  `gemmc.run -> reshape`."""
    fences = [node for node in graph.nodes if nodes.mutates(node) or node.op == "output"]
    pending = [node for node in graph.nodes if products.is_product(node) and node.users]
    entries: list[Fused | Left] = []
    while pending:
        product = pending.pop(0)
        fence = next(node for node in fences if node > product)
        try:
            replacement = _best(product, pending[:_TWIN_DISTANCE], fence)
        except Refusal as refusal:
            entries.append(Left(nodes.site(product), products.describe(product), str(refusal)))
            continue
        entries.append(_entry(replacement))
        replacement.apply()
        pending = [node for node in pending if node not in replacement.region.seeds]
    return entries


def _best(product: Node, following: Sequence[Node], fence: Node) -> Replacement:
    """A gate if there is one, else an epilogue, else the product alone."""
    if not config.epilogue_fusion:
        region = Region([product], fence)
        return Replacement(region, [region.steps[product]])
    for region in _possible_gates(product, following, fence):
        if _has_gate(region, steps := worth_fusing(region)):
            with suppress(Refusal):
                return Replacement(region, steps)
    region = Region([product], fence)
    region.grow(with_halves=False)
    try:
        return Replacement(region, worth_fusing(region))
    except Refusal as refusal:
        region.stops = dict.fromkeys(list(region.steps)[1:2], str(refusal))
        return Replacement(region, [region.steps[product]])


def _possible_gates(product: Node, following: Sequence[Node], fence: Node) -> Iterator[Region]:
    twins = [other for other in following if other < fence and products.are_twins(product, other)]
    for seeds in (*([product, twin] for twin in twins), [product]):
        try:
            region = Region(seeds, fence)
        except Refusal:
            continue
        region.grow(with_halves=len(seeds) == 1)
        yield region


def _has_gate(region: Region, steps: Sequence[AtenStep]) -> bool:
    """Whether two halves meet. If they only part, as queries and keys do, nothing is gained."""
    is_pair = len(region.seeds) == 2
    halves = {step for step in steps if (step.node in region.seeds if is_pair else _halves(step))}
    return any(len(halves.intersection(walk([step]))) > 1 for step in steps)


def _halves(step: AtenStep) -> bool:
    return step.is_half and nodes.is_view(step.node)


def _entry(replacement: Replacement) -> Fused:
    region, fused = replacement.region, {step.node for step in replacement.steps}
    unpaid = dict.fromkeys(region.steps.keys() - fused, "fusing it would move more bytes")
    stops = (
        f"{nodes.op_name(node)}: {reason}"
        for node, reason in sorted((unpaid | region.stops).items())
        if not fused.isdisjoint(map(nodes.unshaped, node.all_input_nodes))
    )
    return Fused(
        nodes.site(region.seeds[0]),
        tuple(map(products.describe, region.seeds)),
        tuple(nodes.op_name(node) for node in sorted(fused.difference(region.seeds))),
        len(replacement.results),
        tuple(dict.fromkeys(stops)),
    )


def worth_fusing(region: Region) -> list[AtenStep]:
    """Chooses how much of a region to fuse, by the memory traffic that follows.

    Whatever a kernel leaves, Inductor fuses into the loop that uses it. So the cast to f32 before a
    layer norm is better left: it would double the bytes that are written and read back. The best
    choice is a minimum cut between the products and the users outside the region, with the most
    steps before it if cuts tie. Only an edge with a capacity is cut.
    """
    network = networkx.DiGraph()
    network.add_node(_OUTSIDE)
    network.add_edges_from((_KERNEL, seed) for seed in region.seeds)
    for node, step in region.steps.items():
        stored = (node, "stored")
        # A write and a read, unless they happen whoever computes the value.
        size = 0 if is_written_anyway(node) else 2 * nodes.example(node).element_size()
        # The half of a gate is a view, whose users outside count on its strides.
        cost = {} if nodes.is_view(node) else {"capacity": size * _width(step)}
        network.add_edge(node, stored, **cost)
        for user in products.users_of(node):
            if user in region.steps:
                network.add_edges_from([(stored, user), (user, node)])
            else:
                network.add_edge(stored, _OUTSIDE)
        if node not in region.seeds:
            network.add_edge(node, _OUTSIDE, capacity=_staged_bytes(step, region) * _width(step))
    _, (inside, _) = networkx.minimum_cut(network, _KERNEL, _OUTSIDE)
    return [step for node, step in region.steps.items() if node in inside]


def _staged_bytes(step: AtenStep, region: Region) -> int:
    """The bytes of the operands that Inductor would have to store for this step alone.

    One that has other users, as a residual does, is about as cheap to store as to compute again.
    """
    sides = [x for x in step.operands.values() if region.steps.get(x.node) is not x]
    return sum(
        traffic(read)
        for read in inputs_of(sides)
        if not is_in_memory(read.node) and len(products.users_of(read.node)) == 1
    )


def _width(step: AtenStep) -> int:
    return 1 if step.is_half else 2
