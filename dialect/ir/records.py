"""Stores the runtime's descriptions in the IR, as dictionaries of builtin attributes."""

from __future__ import annotations

import dataclasses
from typing import Any

from gemmc.runtime.format import description

_RECORDS = {
    kind.__name__: kind
    for kind in vars(description).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def to_record(value: Any) -> Any:
    """A description becomes `{Kind = {field = ...}}`. Fields that are None are left out."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {type(value).__name__: {k: to_record(v) for k, v in fields.items() if v is not None}}
    if isinstance(value, tuple) and not (value and all(type(item) is int for item in value)):
        return [to_record(item) for item in value]
    return value


def from_record(record: Any) -> Any:
    if isinstance(record, list):
        return tuple(map(from_record, record))
    if not isinstance(record, dict):
        return record
    ((name, fields),) = record.items()
    kind = _RECORDS[name]
    return kind(**{f.name: from_record(fields.get(f.name)) for f in dataclasses.fields(kind)})
