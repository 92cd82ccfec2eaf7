"""The function to compile, op for op, as plain data. It holds no sizes, so it keys the cache.

The epilogue is written in the product's own orientation, (batch, m, n), whatever transposes the
user wrote: only arguments and results are transposed. Each op runs over just the dimensions that
its operands have, so a bias is cast before it is broadcast.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmc.dialect.workload import K
from gemmc.frontend.binding import Binding
from gemmc.frontend.errors import Site
from gemmc.frontend.graph import (
    ARGUMENT,
    BROADCAST,
    CONSTANT,
    CONVERT,
    IOTA,
    MATMUL,
    SCALE,
    TRANSPOSE,
    Graph,
    ProductOptions,
)
from gemmc.frontend.layouts import RESULT_DIMS, Layout
from gemmc.frontend.shapes import Labelling, Use, swapped

Dims = tuple[str, ...]


class Step(NamedTuple):
    """An argument or an op. A scalar's `rank` is None. `detail` is a node's, `dims` or `block`."""

    op: str
    dtype: str
    rank: int | None
    operands: tuple[int, ...] = ()
    detail: int | str | tuple[int, ...] = ""


@dataclass(frozen=True)
class Problem:
    """The arguments are the first steps. Names and lines are no part of what it prints as."""

    name: str
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    # In bytes, for each argument and then each result; None for a scalar.
    alignments: tuple[int | None, ...]
    options: ProductOptions
    # For each packed argument, its position and the dimension that is K.
    packed: tuple[tuple[int, int], ...]
    # K, if it is static.
    depth: int | None
    argument_names: tuple[str, ...] = field(compare=False, repr=False)
    sites: tuple[Site | None, ...] = field(compare=False, repr=False)


class _Value(NamedTuple):
    """A step, and the dimension that each of its own runs along; None for a scalar."""

    step: int
    dims: Dims | None


def build_problem(
    name: str, graph: Graph, labelling: Labelling, layout: Layout, binding: Binding
) -> Problem:
    builder = _Builder(graph, labelling, layout, binding)
    results = builder.build()
    placements = (*(source.placement for source in binding.sources), *layout.results)
    return Problem(
        _symbol(name),
        tuple(builder.steps),
        results,
        tuple(placement.align if placement else None for placement in placements),
        graph.options,
        tuple(
            (position, placement.dims.index(K))
            for position, placement in enumerate(placements)
            if placement and placement.packed_axis is not None
        ),
        binding.depth,
        tuple(parameter.name for parameter in binding.signature.arguments),
        tuple(builder.sites),
    )


def _symbol(name: str) -> str:
    """A name that PTX accepts."""
    symbol = re.sub(r"[^A-Za-z0-9_]", "", name).lstrip("_0123456789")
    return symbol or "kernel"


def _stored(dtype: str) -> str:
    return "i8" if dtype == "bool" else dtype


class _Builder:
    def __init__(
        self, graph: Graph, labelling: Labelling, layout: Layout, binding: Binding
    ) -> None:
        self._graph = graph
        self._labelling = labelling
        self._layout = layout
        self._binding = binding
        self._all_dims = tuple(dim for dim in RESULT_DIMS if dim in layout.groups)
        self._site = graph.sites[graph.product]
        self._numbers: dict[Step, int] = {}
        self.steps: list[Step] = []
        self.sites: list[Site | None] = []

    def build(self) -> tuple[int, ...]:
        for index, (_, dtype, placement) in enumerate(self._binding.sources):
            self._add(ARGUMENT, _stored(dtype), placement.dims if placement else None, detail=index)
        product = self._labelling.product
        lhs, rhs = self._labelling.uses[product]
        operands = self._operand(lhs, depth_axis=-1), self._operand(rhs, depth_axis=-2)
        self._site = self._graph.sites[product.node]
        dtype = self._graph.nodes[product.node].dtype
        self._product = self._add(MATMUL, dtype, self._all_dims, *operands)
        values = self._compute_all(self._labelling.results, {product: self._product})

        results = []
        for use, placement in zip(self._labelling.results, self._layout.results, strict=True):
            value = self._spread(values[use], self._product)
            value = self._cast(value, _stored(self._dtype(value)))
            results.append(value if placement.dims == value.dims else self._transpose(value))
        return tuple(value.step for value in results)

    def _compute_all(self, roots: Iterable[Use], values: dict[Use, _Value]) -> dict[Use, _Value]:
        """Adds to `values` every use whose elements the roots need."""
        needed = set(roots)
        for use, operands in reversed(self._labelling.uses.items()):
            if use in needed and self._graph.nodes[use.node].op not in (MATMUL, IOTA):
                needed.update(operands)
        for use in sorted(needed - values.keys()):
            self._site = self._graph.sites[use.node] or self._site
            values[use] = self._compute(use, values)
        return values

    def _compute(self, use: Use, values: dict[Use, _Value]) -> _Value:
        node = self._graph.nodes[use.node]
        if node.op == ARGUMENT:
            value = self._parameter(use)
            if value.dims and value.dims != self._in_order(set(value.dims)):
                value = self._transpose(value)
            return self._cast(value, node.dtype)
        if node.op == IOTA:
            dim = self._layout.iotas[use]
            if dim is None:
                return self._add(CONSTANT, "i32", None, detail="0")
            axis = self._all_dims.index(dim)
            return self._add(IOTA, "i32", self._all_dims, self._product, detail=axis)
        operands = [values[operand] for operand in self._labelling.uses[use]]
        if node.op == TRANSPOSE:
            return operands[0]
        tensors = [operand for operand in operands if operand.dims is not None]
        if not tensors:
            return self._add(node.op, node.dtype, None, *operands, detail=node.detail)
        dims = self._in_order({dim for tensor in tensors for dim in tensor.dims or ()})
        likes = (self._product, *tensors) if dims else tensors
        like = next((x for x in likes if x.dims == dims), None) or self._product
        operands = [self._spread(operand, like) for operand in operands]
        return self._add(node.op, node.dtype, like.dims, *operands, detail=node.detail)

    def _operand(self, use: Use, depth_axis: int) -> _Value:
        value = self._parameter(self._labelling.argument_behind(use))
        if (value.dims or ())[depth_axis] != K:
            value = self._transpose(value)
        for link in reversed(list(self._labelling.chain(use))):
            node = self._graph.nodes[link.node]
            if node.op == CONVERT:
                value = self._add(CONVERT, node.dtype, value.dims, value)
            elif node.op == SCALE:
                value = self._scale(link, value, depth_axis)
        return value

    def _scale(self, use: Use, source: _Value, depth_axis: int) -> _Value:
        """`source` is in the product's orientation, which the user's scale may not have been."""
        factors = []
        for factor in self._labelling.uses[use][1:]:
            if factor.labels:
                value = self._parameter(self._labelling.argument_behind(factor))
                fits = (value.dims or ())[depth_axis] == K
                factors.append(value if fits else self._transpose(value))
            else:
                factors.append(self._compute_all([factor], {})[factor])
        block = self._graph.nodes[use.node].block
        block = block if use.labels[depth_axis] == K else swapped(block)
        self._site = self._graph.sites[use.node] or self._graph.sites[self._graph.product]
        return self._add(SCALE, "f32", source.dims, source, *factors, detail=block)

    def _parameter(self, use: Use) -> _Value:
        placement = self._layout.arguments.get(use)
        return _Value(self._binding.parameter_of[use], placement.dims if placement else None)

    def _cast(self, value: _Value, dtype: str) -> _Value:
        """Between how a parameter is stored and how it is used."""
        source = self._dtype(value)
        if source == dtype:
            return value
        op = {("f32", "f64"): "arith.extf", ("f64", "f32"): "arith.truncf"}.get((source, dtype))
        return self._add(op or CONVERT, dtype, value.dims, value)

    def _spread(self, value: _Value, like: _Value) -> _Value:
        if value.dims == like.dims:
            return value
        dims = tuple((like.dims or ()).index(dim) for dim in value.dims or ())
        return self._add(BROADCAST, self._dtype(value), like.dims, value, like, detail=dims)

    def _transpose(self, value: _Value) -> _Value:
        return self._add(TRANSPOSE, self._dtype(value), swapped(value.dims or ()), value)

    def _in_order(self, dims: set[str]) -> Dims:
        return tuple(dim for dim in self._all_dims if dim in dims)

    def _dtype(self, value: _Value) -> str:
        return self.steps[value.step].dtype

    def _add(
        self,
        op: str,
        dtype: str,
        dims: Dims | None,
        *operands: _Value,
        detail: int | str | tuple[int, ...] = "",
    ) -> _Value:
        rank = None if dims is None else len(dims)
        step = Step(op, dtype, rank, tuple(operand.step for operand in operands), detail)
        number = self._numbers.setdefault(step, len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
            self.sites.append(self._site)
        return _Value(number, dims)
