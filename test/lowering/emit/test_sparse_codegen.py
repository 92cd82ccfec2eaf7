"""Sparse kernels for large layers: their IR at each level, and what `ptxas` makes of them."""

import re

import pytest
from mlir import ir

from gemmc.dialect.context import create_context
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.compiler import configure
from gemmc.lowering.emit.program import emit_ptx
from gemmc.lowering.emit.ptxas import assemble
from gemmc.passes.pipeline import PIPELINE

LAYER = """
!T = tensor<?x?x{}>
func.func @layer(%x: !T, %kept: !T, %metadata: tensor<?x?xi32>) -> tensor<?x?xbf16> {{
  %w = "gemm.decompress"(%kept, %metadata) : (!T, tensor<?x?xi32>) -> !T
  %t = "gemm.transpose"(%w) : (!T) -> !T
  %y = "gemm.matmul"(%x, %t) : (!T, !T) -> tensor<?x?x{sums}>
  %z = "gemm.convert"(%y) : (tensor<?x?x{sums}>) -> tensor<?x?xbf16>
  return %z : tensor<?x?xbf16>
}}
"""


@pytest.mark.parametrize(
    ("target", "element", "m", "instruction"),
    [
        ("sm_90a", "bf16", 4096, "wgmma.mma_async.sp"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in (
                ("sm_90a", "f8E4M3FN", 4096, "wgmma.mma_async.sp"),
                ("sm_90a", "i8", 16, "wgmma.mma_async.sp"),
                ("sm_80", "f16", 4096, "mma.sp"),
                ("sm_89", "f8E4M3FN", 16, "mma.sp"),
                ("sm_100a", "i8", 4096, "mma.sp"),
            )
        ),
    ],
)
def test_each_level_reparses_and_the_kernel_assembles_cleanly(target, element, m, instruction):
    text = LAYER.format(element, sums="i32" if element == "i8" else "f32")
    module = ir.Module.parse(text, create_context())
    overlaps = (target, element) == ("sm_90a", "bf16")
    preset = {"tile": (128, 208, 128), "schedule": "pingpong"} if overlaps else None
    configure(module, target=target, sizes={"m": m}, preset=preset)
    for pass_type in PIPELINE:
        module = ir.Module.parse(str(module), module.context)
        verify(module.operation)
        pass_type().run(module.operation)
    ptx = emit_ptx(module.operation)
    assert instruction in ptx
    # Where there is TMA, the metadata comes by it too.
    assert ("cp.async.cg" in ptx) == (target in ("sm_80", "sm_89"))
    # A loop that does not promote keeps half of a deep k-tile in flight.
    if overlaps:
        assert re.findall(r"wgmma.wait_group\S*\s+(\d)", ptx) == ["1", "1", "0"]
    assembly = assemble(ptx, target)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())
