"""Turns thread-level IR into PTX, with upstream passes alone."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import gpu
from mlir.passmanager import PassManager

from gemmc.dialect.ir.diagnostics import MLIRError
from gemmc.runtime.errors import Error

_PIPELINE = (
    # Sends the math ops that have no instruction to libdevice. LLVM would abort on them.
    "gpu.module(convert-gpu-to-nvvm)",
    "convert-scf-to-cf",
    "convert-nvvm-to-llvm",
    "convert-math-to-llvm",
    "convert-arith-to-llvm",
    "convert-cf-to-llvm",
    "reconcile-unrealized-casts",
    "gpu-module-to-binary{format=isa}",
)


def emit_ptx(module: ir.Operation) -> str:
    """The PTX of the one `gpu.module` in `module`, which is left as it was."""
    clone = module.operation.clone(ip=False)
    pipeline = f"builtin.module({','.join(_PIPELINE)})"
    try:
        clone.verify()
        manager = PassManager.parse(pipeline, clone.context)
        manager.enable_verifier(False)
        manager.run(clone.operation)
    except MLIRError as error:
        raise Error(f"cannot translate the kernel to PTX: {error}") from None
    binaries = [op for op in clone.regions[0].blocks[0] if isinstance(op, gpu.BinaryOp)]
    if len(binaries) != 1:
        raise Error(f"PTX is made from exactly one gpu.module; found {len(binaries)}")
    text: bytes = gpu.ObjectAttr(binaries[0].objects[0]).object
    return text.decode().rstrip("\0")
