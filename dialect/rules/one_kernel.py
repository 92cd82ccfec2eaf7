"""Says whether a function has the form of one kernel, so that it needs no cuts."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    CROP,
    MATMUL,
    REDUCE,
    RESHAPES,
    SPLIT,
    SWEEP,
    TRANSPOSE,
    Dataflow,
    Node,
    Nodes,
    ancestors,
    following,
    may_equal,
    works_on_heads,
)
from gemmc.dialect.rules.operands import are_gates
from gemmc.dialect.rules.stored_arrays import indexed_arrays, stored_arrays
from gemmc.runtime.format.aliases import VIEWS


def is_one_kernel(flow: Dataflow) -> bool:
    """Whether a function has the form of one. It is then not cut, and the other rules judge it."""
    nodes, needed = flow.nodes, ancestors(flow.nodes, flow.results)
    products = [number for number in needed if nodes[number].op == MATMUL]
    if not products or any(nodes[number].op == SWEEP for number in needed):
        return True
    if any(nodes[number].op in VIEWS for number in needed):
        return False
    if any(nodes[number].op != ARGUMENT for number in indexed_arrays(nodes, needed)):
        return False
    cropped = following(nodes, [n for n in needed if nodes[n].op == CROP], needed)
    if any(nodes[n].op != TRANSPOSE and cropped.intersection(nodes[n].operands) for n in needed):
        return False
    behind = following(nodes, products, needed)
    apart = [nodes[number] for number in needed if number not in behind]
    arrays = (array.node for product in products for array in stored_arrays(nodes, product))
    return (
        all(nodes[number].op == ARGUMENT for number in arrays)
        and behind.issuperset(flow.results)
        and all(node.op not in RESHAPES or is_cut_in_passing(node) for node in apart)
        and (len(products) == 1 or fit_as_gates(flow, nodes, products, needed))
    )


def is_cut_in_passing(node: Node) -> bool:
    """Whether an epilogue can do this to an input. Python's can, if the product is cut alike."""
    return node.op != REDUCE and not node.is_tensor


def fit_as_gates(
    flow: Dataflow, nodes: Nodes, products: Sequence[int], work: Sequence[int]
) -> bool:
    """Whether one mainloop can compute these products, and one epilogue the `work`."""
    first, *others = ([flow.shapes[x] for x in nodes[each].operands] for each in products)
    pairs = [pair for other in others for pair in zip(first, other, strict=False)]
    is_split = any(nodes[number].op == SPLIT for number in work)
    has_total = any(nodes[number].op == REDUCE and WHOLE in nodes[number].block for number in work)
    clash = has_total and any(works_on_heads(nodes[number]) for number in work)
    fit = not is_split and not clash and all(may_equal(*pair) for pair in pairs)
    return fit and are_gates(nodes, products, flow.column_major)
