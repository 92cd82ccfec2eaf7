"""Floating-point formats, and correct rounding to them.

An operation works in f64 and gives a value and the sign of what that value misses. That is enough
to round once, in any mode, to any format.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from .lanes import Array

Inexact = tuple[Array, Array | None]
"""The f64 nearest to a result, and its error (None: zero). Only the error's sign matters."""

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@dataclass(frozen=True)
class Format:
    """Values of f32 and f64 are carried as NumPy floats, and the others as their bits."""

    name: str
    precision: int
    min_exponent: int
    largest: float

    def decode(self, carried: Array) -> Array:
        if self.name in ("f32", "f64"):
            return carried.astype(np.float64)
        if self.name == "tf32":
            return (carried & 0xFFFFE000).view(np.float32).astype(np.float64)
        return _values(self.name).take(carried)

    def encode(self, value: Array, mode: str = "rn", error: Array | None = None) -> Array:
        if self.name == "f64":
            return value if error is None or mode == "rn" else _direct(value, error, mode)
        if error is not None:
            value = to_odd(value, error)
        if mode != "rn" or self.name not in ("f32", "f16"):
            value = self._round(value, mode)
        if self.name == "f32":
            return value.astype(np.float32)
        if self.name == "tf32":
            return value.astype(np.float32).view(np.uint32) & 0xFFFFE000  # Only NaN has more bits.
        if self.name == "f16":
            bits = value.astype(np.float16).view(np.uint16)
        elif self.name == "bf16":
            bits = (value.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        else:
            half = len(_values(self.name)) // 2
            codes = np.searchsorted(_values(self.name)[:half], np.abs(value))
            # NaN becomes the last positive code, which in e2m1 is the largest number.
            signed = np.where(np.isnan(value), half - 1, codes | np.signbit(value) * half)
            return signed.astype(np.uint8)
        bits[np.isnan(value)] = np.iinfo(bits.dtype).max >> 1
        return bits

    def flush(self, value: Array) -> Array:
        """Replaces subnormal values with zeros of their sign."""
        return np.where(np.abs(value) < 2.0**self.min_exponent, value * 0, value)

    def _round(self, value: Array, mode: str) -> Array:
        exponent = np.maximum(np.frexp(value)[1], self.min_exponent + 1) - self.precision
        rounded: Array = np.ldexp(TO_INTEGER[mode](np.ldexp(value, -exponent)), exponent)
        if mode in ("rn", "rna"):
            return rounded  # What is too large becomes infinite as it is narrowed.
        low = -np.inf if mode == "rm" else -self.largest
        high = np.inf if mode == "rp" else self.largest
        return np.where(np.isinf(value), value, np.clip(rounded, low, high))


FORMATS = {
    format_.name: format_
    for format_ in (
        Format("f64", 53, -1022, float(np.finfo(np.float64).max)),
        Format("f32", 24, -126, (2 - 2**-23) * 2.0**127),
        Format("tf32", 11, -126, (2 - 2**-10) * 2.0**127),
        Format("bf16", 8, -126, (2 - 2**-7) * 2.0**127),
        Format("f16", 11, -14, 65504.0),
        Format("e5m2", 3, -14, 57344.0),
        Format("e4m3", 4, -6, 448.0),
        Format("e2m1", 2, 0, 6.0),
        Format("ue8m0", 1, -127, 2.0**127),
    )
}


@cache
def _values(name: str) -> Array:
    """The value of every bit pattern of a narrow format."""
    codes = np.arange(1 << 16, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        if name == "bf16":
            return (codes << 16).view(np.float32).astype(np.float64)
        if name == "f16":
            return codes.astype(np.uint16).view(np.float16).astype(np.float64)
    if name == "e5m2":
        return _values("f16")[::256].copy()
    if name == "e2m1":
        positives = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return np.concatenate([positives, -positives])
    if name == "ue8m0":
        return np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan)
    exponent, fraction = np.divmod(np.arange(128), 8)
    positives = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    positives[-1] = np.nan
    return np.concatenate([positives, -positives])


def to_odd(value: Array, error: Array) -> Array:
    """Makes the last bit of an inexact value 1, so that rounding it again is harmless."""
    nudge = (np.abs(error) > 0) & (value.view(np.int64) & 1 == 0)
    if not np.count_nonzero(nudge):
        return value
    return np.where(nudge, np.nextafter(value, np.copysign(np.inf, error)), value)


def _direct(value: Array, error: Array, mode: str) -> Array:
    towards = -np.sign(value) if mode == "rz" else -1.0 if mode == "rm" else 1.0
    return np.where(np.sign(error) * towards > 0, np.nextafter(value, towards * np.inf), value)


def exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's two-sum."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def exact_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's product."""

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product = a * b
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return product, np.where(np.isfinite(error), error, 0.0)


def exact_fma(a: Array, b: Array, c: Array) -> Inexact:
    """Boldo and Melquiond's emulation of a fused multiply-add in f64."""
    product, product_error = exact_product(a, b)
    total, total_error = exact_sum(product, c)
    correction = to_odd(*exact_sum(total_error, product_error))
    value, error = exact_sum(total, correction)
    return np.where(np.abs(correction) > 0, value, total), error


def exact_quotient(a: Array, b: Array) -> Inexact:
    quotient = a / b
    product, error = exact_product(quotient, b)
    return quotient, (a - product - error) * np.sign(b)


def exact_root(a: Array) -> Inexact:
    root = np.sqrt(a)
    product, error = exact_product(root, root)
    return root, a - product - error
