"""A kernel that ours is timed beside."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

Call = Callable[[], Any]


class Peer(NamedTuple):
    """`run` returns its result. `expected` gives the answer of a peer that does other work."""

    name: str
    run: Call
    expected: Call | None = None
    # If it fails or is wrong, that is reported and the other peers go on.
    is_optional: bool = False


@functools.cache
def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def optional(name: str, prepare: Callable[[], Call]) -> Peer:
    """It prepares its arrays at its first call, so that this too may fail."""
    prepared = functools.cache(prepare)
    return Peer(name, lambda: prepared()(), is_optional=True)
