"""Errors that name the line of the user's function that caused them."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

from gemmc.runtime.errors import Error


class Site(NamedTuple):
    file: str
    line: int


class MissingAttributeError(Error, AttributeError):
    """Also an `AttributeError`, so that `hasattr` keeps working."""


def current_site() -> Site | None:
    """The innermost line on the stack that is not ours.

    Code that we trace on the user's behalf has none: its trace outlives the line that called it.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "gemmc.frontend.tracing.trace":
            break
        if module.partition(".")[0] != "gemmc":
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def error_at(site: Site | None, message: str) -> Error:
    """Without a site, names the line that made the call."""
    return Error(_located(site or current_site(), message))


def error_here(message: str) -> Error:
    return error_at(None, message)


def missing_attribute(message: str) -> MissingAttributeError:
    return MissingAttributeError(_located(current_site(), message))


def _located(site: Site | None, message: str) -> str:
    return f"{site.file}:{site.line}: {message}" if site else message
