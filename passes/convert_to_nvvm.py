from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.indexing import product_of
from gemmc.dialect.product_ops import Mma
from gemmc.dialect.ring_ops import Ring
from gemmc.dialect.structure import find_all
from gemmc.lowering.kernel import lower_kernel
from gemmc.passes.base import Pass
from gemmc.runtime.errors import Error


@dataclass(frozen=True)
class ConvertToNvvm(Pass):
    """Rewrites each op as what one thread does, in the `nvvm`, `llvm`, `arith` and `scf` dialects.

    Before:  func.func @f(%x: memref<...>) { ... gemm.wait ... gemm.mma ... }
    After:   gpu.module @f [#nvvm.target<...>] attributes {gemm.launch = ...} {
               llvm.func @gemmc_f(%map: !llvm.ptr, %m: i32) { ... nvvm.wgmma.mma_async ... } }
    """

    name = "convert-gemm-to-nvvm"

    def run_on_function(self, function: ir.OpView) -> None:
        if not find_all(function, Mma) and product_of(function) is None:
            return
        if not find_all(function, Ring):
            raise Error(f"{self.name} needs staged copies; run the passes up to gemm-stage-copies")
        with ir.InsertionPoint(function):
            lower_kernel(function)
        function.erase()
