"""Keeps a jitted method's bound forms. Each object has its own, since `self` steers the trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gemmc.runtime.support.bounded_cache import BoundedCache

Bound = TypeVar("Bound")

_ATTRIBUTE = "_gemmc_methods"
_MAX_HELD_OBJECTS = 256


class _Kept:
    """An attribute that holds an object's bound methods, so that they are freed with it."""

    def __init__(self, instance: object = None) -> None:
        self.instance = instance
        self.methods: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


class Methods(Generic[Bound]):
    def __init__(self) -> None:
        # For classes and objects with slots, which take no attribute. Each is held, and so its id.
        self._others: BoundedCache[_Kept] = BoundedCache(_MAX_HELD_OBJECTS)

    def bound(self, instance: object, bind: Callable[[object], Bound]) -> Bound:
        attributes = getattr(instance, "__dict__", None)
        if isinstance(attributes, dict):
            kept = attributes.get(_ATTRIBUTE)
            if kept is None or kept.instance is not instance:  # A copy has its original's.
                kept = attributes[_ATTRIBUTE] = _Kept(instance)
        else:
            kept = self._others.get(id(instance)) or self._others.put(id(instance), _Kept(instance))
        method: Bound | None = kept.methods.get(self)
        if method is None:
            method = kept.methods[self] = bind(instance)
        return method
