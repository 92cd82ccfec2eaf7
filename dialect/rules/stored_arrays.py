"""The arrays that products read from memory, and how one that a kernel writes should lie there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    DECOMPRESS,
    MATMUL,
    RESHAPES,
    SCALE,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Node,
    Nodes,
    ancestors,
)
from gemmc.dialect.rules.operands import WIDENINGS, check_products
from gemmc.runtime.dtypes import DTYPES, OPERAND

# The tensor cores read these in either stride order.
_EITHER_ORDER = ("f16", "bf16")


class StoredArray(NamedTuple):
    """A value that a product loads, as its "operand" or a factor's role, or takes rows of.

    `links` lie between the two, and are the product's to compute. The kernel is fastest if the
    array is `column_major`, or else if it is not; None leaves that open.
    """

    node: int
    role: str
    links: tuple[int, ...]
    column_major: bool | None


def stored_arrays(nodes: Nodes, product: int) -> list[StoredArray]:
    lhs, rhs, *_ = nodes[product].operands
    return [*_behind_operand(nodes, lhs, True), *_behind_operand(nodes, rhs, False)]


def indexed_arrays(nodes: Nodes, among: Iterable[int]) -> set[int]:
    """The source and the index of each take `among` those nodes. Both are read from memory."""
    return {x for number in among if nodes[number].op == TAKE for x in nodes[number].operands}


def appended_arrays(nodes: Nodes, arrays: Iterable[StoredArray]) -> set[int]:
    """Those of the arrays that are one piece of an operand's K."""
    return {x.node for x in arrays if any(nodes[link].op == APPEND for link in x.links)}


def as_if_stored(nodes: Nodes, products: Iterable[int]) -> list[Node]:
    """The nodes as a kernel has them, in which all that these products load is an argument."""
    loaded = {array.node for product in products for array in stored_arrays(nodes, product)}
    return [
        node._replace(op=ARGUMENT, operands=())
        if number in loaded and node.op != ARGUMENT
        else node
        for number, node in enumerate(nodes)
    ]


def check_uncut_products(nodes: Nodes, among: Sequence[int]) -> None:
    """Checks the products `among` a function's nodes, each as its kernel will have it."""
    products = (number for number in among if nodes[number].op == MATMUL)
    check_products(nodes, among, as_if_stored(nodes, products))


def _behind_operand(nodes: Nodes, number: int, is_k_last: bool) -> Iterator[StoredArray]:
    """Follows scales, then one exact widening, among any transposes."""
    links: list[int] = []
    is_widened = False
    while True:
        node = nodes[number]
        if node.op == TRANSPOSE:
            is_k_last = not is_k_last
        elif node.op == SCALE and not is_widened:
            varies = node.block[-1 if is_k_last else -2] != WHOLE
            for role, factor in zip(("scales", "zeros"), node.operands[1:], strict=False):
                yield from _behind_factor(nodes, factor, role, is_k_last if varies else None)
        elif node.op == DECOMPRESS:
            for role, array in zip(("operand", "metadata"), node.operands, strict=True):
                yield StoredArray(array, role, (*links, number), False)
            return
        elif not is_widened and _is_widening(nodes, number):
            is_widened = True
        elif node.op == APPEND:
            yield from _behind_pieces(nodes, number, tuple(links))
            return
        elif node.op == TAKE:
            yield StoredArray(node.operands[0], "operand", (*links, number), None)
            return
        elif node.op != UNPACK:
            is_open = node.dtype in _EITHER_ORDER or node.ndim < 2
            yield StoredArray(number, "operand", tuple(links), None if is_open else not is_k_last)
            return
        links.append(number)
        number = node.operands[0]


def _behind_pieces(nodes: Nodes, number: int, links: tuple[int, ...]) -> Iterator[StoredArray]:
    """All of an operand's pieces are copied alike, so none has work of its own on the way."""
    if nodes[number].op not in (APPEND, TRANSPOSE):
        yield StoredArray(number, "operand", links, None)
        return
    for operand in nodes[number].operands:
        yield from _behind_pieces(nodes, operand, (*links, number))


def _is_widening(nodes: Nodes, number: int) -> bool:
    if nodes[number].op not in WIDENINGS:
        return False
    source = DTYPES[nodes[nodes[number].operands[0]].dtype]
    is_operand = OPERAND in source.serves_as
    return source.packed or (is_operand and is_exact(source, DTYPES[nodes[number].dtype]))


def _behind_factor(
    nodes: Nodes, number: int, role: str, is_k_last: bool | None
) -> Iterator[StoredArray]:
    """A mainloop copies the scales of neighbouring rows together, so K should not be contiguous.

    Scales of 8 bits are the exception: tensor cores that apply them take four along K at a time.
    """
    links = []
    if role == "scales" and is_k_last is not None and DTYPES[nodes[number].dtype].bits == 8:
        is_k_last = not is_k_last
    while nodes[number].op == TRANSPOSE:
        links.append(number)
        number, is_k_last = nodes[number].operands[0], None if is_k_last is None else not is_k_last
    if nodes[number].op == TAKE:
        yield StoredArray(nodes[number].operands[0], role, (*links, number), None)
        return
    # Each thread can work out a lone number, unless that takes a sum.
    sums = (nodes[each].op in (MATMUL, *RESHAPES) for each in ancestors(nodes, [number]))
    if nodes[number].ndim or any(sums):
        yield StoredArray(
            number, role, tuple(links), is_k_last if nodes[number].ndim == 2 else None
        )
