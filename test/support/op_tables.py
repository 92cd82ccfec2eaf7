"""The docs' tables of ops, from the classes that declare them."""

import inspect
import re

from support.tools import ROOT, with_table

import gemmc.dialect.context  # noqa: F401 (Importing it declares every op.)
from gemmc.dialect.ir.definition import OPERAND_FIELDS, Attribute, Op
from gemmc.dialect.verify.function import PROBLEM_OPS

DOCS = ROOT / "docs"
COMMAND = "PYTHONPATH=test .venv/bin/python -m support.op_tables"
_MARKS = {"optional ": "?", "variadic ": "..."}


def _name(op):
    return f"`{op.OPERATION_NAME}`"


def _call(op):
    fields = op.fields_of(OPERAND_FIELDS)
    operands = (each.name + _MARKS.get(each.variadicity, "") for each in fields)
    return f"`{op.OPERATION_NAME}({', '.join(operands)})`"


def _attributes(op):
    return ", ".join(f"`{each.name}`" for each in op.fields_of(Attribute))


def _meaning(op):
    summary = " ".join(inspect.getdoc(op).split("\n\n")[0].split())
    return re.sub(r":$", ".", summary).replace("|", "\\|")


def table(ops, **columns):
    """A Markdown table with a row for each class of `ops`. Those of one file stand together."""
    ordered = sorted(ops, key=lambda op: op.__module__)
    cells = ([column(op) for column in columns.values()] for op in ordered)
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *cells])


def regenerated():
    """The text of each page that has such a table, with today's."""
    internal = [op for op in Op.registry.values() if op not in PROBLEM_OPS]
    tables = {
        "reference/dialect.md": table(
            PROBLEM_OPS, Op=_call, Attributes=_attributes, Meaning=_meaning
        ),
        "internals/ops.md": table(internal, Op=_name, Meaning=_meaning),
    }
    return {DOCS / name: with_table(DOCS / name, COMMAND, rows) for name, rows in tables.items()}


if __name__ == "__main__":
    for page, text in regenerated().items():
        page.write_text(text)
