"""Finds the work on a product's ranges and heads that its own epilogue can do, and spells it so.

Such work is written on views: a range of the columns, reshaped to `[..., heads, width]`. An
epilogue has only whole rows of the product, so there it is written for all the columns:

    a total of each head                     a pool, spread back
    a half of each head, in the other's place   an exchange
    a concatenation within each head         a select, by the column's place in its head
    a table that every head reads            a broadcast with a period
    the range                                a crop, as the last step

Only the tiles within a crop do the work that leads to it, so none is done in vain.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gemmc.dialect.ir.limits import BLOCK_SIZES, CROP_UNIT
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    BROADCAST,
    CONSTANT,
    CROP,
    EXCHANGE,
    IOTA,
    MATMUL,
    POOL,
    REDUCE,
    SPREAD,
    TAKE,
    Dataflow,
    Node,
    Nodes,
    ancestors,
    depth_first,
    is_elementwise,
)
from gemmc.dialect.rules.rewrites import Added, Rewrite
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD, VIEWS

# No tile holds a head of each of more gates.
_MOST_GATES = 2
# Their nodes do not say which result they are.
_OF_TWO_RESULTS = (
    "arith.addui_extended",
    "arith.mulsi_extended",
    "arith.mului_extended",
    "math.sincos",
)


class _Place(NamedTuple):
    """The columns of a `root` that a value is made from. The root is a value of an epilogue.

    They are in heads of some `width` after a `reshape`. A value has a run of each head, or else
    `is_total`.
    """

    root: int
    start: int
    stop: int
    width: int = 0
    reshape: int = 0
    is_total: bool = False


class _StaysApartError(Exception):
    """Some work on a product's views needs them in memory, so it all stays in sweeps."""


def fuse_heads(flow: Dataflow) -> Rewrite:
    needed = ancestors(flow.nodes, flow.results)
    roots = _roots(flow, needed)
    places = _places(flow, needed, roots)
    readers: dict[int, set[str]] = {result: set() for result in flow.results if result in places}
    for node in (flow.nodes[number] for number in needed if number not in places):
        for operand in filter(places.__contains__, node.operands):
            readers.setdefault(operand, set()).add(node.op)

    speller, moved = _Speller(flow, places), dict[int, int]()
    for root in sorted({place.root for place in places.values()}):
        last = {number: ops for number, ops in readers.items() if places[number].root == root}
        count = len(speller.added)
        own = {number for number, place in places.items() if place.root == root}
        if _saves_sweep(flow, places, last) and _has_inputs_in_time(flow.nodes, root, roots, own):
            with suppress(_StaysApartError):
                moved |= {number: speller.stored(number) for number in sorted(last)}
                continue
        speller.forget_after(count)
    return Rewrite(speller.added, moved)


def _saves_sweep(
    flow: Dataflow, places: Mapping[int, _Place], last: Mapping[int, set[str]]
) -> bool:
    """Whether a sweep goes, and no value is stored that was not. `last` has each one's readers."""

    def is_view(number: int) -> bool:
        node = flow.nodes[number]
        return number not in places or (node.op in (RANGE, REFOLD) and is_view(node.operands[0]))

    def is_copied(number: int) -> bool:
        root, start, stop, *_ = places[number]
        is_part = stop - start < flow.shapes[root][-1]
        return is_part and (number in flow.results or CONCAT in last[number])

    worked = [number for number in last if not is_view(number)]
    are_stored = all(last[number].issubset(VIEWS) for number in worked)
    return are_stored and bool(worked or any(map(is_copied, last)))


def _has_inputs_in_time(
    nodes: Nodes, root: int, roots: Collection[int], work: Collection[int]
) -> bool:
    """Whether all else that a root and the `work` on it read is sure to precede its products."""

    def within(number: int) -> list[int]:
        return [x for x in nodes[number].operands if x in roots and nodes[number].op != MATMUL]

    def products_before(readers: Iterable[int], but: Collection[int] = ()) -> set[int]:
        read = [x for number in readers for x in nodes[number].operands if x not in but]
        return {number for number in ancestors(nodes, read) if nodes[number].op == MATMUL}

    epilogue = {*depth_first([root], within)}
    products = {number for number in epilogue if nodes[number].op == MATMUL}
    awaited = products_before(epilogue - products, epilogue) | products_before(work, {root, *work})
    return awaited <= products_before(products)


