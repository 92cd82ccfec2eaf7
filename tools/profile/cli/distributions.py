"""`--dist`: what the tensors are filled with."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gemmc.dialect.ir.casts import Array, convert, narrow
from gemmc.runtime.dtypes import DType
from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli.values import items, lookup, real

# Drawing is slow, so a larger tensor repeats these many draws. A prime keeps its rows distinct.
_POOL = 1_048_573
_MAX_SCALE = 60
_PARAMETERS = {
    "uniform": {"min": -4.0, "max": 4.0},
    "gaussian": {"mean": 0.0, "stddev": 1.0},
    "sequential": {"start": 0.0, "delta": 1.0},
    "identity": {},
}


@dataclass(frozen=True)
class Distribution:
    """`parameters` are the kind's own two. `scale` keeps so many bits of fraction, or all."""

    kind: str
    parameters: tuple[float, ...] = ()
    scale: int = -1

    def fill(self, generator: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
        """Elements of `dtype`, or for a packed type the bits of each in a byte of its own."""
        count = math.prod(shape)
        if self.kind == "identity":
            numbers = np.eye(shape[-2], shape[-1]).ravel()
        elif self.kind == "sequential":
            numbers = self.parameters[0] + self.parameters[1] * np.arange(count)
        else:
            draw = generator.uniform if self.kind == "uniform" else generator.normal
            numbers = draw(self.parameters[0], self.parameters[1], min(count, _POOL))
        if self.scale >= 0:
            numbers = np.trunc(numbers * 2.0**self.scale) / 2.0**self.scale
        return np.resize(_encoded(numbers, dtype), shape)


def _encoded(numbers: Array, dtype: DType) -> Array:
    if dtype.kind != "float":
        numbers = np.rint(numbers)
    if not dtype.packed:
        with np.errstate(all="ignore"):
            return narrow(convert(numbers, dtype), dtype)
    if dtype.kind == "float":
        from ml_dtypes import float4_e2m1fn

        return numbers.astype(float4_e2m1fn).view(np.uint8)
    low = -(2 ** (dtype.bits - 1)) if dtype.kind == "signed" else 0
    mask = 2**dtype.bits - 1
    codes: Array = numbers.clip(low, low + mask).astype(np.int8).view(np.uint8) & mask
    return codes


def parse_distribution(text: str) -> Distribution:
    kind, *entries = items(text.lower())
    settings = lookup(kind, _PARAMETERS, "distribution") | {"scale": -1.0}
    for entry in entries:
        key, _, value = entry.partition(":")
        lookup(key, settings, f"parameter of {kind}")
        settings[key.strip()] = real(value)
    *parameters, scale = settings.values()
    if settings.get("stddev", 0) < 0 or not settings.get("max", 0) - settings.get("min", 0) >= 0:
        raise Error("min may not exceed max, and stddev may not be negative")
    if not scale.is_integer() or scale > _MAX_SCALE:
        raise Error(f"scale is a whole number of bits, at most {_MAX_SCALE}; got {scale:g}")
    return Distribution(kind, tuple(parameters), int(scale))
