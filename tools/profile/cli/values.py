"""Reads the values of flags: numbers, lists, ranges, random draws, words and distributions."""

from __future__ import annotations

import difflib
import functools
import math
import random
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

import numpy as np

from gemmc.dialect.ir.casts import Array, convert, narrow
from gemmc.runtime.dtypes import DType
from gemmc.runtime.errors import Error

T = TypeVar("T")

MAX_PROBLEMS = 100_000
MAX_INTEGER = 2**31 - 1
BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}

# Drawing is slow, so a larger tensor repeats these many draws. A prime keeps its rows distinct.
_POOL = 1_048_573
_MAX_SCALE = 60
_PARAMETERS = {
    "uniform": {"min": -4.0, "max": 4.0},
    "gaussian": {"mean": 0.0, "stddev": 1.0},
    "sequential": {"start": 0.0, "delta": 1.0},
    "identity": {},
}


class NoKernel(Error):
    """Valid arguments that no kernel satisfies. The rest of a sweep goes on."""


@functools.cache
def warn(message: str) -> None:
    """Once, however many problems of a sweep meet it."""
    print(f"gemm-profile: warning: {message}", file=sys.stderr)


def suggestion(word: str, known: Iterable[str]) -> str:
    names = list(known)
    # Swapped letters are the commonest slip, and fool a measure of common runs.
    anagrams = [name for name in names if sorted(name) == sorted(word)]
    close = anagrams or difflib.get_close_matches(word, names, n=1)
    return f"; did you mean {close[0]}?" if close else "."


def lookup(word: str, table: Mapping[str, T], what: str) -> T:
    key = word.strip().lower()
    if key not in table:
        raise Error(
            f"unknown {what} '{word}'{suggestion(key, table)} The choices are {', '.join(table)}"
        )
    return table[key]


def one_of(*words: str, **synonyms: str) -> Callable[[str], str]:
    return functools.partial(lookup, table={word: word for word in words} | synonyms, what="value")


def boolean(text: str) -> bool:
    return lookup(text, BOOLEANS, "truth value")


def integer(text: str, least: int = 0) -> int:
    """It may be written as a float, as NumPy and spreadsheets write it: 16.0, or 1.6e+01."""
    word = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", word):
        raise Error(f"expected a whole number; got '{text}', whose point may mark thousands")
    is_number = re.fullmatch(r"\+?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?", word)
    if not is_number or not least <= (number := Decimal(word)) <= MAX_INTEGER or number % 1:
        raise Error(f"expected a whole number from {least} to {MAX_INTEGER}; got '{text}'")
    if is_number[1] and int(number.as_tuple().exponent) > 0:
        warn(f"{word} is read as {int(number)}, but may have lost digits when it was written")
    return int(number)


def positive(text: str) -> int:
    return integer(text, 1)


def real(text: str, least: float = -math.inf) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or number < least:
        bound = f" of at least {least:g}" * math.isfinite(least)
        raise Error(f"expected a finite number{bound}; got '{text}'")
    return number


def non_negative(text: str) -> float:
    return real(text, 0)


def items(text: str) -> list[str]:
    found = [item.strip() for item in text.split(",") if item.strip()]
    if not found:
        raise Error("the list is empty")
    return found


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item) for item in items(text)]


def integers(text: str, least: int = 1, seed: str = "") -> list[int]:
    """A list of numbers, `first:last[:step]` and `rand[lg2]:min:max:count[:multiple]`."""
    if grouped := re.search(r"\b[1-9]\d{0,2},0\d\d\b", text):
        raise Error(f"a comma makes a list, so write {grouped[0]} without one")
    generator = random.Random(seed)
    found: list[int] = []
    for item in items(text):
        kind, *rest = item.lower().split(":")
        if kind in ("rand", "randlg2"):
            found += _draws(item, rest, least, generator, logarithmic=kind == "randlg2")
        else:
            found += _range(item, least)
        check_count(len(found))
    return found


def check_count(problems: int) -> None:
    if problems > MAX_PROBLEMS:
        raise Error(f"the sweep has {problems:,} problems, and the limit is {MAX_PROBLEMS:,}")


def _range(item: str, least: int) -> range:
    parts = item.split(":")
    if len(parts) > 3:
        raise Error(f"a range is first:last[:step]; got '{item}'")
    first, last = integer(parts[0], least), integer(parts[:2][-1], least)
    if last < first:
        raise Error(f"the range '{item}' is empty, as it ends before it starts")
    found = range(first, last + 1, positive(parts[2]) if parts[2:] else 1)
    check_count(len(found))
    return found


def _draws(
    item: str, parts: list[str], least: int, generator: random.Random, logarithmic: bool
) -> list[int]:
    if len(parts) not in (3, 4):
        raise Error(f"a random draw is rand:min:max:count[:multiple], or randlg2; got '{item}'")
    count, multiple = positive(parts[2]), positive(parts[3]) if parts[3:] else 1
    check_count(count)
    low = -(-max(integer(parts[0]), least) // multiple)
    high = integer(parts[1]) // multiple
    if high < low:
        raise Error(f"'{item}' has no multiple of {multiple} between its bounds")
    if not logarithmic:
        return [generator.randint(low, high) * multiple for _ in range(count)]
    bounds = math.log2(max(low, 1)), math.log2(high + 1)
    return [min(int(2 ** generator.uniform(*bounds)), high) * multiple for _ in range(count)]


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
