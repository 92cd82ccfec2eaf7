from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from gemmc.dialect.ir.scf_builder import find_all, terminator_of, users_of
from gemmc.dialect.ops.pipeline import Pipeline
from gemmc.dialect.ops.tile import Load
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.rewriting import erase_unused, rotate

# All that is carried into the next k-tile is held twice, beside the accumulators.
MAX_REGISTERS = 12


@dataclass(frozen=True)
class PrefetchScales(MainloopPass):
    """Loads a k-tile's scales and zero points during the one before. Optional.

    Before:  for k: s = load scales[k]; acc += mma(...) * s
    After:   s = load scales[0]
             for k: next = load scales[k + 1]; acc += mma(...) * s; s = next

    They come straight from global memory, whose latency is about that of a whole k-tile. A load
    past the last scale block reads nothing.
    """

    name = "gemm-prefetch-scales"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        if not find_all(function, Pipeline):
            return
        loads = find_all(mainloop, Load)
        is_rotated = any(terminator_of(mainloop.body) in users_of(load.result) for load in loads)
        if loads and not is_rotated and sum(load.registers() for load in loads) <= MAX_REGISTERS:
            # Ahead of the wait for the operands, past which ptxas does not delay them.
            rotate(mainloop, loads, before=next(op for op in mainloop.body if op not in loads))
            erase_unused(function)
