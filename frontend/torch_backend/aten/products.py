"""ATen's matrix products, and the halves of a gated activation, as operations on traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.rules.graph import MATMUL
from gemmc.dialect.rules.operands import check_operand_types
from gemmc.dialect.rules.violations import Violation
from gemmc.frontend.errors import PYTHON_TERMS
from gemmc.frontend.torch_backend.aten import nodes, scaled
from gemmc.frontend.torch_backend.aten.casts import HALF_TYPES, converter
from gemmc.frontend.torch_backend.aten.nodes import (
    CAST,
    Refusal,
    Rule,
    aten,
    example,
    packet,
    type_name,
)
from gemmc.frontend.torch_backend.linear_op import LINEAR
from gemmc.frontend.tracing.functions import where
from gemmc.frontend.tracing.matmul_functions import matmul
from gemmc.frontend.tracing.shape_functions import split
from gemmc.frontend.weights.layer import Form, layer
from gemmc.runtime.devices.architectures import model_of
from gemmc.runtime.devices.default_target import target_for
from gemmc.runtime.dtypes import DTYPES, OPERAND, types_for


def is_product(node: Node) -> bool:
    return packet(node) in _RULES


def addend(node: Node) -> Node | None:
    """The C of `beta * C + alpha * (A @ B)`."""
    return node.args[0] if packet(node) in (aten.addmm, aten.baddbmm) else None


def factors(node: Node) -> tuple[Node, Node]:
    lhs, rhs, *_ = node.args[1:] if addend(node) else node.args
    return lhs, rhs


def is_widening(node: Node) -> bool:
    """Whether it is a cast that loses nothing, of a type that a product takes."""
    if node.target is not CAST or (source := type_name(node.args[0])) not in types_for(OPERAND):
        return False
    return is_exact(DTYPES[source], DTYPES[type_name(node)])


def is_gram(node: Node) -> bool:
    """Whether it is a plain product whose right factor views the left one, transposed."""
    lhs, rhs = factors(node)
    if _RULES[packet(node)] is not _plain or lhs is rhs or _viewed(lhs) is not _viewed(rhs):
        return False
    a, b = example(lhs), example(rhs)
    layouts = ([*x.shape, *x.stride(), x.storage_offset()] for x in (a.mT, b))
    # A reshape may copy, and then the strides say nothing.
    return a.dtype == b.dtype and torch._C._is_alias_of(a, b) and nodes.same_shape(*layouts)


def _viewed(node: Node) -> Node:
    return _viewed(node.args[0]) if nodes.is_view(node) else node


def ends_of(node: Node) -> Node | None:
    """Where a product's groups end, if it has any."""
    if node.target is LINEAR:
        return node.args[2][-1] if example(factors(node)[1]).ndim == 3 else None
    return nodes.arguments(node).get("offs")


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


_RULES: dict[Any, Callable[[Node, dict[str, Any]], Rule]] = {
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm), _plain),
    aten._grouped_mm: _grouped,
    aten._scaled_mm: scaled.by_shapes,
    aten._scaled_mm_v2: scaled.by_recipes,
    aten._scaled_grouped_mm: scaled.grouped,
    aten._scaled_grouped_mm_v2: scaled.grouped,
    LINEAR.overloadpacket: _quantized,
}


def half_of(node: Node) -> tuple[Node, Rule]:
    """The value that a slice or a part of a split is half of, and the rule that takes it."""
    if node.target is operator.getitem:
        parts, part = node.args
        whole, start, step = parts.args[0], part * example(node).shape[-1], 1
        if len(example(parts)) != 2:
            raise Refusal("it is no half of the product")
    else:
        arguments = nodes.arguments(node)
        whole, start, step = node.args[0], arguments["start"] or 0, arguments["step"]
    *rows, columns = example(whole).shape
    if not all(isinstance(number, int) for number in (columns, start, step)) or columns % 2:
        raise Refusal("its columns do not halve")
    half = columns // 2
    if nodes.same_shape(example(node).shape, (*rows, half)):
        if step == 2 and start in (0, 1):
            return whole, lambda traced: traced(whole)[..., start::2]
        if step == 1 and start in (0, half, -half):
            return whole, lambda traced: split(traced(whole), 2)[start != 0]
    raise Refusal("it is no half of the product")
