"""Keeps an integer product from wrapping unseen where a cut stores its sums as i32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gemmc.dialect.plan.workload import longest_i32_sum
from gemmc.dialect.rules.graph import MATMUL, UNPACK, Nodes, ancestors
from gemmc.dialect.rules.segments import Cuts
from gemmc.dialect.rules.stored_arrays import stored_arrays
from gemmc.frontend.errors import error_at
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.graph import Graph


def with_stored_sums_checked(graph: Graph, shapes: Sequence[Shape], cuts: Cuts) -> Graph:
    """Refuses a K at which such sums could wrap before a later kernel converts them.

    The product becomes `exact`, so that its kernel refuses that K at a later call too.
    """
    nodes = list(graph.nodes)
    for number in ancestors(nodes, graph.results):
        node = nodes[number]
        is_integer = node.op == MATMUL and node.dtype == "i32" and not node.options.acc
        if not (is_integer and _are_converted_later(nodes, number, cuts)):
            continue
        depth, limit = shapes[node.operands[0]][-1], longest_i32_sum(*_types(nodes, number))
        if depth > limit:
            raise error_at(
                graph.sites[number],
                f"this product's sums pass between kernels as i32, which can wrap above K = "
                f'{limit}, and K is {depth}; write (a @ b).astype("i64") or "f32", or pass '
                'acc="i32" to let them wrap',
            )
        nodes[number] = node._replace(options=node.options._replace(exact=True))
    return replace(graph, nodes=tuple(nodes))


def _are_converted_later(nodes: Nodes, product: int, cuts: Cuts) -> bool:
    sums = {product}
    for number, node in enumerate(nodes):
        if node.dtype == "i32" and node.op != MATMUL and not sums.isdisjoint(node.operands):
            sums.add(number)
    later = (n for segment in cuts.segments if product not in segment.nodes for n in segment.nodes)
    return any(n not in sums and not sums.isdisjoint(nodes[n].operands) for n in later)


def _types(nodes: Nodes, product: int) -> list[str]:
    """Of its operands' elements, before any widening."""
    arrays = (each for each in stored_arrays(nodes, product) if each.role == "operand")
    held = (next((n for n in x.links if nodes[n].op == UNPACK), x.node) for x in arrays)
    return [nodes[number].dtype for number in held]
