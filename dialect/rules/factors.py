"""Moves the factor of an RMS norm behind the products that follow it.

    (x * rsqrt(mean(x * x)) * gain).astype("bf16") @ w
    (x * gain).astype("bf16") @ w * rsqrt(mean(x * x))

The epilogue that makes `x` can then store the operand too, so no sweep reads `x` again. Only bf16
has the range for an operand that is not normalised: the squares overflow long before it does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from gemmc.dialect.plan.workload import WHOLE, rounded_rows
from gemmc.dialect.rules.graph import (
    CONVERT,
    MATMUL,
    REDUCE,
    Dataflow,
    Node,
    Nodes,
    ancestors,
    depth_first,
    is_elementwise,
)
from gemmc.dialect.rules.rewrites import Added, Rewrite, add_node
from gemmc.dialect.rules.sums import MULTIPLY

# A smaller operand takes less time to read again than its totals' own launch and a second store do.
LEAST_ELEMENTS = 1 << 23
_TYPES = ("bf16", "f32")
_CASTS = ("arith.extf", "arith.truncf", CONVERT)


def move_factors(flow: Dataflow) -> Rewrite:
    nodes, added, moved = flow.nodes, list[Added](), dict[int, int]()
    add = partial(add_node, nodes, added)
    readers: dict[int, set[int | None]] = defaultdict(set, {x: {None} for x in flow.results})
    for number in ancestors(nodes, flow.results):
        for operand in nodes[number].operands:
            readers[operand].add(number)

    for operand, own in sorted(readers.items()):
        products = sorted(x for x in own if x is not None and _takes_rows(nodes, x, operand))
        if len(products) < len(own) or not _is_large(flow.shapes[operand]):
            continue
        if not (path := _path_to_factor(flow, operand, readers)):
            continue
        *above, scaled, factor = path
        (value,) = set(nodes[scaled].operands) - {factor}
        for number, below in reversed(list(zip(above, path[1:], strict=False))):
            operands = tuple(value if x == below else x for x in nodes[number].operands)
            value = add(nodes[number]._replace(operands=operands), number)
        for number in products:
            node = nodes[number]
            sums = add(node._replace(operands=(value, node.operands[1])), number)
            moved[number] = add(Node(MULTIPLY, "f32", node.ndim, (sums, factor)), scaled)
    return Rewrite(added, moved)


def _takes_rows(nodes: Nodes, user: int, operand: int) -> bool:
    """Whether it is a plain product, with a row for each of that left operand's."""
    node = nodes[user]
    if node.op != MATMUL or node.operands[2:] or node.options.is_square or node.dtype != "f32":
        return False
    lhs, rhs = node.operands
    return lhs == operand != rhs and nodes[lhs].dtype == "bf16" and nodes[rhs].ndim == 2


def _is_large(shape: tuple[int, ...]) -> bool:
    rows = math.prod(shape[:-1])
    return rows > 1 and rounded_rows(rows) * shape[-1] >= LEAST_ELEMENTS


def _path_to_factor(
    flow: Dataflow, number: int, readers: Mapping[int, set[int | None]]
) -> list[int]:
    """The casts and multiplications from a value down to a norm's factor, and that; or nothing.

    A multiplication that may not be contracted is to be rounded where it stands.
    """
    node = flow.nodes[number]
    is_scaling = node.op == MULTIPLY and node.detail == "contract" and len({*node.operands}) == 2
    if node.dtype not in _TYPES or not (is_scaling or node.op in _CASTS):
        return []
    for operand, other in zip(node.operands, reversed(node.operands), strict=True):
        is_full = flow.shapes[other] == flow.shapes[number]
        if is_scaling and is_full and _is_factor(flow, operand, other):
            return [number, operand] if _is_in_epilogue(flow.nodes, other) else []
        if len(readers[operand]) == 1 and (path := _path_to_factor(flow, operand, readers)):
            return [number, *path]
    return []


def _is_factor(flow: Dataflow, number: int, normed: int) -> bool:
    """Whether it is an inverse root of a total of each row's squares, which bounds that row."""
    nodes = flow.nodes
    if nodes[number].op != "math.rsqrt" or flow.shapes[number][-1:] != (1,):
        return False
    totals = [nodes[x] for x in _sources(nodes, number) if nodes[x].operands]
    return len(totals) == 1 and all(
        total.op == REDUCE
        and total.block == (*[1] * (total.ndim - 1), WHOLE)
        and (squares := nodes[_uncast(nodes, total.operands[0])]).op == MULTIPLY
        and {_uncast(nodes, x) for x in squares.operands} == {_uncast(nodes, normed)}
        for total in totals
    )


def _uncast(nodes: Nodes, number: int) -> int:
    node = nodes[number]
    return _uncast(nodes, node.operands[0]) if node.op in _CASTS else number


def _is_in_epilogue(nodes: Nodes, number: int) -> bool:
    """Whether only elementwise work lies between it and products without groups."""
    computed = [nodes[x] for x in _sources(nodes, number) if nodes[x].operands]
    return bool(computed) and all(x.op == MATMUL and not x.operands[2:] for x in computed)


def _sources(nodes: Nodes, number: int) -> list[int]:
    """What a value is made of by elementwise work."""
    behind = depth_first([number], lambda x: nodes[x].operands * is_elementwise(nodes[x]))
    return [x for x in behind if not is_elementwise(nodes[x])]
