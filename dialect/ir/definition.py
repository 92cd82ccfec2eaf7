"""Declares ops as Python classes with typed fields, and generates their IRDL.

    class Clip(Op, name="gemm.clip"):
        source = Operand(GLOBAL)
        end = Operand(I32)
        dim = Attribute(int)
        result = Result(source)

What relates one field to another, beyond an equal type, is in the op's `check` method.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Constraint:
    """What a value must be, in words, in IRDL and in Python.

    IRDL sees only the kind of a builtin type, so `accepts` may be the stricter. `examine` then
    raises errors that say more than "it is not one".
    """

    words: str
    # Alternatives. MLIR aborts on loading several, unless each is an `irdl.is`.
    irdl: Sequence[str]
    accepts: Callable[[Value], bool]
    examine: Callable[[Op, Value, str], object] | None = None

    def check(self, op: Op, value: Value, role: str) -> None:
        if not self.accepts(value):
            raise op.error(f"needs {self.words} as {role}, not {value.type}")
        if self.examine:
            self.examine(op, value, role)


def one_of_types(words: str, *types: str) -> Constraint:
    return Constraint(words, [f"irdl.is {t}" for t in types], lambda v: str(v.type) in types)


ANY = Constraint("any type", ["irdl.any"], lambda _: True)
I1, I32 = one_of_types("i1", "i1"), one_of_types("i32", "i32")
IS_TENSOR, IS_MEMREF = ['irdl.base "!builtin.tensor"'], ['irdl.base "!builtin.memref"']

# For each Python type of attribute: its words and its IRDL.
_KINDS: dict[type, tuple[str, list[str]]] = {
    int: ("an integer", ['irdl.base "#builtin.integer"']),
    bool: ("true or false", ["irdl.is true", "irdl.is false"]),
    str: ("a string", ['irdl.base "#builtin.string"']),
    tuple: ("an array<i64: ...>", ['irdl.base "#builtin.dense_array"']),
    list: ("a [list]", ['irdl.base "#builtin.array"']),
    dict: ("a {dictionary}", ['irdl.base "#builtin.dictionary"']),
}
_ROLES = {"lhs": "left operand", "rhs": "right operand", "like": "'like'"}


class _Field:
    name: str
    position: int
    variadicity = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def check(self, op: Op) -> None:
        raise NotImplementedError


class ValueField(_Field):
    """An operand or a result. It has a constraint, or exactly the type of an earlier field."""

    def __init__(self, type_: Constraint | ValueField) -> None:
        self.same_as = type_ if isinstance(type_, ValueField) else None
        self.constraint: Constraint = type_.constraint if isinstance(type_, ValueField) else type_

    def values(self, op: Op) -> list[Value]:
        found = getattr(op, self.name)
        return found if isinstance(found, list) else [] if found is None else [found]

    def check(self, op: Op) -> None:
        role = f"its {_ROLES.get(self.name, self.name)}"
        models = self.same_as.values(op) if self.same_as else []
        for value in self.values(op):
            if not models:
                self.constraint.check(op, value, role)
            elif value.type != models[0].type:
                raise op.error(f"needs {models[0].type} as {role}, not {value.type}")


class Operand(ValueField):
    def __get__(self, op: Op, owner: type) -> Value:
        return op.operation.operands[self.position]


class OptionalOperand(ValueField):
    """An operand that may be left out, after all the others."""

    variadicity = "optional "

    def __get__(self, op: Op, owner: type) -> Value | None:
        operands = op.operation.operands
        return operands[self.position] if self.position < len(operands) else None


class Operands(ValueField):
    """Any number of operands of one type, after all the others."""

    variadicity = "variadic "

    def __get__(self, op: Op, owner: type) -> list[Value]:
        return list(op.operation.operands)[self.position :]


OPERAND_FIELDS = (Operand, OptionalOperand, Operands)


class Result(ValueField):
    def __get__(self, op: Op, owner: type) -> Value:
        return op.operation.results[self.position]


class Body(_Field):
    """A region of one block, which `gpu.yield` ends. `arguments` name the i32s that it takes."""

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments

    def __get__(self, op: Op, owner: type) -> ir.Block:
        return op.operation.regions[self.position].blocks[0]

    def check(self, op: Op) -> None:
        given = [str(argument.type) for argument in getattr(op, self.name).arguments]
        if given != ["i32"] * len(self.arguments):
            wanted = ", ".join(f"%{name}: i32" for name in self.arguments)
            raise op.error(f"needs the block arguments ({wanted}), not ({', '.join(given)})")


class Attribute(_Field, Generic[T]):
    """A builtin attribute, read and written as a Python value of type `kind`.

    `among` limits it to some strings, or to a range of integers.
    """

    def __init__(
        self, kind: type[T], default: T | None = REQUIRED, *, among: Sequence[T] = ()
    ) -> None:
        self.kind = kind
        self.default = default
        self.among = among

    def __get__(self, op: Op, owner: type) -> T:
        attributes = op.operation.attributes
        given = self.name in attributes
        return cast(T, from_attribute(attributes[self.name]) if given else self.default)

    def __set__(self, op: Op, value: T) -> None:
        op.operation.attributes[self.name] = to_attribute(value)

    @property
    def words(self) -> str:
        if isinstance(self.among, range):
            return f"from {self.among[0]} to {self.among[-1]}"
        return f"one of {', '.join(map(str, self.among))}" if self.among else _KINDS[self.kind][0]

    @property
    def irdl(self) -> list[str]:
        choices = [f'irdl.is "{choice}"' for choice in self.among] if self.kind is str else []
        return choices or _KINDS[self.kind][1]

    def check(self, op: Op) -> None:
        if self.name not in op.operation.attributes:
            if self.default is REQUIRED:
                raise op.error(f"needs the attribute '{self.name}', {self.words}")
        elif type(value := getattr(op, self.name)) is not self.kind:
            given = op.operation.attributes[self.name]
            raise op.error(f"needs {_KINDS[self.kind][0]} for '{self.name}', not {given}")
        elif self.among and value not in self.among:
            raise op.error(f"has {self.name} = {value!r}; it must be {self.words}")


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
        for kind in (OPERAND_FIELDS, Result, Body):
            for position, field in enumerate(cls.fields_of(kind)):
                field.position = position
        Op.registry[name] = cls
        _cext.register_operation(_Dialect)(cls)

    @classmethod
    def fields_of(cls, kind: type | tuple[type, ...]) -> list[Any]:
        return [field for field in cls.fields if isinstance(field, kind)]

    @classmethod
    def emit(
        cls: type[OpT], operands: Sequence[Value], results: Sequence[ir.Type] = (), **values: Any
    ) -> OpT:
        """Creates the op at the insertion point. Attributes that are None are left out."""
        attributes = {key: to_attribute(v) for key, v in values.items() if v is not None}
        regions = len(cls.fields_of(Body))
        op: Any = ir.Operation.create(
            cls.OPERATION_NAME, list(results), list(operands), attributes, regions=regions
        )
        view: OpT = op.opview
        return view

    def check(self) -> None:
        """Raises `self.error(...)` if the op is invalid. Each field is as it was declared."""

    def error(self, message: str) -> LocatedError:
        return LocatedError(self.location, f"'{self.OPERATION_NAME}' {message}")

    def check_fields(self) -> None:
        declared = [field.name for field in self.fields_of(Attribute)]
        for name in self.operation.attributes:
            if name not in declared:
                known = ", ".join(declared) or "none"
                raise self.error(f"has no attribute '{name}'; its attributes: {known}")
        for field in self.fields:
            field.check(self)


OpT = TypeVar("OpT", bound=Op)

_TYPES_AND_ATTRIBUTES = """\
  irdl.type @pipeline
  irdl.type @tile_queue
  irdl.type @nf4
  irdl.attribute @regs {
    %digits = irdl.base "#builtin.dictionary"
    irdl.parameters(digits: %digits)
  }
  irdl.attribute @smem {
    %panels = irdl.base "#builtin.dictionary"
    irdl.parameters(panels: %panels)
  }
  irdl.attribute @tmem {
    %lanes = irdl.base "#builtin.dictionary"
    irdl.parameters(lanes: %lanes)
  }
