"""`gemmc.gemm`: BLAS's call, as a jitted function."""

from __future__ import annotations

from typing import Any

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit import jit
from gemmc.frontend.promotion import is_float
from gemmc.frontend.tracer import as_number, element_type, named_type
from gemmc.runtime.arrays import is_array
from gemmc.runtime.dtypes import DTYPES


def _gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any, out_dtype: str | None) -> Any:
    result = alpha * (a @ b)
    if c is not None:
        result = result + beta * c
    return result.astype(out_dtype or _default_type(a.dtype, b.dtype))


def _default_type(a: str, b: str) -> str:
    floats = [name for name in (a, b) if is_float(name)]
    if not floats:
        return "i32"
    return floats[0] if DTYPES[floats[0]].bits > 8 else "bf16"


_gemm.__name__ = "gemm"
_jitted = jit(_gemm)


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: float = 1,
    beta: float = 0,
    out_dtype: object = None,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`alpha * (a @ b) + beta * c`. With `beta == 0`, `c` is not read.

    The result has `a`'s type by default: but bf16 for fp8, and i32 for integers.
    """
    alpha, beta = _factor("alpha", alpha), _factor("beta", beta)
    if not is_array(c) and (c is not None or beta != 0):
        raise error_here(f"with beta={beta:g}, c must be an array; found {type(c).__name__}")
    for name, operand in (("a", a), ("b", b)):
        if not is_array(operand):
            raise error_here(
                f"{name} must be a PyTorch tensor or a NumPy array, found {type(operand).__name__}"
            )
    dtype = None if out_dtype is None else element_type(out_dtype)
    if not (dtype and is_float(dtype)) and not any(is_float(named_type(x.dtype)) for x in (a, b)):
        alpha, beta = _integral(alpha), _integral(beta)
    if beta == 0:
        if c is not None:
            _check_unread(c, a, b)
        return _jitted(a, b, None, alpha, None, dtype, out=out, stream=stream)
    return _jitted(a, b, c, alpha, beta, dtype, out=out, stream=stream)


def _check_unread(c: Any, a: Any, b: Any) -> None:
    """A `c` that could not be added is a mistake whatever `beta` is."""
    sides = (*a.shape[-2:-1], *b.shape[1:][-1:])
    for found, wanted in zip(reversed(c.shape), reversed(sides), strict=False):
        if found != wanted and 1 not in (found, wanted):
            raise error_here(
                f"c has shape {tuple(c.shape)}, which does not broadcast with a product of "
                f"shapes {tuple(a.shape)} and {tuple(b.shape)}"
            )


def _integral(factor: float) -> float:
    """An int where that is the same number, so that a sum of integers stays exact."""
    return int(factor) if factor.is_integer() and abs(factor) < 2**31 else factor


def _factor(name: str, value: object) -> float:
    number = as_number(value)
    if number is None:
        raise error_here(f"{name} must be a real number, found {type(value).__name__}")
    return float(number)
