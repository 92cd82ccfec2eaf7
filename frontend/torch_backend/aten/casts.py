"""Casts that give what eager mode's do, where a jitted function's would saturate.

A value that does not fit is treated differently by each device and each version of PyTorch. So
this asks eager mode, on the device in question.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from gemmc.dialect.ir.casts import is_exact
from gemmc.frontend.torch_backend.aten.nodes import CAST, Refusal, aten, example, packet, type_name
from gemmc.frontend.tracing import functions
from gemmc.frontend.tracing.graph import Value, record
from gemmc.frontend.tracing.promotion import cast, constant, is_float
from gemmc.frontend.tracing.tracer import apply
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, WIDE_FLOATS

HALF_TYPES = ("f16", "bf16")
# Each keeps its operand's order, so the ends of a range give those of the next.
_MONOTONIC = (aten.clamp_min, aten.clamp_max, aten.relu, aten.round, CAST.overloadpacket)


def converter(source: Node, dtype: str) -> Callable[[Any], Any]:
    """Casts the traced value of `source`, which may come in its computing type."""
    held, device = computing_type(type_name(source)), example(source).device
    if "bool" in (held, dtype) or dtype == "f64":
        return lambda x: x.astype(dtype)
    if not is_float(dtype):
        return _to_integer(source, dtype) if is_float(held) else partial(_wrapped, dtype=dtype)

    def to_float(x: Any) -> Any:
        # Eager mode reaches every narrower float through f32, and so may round twice.
        return x.astype("f32").astype(dtype)

    if dtype not in FP8_TYPES or _fits(source, dtype) or _saturates(dtype, device):
        return to_float
    limit = DTYPES[dtype].overflow
    if DTYPES[dtype].beyond == "nan":
        limit = float(np.nextafter(np.float32(limit), np.float32(np.inf)))
    return lambda x: apply("a cast", _next_code_where, to_float(x), abs(x.astype("f32")) >= limit)


def held_in(number: float, dtype: str) -> Any:
    """A Python number as eager mode holds it in this type: 0.1 rounds, and 128 is -128 in i8."""
    source = "i64" if isinstance(number, int) and number < 2**63 else "f64"
    return _eager_cast([number], source, dtype, "cpu")[0]


def number_in(number: float, dtype: str) -> Any:
    """The same as a traced value, of the type's computing type."""
    return apply("a constant", lambda: constant(held_in(number, dtype), computing_type(dtype)))


def computing_type(dtype: str) -> str:
    return dtype if dtype in ("f64", "bool") else "f32" if is_float(dtype) else "i32"


def _wrapped(x: Any, dtype: str) -> Any:
    """Keeps an integer's low bits."""
    if x.dtype == dtype or is_exact(DTYPES[x.dtype], DTYPES[dtype]):
        return x.astype(dtype)
    x, spare = x.astype("i32"), 32 - DTYPES[dtype].bits
    return (x & 0xFF if dtype == "u8" else x << spare >> spare).astype(dtype)


def _to_integer(source: Node, dtype: str) -> Callable[[Any], Any]:
    """Eager mode keeps the low bits of an i32, or for u8 of an i64. Past those, devices differ."""
    held, device = computing_type(type_name(source)), example(source).device
    probes = [70001, -70001, 2.0**32, -(2.0**32), math.inf, -math.inf, math.nan]
    *near, above, below, highest, lowest, at_nan = _eager_cast(probes, held, dtype, device)
    if _fits(source, dtype) and at_nan == 0:
        return lambda x: x.astype(dtype)
    # An f32 past i32 is a multiple of 256, so u8 needs no i64 for it.
    if near != _eager_cast(probes[:2], "i64", dtype, "cpu") or (held, dtype) == ("f64", "u8"):
        raise Refusal(f"a kernel would wrap it to {dtype} unlike eager mode; clamp it first")
    # Each has a test, what eager mode gives there, and what the rows before it would.
    exceptions: list[tuple[Callable[[Any], Any], int, int]] = [
        (lambda x: x >= 2.0**31, above, 2**31 - 1),
        (lambda x: x >= 2.0**63, highest, above),
        (lambda x: x < -(2.0**31), below, -(2**31)),
        (lambda x: x < -(2.0**63), lowest, below),
        (lambda x: x != x, at_nan, 0),
    ]

    def convert(x: Any) -> Any:
        whole = x.astype("i32")
        for applies, wanted, found in exceptions:
            if (wanted - found) % 2 ** DTYPES[dtype].bits:
                whole = functions.where(applies(x), wanted, whole)
        return _wrapped(whole, dtype)

    return convert


def _saturates(dtype: str, device: Any) -> bool:
    return math.isfinite(*_eager_cast([math.inf], "f32", dtype, device))


def _next_code_where(x: Value, condition: Value) -> Value:
    """After the greatest value comes infinity, or NaN in a type that has none."""
    code = record("arith.addi", "i8", record("arith.bitcast", "i8", x), cast(condition, "i8"))
    return record("arith.bitcast", x.dtype, code)


def _fits(node: Node, dtype: str) -> bool:
    """Whether clamps keep a value in the type's range, as quantisation's do. It may be NaN."""
    low, high = DTYPES[dtype].finite_range
    with _disable_current_modes():
        least, greatest = _range(node).tolist()
    return bool(low <= least and greatest <= high)


def _range(node: Node) -> Any:
    if packet(node) in _MONOTONIC and len(node.all_input_nodes) == 1:
        source, *others = node.args
        if {type_name(node), type_name(source)} <= {*WIDE_FLOATS}:
            return node.target(_range(source), *others, **node.kwargs)
    dtype = example(node).dtype if type_name(node) in WIDE_FLOATS else torch.float32
    return torch.tensor([-math.inf, math.inf], device="cpu").to(dtype)


def _eager_cast(values: Sequence[float], source: str, dtype: str, device: Any) -> list[Any]:
    with _disable_current_modes():
        tensor = torch.tensor(values, dtype=DTYPES[source].torch, device=device)
        return list(tensor.to(DTYPES[dtype].torch).tolist())
