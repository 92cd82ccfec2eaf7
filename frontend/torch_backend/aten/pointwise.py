"""ATen's elementwise ops, as operations on traced values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import config, inductor_prims
from torch.fx import Node, map_arg

from gemmc.frontend.torch_backend.aten import nodes
from gemmc.frontend.torch_backend.aten.casts import (
    HALF_TYPES,
    computing_type,
    converter,
    held_in,
    number_in,
)
from gemmc.frontend.torch_backend.aten.nodes import CAST, Refusal, Rule, aten, packet, type_name
from gemmc.frontend.tracing import arithmetic, functions
from gemmc.frontend.tracing.promotion import is_float
from gemmc.frontend.tracing.tracer import apply
from gemmc.runtime.dtypes import FP8_TYPES, WIDE_FLOATS, dtype_of

# Takes a node's arguments, with traced values for its tensors.
Function = Callable[..., Any]

_TYPES = (*WIDE_FLOATS, *FP8_TYPES, "i8", "u8", "i16", "i32", "bool")


def _float_op(name: str, flags: str = "") -> Function:
    return partial(apply, name, partial(arithmetic.float_op, name, flags=flags))


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


_ARITHMETIC: dict[Any, Function] = {
    aten.add: lambda a, b, alpha=1: a + _times(b, alpha),
    aten.sub: lambda a, b, alpha=1: a - _times(b, alpha),
    aten.mul: operator.mul,
    aten.div: operator.truediv,
    aten.neg: operator.neg,
    aten.abs: functions.abs,
    aten.reciprocal: lambda x: 1 / x,
    aten.pow: operator.pow,
    aten.round: functions.round,
    aten.maximum: functions.maximum,
    aten.minimum: functions.minimum,
    aten.clamp_min: functions.maximum,
    aten.clamp_max: functions.minimum,
    aten.relu: functions.relu,
    aten.sigmoid: functions.sigmoid,
    inductor_prims.fma.overloadpacket: lambda a, b, c: a * b + c,
    **{
        getattr(aten, name): _float_op(f"math.{name}")
        for name in ("erf", "erfc", "exp", "exp2", "log", "log2", "rsqrt", "sqrt", "tanh")
    },
}
_COMPARISONS: dict[Any, Function] = {
    getattr(aten, name): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_CONNECTIVES: dict[Any, Function] = {
    aten.logical_not: operator.invert,
    aten.logical_and: operator.and_,
    aten.logical_or: operator.or_,
}
# These give the right value in any type.
_LOGIC: dict[Any, Function] = {
    aten.clone: lambda x, memory_format=None: x,
    aten.where: functions.where,
    aten.bitwise_not: operator.invert,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    **_COMPARISONS,
    **_CONNECTIVES,
}
_UNSUPPORTED_OVERLOADS = (aten.div.Tensor_mode, aten.div.Scalar_mode, aten.round.decimals)

_ACTIVATIONS = (aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward)
_APPROXIMATIONS: dict[Any, Function] = {
    aten.div: _float_op("arith.divf", "afn,arcp,contract"),
    **{getattr(aten, name): _float_op(f"math.{name}", "afn") for name in ("erf", "exp", "tanh")},
}


def rule_for(node: Node, *, is_coarse: bool) -> Rule:
    """The rule of an elementwise node. If `is_coarse`, eager mode rounds the product to 16 bits.

    A rule may leave a 16-bit result in f32, and must take such operands.
    """
    op = packet(node)
    is_known = node.target is CAST or is_constant(node) or op in _ARITHMETIC or op in _LOGIC
    if not is_known or node.target in _UNSUPPORTED_OVERLOADS or not nodes.is_tensor(node):
        raise Refusal("it is not among the elementwise ops that a kernel takes")
    tensors = nodes.tensors_of(node)
    for value in (node, *tensors):
        if type_name(value) not in _TYPES:
            raise Refusal(f"kernels do not compute in {type_name(value)}")
    dtype = type_name(node)
    if is_constant(node):
        return lambda traced: converter(node, dtype)(number_in(node.args[-1], dtype))
    if len(tensors) < len(node.all_input_nodes):
        raise Refusal("it takes a symbolic number")
    if node.target is CAST:
        convert = converter(node.args[0], dtype)
        return lambda traced: convert(traced(node.args[0]))
    if op in _ARITHMETIC and not is_float(dtype) and dtype != "i32":
        raise Refusal(f"{dtype} wraps around, and a kernel computes integers in i32")
    function, types = _function(node, is_coarse), _operand_types(node)
    options = node.args[2:] if op in (aten.add, aten.sub) else ()

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        operands = [_operand(traced, *pair) for pair in zip(node.args, types, strict=False)]
        result = function(*operands, *options, **node.kwargs)
        return result if dtype in HALF_TYPES else converter(node, dtype)(result)

    return evaluate


def is_constant(node: Node) -> bool:
    is_filled = node.target in (aten.full.default, aten.scalar_tensor.default)
    return is_filled and not isinstance(node.args[-1], Node)


def shows_rounding(node: Node) -> bool:
    """Whether the op can turn a missed rounding to 16 bits into more than that rounding's error."""
    if node.target is CAST and type_name(node) in WIDE_FLOATS:
        # The casts inside an op such as GELU are not the user's.
        return type_name(node.args[0]) in HALF_TYPES and _origin(node) in (None, aten._to_copy)
    is_telling = packet(node) in (aten.round, *_COMPARISONS, *_CONNECTIVES)
    # Of floats that round alike, a search finds the first.
    return is_telling or node.target is CAST or type_name(node) == "i64"


