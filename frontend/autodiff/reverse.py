"""Walks a function from its results to its arguments, and records their cotangents."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

from gemmc.dialect.rules.graph import (
    ARGUMENT,
    CONVERT,
    DECOMPRESS,
    IOTA,
    MATMUL,
    PER_GROUP,
    POOL,
    REDUCE,
    SCALE,
    SLICE,
    SPLIT,
    SPREAD,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Node,
    Nodes,
    ancestors,
    depends_on_product,
    depth_first,
)
from gemmc.frontend.autodiff import products, quantized, shapes
from gemmc.frontend.autodiff.cotangents import Piece, Shares, Term
from gemmc.frontend.autodiff.elementwise import DERIVATIVES, SELECTIONS, partials
from gemmc.frontend.autodiff.ragged import Rows, is_per_group, ragged_among
from gemmc.frontend.autodiff.tape import Tape, number_of, value_of
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.functions import iota, where
from gemmc.frontend.tracing.promotion import constant, is_float, known
from gemmc.frontend.tracing.tracer import Tracer
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD, VIEWS

RULES: dict[str, Callable[[Tape, Tracer, Tracer], Shares]] = {
    MATMUL: products.of_product,
    PER_GROUP: products.of_per_group,
    TAKE: products.of_take,
    SCALE: quantized.of_scale,
    TRANSPOSE: shapes.of_transpose,
    REFOLD: shapes.of_refold,
    CONCAT: shapes.of_concatenation,
    RANGE: shapes.of_range,
    SPLIT: shapes.of_split,
    SLICE: shapes.of_steps,
    POOL: shapes.of_pool,
    REDUCE: shapes.of_reduction,
}
_REFUSALS = {
    **dict.fromkeys((UNPACK, DECOMPRESS), quantized.CONSTANT_OPERAND),
    SPREAD: quantized.QUANTIZE,
}
_INTEGER = "a cast to an integer has no derivative, and a result that needs one is made from this"


class _Form(NamedTuple):
    """Where two values agree in this, the terms of one's cotangent can be terms of the other's."""

    shape: Shape
    dtype: str
    rows: Rows | None


def varying_values(nodes: Nodes, needed: Collection[int]) -> set[int]:
    """What changes with the arguments at those positions. Flags, indices and bits only jump."""
    found: set[int] = set()
    for number, node in enumerate(nodes):
        if node.op == ARGUMENT:
            found.update([number] * (node.detail in needed))
        elif node.dtype != "bool" and node.op not in (IOTA, "arith.bitcast"):
            operands = node.operands[:1] if node.op == TAKE else node.operands
            found.update([number] * (not found.isdisjoint(operands)))
    return found


class ReversePass:
    """One walk. A cotangent is f32, or f64 for an f64, until a product or an argument rounds it."""

    def __init__(self, tape: Tape, ragged: Mapping[int, Rows]) -> None:
        self._tape, self._varying, self._ragged = tape, tape.varying, ragged
        # A value's terms go by where their bases were made, so that the factors of one base add up.
        self._terms: defaultdict[int, dict[Hashable, Term]] = defaultdict(dict)
        self._pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        floats = (
            n for n in tape.varying if tape.nodes[n].op == MATMUL and tape.nodes[n].dtype != "i32"
        )
        self._is_bf16 = {products.cotangent_type(tape.nodes, n) for n in floats} == {"bf16"}

    def run(self, seeds: Collection[tuple[int, Tracer]]) -> dict[int, Tracer]:
        """From results with their cotangents to the gradient at each argument's position."""
        tape, gradients = self._tape, {}
        for index, (result, cotangent) in enumerate(seeds):
            self._terms[result][index] = Term(cotangent)
        for number in sorted(self._varying, reverse=True):
            with tape.differentiating(number):
                y, node = tape[number], tape.nodes[number]
                for index, g in enumerate(shapes.joined(tape, self._pieces[number], tape.shape(y))):
                    self._terms[number]["pieces", number, index] = Term(g)
                if not (terms := self._terms[number]):
                    continue
                if node.op == ARGUMENT:
                    total = tape.filled(self._total(terms.values(), number), tape.shape(y))
                    gradients[int(node.detail)] = total.astype(node.dtype)
                elif node.op in DERIVATIVES:
                    self._through_elementwise(y, terms)
                else:
                    self._through_rule(y, self._total(terms.values(), number))
        return gradients

    def _through_rule(self, y: Tracer, g: Tracer) -> None:
        tape, number = self._tape, number_of(y)
        node = tape.nodes[number]
        if node.op not in RULES:
            raise tape.refusal(y, _REFUSALS.get(node.op, f"{node.op} has no derivative"))
        rows = self._ragged.get(node.operands[0])
        if rows and node.op == REDUCE and number not in self._ragged:
            counted = functools.partial(self._in_groups, tape.operands(y)[0], rows)
            shares = shapes.of_reduction(tape, y, g, counted)
        elif rows and node.op in (POOL, SLICE, SPLIT) and node.block[rows.axis] > 1:
            raise tape.refusal(y, "a step, a window or a split of grouped rows has no derivative")
        else:
            shares = RULES[node.op](tape, y, g)
        for index, (x, share) in enumerate(shares):
            if isinstance(share, Piece):
                self._pieces[number_of(x)].append(share)
            else:
                self._terms[number_of(x)][number, index] = share

    def _through_elementwise(self, y: Tracer, terms: Mapping[Hashable, Term]) -> None:
        tape, number, node = self._tape, number_of(y), self._tape.node(y)
        if node.op == CONVERT and not is_float(tape.nodes[node.operands[0]].dtype):
            raise tape.refusal(tape[self._cast_behind(node.operands[0])], _INTEGER)
        arriving: defaultdict[int, dict[Hashable, Term]] = defaultdict(dict)
        for origin, (base, factor, is_selected) in terms.items():
            d = Tracer(constant(1, _wide(node)), "") if factor is None else factor
            for x, partial in partials(tape, d, y, functools.partial(self._readable, user=y)):
                term = Term(base, partial, is_selected or node.op in SELECTIONS)
                _add(arriving[number_of(x)], origin, term)
        for operand in filter(self._varying.__contains__, arriving):
            if self._form(operand) == self._form(number):
                for origin, term in arriving[operand].items():
                    _add(self._terms[operand], origin, term)
            else:
                total = self._total(arriving[operand].values(), operand)
                self._terms[operand][number, None] = Term(self._in_form(total, number, operand))

    def _readable(self, x: Tracer, user: Tracer) -> Tracer:
        """Only its product's kernel has a value of each group, so that lays it over its rows."""
        nodes = self._tape.nodes
        if number_of(user) not in self._ragged or not is_per_group(nodes, number_of(x)):
            return x
        return self._tape.pin(where(iota(user, -1) >= 0, x, 0))

    def _form(self, number: int) -> _Form:
        tape = self._tape
        return _Form(tape.shapes()[number], _wide(tape.nodes[number]), self._ragged.get(number))

    def _in_form(self, g: Tracer, user: int, operand: int) -> Tracer:
        own, wanted = self._form(user), self._form(operand)
        if own.dtype != wanted.dtype:
            return g.astype(wanted.dtype)
        g = self._tape.filled(g, own.shape)
        g = where(self._in_groups(g, own.rows), g, 0) if own.rows else g
        return shapes.summed_to(self._tape, g, wanted.shape)

    def _in_groups(self, x: Tracer, rows: Rows) -> Tracer:
        return iota(x, rows.axis) < self._tape[rows.ends].max()

    def _total(self, terms: Collection[Term], destination: int) -> Tracer:
        addends = []
        for base, factor, is_selected in terms:
            if factor is None or known(value_of(factor)) == 1:
                addends.append(base)
                continue
            if len(terms) == 1 and self._may_round(factor, destination):
                factor = factor.astype("bf16").astype("f32")
            product = base * factor
            if is_selected:  # Only a NaN is replaced, so that a second derivative loses nothing.
                product = where((factor == 0) & (product != product), 0, product)
            addends.append(product)
        return functools.reduce(operator.add, self._apart(addends))

    def _apart(self, addends: list[Tracer]) -> list[Tracer]:
        """Views those that cannot be summed in their own epilogue, since a view ends one.

        A grouped product's would lose the rows past the last group. And none can add a value to
        its transpose, as the gradient of `c + c.T` does.
        """
        if len(addends) == 1:
            return addends
        nodes, numbers = self._tape.nodes, list(map(number_of, addends))
        ragged = ragged_among(nodes, ancestors(nodes, numbers))
        is_mixed = len(set(map(ragged.get, numbers))) > 1
        roots = {number: self._roots(number) for number in numbers}
        upright = {root for each in roots.values() for root, is_turned in each if not is_turned}

        def is_apart(number: int) -> bool:
            is_mirror = any(is_turned and root in upright for root, is_turned in roots[number])
            return (is_mirror and nodes[number].ndim > 0) or (is_mixed and number in ragged)

        return [x.unflatten(-1, (-1,)) if is_apart(number_of(x)) else x for x in addends]

    def _roots(self, number: int) -> list[tuple[int, bool]]:
        """The products and cotangents behind a value, and whether it has each transposed."""
        nodes, supplied = self._tape.nodes, self._tape.supplied

        def behind(use: tuple[int, bool]) -> list[tuple[int, bool]]:
            node, is_turned = nodes[use[0]], use[1]
            operands = () if node.op in (MATMUL, TAKE, *VIEWS) else node.operands
            return [(x, is_turned != (node.op == TRANSPOSE)) for x in operands]

        uses = depth_first([(number, False)], behind)
        return [use for use in uses if use[0] in supplied or nodes[use[0]].op == MATMUL]

    def _may_round(self, factor: Tracer, destination: int) -> bool:
        """Whether a lone factor may be saved as bf16, in half the bytes.

        That adds one rounding to the one that a cotangent of bf16 products gets anyway. But on the
        way back through a reduction terms may cancel, and leave little but that error.
        """
        nodes = self._tape.nodes

        def in_epilogue(number: int) -> tuple[int, ...]:
            return () if nodes[number].op == MATMUL else nodes[number].operands

        return (
            self._is_bf16
            and factor.dtype == "f32"
            and depends_on_product(nodes, number_of(factor))
            and all(nodes[n].op != REDUCE for n in depth_first([destination], in_epilogue))
        )

    def _cast_behind(self, integer: int) -> int:
        """The cast of a float by which an integer varies."""
        nodes = self._tape.nodes
        source = next(x for x in nodes[integer].operands if x in self._varying)
        return integer if is_float(nodes[source].dtype) else self._cast_behind(source)


def _wide(node: Node) -> str:
    return "f64" if node.dtype == "f64" else "f32"


def _add(terms: dict[Hashable, Term], origin: Hashable, term: Term) -> None:
    if (other := terms.get(origin)) is not None:
        assert other.factor is not None
        term = Term(term.base, other.factor + term.factor, other.is_selected or term.is_selected)
    terms[origin] = term
