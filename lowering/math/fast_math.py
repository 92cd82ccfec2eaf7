"""f32 functions without a branch or a call, from PTX's approximate instructions and polynomials.

They run while a whole tile of accumulators is live, where libdevice's slow paths would spill.
Each bound holds over the whole range, subnormals included, given the PTX ISA's bounds for the
instructions. The `approximate_` forms flush subnormals to zero and serve ops marked `afn`.
Polynomials are minimax fits, and list their lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.scalar import Scalar

_LOG2_E = math.log2(math.e)
_LN_2 = math.log(2)
# ln 2 as the sum of two f32 numbers.
_LN_2_HIGH = float(np.float32(_LN_2))
_LN_2_LOW = _LN_2 - _LN_2_HIGH

# (atanh(s) / s - 1) / s^2 in s^2, for |s| <= 1/3.
_ATANH = (0.33333206, 0.20010869, 0.13999279, 0.14013556)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.75.
_TANH = (-0.3333307, 0.13326532, -0.053390767, 0.019665914, -0.004770179)
# erf(x) / x - 1 in x^2, for |x| <= 1.
_ERF = (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163)
# log2(erfc(x)) / x for 1 <= x <= 4, and for 0 <= x <= 5. Both keep falling past their range,
# so large arguments need no clamp.
_LOG_ERFC_TAIL = (
    *(-1.6283659, -0.91605085, -0.15371843, 0.034661975),
    *(-0.0054314923, 0.0005083668, -2.0396848e-05),
)
_LOG_ERFC = (
    *(-1.6279149, -0.9183137, -0.14901504, 0.029497834),
    *(-0.0022480192, -0.0005780383, 0.00016780155, -1.2829774e-05),
)
# erfc(x) exp(x^2) (x + 2) in (x - 2) / (x + 2), for 0 <= x <= 10.1, where erfc reaches 0.
_SCALED_ERFC = (
    *(1.0215827, -0.68716085, 0.2794714, -0.03643681, -0.02150232),
    *(0.006438539, 0.0030424998, -0.00073075277, -0.0005295649, -4.5344503e-05),
)


def divide(a: Scalar, b: Scalar) -> Scalar:
    """Within 1 ulp, and exact when the quotient is an f32: 6 / 3 must not truncate to 1.

    It is within 2 ulp where `a`, `b` or `1 / b` is subnormal or nearly so.
    """
    quotient = a.intrinsic("nvvm.div.full", b)
    return _corrected(quotient, (-b).fma(quotient, a), _reciprocal(b))


def sqrt(x: Scalar) -> Scalar:
    """Within 1 ulp, and exact when the root is an f32; within 2 ulp for x below 2^-102."""
    root = x.intrinsic("nvvm.sqrt.approx.f")
    return _corrected(root, (-root).fma(root, x), _reciprocal(root) * 0.5)


def rsqrt(x: Scalar) -> Scalar:
    """Within 2 ulp."""
    return x.intrinsic("nvvm.rsqrt.approx.f")


def exp2(x: Scalar) -> Scalar:
    """Within 3 ulp."""
    return x.intrinsic("nvvm.ex2.approx.f32")


def exp(x: Scalar) -> Scalar:
    """Within 4 ulp."""
    # The result is 0 or infinity by then, and the residual stays finite.
    x = x.apply("arith.maximumf", -110).apply("arith.minimumf", 110)
    power, residual = _split_exponent(x)
    return exp2(power) * (residual + 1)


def log(x: Scalar) -> Scalar:
    """Within 6 ulp."""
    return _log_near_one(x).where(_is_near_one(x), x.intrinsic("nvvm.lg2.approx.f") * _LN_2)


def log2(x: Scalar) -> Scalar:
    """Within 6 ulp."""
    return (_log_near_one(x) * _LOG2_E).where(_is_near_one(x), x.intrinsic("nvvm.lg2.approx.f"))


def tanh(x: Scalar) -> Scalar:
    """Within 3 ulp."""
    size, square = abs(x), x * x
    small = (_polynomial(square, _TANH) * square).fma(size, size)
    large = _reciprocal(approximate_exp2(size * (2 * _LOG2_E)) + 1).fma(-2, 1)
    return small.where(size.compare("olt", 0.75), large).with_sign_of(x)


def erf(x: Scalar) -> Scalar:
    """Within 3 ulp."""
    size = abs(x)
    small = _polynomial(x * x, _ERF).fma(size, size)
    large = 1 - approximate_exp2(_polynomial(size, _LOG_ERFC_TAIL) * size)
    return small.where(size.compare("olt", 1), large).with_sign_of(x)


def erfc(x: Scalar) -> Scalar:
    """Within 9 ulp."""
    size = abs(x).apply("arith.minimumf", 10.1)
    inverse = _reciprocal(size + 2)
    scaled = _polynomial((size - 2) * inverse, _SCALED_ERFC) * inverse
    # Rounding x^2 would cost up to 50 ulp of exp(-x^2), so what it loses joins the residual.
    square = size * size
    power, residual = _split_exponent(-square)
    residual = residual + (-size).fma(size, square)
    return _reflected(exp2(power) * scaled.fma(residual, scaled), x)


def approximate_divide(a: Scalar, b: Scalar) -> Scalar:
    """Within 3 ulp for 2^-126 <= |b| <= 2^126."""
    return a * _reciprocal(b)


def approximate_sqrt(x: Scalar) -> Scalar:
    """Within 2 ulp."""
    return x.intrinsic("nvvm.sqrt.approx.ftz.f")


def approximate_rsqrt(x: Scalar) -> Scalar:
    """Within 2 ulp."""
    return x.intrinsic("nvvm.rsqrt.approx.ftz.f")


def approximate_exp2(x: Scalar) -> Scalar:
    """Within 3 ulp."""
    return x.intrinsic("nvvm.ex2.approx.ftz.f32")


def approximate_exp(x: Scalar) -> Scalar:
    """Within 3 + 1.2 |x| ulp."""
    return approximate_exp2(x * _LOG2_E)


def approximate_log2(x: Scalar) -> Scalar:
    """Within 2^-22, or that fraction of a result above 1."""
    return x.intrinsic("nvvm.lg2.approx.ftz.f")


def approximate_log(x: Scalar) -> Scalar:
    """Within 2^-21, or that fraction of a result above 1."""
    return approximate_log2(x) * _LN_2


def approximate_tanh(x: Scalar) -> Scalar:
    """Within 2^-11 of the result's size."""
    return Scalar(inline_ptx.approximate_tanh(x.value), x.type)


