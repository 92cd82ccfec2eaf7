"""A thread's share of a tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import RegisterLayout


@dataclass(frozen=True)
class Fragment:
    """The layout's registers, in groups of `run`: scalars if that is 1, and otherwise vectors.

    Loaded values stay packed until they are used, since unpacking would wait for the load. Where
    a tile repeats its elements, the same value stands in several places.
    """

    layout: RegisterLayout
    groups: Sequence[Value]
    run: int = 1

    def elements(self) -> Sequence[Value]:
        if self.run == 1:
            return self.groups
        unpacked = {group: unpack(group, self.run) for group in dict.fromkeys(self.groups)}
        return [element for group in self.groups for element in unpacked[group]]

    def packed(self, run: int) -> Sequence[Value]:
        if run == self.run:
            return self.groups
        elements = self.elements()
        return [pack(elements[i : i + run]) for i in range(0, len(elements), run)]


def pack(elements: Sequence[Value]) -> Value:
    if len(elements) == 1:
        return elements[0]
    vector: Value = llvm.mlir_poison(ir.VectorType.get([len(elements)], elements[0].type))
    for index, element in enumerate(elements):
        vector = llvm.insertelement(vector, element, Int(index).value)
    return vector


def unpack(vector: Value, count: int) -> list[Value]:
    return [llvm.extractelement(vector, Int(index).value) for index in range(count)]


def as_word(vector: Value) -> Value:
    word: Value = llvm.bitcast(i32(), vector)
    return word


def struct_type(member: ir.Type, count: int) -> ir.Type:
    struct: ir.Type = llvm.StructType.get_literal([member] * count)
    return struct


def to_struct(members: Sequence[Value]) -> Value:
    struct: Value = llvm.mlir_poison(struct_type(members[0].type, len(members)))
    for index, member in enumerate(members):
        struct = llvm.insertvalue(struct, member, [index])
    return struct


def from_struct(struct: Value, member: ir.Type, count: int) -> list[Value]:
    return [llvm.extractvalue(member, struct, [index]) for index in range(count)]
