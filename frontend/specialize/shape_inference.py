"""Gives every node of a graph its shape, and checks the arguments' shapes on the way."""

from __future__ import annotations

from collections.abc import Mapping

from gemmc.dialect.plan.workload import WHOLE, swap_last_two
from gemmc.dialect.rules.axes import brick_counts, count_blocks, metadata_counts
from gemmc.dialect.rules.epilogue import product_for
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    BROADCAST,
    CONVERT,
    CROP,
    DECOMPRESS,
    LONE,
    MATMUL,
    PER_GROUP,
    REDUCE,
    RESHAPES,
    SCALE,
    SPREAD,
    SWIZZLED,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Dataflow,
    Node,
    Nodes,
    depth_first,
)
from gemmc.dialect.rules.signature import DIVIDERS
from gemmc.dialect.rules.views import view_in, view_shape
from gemmc.frontend.errors import PYTHON_TERMS, error_at
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import VIEWS
from gemmc.runtime.weights import SPARSE_KEPT

Shape = tuple[int, ...]


def infer_shapes(graph: Graph, arguments: Mapping[int, Shape]) -> list[Shape]:
    """Each node's shape, from those of the arrays at each argument position."""
    nodes, numbers = graph.nodes, range(len(graph.nodes))

    def shaped_by(number: int) -> tuple[int, ...]:
        """`per_group` has its product's rows, even where it was written first."""
        product = product_for(nodes, number) if nodes[number].op == PER_GROUP else None
        return nodes[number].operands + (() if product is None else (product,))

    shapes: dict[int, Shape] = {}
    for number in depth_first(numbers, shaped_by):
        try:
            operands = [shapes[operand] for operand in shaped_by(number)]
            shapes[number] = _shape_of(graph, nodes[number], operands, arguments)
            if nodes[number].op == SCALE:
                _check_taken_alike(nodes, nodes[number], shapes)
        except Error as error:
            raise error_at(graph.sites[number], str(error)) from None
    return [shapes[number] for number in numbers]


def dataflow_of(graph: Graph, views: Mapping[int, ArrayView]) -> Dataflow:
    """A graph as the rules of sums and of cuts take it, on the arrays at each argument position."""
    shapes = infer_shapes(graph, {position: view.shape for position, view in views.items()})
    column_major = {
        number
        for number, node in enumerate(graph.nodes)
        if node.op == ARGUMENT and node.ndim > 1 and is_column_major(views[int(node.detail)])
    }
    return Dataflow(graph.nodes, graph.results, shapes, column_major)


def is_column_major(view: ArrayView) -> bool:
    return view.strides[-2] == 1 and view.strides[-1] != 1 and view.shape[-1] > 1


def _shape_of(
    graph: Graph, node: Node, operands: list[Shape], arguments: Mapping[int, Shape]
) -> Shape:
    if node.op == ARGUMENT:
        return arguments.get(int(node.detail), ())
    if node.op == TRANSPOSE:
        return swap_last_two(operands[0])
    if node.op == APPEND and node.block:
        return (*operands[0][:-1], node.block[1])
    if node.op == APPEND:  # The tail's K is an extent of its own.
        return operands[0]
    if node.op == TAKE:
        (source, index), axis = operands, int(node.detail)
        return (*source[:axis], *index, *source[axis + 1 :])
    if node.op == MATMUL and node.options.symmetric:
        return _square_shape(*operands)
    if node.op == MATMUL:
        return _grouped_shape(*operands) if operands[2:] else _product_shape(*operands)
    if node.op == UNPACK:
        return _unpacked_shape(node, graph.nodes[node.operands[0]].dtype, operands[0])
    if node.op == SCALE and node.detail == SWIZZLED:
        return _swizzled_shape(node.block, *operands[:2])
    if node.op == SCALE:
        return _scaled_shape(node.block, *operands)
    if node.op == DECOMPRESS:
        return _decompressed_shape(*operands)
    if node.op == PER_GROUP:
        value, ends, *product = operands
        _check_groups("per_group's value", value, ends)
        return (product[0][0] if product else 1, *(value[1:] or (1,)))
    if node.op in VIEWS:
        try:
            return view_shape(view_in(node), operands)
        except Error as error:
            raise Error(f"{PYTHON_TERMS.ops[node.op]} {error}") from None
    if node.op == LONE and operands[0][int(node.detail)] != 1:
        raise Error(
            f"take_along_axis takes one element of each line, but the indices have shape "
            f"{operands[0]}; give axis {node.detail} extent 1, and call it for each such index"
        )
    if node.op in RESHAPES:
        return _reshaped(node, operands[0])
    if node.op == CROP:
        (shape,), axis = operands, int(node.detail)
        return (*shape[:axis], node.block[1] - node.block[0], *shape[axis + 1 :])
    return operands[1] if node.op in (BROADCAST, SPREAD) else _elementwise_shape(operands)