def approximate_erfc(x: Scalar) -> Scalar:
    """Within 4e-7, and within 0.4% of the result for x <= 5."""
    return _reflected(_approximate_erfc_of_positive(abs(x)), x)


def approximate_erf(x: Scalar) -> Scalar:
    """Within 4e-7."""
    return (1 - _approximate_erfc_of_positive(abs(x))).with_sign_of(x)


def _approximate_erfc_of_positive(x: Scalar) -> Scalar:
    return approximate_exp2(_polynomial(x, _LOG_ERFC) * x)


def _reflected(erfc_of_size: Scalar, x: Scalar) -> Scalar:
    return (2 - erfc_of_size).where(x.compare("olt", 0), erfc_of_size)


def _reciprocal(x: Scalar) -> Scalar:
    return x.intrinsic("nvvm.rcp.approx.ftz.f")


def _corrected(estimate: Scalar, residual: Scalar, slope: Scalar) -> Scalar:
    """One Newton step. At zeros and infinities it fails, and the estimate is already right."""
    step = residual.fma(slope, estimate)
    return step.with_sign_of(estimate).where(abs(step).compare("olt", math.inf), estimate)


def _split_exponent(x: Scalar) -> tuple[Scalar, Scalar]:
    """`power` and a tiny `residual` such that exp(x) = 2^power * (1 + residual)."""
    power = x * _LOG2_E
    return power, power.fma(-_LN_2_LOW, power.fma(-_LN_2_HIGH, x))


def _is_near_one(x: Scalar) -> Scalar:
    """Between 1/2 and 2 the error of `lg2.approx` is absolute, while the result nears 0."""
    return abs(x - 1.25).compare("ole", 0.75)


def _log_near_one(x: Scalar) -> Scalar:
    # log(x) = 2 atanh(s) with s = m / (m + 2) and m = x - 1. Writing 2 s as m - m s leaves the
    # error of s in a small term only.
    m = x - 1
    s = m * _reciprocal(x + 1)
    square = s * s
    series = _polynomial(square, [2 * coefficient for coefficient in _ATANH])
    return s.fma(series.fma(square, -m), m)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total
