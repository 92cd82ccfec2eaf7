"""What the three selection passes share: each fills in its own fields of `gemm.config`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from mlir import ir

from gemmc.dialect.attributes import read, write
from gemmc.dialect.indexing import product_of
from gemmc.dialect.settings import CONFIG, TARGET, preset_of, target_of
from gemmc.dialect.shapes import hinted_sizes
from gemmc.dialect.summary import describe
from gemmc.dialect.targets import find_target
from gemmc.passes.base import Pass
from gemmc.passes.planning import plan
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
        config = plan(describe(function), hinted_sizes(function), target, preset)
        write(function, TARGET, target.name)
        write(function, CONFIG, preset | {name: getattr(config, name) for name in self.fills})
