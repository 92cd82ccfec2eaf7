"""Loops, branches, the grid and warp roles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.targets import WARP_SIZE, WARPGROUP_WARPS
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import branch, find_all, when
from gemmc.dialect.ops.tile import Extent, Grid
from gemmc.dialect.ops.warp_specialize import LaunchDependents, Produce, Specialize
from gemmc.lowering.core.fragments import Fragment
from gemmc.lowering.core.memory import MAX_EXTENT
from gemmc.lowering.core.state import State, Threads, rolled_loop, rule, uniform
from gemmc.lowering.launch.grid import is_known_to_host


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
    """Whether it is the loop over work items of a grid that has a cluster for each."""
    grid = loop.step.owner
    bounds = (loop.lowerBound, loop.upperBound, loop.step)
    is_over_items = isinstance(grid, Grid) and bounds == (grid.index, grid.items, grid.count)
    return is_over_items and not grid.persistent and is_known_to_host(grid.items)


@rule("scf.if")
def _if(op: Any, state: State) -> list[Value]:
    condition = state[op.condition]
    if not len(op.elseRegion.blocks):
        with when(condition):
            state.lower_block(op.then_block)
        return []
    return branch(
        condition,
        [result.type for result in op.results],
        lambda: state.lower_block(op.then_block),
        lambda: state.lower_block(op.else_block),
    )


@rule(Extent.OPERATION_NAME)
def _extent(op: Extent, state: State) -> list[Value]:
    limit = min(op.limit or MAX_EXTENT, MAX_EXTENT)
    return [state[op.source].size(op.dim, op.per_element, limit).value]


@rule(Grid.OPERATION_NAME)
def _grid(op: Grid, state: State) -> list[Value]:
    read = nvvm.read_ptx_sreg_nclusterid_x if op.cluster > 1 else nvvm.read_ptx_sreg_nctaid_x
    return [state.cluster_index, read(i32()), state.rank.value]


@rule(LaunchDependents.OPERATION_NAME)
def _launch_dependents(op: LaunchDependents, state: State) -> None:
    nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)


def block_threads(roles: Sequence[Specialize], tile_warps: int) -> int:
    warps = WARPGROUP_WARPS + roles[0].teams * tile_warps if roles else tile_warps
    return warps * WARP_SIZE


@rule(Specialize.OPERATION_NAME)
def _specialize(op: Specialize, state: State) -> None:
    """The producer is the first warpgroup. ptxas wants the roles as the two arms of one branch."""
    block = state.threads
    producer_threads = WARPGROUP_WARPS * WARP_SIZE
    team_threads = (block.count - producer_threads) // op.teams

    def keep_registers(role: int, action: Any) -> None:
        if op.registers:
            nvvm.setmaxregister(op.registers[role], action)

    def produce() -> None:
        keep_registers(0, nvvm.SetMaxRegisterAction.decrease)
        # Opaque, or ptxas would read a slow special register for it again in every step.
        address = uniform(Int(llvm.ptrtoint(i32(), state.shared)))
        shared, first = llvm.inttoptr(state.shared.type, address.value), 0
        for part in find_all(op, Produce):
            offset, count = block.warp - first, part.warps * WARP_SIZE
            warp, index = offset % part.warps, (block.index - first * WARP_SIZE) % count
            threads = Threads(count, index, warp, warp)
            with when(both(offset > -1, offset < part.crews * part.warps)):
                state.values[part.body.arguments[0]] = (offset // part.warps).value
                replace(state, threads=threads, shared=shared).lower_block(part.body)
            first += part.crews * part.warps

    def consume() -> None:
        keep_registers(1, nvvm.SetMaxRegisterAction.increase)
        warp, tile_warps = block.warp - WARPGROUP_WARPS, team_threads // WARP_SIZE
        index = (block.index - producer_threads) % team_threads
        state.values[op.consumer.arguments[0]] = (warp // tile_warps).value
        threads = Threads(team_threads, index, warp % tile_warps, warp)
        replace(state, threads=threads).lower_block(op.consumer)

    branch(block.warp < WARPGROUP_WARPS, [], produce, consume)
