"""Loads of single elements, whose indices a tile holds."""

from __future__ import annotations

from functools import reduce

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.tile import Gather
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, reinterpret
from gemmc.lowering.core.memory import GlobalTensor
from gemmc.lowering.core.state import State, rule
from gemmc.lowering.math.elementwise import scalar_type


@rule(Gather.OPERATION_NAME)
def _gather(op: Gather, state: State) -> list[Fragment]:
    """Registers with the same indices share one load."""
    source: GlobalTensor = state[op.source]
    size, element = source.dtype.bytes, scalar_type(element_of(op.result))

    def load(point: tuple[Value, ...]) -> Value:
        indices = list(map(Int, point))
        exists = reduce(both, (index < source.size(dim) for dim, index in enumerate(indices)))
        address = source.address(indices, size)
        return reinterpret(inline_ptx.load_global_or_zero(address, exists, size), element)

    points = list(zip(*(state[index].elements() for index in op.indices), strict=True))
    loaded = {point: load(point) for point in dict.fromkeys(points)}
    return [Fragment(register_layout(op.result), [loaded[point] for point in points])]
