"""One of two tensors, chosen at run time: how a k-tile finds its piece of an appended operand.

The choice is a select of addresses or of tensor maps, so a copy is emitted once and has no branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from mlir.dialects import llvm

from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ops.group_table import Either
from gemmc.lowering.core.memory import MAX_EXTENT, GlobalTensor
from gemmc.lowering.core.state import State, rule


@dataclass(frozen=True, kw_only=True)
class EitherTensor(GlobalTensor):
    """Its expressions are the first tensor's, so the host may use only those that both share."""

    condition: Value
    first: GlobalTensor
    second: GlobalTensor

    def size(self, dim: int, times: int = 1, limit: int = MAX_EXTENT) -> Int:
        return self._integer(lambda tensor: tensor.size(dim, times, limit))

    def stride(self, dim: int) -> Int:
        return self._integer(lambda tensor: tensor.stride(dim))

    def address(self, indices: Sequence[Int], width: int) -> Value:
        return self._pointer(lambda tensor: tensor.address(indices, width))

    def tensor_map(
        self, layout: SharedLayout, rows: int, tf32: bool = False, rows_used: str = ""
    ) -> Value:
        return self._pointer(lambda tensor: tensor.tensor_map(layout, rows, tf32, rows_used))

    def _integer(self, of: Callable[[GlobalTensor], Int]) -> Int:
        return of(self.first).where(self.condition, of(self.second))

    def _pointer(self, of: Callable[[GlobalTensor], Value]) -> Value:
        chosen: Value = llvm.select(self.condition, of(self.first), of(self.second))
        return chosen


@rule(Either.OPERATION_NAME)
def _either(op: Either, state: State) -> list[EitherTensor]:
    first, second = state[op.first], state[op.second]
    shared = {field.name: getattr(first, field.name) for field in fields(GlobalTensor)}
    return [EitherTensor(**shared, condition=state[op.condition], first=first, second=second)]
