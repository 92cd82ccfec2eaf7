import pytest
from mlir import ir

from gemmc.dialect.context import create_context
from gemmc.lowering.emit.program import emit_ptx
from gemmc.runtime.errors import Error

KERNEL = """
gpu.module @kernels [#nvvm.target<chip = "sm_89", features = "+ptx87">] {
  llvm.func @cosines(%p: !llvm.ptr<1>, %n: i32) attributes {nvvm.kernel, gemm.role = "all"} {
    %zero = arith.constant 0 : i32
    %one = arith.constant 1 : i32
    scf.for %i = %zero to %n step %one : i32 {
      %x = llvm.load %p {gemm.note = 1} : !llvm.ptr<1> -> f32
      %y = math.cosh %x : f32
      llvm.store %y, %p : f32, !llvm.ptr<1>
    }
    llvm.return
  }
}"""


def parse(text):
    return ir.Module.parse(text, create_context())


def test_gives_self_contained_ptx_and_leaves_the_module_alone():
    module = parse(KERNEL)
    before = str(module)
    ptx = emit_ptx(module.operation)
    assert ".target sm_89" in ptx and ".entry cosines(" in ptx
    assert ".extern" not in ptx and "\0" not in ptx
    assert str(module) == before


def test_an_op_that_was_never_lowered_is_an_error():
    module = parse(KERNEL.replace("math.cosh %x : f32", '"gemm.convert"(%x) : (f32) -> f32'))
    with pytest.raises(Error, match=r"(?s)cannot translate the kernel to PTX.*gemm\.convert"):
        emit_ptx(module.operation)


def test_a_module_without_a_kernel_is_an_error():
    module = parse("")
    with pytest.raises(Error, match=r"exactly one gpu\.module; found 0"):
        emit_ptx(module.operation)
