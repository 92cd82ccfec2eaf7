"""Comparison and selection."""

from collections.abc import Callable

import numpy as np

from ..decoder import Decoder, handles
from ..floats import FORMATS
from ..lanes import Array, Lanes
from ..machine import Run, Warp
from ..symbols import INTEGER_TYPES, TYPES
from .floating import FLOAT_TYPES, float_values

_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_CLASSES: dict[str, Callable[[Array], Array]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    # The ISA counts zeros as normal.
    "normal": lambda a: np.isfinite(a) & ~_CLASSES["subnormal"](a),
    "subnormal": lambda a: (a != 0) & (np.abs(a) < np.finfo(a.dtype).tiny),
}


def _comparison(decoder: Decoder, type_: str) -> Callable[[Array, Array], Array]:
    compare = _COMPARISONS[decoder.require(*_COMPARISONS)]
    if type_ in INTEGER_TYPES:
        return compare
    values = float_values(type_, flush=bool(decoder.take("ftz")))
    return lambda a, b: compare(values(a), values(b))


@handles("setp")
def set_predicate(decoder: Decoder, opcode: str) -> Run:
    """In `p|q`, q is the complement of p, or for a pair type the result of the upper halves."""
    type_ = decoder.require(*INTEGER_TYPES, *FLOAT_TYPES)
    compare = _comparison(decoder, type_)
    combination = decoder.take(*_COMBINATIONS)
    destinations = decoder.items(decoder.operands[0])
    if len(destinations) == 1 and not combination:
        return decoder.elementwise(compare, type_, type_)
    writes = [decoder.destination(name) for name in destinations]
    a, b = (decoder.source(operand, type_) for operand in decoder.operands[1:3])
    other = decoder.source(decoder.operands[3] if combination else "1", "pred")
    combine = _COMBINATIONS[combination or "and"]

    def run(warp: Warp, lanes: Lanes) -> None:
        holds, c = compare(a(warp), b(warp)), other(warp)
        results = (holds[::2], holds[1::2]) if type_.endswith("x2") else (holds, ~holds)
        for write, result in zip(writes, results, strict=False):
            write(warp, lanes, combine(result, c))

    return run


@handles("set")
def set_value(decoder: Decoder, opcode: str) -> Run:
    result = decoder.require("u32", "s32", "f32")
    type_ = decoder.require(*INTEGER_TYPES, *(name for name in FLOAT_TYPES if name in FORMATS))
    compare = _comparison(decoder, type_)
    true = np.float32(1) if result == "f32" else np.int32(-1)
    return decoder.elementwise(lambda a, b: compare(a, b) * true, type_, type_)


@handles("selp")
def select(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*TYPES)
    condition = decoder.reader(decoder.operands[3], "pred")
    decoder.flow = lambda warp, inputs: np.maximum(
        np.where(condition(warp)[:, None], inputs[0], inputs[1]), inputs[2]
    )

    def apply(a: Array, b: Array, c: Array) -> Array:
        return np.where(c, a, b)

    return decoder.elementwise(apply, type_, type_, "pred")


@handles("testp")
def classify(decoder: Decoder, opcode: str) -> Run:
    return decoder.elementwise(_CLASSES[decoder.require(*_CLASSES)], decoder.require("f32", "f64"))
