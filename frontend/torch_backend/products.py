"""ATen's matrix products, and the halves of a gated activation, as operations on traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from gemmc.dialect.hardware.layouts import BRICK_BYTES, WORD_BYTES
from gemmc.dialect.rules.graph import MATMUL
from gemmc.dialect.rules.operands import check_operand_types
from gemmc.dialect.rules.violations import Violation
from gemmc.frontend.errors import PYTHON_TERMS
from gemmc.frontend.torch_backend import nodes
from gemmc.frontend.torch_backend.casts import HALF_TYPES, converter
from gemmc.frontend.torch_backend.linear_op import LINEAR
from gemmc.frontend.torch_backend.nodes import Refusal, Rule, aten, example, packet, type_name
from gemmc.frontend.tracing.functions import where
from gemmc.frontend.tracing.matmul_functions import matmul, scale, unpack
from gemmc.frontend.tracing.shape_functions import split
from gemmc.frontend.weights.layer import Form, layer
from gemmc.runtime.devices.architectures import model_of
from gemmc.runtime.devices.default_target import target_for
from gemmc.runtime.dtypes import DTYPES

_SCALE_BLOCK = 128
# The MX formats and NVFP4, by the type of their scales.
_SWIZZLED_BLOCKS = {"e8m0": 32, "e4m3": 16}


def is_product(node: Node) -> bool:
    return packet(node) in _RULES


def addend(node: Node) -> Node | None:
    """The C of `beta * C + alpha * (A @ B)`."""
    return node.args[0] if packet(node) in (aten.addmm, aten.baddbmm) else None


def factors(node: Node) -> tuple[Node, Node]:
    lhs, rhs, *_ = node.args[1:] if addend(node) else node.args
    return lhs, rhs


def is_grouped(node: Node) -> bool:
    if node.target is LINEAR:
        return bool(example(factors(node)[1]).ndim == 3)
    return packet(node) is aten._grouped_mm


def describe(node: Node) -> str:
    lhs, rhs = (f"{type_name(x)}{list(example(x).shape)}" for x in factors(node))
    if node.target is LINEAR:
        rhs = str(Form.parse(node.args[3]).encoding)
    return f"{nodes.op_name(node)} of {lhs} and {rhs}"


def target_of(node: Node) -> str | None:
    """What a product on a GPU compiles for."""
    device = example(node).device
    is_served = device.type == "cuda" and model_of(device.index).targets
    return target_for(device.index) if is_served else None


def rule_for(node: Node) -> Rule:
    device = example(node).device
    if device.type != "cpu" and (torch.version.hip or target_of(node) is None):
        raise Refusal(f"it runs on {device}, and kernels need an NVIDIA GPU from sm_80 on")
    lhs, rhs = factors(node)
    try:
        check_operand_types(type_name(lhs), type_name(rhs))
    except Violation as violation:
        raise Refusal(violation.worded(PYTHON_TERMS, MATMUL)) from None
    if len(nodes.tensors_of(node)) < len(node.all_input_nodes):
        raise Refusal("it takes a symbolic number")
    if not nodes.is_row_major(node):
        raise Refusal("its result has padded rows, and a kernel's are dense")
    rule, dtype = _RULES[packet(node)](node, nodes.arguments(node)), type_name(node)
    if dtype in HALF_TYPES:
        return rule
    if example(node).is_cuda:  # cuBLAS saturates an fp8 result, as kernels do.
        return lambda traced: rule(traced).astype(dtype)
    return lambda traced: converter(node, dtype)(rule(traced))


def _precision(node: Node) -> str | None:
    """The CPU's own flag only lets oneDNN round where the hardware gains by it, so f32 serves."""
    is_allowed = example(node).is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_allowed and type_name(factors(node)[0]) == "f32" else None


def _plain(node: Node, arguments: dict[str, Any]) -> Rule:
    alpha, beta = arguments.get("alpha", 1), arguments.get("beta", 0)
    if type_name(node) in ("i8", "u8"):
        raise Refusal(f"its sums wrap around in {type_name(node)}, and a kernel's saturate")
    # Eager mode wraps an i32 product before anything else sees it.
    acc = "i32" if type_name(node) == "i32" else None

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        result = matmul(*map(traced, factors(node)), acc=acc, precision=_precision(node))
        # As in BLAS, a factor of 0 hides even a NaN.
        if alpha != 1:
            result = result * alpha if alpha else where(False, result, 0)
        if beta == 0:
            return result
        c = traced(addend(node)).astype(result.dtype)
        return result + (c if beta == 1 else c * beta)

    return evaluate


def _scaled(node: Node, arguments: dict[str, Any]) -> Rule:
    if arguments["scale_result"] is not None:
        raise Refusal("what scale_result does differs between PyTorch's versions")
    (lhs, rhs), bias = factors(node), arguments["bias"]
    lhs_scales, rhs_scales = arguments["scale_a"], arguments["scale_b"]
    if type_name(lhs_scales) in _SWIZZLED_BLOCKS:
        return _block_scaled(node, arguments)
    size = _SCALE_BLOCK
    lhs_block = _block(lhs, lhs_scales, (1, None), (1, size), (size, size))
    rhs_block = _block(rhs, rhs_scales, (None, 1), (size, 1), (size, size))

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        scaled = [(lhs, lhs_scales, lhs_block), (rhs, rhs_scales, rhs_block)]
        a, b = (
            scale(traced(x), traced(s), block) if block else traced(x) for x, s, block in scaled
        )
        result = matmul(a, b, fast_accum=arguments["use_fast_accum"])
        for _, scales, block in scaled:
            if block is None:
                result = result * traced(scales)
        return result if bias is None else result + traced(bias)

    return evaluate


