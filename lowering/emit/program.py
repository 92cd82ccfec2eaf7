"""Turns thread-level IR into PTX, with upstream passes alone, and into the runtime's `Program`."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import gpu
from mlir.passmanager import PassManager

from gemmc.dialect.ir.attributes import from_record, read
from gemmc.dialect.ir.diagnostics import MLIRError
from gemmc.dialect.ir.function_attrs import (
    DEFINITIONS,
    GUARD,
    LAUNCHES,
    SIGNATURE,
    WORKSPACE,
    config_of,
    target_of,
)
from gemmc.dialect.plan.config import Config
from gemmc.lowering.emit.ptxas import assemble
from gemmc.lowering.emit.templates import instantiate
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program, Variant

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


def build_program(module: ir.Operation, source: str = "") -> Program:
    """`source` is the problem-level text that the kernel keeps for its user."""
    template = build_template(module, source)
    return instantiate(template, Config(**template.variants[0].config))


def build_template(module: ir.Operation, source: str) -> Program:
    kernels = [op for op in module.regions[0].blocks[0] if LAUNCHES in op.attributes]
    if len(kernels) != 1:
        raise Error(
            f"a kernel is made from exactly one function with a product; found {len(kernels)}"
        )
    (kernel,) = kernels
    if SIGNATURE not in kernel.attributes:
        raise Error(f"the kernel has no {SIGNATURE}, which gemm-tile writes")
    target = target_of(kernel).name
    ptx = emit_ptx(module)
    assembly = assemble(ptx, target)
    variant = Variant(
        target=target,
        config=config_of(kernel).to_dict(),
        guard=from_record(read(kernel, GUARD)),
        launches=from_record(read(kernel, LAUNCHES)),
        workspace_bytes=read(kernel, WORKSPACE),
        ptx=ptx,
        cubin=assembly.cubin if assembly else None,
        definitions=from_record(read(kernel, DEFINITIONS, [])),
    )
    return Program(
        read(kernel, "sym_name"), source, from_record(read(kernel, SIGNATURE)), (variant,)
    )
