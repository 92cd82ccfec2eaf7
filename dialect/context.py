"""Makes MLIR contexts that know the `gemm` dialect."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from mlir import ir
from mlir.dialects import irdl

from gemmc.dialect import ops
from gemmc.dialect.ir.definition import irdl_text

# What `irdl_text` gives, for hosts that load the dialect without Python.
IRDL_FILE = Path(__file__).with_name("gemm.irdl")

# Importing a module of ops declares them.
for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")
_irdl_text = cache(irdl_text)


def load_dialect(context: ir.Context, typed: bool = True) -> None:
    if not context.is_registered_operation("gemm.matmul"):
        irdl.load_dialects(ir.Module.parse(_irdl_text(typed), context))


def create_context(typed: bool = True) -> ir.Context:
    """One that is not `typed` parses ill-typed ops, so that their verifiers can explain them."""
    context = ir.Context()
    # A context whose thread pool has run hangs after a fork.
    context.enable_multithreading(False)
    load_dialect(context, typed)
    return context
