from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.scf_builder import walk
from gemmc.passes.linalg.outlining import outline
from gemmc.passes.linalg.remarks import Remark
from gemmc.passes.linalg.whole import replace_by_kernel
from gemmc.passes.utils.base import Pass
from gemmc.runtime.errors import Error

AUTO, ALWAYS, NEVER = "auto", "always", "never"


@dataclass(frozen=True)
class ConvertLinalg(Pass):
    """Rewrites each product of `linalg`, with the ops around it, as a problem-level function.

    A function that is one kernel is replaced. Any other keeps what does not fit and calls the rest.

    Before:  %c = linalg.matmul ins(%x, %w) outs(%zeros)
             %y = linalg.generic ins(%c, %bias) { arith.addf }
             %p = linalg.softmax ins(%y)
    After:   func.func private @f_gemm0(...) { gemm.matmul, gemm.broadcast, arith.addf }
             %y = call @f_gemm0(%x, %w, %bias)
             %p = linalg.softmax ins(%y)
    """

    name = "convert-linalg-to-gemm"
    outline: str = field(
        default=AUTO,
        metadata={
            "help": "'always' keeps every function's type; 'never' fails unless it is one kernel"
        },
    )

    def __post_init__(self) -> None:
        if self.outline not in (AUTO, ALWAYS, NEVER):
            raise Error(
                f"option 'outline' of pass '{self.name}' is '{self.outline}'; "
                f"it must be {AUTO}, {ALWAYS} or {NEVER}"
            )

    def run(self, module: ir.Operation) -> None:
        self.convert(module)

    def convert(self, module: ir.Operation) -> list[Remark]:
        """Runs the pass, and tells why ops stayed out."""
        remarks = []
        for op in list(module.regions[0].blocks[0]):
            if op.operation.name == "func.func" and has_linalg(op.operation):
                with op.context, op.location:
                    remarks += self._convert(op, module)
        return remarks

    def _convert(self, function: ir.OpView, module: ir.Operation) -> list[Remark]:
        # Folding changes a function's type, which those that refer to it would not follow.
        if self.outline == NEVER or (self.outline == AUTO and not _is_referenced(function, module)):
            try:
                replace_by_kernel(function)
                return []
            except LocatedError:
                if self.outline == NEVER:
                    raise
        return outline(function)


def has_linalg(root: ir.Operation) -> bool:
    found = False

    def visit(op: ir.Operation) -> ir.WalkResult:
        nonlocal found
        found = op.name.startswith("linalg.")
        if op.name == "gpu.module":
            return ir.WalkResult.SKIP
        return ir.WalkResult.INTERRUPT if found else ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _is_referenced(function: ir.OpView, module: ir.Operation) -> bool:
    symbol = ir.FlatSymbolRefAttr.get(read(function, "sym_name"))
    return any(
        op.attributes[name] == symbol for op in walk(module.opview) for name in op.attributes
    )
