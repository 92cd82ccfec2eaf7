"""What an epilogue that changes the shape asks of a config."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point, RegisterLayout
from gemmc.dialect.plan.config import cross
from gemmc.dialect.plan.workload import WHOLE, M, N, Reshape
from gemmc.passes.planning.resources import SCRATCH_BYTES_PER_WARP, SUBTILE_COLUMNS
from gemmc.runtime.dtypes import DTYPES

if TYPE_CHECKING:
    from gemmc.passes.planning.candidate import Candidate

# An SM moves one warp's word a cycle between lanes, or through shared memory.
SHUFFLE_CYCLES = 1.0
MEETING_CYCLES = 150


def objection(candidate: Candidate) -> str | None:
    workload = candidate.workload
    if not workload.reshapes and all({*a.blocks} <= {1, WHOLE} for a in workload.inputs):
        return None
    layout, config = candidate.tiled.accumulator_layout, candidate.config
    shape = f"tile = {cross(config.tile)} on {cross(config.warps)} warps"
    covers = [cover for reshape in workload.reshapes for cover in (reshape.before, reshape.after)]
    covers += [(access.block_along(M), access.block_along(N)) for access in workload.inputs]
    for block in (_block(cover, layout) for cover in covers):
        if not layout.has_windows(block):
            return (
                f"{shape} multiplies {cross(layout.shape)} elements at a time, of which a warp "
                f"holds runs of {cross(_held(layout))}; the epilogue's blocks of {cross(block)} "
                "must divide each of those or be a multiple of it"
            )
    return None


def blocks_span_tiles(candidate: Candidate) -> bool:
    """Then tiles meet in further launches, and a block that is spread back repeats the product."""
    reductions = (each for each in candidate.workload.reshapes if each.kind == "reduce")
    return any(_spans(each.after, candidate.accumulator_shape) for each in reductions)


def scratch_bytes(candidate: Candidate) -> int:
    """The shared memory in which a block's warps meet."""
    reductions = [reshape for reshape in candidate.workload.reshapes if reshape.kind == "reduce"]
    if not any(_warps_met(each, candidate.tiled.accumulator_layout) > 1 for each in reductions):
        return 0
    return candidate.tile_warps * candidate.schedule.teams * SCRATCH_BYTES_PER_WARP


def epilogue_cycles(candidate: Candidate) -> float:
    """What its shuffles and barriers add to one tile's epilogue."""
    moving = [reshape for reshape in candidate.workload.reshapes if reshape.kind != "spread"]
    if not moving:
        return 0
    layout = candidate.tiled.accumulator_layout
    return candidate.parts * sum(_cycles(each, layout, candidate.tile_warps) for each in moving)


def partial_bytes(candidate: Candidate) -> int:
    """What a tile's reductions across tiles leave in the workspace.

    Those that follow one another, as in a softmax, share their buffer.
    """
    workload = candidate.workload
    covers = {
        reshape.after
        for reshape in workload.reshapes
        if reshape.kind == "reduce"
        and (
            WHOLE in reshape.after
            or reshape.across_batch
            or _spans(reshape.after, candidate.accumulator_shape)
        )
    }
    blocks = (_block(cover, candidate.tiled.accumulator_layout) for cover in covers)
    elements = sum(math.prod(candidate.footprint) // math.prod(block) for block in blocks)
    return elements * DTYPES[workload.product.dtype].bytes


def _cycles(reshape: Reshape, layout: RegisterLayout, warps: int) -> float:
    before, after = _block(reshape.before, layout), _block(reshape.after, layout)
    levels = (layout.lanes_within(after) & ~layout.lanes_within(before)).bit_count()
    # Each subtile shuffles its own results, and warps meet over the finished ones.
    subtile = (layout.warp_extent(ROW), SUBTILE_COLUMNS)
    values = len(layout.offsets) / _registers_within(layout, tuple(map(min, after, subtile)))
    moves = values * (levels if reshape.kind == "reduce" else min(levels, 1))
    if (peers := _warps_met(reshape, layout)) == 1:
        return SHUFFLE_CYCLES * warps * moves
    finished = len(layout.offsets) / _registers_within(layout, after)
    meetings = math.ceil(layout.warp_extent(COLUMN) / max(after[COLUMN], SUBTILE_COLUMNS))
    return SHUFFLE_CYCLES * warps * (moves + finished * (peers + 1)) + meetings * MEETING_CYCLES


def _registers_within(layout: RegisterLayout, block: tuple[int, ...]) -> int:
    return math.prod(
        min(extent, -(-block[dim] // stride)) for extent, dim, stride in layout.register
    )


def _warps_met(reshape: Reshape, layout: RegisterLayout) -> int:
    before, after = (
        layout.warps_within(_block(c, layout)) for c in (reshape.before, reshape.after)
    )
    return 1 << (after & ~before).bit_count()


def _block(cover: tuple[int, int], layout: RegisterLayout) -> Point:
    """Within one tile."""
    rows, columns = (
        n if size == WHOLE or size % n == 0 else size
        for size, n in zip(cover, layout.shape, strict=True)
    )
    return rows, columns


def _spans(cover: tuple[int, int], shape: Point) -> bool:
    return cover[ROW] > shape[ROW] or cover[COLUMN] > shape[COLUMN]


def _held(layout: RegisterLayout) -> Point:
    return layout.warp_extent(ROW), layout.warp_extent(COLUMN)