def _roots(flow: Dataflow, needed: Sequence[int]) -> set[int]:
    """The values of the epilogues that have only elementwise work so far, over static columns."""
    nodes, shapes = flow.nodes, flow.shapes
    epilogues: dict[int, set[int]] = {}
    for number in (number for number in needed if nodes[number].op not in VIEWS):
        own = {number} if nodes[number].op == MATMUL else set()
        for operand in nodes[number].operands if not own else ():
            own.update(epilogues.get(operand, ()), [number] * (operand in epilogues))
        epilogues |= dict.fromkeys(own, own)

    def is_plain(epilogue: Collection[int]) -> bool:
        products = [nodes[number] for number in epilogue if nodes[number].op == MATMUL]
        work = (nodes[number] for number in epilogue if nodes[number].op != MATMUL)
        shape, *others = {shapes[number] for number in epilogue}
        return (
            len(products) <= _MOST_GATES
            and all(not x.operands[2:] and nodes[x.operands[1]].ndim > 1 for x in products)
            and all(is_elementwise(node) or node.op in (BROADCAST, IOTA) for node in work)
            and not others
            and shape[-1] > 0
        )

    return {x for each in set(map(frozenset, epilogues.values())) if is_plain(each) for x in each}


def _places(flow: Dataflow, needed: Sequence[int], roots: Collection[int]) -> dict[int, _Place]:
    """The place of each view of a root, and of each value that is made of those head by head."""
    places = dict[int, _Place]()
    for number in needed:
        node = flow.nodes[number]
        sources = [places[x] for x in node.operands if x in places]
        if node.op in (RANGE, REFOLD) and (root := node.operands[0]) in roots:
            sources = [_Place(root, 0, flow.shapes[root][-1])]
        if len({place[:4] for place in sources}) == 1:
            place = min(sources, key=lambda each: each.is_total)
            if found := _place_after(flow, number, place, len(sources)):
                places[number] = found
    return places


