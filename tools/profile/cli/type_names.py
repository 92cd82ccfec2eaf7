"""Element types and layouts, under CUTLASS's spellings and ours."""

from __future__ import annotations

import re
from typing import NamedTuple

from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, OPERAND, types_for
from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli.values import lookup, suggestion, warn

ANY = "*"
VOID = "void"
# An f32 array that the product may round.
TF32 = "tf32"
# Either of the 8-bit floats.
F8 = "f8"
ROW, COLUMN = "row", "column"

# In the order in which a default is sought.
_USUAL = ("bf16", "f16", *FP8_TYPES, "i8", "u8", "f32", TF32)
# CUTLASS has no type whose values are a table.
_STORED = [name for name in types_for(OPERAND) if not DTYPES[name].table]
OPERAND_TYPES = tuple(dict.fromkeys((*_USUAL, *_STORED)))
RESULT_TYPES = ("bf16", "f16", "f32", "f64", "i32", "u32", "i16", "u16", "i8", "u8", *FP8_TYPES)

_LAYOUTS = {ROW: ROW, "t": ROW, COLUMN: COLUMN, "col": COLUMN, "n": COLUMN, ANY: ANY}
_LACKING = {
    r"c(b?f|tf|s|u)\d+": "gemmc has no complex types",
    r"f?(e2m3|e3m2)|f6": "gemmc has no 6-bit floats",
    r"[su](2|64)|i64": "no product takes or gives integers of 2 or 64 bits",
    r"f?u?e8m0|f?ue4m3": "that is a type of scales, which no operand or result has",
}


def in_name(dtype: str) -> str:
    """As CUTLASS's kernel names spell it."""
    return re.sub("^i", "s", dtype)


def in_report(dtype: str) -> str:
    """As cutlass_profiler's flags and reports spell it."""
    return re.sub("^e", "fe", in_name(dtype))


SPELLINGS = {
    spelling: dtype
    for dtype in (*OPERAND_TYPES, *RESULT_TYPES, VOID)
    for spelling in (dtype, in_name(dtype), in_report(dtype))
} | {F8: F8, "f4": "e2m1"}
_SYNONYMS = {
    **{DTYPES[name].library_name: name for name in RESULT_TYPES},
    **{"fp8": F8, "fp16": "f16", "half": "f16", "fp32": "f32", "fp64": "f64", "int4": "i4"},
    **{ANY: ANY, "unknown": ANY},
}


class Tensor(NamedTuple):
    """As a filter, a part may be `ANY`, or None where it was left out."""

    dtype: str | None = None
    layout: str | None = None

    def __str__(self) -> str:
        return ":".join(filter(None, (in_report(self.dtype or ANY), self.layout)))


def stored_as(dtype: str) -> str:
    return "f32" if dtype == TF32 else dtype


def bits(dtype: str) -> int:
    return 0 if dtype == VOID else DTYPES[stored_as(dtype)].bits


def is_float(dtype: str) -> bool:
    return DTYPES[stored_as(dtype)].kind == "float"


def admits(wanted: str | None, value: str) -> bool:
    """Whether one part of a filter lets a type or a layout through."""
    return wanted in (None, ANY, value) or (wanted == F8 and value in FP8_TYPES)


def parse_type(text: str) -> str:
    word = text.strip().lower()
    if dtype := SPELLINGS.get(word) or _SYNONYMS.get(word):
        return dtype
    types = f"The types are {', '.join(SPELLINGS)}"
    for pattern, reason in _LACKING.items():
        if re.fullmatch(pattern, word):
            raise Error(f"'{text}' is not supported: {reason}. {types}")
    raise Error(f"unknown type '{text}'{suggestion(word, SPELLINGS)} {types}")


def parse_tensor(text: str) -> Tensor:
    dtype, _, rest = text.partition(":")
    layout, _, strides = rest.partition(":")
    if re.fullmatch(r"[nt]k\d+", layout.lower()):
        raise Error(f"the interleaved layout '{layout}' is not supported; use row or column")
    if re.fullmatch(r"nd?hwc|ncd?hw|nc\d+hw\d+|c\d+rsk\d+", layout.lower()):
        raise Error(f"'{layout}' is a layout of convolution, which gemmc lacks; use row or column")
    if strides:
        warn(f"the strides in '{text}' are not used: as in cutlass_profiler, tensors are dense")
    return Tensor(
        parse_type(dtype) if dtype else None, lookup(layout, _LAYOUTS, "layout") if layout else None
    )
