"""The docs' tables of ops, from the classes that declare them."""

import inspect
import re

import gemmc.dialect.context  # noqa: F401 (Importing it declares every op.)
from gemmc.dialect.ir.definition import OPERAND_FIELDS, REQUIRED, Attribute, Body, Op, Result


def _value(field):
    words = f"as `{field.same_as.name}`" if field.same_as else field.constraint.words
    prefix = {"optional ": "optionally ", "variadic ": "any number, each "}
    return f"`{field.name}`: {prefix.get(field.variadicity, '')}{words}"


def _attribute(field):
    words = field.words.replace("an array<i64: ...>", "an `array<i64: ...>`")
    if field.default is REQUIRED:
        return f"`{field.name}`: {words}"
    default = list(field.default) if isinstance(field.default, tuple) else field.default
    absent = "optional" if default in (None, []) else f"by default {str(default).lower()}"
    return f"`{field.name}`: {words}; {absent}"


def _region(field):
    return f"region `{field.name}({', '.join(field.arguments)})`"


def _row(op):
    summary = " ".join(inspect.getdoc(op).split("\n\n")[0].split())
    cells = [
        [f"`{op.OPERATION_NAME}`"],
        [re.sub(r":$", ".", summary)],
        [*map(_value, op.fields_of(OPERAND_FIELDS)), *map(_region, op.fields_of(Body))],
        map(_attribute, op.fields_of(Attribute)),
        map(_value, op.fields_of(Result)),
    ]
    return ["<br>".join(cell).replace("|", "\\|") for cell in cells]


def ops_of(*modules):
    """The ops that those files of dialect/ops declare, in their order. By default, all ops."""
    by_module = {}
    for op in Op.registry.values():
        by_module.setdefault(op.__module__.rpartition(".")[2], []).append(op)
    return [op for module in modules or sorted(by_module) for op in by_module[module]]


def table(ops):
    """A Markdown table with a row for each class of `ops`."""
    rows = [["Op", "What it is", "Operands", "Attributes", "Results"], ["---"] * 5, *map(_row, ops)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table(ops_of()))
