"""Declares ops as Python classes, and generates their IRDL.

IRDL checks how many operands, results and regions an op has. The rest is in its `check` method.

    class Transpose(Op, name="gemm.transpose"):
        source = Operand()
        result = Result()
"""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeVar, cast

from mlir import ir
from mlir.dialects._ods_common import _cext

from gemmc.dialect.ir.attributes import from_attribute, to_attribute
from gemmc.dialect.ir.diagnostics import LocatedError

if TYPE_CHECKING:
    Value: TypeAlias = ir.Value[Any]
else:
    Value = ir.Value

T = TypeVar("T")
REQUIRED: Any = object()


class _Dialect(ir.Dialect):
    DIALECT_NAMESPACE = "gemm"


# The bindings ignore an op's class until a module named after its dialect can be imported.
sys.modules[f"{__package__}.gemm"] = types.ModuleType("gemm")
_cext.globals.append_dialect_search_prefix(__package__)
_cext.register_dialect(_Dialect)


class _Field:
    name: str
    position: int
    variadicity = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class Operand(_Field):
    def __get__(self, op: Op, owner: type) -> Value:
        return op.operation.operands[self.position]


class OptionalOperand(_Field):
    """An operand that may be left out, after all the others."""

    variadicity = "optional "

    def __get__(self, op: Op, owner: type) -> Value | None:
        operands = op.operation.operands
        return operands[self.position] if self.position < len(operands) else None


class Operands(_Field):
    """Any number of operands of one type, after all the others."""

    variadicity = "variadic "

    def __get__(self, op: Op, owner: type) -> list[Value]:
        return list(op.operation.operands)[self.position :]


_OPERANDS = (Operand, OptionalOperand, Operands)


class Result(_Field):
    def __get__(self, op: Op, owner: type) -> Value:
        return op.operation.results[self.position]


class Body(_Field):
    """A region of one block, which `gpu.yield` ends."""

    def __get__(self, op: Op, owner: type) -> ir.Block:
        return op.operation.regions[self.position].blocks[0]


class Attribute(_Field, Generic[T]):
    """A builtin attribute, read and written as a Python value of type `kind`."""

    def __init__(self, kind: type[T], default: T | None = REQUIRED) -> None:
        self.kind = kind
        self.default = default

    def __get__(self, op: Op, owner: type) -> T:
        attributes = op.operation.attributes
        given = self.name in attributes
        return cast(T, from_attribute(attributes[self.name]) if given else self.default)

    def __set__(self, op: Op, value: T) -> None:
        op.operation.attributes[self.name] = to_attribute(value)


class Op(ir.OpView):
    """An op of the `gemm` dialect. `isinstance` tells them apart while walking the IR."""

    OPERATION_NAME: ClassVar[str]
    fields: ClassVar[tuple[_Field, ...]]
    # Without side effects: the op may be erased when nothing uses it.
    pure: ClassVar[bool]
    registry: ClassVar[dict[str, type[Op]]] = {}

    def __init_subclass__(cls, name: str, pure: bool = True) -> None:
        cls.OPERATION_NAME = name
        cls.pure = pure
        own = (field for field in vars(cls).values() if isinstance(field, _Field))
        cls.fields = (*getattr(cls, "fields", ()), *own)
        for kind in (_OPERANDS, Result, Body):
            for position, field in enumerate(f for f in cls.fields if isinstance(f, kind)):
                field.position = position
        Op.registry[name] = cls
        _cext.register_operation(_Dialect)(cls)

    @classmethod
    def emit(
        cls: type[OpT], operands: Sequence[Value], results: Sequence[ir.Type] = (), **values: Any
    ) -> OpT:
        """Creates the op at the insertion point. Attributes that are None are left out."""
        attributes = {key: to_attribute(v) for key, v in values.items() if v is not None}
        regions = sum(isinstance(field, Body) for field in cls.fields)
        op: Any = ir.Operation.create(
            cls.OPERATION_NAME, list(results), list(operands), attributes, regions=regions
        )
        view: OpT = op.opview
        return view

    def check(self) -> None:
        """Raises `self.error(...)` if the op is invalid. Attributes have their declared types."""

    def error(self, message: str) -> LocatedError:
        return LocatedError(self.location, f"'{self.OPERATION_NAME}' {message}")

    def check_attributes(self) -> None:
        declared = {f.name: f for f in self.fields if isinstance(f, Attribute)}
        for name in self.operation.attributes:
            if name not in declared:
                known = ", ".join(declared) or "none"
                raise self.error(f"has no attribute '{name}'; its attributes: {known}")
        for name, field in declared.items():
            if name in self.operation.attributes:
                given = self.operation.attributes[name]
                if type(from_attribute(given)) is not field.kind:
                    raise self.error(f"needs {_SPELLINGS[field.kind]} for '{name}', not {given}")
            elif field.default is REQUIRED:
                raise self.error(f"needs the attribute '{name}', {_SPELLINGS[field.kind]}")


OpT = TypeVar("OpT", bound=Op)

_SPELLINGS: dict[type, str] = {
    int: "an integer",
    bool: "true or false",
    str: "a string",
    tuple: "an array<i64: ...>",
    list: "a [list]",
    dict: "a {dictionary}",
}


_TYPES_AND_ATTRIBUTES = """\
  irdl.type @pipeline
  irdl.attribute @regs {
    %digits = irdl.base "#builtin.dictionary"
    irdl.parameters(digits: %digits)
  }
  irdl.attribute @smem {
    %panels = irdl.base "#builtin.dictionary"
    irdl.parameters(panels: %panels)
  }
"""


def irdl_text() -> str:
    """The IRDL of every op declared so far. A stock `mlir-opt` takes it as `--irdl-file`."""
    ops = "".join(_irdl_of(Op.registry[name]) for name in sorted(Op.registry))
    return f"irdl.dialect @gemm {{\n{_TYPES_AND_ATTRIBUTES}{ops}}}\n"


def _irdl_of(op: type[Op]) -> str:
    lines = []
    for keyword, kind in (
        ("operands", _OPERANDS),
        ("results", Result),
        ("regions", Body),
    ):
        fields = [field for field in op.fields if isinstance(field, kind)]
        constraint = "irdl.region with size 1" if kind is Body else "irdl.any"
        lines += [f"%{field.name} = {constraint}" for field in fields]
        if fields:
            entries = (f"{f.name}: {f.variadicity}%{f.name}" for f in fields)
            lines.append(f"irdl.{keyword}({', '.join(entries)})")
    body = "".join(f"    {line}\n" for line in lines)
    return f"  irdl.operation @{op.OPERATION_NAME.removeprefix('gemm.')} {{\n{body}  }}\n"
