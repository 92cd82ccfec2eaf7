"""ATen's elementwise ops, as operations on traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node, map_arg

from gemmc.dialect.casts import is_exact
from gemmc.frontend import arithmetic, functions
from gemmc.frontend.promotion import is_float, promote
from gemmc.frontend.torch_backend import nodes
from gemmc.frontend.torch_backend.nodes import CAST, Refusal, Rule, aten, packet, type_name
from gemmc.frontend.tracer import apply
from gemmc.runtime.dtypes import DTYPES, dtype_of

# Takes a node's arguments, with traced values for its tensors.
Function = Callable[..., Any]

HALF_TYPES = ("f16", "bf16")
_TYPES = (*HALF_TYPES, "f32", "f64", "e4m3", "e5m2", "i8", "u8", "i16", "i32", "bool")


def _float_op(name: str, flags: str = "") -> Function:
    return partial(apply, name, partial(arithmetic.float_op, name, flags=flags))


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _truth(x: Any) -> Any:
    return x.astype("bool")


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
    torch.ops.prims.fma: lambda a, b, c: a * b + c,
    **{
        getattr(aten, name): _float_op(f"math.{name}")
        for name in ("erf", "erfc", "exp", "exp2", "log", "log2", "rsqrt", "sqrt", "tanh")
    },
}
_COMPARISONS: dict[Any, Function] = {
    getattr(aten, name): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
# These give the right value in any type.
_LOGIC: dict[Any, Function] = {
    aten.clone: lambda x, memory_format=None: x,
    aten.where: functions.where,
    aten.logical_not: lambda x: ~_truth(x),
    aten.logical_and: lambda a, b: _truth(a) & _truth(b),
    aten.logical_or: lambda a, b: _truth(a) | _truth(b),
    aten.bitwise_not: lambda x: x ^ 0xFF if x.dtype == "u8" else ~x,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    **_COMPARISONS,
}
_UNSUPPORTED_OVERLOADS = (aten.div.Tensor_mode, aten.div.Scalar_mode, aten.round.decimals)

_ACTIVATIONS = (aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward)
_APPROXIMATIONS: dict[Any, Function] = {
    aten.div: _float_op("arith.divf", "afn,arcp,contract"),
    **{getattr(aten, name): _float_op(f"math.{name}", "afn") for name in ("erf", "exp", "tanh")},
}


def rule_for(node: Node, *, is_coarse: bool) -> Rule:
    """`is_coarse` says that eager mode rounds the product to 16 bits."""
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
        least = "f64" if dtype == "f64" else "bool"
        number = partial(apply, "a constant", lambda x: promote(x, at_least=least)[0])
        return lambda traced: number(node.args[-1]).astype(dtype)
    if len(tensors) < len(node.all_input_nodes):
        raise Refusal("it takes a symbolic number")
    if node.target is CAST:
        _check_cast(type_name(node.args[0]), dtype)
        return lambda traced: traced(node.args[0]).astype(dtype)
    if op in _ARITHMETIC and not is_float(dtype) and dtype != "i32":
        raise Refusal(f"{dtype} wraps around, and a kernel computes integers in i32")
    function = _ARITHMETIC.get(op) or _LOGIC[op]
    if is_coarse and _may_approximate(node):
        function = _APPROXIMATIONS.get(op, function)
    if op in _COMPARISONS:
        function = _in_common_type(function, node)
    # Like Inductor, a kernel does not round between ops unless it is asked to.
    is_kept_wide = dtype in HALF_TYPES and not config.emulate_precision_casts

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        result = function(*map_arg(node.args, traced), **map_arg(node.kwargs, traced))
        return result if is_kept_wide and is_float(result.dtype) else result.astype(dtype)

    return evaluate


def is_constant(node: Node) -> bool:
    is_filled = node.target in (aten.full.default, aten.scalar_tensor.default)
    return is_filled and not isinstance(node.args[-1], Node)


def _check_cast(source: str, dtype: str) -> None:
    is_integral = not is_float(source) and not is_float(dtype) and "bool" not in (source, dtype)
    if is_integral and not is_exact(DTYPES[source], DTYPES[dtype]):
        raise Refusal(f"a cast from {source} to {dtype} wraps around, and a kernel's saturates")


def _may_approximate(node: Node) -> bool:
    """Where the GPU's approximate instructions lose less than rounding to 16 bits does."""
    origin = getattr(node.meta.get("original_aten"), "overloadpacket", None)
    return origin in _ACTIVATIONS or (packet(node) is aten.tanh and type_name(node) in HALF_TYPES)


def _in_common_type(compare: Function, node: Node) -> Function:
    """Rounding decides a comparison: in bf16, 0.1 equals the number that is nearest to it."""
    dtype = dtype_of(torch.result_type(*map_arg(node.args, nodes.example))).name
    if dtype not in HALF_TYPES:
        return compare
    return lambda *sides: compare(
        *(apply("+", arithmetic.positive, x).astype(dtype) for x in sides)
    )
