from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any, NamedTuple, cast

from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir import function_attrs
from gemmc.dialect.ir.attributes import from_record, read, to_record, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all, users_of, values_read
from gemmc.dialect.ir.types import spell_layout, tile_shape
from gemmc.dialect.ops.grid_reduce import (
    FOLLOWS,
    LAUNCH_OF,
    Accumulate,
    Chunk,
    GridReduce,
    Partials,
    formula_of,
)
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.tile import FIXED, ForEachTile, Load, Store
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.planning.resources import plan_without_mainloop
from gemmc.passes.utils import rewriting
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import mainloop_of, tiled_atom
from gemmc.runtime.errors import Error

_BATCH_ROW_COLUMN = range(3)
_PARTIAL_DIMS = (FIXED, ROW, COLUMN)
_MATRIX_OPERAND = 2


class SplitLaunches(Pass):
    """Puts each `gemm.grid_reduce` in a later launch than the stores of its partial results.

    Before:  @f:  y = product; store tile_reduce(y), p[i]; store y / grid_reduce(p), result
    After:   @f:          y = product; store tile_reduce(y), p[i]
             @f_launch1:  store grid_reduce(p), t
             @f_launch2:  y = product; store y / load t, result

    Each launch is a copy of the function that keeps some of the stores, and what they need. One
    that does not need the product is small: it covers only the axes along which its stores lie.
    One that multiplies or stores partials is repeated for each `gemm.chunk` of its tiles. In a
    sweep, to load a whole tile counts as multiplying.
    """

    name = "gemm-split-launches"

    def run_on_function(self, function: ir.OpView) -> None:
        if LAUNCH_OF in function.attributes or not find_all(function, GridReduce):
            return
        if len(find_all(function, ForEachTile)) != 1 or not _heavy_ops(function):
            raise Error(f"{self.name} needs a loop over tiles; run it before gemm-schedule-tiles")
        _hoist_chunks(function)
        _publish_totals(function)
        launches = _launches(function)
        _forbid_early_overwrites(function, launches)
        name = read(function, "sym_name")
        write(function, LAUNCH_OF, name)
        # The kernel is named and configured after a product, even if only its shape is used.
        main = next((launch for launch in launches if launch.multiplies), next(iter(launches)))
        copies: list[ir.OpView] = []
        for index, (launch, stores) in enumerate(launches.items()):
            copy = _copy_with(stores, function)
            if launch != main:
                write(copy, "sym_name", f"{name}_launch{index}")
            _load_totals(copy, {op.number for each in copies for op in find_all(each, Partials)})
            is_small = launch != main and not launch.multiplies
            if not is_small:
                _store_once(copy)
            # Every product takes the same chunks, so that it splits K alike and sums alike.
            if launch.multiplies or any(_accumulates(store) for store in stores):
                _narrow_to_chunks(copy, launch.axes)
            if is_small:
                _shrink(copy, launch.axes)
            rewriting.erase_unused(copy)
            copies.append(copy)
        function.erase()
        _share_buffers(copies)


class _Launch(NamedTuple):
    """What orders the launches. `level` counts the totals that must be known one after another."""

    level: int
    multiplies: bool
    axes: tuple[int, ...]


def _heavy_ops(function: ir.OpView) -> set[Any]:
    """What costs a launch its time: the mainloop, or else the loads of whole tiles."""
    if mainloop := mainloop_of(function):
        return {mainloop}
    (tiles,), loads = find_all(function, ForEachTile), find_all(function, Load)
    return {
        op for op in loads if {ROW, COLUMN} <= {*op.dims} and tile_shape(op.result) == tiles.tile
    }


def _makers(values: list[Value]) -> list[Any]:
    return [value.owner for value in values if not isinstance(value.owner, ir.Block)]


def _behind(*users: Any) -> list[Any]:
    """These ops and those that they need."""
    return list(depth_first(list(users), lambda op: _makers(values_read(op))))


def _unviewed(memory: Value) -> Value:
    is_view = getattr(memory.owner, "is_view", False)
    return _unviewed(cast(Any, memory.owner).operands[0]) if is_view else memory