def _block_scaled(node: Node, arguments: dict[str, Any]) -> Rule:
    (lhs, rhs), bias = factors(node), arguments["bias"]
    length, size = example(lhs).shape[-1], _SWIZZLED_BLOCKS[type_name(arguments["scale_a"])]
    if not isinstance(length, int) or not length:
        raise Refusal("the order of its scales depends on K, which is symbolic or 0")
    bricks = -(-length * DTYPES[type_name(lhs)].per_byte // (size * WORD_BYTES))

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        def scaled(x: Node, rows: Any, scales: Node) -> Any:
            values = unpack(rows, "e2m1") if type_name(x) == "e2m1" else rows
            stored = traced(scales).reshape(-1, bricks * BRICK_BYTES)
            return scale(values, stored, (1, size), swizzled=True)

        a = scaled(lhs, traced(lhs), arguments["scale_a"])
        result = matmul(a, scaled(rhs, traced(rhs).T, arguments["scale_b"]).T)
        return result if bias is None else result + traced(bias)

    return evaluate


def _block(operand: Node, scales: Node, *blocks: tuple[Any, Any]) -> tuple[Any, Any] | None:
    """The block that each scale covers, or None if there is one scale."""
    shape, found = example(operand).shape, example(scales).shape
    if type_name(operand) == "e2m1" or type_name(scales) != "f32":
        raise Refusal(f"it has {type_name(scales)} scales on {type_name(operand)}")
    if len(found) <= 2 and all(nodes.equal(extent, 1) for extent in found):
        return None
    for block in blocks:
        counts = [
            (n + size - 1) // size if size else 1 for n, size in zip(shape, block, strict=True)
        ]
        if nodes.same_shape(found, counts):
            return block
    raise Refusal(f"scales of shape {list(found)} are in no known blocks of {list(shape)}")


def _grouped(node: Node, arguments: dict[str, Any]) -> Rule:
    ranks = tuple(example(factor).ndim for factor in factors(node))
    if ranks == (3, 2) or arguments["bias"] is not None:
        raise Refusal("it has a bias or groups N; kernels group M or K")
    ends = arguments["offs"]
    return lambda traced: matmul(
        *map(traced, factors(node)), ends=ends and traced(ends), precision=_precision(node)
    )


def _quantized(node: Node, arguments: dict[str, Any]) -> Rule:
    form, operands = Form.parse(arguments["form"]), [*factors(node), *arguments["others"]]
    return lambda traced: layer(form, *map(traced, operands))


def _unsupported(node: Node, arguments: dict[str, Any]) -> Rule:
    raise Refusal("it is not among the products that a kernel takes")


_RULES: dict[Any, Callable[[Node, dict[str, Any]], Rule]] = {
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm), _plain),
    aten._scaled_mm: _scaled,
    aten._grouped_mm: _grouped,
    LINEAR.overloadpacket: _quantized,
    **{
        getattr(aten, name): _unsupported
        for name in ("_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
        if hasattr(aten, name)
    },
}


def are_twins(first: Node, second: Node) -> bool:
    """Whether two products multiply one operand by weights of one type and shape."""
    if first.target is LINEAR and second.target is LINEAR:
        if not _share_their_input(first, second):
            return False
    elif {nodes.packet(first), nodes.packet(second)} - {aten.mm, aten.addmm}:
        return False
    (lhs, weight), (other_lhs, other_weight) = map(factors, (first, second))
    a, b = example(weight), example(other_weight)
    is_alike = a.dtype == b.dtype and nodes.same_shape(
        (*a.shape, *a.stride()), (*b.shape, *b.stride())
    )
    return is_alike and nodes.same_value(lhs, other_lhs)


def _share_their_input(first: Node, second: Node) -> bool:
    """Whether two quantised layers would quantise one input alike, and cut it into like groups."""
    (_, _, arrays, text), (_, _, other_arrays, other_text) = first.args, second.args
    activations = Form.parse(text).activations
    has_own_ends = is_grouped(first) and arrays[-1] is not other_arrays[-1]
    return text == other_text and not has_own_ends and not (activations and activations.static)


def is_split(node: Node) -> bool:
    return node.target in (aten.split.Tensor, aten.split_with_sizes.default)


def half_of(node: Node, columns: Any) -> tuple[Node, Rule]:
    """The value that a slice or a part of a split is half of, and the rule that takes it."""
    if node.target is operator.getitem:
        parts, part = node.args
        whole, start, step = parts.args[0], part * example(node).shape[-1], 1
        if len(example(parts)) != 2:
            raise Refusal("it is no half of the product")
    else:
        arguments = nodes.arguments(node)
        whole, start, step = node.args[0], arguments["start"] or 0, arguments["step"]
    shape = example(whole).shape
    if not all(isinstance(number, int) for number in (columns, start, step)) or columns % 2:
        raise Refusal("its columns do not halve")
    half = columns // 2
    if nodes.same_shape((*example(node).shape, shape[-1]), (*shape[:-1], half, columns)):
        if step == 2 and start in (0, 1):
            return whole, lambda traced: traced(whole)[..., start::2]
        if step == 1 and start in (0, half, -half):
            return whole, lambda traced: split(traced(whole), 2)[start != 0]
    raise Refusal("it is no half of the product")


def users_of(node: Node) -> list[Node]:
    """Looks through reshapes and splits, which compute nothing."""
    return [
        each
        for user in node.users
        for each in (users_of(user) if nodes.is_reshape(user) or is_split(user) else [user])
    ]
