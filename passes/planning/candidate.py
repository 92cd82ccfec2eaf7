"""A config applied to a workload on a target, with all that follows from it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from gemmc.dialect.hardware.atoms import Atom, TiledAtom
from gemmc.dialect.hardware.copy_kinds import PLAIN, TMA
from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point, SharedLayout
from gemmc.dialect.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    WARP_SIZE,
    Target,
)
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config, Schedule
from gemmc.dialect.plan.workload import WHOLE, K, Workload
from gemmc.passes.planning import reshaping, resources
from gemmc.passes.planning.recipe import Recipe, recipe_for
from gemmc.passes.planning.splitting import MAX_STREAM_STEPS, Splitting
from gemmc.runtime.dtypes import DTYPES

# A warp's columns, when its registers cannot hold a partial sum for all of them.
_BANDED_STRIP = 256


@dataclass(frozen=True)
class Candidate:
    """`workload` is as the kernel computes it: after the swap, if the config asks for one."""

    workload: Workload
    target: Target
    atom: Atom
    config: Config

    def varied(self, stages: int, raster: int, cluster: tuple[int, int]) -> Candidate:
        """Nothing that is cached depends on these three, so the copy keeps it all."""
        config = replace(self.config, stages=stages, raster=raster, cluster=cluster)
        other = replace(self, config=config)
        vars(other).update(vars(self) | vars(other))
        return other

    @cached_property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.config.schedule]

    @cached_property
    def tile_warps(self) -> int:
        return self.config.tile_warps

    @property
    def cluster_size(self) -> int:
        return self.config.cluster[ROW] * self.config.cluster[COLUMN]

    @cached_property
    def recipe(self) -> Recipe:
        return recipe_for(self.workload, self.atom, *self.config.tile[COLUMN:])

    @cached_property
    def footprint(self) -> Point:
        """The rows and columns that a tile covers of each gate."""
        down, across = self.workload.accumulators
        return self.config.tile[ROW] // down, self.config.tile[COLUMN] // across

    @cached_property
    def bands(self) -> Point:
        """A tile that promotes is multiplied a band at a time, and all share one partial sum."""
        if not (self.recipe.promotes and self.atom.asynchronous):
            return 1, 1
        whole = TiledAtom(self.atom, *self.footprint, self.config.warps)
        return whole.row_repeats, 2 if whole.strip == _BANDED_STRIP else 1

    @cached_property
    def cuts(self) -> Point:
        """The accumulators down the tile, and across."""
        down, across = self.workload.accumulators
        return down * self.bands[ROW], across * self.bands[COLUMN]

    @cached_property
    def parts(self) -> int:
        return self.cuts[ROW] * self.cuts[COLUMN]

    @cached_property
    def accumulator_shape(self) -> Point:
        return self.config.tile[ROW] // self.cuts[ROW], self.config.tile[COLUMN] // self.cuts[
            COLUMN
        ]

    @cached_property
    def tiled(self) -> TiledAtom:
        """For one accumulator."""
        return TiledAtom(self.atom, *self.accumulator_shape, self.config.warps)

    @cached_property
    def splitting(self) -> Splitting:
        return Splitting(self.config, self.accumulator_registers * self.tile_warps * WARP_SIZE * 4)

    @property
    def deepest_k(self) -> int | None:
        """The kernel's guard refuses a larger K."""
        limits = [self.recipe.deepest_k]
        if self.config.split_k == STREAM:
            limits.append(MAX_STREAM_STEPS * self.config.tile[2])
        return min(filter(None, limits), default=None)

    @cached_property
    def stage_layouts(self) -> tuple[SharedLayout, SharedLayout]:
        """One accumulator's left operand, and its right one."""

        def layout(side: int) -> SharedLayout:
            path, k_dim = self.recipe.paths[side], 1 - side
            depth = self.config.tile[2] // DTYPES[path.staged_dtype].per_byte
            shape = (depth, self.tiled.columns) if side else (self.tiled.rows, depth)
            contiguous = k_dim if path.access.contiguous_axis == K else side
            size = DTYPES[path.staged_dtype].bytes
            return resources.stage_layout(self.tiled, side, shape, size, contiguous)

        return layout(0), layout(1)

    @cached_property
    def stage_bytes(self) -> list[int]:
        lhs, rhs = self.stage_layouts
        return [lhs.bytes] * self.cuts[ROW] + [rhs.bytes] * self.cuts[COLUMN]

    @cached_property
    def operand_bytes(self) -> list[int]:
        """What a stage holds of the left operand, and of the right."""
        return [
            layout.bytes * cuts for layout, cuts in zip(self.stage_layouts, self.cuts, strict=True)
        ]

    @cached_property
    def vector_bytes(self) -> list[int]:
        """About what a stage holds of scales and zero points."""
        sizes = []
        for side, path in enumerate(self.recipe.paths):
            extent = self.accumulator_shape[side]
            for scaling in (*path.scaled_in_place, *path.scaled_by_promotion):
                held = self.tiled.accumulator_layout.warp_extent(side)
                entries = 1 if scaling.outer == WHOLE else extent // math.gcd(scaling.outer, held)
                count = self.config.tile[2] // math.gcd(self.config.tile[2], scaling.depth)
                count *= self.cuts[side] * (1 + scaling.has_zeros)
                sizes += [entries * DTYPES[scaling.dtype].bytes] * count
        return sizes

    @cached_property
    def load_methods(self) -> list[str]:
        return [
            PLAIN
            if path.unpacked_by_copy
            else resources.load_method(self.target, resources.access_width(path.access.align))
            for path in self.recipe.paths
        ]

    @cached_property
    def copies_by_tma(self) -> bool:
        return all(method == TMA for method in self.load_methods)

    def shared(self, stages: int | None = None) -> resources.SharedPlan:
        stages, teams = stages or self.config.stages, self.schedule.teams
        return resources.plan_shared(
            self.target, self.stage_bytes, stages, self.tile_warps, teams, self.unswizzled(stages)
        )

    def unswizzled(self, stages: int) -> list[int]:
        """The sizes of the further buffers."""
        return [*(size * stages for size in self.vector_bytes), self._scratch_bytes]

    @cached_property
    def _scratch_bytes(self) -> int:
        return reshaping.scratch_bytes(self)

    @cached_property
    def elements_per_thread(self) -> int:
        rows, columns, _ = self.config.tile
        return rows * columns // (self.tile_warps * WARP_SIZE)

    @cached_property
    def accumulator_registers(self) -> int:
        """Those that last from one k-tile to the next."""
        dtype = self.workload.product.dtype if self.recipe.promotes else self.atom.accumulator
        return self.elements_per_thread * DTYPES[dtype].bytes // 4

    def operand_elements(self, side: int, depth: int) -> int:
        """How many of an operand's elements a thread takes into registers for `depth` of K."""
        if not self.recipe.paths[side].in_registers:
            return 0
        extent = self.tiled.strip if side else self.tiled.rows // self.config.warps[ROW]
        return extent * depth // WARP_SIZE

    @cached_property
    def needed_registers(self) -> int:
        recipe, atom = self.recipe, self.atom
        needed = self.accumulator_registers + resources.BOOKKEEPING_REGISTERS
        if recipe.promotes:
            needed += self.elements_per_thread // self.parts * DTYPES[atom.accumulator].bytes // 4
        for side, path in enumerate(recipe.paths):
            # An asynchronous instruction holds a whole span. Where warps meet at a barrier, the
            # next slice loads while this one is multiplied.
            slices = 1 if self.target.has_tma else 2
            depth = recipe.span if atom.asynchronous else slices * recipe.slice
            elements = self.operand_elements(side, depth) * (3 if path.split else 1)
            needed += elements * DTYPES[path.dtype].bytes // DTYPES[path.dtype].per_byte // 4
        return needed + self.scale_registers

    @cached_property
    def scale_registers(self) -> int:
        """A thread holds two of every eight rows or columns, and a scale for each of its blocks."""
        extents = (
            self.config.tile[ROW] // self.config.warps[ROW],
            self.tiled.strip * self.cuts[COLUMN],
        )
        return sum(
            1 if scaling.outer < 0 else -(-extent // max(scaling.outer, 8 if side == 0 else 4))
            for side, (path, extent) in enumerate(zip(self.recipe.paths, extents, strict=True))
            for scaling in (*path.scaled_in_place, *path.scaled_by_promotion)
        )

    @cached_property
    def available_registers(self) -> int:
        warps = self.tile_warps * self.schedule.teams
        is_busy = bool(self.vector_bytes) or self.config.split_k != 1
        is_busy |= not self.workload.tiles.are_uniform
        return resources.plan_registers(
            warps, self.schedule.specialized, self.copies_by_tma, is_busy
        ).consumer

    def resident_blocks(self, stages: int | None = None) -> int:
        """How many blocks an SM holds at once."""
        if self.schedule.specialized:
            return 1
        per_block = self.shared(stages).total + RESERVED_SHARED_BYTES
        by_shared = (self.target.shared_bytes + RESERVED_SHARED_BYTES) // per_block
        # ptxas spends registers freely when nothing bounds it.
        registers = min(2 * self.needed_registers, MAX_THREAD_REGISTERS)
        return min(by_shared, max(1, REGISTERS_PER_SM // (registers * self.tile_warps * WARP_SIZE)))