def _number_of(memory: Value) -> int | None:
    buffer = _unviewed(memory).owner
    return buffer.number if isinstance(buffer, Partials) else None


def _published(total: GridReduce) -> list[Value]:
    """A total's buffer, and its place there. The buffer's number is negative, unlike any other."""
    partials = total.partials
    sizes = [partials.batches, Int(1).value, partials.rows, partials.columns]
    buffer = Partials.emit(sizes, [partials.result.type], number=~partials.number)
    return [buffer.result, total.batch, total.row, total.column]


def _publish_totals(function: ir.OpView) -> None:
    """Stores the totals that the product needs, since adding them up in each tile costs more."""
    heavy, needs = _heavy_ops(function), map(_behind, find_all(function, Store))
    totals = {op for ops in needs if heavy & {*ops} for op in ops if isinstance(op, GridReduce)}
    for total in (op for op in find_all(function, GridReduce) if op in totals):
        with ir.InsertionPoint.after(total), total.location:
            Store.emit([total.result, *_published(total)], dims=_PARTIAL_DIMS, direct=True)


def _load_totals(function: ir.OpView, filled: set[int]) -> None:
    for total in (op for op in find_all(function, GridReduce) if ~op.partials.number in filled):
        with ir.InsertionPoint(total), total.location:
            load = Load.emit(_published(total), [total.result.type], dims=_PARTIAL_DIMS)
        rewriting.replace(total, [load.result])


def _launches(function: ir.OpView) -> dict[_Launch, list[Store]]:
    """Sorts the stores into launches. A buffer's stores precede its total, so one sweep does."""
    (tiles,), heavy = find_all(function, ForEachTile), _heavy_ops(function)
    launches: dict[_Launch, list[Store]] = defaultdict(list)
    filled: dict[int | None, int] = {}
    for store in find_all(function, Store):
        ops = _behind(store)
        levels = (
            filled.get(op.partials.number, -1) + 1 for op in ops if isinstance(op, GridReduce)
        )
        level = filled[_number_of(store.destination)] = max(levels, default=0)
        used = {value for op in ops for value in op.operands}
        multiplies = not heavy.isdisjoint(ops)
        axes = [a for a in _BATCH_ROW_COLUMN if multiplies or tiles.body.arguments[a] in used]
        launches[_Launch(level, multiplies, tuple(axes))].append(store)
    return dict(sorted(launches.items()))


def _forbid_early_overwrites(function: ir.OpView, launches: dict[_Launch, list[Store]]) -> None:
    """Lets a result take the place of an argument only if no later launch reads that."""
    if function_attrs.SIGNATURE not in function.attributes:
        return
    signature = from_record(read(function, function_attrs.SIGNATURE))
    parameters = list(body_of(function).arguments)
    results = parameters[len(signature.arguments) :]
    written: set[Value] = set()
    clashes: set[tuple[Value, Value]] = set()
    for stores in launches.values():
        loads = [op for store in stores for op in _behind(store) if isinstance(op, Load)]
        clashes.update((_unviewed(load.source), result) for load in loads for result in written)
        written.update(_unviewed(store.destination) for store in stores)
    safe = tuple(
        (i, j) for i, j in signature.in_place if (parameters[i], results[j]) not in clashes
    )
    write(function, function_attrs.SIGNATURE, to_record(replace(signature, in_place=safe)))


def _copy_with(stores: list[Store], function: ir.OpView) -> Any:
    copy: Any = function.operation.clone(ip=ir.InsertionPoint(function))
    for original, store in zip(find_all(function, Store), find_all(copy, Store), strict=True):
        if original not in stores:
            store.erase()
    return copy


def _hoist_chunks(function: ir.OpView) -> None:
    """Leaves one for each axis, ahead of the loop. A cluster's tiles then lie in one chunk."""
    (tiles,) = find_all(function, ForEachTile)
    cluster = function_attrs.config_of(function).cluster
    spans = 1, cluster[ROW] * tiles.tile[ROW], cluster[COLUMN] * tiles.tile[COLUMN]
    hoisted: dict[int, Chunk] = {}
    for chunk in find_all(tiles, Chunk):
        if chunk.axis not in hoisted:
            with ir.InsertionPoint(tiles):
                hoisted[chunk.axis] = rewriting.Cloner({}, tiles.body).clone(chunk)
            hoisted[chunk.axis].unit = spans[chunk.axis] // chunk.size
        rewriting.replace(chunk, list(hoisted[chunk.axis].results))