def _grouped_shape(lhs: Shape, rhs: Shape, ends: Shape) -> Shape:
    matrix = _product_shape(lhs, rhs)[-2:]
    if len(rhs) == 2:
        return (*ends, *matrix)
    _check_groups("the right operand", rhs, ends)
    return matrix


def _check_groups(what: str, shape: Shape, ends: Shape) -> None:
    if shape[0] != ends[0]:
        raise Error(
            f"{what} has shape {shape}, but there are {ends[0]} ends; "
            "its first axis must have an entry for each group"
        )


def _reshaped(node: Node, shape: Shape) -> Shape:
    for axis, (extent, size) in enumerate(zip(shape, node.block, strict=True)):
        if node.op != REDUCE and extent % size:
            below = extent - extent % size
            raise Error(
                f"{DIVIDERS[node.op]} {size} does not divide axis {axis} of shape {shape}; "
                f"its extent must be a multiple of {size}, such as {below} or {below + size}"
            )
    pairs = zip(shape, node.block, strict=True)
    drops = node.ndim < len(shape)
    return tuple(count_blocks(n, size) for n, size in pairs if not (drops and size == WHOLE))


def _product_shape(lhs: Shape, rhs: Shape) -> Shape:
    depth = rhs[-min(len(rhs), 2)]
    problem = f"cannot multiply shapes {lhs} and {rhs}"
    if lhs[-1] != depth:
        raise Error(f"{problem}: the summed axes, {lhs[-1]} and {depth}, differ")
    if (batch := _broadcast([lhs[:-2], rhs[:-2]])) is None:
        raise Error(f"{problem}: their leading axes do not broadcast")
    return batch + lhs[-2:-1] + (rhs[-1:] if len(rhs) > 1 else ())


def _square_shape(lhs: Shape, rhs: Shape) -> Shape:
    if (shape := _product_shape(lhs, rhs))[-2] != shape[-1]:
        raise Error(f"symmetric=True needs a square product, but {lhs} by {rhs} gives {shape}")
    return shape


def _unpacked_shape(node: Node, container: str, shape: Shape) -> Shape:
    assert node.packing is not None
    axis, length, _ = node.packing
    held = shape[axis] * DTYPES[container].bytes * DTYPES[node.dtype].per_byte
    if length is not None and length > held:
        raise Error(
            f"unpack's count is {length}, but {container} of shape {shape} holds only {held} "
            f"{node.dtype} along axis {axis}"
        )
    unpacked = list(shape)
    unpacked[axis] = held if length is None else length
    return tuple(unpacked)


def _decompressed_shape(kept: Shape, metadata: Shape) -> Shape:
    shape = *kept[:-1], kept[-1] * SPARSE_KEPT
    if metadata != (wanted := metadata_counts(shape)):
        raise Error(f"the metadata has shape {metadata}, but a weight of {shape} needs {wanted}")
    return shape


def _scaled_shape(block: tuple[int, ...], x: Shape, scales: Shape, zero: Shape = ()) -> Shape:
    blocks = tuple(map(count_blocks, x[-2:], block))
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


def _check_taken_alike(nodes: Nodes, scale: Node, shapes: Mapping[int, Shape]) -> None:
    """Scales that broadcast along an axis would be missing for all of its indices but the first."""
    extents: dict[int, int] = {}
    for operand in scale.operands:
        while (node := nodes[operand]).op in (CONVERT, SCALE, TRANSPOSE, UNPACK):
            operand = node.operands[0]
        if node.op == TAKE:
            source, index = node.operands
            if extents.setdefault(index, own := shapes[source][int(node.detail)]) != own:
                raise Error(
                    f"one index picks among {extents[index]} of an operand's lines or matrices, "
                    f"and among {own} of their scales or zero points; each needs its own"
                )


def _swizzled_shape(block: tuple[int, ...], x: Shape, scales: Shape) -> Shape:
    bricks = brick_counts(x[-2:], block)
    if scales[-2:] != bricks or _broadcast([x[:-2], scales[:-2]]) != x[:-2]:
        raise Error(
            f"the swizzled scales have shape {scales}, but an operand of shape {x} in blocks of "
            f"{block} needs {x[:-2] + bricks}; reshape them to a row for every 128 of the operand's"
        )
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
        # A framework's symbol may equal a number, which a set would not notice.
        extents = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        if any(extent != extents[0] for extent in extents[1:]):
            return None
        result.append(extents[0] if extents else 1)
    return tuple(result)
