"""A kernel's parameters. Each is added when a rule first asks for it, with what it assumes."""

from __future__ import annotations

import re
from collections.abc import Hashable

from mlir import ir

from gemmc.dialect.ir.attributes import to_attribute
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ops.grid_reduce import formula_of
from gemmc.lowering.core.workspace import Bounds, Cut, Workspace
from gemmc.runtime.format.description import Assumption, Expression, Scalar, TensorMap

TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


class Parameters:
    def __init__(self, entry: ir.Block, workspace: Workspace) -> None:
        self._entry = entry
        self._workspace = workspace
        self.values: dict[Scalar | TensorMap, Value] = {}
        self.guard: dict[Assumption, None] = {}

    def scalar(self, dtype: str, expression: str, type_: ir.Type) -> Value:
        return self._add(Scalar(dtype, expression), type_)

    def tensor_map(self, description: TensorMap) -> Value:
        return self._add(description, ir.Type.parse("!llvm.ptr"))

    def workspace(
        self, key: Hashable, size: Expression, bounds: Bounds | None = None
    ) -> Expression:
        """The address of `size` bytes, which is the same for one `key` in every launch.

        A value is the same key as its copy in another launch's function.
        """
        key = formula_of(key) if isinstance(key, ir.Value) else key
        return self._workspace.address(key, size, bounds)

    def cut(self, axis: int, cut: Cut) -> None:
        """Has the host divide an axis into chunks, which are the same in every launch."""
        self._workspace.cuts.setdefault(axis, cut)

    def assume(self, condition: str, message: str) -> None:
        self.guard[Assumption(condition, message)] = None

    @property
    def tensor_maps(self) -> list[Value]:
        return [value for key, value in self.values.items() if isinstance(key, TensorMap)]

    def declare(self, function: ir.OpView) -> None:
        """Gives the `llvm.func` its final type. A tensor map is passed by value."""
        types = ", ".join(str(value.type) for value in self.values.values())
        function.attributes["function_type"] = ir.TypeAttr.get(
            ir.Type.parse(f"!llvm.func<void ({types})>")
        )
        by_value = {
            "llvm.byval": ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{TENSOR_MAP_BYTES} x i8>")),
            "llvm.align": _TENSOR_MAP_ALIGNMENT,
            "nvvm.grid_constant": ir.UnitAttr.get(),
        }
        function.attributes["arg_attrs"] = to_attribute(
            [by_value if isinstance(key, TensorMap) else {} for key in self.values]
        )

    def take_all(self) -> dict[Scalar | TensorMap, Value]:
        """Forgets them. Each must then be given a `replace`ment."""
        taken, self.values = self.values, {}
        return taken

    def replace(self, taken: Value, value: Value) -> None:
        taken.replace_all_uses_with(value)
        self._entry.erase_argument(ir.BlockArgument(taken).arg_number)

    def _add(self, description: Scalar | TensorMap, type_: ir.Type) -> Value:
        if description not in self.values:
            self.values[description] = self._entry.add_argument(type_, _named(description))
        return self.values[description]


def _named(description: Scalar | TensorMap) -> ir.Location:
    """A location that names a parameter in dumps, after the first variable of its value."""
    is_map = isinstance(description, TensorMap)
    value = description.address if isinstance(description, TensorMap) else description.value
    name = next(iter(re.findall(r"\b[a-z]\w*\b(?!\()", value)), "constant")
    return ir.Location.name(f"{name.removesuffix('_address')}_map" if is_map else name)
