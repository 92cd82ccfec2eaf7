"""Lets the shape rules of jitted functions, which are written for integers, take symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_or_false


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method and its reflection."""
    return (
        lambda a, b: hashable(function(a.size, plain(b))),
        lambda a, b: hashable(function(plain(b), a.size)),
    )


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    return lambda a, b: guard_or_false(function(a.size, plain(b)))


class _Extent:
    """A `SymInt` cannot be hashed, nor compared if it depends on data. This is then unequal."""

    def __init__(self, size: Any) -> None:
        self.size = size

    def __hash__(self) -> int:
        # Two symbols may be equal, so a set must compare them.
        return 0

    def __repr__(self) -> str:
        return str(self.size)

    def __neg__(self) -> Any:
        return hashable(-self.size)

    def __bool__(self) -> bool:
        return bool(guard_or_false(self.size != 0))

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __eq__ = _comparison(operator.eq)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def hashable(size: Any) -> Any:
    return size if isinstance(size, int) else _Extent(size)


def plain(extent: Any) -> Any:
    return extent.size if isinstance(extent, _Extent) else extent
