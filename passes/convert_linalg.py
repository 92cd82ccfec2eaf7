from __future__ import annotations

from mlir import ir


def has_linalg(module: ir.Operation) -> bool:
    found = False

    def visit(op: ir.Operation) -> ir.WalkResult:
        nonlocal found
        found = op.name.startswith("linalg.")
        if op.name == "gpu.module":
            return ir.WalkResult.SKIP
        return ir.WalkResult.INTERRUPT if found else ir.WalkResult.ADVANCE

    module.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found