"""


def irdl_text(typed: bool = True) -> str:
    """The dialect's IRDL. A stock `mlir-opt` takes it as `--irdl-file`.

    Unless it is `typed`, it only counts operands, results and regions.
    """
    ops = "".join(_irdl_of(Op.registry[name], typed) for name in sorted(Op.registry))
    return f"irdl.dialect @gemm {{\n{_TYPES_AND_ATTRIBUTES}{ops}}}\n"


def _irdl_of(op: type[Op], typed: bool) -> str:
    lines: list[str] = []

    def define(name: str, alternatives: Sequence[str]) -> str:
        constraint = alternatives[0]
        if len(alternatives) > 1:
            parts = [define(f"{name}_{i}", [each]) for i, each in enumerate(alternatives)]
            constraint = f"irdl.any_of({', '.join(parts)})"
        lines.append(f"%{name} = {constraint}")
        return f"%{name}"

    def variable(field: ValueField | Body) -> str:
        if isinstance(field, Body):
            taken = [define(f"{field.name}_{name}", I32.irdl) for name in field.arguments]
            arguments = f"({', '.join(taken)})" if typed else ""
            return define(field.name, [f"irdl.region{arguments} with size 1"])
        # IRDL binds a variable to one type, wherever it is used.
        if typed and field.same_as:
            return f"%{field.same_as.name}"
        return define(field.name, (field.constraint if typed else ANY).irdl)

    for keyword, kind in (("operands", OPERAND_FIELDS), ("results", Result), ("regions", Body)):
        if entries := [f"{f.name}: {f.variadicity}{variable(f)}" for f in op.fields_of(kind)]:
            lines.append(f"irdl.{keyword}({', '.join(entries)})")
    # IRDL cannot declare an optional attribute, but it accepts any that is not declared.
    required = [f for f in op.fields_of(Attribute) if typed and f.default is REQUIRED]
    if entries := [f'"{field.name}" = {define(field.name, field.irdl)}' for field in required]:
        lines.append(f"irdl.attributes {{{', '.join(entries)}}}")
    body = "".join(f"    {line}\n" for line in lines)
    return f"  irdl.operation @{op.OPERATION_NAME.removeprefix('gemm.')} {{\n{body}  }}\n"
