"""Errors that point at a place in the user's program."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlir import ir

from gemmc.runtime.errors import Error

# The bindings define it at import time, so their stubs lack it.
MLIRError: Any = vars(ir)["MLIRError"]


class LocatedError(Error):
    """Prints as `file:line:col: error: message`. It holds no IR, so it outlives its context."""

    def __init__(self, location: ir.Location, message: str) -> None:
        self.position = position_of(location)
        self.message = message
        prefix = "{}:{}:{}: ".format(*self.position) if self.position else ""
        super().__init__(f"{prefix}error: {message}")


def position_of(location: ir.Location) -> tuple[str, int, int] | None:
    """The first file, line and column that a location holds."""
    if location.is_a_file():
        return location.filename, location.start_line, location.start_col
    if location.is_a_name():
        return position_of(location.child_loc)
    if location.is_a_callsite():
        return position_of(location.callee)
    if location.is_a_fused():
        return next(filter(None, map(position_of, location.locations)), None)
    return None


@contextmanager
def errors_at(location: ir.Location) -> Iterator[None]:
    """Gives a location to errors from code that knows nothing of the IR."""
    try:
        yield
    except LocatedError:
        raise
    except Error as error:
        raise LocatedError(location, str(error)) from None
