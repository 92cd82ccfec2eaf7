"""The pass: replaces each product, and what is worth fusing after it, by a call of a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch._inductor import config
from torch.fx import Graph, Node

from gemmc.frontend.torch_backend import nodes, products
from gemmc.frontend.torch_backend.cut import worth_fusing
from gemmc.frontend.torch_backend.growth import Region
from gemmc.frontend.torch_backend.nodes import Refusal
from gemmc.frontend.torch_backend.replacement import Replacement
from gemmc.frontend.torch_backend.report import Fused, Left
from gemmc.frontend.torch_backend.steps import AtenStep, walk

# How many of the following products may be the other half of a gate.
_TWIN_DISTANCE = 3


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
