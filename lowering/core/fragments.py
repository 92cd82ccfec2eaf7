"""A thread's part of a tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.hardware.layouts import WORD_BYTES, Point, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type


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
        if self.run > 1 and run % self.run == 0 and dtype_of_value(self.groups[0]).bits == 8:
            return self._joined(run // self.run)
        elements = self.elements()
        runs = [tuple(elements[i : i + run]) for i in range(0, len(elements), run)]
        vectors = {members: pack(members) for members in dict.fromkeys(runs)}
        return [vectors[members] for members in runs]

    def _joined(self, count: int) -> list[Value]:
        """Joins the groups as integers, since LLVM would take their bytes apart."""
        element = element_of(self.groups[0])
        whole = integer_type(8 * self.run)
        parts = [llvm.bitcast(whole, group) for group in self.groups]
        vectors = (pack(parts[i : i + count]) for i in range(0, len(parts), count))
        return [llvm.bitcast(run_type(element, count * self.run), each) for each in vectors]


class ScaledOperand(NamedTuple):
    """What a `gemm.scaled` becomes."""

    tile: Any
    scales: Any


def with_scales(operand: Any) -> ScaledOperand:
    """An MMA's operand, and its block scales or None."""
    return operand if isinstance(operand, ScaledOperand) else ScaledOperand(operand, None)


class Words:
    """A fragment as the whole registers that instructions take, looked up by their atom's origin.

    Elements narrower than a register share an `i32`.
    """

    def __init__(self, fragment: Fragment, atom: RegisterLayout) -> None:
        self._layout = fragment.layout
        self._element = element_of(fragment.groups[0])
        self._run = max(1, WORD_BYTES // dtype_of_value(fragment.groups[0]).bytes)
        self._per_atom = len(atom.offsets) // self._run
        self.origins = fragment.layout.offsets[:: len(atom.offsets)]
        groups = fragment.packed(self._run)
        self.all = [llvm.bitcast(i32(), group) if self._run > 1 else group for group in groups]

    def __getitem__(self, origin: Point) -> list[Value]:
        return self.all[self._place(origin)]

    def __setitem__(self, origin: Point, words: Sequence[Value]) -> None:
        self.all[self._place(origin)] = words

    def fragment(self) -> Fragment:
        if self._run == 1:
            return Fragment(self._layout, self.all)
        type_ = ir.VectorType.get([self._run], self._element)
        return Fragment(self._layout, [llvm.bitcast(type_, word) for word in self.all], self._run)

    def _place(self, origin: Point) -> slice:
        first = self._layout.register_at[origin] // self._run
        return slice(first, first + self._per_atom)


def run_type(element: ir.Type, run: int) -> ir.Type:
    return ir.VectorType.get([run], element) if run > 1 else element


def pack(elements: Sequence[Value]) -> Value:
    if len(elements) == 1:
        return elements[0]
    vector: Value = llvm.mlir_poison(run_type(elements[0].type, len(elements)))
    for index, element in enumerate(elements):
        vector = llvm.insertelement(vector, element, Int(index).value)
    return vector


def unpack(vector: Value, count: int) -> list[Value]:
    return [llvm.extractelement(vector, Int(index).value) for index in range(count)]


def reinterpret(value: Value, type_: ir.Type) -> Value:
    return value if value.type == type_ else llvm.bitcast(type_, value)


def struct_type(member: ir.Type, count: int) -> ir.Type:
    struct: ir.Type = llvm.StructType.get_literal([member] * count)
    return struct


def from_struct(struct: Value, member: ir.Type, count: int) -> list[Value]:
    return [llvm.extractvalue(member, struct, [index]) for index in range(count)]
