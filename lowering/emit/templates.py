"""Fills in a program's launch parameters. This needs no MLIR, so a cached template can serve.

A *template* is a program whose expressions still name those fields of the config.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

from gemmc.dialect.plan.config import LAUNCH_PARAMETERS, Config
from gemmc.runtime.format.description import Program

_FIELD = rf"\b({'|'.join(LAUNCH_PARAMETERS)})\b"
_EXPRESSIONS = ("guard", "launches", "workspace_bytes", "definitions")


def instantiate(template: Program, config: Config) -> Program:
    """The program for a config that differs from the template's only in launch parameters."""
    values = config.to_dict()
    numbered = partial(re.sub, _FIELD, lambda field: str(values[field[1]]))
    restated = partial(re.sub, rf"{_FIELD} = \d+", lambda field: f"{field[1]} = {values[field[1]]}")
    (variant,) = template.variants
    filled = {name: _rewritten(getattr(variant, name), numbered) for name in _EXPRESSIONS}
    return replace(
        template,
        mlir=re.sub(r"gemm\.config = \{[^}]*", lambda found: restated(found[0]), template.mlir),
        variants=(replace(variant, config=values, **filled),),
    )


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, tuple):
        return tuple(_rewritten(item, rewrite) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in fields(value))
        return replace(value, **{name: _rewritten(getattr(value, name), rewrite) for name in names})
    return value
