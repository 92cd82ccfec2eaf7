"""Loops, branches, the grid and warp roles."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm, scf

from gemmc.dialect.hardware.targets import WARP_SIZE, WARPGROUP_WARPS
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import branch, find_all, terminator_of, when
from gemmc.dialect.ir.types import is_tile, register_layout
from gemmc.dialect.ops.pipeline import AsyncCopy
from gemmc.dialect.ops.tile import Extent, Grid, LaunchParameter
from gemmc.dialect.ops.warp_specialize import (
    FIRST_TURN_BARRIER,
    AwaitPriorKernel,
    AwaitTurn,
    LaunchDependents,
    PassTurn,
    Role,
    Specialize,
    warps_of,
)
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment
from gemmc.lowering.core.memory import MAX_EXTENT
from gemmc.lowering.core.state import State, Threads, keep_rolled, rolled_loop, rule, uniform
from gemmc.lowering.launch.grid import is_known_to_host
from gemmc.lowering.math.elementwise import scalar_type


def _flatten(values: Sequence[Any], like: Sequence[Any]) -> list[Value]:
    flat: list[Value] = []
    for value, model in zip(values, like, strict=True):
        flat += value.packed(model.run) if isinstance(value, Fragment) else [value]
    return flat


def _unflatten(flat: Sequence[Value], like: Sequence[Any]) -> list[Any]:
    rest = iter(flat)
    return [
        replace(model, groups=[next(rest) for _ in model.groups])
        if isinstance(model, Fragment)
        else next(rest)
        for model in like
    ]


@rule("scf.for")
def _for(op: Any, state: State) -> list[Any]:
    """A carried tile becomes one carried value per register."""
    initial = [state[value] for value in op.initArgs]

    def body(index: Int, carried: list[Value]) -> list[Value]:
        arguments = [index.value, *_unflatten(carried, initial)]
        state.values.update(zip(op.body.arguments, arguments, strict=True))
        return _flatten(state.lower_block(op.body), initial)

    start, stop, step = map(state.integer, (op.lowerBound, op.upperBound, op.step))
    if _runs_once(op):
        # Out of a loop, LLVM would hoist the epilogue's addresses to where registers are scarcest.
        return _unflatten(body(start, _flatten(initial, initial)), initial)
    lowered = rolled_loop(start, stop, step, _flatten(initial, initial), body)
    return _unflatten(lowered.results, initial)


def _runs_once(loop: Any) -> bool:
    """Whether it is the loop over work tiles of a grid that has a cluster for each."""
    grid = loop.step.owner
    bounds = (loop.lowerBound, loop.upperBound, loop.step)
    is_over_tiles = isinstance(grid, Grid) and bounds == (grid.index, grid.work_tiles, grid.count)
    return is_over_tiles and not grid.persistent and is_known_to_host(grid.work_tiles)


@rule("scf.while")
def _while(op: Any, state: State) -> list[Value]:
    """It carries only scalars."""
    loop = scf.WhileOp(list(op.results.types), [state[value] for value in op.inits])
    for own, region in zip(op.regions, loop.regions, strict=True):
        (block,) = own.blocks
        with ir.InsertionPoint(lowered := region.blocks.append(*block.arguments.types)):
            state.values.update(zip(block.arguments, lowered.arguments, strict=True))
            recreated = terminator_of(block).operation.name
            ir.Operation.create(recreated, operands=state.lower_block(block))
    return list(keep_rolled(loop).results)


@rule("scf.if")
def _if(op: Any, state: State) -> list[Any]:
    condition = state[op.condition]
    if not len(op.elseRegion.blocks):
        with when(condition):
            state.lower_block(op.then_block)
        return []
    like = [_types_in(result) for result in op.results]
    results = branch(
        condition,
        _flatten(like, like),
        lambda: _flatten(state.lower_block(op.then_block), like),
        lambda: _flatten(state.lower_block(op.else_block), like),
    )
    return _unflatten(results, like)


def _types_in(value: Value) -> Any:
    """What it is lowered to, with types in the place of values."""
    if not is_tile(value):
        return value.type
    layout = register_layout(value)
    types: list[Any] = [scalar_type(element_of(value))] * len(layout.offsets)
    return Fragment(layout, types)


@rule(Extent.OPERATION_NAME)
def _extent(op: Extent, state: State) -> list[Value]:
    limit = min(op.limit or MAX_EXTENT, MAX_EXTENT)
    return [state[op.source].size(op.dim, op.per_element, limit).value]


@rule(Grid.OPERATION_NAME)
def _grid(op: Grid, state: State) -> list[Value]:
    read = nvvm.read_ptx_sreg_nclusterid_x if op.cluster > 1 else nvvm.read_ptx_sreg_nctaid_x
    return [state.cluster_index, read(i32()), state.rank.value]


@rule(LaunchParameter.OPERATION_NAME)
def _launch_parameter(op: LaunchParameter, state: State) -> list[Value]:
    return [state.parameters.scalar("i32", op.field, i32())]


@rule(LaunchDependents.OPERATION_NAME)
def _launch_dependents(op: LaunchDependents, state: State) -> None:
    nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)


@rule(AwaitPriorKernel.OPERATION_NAME)
def _await_prior_kernel(op: AwaitPriorKernel, state: State) -> None:
    nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)


@rule(AwaitTurn.OPERATION_NAME, PassTurn.OPERATION_NAME)
def _turn(op: AwaitTurn | PassTurn, state: State) -> None:
    """Each warpgroup waits at a barrier of its own, where the other only arrives."""
    own, count = state.threads.warp // WARPGROUP_WARPS, state.threads.count
    with nullcontext() if op.only is None else when(own.equals(op.only)):
        if isinstance(op, AwaitTurn):
            inline_ptx.barrier((own + FIRST_TURN_BARRIER).value, count)
        else:
            inline_ptx.arrive_at_barrier(((own ^ 1) + FIRST_TURN_BARRIER).value, count)


@rule(Specialize.OPERATION_NAME)
def _specialize(op: Specialize, state: State) -> None:
    _lower_sections(op.sections, 0, op.even_registers, state)


def _lower_sections(sections: list[list[Role]], first: int, registers: int, state: State) -> None:
    """Gives the warps from `first` on their roles. ptxas wants the sections as arms of branches."""
    roles, *rest = sections
    end = first + warps_of(roles)

    def lower_own() -> None:
        if (kept := roles[0].registers) is not None:
            actions = nvvm.SetMaxRegisterAction
            nvvm.setmaxregister(kept, actions.decrease if kept < registers else actions.increase)
        shared, start = state.shared, first
        if any(find_all(role, AsyncCopy) for role in roles):
            # Opaque, or ptxas would read a slow special register for it again in every k-tile.
            shared = llvm.inttoptr(shared.type, uniform(Int(llvm.ptrtoint(i32(), shared))).value)
        # Barrier 0 is the whole CTA's. The copies of the last role have the next ones.
        barrier = 1 + sum(role.copies for section in sections for role in section)
        for role in roles:
            barrier -= role.copies
            _lower_role(role, start, barrier, replace(state, shared=shared))
            start += role.warps * role.copies

    if rest:
        others = partial(_lower_sections, rest, end, registers, state)
        branch(state.threads.warp < end, [], lower_own, others)
    else:
        lower_own()


def _lower_role(role: Role, first: int, barrier: int, state: State) -> None:
    cta, count, warps = state.threads, role.warps * WARP_SIZE, role.warps * role.copies
    warp = cta.warp - first
    index = (cta.index - first * WARP_SIZE) % count
    threads = Threads(count, index, warp % role.warps, warp, barrier)
    is_alone_at_end = warps >= WARPGROUP_WARPS and (first + warps) * WARP_SIZE == cta.count
    with (
        nullcontext() if is_alone_at_end else when(both(warp > -1, warp < warps)),
        when(state.is_leader()) if role.leads else nullcontext(),
    ):
        state.values[role.body.arguments[0]] = (warp // role.warps).value
        replace(state, threads=threads).lower_block(role.body)
