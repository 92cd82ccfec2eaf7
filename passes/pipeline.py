"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from gemmc.dialect.verify.function import verify
from gemmc.lowering.emit.program import build_program
from gemmc.passes.configure.cut_kernels import CutKernels
from gemmc.passes.configure.fold_sums import FoldSums
from gemmc.passes.configure.fuse_heads import FuseHeads
from gemmc.passes.configure.selection import SelectAtom, SelectStages, SelectTiling
from gemmc.passes.configure.swap_operands import SwapOperands
from gemmc.passes.convert_to_nvvm import ConvertToNvvm
from gemmc.passes.epilogue.deal_blocks import DealBlocks
from gemmc.passes.epilogue.split_epilogue import SplitEpilogue
from gemmc.passes.layout.assign_layouts import AssignLayouts
from gemmc.passes.mainloop.delay_await import DelayAwait
from gemmc.passes.mainloop.overlap_mma import OverlapMma
from gemmc.passes.mainloop.pipeline_copies import PipelineCopies
from gemmc.passes.mainloop.prefetch import LoadEarly, PrefetchFragments, PrefetchScales, WaitEarly
from gemmc.passes.mainloop.rest_warps import RestWarps
from gemmc.passes.mainloop.specialize_warps import SpecializeWarps
from gemmc.passes.mainloop.stage_copies import StageCopies
from gemmc.passes.mainloop.stage_sums import StageSums
from gemmc.passes.mainloop.take_turns import TakeTurns
from gemmc.passes.schedule.claim_tiles import ClaimTiles
from gemmc.passes.schedule.schedule_tiles import ScheduleTiles
from gemmc.passes.schedule.split_launches import SplitLaunches
from gemmc.passes.tiling.sweep import TileSweep
from gemmc.passes.tiling.tile import Tile
from gemmc.passes.utils.base import Pass
from gemmc.runtime.format.description import Program

PIPELINE: tuple[type[Pass], ...] = (
    FoldSums,
    FuseHeads,
    CutKernels,
    SelectAtom,
    SelectTiling,
    SelectStages,
    SwapOperands,
    Tile,
    TileSweep,
    SplitLaunches,
    ScheduleTiles,
    AssignLayouts,
    SplitEpilogue,
    DealBlocks,
    StageCopies,
    StageSums,
    OverlapMma,
    PipelineCopies,
    PrefetchFragments,
    PrefetchScales,
    SpecializeWarps,
    TakeTurns,
    RestWarps,
    WaitEarly,
    LoadEarly,
    DelayAwait,
    ClaimTiles,
    ConvertToNvvm,
)


def compile_module(
    module: ir.Module, build: Callable[[ir.Operation, str], Program] = build_program
) -> Program:
    """Runs every pass on `module`, in place, and assembles its one function's program."""
    source = str(module)
    verify(module.operation)
    for pass_type in PIPELINE:
        pass_type().run(module.operation)
    return build(module.operation, source)
