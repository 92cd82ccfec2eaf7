"""Scales and zero points on their way through the pipeline."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from functools import reduce

from mlir.dialects import llvm, nvvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.pipeline_scales import AsyncCopyScales, LocalLoadScales
from gemmc.dialect.ops.tile import FIXED
from gemmc.lowering.core.fragments import Fragment, run_type
from gemmc.lowering.core.memory import GlobalTensor, advance
from gemmc.lowering.core.state import State, rule
from gemmc.lowering.math.elementwise import scalar_type


def _entry(buffer: Value, position: Value, entry: Int, state: State) -> Value:
    stages, _, entries = shape_of(buffer)
    index = state.integer(position) % stages * entries + entry
    return advance(state.shared, index * dtype_of_value(buffer).bytes + state[buffer])


@rule(AsyncCopyScales.OPERATION_NAME)
def _async_copy_scales(op: AsyncCopyScales, state: State) -> None:
    """The copies go through L1, since a strided vector's sectors serve the next k-tiles too."""
    source: GlobalTensor = state[op.source]
    size, entries = source.dtype.bytes, shape_of(op.buffer)[-1]
    run = op.width // size
    corner = [state.integer(index) for index in op.indices]
    own = state.threads.index * run
    for first in range(0, entries, state.threads.count * run):
        entry = own + first
        indices = [
            index if dim == FIXED else (index + entry * op.granule) // op.block
            for index, dim in zip(corner, op.dims, strict=True)
        ]
        exists = reduce(both, (index < source.size(axis) for axis, index in enumerate(indices)))
        count = (source.size(len(indices) - 1) - indices[-1]).min(run) if run > 1 else Int(1)
        is_partial = first + state.threads.count * run > entries
        with when(entry < entries) if is_partial else nullcontext():
            nvvm.cp_async_shared_global(
                advance(_entry(op.buffer, op.position, own, state), first * size),
                source.address(indices, op.width),
                op.width,
                nvvm.LoadCacheModifierKind.CA,
                cp_size=(count * size).where(exists, 0).value,
            )


@rule(LocalLoadScales.OPERATION_NAME)
def _local_load_scales(op: LocalLoadScales, state: State) -> list[Fragment]:
    layout, size = register_layout(op.result), dtype_of_value(op.result).bytes
    run, own = 1, Int(0)
    if op.dim != FIXED:
        # Where an entry serves several rows or columns, it serves all of a warp's lanes.
        holder = layout if op.granule == 1 else replace(layout, lane=())
        run = layout.run_length(op.dim) if op.granule == 1 else 1
        own = state.threads.origin_in(holder)[op.dim] // op.granule
    entries = op.entries()[::run]
    distinct = list(dict.fromkeys(entries))
    type_ = run_type(scalar_type(element_of(op.result)), run)

    def load() -> list[Value]:
        first = _entry(op.buffer, op.position, own, state)
        addresses = (advance(first, entry * size) for entry in distinct)
        return [llvm.load(type_, address, alignment=run * size) for address in addresses]

    def zeros() -> list[Value]:
        return [llvm.mlir_zero(type_)] * len(distinct)

    types = [type_] * len(distinct)
    values = load() if op.condition is None else branch(state[op.condition], types, load, zeros)
    loaded = dict(zip(distinct, values, strict=True))
    return [Fragment(layout, [loaded[entry] for entry in entries], run)]
