"""Recognises a weight that the graph dequantises before a product, as torchao's layers do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch._inductor import config
from torch.fx import Node

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.rules.operands import K_BLOCK_MULTIPLE
from gemmc.frontend.torch_backend.aten import nodes, products
from gemmc.frontend.torch_backend.aten.casts import HALF_TYPES
from gemmc.frontend.torch_backend.aten.nodes import CAST, aten, example, type_name
from gemmc.frontend.tracing.matmul_functions import scale
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, WIDE_FLOATS

Block = tuple[int | None, int | None]

_BYTES = ("i8", "u8")
_SCALES = ("f32", *HALF_TYPES)
_REPEAT = (aten.reshape, aten.clone, aten.expand, aten.unsqueeze)


class Dequantized(NamedTuple):
    """`(values - zeros) * scales`, of three matrices, with a scale for each `block`."""

    values: Node
    scales: Node
    zeros: Node | None
    block: Block
    is_transposed: bool

    @property
    def tensors(self) -> list[Node]:
        return [self.values, self.scales, *filter(None, [self.zeros])]

    def operand(self, traced: Callable[[Node], Any]) -> Any:
        zeros = self.zeros and traced(self.zeros)
        matrix = scale(traced(self.values), traced(self.scales), self.block, zeros)
        return matrix.mT if self.is_transposed else matrix


def weight_of(product: Node) -> Dequantized | None:
    """The right factor of a 16-bit product, if a kernel can make it from 8-bit values."""
    node = products.factors(product)[1]
    dtype, shape = type_name(node), example(node).shape
    is_plain = nodes.packet(product) in (aten.mm, aten.addmm) and product.args.count(node) == 1
    is_static = all(isinstance(extent, int) and extent for extent in shape)
    # A kernel need not round the weight to 16 bits.
    if not (is_plain and is_static and dtype in HALF_TYPES) or config.emulate_precision_casts:
        return None
    is_transposed, grouped = False, None
    while node.target is not aten.mul.Tensor:
        if node.target is aten.permute.default and not grouped and list(node.args[1]) == [1, 0]:
            is_transposed = not is_transposed
        elif nodes.is_reshape(node) and not grouped:
            grouped = tuple(example(node).shape)
        elif node.target is not CAST:
            return None
        if type_name(node := node.args[0]) not in (dtype, "f32"):
            return None
    for codes, scales in (node.args, node.args[::-1]):
        found = _match(codes, scales, example(node).shape, grouped, is_transposed)
        if found and not {*found.tensors} & {*product.all_input_nodes}:
            return found
    return None


def _match(
    codes: Any, scales: Any, shape: Any, grouped: tuple[int, ...] | None, is_transposed: bool
) -> Dequantized | None:
    """`shape` is `[rows, groups, size]` if it is a view of a matrix of the shape `grouped`."""
    zeros = None
    if isinstance(codes, Node) and codes.target is aten.sub.Tensor and not codes.kwargs:
        codes, zeros = codes.args
    given = [codes, scales, *([] if zeros is None else [zeros])]
    if not all(isinstance(each, Node) and nodes.is_tensor(each) for each in given):
        return None
    if not all(isinstance(extent, int) for each in given for extent in example(each).shape):
        return None
    if len(shape) != (3 if grouped else 2) or grouped not in (None, (shape[0], shape[1:].numel())):
        return None
    values = _stored(codes)
    if type_name(codes) not in WIDE_FLOATS or example(values).shape != shape:
        return None
    values = nodes.unshaped(values) if grouped else values
    factors = [_factor(_stored(each), shape) for each in given[1:]]
    if example(values).shape != (grouped or shape) or not factors[0] or not factors[-1]:
        return None
    (scales, block), (last, last_block) = factors[0], factors[-1]
    zeros = None if zeros is None else last
    # An integer less a zero point is exact in 16 bits, or as good as.
    is_integer = type_name(values) in _BYTES and (zeros is None or type_name(zeros) in _BYTES)
    is_fp8 = type_name(values) in FP8_TYPES and zeros is None
    depth = block[is_transposed] or K_BLOCK_MULTIPLE
    is_legal = type_name(scales) in _SCALES and depth % K_BLOCK_MULTIPLE == 0
    if (is_integer or is_fp8) and is_legal and block == last_block:
        return Dequantized(values, scales, zeros, block, is_transposed)
    return None


def _stored(node: Node) -> Node:
    """What lies under the casts that lose nothing."""
    while node.target is CAST:
        source, result = (DTYPES.get(type_name(each)) for each in (node.args[0], node))
        if not (source and result and is_exact(source, result)):
            break
        node = node.args[0]
    return node


def _factor(node: Node, shape: Any) -> tuple[Node, Block] | None:
    """The matrix that a factor is spread from, and what one of its elements covers."""
    found = tuple(example(node).shape)
    if len(shape) == 3:
        matrix = nodes.unshaped(node)
        fits = found == (*shape[:2], 1) and example(matrix).shape == shape[:2]
        return (matrix, (1, shape[2])) if fits else None
    if len(found) != 2:
        return None
    while source := _repeated(node):
        node = source
    rows, columns = (
        None if own == 1 else whole // own
        for own, whole in zip(example(node).shape, shape, strict=True)
    )
    return node, (rows, columns)


def _repeated(node: Node) -> Node | None:
    """The matrix under a `repeat_interleave`, which arrives decomposed."""
    chain = [node]
    for op in _REPEAT:
        if nodes.packet(chain[-1]) is not op:
            return None
        chain.append(chain[-1].args[0])
    _, _, expanded, unsqueezed, source = chain
    if example(source).ndim != 2 or (axis := unsqueezed.args[1] % 3) == 0:
        return None
    shape, wide = [*example(source).shape], [*example(expanded).shape]
    count = wide.pop(axis)
    merged = [extent * (count if at == axis - 1 else 1) for at, extent in enumerate(shape)]
    return source if wide == shape and [*example(node).shape] == merged else None
