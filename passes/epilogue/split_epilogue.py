from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, cast

from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.hardware.layouts import COLUMN, LINE_BYTES, ROW, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.function_attrs import plan_of, preset_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.scf_builder import find_all, terminator_of, walk
from gemmc.dialect.ir.types import is_tile, register_layout, tile_type
from gemmc.dialect.ops.problem_heads import Exchange
from gemmc.dialect.ops.tile import Load, Splat, Store, WarpOrigin
from gemmc.dialect.ops.tile_reduce import TileReduce
from gemmc.dialect.plan.config import SWEEPS
from gemmc.dialect.plan.kernel_plan import CONSUMER, SCRATCH
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.epilogue.subtiles import (
    SubtileEmitter,
    SubtileWork,
    Subtiling,
    WarpSubtile,
    met_warps,
    window_in,
    work_in_order,
)
from gemmc.passes.layout.shared_memory import allocate
from gemmc.passes.planning import resources
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import accumulator_layout, accumulators_of, mainloop_of
from gemmc.passes.utils.rewriting import erase_unused

# What the arithmetic on one subtile needs, beside the accumulator and the loaded inputs.
WORKING_REGISTERS = 64
# Half of a head that has been normalised, while the other half is worked on.
_HELD_HALF_REGISTERS = 32
# A lone subtile's loads have no second set of registers, so this allows half as many.
SWEEP_LOAD_REGISTERS = 128


