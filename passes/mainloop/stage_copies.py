from __future__ import annotations

from contextlib import nullcontext
from itertools import groupby
from typing import Any

from mlir import ir

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, TMA
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.function_attrs import config_of, plan_of
from gemmc.dialect.ir.index_builder import Int, integer_type
from gemmc.dialect.ir.scf_builder import find_all, terminator_of
from gemmc.dialect.ir.types import register_layout, shared_layout, stages_type
from gemmc.dialect.ops.mma import Extract, Mma, Unpack
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    MBARRIERS,
    PIPELINE_TYPE,
    Acquire,
    AsyncCopy,
    AsyncCopyScales,
    Commit,
    LocalLoad,
    LocalLoadScales,
    LookUp,
    MaskStage,
    Pipeline,
    Release,
    Wait,
    take_behind,
)
from gemmc.dialect.ops.staged_store import AwaitStores, StagedStore
from gemmc.dialect.ops.tile import FIXED, Load, Store, WarpAny
from gemmc.dialect.plan.kernel_plan import BARRIERS, CONSUMER, EPILOGUE, OPERANDS, SCALES
from gemmc.passes.layout.shared_memory import allocate
from gemmc.passes.planning.resources import EPILOGUE_STAGE_BYTES
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import (
    is_paired,
    load_behind,
    mainloop_of,
    side_of,
    takes_metadata,
    takes_scales,
    tile_loop_of,
)
from gemmc.passes.utils.rewriting import Cloner, carry_more, erase_unused, is_in, replace

# The release waits for the MMAs, and a vote on scales should run beside those.
_READERS = (Mma, LocalLoadScales, WarpAny)


