"""The three selection passes, each of which fills in its own fields of `gemm.config`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from mlir import ir

from gemmc.dialect.analysis.axes import is_problem, sweep_of
from gemmc.dialect.analysis.extents import extents_of
from gemmc.dialect.analysis.kernels import require_one_kernel
from gemmc.dialect.analysis.signature import hinted_sizes
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.hardware.targets import Target, find_target
from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.function_attrs import (
    CONFIG,
    TARGET,
    card_of,
    open_choices,
    preset_of,
    target_of,
)
from gemmc.dialect.plan.config import Config, Preset
from gemmc.dialect.plan.workload import Sizes, Workload
from gemmc.passes.planning import best_candidate
from gemmc.passes.planning.sweeps import sweep_config
from gemmc.passes.utils.base import Pass
from gemmc.runtime.errors import Error


@dataclass(frozen=True)
class _SelectionPass(Pass):
    """Chooses a whole config, so that the part it writes leaves later passes a legal choice."""

    fills: ClassVar[tuple[str, ...]]

    target: str | None = field(
        default=None,
        metadata={"help": "the GPU architecture; by default the function's, or sm_90a"},
    )

    def run_on_function(self, function: ir.OpView) -> None:
        if not is_problem(function):
            return
        target = (
            find_target(self.target).on(card_of(function)) if self.target else target_of(function)
        )
        if (stated := read(function, TARGET, target.name)) != target.name:
            raise Error(f"{self.name} was given target {target.name}, but {TARGET} is {stated}")
        preset = preset_of(function)
        # With nothing left to choose, it is for gemm-tile to check the config.
        if open_choices(preset):
            require_one_kernel(function)
            workload, sizes = describe(function), hinted_sizes(function)
            if sweep_of(function):
                config = sweep_config(workload, sizes, extents_of(function).static)
            else:
                config = _chosen(workload, sizes, target, preset)
            preset |= {
                name: value for name, value in config.to_dict().items() if name in self.fills
            }
        write(function, TARGET, target.name)
        write(function, CONFIG, preset)


class SelectAtom(_SelectionPass):
    """Chooses the target's fastest tensor-core instruction for the operands' types.

    Before:  func.func @f(...)
    After:   func.func @f(...) attributes {gemm.config = {atom = "wgmma.m64k16"}, gemm.target = ...}
    """

    name = "gemm-select-atom"
    fills = ("atom",)


class SelectTiling(_SelectionPass):
    """Chooses the tile, warps, cluster, schedule and orientation of least estimated time.

    Before:  gemm.config = {atom = "wgmma.m64k16"}
    After:   gemm.config = {atom = "wgmma.m64k16", tile = array<i64: 128, 256, 64>,
                            warps = array<i64: 8, 1>, schedule = "cooperative", ...}
    """

    name = "gemm-select-tiling"
    fills = ("tile", "warps", "cluster", "schedule", "split_k", "swap_ab", "raster", "triangle")


class SelectStages(_SelectionPass):
    """Chooses how many k-tiles of the operands shared memory holds at once.

    Before:  gemm.config = {tile = array<i64: 128, 256, 64>, ...}
    After:   gemm.config = {tile = array<i64: 128, 256, 64>, stages = 4, ...}
    """

    name = "gemm-select-stages"
    fills = ("stages",)


def _chosen(workload: Workload, sizes: Sizes, target: Target, preset: Preset) -> Config:
    """The best config. Presetting the atom that it has anyway changes nothing, as under jit."""
    if "atom" in preset and "tile" not in preset:
        with suppress(Error):
            others = {name: value for name, value in preset.items() if name != "atom"}
            free = best_candidate(workload, sizes, target, others).config
            if free.atom == preset["atom"]:
                return free
    return best_candidate(workload, sizes, target, preset).config