class SplitEpilogue(Pass):
    """Repeats the epilogue for each small subtile that a warp holds, and loads inputs early.

    Before:  store f(acc, load bias[column]), result[row, column]
    After:   b0 = load bias[column]
             b1 = load bias[column + 64]
             store f(subtile acc[0, 0], b0), result[row + warp_row, column]
             b2 = load bias[column + 128]
             store f(subtile acc[0, 64], b1), result[row + warp_row, column + 64] ...

    Only one subtile's intermediate values are live at a time, and warps need not wait for each
    other. A subtile's rows fill one line of shared memory, on their way to a coalesced store.

    A window that is larger than a subtile is reduced one subtile at a time, and its users wait for
    the last. If several warps share it, a `gemm.cta_reduce` follows. An exchange likewise waits
    for the subtile that has the other half, or becomes a `gemm.cta_exchange` if another warp has.
    Stores in different branches are split apart.
    """

    name = "gemm-split-epilogue"

    def run_on_function(self, function: ir.OpView) -> None:
        stores = find_all(function, Store)
        if not stores or find_all(function, WarpOrigin):
            return
        mainloop = mainloop_of(function)
        accumulators = accumulators_of(function) if mainloop else []
        layout = register_layout(accumulators[0]) if mainloop else accumulator_layout(function)
        if layout is None:
            return
        is_sweep = preset_of(function).get("atom") in SWEEPS
        held = sum(len(layout.offsets) * dtype_of_value(tile).bytes // 4 for tile in accumulators)
        spare = 0
        if mainloop:
            spare = plan_of(function).role(CONSUMER).registers - held - WORKING_REGISTERS
        elif is_sweep:
            spare = SWEEP_LOAD_REGISTERS
        scratch = _scratch(function, _epilogue_of(function, stores, accumulators), layout)

        for block, own in groupby(stores, lambda store: store.operation.block):
            epilogue = _epilogue_of(function, list(own), accumulators)
            if is_sweep:
                # A sweep's warp holds so little that all its loads can be in flight at once.
                subtiles = [WarpSubtile((0, 0), RegisterLayout(layout.register, layout.lane))]
            else:
                subtiles = _by_heads(
                    _subtiles(layout, _subtile_columns(epilogue, layout)), epilogue
                )
            subtiling = Subtiling(layout, subtiles)
            order = work_in_order(epilogue, subtiling)
            with ir.InsertionPoint(terminator_of(block)):
                origin = WarpOrigin.emit(accumulators[:1] or [_any_tile(layout)], [i32(), i32()])
                sample = SubtileEmitter(subtiling, origin, scratch)
                early = _early_loads(epilogue, sample, subtiling.all[0], spare)
                _emit_work(order, early, accumulators, SubtileEmitter(subtiling, origin, scratch))
        for store in stores:
            store.erase()
        erase_unused(function)


def _emit_work(
    order: list[SubtileWork], early: list[Load], accumulators: list[Value], emitter: SubtileEmitter
) -> None:
    for index, work in enumerate(order):
        for ahead in order[index : index + 2]:
            emitter.emit([load for load in early if load in ahead.ops], ahead.subtile)
        emitter.take(accumulators, work.subtile)
        emitter.emit(work.ops, work.subtile)


def _epilogue_of(function: ir.OpView, stores: list[Store], accumulators: list[Value]) -> list[Any]:
    """The stores and the ops on tiles that they need, in order."""

    def makers(op: Any) -> list[Any]:
        return [v.owner for v in op.operands if is_tile(v) and v not in accumulators]

    found = set(depth_first(stores, makers))
    loads = {op for op in found if isinstance(op, Load)}
    # A load waits for its first user, but not for a store, which may overwrite its source.
    ordered: dict[Any, None] = {}
    for op in walk(function):
        if op in found and op not in loads:
            ordered.update((v.owner, None) for v in op.operands if is_tile(v) and v.owner in loads)
            ordered[op] = None
    return sorted(ordered, key=lambda op: isinstance(op, Store))


def _subtile_columns(epilogue: list[Any], layout: RegisterLayout) -> int:
    """The widest subtile whose row fits a line in any matrix, and the scratch in a reduction."""
    limits = [resources.SUBTILE_COLUMNS]
    for op in epilogue:
        is_moved = isinstance(op, Load) or (isinstance(op, Store) and not op.direct)
        if is_moved and {ROW, COLUMN} <= {*op.dims}:
            tile, room = op.tile if isinstance(op, Store) else op.result, LINE_BYTES
        elif isinstance(op, TileReduce):
            tile, room = op.result, resources.SCRATCH_BYTES_PER_WARP
        else:
            continue
        limits.append(room // dtype_of_value(tile).bytes * window_in(layout, tile)[COLUMN])
    return 1 << min(limits).bit_length() - 1


def _subtiles(layout: RegisterLayout, columns: int) -> Iterator[WarpSubtile]:
    """Cuts a warp's strip. Swizzling needs powers of two, so one of 208 ends in a width of 16."""
    height = math.gcd(resources.SUBTILE_ROWS, layout.warp_extent(ROW))
    rows = sorted({row for row, _ in layout.offsets if row % height == 0})
    start, strip = 0, layout.warp_extent(COLUMN)
    while start < strip:
        while start + columns > strip:
            columns //= 2
        for row in rows:
            yield WarpSubtile((row, start), layout.subtile((height, columns)))
        start += columns


def _by_heads(subtiles: Iterable[WarpSubtile], epilogue: list[Any]) -> list[WarpSubtile]:
    """Those that exchange their columns follow each other, so that none waits long in registers."""
    windows = (op.window for op in epilogue if isinstance(op, Exchange) and op.axis == COLUMN)
    width = max(windows, default=1)
    return sorted(subtiles, key=lambda each: (each.offset[COLUMN] // width, each.offset[ROW]))


def _any_tile(layout: RegisterLayout) -> Value:
    return Splat.emit([Int(0).value], [tile_type(layout.shape, i32(), layout)]).result


def _scratch(function: ir.OpView, epilogue: list[Any], layout: RegisterLayout) -> Value | None:
    if not any(met_warps(layout, op) for op in epilogue if isinstance(op, Exchange | TileReduce)):
        return None
    plan = plan_of(function)
    shape = [1, plan.role(CONSUMER).warps, resources.SCRATCH_BYTES_PER_WARP]
    with ir.InsertionPoint.at_block_begin(body_of(function)):
        return allocate(plan, SCRATCH, [ir.MemRefType.get(shape, integer_type(8))])[0]


def _early_loads(
    epilogue: list[Any], sample: SubtileEmitter, subtile: WarpSubtile, spare: int
) -> list[Load]:
    """The loads to issue a subtile ahead, as long as two subtiles of them fit in registers."""
    early = []
    if {Exchange, TileReduce} <= set(map(type, epilogue)):
        spare -= _HELD_HALF_REGISTERS
    for load in (op for op in epilogue if isinstance(op, Load)):
        sample.emit([load], subtile)
        registers = 2 * cast(Load, sample.piece(load.result, subtile).owner).registers()
        if registers <= spare:
            spare -= registers
            early.append(load)
    return early