def _narrow_to_chunks(launch: ir.OpView, axes: tuple[int, ...]) -> None:
    """Narrows the loop over tiles to the current chunk, along those of `axes` that have chunks."""
    (tiles,) = find_all(launch, ForEachTile)
    for chunk in (op for op in find_all(launch, Chunk) if op.axis in axes):
        with ir.InsertionPoint(tiles):
            start = Int(chunk.first) * chunk.size
            left = Int(tiles.operands[chunk.axis]) - start
            tiles.operands[chunk.axis] = (Int(chunk.width) * chunk.size).min(left).value
        index: Value = tiles.body.arguments[chunk.axis]
        with ir.InsertionPoint.at_block_begin(tiles.body):
            rewriting.replace_other_uses(index, (Int(index) + start).value)


def _accumulates(store: Store) -> bool:
    return isinstance(store.destination.owner, Accumulate)


def _store_once(function: ir.OpView) -> None:
    """Keeps only the first tile's partial along an axis on which all tiles compute the same."""
    (tiles,) = find_all(function, ForEachTile)
    for store in filter(_accumulates, find_all(function, Store)):
        partials = cast(Partials, _unviewed(store.destination).owner)
        placing = _behind(*_makers(store.indices))
        used = {*store.indices, *(value for op in placing for value in op.operands)}
        for index, bound in zip(tiles.body.arguments, tiles.operands, strict=True):
            if index not in used and getattr(bound.owner, "literal_value", None) != 1:
                with ir.InsertionPoint(store):
                    nowhere = Int(partials.batches) * Int(partials.count)
                    matrix = Int(store.indices[0]).where(Int(index).equals(0), nowhere)
                store.operands[_MATRIX_OPERAND] = matrix.value


def _shrink(function: ir.OpView, axes: tuple[int, ...]) -> None:
    """Takes out any product, and gives each remaining tile a CTA."""
    (tiles,) = find_all(function, ForEachTile)
    if mainloop := mainloop_of(function):
        _remove(mainloop, function)
    with ir.InsertionPoint(tiles):
        for axis in _BATCH_ROW_COLUMN:
            if axis not in axes:
                tiles.operands[axis] = Int(1).value


def _remove(mainloop: Any, function: ir.OpView) -> None:
    """Takes out a product and its shared memory."""
    layout = tiled_atom(find_all(function, Mma)[0], function).accumulator_layout
    write(function, FOLLOWS, spell_layout(layout))
    plain = {"schedule": "multistage", "cluster": (1, 1), "split_k": 1}
    write(function, function_attrs.CONFIG, function_attrs.preset_of(function) | plain)
    warps = function_attrs.config_of(function).tile_warps
    write(function, function_attrs.PLAN, asdict(plan_without_mainloop(warps)))
    rewriting.erase_unused(function)
    assert not any(map(users_of, mainloop.results))
    mainloop.erase()
    for store in find_all(function, Store):
        store.direct = True


def _share_buffers(launches: list[ir.OpView]) -> None:
    """Gives a buffer the place of an equal one that no launch from its first on needs."""
    buffers = [find_all(launch, Partials) for launch in launches]
    last_use = {op.number: index for index, ops in enumerate(buffers) for op in ops}
    places: dict[int, int] = {}
    free: dict[object, list[int]] = defaultdict(list)
    for index, ops in enumerate(buffers):
        kinds = {op.number: (op.result.type, *map(formula_of, op.operands)) for op in ops}
        for number, kind in kinds.items():
            if number not in places:
                places[number] = free[kind].pop() if free[kind] else number
        for number, kind in kinds.items():
            if last_use[number] == index:
                free[kind].append(places[number])
        for op in ops:
            op.number = places[op.number]
