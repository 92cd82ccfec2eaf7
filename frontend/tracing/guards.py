"""What a kernel assumes of the Python integers that it is called with.

Python's integers never wrap, and NumPy refuses one that an array's type cannot hold. A kernel
cannot raise an error, so the host repeats the arithmetic among them, exactly, before it launches.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gemmc.dialect.rules.graph import GUARD, Node
from gemmc.frontend.tracing.graph import Value, record
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption, Expression
from gemmc.runtime.format.expressions import Expressions, names_in

# Each operation on integers, by its name and its number of operands.
_FORMULAS = {
    **{
        (symbol, 2): f"{{}} {symbol} {{}}"
        for symbol in ("+", "-", "*", "&", "|", "^", "<", "<=", ">", ">=", "==", "!=")
    },
    ("//", 2): "{1} and {0} // {1}",
    ("%", 2): "{1} and {0} % {1}",
    ("**", 2): "power({}, {})",
    ("<<", 2): "{0} and {0} * power(2, {1})",
    (">>", 2): "{} // power(2, min({}, 62))",
    ("+", 1): "{}",
    ("-", 1): "-{}",
    ("~", 1): "-1 - {}",
    ("not", 1): "not {}",
    ("abs", 1): "max({0}, -{0})",
    ("round", 1): "{}",
    ("relu", 2): "max({}, {})",
    ("maximum", 2): "max({}, {})",
    ("minimum", 2): "min({}, {})",
    ("where", 3): "({0} and {1}) + (not {0} and {2})",
}


def with_formula(name: str, value: Value, operands: Sequence[Value | float]) -> Value:
    """An operation's result. An integer that the host cannot follow is an i64, as NumPy's are."""
    is_bool, terms = value.dtype == "bool", list(map(_term, operands))
    text = _FORMULAS.get(("not" if is_bool and name == "~" else name, len(terms)))
    if not (text and all(terms) and _is_expression(formula := f"({text.format(*terms)})")):
        return value._replace(formula="") if is_bool else value.strong()
    value = value._replace(formula=formula)
    if name in ("**", "<<", ">>"):
        value = not_negative(terms[1], value)
    return value if is_bool else within(value, value)


def _term(operand: Value | float) -> Expression:
    """An operand's formula: empty for a float, and for what is made from one."""
    if isinstance(operand, Value):
        return operand.formula
    return str(int(operand)) if isinstance(operand, int) else ""


def within(number: Value, result: Value) -> Value:
    """`result`, for the calls in which its type holds `number`."""
    claim = f"a Python integer fits in {result.dtype}, its type there"
    return _guarded(result, _fits(number.formula, result.dtype), claim)


def _fits(formula: Expression, dtype: str) -> Expression:
    low, high = DTYPES[dtype].finite_range
    return f"{low + 1} - 1 <= {formula} <= {high}"  # C has no constant for the least i64.


def not_negative(count: Expression, result: Value) -> Value:
    """`result`, for the calls in which an exponent or a shift is 0 or more."""
    return _guarded(result, f"0 <= {count}", "an integer's exponent or shift is not negative")


def assumptions(nodes: Iterable[Node], positions: Sequence[int]) -> tuple[Assumption, ...]:
    """The guard of a kernel whose parameters are the function's arguments at `positions`."""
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
    """Whether the longest and deepest condition on it keeps within the limits of an expression."""
    try:
        Expressions([f"not not not {_fits(formula, 'i64')}"], names_in(formula))
    except Error:
        return False
    return True
