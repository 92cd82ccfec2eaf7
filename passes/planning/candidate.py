"""A config applied to a workload on a target, with all that follows from it."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from gemmc.dialect.hardware.atoms import SHARED, Atom, TiledAtom
from gemmc.dialect.hardware.copy_kinds import (
    CP_ASYNC,
    PLAIN,
    QUEUE_BYTES,
    TMA,
    access_width,
    pipeline_bytes,
)
from gemmc.dialect.hardware.layouts import (
    BRICK_ROWS,
    BUFFER_ALIGNMENT,
    CELL_BYTES,
    COLUMN,
    ROW,
    TENSOR_COLUMNS,
    WORD_BYTES,
    LineLayout,
    Point,
    ScaleLayout,
    SharedLayout,
    TensorLayout,
)
from gemmc.dialect.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    WARP_SIZE,
    WARPGROUP_WARPS,
    Target,
)
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config, Schedule
from gemmc.dialect.plan.kernel_plan import (
    BARRIERS,
    CONSUMER,
    EPILOGUE,
    OPERANDS,
    SCALES,
    SCRATCH,
    SUMS,
    TENSOR_ADDRESS,
    TILE_QUEUE,
    KernelPlan,
    OperandCopy,
    Region,
    RoleBudget,
)
from gemmc.dialect.plan.workload import WHOLE, K, M, N, Reshape, Workload
from gemmc.passes.planning import resources
from gemmc.passes.planning.recipe import Recipe, recipe_for
from gemmc.passes.planning.resources import MAX_STREAM_K_TILES, ScaleLoad, Splitting, padded
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import METADATA_DEPTH, METADATA_ROWS, METADATA_WORDS

# A warp's columns, when its registers cannot hold a partial sum for all of them.
_SLICED_STRIP = 256
# What a thread needs beyond its tiles, for addresses and loop counters.
_BOOKKEEPING_REGISTERS = 24
_MAX_EPILOGUE_STAGES = 4
# One stage of the sums in tensor memory is filled while the other is read.
_MAX_SUM_STAGES = 2


@dataclass(frozen=True)
class Candidate:
    """A config under consideration. `workload` is as the kernel computes it, after any swap."""

    workload: Workload
    target: Target
    atom: Atom
    config: Config

    def varied(self, stages: int, raster: int, cluster: tuple[int, int]) -> Candidate:
        """A copy with these fields changed. It keeps what is cached, as none depends on them."""
        config = replace(self.config, stages=stages, raster=raster, cluster=cluster)
        other = Candidate(self.workload, self.target, self.atom, config)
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
    def accumulator_slices(self) -> Point:
        """The slices down and across an accumulator that promotes. They share one partial sum."""
        if not (self.recipe.promotes and self.atom.asynchronous):
            return 1, 1
        whole = TiledAtom(self.atom, *self.footprint, self.config.warps)
        return whole.row_repeats, 2 if whole.strip == _SLICED_STRIP else 1

    @cached_property
    def cuts(self) -> Point:
        """The accumulators down the tile, and across."""
        down, across = self.workload.accumulators
        return down * self.accumulator_slices[ROW], across * self.accumulator_slices[COLUMN]

    @cached_property
    def parts(self) -> int:
        return self.cuts[ROW] * self.cuts[COLUMN]

    @cached_property
    def accumulator_shape(self) -> Point:
        rows, columns, _ = self.config.tile
        return rows // self.cuts[ROW], columns // self.cuts[COLUMN]

    @cached_property
    def tiled(self) -> TiledAtom:
        """The atom, repeated over one accumulator."""
        return TiledAtom(self.atom, *self.accumulator_shape, self.config.warps)

    @cached_property
    def reductions(self) -> list[Reshape]:
        return [reshape for reshape in self.workload.reshapes if reshape.kind == "reduce"]

    def window(self, cover: Point) -> Point:
        """What one accumulator holds of a window that covers so many rows and columns."""
        rows, columns = (
            n if size == WHOLE or size % n == 0 else size
            for size, n in zip(cover, self.accumulator_shape, strict=True)
        )
        return rows, columns

    def windows(self, reshape: Reshape) -> tuple[Point, Point]:
        """The two between which it moves values. An exchange keeps each half in its order."""
        rows, columns = after = self.window(reshape.after)
        halves = max(rows // 2, 1), max(columns // 2, 1)
        return halves if reshape.kind == "exchange" else self.window(reshape.before), after

    def spans_tiles(self, reshape: Reshape) -> bool:
        return any(map(operator.gt, reshape.after, self.accumulator_shape))

    def reducing_warps(self, reshape: Reshape) -> int:
        """How many warps have a part in one of its results."""
        layout = self.tiled.accumulator_layout
        before, after = map(layout.warps_within, self.windows(reshape))
        return 1 << (after & ~before).bit_count()

    @cached_property
    def splitting(self) -> Splitting:
        return Splitting(self.config, self.accumulator_registers * self.tile_warps * WARP_SIZE * 4)

    @property
    def deepest_k(self) -> int | None:
        """The largest K that the kernel's guard takes."""
        limits = [self.recipe.deepest_k]
        if self.config.split_k == STREAM:
            limits.append(MAX_STREAM_K_TILES * self.config.tile[2])
        return min(filter(None, limits), default=None)

    @cached_property
    def stage_layouts(self) -> tuple[SharedLayout, SharedLayout]:
        """One accumulator's left operand, and its right one."""

        def layout(side: int) -> SharedLayout:
            path, k_dim = self.recipe.paths[side], 1 - side
            depth = self.config.tile[2] // DTYPES[path.staged_dtype].per_byte
            depth //= self.atom.sparsity(side)
            shape = (
                (depth, self.tiled.columns // self.atom.ctas) if side else (self.tiled.rows, depth)
            )
            contiguous = k_dim if path.access.contiguous_axis == K else side
            # A strip must start on a panel, unless threads address it and it subdivides one.
            subdivides = not self.atom.reads(side, SHARED) and self.tiled.strip.bit_count() == 1
            unit = self.tiled.width if (side, contiguous) == (1, COLUMN) and not subdivides else 0
            return SharedLayout.widest(shape, DTYPES[path.staged_dtype].bytes, contiguous, unit)

        return layout(0), layout(1)

    @cached_property
    def scale_layouts(self) -> list[ScaleLayout]:
        """Those of one accumulator's block scales, if the instruction takes any."""
        if not self.atom.scale_block:
            return []
        count = self.config.tile[2] // self.atom.scale_block
        shapes = (self.tiled.rows, count), (count, self.tiled.columns)
        return [ScaleLayout(shape, 1, 1 - side, WORD_BYTES) for side, shape in enumerate(shapes)]

    @cached_property
    def metadata_layouts(self) -> list[LineLayout]:
        """That of one accumulator's metadata, if its left operand is sparse."""
        words = self.config.tile[2] // METADATA_DEPTH * METADATA_WORDS
        shape = self.tiled.rows // METADATA_ROWS, words
        return [LineLayout(shape, WORD_BYTES, COLUMN)] if self.atom.sparse else []

    @cached_property
    def operand_bytes(self) -> list[int]:
        """What a stage holds of the left operand, and of the right."""
        return [
            layout.bytes * cuts for layout, cuts in zip(self.stage_layouts, self.cuts, strict=True)
        ]

    @cached_property
    def copies(self) -> list[OperandCopy]:
        copies = []
        for path, layout in zip(self.recipe.paths, self.stage_layouts, strict=True):
            width = access_width(path.access.align)
            via = TMA if self.target.has_tma and path.access.suits_tma else CP_ASYNC
            if path.unpacked_by_copy or width < WORD_BYTES:
                via = PLAIN
            copies.append(OperandCopy(via, width, layout.swizzle))
        return copies

    @cached_property
    def scale_copies(self) -> list[OperandCopy]:
        """TMA copies only scales that lie in bricks already, and only whole bricks."""
        copies, ragged_axis = [], self.workload.tiles.unaligned_axis
        for path, layout, axis in zip(self.recipe.paths, self.scale_layouts, (M, N), strict=False):
            assert path.scaled_by_atom
            width = access_width(path.scaled_by_atom.depth_run)
            is_whole = layout.rows % BRICK_ROWS == 0 and axis != ragged_axis
            is_whole &= path.scaled_by_atom.swizzled
            if is_whole and width == CELL_BYTES and self.copies_by_tma:
                copies.append(OperandCopy(TMA, width, layout.swizzle))
            else:
                via = CP_ASYNC if width >= WORD_BYTES else PLAIN
                copies.append(OperandCopy(via, min(width, WORD_BYTES), layout.swizzle))
        return copies

    @cached_property
    def all_copies(self) -> list[OperandCopy]:
        """In the plan's order. Metadata goes the way of its values, but at least by the word."""
        via, width = self.copies[0].via, max(self.copies[0].width, WORD_BYTES)
        metadata = (OperandCopy(via, width, layout.mode) for layout in self.metadata_layouts)
        return [*self.copies, *self.scale_copies, *metadata]

    @property
    def threads_copy_scales(self) -> bool:
        return bool(self.stageable_scales) or any(copy.via != TMA for copy in self.scale_copies)

    @property
    def _copies_few_scales(self) -> bool:
        """Whether they are only a narrowed operand's, in whole cells. Its consumers need room."""
        return self.recipe.paths[0].narrowed and all(
            (load.side, load.width, load.repeats) == (0, CELL_BYTES, 1)
            for load in self.stageable_scales
        )

    @cached_property
    def copies_by_tma(self) -> bool:
        return all(copy.via == TMA for copy in self.copies)

    @cached_property
    def scale_loads(self) -> list[ScaleLoad]:
        workload, depth = self.workload, self.config.tile[2]
        ragged_axis = workload.tiles.unaligned_axis
        return [
            load
            for side, (access, axis) in enumerate(zip(workload.operands, (M, N), strict=True))
            for load in resources.scale_loads(
                self.tiled, side, access, depth, self.cuts[side], axis == ragged_axis
            )
            if access.scalings[load.scaling] != self.recipe.paths[side].scaled_by_atom
        ]

    @cached_property
    def stageable_scales(self) -> list[ScaleLoad]:
        return [load for load in self.scale_loads if load.can_be_staged]

    @property
    def staged_scales(self) -> list[ScaleLoad]:
        """The loads that pass through the pipeline: all that can, or none if some do not fit."""
        return self.stageable_scales if self.shared_sizes()[SCALES] else []

    @cached_property
    def consumer_warps(self) -> int:
        return self.tile_warps * self.schedule.consumer_groups

    @cached_property
    def roles(self) -> dict[str, RoleBudget]:
        # A producer needs more registers to gather scales, or to follow groups or K slices. One
        # whose threads copy the operands keeps a batch of addresses and data; but if they copy
        # only gathered rows, in whole cells, it keeps little more than where those start.
        is_plain = self.config.split_k == 1 and self.workload.tiles.are_uniform
        gathers_scales = self.threads_copy_scales and not self._copies_few_scales
        is_plain &= not (gathers_scales or self.atom.uses_tensor_memory)
        holds_data = not self.copies_by_tma or any(x.via == PLAIN for x in self.scale_copies)
        kept = 88 if holds_data else 24 if is_plain else 40
        by_threads = [copy for copy in self.all_copies if copy.via != TMA]
        if [(copy.via, copy.width) for copy in by_threads] == [(CP_ASYNC, CELL_BYTES)]:
            kept = 56
        # With several scales' addresses on each side of the tile, ptxas spilled in 40.
        if {x.side for x in self.stageable_scales if x.bytes > WARP_SIZE * x.width} == {0, 1}:
            kept = max(kept, 56)
        # The warp that issues MMAs for tensor memory counts as a producer, of sums.
        is_crowded = self.atom.uses_tensor_memory and not self.copies_by_tma
        warps = WARPGROUP_WARPS * (1 + is_crowded)
        return resources.plan_roles(self.consumer_warps, kept * self.schedule.specialized, warps)

    @cached_property
    def _sum_columns(self) -> int:
        """What one stage takes of tensor memory: all the accumulators, or one partial sum."""
        columns = TensorLayout(self.accumulator_shape, ROW).columns
        return columns if self.recipe.promotes else columns * self.parts

    def tensor_columns(self, stages: int | None = None) -> dict[str, int]:
        """Each region of tensor memory. Block scales have the operands' stages there too."""
        if not self.atom.uses_tensor_memory:
            return {}
        scales = (stages or self.config.stages) * sum(
            TensorLayout(layout.shape, side).columns * self.cuts[side]
            for side, layout in enumerate(self.scale_layouts)
        )
        sum_stages = max(1, min((TENSOR_COLUMNS - scales) // self._sum_columns, _MAX_SUM_STAGES))
        return {SUMS: sum_stages * self._sum_columns} | ({SCALES: scales} if scales else {})

    def shared_sizes(self, stages: int | None = None) -> dict[str, int]:
        """Each region's bytes. Stores by TMA get as many epilogue stages as fit."""
        stages, target = stages or self.config.stages, self.target
        turns = self.schedule.consumer_groups
        if stages in self._sizes_by_stages:
            return self._sizes_by_stages[stages]
        meeting = (x for x in self.workload.reshapes if x.kind in ("exchange", "reduce"))
        needs_scratch = any(self.reducing_warps(each) > 1 for each in meeting)
        epilogue_stage = self.consumer_warps * resources.EPILOGUE_STAGE_BYTES
        sum_stages = self.tensor_columns(stages).get(SUMS, 0) // self._sum_columns
        is_grouped = not self.workload.tiles.are_uniform
        sizes = self._sizes_by_stages[stages] = {
            OPERANDS: sum(
                padded(layout.bytes * stages, BUFFER_ALIGNMENT) * strips
                for layouts in (self.stage_layouts, self.scale_layouts, self.metadata_layouts)
                for layout, strips in zip(layouts, self.cuts, strict=False)
            ),
            EPILOGUE: epilogue_stage,
            SCALES: sum(
                padded(load.bytes * stages, CELL_BYTES) * load.repeats
                for load in self.stageable_scales
            ),
            SCRATCH: needs_scratch * self.consumer_warps * resources.SCRATCH_BYTES_PER_WARP,
            TENSOR_ADDRESS: CELL_BYTES * self.atom.uses_tensor_memory,
            TILE_QUEUE: QUEUE_BYTES * (self.schedule.specialized and is_grouped),
            BARRIERS: pipeline_bytes(stages * target.has_tma + turns * (turns > 1) + sum_stages),
        }
        if sum(sizes.values()) > target.shared_bytes:
            sizes[SCALES] = 0
        if target.has_tma:
            room = (target.shared_bytes - sum(sizes.values())) // epilogue_stage
            sizes[EPILOGUE] *= max(1, min(1 + room, _MAX_EPILOGUE_STAGES))
        return sizes

    def shared_bytes(self, stages: int | None = None) -> int:
        return sum(self.shared_sizes(stages).values())

    @cached_property
    def _sizes_by_stages(self) -> dict[int, dict[str, int]]:
        return {}

    @property
    def kernel_plan(self) -> KernelPlan:
        sizes = self.shared_sizes()
        starts = zip(sizes.items(), accumulate(sizes.values(), initial=0), strict=False)
        regions = {name: Region(start, size) for (name, size), start in starts if size}
        return KernelPlan(self.all_copies, self.roles, regions, self.tensor_columns())

    @cached_property
    def elements_per_thread(self) -> int:
        rows, columns, _ = self.config.tile
        return rows * columns // (self.tile_warps * WARP_SIZE)

    @cached_property
    def accumulator_registers(self) -> int:
        """The registers that last from one k-tile to the next."""
        dtype = self.workload.product.dtype if self.recipe.promotes else self.atom.accumulator
        return self.elements_per_thread * DTYPES[dtype].bytes // 4

    def operand_elements(self, side: int, depth: int) -> int:
        """How many of an operand's elements a thread takes into registers for `depth` of K."""
        if not self.recipe.paths[side].in_registers:
            return 0
        extent = self.tiled.strip if side else self.tiled.rows // self.config.warps[ROW]
        return extent * depth // self.atom.sparsity(side) // WARP_SIZE

    @cached_property
    def needed_registers(self) -> int:
        recipe, atom = self.recipe, self.atom
        needed = self.accumulator_registers + _BOOKKEEPING_REGISTERS
        if recipe.promotes:
            needed += self.elements_per_thread // self.parts * DTYPES[atom.accumulator].bytes // 4
        for side, path in enumerate(recipe.paths):
            # An asynchronous instruction holds a whole span. Where warps meet at a barrier, the
            # next slice loads while this one is multiplied.
            slices = 1 if self.target.has_tma else 2
            depth = recipe.span if atom.asynchronous else slices * recipe.slice
            elements = self.operand_elements(side, depth) * (3 if path.split else 1)
            needed += elements * DTYPES[path.dtype].bytes // DTYPES[path.dtype].per_byte // 4
        if atom.scale_block and not atom.uses_tensor_memory:
            needed += self.tiled.row_repeats + self.tiled.strip // atom.n
        if atom.sparse:
            needed += self.tiled.row_repeats * -(-recipe.span // METADATA_DEPTH)
        return needed + self.scale_registers

    @cached_property
    def scale_registers(self) -> int:
        """A thread's registers for scales. It holds two of every eight rows or columns."""
        extents = (
            self.config.tile[ROW] // self.config.warps[ROW],
            self.tiled.strip * self.cuts[COLUMN],
        )
        return sum(
            1 if scaling.outer < 0 else -(-extent // max(scaling.outer, 8 if side == 0 else 4))
            for side, (path, extent) in enumerate(zip(self.recipe.paths, extents, strict=True))
            for scaling in (*path.scaled_in_place, *path.scaled_by_promotion)
        )

    @property
    def available_registers(self) -> int:
        return self.roles[CONSUMER].registers

    def resident_ctas(self, stages: int | None = None) -> int:
        """How many CTAs an SM holds at once."""
        if self.schedule.specialized:
            return 1
        per_cta = self.shared_bytes(stages) + RESERVED_SHARED_BYTES
        by_shared = (self.target.shared_bytes + RESERVED_SHARED_BYTES) // per_cta
        # ptxas spends registers freely when nothing bounds it.
        registers = min(2 * self.needed_registers, MAX_THREAD_REGISTERS)
        return min(by_shared, max(1, REGISTERS_PER_SM // (registers * self.tile_warps * WARP_SIZE)))