class StageCopies(Pass):
    """Routes the operands and results through the shared memory that the plan gives them.

    Before:  for k-tile: acc = mma(extract(load x[...]), extract(load w[...]), acc)
             store part, result[...]
    After:   for k-tile:
               acquire p; async_copy x[...] to a[p]; async_copy w[...] to b[p]; commit p
               wait p; acc = mma(local_load a[p], local_load b[p], acc); release p
             staged_store part, result[...]

    The pipeline index `p` runs on from tile to tile. Scales that are marked `staged` take the same
    way, since loading them from global memory would put address arithmetic between the MMAs. Each
    buffer lies in the region that the plan has for its kind.

    The rows of a gathered operand are looked up once, ahead of the mainloop. If they lie along K,
    that is ahead of each acquire, so that the index arrives while the stage is awaited.
    """

    name = "gemm-stage-copies"

    def run_on_function(self, function: ir.OpView) -> None:
        mainloop = mainloop_of(function)
        if mainloop is None or find_all(function, Pipeline):
            return
        stages, plan = config_of(function).stages, plan_of(function)
        tiles = list(dict.fromkeys(extract.source for extract in find_all(mainloop, Extract)))
        tile_types = [stages_type(stages, element_of(tile), shared_layout(tile)) for tile in tiles]
        scales = [load for load in find_all(mainloop, Load) if load.staged]
        warps, barriers = plan.role(CONSUMER).warps, plan.shared.get(BARRIERS)
        epilogue_stages = max(1, plan.region(EPILOGUE).bytes // (warps * EPILOGUE_STAGE_BYTES))
        shape = [warps, epilogue_stages, EPILOGUE_STAGE_BYTES]

        tile_loop = tile_loop_of(function)
        with ir.InsertionPoint(tile_loop):
            buffers = dict(zip(tiles, allocate(plan, OPERANDS, tile_types), strict=True))
            (staging,) = allocate(plan, EPILOGUE, [ir.MemRefType.get(shape, integer_type(8))])
            scale_buffers = allocate(plan, SCALES, [_scales_type(load, stages) for load in scales])
            pipeline = Pipeline.emit(
                [],
                [ir.Type.parse(PIPELINE_TYPE)],
                stages=stages,
                sync=MBARRIERS if barriers else GROUPS,
                offset=barriers.offset if barriers else None,
            ).result
            tile_loop = carry_more(tile_loop, [Int(0).value])
        staged = list(zip(scales, scale_buffers, strict=True))
        _stage_operands(
            mainloop, pipeline, _pipeline_index_in(mainloop, tile_loop), buffers, staged
        )
        _stage_results(tile_loop, staging, epilogue_stages)


def _moving_dim(load: Load) -> int:
    return next((dim for dim in load.dims if dim != FIXED), FIXED)


def _scales_type(load: Load, stages: int) -> ir.Type:
    dim = _moving_dim(load)
    entries = 1 if dim == FIXED else register_layout(load.result).shape[dim] // load.granule
    return ir.MemRefType.get([stages, 1, entries], element_of(load.result))


def _pipeline_index_in(mainloop: Any, tile_loop: Any) -> Value:
    """The k-tile's pipeline index. The tile loop's last carried value counts those before."""
    first = Int(tile_loop.inner_iter_args[-1])
    terminator = terminator_of(tile_loop.body)
    with ir.InsertionPoint(terminator):
        terminator.operands[len(terminator.operands) - 1] = (first + Int(mainloop.upperBound)).value
    with ir.InsertionPoint.at_block_begin(mainloop.body):
        return (first + Int(mainloop.induction_variable)).value


def _stage_operands(
    mainloop: Any,
    pipeline: Value,
    index: Value,
    buffers: dict[Value, Value],
    scales: list[tuple[Load, Value]],
) -> None:
    extracts = find_all(mainloop, Extract)
    readers = [*extracts, *(load for load, _ in scales)]
    ops = list(mainloop.body)
    first = min(map(ops.index, readers))
    # One CTA of a pair expects the bytes of both, and knows only its own edge.
    is_alone = not is_paired(mainloop)
    with ir.InsertionPoint(ops[first]):
        # What the copies need may be computed later in the k-tile, beside its first user.
        earlier = {result: result for op in ops[:first] for result in op.results}
        cloner = Cloner(earlier, mainloop.body)
        sliced = {op.source: op for op in extracts}
        sources = {
            tile: _looked_up(load_behind(extract), buffers[tile], cloner, mainloop)
            for tile, extract in sliced.items()
        }
        Acquire.emit([pipeline, index])
        for tile, extract in sliced.items():
            load = load_behind(extract)
            # Padding along M or N reaches only sums that are never used. Along K it is added.
            is_unused = load.dims[-2] == side_of(extract) and not takes_scales(extract)
            # Metadata must be valid even there.
            is_unused &= not takes_metadata(extract)
            AsyncCopy.emit(
                [pipeline, index, buffers[tile], sources[tile], *map(cloner.value, load.indices)],
                **{name: load.attributes[name] for name in load.attributes},
                packed=tile.owner.packed if isinstance(tile.owner, Unpack) else None,
                trimmed=(load.via == TMA and is_unused and is_alone) or None,
            )
        for load, buffer in scales:
            AsyncCopyScales.emit(
                [pipeline, index, buffer, *map(cloner.value, load.operands)],
                dims=load.dims,
                via=CP_ASYNC,
                width=load.staged,
                block=_unless_one(load.block),
                granule=_unless_one(load.granule),
            )
        Commit.emit([pipeline, index])
        Wait.emit([pipeline, index])
        for tile, op in {op.source: op for op in extracts if op.k_range}.items():
            MaskStage.emit(
                [buffers[tile], index, *map(cloner.value, op.k_range)],
                dim=1 - side_of(op),
                per_element=_unless_one(op.per_element),
            )
    for load, buffer in scales:
        with ir.InsertionPoint(load):
            attributes = {"dim": _moving_dim(load), "granule": _unless_one(load.granule)}
            values = LocalLoadScales.emit([buffer, index], [load.result.type], **attributes)
        replace(load, [values.result])
    for extract in extracts:
        with ir.InsertionPoint(extract):
            operands = [buffers[extract.source], index]
            local = LocalLoad.emit(operands, [extract.result.type], offset=extract.offset)
        replace(extract, [local.result])
    with ir.InsertionPoint.after([op for op in mainloop.body if isinstance(op, _READERS)][-1]):
        Release.emit([pipeline, index])
    erase_unused(mainloop)


def _looked_up(load: Load, buffer: Value, cloner: Cloner, mainloop: Any) -> Value:
    """The source for an operand's copy."""
    source, take = cloner.value(load.source), take_behind(load.source)
    if take is None or load.via != CP_ASYNC or take.dims.stop == len(shape_of(source)):
        return source
    rows = [cloner.value(load.indices[dim]) for dim in take.dims]
    varies = any(x.owner == mainloop.body or is_in(x.owner, mainloop.body) for x in (source, *rows))
    with nullcontext() if varies else ir.InsertionPoint(mainloop):
        return LookUp.emit([source, buffer, *rows], [source.type], width=load.width).result


def _unless_one(count: int) -> int | None:
    return count if count > 1 else None


def _stage_results(tile_loop: Any, staging: Value, stages: int) -> None:
    """Stages the stores. Those by TMA take the stages in turn, so none need wait for the last."""
    stores = [store for store in find_all(tile_loop, Store) if not store.direct]
    unused = _unused_inputs(tile_loop)
    any_by_tma = any(store.via == TMA for store in stores)
    if not all(store.via == TMA for store in stores):
        stages = 1
    # Each range of the product has its stores in a branch, and any of those may have run last.
    branches = [list(own) for _, own in groupby(stores, lambda x: x.operation.block)]
    for index, store in (pair for own in branches for pair in enumerate(own)):
        if register_layout(store.tile).warp:
            raise store.error("spans several warps; run gemm-split-epilogue first")
        # The stage's last user is `stages` stores back, or lies in the tile before.
        stage = index % stages
        last_use = index - stages if index >= stages else max(range(stage, len(stores), stages))
        last_use = -1 if index < stages and branches[1:] else last_use
        with ir.InsertionPoint(store):
            StagedStore.emit(
                [store.tile, staging, store.destination, *store.indices],
                dims=store.dims,
                via=store.via,
                width=store.width,
                triangle=store.triangle,
                stage=stage,
                pending=(index - last_use - 1) % len(stores) if any_by_tma else None,
                after_loads=(store.via == TMA and (store.dims, store.tile.type) in unused) or None,
            )
        store.erase()
    if any_by_tma:
        with ir.InsertionPoint.after(tile_loop):
            AwaitStores.emit([])


def _unused_inputs(tile_loop: Any) -> set[tuple[tuple[int, ...], ir.Type]]:
    """The dims and types of loads that may be in flight at a store. A lone result uses them all."""
    if len({store.destination for store in find_all(tile_loop, Store)}) < 2:
        return set()
    return {(load.dims, load.result.type) for load in find_all(tile_loop, Load)}
