"""Converts between builtin attributes and Python values, the runtime's descriptions among them."""

from __future__ import annotations

import dataclasses
from typing import Any

from mlir import ir

from gemmc.runtime.format import description

_RECORDS = {
    kind.__name__: kind
    for kind in vars(description).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def to_attribute(value: Any) -> ir.Attribute:
    """A tuple of integers becomes `array<i64: ...>`, a list `[...]` and a dict `{...}`."""
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case str():
            return ir.StringAttr.get(value)
        case tuple():
            return ir.DenseI64ArrayAttr.get(list(value))
        case list():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
        case dict():
            return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    raise TypeError(f"no builtin attribute holds {value!r}")


def from_attribute(attribute: ir.Attribute) -> Any:
    """The inverse of `to_attribute`. An attribute of any other kind comes back as it is."""
    match attribute:
        case ir.IntegerAttr(type=ir.IntegerType(width=width)) if width > 64:
            return attribute  # Reading its value can abort the process.
        case ir.BoolAttr() | ir.IntegerAttr() | ir.StringAttr():
            try:
                return attribute.value
            except UnicodeDecodeError:
                return attribute
        case ir.DenseI64ArrayAttr() | ir.DenseI32ArrayAttr():
            return tuple(attribute)
        case ir.ArrayAttr():
            return [from_attribute(item) for item in attribute]
        case ir.DictAttr():
            entries = (attribute[index] for index in range(len(attribute)))
            return {entry.name: from_attribute(entry.attr) for entry in entries}
    return attribute


def read(op: ir.OpView | ir.Operation, name: str, default: Any = None) -> Any:
    return from_attribute(op.attributes[name]) if name in op.attributes else default


def write(op: ir.OpView | ir.Operation, name: str, value: Any) -> None:
    op.attributes[name] = to_attribute(value)


def argument_attributes(function: ir.OpView, which: str = "arg_attrs") -> list[dict[str, Any]]:
    """One dictionary per argument of a `func.func`; with `which="res_attrs"`, per result."""
    signature = ir.FunctionType(ir.TypeAttr(function.attributes["function_type"]).value)
    count = len(signature.inputs if which == "arg_attrs" else signature.results)
    entries: list[dict[str, Any]] = read(function, which, [{} for _ in range(count)])
    return entries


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
    absent = (f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING)
    return kind(**dict.fromkeys(absent) | {key: from_record(v) for key, v in fields.items()})
