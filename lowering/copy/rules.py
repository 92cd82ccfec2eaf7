"""The ops that move tiles and scales through shared memory, by the mechanism that `via` names."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, TMA
from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.dialect.ir.types import layout_of, register_layout, shared_layout, tile_shape
from gemmc.dialect.ops.pipeline import (
    AsyncCopy,
    AsyncCopyScales,
    LocalLoad,
    LocalLoadScales,
    LocalStore,
    LookUp,
)
from gemmc.dialect.ops.staged_store import AwaitStores, StagedStore
from gemmc.dialect.ops.tile import FIXED
from gemmc.lowering.copy import matrix_moves, tma
from gemmc.lowering.copy.gathers import GatheredTensor, located
from gemmc.lowering.copy.pipelines import fence_async_proxy, stage_of
from gemmc.lowering.copy.thread_copies import ThreadCopy
from gemmc.lowering.core.fragments import Fragment, run_type
from gemmc.lowering.core.memory import SharedTile, advance
from gemmc.lowering.core.state import State, one_lane, rule, sync_warp
from gemmc.lowering.math.elementwise import scalar_type


@rule(AsyncCopy.OPERATION_NAME)
def _async_copy(op: AsyncCopy, state: State) -> None:
    tile = stage_of(op.buffer, op.pipeline_index, state)
    if op.via == TMA:
        full = state[op.pipeline].awaiting_copies(state.integer(op.pipeline_index), state)
        with state.threads.one():
            tma.Loader(op, state).start(tile, full)
        return
    source, indices = state[op.source], [state.integer(index) for index in op.indices]
    copy = ThreadCopy(tile, source, indices, state.threads.count, state.threads.index)
    if op.via == CP_ASYNC:
        copy.load_async(op.width)
    else:
        replace(copy, packed=op.packed).load(op.width)


@rule(LookUp.OPERATION_NAME)
def _look_up(op: LookUp, state: State) -> list[GatheredTensor]:
    source, threads = state[op.source], state.threads
    given = dict(zip(source.dims, map(state.integer, op.indices), strict=True))
    indices = [given.get(dim, Int(0)) for dim in range(len(source.sizes))]
    tile = SharedTile(state.shared, Int(0), shared_layout(op.buffer))
    return [ThreadCopy(tile, source, indices, threads.count, threads.index).looked_up(op.width)]


@rule(LocalLoad.OPERATION_NAME)
def _local_load(op: LocalLoad, state: State) -> list[SharedTile | Fragment]:
    row, column = op.offset
    tile = replace(stage_of(op.buffer, op.pipeline_index, state), origin=(row, column))
    if isinstance(layout_of(op.result), SharedLayout):
        return [tile]
    element, layout = scalar_type(element_of(op.result)), register_layout(op.result)
    run = matrix_moves.run_of(tile, layout)

    def load() -> list[Value]:
        return list(matrix_moves.load_fragment(tile, layout, element, state).groups)

    types = [run_type(element, run)] * (len(layout.offsets) // run)
    return [Fragment(layout, _zeros_unless(op.condition, types, load, state), run)]


def _zeros_unless(
    condition: Value | None, types: list[ir.Type], load: Callable[[], list[Value]], state: State
) -> list[Value]:
    if condition is None:
        return load()
    return branch(state[condition], types, load, lambda: list(map(llvm.mlir_zero, types)))


@rule(LocalStore.OPERATION_NAME)
def _local_store(op: LocalStore, state: State) -> None:
    row, column = op.offset
    tile = replace(stage_of(op.buffer, op.pipeline_index, state), origin=(row, column))
    matrix_moves.store_fragment(tile, state[op.tile], state)


@rule(StagedStore.OPERATION_NAME)
def _staged_store(op: StagedStore, state: State) -> None:
    _, stages, stage_bytes = shape_of(op.staging)
    offset = (state.threads.role_warp * stages + op.stage) * stage_bytes + state[op.staging]
    layout = SharedLayout.widest(tile_shape(op.tile), dtype_of_value(op.tile).bytes, op.dims[-1])
    tile, destination = SharedTile(state.shared, offset, layout), state[op.destination]
    indices = [state.integer(index) for index in op.indices]

    if op.pending is not None:
        with one_lane():
            tma.await_stores(op.pending)
    sync_warp()
    matrix_moves.store_fragment(tile, state[op.tile], state)
    if op.via == TMA:
        fence_async_proxy()
    if op.after_loads:
        nvvm.fence_proxy(nvvm.ProxyKind.async_global)
    sync_warp()
    copy = ThreadCopy(
        tile, destination, indices, WARP_SIZE, state.threads.lane, triangle=op.triangle
    )

    def store_by_tma() -> None:
        with one_lane():
            tma.store(tile, destination, indices)

    # TMA writes whole 16-byte cells too, even where a row ends inside one.
    copy.store(op.width, store_by_tma if op.via == TMA else None)
    if op.via == TMA:
        with one_lane():
            tma.commit_stores()


@rule(AwaitStores.OPERATION_NAME)
def _await_stores(op: AwaitStores, state: State) -> None:
    with one_lane():
        tma.await_stores(0)


def _entry(buffer: Value, index: Value, entry: Int, state: State) -> Value:
    stages, _, entries = shape_of(buffer)
    number = state.integer(index) % stages * entries + entry
    return advance(state.shared, number * dtype_of_value(buffer).bytes + state[buffer])


@rule(AsyncCopyScales.OPERATION_NAME)
def _async_copy_scales(op: AsyncCopyScales, state: State) -> None:
    """The copies go through L1, since a strided vector's sectors serve the next k-tiles too."""
    size, entries = state[op.source].dtype.bytes, shape_of(op.buffer)[-1]
    run = op.width // size
    corner = [state.integer(index) for index in op.indices]
    own = state.threads.index * run
    for first in range(0, entries, state.threads.count * run):
        entry = own + first
        position = [
            index if dim == FIXED else (index + entry * op.granule) // op.block
            for index, dim in zip(corner, op.dims, strict=True)
        ]
        source, indices = located(state[op.source], position)
        exists = source.contains(indices)
        count = (source.size(len(indices) - 1) - indices[-1]).min(run) if run > 1 else Int(1)
        is_partial = first + state.threads.count * run > entries
        with when(entry < entries) if is_partial else nullcontext():
            nvvm.cp_async_shared_global(
                advance(_entry(op.buffer, op.pipeline_index, own, state), first * size),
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
        first = _entry(op.buffer, op.pipeline_index, own, state)
        addresses = (advance(first, entry * size) for entry in distinct)
        return [llvm.load(type_, address, alignment=run * size) for address in addresses]

    values = _zeros_unless(op.condition, [type_] * len(distinct), load, state)
    loaded = dict(zip(distinct, values, strict=True))
    return [Fragment(layout, [loaded[entry] for entry in entries], run)]
