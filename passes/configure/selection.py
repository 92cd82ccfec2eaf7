"""What the three selection passes share: each fills in its own fields of `gemm.config`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from mlir import ir

from gemmc.dialect.analysis.axes import product_of
from gemmc.dialect.analysis.signature import hinted_sizes
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.hardware.targets import Target, find_target
from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.function_attrs import CONFIG, TARGET, open_choices, preset_of, target_of
from gemmc.dialect.plan.config import Config, Preset
from gemmc.dialect.plan.workload import Sizes, Workload
from gemmc.passes.planning import plan
from gemmc.passes.utils.base import Pass
from gemmc.runtime.errors import Error


@dataclass(frozen=True)
class Selection(Pass):
    """Plans the whole kernel, so that what it writes leaves the later passes a legal choice."""

    fills: ClassVar[tuple[str, ...]]

    target: str | None = field(
        default=None,
        metadata={"help": "the GPU architecture; by default the function's, or sm_90a"},
    )

    def run_on_function(self, function: ir.OpView) -> None:
        if product_of(function) is None:
            return
        target = find_target(self.target) if self.target else target_of(function)
        if (stated := read(function, TARGET, target.name)) != target.name:
            raise Error(f"{self.name} was given target {target.name}, but {TARGET} is {stated}")
        preset = preset_of(function)
        # With nothing left to choose, it is for gemm-tile to check the config.
        if open_choices(preset):
            config = _planned(describe(function), hinted_sizes(function), target, preset)
            preset |= {name: getattr(config, name) for name in self.fills}
        write(function, TARGET, target.name)
        write(function, CONFIG, preset)


def _planned(workload: Workload, sizes: Sizes, target: Target, preset: Preset) -> Config:
    """An atom that would have been chosen anyway changes nothing, so the passes agree with jit."""
    if "atom" in preset and "tile" not in preset:
        with suppress(Error):
            free = plan(workload, sizes, target, {k: v for k, v in preset.items() if k != "atom"})
            if free.atom == preset["atom"]:
                return free
    return plan(workload, sizes, target, preset)
