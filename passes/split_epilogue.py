from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from mlir import ir

from gemmc.dialect.config import SCHEDULES
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value, element_of
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import COLUMN, LINE_BYTES, ROW, Point, RegisterLayout
from gemmc.dialect.product_ops import Extract
from gemmc.dialect.settings import config_of
from gemmc.dialect.structure import find_all, terminator_of, walk
from gemmc.dialect.tile_ops import FIXED, Load, Range, Store, Subtile, WarpOrigin
from gemmc.dialect.tile_types import is_tile, register_layout, tile_type
from gemmc.dialect.transfers import TMA
from gemmc.passes.base import Pass
from gemmc.passes.kernel_parts import accumulators_of, k_loop_of, load_behind
from gemmc.passes.planning import resources
from gemmc.passes.rewriting import erase_unused, recreate

MAX_SUBTILE_COLUMNS = 64
# What the arithmetic on one subtile needs, beside the accumulator and the loaded inputs.
WORKING_REGISTERS = 64


@dataclass(frozen=True)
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
    """

    name = "gemm-split-epilogue"

    def run_on_function(self, function: ir.OpView) -> None:
        stores = find_all(function, Store)
        if not stores or find_all(function, WarpOrigin):
            return
        k_loop = k_loop_of(function)
        accumulators = accumulators_of(function)
        layout = register_layout(accumulators[0])
        epilogue = _epilogue_of(function, stores, accumulators)
        windows = list(_windows(layout, _subtile_columns(epilogue)))
        held = sum(len(layout.offsets) * dtype_of_value(tile).bytes // 4 for tile in accumulators)
        spare = _available_registers(function, k_loop) - held - WORKING_REGISTERS

        with ir.InsertionPoint(terminator_of(stores[0].operation.block)):
            origin = WarpOrigin.emit(accumulators[:1], [i32(), i32()])
            early = _early_loads(epilogue, _SubtileCopy(windows[0], origin, {}), spare)
            loaded: dict[object, Value] = {}
            copies = [_SubtileCopy(window, origin, loaded) for window in windows]
            copies[0].emit(early)
            for copy, following in zip(copies, [*copies[1:], None], strict=True):
                if following:
                    following.emit(early)
                copy.take(accumulators)
                copy.emit([op for op in epilogue if op not in early])
        for store in stores:
            store.erase()
        erase_unused(function)


class _Window(NamedTuple):
    offset: Point
    layout: RegisterLayout


def _epilogue_of(function: ir.OpView, stores: list[Store], accumulators: list[Value]) -> list[Any]:
    """The stores and the ops on tiles that they need, in order."""
    found = set()
    pending: list[Any] = list(stores)
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += [v.owner for v in op.operands if is_tile(v) and v not in accumulators]
    loads = {op for op in found if isinstance(op, Load)}
    # A load waits for its first user, but not for a store, which may overwrite its source.
    ordered: dict[Any, None] = {}
    for op in walk(function):
        if op in found and op not in loads:
            ordered.update((v.owner, None) for v in op.operands if is_tile(v) and v.owner in loads)
            ordered[op] = None
    return sorted(ordered, key=lambda op: isinstance(op, Store))


def _subtile_columns(epilogue: list[Any]) -> int:
    matrices = [op.tile for op in epilogue if isinstance(op, Store)]
    matrices += [
        op.result for op in epilogue if isinstance(op, Load) and {ROW, COLUMN} <= {*op.dims}
    ]
    widest = max(dtype_of_value(value).bytes for value in matrices)
    return min(MAX_SUBTILE_COLUMNS, LINE_BYTES // widest)


def _windows(layout: RegisterLayout, columns: int) -> Iterator[_Window]:
    """Widths are powers of two, as swizzling needs; a strip of 208 ends in one of 16."""
    height = math.gcd(resources.SUBTILE_ROWS, layout.warp_extent(ROW))
    rows = sorted({row for row, _ in layout.offsets if row % height == 0})
    start, strip = 0, layout.warp_extent(COLUMN)
    while start < strip:
        while start + columns > strip:
            columns //= 2
        for row in rows:
            yield _Window((row, start), layout.window((height, columns)))
        start += columns


def _available_registers(function: ir.OpView, k_loop: ir.OpView) -> int:
    config = config_of(function)
    schedule = SCHEDULES[config.schedule]
    warps = config.team_warps * schedule.teams
    by_tma = all(load_behind(op).via == TMA for op in find_all(k_loop, Extract))
    return resources.plan_registers(warps, schedule.specialized, by_tma).consumer


def _early_loads(epilogue: list[Any], sample: _SubtileCopy, spare: int) -> list[Load]:
    """Those to issue one subtile ahead, for as long as two subtiles of them fit in registers."""
    early = []
    for load in (op for op in epilogue if isinstance(op, Load)):
        sample.emit([load])
        registers = 2 * sample.load_for(load).registers()
        if registers <= spare:
            spare -= registers
            early.append(load)
    return early


class _SubtileCopy:
    """The epilogue on one window of a warp's elements. Windows share the vectors in `loaded`."""

    def __init__(self, window: _Window, origin: WarpOrigin, loaded: dict[object, Value]) -> None:
        self._loaded = loaded
        self._window = window
        self._origin = (Int(origin.row), Int(origin.column))
        self._tiles: dict[Value, Value] = {}

    def take(self, accumulators: list[Value]) -> None:
        for value in accumulators:
            part = Subtile.emit([value], [self._type(value)], offset=self._window.offset)
            self._tiles[value] = part.result

    def emit(self, ops: list[Any]) -> None:
        for op in ops:
            results = [self._load(op)] if isinstance(op, Load) else self._copy(op)
            self._tiles.update(zip(op.results, results, strict=True))

    def _load(self, load: Load) -> Value:
        offset, layout = self._window
        key = (load, layout, *(offset[dim] for dim in load.dims if dim != FIXED))
        if key not in self._loaded:
            (self._loaded[key],) = self._copy(load)
        return self._loaded[key]

    def _copy(self, op: Any) -> list[Value]:
        operands = [self._tiles.get(operand, operand) for operand in op.operands]
        if isinstance(op, (Load, Store, Range)):
            dims = (op.dim,) if isinstance(op, Range) else op.dims
            first = len(operands) - len(dims)
            operands[first:] = map(self._shifted, operands[first:], dims)
        return recreate(op, operands, [self._type(result) for result in op.results])

    def load_for(self, load: Load) -> Load:
        return cast(Load, self._tiles[load.result].owner)

    def _shifted(self, index: Value, dim: int) -> Value:
        if dim == FIXED:
            return index
        return (Int(index) + self._origin[dim] + self._window.offset[dim]).value

    def _type(self, value: Value) -> ir.Type:
        layout = self._window.layout
        return tile_type(layout.shape, element_of(value), layout)
