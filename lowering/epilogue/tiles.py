"""Ops on tiles in registers. They read all they know of the tile from its layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
from mlir.dialects import arith, scf

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import users_of
from gemmc.dialect.ir.types import is_tile, register_layout
from gemmc.dialect.ops.problem import Convert
from gemmc.dialect.ops.tile import Pin, Range, Splat, Subtile, WarpAny, WarpOrigin
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment
from gemmc.lowering.core.state import State, any_lane, offset_at, rule, uniform
from gemmc.lowering.math.conversions import is_narrow_float, pair_rule
from gemmc.lowering.math.elementwise import elementwise_rule
from gemmc.lowering.mma.wgmma import pinned


@rule("arith", "math", Convert.OPERATION_NAME)
def _elementwise(op: Any, state: State) -> Sequence[Any]:
    """Registers with the same operands share one result, so a broadcast vector stays cheap."""
    emit = elementwise_rule(op, state.target)
    operands = [state[operand] for operand in op.operands]
    if not is_tile(op.results[0]):
        # A long division passes through each thread's float registers.
        is_long = isinstance(op, (arith.DivUIOp, arith.RemUIOp)) and op.result.type == i32()
        if is_long and not isinstance(op.rhs.owner, arith.ConstantOp):
            return [uniform(Int(emit(operands)[0])).value]
        return emit(operands)
    layout = register_layout(op.results[0])
    if isinstance(op, arith.SelectOp) and not is_tile(op.condition):
        return [_choose(*operands)]
    is_paired = len(layout.offsets) % 2 == 0 and not _decodes_repeats(op, operands)
    if is_paired and (emit_pair := pair_rule(op, state.target)):
        pairs = list(zip(*(operand.packed(2) for operand in operands), strict=True))
        converted = {pair: emit_pair(*pair) for pair in dict.fromkeys(pairs)}
        return [Fragment(layout, [converted[pair] for pair in pairs], 2)]
    columns = [o.elements() if isinstance(o, Fragment) else repeat(o) for o in operands]
    inputs = [tuple(scalars) for _, *scalars in zip(layout.offsets, *columns, strict=False)]
    outputs = {scalars: emit(scalars) for scalars in dict.fromkeys(inputs)}
    return [
        _pinned_if_carried(result, Fragment(layout, [outputs[key][i] for key in inputs]))
        for i, result in enumerate(op.results)
    ]


def _decodes_repeats(op: Any, operands: list[Fragment]) -> bool:
    """Whether each pair is one 8-bit float twice, as a row's scales are. Once is cheaper."""
    if not (isinstance(op, Convert) and is_narrow_float(element_of(op.operands[0]))):
        return False
    (source,) = operands
    return source.run == 1 and source.groups[::2] == source.groups[1::2]


@rule(arith.ConstantOp.OPERATION_NAME)
def _constant(op: Any, state: State) -> Sequence[Any]:
    """A thread holds an 8-bit float as its code."""
    if not is_narrow_float(op.result.type):
        return _elementwise(op, state)
    code = np.array(op.literal_value, dtype_of_value(op.result).numpy).view(np.int8)
    return [Int(int(code), bits=8).value]


def _choose(condition: Value, first: Fragment, second: Fragment) -> Fragment:
    """Packed values stay so. Where ptxas has to pair them again, it serialises `wgmma`."""
    run = max(first.run, second.run)
    pairs = list(zip(first.packed(run), second.packed(run), strict=True))
    chosen = {pair: arith.select(condition, *pair) for pair in dict.fromkeys(pairs)}
    return Fragment(first.layout, [chosen[pair] for pair in pairs], run)


def _pinned_if_carried(tile: Value, fragment: Fragment) -> Fragment:
    """Keeps an accumulator's values where the IR computes them.

    LLVM would clear it twice, for its loop and for the case that the loop never runs. And it would
    put off adding a partial sum until the next one has been computed, into further registers.
    """
    return pinned(fragment) if _is_carried(tile) else fragment


def _is_carried(tile: Value) -> bool:
    """Whether a loop carries it, as it is or after further terms have been added to it."""
    while True:
        users = users_of(tile)
        selects = [op for op in users if isinstance(op, arith.SelectOp) and op.false_value == tile]
        if len(users) == 2 and len(selects) == 1 and selects[0].true_value.owner in users:
            # Only some of its elements take the next term.
            tile = selects[0].result
        elif len(users) == 1 and isinstance(users[0], arith.AddFOp) and users[0].lhs == tile:
            tile = users[0].result
        else:
            return any(isinstance(user, (scf.ForOp, scf.YieldOp)) for user in users)


@rule(Splat.OPERATION_NAME)
def _splat(op: Splat, state: State) -> list[Fragment]:
    layout = register_layout(op.result)
    return [
        _pinned_if_carried(op.result, Fragment(layout, [state[op.scalar]] * len(layout.offsets)))
    ]


@rule(Range.OPERATION_NAME)
def _range(op: Range, state: State) -> list[Fragment]:
    layout = register_layout(op.result)
    first = state.integer(op.start) + state.threads.origin_in(layout)[op.dim]
    steps = [offset[op.dim] for offset in layout.offsets]
    indices = {step: (first + step).value for step in dict.fromkeys(steps)}
    return [Fragment(layout, [indices[step] for step in steps])]


@rule(WarpOrigin.OPERATION_NAME)
def _warp_origin(op: WarpOrigin, state: State) -> list[Value]:
    return [i.value for i in offset_at(register_layout(op.like).warp, state.threads.warp)]


@rule(WarpAny.OPERATION_NAME)
def _warp_any(op: WarpAny, state: State) -> list[Value]:
    return [any_lane(reduce(arith.ori, dict.fromkeys(state[op.flags].elements())))]


@rule(Pin.OPERATION_NAME)
def _pin(op: Pin, state: State) -> list[Fragment]:
    elements = state[op.source].elements()
    pins = {element: inline_ptx.pin(element) for element in dict.fromkeys(elements)}
    return [Fragment(register_layout(op.result), [pins[element] for element in elements])]


@rule(Subtile.OPERATION_NAME)
def _subtile(op: Subtile, state: State) -> list[Fragment]:
    elements = state[op.source].elements()
    return [Fragment(register_layout(op.result), [elements[index] for index in op.registers()])]
