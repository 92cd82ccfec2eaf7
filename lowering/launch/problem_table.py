"""Turns a kernel for one problem into one for many, whose parameters lie in a table in memory."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import loop
from gemmc.lowering.core.kernel_params import TENSOR_MAP_BYTES, Parameters
from gemmc.lowering.core.memory import GLOBAL_SPACE, advance, pointer_type
from gemmc.runtime.format.description import Launch, Scalar, TensorMap

_FIELD_BYTES = 8
# The first version that can fence a tensor map in memory.
MAP_FENCE_PTX_VERSION = 83


def read_from_table(launch: Launch, parameters: Parameters, tiles: str, index: Value) -> Launch:
    """Finds the problem that has the cluster's `index`, and reads its record.

    The kernel's code then sees that problem's values, and an index that counts from its first tile.
    """
    fields = parameters.take_all()
    maps = [key for key in fields if isinstance(key, TensorMap)]
    scalars = [key for key in fields if isinstance(key, Scalar)]
    count_at = len(maps) * TENSOR_MAP_BYTES
    size = count_at + -(-(1 + len(scalars)) * _FIELD_BYTES // TENSOR_MAP_BYTES) * TENSOR_MAP_BYTES
    table = parameters.scalar("pointer", "table", pointer_type(GLOBAL_SPACE))
    uses = list(index.uses)

    def field(problem: Int, offset: int) -> Value:
        return advance(table, problem.wide() * size + offset)

    def tiles_through(problem: Int) -> Int:
        return Int(llvm.load(i32(), field(problem, count_at), alignment=_FIELD_BYTES))

    def halve(_: Int, bounds: list[Value]) -> list[Value]:
        low, high = map(Int, bounds)
        middle = (low + high) // 2
        is_past = work_tile < tiles_through(middle)
        return [low.where(is_past, middle + 1).value, middle.where(is_past, high).value]

    with ir.InsertionPoint.after(index.owner):
        last = Int(parameters.scalar("i32", "problems", i32())) - 1
        work_tile = Int(index) + Int(parameters.scalar("i32", "first_item", i32()))
        halvings = Int(32) - Int(llvm.intr_ctlz(last.value, False))
        problem = Int(loop(Int(0), halvings, Int(1), [Int(0).value, last.value], halve).results[0])
        before = tiles_through((problem - 1).max(0)).where(problem > 0, 0)
        own_index = (work_tile - before).value
        for number, key in enumerate(maps):
            address = llvm.addrspacecast(
                fields[key].type, field(problem, number * TENSOR_MAP_BYTES)
            )
            # TMA caches maps by address, and this one may have held another.
            nvvm.fence_proxy_acquire(nvvm.MemScopeKind.SYS, address, Int(TENSOR_MAP_BYTES).value)
            parameters.replace(fields[key], address)
        for number, scalar in enumerate(scalars, 1):
            address = field(problem, count_at + number * _FIELD_BYTES)
            value = llvm.load(fields[scalar].type, address, alignment=_FIELD_BYTES)
            parameters.replace(fields[scalar], value)
    for use in uses:
        use.owner.operands[use.operand_number] = own_index
    return replace(
        launch,
        blocks=f"total_items * {launch.cluster}",
        parameters=tuple(parameters.values),
        # The table is read at once, and the work before this in the stream may be writing it.
        early=False,
        table=(*maps, *scalars),
        items=tiles,
    )
