"""Makes one product of those that share their left operand, as queries, keys and values do.

Their weights are appended along N, so nothing is copied, and each becomes a range of the whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from gemmc.dialect.ir.limits import CROP_UNIT, MAX_TERMS
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    MATMUL,
    TRANSPOSE,
    Dataflow,
    Node,
    Nodes,
    ancestors,
)
from gemmc.dialect.rules.operands import APPENDABLE
from gemmc.dialect.rules.rewrites import Added, Rewrite, add_node
from gemmc.runtime.format.aliases import RANGE


def joins(flow: Dataflow) -> Iterator[Rewrite]:
    """One for each set of products that could be one. Two of one shape are gates already."""
    nodes, alike = flow.nodes, defaultdict[Hashable, list[int]](list)
    for number in ancestors(nodes, flow.results):
        if (node := nodes[number]).op != MATMUL or node.operands[2:] or node.options.is_square:
            continue
        lhs, rhs = node.operands
        is_turned = nodes[rhs].op == TRANSPOSE
        weight = nodes[rhs].operands[0] if is_turned else rhs
        array = nodes[weight]
        is_plain = array.op == ARGUMENT and array.ndim == 2 and array.dtype in APPENDABLE
        if is_plain and nodes[lhs].dtype == array.dtype and nodes[lhs].op != APPEND:
            is_column_major = is_turned != (weight in flow.column_major)
            alike[lhs, node.dtype, node.options, is_column_major].append(number)
    for products in alike.values():
        widths = [flow.shapes[number][-1] for number in products]
        are_gates = len(widths) < 3 and len(set(widths)) == 1
        fit = len(widths) <= MAX_TERMS and all(n > 0 and n % CROP_UNIT == 0 for n in widths)
        if fit and not are_gates:
            yield _joined(nodes, products, widths)


def is_stored_whole(nodes: Nodes) -> bool:
    """Whether a joined product still has a range that no epilogue has taken."""
    products = (nodes[node.operands[0]] for node in nodes if node.op == RANGE)
    weights = (nodes[node.operands[1]] for node in products if node.op == MATMUL)
    return any(node.op == APPEND and node.block for node in weights)


def _joined(nodes: Nodes, products: Sequence[int], widths: Sequence[int]) -> Rewrite:
    added: list[Added] = []
    add = partial(add_node, nodes, added)
    first, *others = products
    ranges = {own: (sum(widths[:at]), sum(widths[: at + 1])) for at, own in enumerate(products)}
    lhs, rhs = nodes[first].operands
    for other in others:
        pieces = rhs, nodes[other].operands[1]
        rhs = add(Node(APPEND, nodes[lhs].dtype, 2, pieces, 1, block=ranges[other]), other)
    product = nodes[first]._replace(operands=(lhs, rhs))
    part = Node(RANGE, product.dtype, product.ndim, (add(product, first),), product.ndim - 1)
    return Rewrite(
        added, {own: add(part._replace(block=ends), own) for own, ends in ranges.items()}
    )
