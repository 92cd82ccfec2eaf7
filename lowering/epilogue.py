"""Ops on tiles in registers. They read all they know of the tile from its layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

from mlir import ir
from mlir.dialects import arith, llvm, scf

from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value, element_of
from gemmc.dialect.integers import Int, both
from gemmc.dialect.layouts import Point, RegisterLayout
from gemmc.dialect.problem_ops import Convert
from gemmc.dialect.structure import branch, users_of
from gemmc.dialect.tile_ops import FIXED, Load, Range, Splat, Subtile, WarpOrigin
from gemmc.dialect.tile_types import is_tile, register_layout
from gemmc.lowering import inline_ptx
from gemmc.lowering.fragments import Fragment, pack
from gemmc.lowering.memory import GlobalTensor, advance
from gemmc.lowering.scalar_rules import elementwise_rule, scalar_type
from gemmc.lowering.state import State, position_of, rule


@rule("arith", "math", Convert.OPERATION_NAME)
def _elementwise(op: Any, state: State) -> Sequence[Any]:
    """Registers with the same operands share one result, so a broadcast vector stays cheap."""
    emit = elementwise_rule(op, state.target)
    operands = [state[operand] for operand in op.operands]
    if not is_tile(op.results[0]):
        return emit(operands)
    layout = register_layout(op.results[0])
    if _narrows_f32(op):
        return [_narrow_in_pairs(operands[0], element_of(op.result))]
    columns = [o.elements() if isinstance(o, Fragment) else repeat(o) for o in operands]
    inputs = [tuple(scalars) for _, *scalars in zip(layout.offsets, *columns, strict=False)]
    outputs = {scalars: emit(scalars) for scalars in dict.fromkeys(inputs)}
    return [Fragment(layout, [outputs[key][i] for key in inputs]) for i in range(len(op.results))]


def _narrows_f32(op: Any) -> bool:
    return (
        isinstance(op, (arith.TruncFOp, Convert))
        and dtype_of_value(op.operands[0]).name == "f32"
        and dtype_of_value(op.result).name in ("f16", "bf16")
    )


def _narrow_in_pairs(source: Fragment, element: ir.Type) -> Fragment:
    """One instruction rounds two. ptxas can pair them itself, but then serialises `wgmma`."""
    elements = source.elements()
    pairs = list(zip(elements[::2], elements[1::2], strict=True))
    type_ = ir.VectorType.get([2], element)
    narrowed = {pair: arith.truncf(type_, pack(pair)) for pair in dict.fromkeys(pairs)}
    return Fragment(source.layout, [narrowed[pair] for pair in pairs], 2)


@rule(Splat.OPERATION_NAME)
def _splat(op: Splat, state: State) -> list[Fragment]:
    layout = register_layout(op.result)
    registers = [state[op.scalar]] * len(layout.offsets)
    if any(isinstance(user, scf.ForOp) for user in users_of(op.result)):
        # Otherwise LLVM fills them once for the loop, and again for the case that it never runs.
        registers = list(map(inline_ptx.pin, registers))
    return [Fragment(layout, registers)]


@rule(Range.OPERATION_NAME)
def _range(op: Range, state: State) -> list[Fragment]:
    layout = register_layout(op.result)
    first = state.integer(op.start) + _thread_origin(layout, state)[op.dim]
    steps = [offset[op.dim] for offset in layout.offsets]
    indices = {step: (first + step).value for step in dict.fromkeys(steps)}
    return [Fragment(layout, [indices[step] for step in steps])]


@rule(WarpOrigin.OPERATION_NAME)
def _warp_origin(op: WarpOrigin, state: State) -> list[Value]:
    return [i.value for i in position_of(register_layout(op.like).warp, state.threads.warp)]


@rule(Subtile.OPERATION_NAME)
def _subtile(op: Subtile, state: State) -> list[Fragment]:
    elements = state[op.source].elements()
    return [Fragment(register_layout(op.result), [elements[index] for index in op.registers()])]


@rule(Load.OPERATION_NAME)
def _load(op: Load, state: State) -> list[Fragment]:
    """Straight from global memory into the accumulator's layout, each distinct element once."""
    layout, source = register_layout(op.result), state[op.source]
    run = layout.run_length(op.dims[-1]) if op.dims else 1
    run = run if run * source.dtype.bytes <= op.width else 1

    def along_source(offset: Point) -> tuple[int, ...]:
        return tuple(0 if dim == FIXED else offset[dim] for dim in op.dims)

    corner = [state.integer(index) for index in op.indices]
    origin = _thread_origin(layout, state)
    own = [i if dim == FIXED else i + origin[dim] for i, dim in zip(corner, op.dims, strict=True)]
    steps = [along_source(offset) for offset in layout.offsets[::run]]
    distinct = list(dict.fromkeys(steps))
    element = scalar_type(element_of(op.result))
    type_ = ir.VectorType.get([run], element) if run > 1 else element

    def whole() -> list[Value]:
        return [_load_run(source, own, step, type_, run) for step in distinct]

    def clamped() -> list[Value]:
        return [_load_clamped(source, own, step, element, run) for step in distinct]

    inside = None
    for axis, dim in enumerate(op.dims):
        if dim != FIXED:
            fits = corner[axis] + layout.shape[dim] <= source.size(axis)
            inside = fits if inside is None else both(inside, fits)
    values = whole() if inside is None else branch(inside, [type_] * len(distinct), whole, clamped)
    loaded = dict(zip(distinct, values, strict=True))
    return [Fragment(layout, [loaded[step] for step in steps], run)]


def _load_run(
    source: GlobalTensor, own: list[Int], step: tuple[int, ...], type_: ir.Type, run: int
) -> Value:
    width = run * source.dtype.bytes
    address = source.address(own, width)
    for axis, distance in enumerate(step):
        address = advance(address, source.stride(axis) * distance)
    value: Value = llvm.load(type_, address, alignment=width)
    return value


def _load_clamped(
    source: GlobalTensor, own: list[Int], step: tuple[int, ...], element: ir.Type, run: int
) -> Value:
    """Elements past the edge repeat the last one. They are never stored."""
    size = source.dtype.bytes
    elements = []
    for index in range(run):
        distances = (*step[:-1], step[-1] + index)
        indices = [(own[a] + d).min(source.size(a) - 1) for a, d in enumerate(distances)]
        elements.append(llvm.load(element, source.address(indices, size), alignment=size))
    return pack(elements)


def _thread_origin(layout: RegisterLayout, state: State) -> tuple[Int, Int]:
    lane_row, lane_column = position_of(layout.lane, state.threads.lane)
    warp_row, warp_column = position_of(layout.warp, state.threads.warp)
    return lane_row + warp_row, lane_column + warp_column
