from __future__ import annotations

from mlir import ir

from gemmc.dialect.analysis.axes import product_of, sweep_of
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ops.grid_reduce import FOLLOWS, LAUNCH_OF
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import Pipeline
from gemmc.dialect.ops.tensor_memory import MmaInto
from gemmc.dialect.ops.tile import WarpOrigin
from gemmc.lowering.kernel import lower_kernel
from gemmc.passes.utils.base import Pass
from gemmc.runtime.errors import Error


class ConvertToNvvm(Pass):
    """Rewrites each op as what one thread does, in the `nvvm`, `llvm`, `arith` and `scf` dialects.

    Before:  func.func @f(%x: memref<...>) { ... gemm.wait ... gemm.mma ... }
    After:   gpu.module @f [#nvvm.target<...>] attributes {gemm.launches = ...} {
               llvm.func @gemmc_f(%map: !llvm.ptr, %m: i32) { ... nvvm.wgmma.mma_async ... } }

    The functions that gemm-split-launches has made of one go into one module, in their order.
    """

    name = "convert-gemm-to-nvvm"

    def run_on_function(self, function: ir.OpView) -> None:
        launches = _launches_with(function)
        is_sweep = FOLLOWS in function.attributes or sweep_of(function)
        if function != launches[-1] or not (is_sweep or any(map(_multiplies, launches))):
            return
        if any(_multiplies(launch) and not find_all(launch, Pipeline) for launch in launches):
            raise Error(f"{self.name} needs staged copies; run the passes up to gemm-stage-copies")
        if is_sweep and not find_all(function, WarpOrigin):
            raise Error(f"{self.name} needs subtiles; run the passes up to gemm-split-epilogue")
        with ir.InsertionPoint(function):
            lower_kernel(launches)
        for launch in launches:
            launch.erase()


def _launches_with(function: ir.OpView) -> list[ir.OpView]:
    if (kernel := read(function, LAUNCH_OF)) is None:
        return [function]
    return [op for op in function.operation.block if read(op, LAUNCH_OF) == kernel]


def _multiplies(function: ir.OpView) -> bool:
    return (
        bool(find_all(function, Mma) or find_all(function, MmaInto))
        or product_of(function) is not None
    )