def _place_after(flow: Dataflow, number: int, place: _Place, count: int) -> _Place | None:
    """A node's place, if it has one. So many of its operands have that `place`."""
    node, shape = flow.nodes[number], flow.shapes[number]
    rows, length = flow.shapes[place.root][:-1], place.stop - place.start
    heads = (*rows, length // place.width) if place.width else rows
    is_last = node.detail == node.ndim - 1
    if is_elementwise(node) or node.op == BROADCAST:
        run = shape[len(heads) :]
        fits = shape[: len(heads)] == heads and len(run) < 2 and run <= (place.width or length,)
        return place._replace(is_total=place.width > 0 and run in ((), (1,))) if fits else None
    if place.is_total or not shape or shape[-1] < 1:
        return None
    if node.op == RANGE and node.detail == len(rows) and node.block[0] >= 0:
        unit = place.width or 1
        start = place.start + node.block[0] * unit
        stop = start + shape[len(rows)] * unit
        return place._replace(start=start, stop=stop) if start < stop else None
    if not place.width:
        is_split = node.op == REFOLD and shape[:-2] == rows and len(node.block) > 1
        is_held = is_split and shape[-1] in BLOCK_SIZES[1:] and shape[-2] * shape[-1] == length
        lines_up = is_held and not (flow.shapes[place.root][-1] | place.start) % shape[-1]
        return place._replace(width=shape[-1], reshape=number) if lines_up else None
    if node.op == REFOLD:
        # A reshape that names the rows must stay, so that a call with others is refused.
        named = {*node.block[:-1], *flow.nodes[place.reshape].block[:-2]} - {-1}
        return place._replace(width=0) if shape == (*rows, length) and not named else None
    if node.op == REDUCE:
        # Python broadcasts a total over its head only if it keeps the axis.
        lines_up = node.is_tensor or node.ndim > len(heads)
        is_of_heads = node.block == (*[1] * len(heads), WHOLE)
        is_whole = flow.shapes[node.operands[0]][-1] == place.width
        return place._replace(is_total=True) if lines_up and is_of_heads and is_whole else None
    is_run = node.op in (RANGE, CONCAT) and is_last and count == len(node.operands)
    return place if is_run and 1 < shape[-1] <= place.width else None


class _Speller:
    """Writes values that have a place anew, over all the columns of their root."""

    def __init__(self, flow: Dataflow, places: Mapping[int, _Place]) -> None:
        self._nodes, self._shapes, self._places = flow.nodes, flow.shapes, places
        self.added: list[Added] = []
        self._numbers: dict[tuple[Node, int | None], int] = {}
        self._value = functools.cache(self._spelt)

    def forget_after(self, count: int) -> None:
        del self.added[count:]
        self._numbers = {key: n for key, n in self._numbers.items() if n < len(self._nodes) + count}
        self._value.cache_clear()

    def stored(self, number: int) -> int:
        """The value in its own shape, which is a view of what the epilogue stores."""
        root, start, stop, width, reshape, is_total = self._places[number]
        if is_total or start % CROP_UNIT or width not in (0, self._shapes[number][-1]):
            raise _StaysApartError
        value = self._value(number, 0)
        if stop - start < self._shapes[root][-1]:
            axis = self._nodes[root].ndim - 1
            value = self._add(number, CROP, value, detail=axis, block=(start, stop))
        if not width:
            return value
        view = self._nodes[reshape]
        sizes = (*view.block[:-2], (stop - start) // width, width)
        view = view._replace(dtype=self._nodes[number].dtype, operands=(value,), block=sizes)
        return self._keep(view, reshape)

    def _spelt(self, number: int, first: int) -> int:
        """A value whose run of each head starts at the head's column `first`. The rest is junk."""
        if (place := self._places.get(number)) is None:
            return number
        node = self._nodes[number]
        if node.op == RANGE and place.width and node.detail == node.ndim - 1:
            return self._run(number, first)
        if node.op in (RANGE, REFOLD):
            return self._value(node.operands[0], first)
        if node.op == CONCAT:
            return self._joined(number, first)
        if node.op == REDUCE:
            return self._total(number)
        if node.op == BROADCAST:
            return self._broadcast(number, first)
        if node.op in _OF_TWO_RESULTS:
            raise _StaysApartError
        return self._copy(number, [self._operand(x, number, first) for x in node.operands])

    def _run(self, number: int, first: int) -> int:
        node, length = self._nodes[number], self._shapes[number][-1]
        (source,), extent = node.operands, self._shapes[node.operands[0]][-1]
        offset = node.block[0] % extent
        if extent < self._places[number].width:
            return self._value(source, first - offset)
        if first != offset and (length.bit_count() > 1 or first < 0 or (first | offset) % length):
            raise _StaysApartError
        value, axis = self._value(source, 0), node.ndim - 2
        for distance in (size for size in BLOCK_SIZES if size & (first ^ offset)):
            value = self._add(number, EXCHANGE, value, detail=axis, block=(2 * distance,))
        return value

    def _joined(self, number: int, first: int) -> int:
        node, place = self._nodes[number], self._places[number]
        if any(self._places[x].is_total for x in node.operands):
            raise _StaysApartError
        axis = node.ndim - 2
        column = self._add(number, IOTA, place.root, dtype="i32", detail=axis)
        mask = self._constant(number, place.width - 1, column)
        column = self._add(number, "arith.andi", column, mask)
        starts = itertools.accumulate((self._shapes[x][-1] for x in node.operands), initial=first)
        parts = [(self._value(x, at), at) for x, at in zip(node.operands, starts, strict=False)]
        value, _ = parts[0]
        for part, start in parts[1:]:
            limit = self._constant(number, start, column)
            is_before = self._add(number, "arith.cmpi", column, limit, dtype="bool", detail="slt")
            value = self._add(number, "arith.select", is_before, value, part, dtype=node.dtype)
        return value

    def _total(self, number: int) -> int:
        node, source = self._nodes[number], self._value(self._nodes[number].operands[0], 0)
        kind = "sum" if node.detail == "mean" else node.detail
        total = self._add(number, POOL, source, detail=kind, block=self._window(number))
        if node.detail != "mean":
            return total
        share = self._constant(number, 1 / self._places[number].width, total)
        return self._add(number, "arith.mulf", total, share)

    def _broadcast(self, number: int, first: int) -> int:
        """IR's, of a total or of an input. An input has no axis of heads."""
        node, place = self._nodes[number], self._places[number]
        source, like = node.operands
        if source in self._places:
            if not self._places[source].is_total or node.dims != tuple(range(len(node.dims))):
                raise _StaysApartError
            return self._operand(source, number, first)
        across = self._nodes[place.root].ndim - 1
        if across in node.dims or set(node.block) - {1} or any(node.start):
            raise _StaysApartError
        if across + 1 in node.dims:
            return self._repeated(number, source, node.dims[:-1], first)
        return self._keep(self._laid(source, self._value(like, first), node.dims), number)

    def _operand(self, operand: int, user: int, first: int) -> int:
        place, own = self._places.get(operand), self._places[user]
        if place is None:
            return self._input(operand, user, first)
        if not place.is_total or own.is_total:
            return self._value(operand, first * (not place.is_total))
        return self._add(user, SPREAD, self._value(operand, 0), own.root, block=self._window(user))

    def _input(self, number: int, user: int, first: int) -> int:
        """Python's, which it broadcasts unasked. All the heads must read the same elements."""
        node, shape, place = self._nodes[number], self._shapes[number], self._places[user]
        if not shape or (not place.width and shape[-1] == 1 and not node.is_tensor):
            return number
        if node.is_tensor or not place.width or shape[-2:-1] not in ((), (1,)):
            raise _StaysApartError
        if is_elementwise(node):
            return self._copy(number, [self._input(x, user, first) for x in node.operands])
        source = self._without_heads(number)
        if shape[-1] == 1:
            return source
        across = self._nodes[place.root].ndim - 1
        return self._repeated(
            user, source, range(across + 1 - self._node(source).ndim, across), first
        )

    def _without_heads(self, number: int) -> int:
        """An input in memory, less the axis of one element that meets the heads."""
        node = self._nodes[number]
        if node.op == TAKE and int(node.detail) < self._nodes[node.operands[0]].ndim - 2:
            arrays = self._without_heads(node.operands[0]), node.operands[1]
            return self._keep(node._replace(ndim=node.ndim - 1, operands=arrays), number)
        if node.op not in (ARGUMENT, *VIEWS):
            raise _StaysApartError
        if node.ndim == 1:
            return number
        axis, sizes = node.ndim - 2, self._shapes[number][-1:]
        # A reshape joins no axes that have gaps, so one of a range would take a copy.
        if node.op == RANGE and node.detail == axis + 1:
            operands = (self._without_heads(node.operands[0]),)
            return self._keep(node._replace(ndim=axis + 1, operands=operands, detail=axis), number)
        is_new_axis = (node.op, node.detail, node.block, node.start) == (REFOLD, axis, (1,), (0,))
        if is_new_axis and self._nodes[node.operands[0]].op in (ARGUMENT, *VIEWS):
            return node.operands[0]
        view = Node(REFOLD, node.dtype, node.ndim - 1, (number,), axis, block=sizes, start=(2,))
        return self._keep(view, number)

    def _repeated(self, user: int, source: int, rows: Sequence[int], first: int) -> int:
        """An input that runs along some of the root's `rows`, and then along a run of each head."""
        root, period = self._places[user].root, self._shapes[user][-1]
        if period not in BLOCK_SIZES[1:] or first % period:
            raise _StaysApartError
        node = self._laid(source, root, (*rows, self._nodes[root].ndim - 1))
        return self._keep(node._replace(start=(*[0] * len(rows), period)), user)

    def _window(self, number: int) -> tuple[int, ...]:
        place = self._places[number]
        return (*[1] * (self._nodes[place.root].ndim - 1), place.width)

    def _constant(self, origin: int, value: float, like: int) -> int:
        scalar = self._keep(Node(CONSTANT, self._node(like).dtype, 0, detail=repr(value)), origin)
        return self._keep(self._laid(scalar, like, ()), origin)

    def _laid(self, source: int, like: int, dims: tuple[int, ...]) -> Node:
        dtype, ndim, count = self._node(source).dtype, self._node(like).ndim, len(dims)
        fields: dict[str, Any] = {"dims": dims, "block": (1,) * count, "start": (0,) * count}
        return Node(BROADCAST, dtype, ndim, (source, like), **fields)

    def _copy(self, origin: int, operands: Sequence[int]) -> int:
        """An elementwise op on other operands. A node does not hold all that IR's op does."""
        ndim = max(self._node(x).ndim for x in operands)
        node = self._nodes[origin]._replace(ndim=ndim, operands=tuple(operands))
        return self._keep(node, origin, origin if node.is_tensor else None)

    def _add(self, origin: int, op: str, *operands: int, dtype: str = "", **fields: Any) -> int:
        first = self._node(operands[0])
        return self._keep(Node(op, dtype or first.dtype, first.ndim, operands, **fields), origin)

    def _keep(self, node: Node, origin: int, identity: int | None = None) -> int:
        """Equal nodes are one, unless they have different identities."""
        number = self._numbers.setdefault((node, identity), len(self._nodes) + len(self.added))
        if number == len(self._nodes) + len(self.added):
            self.added.append(Added(node, origin))
        return number

    def _node(self, number: int) -> Node:
        count = len(self._nodes)
        return self._nodes[number] if number < count else self.added[number - count].node