def _function(node: Node, is_coarse: bool) -> Function:
    op = packet(node)
    if op is aten.pow and not isinstance(node.args[1], Node):
        return _power(node, held_in(node.args[1], type_name(node)))
    if op is aten.div and not isinstance(node.args[1], Node) and nodes.example(node).is_cuda:
        # On a GPU, eager mode multiplies by a number's reciprocal.
        inverse = 1 / divisor if (divisor := node.args[1]) else math.copysign(math.inf, divisor)
        dtype = computing_type(type_name(node))
        return lambda x, _: _float_op("arith.mulf")(x, number_in(inverse, dtype))
    if config.emulate_precision_casts:
        if op is aten.mul and is_float(type_name(node)):
            return _float_op("arith.mulf")  # Not to be contracted with a sum.
    elif is_coarse and op in _APPROXIMATIONS and _may_approximate(node):
        return _APPROXIMATIONS[op]
    return _ARITHMETIC.get(op) or _LOGIC[op]


def _power(node: Node, exponent: float) -> Function:
    """A power, or a root where eager mode takes one: those differ from `pow` at -0 and -inf."""
    if abs(exponent) != 0.5:
        return lambda x: x**exponent
    if type_name(node) == "f16" and not nodes.example(node).is_cuda:  # It has none for these.
        return lambda x: _float_op("math.powf")(x, exponent)
    return _ARITHMETIC[aten.sqrt if exponent > 0 else aten.rsqrt]


def _operand_types(node: Node) -> list[str]:
    """What eager mode casts each operand to."""
    op, dtype = packet(node), type_name(node)
    if op in _COMPARISONS:
        common = dtype_of(torch.result_type(*map_arg(node.args, nodes.example))).name
        # Only a bool and a Python int meet in i64, and they compare alike in f32.
        return ["f32" if common == "i64" else common] * 2
    if op is aten.where:
        return ["bool", dtype, dtype]
    if op is inductor_prims.fma.overloadpacket:
        return [dtype] * 3
    if op is aten.pow and not isinstance(node.args[1], Node):
        return [dtype]
    if dtype in HALF_TYPES:
        return ["f32" if _keeps_digits(node, x) else dtype for x in node.args[:2]]
    return [dtype] * 2


def _keeps_digits(node: Node, operand: Any) -> bool:
    """Whether a 16-bit op takes this scalar as an f32. Eager mode's devices differ."""
    op, is_number = packet(node), not isinstance(operand, Node)
    if nodes.example(node).is_cuda:
        return is_number and op in (aten.add, aten.sub, aten.mul, aten.div)
    is_scalar = is_number or (operand is node.args[-1] and nodes.example(operand).ndim == 0)
    return is_scalar and op in (aten.mul, aten.div)


def _operand(traced: Callable[[Node], Any], operand: Any, dtype: str) -> Any:
    """An operand in the op's computing type, so that no rule of jitted functions promotes it."""
    if not isinstance(operand, Node):
        return number_in(operand, dtype)
    x = traced(operand)
    if type_name(operand) != dtype:
        x = converter(operand, dtype)(x)
    return x.astype(computing_type(dtype))


def _origin(node: Node) -> Any:
    """The op that was decomposed into this node, among others."""
    return getattr(node.meta.get("original_aten"), "overloadpacket", None)


def _may_approximate(node: Node) -> bool:
    """Whether the GPU's approximate instructions lose less than rounding to 16 bits does."""
    is_half_tanh = packet(node) is aten.tanh and type_name(node) in HALF_TYPES
    return is_half_tanh or _is_in_half_activation(node)


def _is_in_half_activation(node: Node) -> bool:
    """Whether a node is one of the f32 ops of an activation that ends in a cast to 16 bits."""
    if _origin(node) not in _ACTIVATIONS:
        return False
    return type_name(node) in HALF_TYPES or any(map(_is_in_half_activation, node.users))
