"""`gemmc.gemm`: BLAS's call, as a jitted function."""

from __future__ import annotations

from typing import Any

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit import jit
from gemmc.frontend.tracer import as_number, element_type
from gemmc.runtime.arrays import is_array


def _gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any, out_dtype: str | None) -> Any:
    result = alpha * (a @ b)
    if c is not None:
        result = result + beta * c
    return result.astype(out_dtype or a.dtype)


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
    """`alpha * (a @ b) + beta * c`, in `a`'s type by default. With `beta == 0`, `c` is not read."""
    alpha, beta = _factor("alpha", alpha), _factor("beta", beta)
    if not is_array(c) and (c is not None or beta != 0):
        raise error_here(f"with beta={beta:g}, c must be an array; found {type(c).__name__}")
    for name, operand in (("a", a), ("b", b)):
        if not is_array(operand):
            raise error_here(
                f"{name} must be a PyTorch tensor or a NumPy array, found {type(operand).__name__}"
            )
    dtype = None if out_dtype is None else element_type(out_dtype)
    if beta == 0:
        return _jitted(a, b, None, alpha, None, dtype, out=out, stream=stream)
    return _jitted(a, b, c, alpha, beta, dtype, out=out, stream=stream)


def _factor(name: str, value: object) -> float:
    number = as_number(value)
    if number is None:
        raise error_here(f"{name} must be a real number, found {type(value).__name__}")
    return float(number)
