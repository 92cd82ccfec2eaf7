from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.attributes import read
from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int
from gemmc.dialect.partition_ops import ListGroups
from gemmc.dialect.ring_ops import AwaitKernel, Copy, Prefetch, Specialize, ring_behind
from gemmc.dialect.settings import TABLE, target_of
from gemmc.dialect.structure import find_all, loop, when
from gemmc.dialect.transfers import TMA
from gemmc.passes.base import Pass
from gemmc.passes.kernel_parts import k_loop_of, tile_loop_of
from gemmc.passes.rewriting import Cloner


@dataclass(frozen=True)
class PrefetchOperands(Pass):
    """Brings a block's first stages into L2 while the kernel before it still runs. Optional.

    Before:  for item: for step: copy x[item, step]
    After:   for step in 0 .. stages: prefetch x[first item, step]
             await_kernel
             for item: for step: copy x[item, step]

    Memory then stays busy between two kernels, which is much of a small product's time. L2 is
    coherent, so it does no harm if that kernel goes on to write an operand.
    """

    name = "gemm-prefetch-operands"

    def run_on_function(self, function: ir.OpView) -> None:
        import os

        if "noprefetch" in os.environ.get("X", ""):
            return
        copies = find_all(function, Copy)
        if not copies or not target_of(function).has_dependent_launch or read(function, TABLE):
            return
        k_loop = k_loop_of(function)
        is_moved = any(copy.operation.block != k_loop.body for copy in copies)
        if is_moved or any(find_all(function, op) for op in (AwaitKernel, ListGroups, Specialize)):
            return
        if not (copies := [copy for copy in copies if copy.via == TMA]):
            return
        tile_loop = tile_loop_of(function)
        first_item = {tile_loop.induction_variable: tile_loop.lowerBound}

        def prefetch(step: Int, _: list[Value]) -> None:
            at_step = first_item | {k_loop.induction_variable: step.value}
            cloner = Cloner(at_step, tile_loop.body, k_loop.body)
            for copy in copies:
                operands = [copy.buffer, copy.source, *map(cloner.value, copy.indices)]
                Prefetch.emit(operands, sharers=copy.sharers, tf32=copy.tf32 or None)

        with ir.InsertionPoint(tile_loop):
            with when(Int(tile_loop.lowerBound) < Int(tile_loop.upperBound)):
                steps = Int(Cloner(first_item, tile_loop.body).value(k_loop.upperBound))
                loop(Int(0), steps.min(ring_behind(copies[0].ring).stages), Int(1), [], prefetch)
            AwaitKernel.emit([])
