"""What a kernel assumes of the Python integers that it is called with.

Python's integers never wrap, and NumPy refuses one that an array's type cannot hold. A kernel
cannot raise an error, so the host repeats the arithmetic among them, exactly, before it launches.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gemmc.frontend.graph import GUARD, Node, Value, record
from gemmc.runtime.description import Assumption, Expression
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.expressions import Expressions, names_in
from gemmc.runtime.scalars import finite_range


def _power(base: str, exponent: str) -> Expression:
    """Expressions have no `**`. Each of the exponent's low six bits gives a factor, or 1."""
    runs = (2**bit for bit in range(6))
    return " * ".join(f"({exponent} // {n} % 2 == 0 or {'*'.join([base] * n)})" for n in runs)


# Each operation on integers, by its name and its number of operands.
_FORMULAS = {
    **{
        (symbol, 2): f"{{0}} {symbol} {{1}}"
        for symbol in ("+", "-", "*", "&", "|", "^", "<", "<=", ">", ">=", "==", "!=")
    },
    ("//", 2): "{1} and {0} // {1}",
    ("%", 2): "{1} and {0} % {1}",
    ("**", 2): _power("{0}", "{1}"),
    ("<<", 2): "{0} * " + _power("2", "min({1}, 63)"),
    (">>", 2): "{0} // (" + _power("2", "min({1}, 62)") + ")",
    ("-", 1): "-{0}",
    ("~", 1): "-1 - {0}",
    ("abs", 1): "max({0}, -{0})",
    **dict.fromkeys([("+", 1), ("round", 1)], "{0}"),
    **dict.fromkeys([("maximum", 2), ("relu", 2)], "max({0}, {1})"),
    ("minimum", 2): "min({0}, {1})",
    ("where", 3): "({0} and {1}) + (not {0} and {2})",
}


def with_formula(name: str, value: Value, operands: Sequence[Value | float]) -> Value:
    """An operation's result, which is a Python integer or bool only if the host can follow it."""
    terms = [
        x.formula if isinstance(x, Value) else f"({int(x)})" * isinstance(x, int) for x in operands
    ]
    is_negation = (name, value.dtype) == ("~", "bool")
    template = "not {0}" if is_negation else _FORMULAS.get((name, len(terms)), "")
    formula = f"({template.format(*terms)})"
    if not all(terms) or not _is_expression(formula):
        return value.strong()
    value = value._replace(formula=formula)
    if name == "**":
        base, exponent = terms
        is_small = f"0 <= {exponent} and ({exponent} < 64 or -1 <= {base} <= 1)"
        value = _guarded(value, is_small, "a power of integers is an integer that fits in i64")
    elif name in ("<<", ">>"):
        value = _guarded(value, f"0 <= {terms[1]}", "a Python integer's shift is not negative")
    return value if value.dtype == "bool" else within(value, value)


def within(number: Value, result: Value) -> Value:
    """`result`, for the calls in which its type holds `number`."""
    low, high = finite_range(DTYPES[result.dtype])
    # C has no constant for the least i64.
    condition = f"{low + 1} - 1 <= {number.formula} <= {high}"
    return _guarded(result, condition, f"a Python integer fits in {result.dtype}, its type there")


def not_negative(exponent: Value) -> Value:
    claim = "an integer's exponent is not negative"
    return _guarded(exponent, f"0 <= {exponent.formula}", claim)


def assumptions(nodes: Iterable[Node], positions: Sequence[int]) -> tuple[Assumption, ...]:
    """Of a kernel whose parameters are the function's arguments at `positions`."""
    found = []
    for node in nodes:
        if node.op == GUARD:
            text = re.sub(
                r"arg(\d+)", lambda m: f"arg{positions.index(int(m[1]))}", str(node.detail)
            )
            found.append(Assumption(*text.split(": ")))
    return tuple(dict.fromkeys(found))


def _guarded(value: Value, condition: Expression, claim: str) -> Value:
    guarded = record(GUARD, value.dtype, value, detail=f"{condition}: {claim}")
    return value._replace(number=guarded.number, node=guarded.node)


def _is_expression(formula: Expression) -> bool:
    """Whether a condition on it keeps within the limits on length and depth."""
    try:
        Expressions([f"----({formula} + {formula} + {formula})"], names_in(formula))
    except Error:
        return False
    return True
