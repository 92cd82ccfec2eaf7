from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.hardware.layouts import ROW
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import find_all, loop
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.group_table import UsedRows
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import Release, Wait
from gemmc.dialect.ops.tile import WarpOrigin
from gemmc.dialect.ops.warp_specialize import AwaitTurn, PassTurn, Specialize
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import mainloop_of
from gemmc.passes.utils.rewriting import Cloner


class RestWarps(Pass):
    """Lets a consumer's warps skip their MMAs if none of their rows is used. Optional.

    Before:  used_rows n; for k < k_tiles: wait p; mma; release p
    After:   own = my first row < n ? k_tiles : 0
             for k < k_tiles - own: wait p; release p
             for k < own: wait p; mma; release p

    A group's last tile is half empty on average. The other warps then have the tensor cores to
    themselves. If warps take turns, those that rest keep passing theirs on.
    """

    name = "gemm-rest-warps"

    def run_on_function(self, function: ir.OpView) -> None:
        for used in find_all(function, UsedRows):
            mainloop = mainloop_of(function)
            is_consumers = mainloop and find_all(function, Specialize) and find_all(mainloop, Mma)
            # A loop that has been skewed lies in a branch, and has MMAs on either side.
            is_whole = is_consumers and mainloop.operation.block == used.operation.block
            if is_whole and _has_later_rows(mainloop):
                _rest(mainloop, Int(used.count))
            used.erase()


def _has_later_rows(mainloop: Any) -> bool:
    """Whether some of the warps that issue an MMA together start below others."""
    height = find_all(mainloop, Mma)[0].instruction.m
    digits = register_layout(mainloop.results[0]).warp
    return any(digit.dim == ROW and digit.stride >= height for digit in digits)


def _rest(mainloop: Any, used_rows: Int) -> None:
    wait, height = find_all(mainloop, Wait)[0], find_all(mainloop, Mma)[0].instruction.m

    def pass_on(k_tile: Int, _: list[Value]) -> None:
        cloner = Cloner.at(mainloop, k_tile)
        Release.emit(list(cloner.clone(wait).operands))
        for op in mainloop.body:
            if isinstance(op, (AwaitTurn, PassTurn)):
                cloner.clone(op)

    with ir.InsertionPoint(mainloop):
        row = Int(WarpOrigin.emit([mainloop.initArgs[0]], [i32()] * 2).row)
        is_busy, k_tiles = row - row % height < used_rows, Int(mainloop.upperBound)
        loop(Int(0), Int(0).where(is_busy, k_tiles), Int(1), [], pass_on)
        mainloop.operands[1] = k_tiles.where(is_busy, 0).value
    # Where MMAs overlap, the last stage is released after the loop, if it had any k-tile.
    ops = list(mainloop.operation.block)
    for guard in (op for op in ops[ops.index(mainloop) + 1 :] if find_all(op, Release)):
        with ir.InsertionPoint(guard):
            guard.operands[0] = both(guard.operands[0], is_busy)
