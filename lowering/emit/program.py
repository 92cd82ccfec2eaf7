"""Turns a module at the thread level into the description that the runtime takes."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.function_attrs import (
    DEFINITIONS,
    GUARD,
    LAUNCHES,
    SIGNATURE,
    WORKSPACE,
    config_of,
    target_of,
)
from gemmc.dialect.ir.records import from_record
from gemmc.lowering.emit.ptx import emit_ptx
from gemmc.lowering.emit.ptxas import assemble
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program, Variant


def build_program(module: ir.Operation, source: str = "") -> Program:
    """`source` is the problem-level text that the kernel keeps for its user."""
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
