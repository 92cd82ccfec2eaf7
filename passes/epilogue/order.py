"""The order in which the pieces of an epilogue are computed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.types import is_tile
from gemmc.dialect.ops.tile import Load, Store
from gemmc.dialect.ops.tile_reduce import TileReduce
from gemmc.passes.epilogue.windows import Window, Windows


class Step(NamedTuple):
    """Ops to run on one window, in order. An earlier step may have run some of them."""

    window: Window
    ops: list[Any]


class _Moment(NamedTuple):
    """After the `window` of that number has been read, and a `chain` of wide pools has ended."""

    window: int
    chain: int = 0


def steps_of(epilogue: list[Any], windows: Windows) -> list[Step]:
    """Each store, and each term of a wide pool, comes as soon as its operands can be known."""
    wide = {op for op in epilogue if isinstance(op, TileReduce) and _is_wide(op, windows)}
    goals: dict[tuple[_Moment, int], list[Any]] = defaultdict(list)
    known: dict[Value, list[_Moment]] = {}
    at_once = [_Moment(index) for index in range(len(windows.all))]
    for op in epilogue:
        operands = (known.get(value, at_once) for value in op.operands)
        ready = [max(moments) for moments in zip(at_once, *operands, strict=True)]
        if op in wide or isinstance(op, Store):
            for index, moment in enumerate(ready):
                goals[moment, index].append(op)
        if op in wide:
            by_window = dict(zip(windows.all, ready, strict=True))
            last = (
                max(map(by_window.__getitem__, windows.sharing(op.result, w))) for w in by_window
            )
            ready = [moment._replace(chain=moment.chain + 1) for moment in last]
        known.update(dict.fromkeys(op.results, ready))
    return [
        Step(windows.all[index], _needed_for(goals[moment, index], epilogue, wide))
        for moment, index in sorted(goals)
    ]


def _is_wide(pool: TileReduce, windows: Windows) -> bool:
    """Whether its blocks span several windows."""
    return len(windows.sharing(pool.result, windows.all[0])) > 1


def _needed_for(goals: list[Any], epilogue: list[Any], finished: set[Any]) -> list[Any]:
    """A result may overwrite an input, so every load that it could spoil comes first."""
    stores = [(op.dims, op.tile.type) for op in goals if isinstance(op, Store)]
    needed = {op for op in epilogue if isinstance(op, Load) and (op.dims, op.result.type) in stores}
    needed.update(goals)
    for op in reversed(epilogue):
        if op in needed:
            needed.update(v.owner for v in op.operands if is_tile(v) and v.owner not in finished)
    return [op for op in epilogue if op in needed]
