"""Cuts a function into kernels, for Python, the dialect and linalg alike.

A kernel is a product with its gates and an epilogue, or a *sweep*: an epilogue over an array in
memory. Kernels are taken one at a time. Each first grows over all the work that it could hold, and
then keeps the part whose results take the fewest bytes. Later kernels redo any elementwise work
that it leaves. Bytes are counted for each element of the product, so no size moves a cut.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gemmc.dialect.ir.limits import MAX_KERNELS
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.epilogue import grouped_lines
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    BROADCAST,
    COPY,
    CROP,
    EXCHANGE,
    IOTA,
    MATMUL,
    PER_GROUP,
    POOL,
    REDUCE,
    RESHAPES,
    SPLIT,
    SPREAD,
    TAKE,
    TRANSPOSE,
    Dataflow,
    Node,
    Nodes,
    ancestors,
    depth_first,
    following,
    works_on_heads,
)
from gemmc.dialect.rules.min_cut import min_cut
from gemmc.dialect.rules.one_kernel import fit_as_gates, is_cut_in_passing
from gemmc.dialect.rules.orientation import Orientation
from gemmc.dialect.rules.segments import Cuts, Segment
from gemmc.dialect.rules.stored_arrays import (
    appended_arrays,
    as_if_stored,
    indexed_arrays,
    stored_arrays,
)
from gemmc.dialect.rules.views import share_memory, sharing
from gemmc.dialect.rules.violations import Violation
from gemmc.runtime.dtypes import DTYPES, RESULT
from gemmc.runtime.format.aliases import VIEWS, Aliases

# Each takes its shape from its last operand.
_LIKES = (BROADCAST, IOTA, PER_GROUP, SPREAD)
# No epilogue does these to an input in passing.
_TILE_WORK = (CROP, EXCHANGE, SPREAD)
# The cost of a byte for each element of a product. A whole axis counts as the longest window.
_FULL, _WHOLE_AXIS = 3 << 24, 256
# What is stored only if there is no other way counts as so many bytes.
_RELUCTANT = 1 << 10

OF_ARGUMENTS = "no product comes before this work, so it has no epilogue to join"
SPREAD_BACK = "it spreads a whole axis's total back, for which an epilogue would multiply again"
BEHIND_VIEW = (
    "this work follows a range, a reshape or a concatenation, which are of arrays in memory"
)
GATHERED = "an index picks rows of an array in memory, and no product's epilogue has their shape"
COPIED = "a view cannot share the memory of this value, so it gets a copy"
REPACKED = "the product would load this operand slowly as it lies, and loads it many times"
LEFT_OVER = "this work does not have the shape of the product before it, or came too late for it"


class _Division(NamedTuple):
    """The axes, counted from the last, that a slice or a window divides, and by what."""

    sizes: tuple[tuple[int, int], ...]
    is_split: bool


_UNDIVIDED: frozenset[_Division] = frozenset()


def cut(flow: Dataflow) -> Cuts:
    """Cuts a function that is not one kernel."""
    aliases, copies = share_memory(flow.nodes, flow.results)
    for user, position, reason in copies:
        what = f"result {position}" if user is None else f"operand {position} of {{op}}"
        advice = "copy it first, with a 'gemm.convert' to the same type"
        raise Violation(f"{what} {reason}; {advice}", user)
    cutter = _Cutter(flow, aliases)
    segments: list[Segment] = []
    while seed := cutter.next_seed():
        if len(segments) == MAX_KERNELS:
            template = "{op} would start kernel {count}; the limit for a function is {limit}"
            raise Violation(template, seed[0], count=MAX_KERNELS + 1, limit=MAX_KERNELS)
        segments.append(cutter.take(seed))
    return Cuts(segments, cutter.loaded, aliases)


def _chains(nodes: Nodes, needed: Sequence[int]) -> dict[int, int]:
    """For each node, the most products on one path through it."""
    before, after = dict.fromkeys(needed, 0), dict.fromkeys(needed, 0)
    for number in needed:
        node = nodes[number]
        before[number] = max((before[x] for x in node.operands), default=0) + (node.op == MATMUL)
    for number in reversed(needed):
        for x in nodes[number].operands:
            after[x] = max(after[x], after[number] + (nodes[number].op == MATMUL))
    return {number: before[number] + after[number] for number in needed}


def _keeps_rows(node: Node) -> bool:
    """Whether it at most pools within rows, as the norm of a head does."""
    is_within_rows = node.op == POOL and set(node.block[:-1]) <= {1}
    return is_within_rows or node.op not in (*RESHAPES, TRANSPOSE)


def _division(node: Node) -> _Division:
    sizes = enumerate(node.block, -len(node.block))
    return _Division(tuple((axis, size) for axis, size in sizes if size != 1), node.op == SPLIT)


def _may_follow(own: _Division, done: frozenset[_Division], first: _Division | None) -> bool:
    """A kernel that splits does so first, in one way. `done` is how the source is divided."""
    if own.is_split:
        return not done and first in (None, own)
    return first is None or not first.is_split or first in done


class _Cutter:
    """Knows what is in memory after the kernels so far."""

    def __init__(self, flow: Dataflow, aliases: Aliases) -> None:
        self._flow, self._aliases = flow, aliases
        self._nodes = nodes = flow.nodes
        needed = ancestors(nodes, flow.results)
        self._arrays = {n: stored_arrays(nodes, n) for n in needed if nodes[n].op == MATMUL}
        arrays = [array for each in self._arrays.values() for array in each]
        self.loaded = {array.node: array for array in reversed(arrays)}
        for number in (number for number in self.loaded if nodes[number].op == COPY):
            order = bool(nodes[number].detail)
            self.loaded[number] = self.loaded[number]._replace(column_major=order)
        # Whatever else loads it, a take wants whole rows, and a piece must lie as the others do.
        indexed = indexed_arrays(nodes, needed)
        for number in indexed.intersection(self.loaded) | appended_arrays(nodes, arrays):
            self.loaded[number] = self.loaded[number]._replace(column_major=None)
        self._links = {link for array in arrays for link in array.links}
        self._chains = _chains(nodes, needed)
        # What must reach memory, and what has.
        copies = (number for number in needed if nodes[number].op == COPY)
        self._wanted = {*flow.results, *self.loaded, *sharing(aliases), *copies, *indexed}
        self._stored = {number for number in needed if nodes[number].op == ARGUMENT}
        self._put_off: set[int] = set()
        self._live: list[int] = []
        # For each value that any epilogue could compute from memory, how it is cut on the way.
        self._at_hand: dict[int, frozenset[_Division]] = {}

    def next_seed(self) -> list[int]:
        """The products of the next kernel, or the first value of a sweep. None are left at last.

        Sweeps come first, so that an epilogue finds their results. But a slice waits, since an
        epilogue may take it in passing. The longest chain of products goes first, so that the
        product beside an adapter is the one that adds the other's result.
        """
        self._survey()
        ready = [number for number in self._live if self._is_seed(number)]
        products = [number for number in ready if number in self._arrays]
        sweeps = [n for n in ready if n not in products and not self._at_hand.get(n)]
        if sweeps or not products:
            return (sweeps or ready)[:1]
        products.sort(key=lambda number: -self._chains[number])
        gates = products[:1]
        for other in products[1:]:
            gates += [other] * self._gains_by_sharing(gates, other)
        return gates if gates[1:] else gates + self._partner(*products)

    def take(self, seed: Sequence[int]) -> Segment:
        crossed: set[tuple[int, int]] = set()
        if seed[0] in self._arrays:
            swept, reason, region = None, "", self._epilogue_of(seed)
        else:
            swept = self._array_behind(seed[0])
            reason = self._reason_for(seed[0], swept)
            region, crossed = self._grow_oriented([swept])
        outputs = sorted((self._cheapest(region) | (self._wanted & region.keys())) - self._stored)
        segment = self._segment(outputs)._replace(swept=swept, reason=reason)
        self._stored.update(outputs)
        return segment._replace(crossed=frozenset(x for x in crossed if x[0] in segment.nodes))

    def _survey(self) -> None:
        nodes, stored = self._nodes, self._stored
        for alias in self._aliases.all:
            stored.update([alias.value] * stored.issuperset(alias.sources))
        self._live = sorted(
            depth_first(self._flow.results, lambda n: () if n in stored else nodes[n].operands)
        )
        at_hand = self._at_hand = dict.fromkeys(stored, _UNDIVIDED)
        for number in (number for number in self._live if number not in stored):
            node = nodes[number]
            if node.op in (MATMUL, *_TILE_WORK, *VIEWS) or not self._has_operands_at_hand(node):
                continue
            if node.op not in RESHAPES or is_cut_in_passing(node):
                own = [_division(node)] if node.op in RESHAPES else []
                at_hand[number] = frozenset(own).union(*(at_hand[x] for x in node.operands))

    def _has_operands_at_hand(self, node: Node) -> bool:
        """A take needs them in memory."""
        known = self._stored if node.op == TAKE else self._at_hand
        return all(x in known for x in node.operands)

    def _is_seed(self, number: int) -> bool:
        """Whether a value needs a kernel, and nothing that it is made from does."""
        node = self._nodes[number]
        if number in self._stored or any(self._at_hand.get(x) != _UNDIVIDED for x in node.operands):
            return False
        if not self._has_operands_at_hand(node):
            return False
        if node.op == MATMUL:
            return all(array.node in self._stored for array in self._arrays[number])
        return node.op not in VIEWS and (number in self._wanted or node.op in RESHAPES + _TILE_WORK)

    def _gains_by_sharing(self, gates: Sequence[int], other: int) -> bool:
        """Whether a product can be one more gate, and meets the others so that less is stored."""
        region, nodes = list(self._grow([*gates, other])), self._nodes
        meeting = following(nodes, gates, region) & following(nodes, [other], region)
        before = set(ancestors(nodes, meeting)).intersection(region) - meeting
        if not meeting or any(nodes[number].op == TRANSPOSE for number in before):
            return False
        return self._can_share([*gates, other], region)

    def _partner(self, first: int, *others: int) -> list[int]:
        """A product that can share the first one's launch though they never meet, as K's can V's.

        There is at most one, since three make tiles of an awkward width.
        """
        for other in (n for n in others if self._chains[n] == self._chains[first]):
            region = list(self._grow([first, other]))
            is_plain = all(_keeps_rows(self._nodes[number]) for number in region)
            is_gate = (self._gains_by_sharing([other], n) for n in others if n != other)
            if is_plain and self._can_share([first, other], region) and not any(is_gate):
                return [other]
        return []

    def _can_share(self, products: Sequence[int], region: Sequence[int]) -> bool:
        nodes = self._nodes
        turned = {n for n, array in self.loaded.items() if array.column_major and nodes[n].operands}
        turned = turned.difference(self._flow.results, sharing(self._aliases))
        turned.update(self._flow.column_major)
        turned.update([n for n in self._aliases.guests if self._aliases.root(n) in turned])
        flow = Dataflow(nodes, (), self._flow.shapes, turned)
        return fit_as_gates(flow, as_if_stored(nodes, products), products, region)

    def _grow(self, roots: Sequence[int], barred: Collection[int] = ()) -> dict[int, int]:
        """All that a kernel could compute from its roots, each with its share of their elements."""
        return self._grow_oriented(roots, barred)[0]

    def _grow_oriented(
        self, roots: Sequence[int], barred: Collection[int] = ()
    ) -> tuple[dict[int, int], set[tuple[int, int]]]:
        """The same, and the operands that are crossed in it."""
        shares, orientation = dict.fromkeys(roots, _FULL), Orientation(self._nodes, roots)
        divisions = dict.fromkeys(roots, _UNDIVIDED)
        first: _Division | None = None
        cropped: set[int] = set()
        for number in self._live:
            node = self._nodes[number]
            inside = [x for x in node.operands if x in shares]
            is_apart = node.op in (APPEND, MATMUL, TAKE, *VIEWS) or number in self._stored
            if not inside or is_apart or number in barred:
                continue
            if not cropped.isdisjoint(inside) and node.op != TRANSPOSE:
                continue
            done = frozenset().union(*(divisions[x] for x in inside))
            others = (self._at_hand.get(x) for x in node.operands if x not in shares)
            fit = all(each is not None and each <= done for each in others)
            leads = [x for x in self._shaped_by(number) if x in shares]
            if node.op in RESHAPES and not _may_follow(_division(node), done, first):
                continue
            if not fit or not orientation.add(number, leads, self._at_hand):
                continue
            share = max(shares[x] for x in inside)
            if node.op in RESHAPES:
                own = _division(node)
                sizes = (_WHOLE_AXIS if size == WHOLE else size for size in node.block)
                share, done, first = max(share // math.prod(sizes), 1), done | {own}, first or own
            shares[number], divisions[number] = share, done
            cropped.update([number] * (node.op == CROP or inside[0] in cropped))
        return dict(sorted(shares.items())), orientation.crossed

    def _shaped_by(self, number: int) -> Sequence[int]:
        """The operands that a value has its shape from: it is no broadcast of them."""
        node, shapes = self._nodes[number], self._flow.shapes
        if node.op == PER_GROUP and not node.operands[2:]:
            return ()  # Python's has the rows of its product, and a sweep of its ends has none.
        if node.op in _LIKES:
            return node.operands[-1:]
        if node.op in (*RESHAPES, CROP, TRANSPOSE):
            return node.operands
        own = shapes[number]
        return [x for x in node.operands if (1,) * (len(own) - len(shapes[x])) + shapes[x] == own]

    def _epilogue_of(self, products: Sequence[int]) -> dict[int, int]:
        region = self._grow(products)
        if self._has_ragged_end(products[0]):
            return region
        spread = self._totals_spread_back(region)
        self._put_off |= spread
        return self._grow(products, spread) if spread else region

    def _has_ragged_end(self, number: int) -> bool:
        """Whether rows lie past a product's last group. Only its own kernel knows which."""
        return grouped_lines(self._nodes, number) is not None

    def _totals_spread_back(self, region: Collection[int]) -> set[int]:
        """The reductions of a whole axis whose results meet a value that is not so reduced."""
        totals: dict[int, set[int]] = {}
        spread: set[int] = set()
        for number in region:
            node = self._nodes[number]
            inside = [x for x in node.operands if x in region]
            behind = set().union(*(totals.get(x, ()) for x in inside))
            if node.op == REDUCE and WHOLE in node.block:
                totals[number] = behind | {number}
            elif behind and all(x in totals for x in inside):
                totals[number] = behind
            else:
                spread |= behind
        return spread

    def _array_behind(self, seed: int) -> int:
        """What a sweep can load and start from, to arrive at the seed's shape."""

        def is_loaded(number: int) -> bool:
            return number in self._stored or self._nodes[number].op == TAKE

        def shaped_by(number: int) -> Sequence[int]:
            return () if is_loaded(number) else self._shaped_by(number)

        for number in filter(is_loaded, depth_first([seed], shaped_by)):
            if self._nodes[number].ndim > self._nodes[number].is_tensor:
                return number
        raise Violation(
            "{op} needs a kernel of its own, which runs over an array of its shape, but it is "
            "made only of smaller ones; {terms.widen}",
            seed,
        )

    def _reason_for(self, seed: int, swept: int) -> str:
        if seed in self._put_off:
            return SPREAD_BACK
        if self._nodes[seed].op == COPY:
            is_repack = self._nodes[swept].op in (ARGUMENT, TAKE) and seed in self.loaded
            return REPACKED if is_repack else COPIED
        if swept not in self._stored:
            return GATHERED
        if self._nodes[swept].op in VIEWS:
            return BEHIND_VIEW
        return OF_ARGUMENTS if self._nodes[swept].op == ARGUMENT else LEFT_OVER

    def _cheapest(self, region: dict[int, int]) -> set[int]:
        """What to store of a region, for the kernels after it."""
        nodes = self._nodes
        outside = (n for n in self._live if n not in region and n not in self._stored)
        read_later = {x for number in outside for x in nodes[number].operands if x in region}
        keeps_all = any(map(self._has_ragged_end, region))

        def is_bound(number: int) -> bool:
            """Whether no later kernel could compute it in passing."""
            node = nodes[number]
            is_cut = any(self._at_hand.get(x) for x in node.operands if x not in region)
            is_own = node.op in (MATMUL, *RESHAPES, SPREAD, PER_GROUP) or number in self._wanted
            is_kept = works_on_heads(node) or (keeps_all and number not in self._links)
            return is_own or is_cut or is_kept

        return min_cut(
            {number: self._bytes(number) * share for number, share in region.items()},
            [(x, number) for number in region for x in nodes[number].operands if x in region],
            filter(is_bound, region),
            read_later,
        )

    def _bytes(self, number: int) -> int:
        """What storing an element adds. A sum in i32 may wrap there, and not in the epilogue."""
        node = self._nodes[number]
        if number in self._wanted or number in self._stored:
            return 0
        dtype = DTYPES[node.dtype]
        can_store = RESULT in dtype.serves_as or (node.dtype == "bool" and not node.is_tensor)
        if not can_store or node.packing or number in self._links:
            return _RELUCTANT**2
        return _RELUCTANT if node.dtype == "i32" else dtype.bytes

    def _segment(self, outputs: Sequence[int]) -> Segment:
        """A product computes the links to its arrays itself, even those that are in memory."""
        loaded, nodes = set(self._stored), self._nodes

        def operands_of(number: int) -> Sequence[int]:
            return () if number in loaded else nodes[number].operands

        for product in filter(self._arrays.__contains__, list(depth_first(outputs, operands_of))):
            if product not in self._stored:
                loaded.difference_update(*(array.links for array in self._arrays[product]))
        needed = sorted(depth_first(outputs, operands_of))
        inputs = tuple(number for number in needed if number in loaded)
        return Segment(inputs, tuple(n for n in needed if n not in loaded), tuple(outputs))
