"""Writes names, text, bytes and a description's expressions in C."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Callable

from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Expression

_OPERATORS = {
    ast.Add: "gemmc_add",
    ast.Sub: "gemmc_subtract",
    ast.Mult: "gemmc_multiply",
    ast.FloorDiv: "gemmc_floordiv",
    ast.Mod: "gemmc_modulo",
}
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_WORDS_PER_LINE = 8


def identifier(name: str) -> str:
    """The end of a C identifier. It is as safe in a comment."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def string(text: str) -> str:
    """A question mark is escaped too, as two of them start a trigraph."""

    def spell(byte: int) -> str:
        is_plain = 32 <= byte < 127 and byte not in b'"\\?'
        return chr(byte) if is_plain else {9: r"\t", 10: r"\n"}.get(byte, f"\\{byte:03o}")

    return f'"{"".join(map(spell, text.encode(errors="replace")))}"'


def words(data: bytes) -> str:
    """The elements of a `uint64_t` array, which also aligns them as the driver wants."""
    numbers = [hex(int.from_bytes(data[i : i + 8], "little")) for i in range(0, len(data), 8)]
    starts = range(0, len(numbers), _WORDS_PER_LINE)
    return "\n".join(f"  {','.join(numbers[i : i + _WORDS_PER_LINE])}," for i in starts)


def value_named(name: str) -> str:
    """Where `gemmc_call` keeps a name that a variant's expressions may use."""
    if match := re.fullmatch(r"arg(\d+)(?:_([a-z]+)(\d*))?", name):
        position, field, axis = match.groups()
        return f"call->arg[{position}].{field or 'number'}" + (f"[{axis}]" if axis else "")
    return f"call->{name}"


def expression(text: Expression, name_in_c: Callable[[str], str] = value_named) -> str:
    """An `int64_t` with the same value. One that would overflow, or divide by 0, fails `call`."""

    def translate(node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return name_in_c(name)
            case ast.Constant(int(number)) if number < 2**63:
                return f"INT64_C({int(number)})"
            case ast.BinOp(left, operator, right) if type(operator) in _BITWISE:
                return f"({translate(left)} {_BITWISE[type(operator)]} {translate(right)})"
            case ast.BinOp(left, operator, right):
                return f"{_OPERATORS[type(operator)]}(call, {translate(left)}, {translate(right)})"
            case ast.UnaryOp(ast.USub(), operand):
                return f"gemmc_subtract(call, 0, {translate(operand)})"
            case ast.UnaryOp(ast.Not(), operand):
                return f"(int64_t)!{translate(operand)}"
            case ast.BoolOp(ast.And(), operands):
                return functools.reduce("({} ? {} : 0)".format, map(translate, operands))
            case ast.BoolOp(ast.Or(), operands):
                inwards = map(translate, reversed(operands))
                return functools.reduce("({1} ? {1} : {0})".format, inwards)
            case ast.Compare(first, operators, others):
                pairs = itertools.pairwise(map(translate, [first, *others]))
                signs = (_COMPARISONS[type(operator)] for operator in operators)
                tests = (f"{a} {sign} {b}" for (a, b), sign in zip(pairs, signs, strict=True))
                return f"(int64_t)({' && '.join(tests)})"
            case ast.IfExp(test, then, otherwise):
                return f"({translate(test)} ? {translate(then)} : {translate(otherwise)})"
            case ast.Call(ast.Name("ceildiv" | "power" as name), [a, b]):
                return f"gemmc_{name}(call, {translate(a)}, {translate(b)})"
            case ast.Call(ast.Name("min" | "max" | "meet" as name), operands):
                return functools.reduce(
                    f"gemmc_{name}({{}}, {{}})".format, map(translate, operands)
                )
        raise Error(f"a C header cannot hold {ast.unparse(node)}: its integers are below 2^63")

    return translate(ast.parse(text.strip(), mode="eval").body)
