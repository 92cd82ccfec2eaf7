"""What `symmetric` on a product vouches for, beyond the product itself."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.rules.graph import MATMUL, SCALE, TAKE, UNPACK, Nodes, ancestors
from gemmc.dialect.rules.stored_arrays import stored_arrays


def promised_values(nodes: Nodes, results: Sequence[int]) -> set[int]:
    """The values that a function returns or multiplies. No other may be mirrored on trust.

    An array that a product gathers, unpacks or scales is not the matrix that it multiplies.
    """
    products = (number for number in ancestors(nodes, results) if nodes[number].op == MATMUL)
    multiplied = (
        array.node
        for product in products
        for array in stored_arrays(nodes, product)
        if array.role == "operand"
        and not any(nodes[link].op in (SCALE, TAKE, UNPACK) for link in array.links)
    )
    return {*results, *multiplied}
