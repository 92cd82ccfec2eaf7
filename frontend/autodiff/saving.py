"""Chooses what the forward pass saves, and what the backward pass computes again.

It is a minimum cut. Saving a value costs its bytes, elementwise work is free, and a product costs
its multiplications. So a product of a short K is repeated, and any other is saved where the values
that follow it are narrowest.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from gemmc.dialect.rules.graph import (
    ARGUMENT,
    DECOMPRESS,
    MATMUL,
    PER_GROUP,
    POOL,
    REDUCE,
    SCALE,
    SPREAD,
    TRANSPOSE,
    UNPACK,
    ancestors,
    depth_first,
)
from gemmc.dialect.rules.min_cut import min_cut
from gemmc.frontend.autodiff.products import cotangent_type
from gemmc.frontend.autodiff.ragged import is_per_group
from gemmc.frontend.autodiff.tape import Tape
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import VIEWS

# So many multiplications of 16-bit floats cost as much as to write, hold and read one byte.
MULTIPLICATIONS_PER_BYTE = 64
# How many of those a wider multiplication counts as.
_SLOWDOWNS = {"f32": 8, "f64": 16}
_NEVER = 1 << 100
# Each is another look at the array of its operand.
_LOOKS = (TRANSPOSE, *VIEWS)
# Kernels may round these differently, and a comparison of two would then change its mind.
_NOT_REPEATED = (POOL, REDUCE, SPREAD, PER_GROUP, "arith.cmpf")


def choose_saved(
    tape: Tape, graph: Graph, gradients: Sequence[int], ragged: Collection[int]
) -> list[int]:
    """The nodes to save, beside arguments. `graph` is the function that the tape starts with."""
    nodes, needed = tape.nodes, ancestors(tape.nodes, gradients)
    late = set(tape.supplied)
    for number in needed:
        late.update([number] * (not late.isdisjoint(nodes[number].operands)))
    early = [number for number in needed if number not in late]
    read = {x for number in late for x in nodes[number].operands if x not in late}
    looked_at = depth_first(
        sorted(tape.pinned.intersection(early)),
        lambda n: nodes[n].operands if nodes[n].op in _LOOKS else (),
    )
    pinned = {number for number in looked_at if nodes[number].op not in _LOOKS}
    own = [number for number in early if number < len(graph.nodes)]
    bound = {n for n in own if n in ragged or (nodes[n].op in _NOT_REPEATED and nodes[n].ndim)}
    bound.update(number for number in own if nodes[number].op == REDUCE)

    costs = {n: 0 if n in graph.results else _bytes(tape, n) for n in early}
    # To cut a product's twin, which leads only to it, is to multiply again.
    twins = {~n: _work(tape, n) for n in early if nodes[n].op == MATMUL}
    edges = [(x, number) for number in early for x in nodes[number].operands]
    edges += [(twin, ~twin) for twin in twins]
    cut = min_cut(costs | twins, edges, [*bound, *pinned, *twins], read | pinned)
    saved = sorted(number for number in cut if number >= 0 and nodes[number].op != ARGUMENT)
    for number in (number for number in saved if is_per_group(nodes, number)):
        problem = (
            "this function of per_group's value has no derivative; apply it before per_group, "
            "or after the value has met the product"
        )
        raise tape.refusal(tape[number], problem)
    return saved


def _elements(tape: Tape, number: int) -> int:
    """A framework's symbol gives its usual size as a float, without fixing it."""
    return int(math.prod(map(float, tape.shapes()[number])))


def _bytes(tape: Tape, number: int) -> int:
    node = tape.nodes[number]
    if node.op == ARGUMENT:
        return 0
    if node.op in (SCALE, UNPACK, DECOMPRESS, *_LOOKS) or not tape.can_store(number):
        return _NEVER
    return max(_elements(tape, number), 1) * DTYPES[node.dtype].bytes


def _work(tape: Tape, product: int) -> int:
    depth = float(tape.shapes()[tape.nodes[product].operands[0]][-1])
    slowdown = _SLOWDOWNS.get(cotangent_type(tape.nodes, product), 1)
    return 1 + int(_elements(tape, product) * depth * slowdown / MULTIPLICATIONS_PER_BYTE)
