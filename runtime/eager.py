"""Keeps `torch.compile` from tracing gemmc's own Python, without importing PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """Inside a compiled model, a call breaks the graph and runs as it does outside."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)
