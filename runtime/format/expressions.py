"""Checks and compiles the integer expressions of a kernel's description.

They come from files, so only whitelisted syntax ever reaches Python's compiler: no attribute,
subscript, string or power, and no call but to the `FUNCTIONS`.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import CodeType
from typing import Any

from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Expression

Values = dict[str, Any]

MAX_LENGTH = 4096
MAX_DEPTH = 100


def _power(base: int, exponent: int) -> int:
    """Exact within 64 bits. Beyond them it grows no further, so a file cannot make it slow."""
    base, exponent = min(max(base, -(2**64)), 2**64), max(exponent, 0)
    result: int = base ** min(exponent, 64 + exponent % 2)
    return result


FUNCTIONS: Mapping[str, Any] = {
    "min": min,
    "max": max,
    "ceildiv": lambda a, b: -(-a // b),
    "power": _power,
}

_GLOBALS = {"__builtins__": {}, **FUNCTIONS}
_PREFERS: Mapping[str, ast.cmpop] = {"min": ast.Lt(), "max": ast.Gt()}
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_CHARACTERS = re.compile(r"[\w +\-*/%&|^<>=!(),]*", re.ASCII)
_SYNTAX = (
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
    *(ast.BitAnd, ast.BitOr, ast.BitXor),
    *(ast.UnaryOp, ast.USub, ast.Not, ast.BoolOp, ast.And, ast.Or),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


class Expressions:
    """Several expressions over the `known` names, compiled once and evaluated together."""

    def __init__(self, texts: Sequence[Expression], known: Collection[str]) -> None:
        self._texts = texts
        trees = [_parse(text, known) for text in texts]
        whole = ast.Tuple(trees, ast.Load(), lineno=1, col_offset=0)
        self._code = compile(ast.Expression(whole), "<kernel description>", "eval")

    def __call__(self, values: Values) -> tuple[int, ...]:
        try:
            results: tuple[int, ...] = eval(self._code, _GLOBALS, values)
        except ZeroDivisionError:
            dividing = ", ".join(text for text in self._texts if re.search("[/%]|ceildiv", text))
            raise Error(f"the kernel's description divides by zero in: {dividing}") from None
        return results


def renamed(text: Expression, names: Mapping[str, str]) -> Expression:
    """Checks an expression, and gives it with other text for each name."""
    tree = _parse(text, names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return ast.unparse(tree)


def substituted(text: Expression, values: Mapping[str, Expression]) -> Expression:
    """An expression of our own, with others in place of some of its names."""
    spliced = _NAME.sub(lambda name: f"({values[name[0]]})" if name[0] in values else name[0], text)
    return ast.unparse(ast.parse(spliced, mode="eval"))


def evaluate(source: str, values: Values) -> Any:
    """The value of `source`, which is made of what `renamed` returns, and of our own text."""
    try:
        return eval(_compiled(source), _GLOBALS, values)
    except ZeroDivisionError:
        raise Error(f"the kernel's description divides by zero in: {source}") from None


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> CodeType:
    return compile(source, "<kernel description>", "eval")


def inlined(source: str) -> str:
    """The same with operators in place of calls, which take Python several times as long."""
    if FUNCTIONS.keys().isdisjoint(names_in(source)):
        return source
    return ast.unparse(_Inliner().visit(ast.parse(source, mode="eval")))


def python_source(text: Expression, names: Mapping[str, str]) -> str:
    """The checked expression as plain Python in parentheses, with other text for each name."""
    return f"({inlined(renamed(text, names))})"


def function_of(parameters: Sequence[str], source: str, **scope: Any) -> Callable[..., Any]:
    """`source` is made of what `python_source` returns, and of our own text."""
    function: Callable[..., Any] = eval(
        f"lambda {', '.join(parameters)}: {source}", _GLOBALS | scope
    )
    return function


class _Inliner(ast.NodeTransformer):
    def __init__(self) -> None:
        self._locals = (f"_held{number}" for number in itertools.count())

    def visit_Call(self, node: ast.Call) -> ast.expr:
        arguments = [self.visit(argument) for argument in node.args]
        name = ast.unparse(node.func)
        if name == "ceildiv":
            negated = ast.UnaryOp(ast.USub(), arguments[0])
            return ast.UnaryOp(ast.USub(), ast.BinOp(negated, ast.FloorDiv(), arguments[1]))
        if len(arguments) > 2 or name not in _PREFERS:
            return ast.Call(node.func, arguments, [])
        held = [ast.Name(next(self._locals)) for _ in arguments]
        first, second = map(ast.NamedExpr, held, arguments)
        return ast.IfExp(ast.Compare(first, [_PREFERS[name]], [second]), *held)


def names_in(text: Expression) -> list[str]:
    """The words of a checked expression, in order of first use."""
    return list(dict.fromkeys(_NAME.findall(text)))


def _parse(text: Expression, known: Collection[str]) -> ast.expr:
    try:
        if len(text) > MAX_LENGTH:
            raise SyntaxError(f"it is longer than {MAX_LENGTH} characters")
        if not _CHARACTERS.fullmatch(text):
            raise SyntaxError("it has characters that integer arithmetic does not use")
        if re.search(r"\b[0-9]+[A-Za-z_]", text):
            raise SyntaxError("a constant must be written in decimal digits")
        tree = ast.parse(text.strip(), mode="eval").body
        _check(tree, known, MAX_DEPTH)
    except SyntaxError as error:
        raise Error(f"bad expression {text[:80]!r}: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise Error(f"bad expression {text[:80]!r}: it nests deeper than {MAX_DEPTH}") from None
    return tree


def _check(node: ast.AST, known: Collection[str], depth_left: int) -> None:
    if depth_left == 0:
        raise RecursionError
    children: Sequence[ast.AST] = ()
    if isinstance(node, ast.Name):
        if node.id not in known:
            raise SyntaxError(f"{node.id} is not an integer that it may name")
    elif isinstance(node, ast.Constant):
        if not isinstance(node.value, int) or node.value >= 2**64:
            raise SyntaxError("a constant must be an integer below 2^64")
    elif isinstance(node, ast.Call):
        name = node.func.id if isinstance(node.func, ast.Name) else None
        count_fits = len(node.args) == 2 or (len(node.args) > 2 and name in _PREFERS)
        if name not in FUNCTIONS or node.keywords or not count_fits:
            raise SyntaxError(
                "the only calls are min(a, b, ...), max(a, b, ...), ceildiv(a, b) and power(a, b)"
            )
        children = node.args
    elif isinstance(node, _SYNTAX):
        children = list(ast.iter_child_nodes(node))
    else:
        raise SyntaxError(f"{type(node).__name__} is not allowed")
    for child in children:
        _check(child, known, depth_left - 1)
