"""Checks a graph against the arguments' shapes, and labels every axis with its part in the product.

The product's axes are labelled `b1, b0, m, n` and the summed one `k`. Every other value takes its
labels from its user, and may be used in several ways: `x @ x.T` reads `x` as (m, k) and as (n, k).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gemmc.dialect.workload import K, M, N
from gemmc.frontend.errors import error_at
from gemmc.frontend.graph import ARGUMENT, MATMUL, SCALE, TRANSPOSE, UNPACK, Graph, Node
from gemmc.frontend.labels import WHOLE, block_count, in_blocks
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

Shape = tuple[int, ...]
Labels = tuple[str, ...]
T = TypeVar("T")


class Use(NamedTuple):
    """A node, with the label of each of its axes."""

    node: int
    labels: Labels


@dataclass(frozen=True)
class Labelling:
    """`uses` gives the operands of every use that the results need, operands first."""

    uses: dict[Use, tuple[Use, ...]]
    product: Use
    results: tuple[Use, ...]
    shapes: list[Shape]
    extents: dict[str, int]

    @property
    def leading(self) -> Labels:
        """The labels of the axes before the matrix, outermost first."""
        labels = (label for label in self.extents if label not in (M, N, K))
        return tuple(sorted(labels, key=lambda label: -int(label[1:])))

    def chain(self, operand: Use) -> Iterator[Use]:
        """An operand of the product or of a scale, and each use down to its argument."""
        yield operand
        while self.uses[operand]:
            operand = self.uses[operand][0]
            yield operand

    def argument_behind(self, operand: Use) -> Use:
        *_, argument = self.chain(operand)
        return argument


def swapped(items: tuple[T, ...]) -> tuple[T, ...]:
    return (*items[:-2], items[-1], items[-2])


def scale_labels(labels: Labels, block: tuple[int, ...]) -> Labels:
    return (*labels[:-2], *map(in_blocks, labels[-2:], block))


def label_axes(graph: Graph, arguments: Mapping[int, Shape]) -> Labelling:
    """`arguments` holds the shape of the array at each position."""
    shapes = _infer_shapes(graph, arguments)
    labels = _label_dependents(graph)
    results = tuple(Use(node, labels[node]) for node in graph.results)
    lhs = shapes[graph.nodes[graph.product].operands[0]]
    extents = {K: lhs[-1]}
    for use in results:
        for label, extent in zip(use.labels, shapes[use.node], strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
    for use in results:
        own = dict(zip(use.labels, shapes[use.node], strict=True))
        if any(own.get(label, 1) != extent for label, extent in extents.items() if label != K):
            found = " and ".join(str(shapes[result.node]) for result in results)
            raise error_at(
                graph.sites[use.node],
                f"the results have shapes {found}; they must have the same, up to a transpose",
            )
    product = Use(graph.product, labels[graph.product])
    return Labelling(_uses(graph, results), product, results, shapes, extents)


def _infer_shapes(graph: Graph, arguments: Mapping[int, Shape]) -> list[Shape]:
    shapes: list[Shape] = []
    for node, site in zip(graph.nodes, graph.sites, strict=True):
        operands = [shapes[operand] for operand in node.operands]
        try:
            if node.op == ARGUMENT:
                shape = arguments.get(int(node.detail), ())
            elif node.op == TRANSPOSE:
                shape = swapped(operands[0])
            elif node.op == MATMUL:
                shape = _product_shape(*operands)
            elif node.op == UNPACK:
                shape = _unpacked_shape(node, graph.nodes[node.operands[0]].dtype, operands[0])
            elif node.op == SCALE:
                shape = _scaled_shape(node.block, *operands)
            else:
                shape = _elementwise_shape(operands)
        except Error as error:
            raise error_at(site, str(error)) from None
        shapes.append(shape)
    return shapes


def _product_shape(lhs: Shape, rhs: Shape) -> Shape:
    depth = rhs[-min(len(rhs), 2)]
    problem = f"cannot multiply shapes {lhs} and {rhs}"
    if lhs[-1] != depth:
        raise Error(f"{problem}: the summed axes, {lhs[-1]} and {depth}, differ")
    if (batch := _broadcast([lhs[:-2], rhs[:-2]])) is None:
        raise Error(f"{problem}: their leading axes do not broadcast")
    return batch + lhs[-2:-1] + (rhs[-1:] if len(rhs) > 1 else ())


def _unpacked_shape(node: Node, container: str, shape: Shape) -> Shape:
    assert node.packing is not None
    axis, length = node.packing
    held = shape[axis] * DTYPES[container].bytes * DTYPES[node.dtype].per_byte
    if length is not None and length > held:
        raise Error(
            f"unpack's count is {length}, but {container} of shape {shape} holds only {held} "
            f"{node.dtype} along axis {axis}"
        )
    unpacked = list(shape)
    unpacked[axis] = held if length is None else length
    return tuple(unpacked)


def _scaled_shape(block: tuple[int, ...], x: Shape, scales: Shape, zero: Shape = ()) -> Shape:
    blocks = tuple(map(block_count, x[-2:], block))
    fits = scales[-2:] == blocks and _broadcast([x[:-2], scales[:-2]]) == x[:-2]
    if not fits and (scales or block != (WHOLE, WHOLE)):
        given = tuple(None if size == WHOLE else size for size in block)
        found = f"have shape {scales}" if scales else "are one number"
        shared = f", or {blocks} for the whole batch" if x[:-2] else ""
        hint = "; a single scale takes block=(None, None)" if not scales else ""
        hint = "; transpose them" if scales[-2:] == blocks[::-1] != blocks else hint
        raise Error(
            f"the scales {found}, but an operand of shape {x} in blocks of {given} needs "
            f"{x[:-2] + blocks}{shared}{hint}"
        )
    if zero not in ((), scales):
        raise Error(f"zero has shape {zero}; it must be a number, or of the scales' shape {scales}")
    return x


def _elementwise_shape(operands: list[Shape]) -> Shape:
    if (shape := _broadcast(operands)) is None:
        raise Error(
            f"shapes {' and '.join(map(str, operands))} do not broadcast; "
            "counted from the last axis, extents must be equal or 1"
        )
    return shape


def _broadcast(shapes: list[Shape]) -> Shape | None:
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            return None
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def _label_dependents(graph: Graph) -> dict[int, Labels]:
    """The labels of the product and of whatever is computed from it."""
    product = graph.nodes[graph.product]
    lhs, rhs = (graph.nodes[operand].ndim for operand in product.operands)
    matrix = (M,) * (lhs > 1) + (N,) * (rhs > 1)

    def extended(labels: Labels, ndim: int) -> Labels:
        added = reversed(range(len(labels), ndim))
        return (*(f"b{axis - len(matrix)}" for axis in added), *labels)

    known = {graph.product: extended(matrix, product.ndim)}
    for number, node in enumerate(graph.nodes):
        found = {
            extended(known[operand], node.ndim) for operand in node.operands if operand in known
        }
        if len(found) > 1:
            raise error_at(
                graph.sites[number],
                "the product is combined with its own transpose; "
                "a result element may depend on one element of the product only",
            )
        if found:
            known[number] = swapped(found.pop()) if node.op == TRANSPOSE else found.pop()
    return known


def _uses(graph: Graph, results: tuple[Use, ...]) -> dict[Use, tuple[Use, ...]]:
    uses: dict[Use, tuple[Use, ...]] = {}
    pending = list(results)
    while pending:
        use = pending.pop()
        if use not in uses:
            uses[use] = _operand_uses(graph, use)
            pending += uses[use]
    return dict(sorted(uses.items()))


def _operand_uses(graph: Graph, use: Use) -> tuple[Use, ...]:
    def trailing(operand: int, labels: Labels) -> Use:
        return Use(operand, labels[len(labels) - graph.nodes[operand].ndim :])

    node = graph.nodes[use.node]
    if node.op == TRANSPOSE:
        return (Use(node.operands[0], swapped(use.labels)),)
    if node.packing:
        labels = list(use.labels)
        labels[node.packing.axis] = in_blocks(K, DTYPES[node.dtype].per_byte)
        return (Use(node.operands[0], tuple(labels)),)
    if node.op == SCALE:
        source, *factors = node.operands
        blocks = scale_labels(use.labels, node.block)
        return Use(source, use.labels), *(trailing(factor, blocks) for factor in factors)
    if node.op == MATMUL:
        lhs, rhs = node.operands
        leading = tuple(label for label in use.labels if label not in (M, N))
        columns = (N,) if N in use.labels else ()
        return trailing(lhs, (*leading, M, K)), trailing(rhs, (*leading, K, *columns))
    return tuple(trailing(operand, use.labels) for operand in node.operands)
