"""Which values Inductor keeps in memory whatever we do, and which it would rather recompute."""

from __future__ import annotations

from torch._inductor.lowering import fallbacks, lowerings
from torch.fx import Node

from gemmc.frontend.torch_backend.nodes import aten, is_view, packet
from gemmc.frontend.torch_backend.products import is_product


def is_written_anyway(node: Node) -> bool:
    """Whether some user can only read it from memory."""
    return any(
        is_written_anyway(user) if is_view(user) else works_on_memory(user) for user in node.users
    )


def is_in_memory(node: Node) -> bool:
    while is_view(node):
        node = node.args[0]
    return works_on_memory(node) or is_written_anyway(node)


def works_on_memory(node: Node) -> bool:
    """Whether an op is not one that Inductor generates loops for, and so fuses with others."""
    if node.op != "call_function" or packet(node) in (None, aten.convolution) or is_product(node):
        return True
    return node.target in fallbacks or node.target not in lowerings
