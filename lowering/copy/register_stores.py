"""Stores straight from registers, for results too narrow to gain from shared memory."""

from __future__ import annotations

from functools import reduce

from mlir.dialects import llvm

from gemmc.dialect.hardware.layouts import copies_in
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import branch
from gemmc.dialect.ops.tile import FIXED, Store
from gemmc.dialect.ops.tile_reduce import combine
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import reinterpret
from gemmc.lowering.core.memory import GlobalTensor, advance
from gemmc.lowering.core.scalar import width_of
from gemmc.lowering.core.state import State, rule


@rule(Store.OPERATION_NAME)
def _store(op: Store, state: State) -> None:
    """Of the lanes that hold an element, the first stores it."""
    if not op.direct:
        raise op.error("is not direct; run gemm-stage-copies first")
    fragment, size = state[op.tile], state[op.destination].dtype.bytes
    destination: GlobalTensor = state[op.destination]
    origin = state.threads.origin_in(fragment.layout)
    own = [
        state.integer(index) + (Int(0) if dim == FIXED else origin[dim])
        for index, dim in zip(op.indices, op.dims, strict=True)
    ]
    left = [destination.size(axis) - index for axis, index in enumerate(own)]
    is_first = (state.threads.lane & copies_in(fragment.layout.lane)).equals(0)
    start = destination.address(own, size)

    def store(kind: str | None = None) -> None:
        for offset, element in zip(fragment.layout.offsets, fragment.elements(), strict=True):
            address, conditions = start, [is_first]
            for axis, dim in enumerate(op.dims):
                distance = 0 if dim == FIXED else offset[dim]
                address = advance(address, destination.stride(axis) * distance)
                conditions.append(left[axis] > distance)
            exists = reduce(both, conditions)
            if kind:
                old = inline_ptx.load_global_or_zero(address, exists, size)
                element = combine(kind, reinterpret(old, element.type), element)
            inline_ptx.store_global_if(address, _bytes(element, size), exists, size)

    if destination.accumulates is None:
        store()
    else:
        kind, condition = destination.accumulates
        branch(condition, [], lambda: store(kind), store)


def _bytes(element: Value, size: int) -> Value:
    type_ = inline_ptx.access_type(size)
    return llvm.zext(type_, element) if width_of(element.type) < 8 else reinterpret(element, type_)
