"""Errors that name the line of the user's function that caused them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from gemmc.dialect.rules import graph
from gemmc.dialect.rules.violations import Terms, Violation
from gemmc.runtime.errors import Error
from gemmc.runtime.format import aliases

PYTHON_TERMS = Terms(
    types={},
    ops={
        **dict.fromkeys((graph.MATMUL, graph.GROUPED_MATMUL), "the product"),
        **dict.fromkeys((graph.REDUCE, graph.POOL), "this reduction"),
        **dict.fromkeys((graph.SLICE, graph.SPLIT), "this slice"),
        graph.BROADCAST: "this broadcast",
        graph.DECOMPRESS: "a 2:4 sparse weight",
        graph.PER_GROUP: "per_group",
        graph.SCALE: "scale",
        graph.TAKE: "this index",
        aliases.RANGE: "this slice",
        aliases.REFOLD: "this reshape",
        aliases.CONCAT: "concatenate",
    },
    other_op="this operation",
    equals="=",
    whole="None",
    widen="broadcast one of them to that shape before the call",
    line_up="reduce with keepdims=True, or if they are meant to cross, return both values and "
    "combine them outside the function",
    repack="only K can be packed, so pack that one or transpose the operand, as in x @ w.T",
    per_batch="for groups along K, pass a value of shape [G, 1, N] and let it broadcast",
    per_group="gemmc.per_group",
)
_IN_GRADIENT = "while computing the gradient: "


class Site(NamedTuple):
    file: str
    line: int


class GradientSite(Site):
    """The line whose gradient a node of a backward program helps to compute."""


class MissingAttributeError(Error, AttributeError):
    """An error that is also an `AttributeError`, so that `hasattr` keeps working."""


def current_site() -> Site | None:
    """The innermost line on the stack that is not ours.

    Code that we trace on the user's behalf has none: its trace outlives the line that called it.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "gemmc.frontend.tracing.trace":
            break
        if module.partition(".")[0] not in ("gemmc", "contextlib"):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def error_at(site: Site | None, message: str) -> Error:
    """An error that names a site, or else the line that made the call."""
    return Error(_located(site or current_site(), message))


def error_here(message: str) -> Error:
    return error_at(None, message)


@contextmanager
def in_python_terms(nodes: Sequence[Any], sites: Sequence[Site | None]) -> Iterator[None]:
    """Words a rule's violation for a user of Python, at its node's site or else the current one.

    Each node has an `op`.
    """
    try:
        yield
    except Violation as violation:
        node = violation.node
        message = violation.worded(PYTHON_TERMS, None if node is None else nodes[node].op)
        raise error_at(None if node is None else sites[node], message) from None


@contextmanager
def in_gradient() -> Iterator[None]:
    """An error says that it concerns a backward program, even if it has no `GradientSite`."""
    try:
        yield
    except Error as error:
        if _IN_GRADIENT not in str(error):
            error.args = (f"{_IN_GRADIENT}{error}",)
        raise


def missing_attribute(message: str) -> MissingAttributeError:
    return MissingAttributeError(_located(current_site(), message))


def _located(site: Site | None, message: str) -> str:
    message = _IN_GRADIENT * isinstance(site, GradientSite) + message
    return f"{site.file}:{site.line}: {message}" if site else message
