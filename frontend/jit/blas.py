"""`gemmc.gemm`: BLAS's call, as a jitted function."""

from __future__ import annotations

from typing import Any

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.calls import listed
from gemmc.frontend.jit.function import jit
from gemmc.frontend.tracing.functions import where
from gemmc.frontend.tracing.promotion import is_float
from gemmc.frontend.tracing.tracer import Tracer, as_number, element_type, named_type
from gemmc.runtime.arrays import is_array, view_of
from gemmc.runtime.dtypes import DTYPES


def _gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any, out_dtype: str | None) -> Any:
    return linear_combination(a @ b, c, alpha, beta, out_dtype or _default_type(a.dtype, b.dtype))


def linear_combination(product: Any, c: Any, alpha: Any, beta: Any, dtype: str) -> Any:
    """BLAS's epilogue, on traced values. An `alpha` of False or True needs no multiplication."""
    is_whole = not any(is_float(x.dtype) for x in (alpha, beta) if isinstance(x, Tracer))
    working = _working_type(product.dtype, "bool" if c is None else c.dtype, dtype, is_whole)
    result = product.astype(working)
    if not isinstance(alpha, bool):
        result = alpha * result
    addend = 0 if c is None else beta * c.astype(working)
    if alpha is False:
        # The product lends only its shape, since zero times a NaN or an infinity is NaN.
        result = where(False, result, addend)
    elif c is not None:
        result = result + addend
    if working == "i64" and c is not None and c.dtype == "i64":
        result = _saturated(result, alpha * product.astype("f64") + beta * c.astype("f64"))
    return (round(result) if _is_integer(dtype) else result).astype(dtype)


def _saturated(wrapped: Any, estimate: Any) -> Any:
    """An i64 that has wrapped is 2^64 or more from its estimate in f64."""
    limit = where(estimate < 0, -(2**63), 2**63 - 1)
    return where(abs(estimate - wrapped) < 2.0**63, wrapped, limit)


def _working_type(product: str, addend: str, result: str, factors_are_whole: bool) -> str:
    """The cheapest type that loses no digit of the result."""
    types = (product, addend, result)
    if factors_are_whole and not any(map(is_float, types)):
        return "i64"
    needs_digits = _is_integer(result) and (product == "i32" or DTYPES[result].bits >= 32)
    return "f64" if needs_digits or "f64" in types else "f32"


def _is_integer(dtype: str) -> bool:
    return DTYPES[dtype].kind in ("signed", "unsigned")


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
    beta: float | None = None,
    out_dtype: object = None,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`alpha * (a @ b) + beta * c`. What a factor of 0 multiplies has no effect, even a NaN.

    The result has `out`'s type or `a`'s by default: but bf16 for fp8, and i32 for integers. An
    integer result is rounded to nearest, and saturates.
    """
    if beta is None and c is not None:
        raise error_here("c needs a beta; pass beta=1 to add it, or beta=0 to ignore it")
    alpha, beta = _factor("alpha", alpha), 0.0 if beta is None else _factor("beta", beta)
    if (c is not None or beta != 0) and not is_array(c):
        raise error_here(f"with beta={beta:g}, c must be an array; found {type(c).__name__}")
    for name, operand in (("a", a), ("b", b)):
        if not is_array(operand):
            raise error_here(
                f"{name} must be a PyTorch tensor or a NumPy array, found {type(operand).__name__}"
            )
    if out_dtype is None and out is not None:
        out_dtype = next((_type_of(x) for x in listed(out) or () if is_array(x)), None)
    dtype = None if out_dtype is None else element_type(out_dtype)
    if not (dtype and is_float(dtype)) and not any(is_float(_type_of(x)) for x in (a, b)):
        alpha, beta = _integral(alpha, beta, a)
    if beta == 0:
        if c is not None:
            _check_unread(_shape_of(c), _shape_of(a), _shape_of(b))
        return _jitted(a, b, None, alpha or False, None, dtype, out=out, stream=stream)
    return _jitted(a, b, c, alpha or False, beta, dtype, out=out, stream=stream)


def _type_of(array: Any) -> str:
    """An array's own attributes are quicker than a view, and `torch.compile` can trace them."""
    return named_type(array.dtype) if hasattr(array, "dtype") else view_of(array).dtype


def _shape_of(array: Any) -> tuple[int, ...]:
    return tuple(array.shape) if hasattr(array, "shape") else view_of(array).shape


def _check_unread(c: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]) -> None:
    """A `c` of a shape that could not be added is a mistake whatever `beta` is."""
    sides = (*a[-2:-1], *b[1:][-1:])
    for found, wanted in zip(reversed(c), reversed(sides), strict=False):
        if found != wanted and 1 not in (found, wanted):
            raise error_here(
                f"c has shape {c}, which does not broadcast with a product of shapes {a} and {b}"
            )


def _integral(alpha: float, beta: float, a: Any) -> tuple[float, float]:
    """Ints where those are the same numbers, and only an i64 `c` could take the sum out of i64."""
    largest_sum = 2**16 * max([1, *_shape_of(a)[-1:]])
    fits = abs(alpha) * largest_sum < 2**62 and abs(beta) <= 2**29
    if not (fits and alpha.is_integer() and beta.is_integer()):
        return alpha, beta
    return True if alpha == 1 else int(alpha), int(beta)


def _factor(name: str, value: object) -> float:
    number = as_number(value)
    if number is None:
        raise error_here(f"{name} must be a real number, found {type(value).__name__}")
    return float(number)
