"""The derivative of each elementwise op that tracing records.

A rule takes `d`, the derivative of some value by the op's result, then that result and the
operands. It gives that value's derivative by each operand, or None for zero. Where an op has a
kink, the rules choose as PyTorch does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gemmc.dialect.rules.graph import CONSTANT, CONVERT, GUARD
from gemmc.frontend.autodiff.tape import Tape, value_of
from gemmc.frontend.tracing.arithmetic import float_op
from gemmc.frontend.tracing.functions import cos, exp, log, round, sin, where
from gemmc.frontend.tracing.promotion import known
from gemmc.frontend.tracing.tracer import Tracer

Partials = Sequence[Tracer | None]

_LN_2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)


def _power(d: Tracer, y: Tracer, a: Tracer, b: Tracer) -> Partials:
    by_base = where(b == 0, 0, b * a ** (b - 1))
    return d * by_base, d * where((a == 0) & (b >= 0), 0, y * log(a))


def _extremum(d: Tracer, y: Tracer, a: Tracer, b: Tracer) -> Partials:
    """Equal operands share the derivative, but a constant takes it all, so that relu' is 0 at 0."""
    is_maximum = value_of(y).node.op == "arith.maximumf"

    def by(own: Tracer, other: Tracer) -> Tracer:
        at_tie = 0 if value_of(other).node.op == CONSTANT else where(own == other, d * 0.5, 0)
        return where(own <= other if is_maximum else own >= other, at_tie, d)

    return by(a, b), by(b, a)


def _erfc(d: Tracer, y: Tracer, x: Tracer) -> Partials:
    """It is as exact as the function itself was asked to be."""
    exponent = value_of(x * x * (-1 / _LN_2))
    bell = Tracer(float_op("math.exp2", exponent, flags=str(value_of(y).node.detail)), "")
    return (d * (bell * -_ERF_SLOPE),)


DERIVATIVES: dict[str, Callable[..., Partials]] = {
    **dict.fromkeys(("arith.extf", "arith.truncf", CONVERT, GUARD), lambda d, y, x: (d,)),
    "arith.addf": lambda d, y, a, b: (d, d),
    "arith.subf": lambda d, y, a, b: (d, -d),
    "arith.mulf": lambda d, y, a, b: (d * b, d * a),
    "arith.divf": lambda d, y, a, b: (d / b, -d * y / b),
    "arith.remf": lambda d, y, a, b: (d, d * round((y - a) / b)),
    "arith.negf": lambda d, y, x: (-d,),
    "arith.maximumf": _extremum,
    "arith.minimumf": _extremum,
    "arith.select": lambda d, y, test, a, b: (None, where(test, d, 0), where(test, 0, d)),
    "math.absf": lambda d, y, x: (where(x > 0, d, where(x < 0, -d, 0)),),
    "math.copysign": lambda d, y, a, b: (where((a < 0) == (y < 0), d, -d), None),
    "math.cos": lambda d, y, x: (-d * sin(x),),
    "math.erf": lambda d, y, x: (d * (exp(-x * x) * _ERF_SLOPE),),
    "math.erfc": _erfc,
    "math.exp": lambda d, y, x: (d * y,),
    "math.exp2": lambda d, y, x: (d * (y * _LN_2),),
    "math.log": lambda d, y, x: (d / x,),
    "math.powf": _power,
    "math.roundeven": lambda d, y, x: (None,),
    "math.rsqrt": lambda d, y, x: (d * (y * y * y * -0.5),),
    "math.sin": lambda d, y, x: (d * cos(x),),
    "math.sqrt": lambda d, y, x: (d * 0.5 / y,),
    "math.tanh": lambda d, y, x: (d * (1 - y * y),),
}
# Each may drop an operand, whose derivative is then zero even beside an infinity.
SELECTIONS = ("arith.maximumf", "arith.minimumf", "arith.select")


def partials(
    tape: Tape, d: Tracer, y: Tracer, read: Callable[[Tracer], Tracer]
) -> list[tuple[Tracer, Tracer]]:
    """Each value that `y` is made from, with the derivative by it. A rule gets what is `read`."""
    node, operands = tape.node(y), tape.operands(y)
    if node.op == "arith.divf" and (exponent := _logistic_exponent(tape, operands[1])) is not None:
        # Op by op, an exponential that overflows would give zero times infinity.
        share = Tracer(float_op(node.op, 1, value_of(operands[1]), flags=str(node.detail)), "")
        x, slope = _without_constant_factor(tape, exponent)
        return [(operands[0], d * share), (x, d * (y * ((share - 1) * (slope * _LN_2))))]
    pairs = zip(operands, DERIVATIVES[node.op](d, y, *map(read, operands)), strict=True)
    return [(x, partial) for x, partial in pairs if partial is not None]


def _without_constant_factor(tape: Tape, x: Tracer) -> tuple[Tracer, float]:
    """Floats do not associate, so no later pass could join that factor with another constant."""
    if tape.node(x).op == "arith.mulf":
        rest, factor = tape.operands(x)
        if (number := known(value_of(factor))) is not None:
            return rest, number
    return x, 1


def _logistic_exponent(tape: Tape, denominator: Tracer) -> Tracer | None:
    """The `e` of `exp2(e) + 1`, which is how sigmoid and its kin are traced."""
    if tape.node(denominator).op != "arith.addf":
        return None
    power, one = tape.operands(denominator)
    is_logistic = tape.node(power).op == "math.exp2" and known(value_of(one)) == 1
    return tape.operands(power)[0] if is_logistic else None
