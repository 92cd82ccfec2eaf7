"""A config applied to a workload on a target, with all that follows from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from gemmc.dialect.atoms import Atom, TiledAtom
from gemmc.dialect.config import SCHEDULES, Config, Schedule
from gemmc.dialect.layouts import COLUMN, ROW, SharedLayout
from gemmc.dialect.targets import REGISTERS_PER_SM, RESERVED_SHARED_BYTES, WARP_SIZE, Target
from gemmc.dialect.transfers import TMA
from gemmc.dialect.workload import K, Workload
from gemmc.passes.planning import resources
from gemmc.runtime.dtypes import DTYPES


@dataclass(frozen=True)
class Candidate:
    """`workload` is as the kernel computes it: after the swap, if the config asks for one."""

    workload: Workload
    target: Target
    atom: Atom
    config: Config

    @property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.config.schedule]

    @property
    def team_warps(self) -> int:
        return self.config.warps[ROW] * self.config.warps[COLUMN]

    @property
    def cluster_size(self) -> int:
        return self.config.cluster[ROW] * self.config.cluster[COLUMN]

    @property
    def tiled(self) -> TiledAtom:
        rows, columns, _ = self.config.tile
        return TiledAtom(self.atom, rows, columns, self.config.warps)

    @cached_property
    def stage_layouts(self) -> tuple[SharedLayout, SharedLayout]:
        rows, columns, depth = self.config.tile
        lhs, rhs = self.workload.lhs, self.workload.rhs
        lhs_contiguous = COLUMN if lhs.contiguous_axis == K else ROW
        rhs_contiguous = ROW if rhs.contiguous_axis == K else COLUMN
        lhs_bytes, rhs_bytes = DTYPES[lhs.dtype].bytes, DTYPES[rhs.dtype].bytes
        return (
            resources.stage_layout(self.tiled, 0, (rows, depth), lhs_bytes, lhs_contiguous),
            resources.stage_layout(self.tiled, 1, (depth, columns), rhs_bytes, rhs_contiguous),
        )

    @property
    def load_methods(self) -> list[str]:
        return [
            resources.load_method(self.target, resources.access_width(operand.align))
            for operand in (self.workload.lhs, self.workload.rhs)
        ]

    @property
    def copies_by_tma(self) -> bool:
        return all(method == TMA for method in self.load_methods)

    def shared(self, stages: int | None = None) -> resources.SharedPlan:
        sizes = [layout.bytes for layout in self.stage_layouts]
        stages = stages or self.config.stages
        return resources.plan_shared(
            self.target, sizes, stages, self.team_warps, self.schedule.teams
        )

    @property
    def accumulator_registers(self) -> int:
        rows, columns, _ = self.config.tile
        return resources.accumulator_registers(rows, columns, self.team_warps)

    @property
    def operand_registers(self) -> int:
        """Those of one instruction's K."""
        tiled, atom = self.tiled, self.atom
        lhs = tiled.rows // tiled.warps[ROW] * DTYPES[atom.lhs].bytes if atom.lhs_layout else 0
        rhs = tiled.strip * DTYPES[atom.rhs].bytes if atom.rhs_layout else 0
        return (lhs + rhs) * atom.k // (4 * WARP_SIZE)

    @property
    def needed_registers(self) -> int:
        """Operands count twice, as the next step's load while this step's are multiplied."""
        tiles = self.accumulator_registers + 2 * self.operand_registers
        return tiles + resources.BOOKKEEPING_REGISTERS

    @cached_property
    def available_registers(self) -> int:
        return resources.plan_registers(
            self.team_warps * self.schedule.teams,
            self.schedule.specialized,
            self.copies_by_tma,
            self.accumulator_registers,
        ).consumer

    def resident_blocks(self, stages: int | None = None) -> int:
        """How many blocks an SM holds at once."""
        if self.schedule.specialized:
            return 1
        per_block = self.shared(stages).total + RESERVED_SHARED_BYTES
        by_shared = (self.target.shared_bytes + RESERVED_SHARED_BYTES) // per_block
        registers = self.needed_registers + resources.BOOKKEEPING_REGISTERS
        return min(by_shared, max(1, REGISTERS_PER_SM // (registers * self.team_warps * WARP_SIZE)))
