"""How a rule refuses: with fields, which each front end words as its users would write them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any

from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error


@dataclass(frozen=True)
class Terms(Formatter):
    """One front end's words. A template asks for them as `{x:type}`, `{x:op}` or `{terms.whole}`.

    The defaults are the dialect's. A type that `types` lacks goes by our own name for it.
    """

    types: Mapping[str, str]
    ops: Mapping[str, str]
    other_op: str = "'{}'"
    # Between an option and its value, and as the size of a block that is a whole axis.
    equals: str = " = "
    whole: str = "-1"
    # What to write instead of each mistake.
    widen: str = "pass one of them as a matrix of that shape"
    line_up: str = "broadcast them over the same axes first"
    repack: str = "pack it along K and say so in gemm.packed_axis, or store it transposed"
    per_batch: str = "a value of each batch, or of each group along K, takes 'gemm.broadcast'"
    per_group: str = "'gemm.per_group'"

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "type":
            names = [value] if isinstance(value, str) else value
            return ", ".join(self.types.get(name, name) for name in names) or "no type"
        if format_spec == "op":
            return self.ops.get(value) or self.other_op.format(value)
        if format_spec == "shape":
            return f"({', '.join(label.spell(is_exact=True) for label in value)})"
        if format_spec == "choice":
            return " or ".join(f'"{each}"' for each in value)
        if format_spec == "list":
            return ", ".join(map(str, value))
        return format(value, format_spec)


DIALECT_TERMS = Terms({name: dtype.mlir for name, dtype in DTYPES.items()}, {})


class Violation(Error):
    """A broken rule. `fields` hold what was found and what is legal, and `node` is to blame.

    In the template, `{op}` stands for that node's op.
    """

    def __init__(self, template: str, node: int | None = None, /, **fields: Any) -> None:
        super().__init__(template)
        self.template = template
        self.node = node
        self.fields = fields

    def worded(self, terms: Terms, op: str | None = None) -> str:
        subject = terms.format_field(op, "op") if op else "it"
        return terms.format(self.template, terms=terms, op=subject, **self.fields)

    def __str__(self) -> str:
        return self.worded(DIALECT_TERMS)
