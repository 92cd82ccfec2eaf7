"""Chooses how much of a region to fuse, by the memory traffic that follows.

Whatever a kernel leaves, Inductor fuses into the loop that uses it. So the cast to f32 before a
layer norm is better left: it would double the bytes that are written and read back. The best
choice is a minimum cut between the products and the users outside the region.
"""

from __future__ import annotations

import networkx
from torch.fx import Node

from gemmc.frontend.torch_backend import nodes, products
from gemmc.frontend.torch_backend.growth import Region, traffic
from gemmc.frontend.torch_backend.memory import is_in_memory, is_written_anyway
from gemmc.frontend.torch_backend.steps import AtenStep, inputs_of

_KERNEL, _OUTSIDE = "kernel", "outside"


def worth_fusing(region: Region) -> list[AtenStep]:
    """The steps before the least cut, the most if cuts tie. Only an edge with a capacity is cut."""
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
        for user in users_of(node):
            if user in region.steps:
                network.add_edges_from([(stored, user), (user, node)])
            else:
                network.add_edge(stored, _OUTSIDE)
        if node not in region.seeds:
            network.add_edge(node, _OUTSIDE, capacity=_staged_bytes(step, region) * _width(step))
    _, (inside, _) = networkx.minimum_cut(network, _KERNEL, _OUTSIDE)
    return [step for node, step in region.steps.items() if node in inside]


def users_of(node: Node) -> list[Node]:
    """Looks through reshapes and splits, which compute nothing."""
    return [
        each
        for user in node.users
        for each in (
            users_of(user) if nodes.is_reshape(user) or products.is_split(user) else [user]
        )
    ]


def _staged_bytes(step: AtenStep, region: Region) -> int:
    """The bytes of the operands that Inductor would have to store for this step alone.

    One that has other users, as a residual does, is about as cheap to store as to compute again.
    """
    sides = [x for x in step.operands.values() if region.steps.get(x.node) is not x]
    return sum(
        traffic(read)
        for read in inputs_of(sides)
        if not is_in_memory(read.node) and len(users_of(read.node)) == 1
    )


def _width(step: AtenStep) -> int:
    return 1 if step.is_half else 2
