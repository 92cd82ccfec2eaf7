"""Makes MLIR contexts that know the `gemm` dialect."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import irdl

from gemmc.dialect import group_ops, problem_ops, product_ops, ring_ops, shape_ops  # noqa: F401 (declares the ops)
from gemmc.dialect.definition import irdl_text


def load_dialect(context: ir.Context) -> None:
    if not context.is_registered_operation("gemm.matmul"):
        irdl.load_dialects(ir.Module.parse(irdl_text(), context))


def create_context() -> ir.Context:
    context = ir.Context()
    # A context whose thread pool has run hangs after a fork.
    context.enable_multithreading(False)
    load_dialect(context)
    return context
