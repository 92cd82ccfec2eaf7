"""Finds the sums of products that one accumulator can take, for Python, the dialect and linalg.

`x @ w + t @ b` is one product, of `x` with `t` appended along K and of `w` with `b`. To *fold* the
sum is to write it so. Nothing is copied: the second product's k-tiles follow those of the first.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gemmc.dialect.ir.limits import MAX_TERMS
from gemmc.dialect.rules.graph import (
    APPEND,
    BROADCAST,
    CONVERT,
    MATMUL,
    TRANSPOSE,
    Dataflow,
    Nodes,
    ancestors,
)
from gemmc.dialect.rules.operands import APPENDABLE, are_gates
from gemmc.dialect.rules.stored_arrays import as_if_stored, stored_arrays

ADD, MULTIPLY = "arith.addf", "arith.mulf"
# It has f32's range, so a factor cannot take a value out of it that the sum would have held.
_ROUNDED = "bf16"


class Piece(NamedTuple):
    """A run of one operand's K. With a `factor`, it is a cast whose source takes that first."""

    node: int
    factor: int | None = None


class Term(NamedTuple):
    """A product in a sum. `value` is that times any factor, and `addition` alone reads it."""

    product: int
    value: int
    addition: int
    operands: tuple[tuple[Piece, ...], tuple[Piece, ...]]


class Fold(NamedTuple):
    """One product of both terms' pieces replaces the first's value, and the second's is left out.

    The first has the longer K, which the config is then chosen for.
    """

    first: Term
    second: Term

    def pieces(self, side: int) -> tuple[Piece, ...]:
        return self.first.operands[side] + self.second.operands[side]


def next_fold(flow: Dataflow, unaligned: Collection[int]) -> Fold | None:
    """Two terms of one sum that can be folded, if there are any.

    All pieces are copied in one way, so an `unaligned` argument would slow down the others.
    """
    nodes = flow.nodes
    for terms in _sums(flow):
        fit = (term for term in terms if _is_plain(nodes, term.product, unaligned))
        for pair in itertools.combinations(sorted(fit, key=lambda x: _rank(flow, x)), 2):
            if _can_fold(flow, fold := Fold(*pair)):
                return fold
    return None


def _sums(flow: Dataflow) -> Iterator[list[Term]]:
    """The terms of each tree of additions whose inner values nothing else reads."""
    nodes, needed = flow.nodes, ancestors(flow.nodes, flow.results)
    readers: dict[int, list[int]] = defaultdict(list)
    for number in needed:
        for operand in nodes[number].operands[: 1 if nodes[number].op == BROADCAST else None]:
            readers[operand].append(number)

    def sole_reader(number: int, op: str) -> int | None:
        is_alone = len(readers[number]) == 1 and number not in flow.results
        return readers[number][0] if is_alone and nodes[readers[number][0]].op == op else None

    sums: dict[int, list[Term]] = defaultdict(list)
    for product in (number for number in needed if nodes[number].op == MATMUL):
        scaled = sole_reader(product, MULTIPLY)
        value = product if scaled is None else scaled
        operands = _pieces(nodes, product, _factor(nodes, value, product))
        if (addition := sole_reader(value, ADD)) is None or operands is None:
            continue
        root = addition
        while (outer := sole_reader(root, ADD)) is not None:
            root = outer
        sums[root].append(Term(product, value, addition, operands))
    yield from sums.values()


def _factor(nodes: Nodes, value: int, product: int) -> int | None:
    if value == product:
        return None
    (factor,) = set(nodes[value].operands) - {product}
    return nodes[factor].operands[0] if nodes[factor].op == BROADCAST else factor


def _pieces(
    nodes: Nodes, product: int, factor: int | None
) -> tuple[tuple[Piece, ...], tuple[Piece, ...]] | None:
    """None if the factor has nowhere to go.

    A lone number can move ahead of a cast that rounds another product, as an adapter's does. That
    value is rounded once either way.
    """
    operands = nodes[product].operands[:2]

    def pieces_of(number: int) -> tuple[Piece, ...]:
        if nodes[number].op != APPEND:
            return (Piece(number),)
        source, tail = nodes[number].operands
        return (*pieces_of(source), Piece(tail))

    sides = list(map(pieces_of, operands))
    if factor is not None:
        side = next((at for at, x in enumerate(operands) if _rounds_product(nodes, x)), None)
        if side is None or nodes[factor].ndim:
            return None
        sides[side] = (Piece(operands[side], factor),)
    return sides[0], sides[1]


def _rounds_product(nodes: Nodes, number: int) -> bool:
    node = nodes[number]
    if node.op not in (CONVERT, "arith.truncf") or node.dtype != _ROUNDED:
        return False
    source = nodes[node.operands[0]]
    return (source.op, source.dtype) == (MATMUL, "f32")


def _is_plain(nodes: Nodes, product: int, unaligned: Collection[int]) -> bool:
    """Whether it has no groups, and multiplies aligned matrices as they lie in memory."""
    return not nodes[product].operands[2:] and all(
        nodes[array.node].dtype in APPENDABLE
        and nodes[array.node].ndim > 1
        and array.node not in unaligned
        and _is_in_order([nodes[link].op for link in array.links])
        for array in stored_arrays(nodes, product)
    )


def _is_in_order(links: Sequence[str]) -> bool:
    """Whether they are appends and then transposes, as a fold leaves them."""
    return all(op == TRANSPOSE for op in itertools.dropwhile(APPEND.__eq__, links))


def _rank(flow: Dataflow, term: Term) -> tuple[float, int]:
    """Longer terms come first. Where sizes do not tell, an adapter follows more products."""
    depth = flow.shapes[term.operands[0][0].node][-1]
    before = ancestors(flow.nodes, [term.product])
    return -depth if depth >= 0 else -math.inf, sum(flow.nodes[n].op == MATMUL for n in before)


def _can_fold(flow: Dataflow, fold: Fold) -> bool:
    """Products that share an operand stay as they are, since gates load that only once."""
    nodes, products = flow.nodes, [term.product for term in fold]
    pieces = fold.pieces(0) + fold.pieces(1)
    inputs = [number for piece in pieces for number in piece if number is not None]
    return (
        len(fold.pieces(0)) <= MAX_TERMS
        and len({(nodes[each].dtype, nodes[each].options) for each in products}) == 1
        and all(
            len({_traits(flow, x.node, side) for x in fold.pieces(side)}) == 1 for side in (0, 1)
        )
        and set(products).isdisjoint(ancestors(nodes, inputs))
        and not are_gates(as_if_stored(nodes, products), products, flow.column_major)
    )


def _traits(flow: Dataflow, number: int, side: int) -> tuple[str, bool, Sequence[int]]:
    """A piece's type, whether it is column-major, and its sizes but for K."""
    shape, is_turned = list(flow.shapes[number]), False
    del shape[-1 - side]
    while flow.nodes[number].op == TRANSPOSE:
        number, is_turned = flow.nodes[number].operands[0], not is_turned
    return flow.nodes[number].dtype, is_turned != (number in flow.column_major), tuple(shape)
