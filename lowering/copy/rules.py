"""The ops that move tiles through shared memory. Each picks the mechanism that its `via` names."""

from __future__ import annotations

from dataclasses import replace

from mlir.dialects import nvvm

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, TMA
from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import layout_of, register_layout, tile_shape
from gemmc.dialect.ops.pipeline import AsyncCopy, LocalLoad, LocalStore
from gemmc.dialect.ops.staged_store import AwaitStores, StagedStore
from gemmc.lowering.copy import matrix_moves, tma
from gemmc.lowering.copy.pipelines import fence_async_proxy, stage_of
from gemmc.lowering.copy.thread_copies import ThreadCopy
from gemmc.lowering.core.fragments import Fragment
from gemmc.lowering.core.memory import SharedTile
from gemmc.lowering.core.state import State, one_lane, rule, sync_warp
from gemmc.lowering.math.elementwise import scalar_type


@rule(AsyncCopy.OPERATION_NAME)
def _async_copy(op: AsyncCopy, state: State) -> None:
    tile = stage_of(op.buffer, op.position, state)
    if op.via == TMA:
        full = state[op.pipeline].full(state.integer(op.position), state)
        with state.threads.one():
            tma.Loader(op, state).start(tile, full)
        return
    source, indices = state[op.source], [state.integer(index) for index in op.indices]
    copy = ThreadCopy(tile, source, indices, state.threads.count, state.threads.index)
    if op.via == CP_ASYNC:
        copy.load_async(op.width)
    else:
        replace(copy, packed=op.packed).load(op.width)


@rule(LocalLoad.OPERATION_NAME)
def _local_load(op: LocalLoad, state: State) -> list[SharedTile | Fragment]:
    row, column = op.offset
    tile = replace(stage_of(op.buffer, op.position, state), origin=(row, column))
    if isinstance(layout_of(op.result), SharedLayout):
        return [tile]
    element = scalar_type(element_of(op.result))
    return [matrix_moves.load_fragment(tile, register_layout(op.result), element, state)]


@rule(LocalStore.OPERATION_NAME)
def _local_store(op: LocalStore, state: State) -> None:
    row, column = op.offset
    tile = replace(stage_of(op.buffer, op.position, state), origin=(row, column))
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
    copy = ThreadCopy(tile, destination, indices, WARP_SIZE, state.threads.lane)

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
