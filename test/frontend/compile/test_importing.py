"""Functions in linalg, compiled and run."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from mlir import ir
from support.fuzzing.linalg import random_program
from support.ir.linalg_interpreter import interpret
from support.ir.linalg_text import Function
from support.tools import PRODUCT, ROOT

import gemmc
from gemmc.dialect.context import create_context
from gemmc.frontend.compile.compiler import compile_for_any_alignment, default_target, local_target
from gemmc.frontend.compile.importing import import_linalg, with_callers_shapes
from gemmc.passes.pipeline import compile_module
from gemmc.runtime import Kernel


def compiled(text, variants=lambda module, compile_one: compile_one(module)):
    module = ir.Module.parse(text, create_context())
    import_linalg(module)
    default_target(module, local_target())
    return Kernel(with_callers_shapes(variants(module, compile_module)))


def assert_keeps_meaning(kernel, function, text):
    arrays = function.arrays()
    results = kernel(*arrays)
    wanted = interpret(ir.Module.parse(text, create_context()), function.name, arrays)
    for got, expected in zip(results if len(wanted) > 1 else [results], wanted, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


def test_the_example_takes_and_gives_the_shapes_of_its_function():
    kernel = gemmc.compile((ROOT / "examples" / "linear_relu_linalg.mlir").read_text())
    random = np.random.default_rng(0)
    x, w = (
        random.integers(-3, 4, s).astype(ml_dtypes.bfloat16) for s in [(4, 32, 128), (256, 128)]
    )
    bias = random.integers(-3, 4, 256).astype(np.float32)
    wanted = np.maximum(x.astype(float) @ w.astype(float).T + bias, 0).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(kernel(x, w, bias), wanted, strict=True)
    assert ".bf16.bf16" in kernel.ptx
    with pytest.raises(gemmc.Error, match=r"rank 3: \(4, 32, 128\)"):
        kernel(x.reshape(128, 128), w, bias)


def test_dynamic_axes_masks_and_powers_under_any_name():
    f = Function("a name\\22 */ é")
    x, w = f.argument((2, 8, 32), "f16", hidden=(0,)), f.argument((16, 32), "f16")
    rows = f.cast("extf", f.collapse(x, [[0, 1], [2]]), "f32")
    y = f.expand(f.product("mk,nk->mn", rows, f.cast("extf", w, "f32")), 0, (2, 8))
    cube = f.map("arith.constant 3 : i64; math.fpowi a, t0 : f32, i64", y)
    square = f.map("arith.constant 2.0 : f32; math.powf a, t0 : f32", y)
    chosen = f.map("arith.select c, a, b : f32", cube, square, f.argument((16,), "i1"))
    signs = f.map("arith.cmpf ogt, a, b : f32", cube, square, element="i1")
    text = f.text(f.transpose(chosen, (2, 0, 1)), signs).replace(f"@{f.name}", f'@"{f.name}"')
    f.name = 'a name" */ é'
    kernel = compiled(text, compile_for_any_alignment)
    assert_keeps_meaning(kernel, f, text)
    assert kernel.name == f.name and ".entry gemmc_a_name______(" in kernel.ptx
    assert "lg2" not in kernel.ptx, "small constant powers are multiplied out"


def normed_mlp():
    f = Function()
    x = f.argument((2, 6, 32), "f32", hidden=(0,))
    rows = f.collapse(x, [[0, 1], [2]])
    centred = f.map("arith.subf a, b : f32", rows, f.reduce("pq->p0", rows, "maximumf"))
    h = f.cast("extf", f.cast("truncf", centred, "f16"), "f32")
    h = f.product("mk,nk->mn", h, f.cast("extf", f.argument((24, 32), "f16"), "f32"))
    h = f.map("math.absf a : f32", h)
    h = f.cast("extf", f.cast("truncf", h, "f16"), "f32")
    y = f.product("mk,nk->mn", h, f.cast("extf", f.argument((32, 24), "f16"), "f32"))
    return f, f.text(f.map("arith.addf a, b : f32", f.expand(y, 0, (2, 6)), x))


def test_a_function_of_several_kernels_is_compiled_whole():
    f, text = normed_mlp()
    kernel = Kernel.from_bytes(compiled(text).to_bytes())
    assert_keeps_meaning(kernel, f, text)
    atoms = [module.config["atom"] for module in kernel.program.variants[0].modules]
    assert atoms[0] == "row_sweep" and len(atoms) == 3
    assert "tf32" not in "".join(each.ptx for each in kernel.program.variants[0].modules)


def test_a_callers_view_that_is_wrong_is_refused():
    def text(view):
        return PRODUCT.replace("%b: tensor<?x?xf16>", f"%b: tensor<?x?xf16> {{{view}}}")

    a = np.ones((8, 16), np.float16)
    view = 'gemmc.caller = {dtype = "f16", shape = ["d0", "n"], axes = [[0], [1]]}'
    module = ir.Module.parse(text(view), create_context())
    default_target(module, local_target())
    program = compile_module(module)
    with pytest.raises(gemmc.Error, match="arg1's folded extent 0 is k"):
        Kernel(with_callers_shapes(program))(a, a)
    with pytest.raises(gemmc.Error, match="needs the tensor's dtype"):
        with_callers_shapes(replace(program, mlir=text(view.replace("f16", "f32"))))


def test_zero_points_are_exact_up_to_the_limit():
    f = Function()
    xs = [f.argument((16, 256), "i8"), f.argument((256, 16), "i8")]
    zeros = [(f.emit(f"arith.constant {zero} : i32"), "i32") for zero in (127, -128)]
    kernel = compiled(f.text(f.named("quantized_matmul", xs + zeros, (16, 16), "i32")))
    a, b = f.arrays()
    a[:8], b[:, :8] = -128, 127
    np.testing.assert_array_equal(kernel(a, b), (a.astype(int) - 127) @ (b.astype(int) + 128))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(0, 24, 6))
def test_random_programs_that_are_one_kernel(seed):
    for attempt in range(100 * seed, 100 * seed + 100):
        function, text = random_program(attempt)
        module = ir.Module.parse(text, create_context())
        try:
            import_linalg(module)
        except gemmc.Error:
            continue
        if "gemm.reduce" in str(module) or "gemm.slice" in str(module):
            return assert_keeps_meaning(compiled(text, compile_for_any_alignment), function, text)
    pytest.fail("no program has a window")


SCALED = """
!a = tensor<8x{blocks}x32x{a}>
!b = tensor<16x{blocks}x32x{b}>
!a_scales = tensor<8x{blocks}x{scale}>
!b_scales = tensor<16x{blocks}x{scale}>
!c = tensor<8x16xf32>
func.func @scaled(%a: !a, %b: !b, %a_scales: !a_scales, %b_scales: !b_scales, %c: !c) -> !c {{
  %y = linalg.generic {{
    indexing_maps = [
      affine_map<(m, n, i, j) -> (m, i, j)>, affine_map<(m, n, i, j) -> (n, i, j)>,
      affine_map<(m, n, i, j) -> (m, i)>, affine_map<(m, n, i, j) -> (n, i)>,
      affine_map<(m, n, i, j) -> (m, n)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"]
  }} ins(%a, %b, %a_scales, %b_scales : !a, !b, !a_scales, !b_scales) outs(%c : !c) {{
  ^bb0(%x: {a}, %w: {b}, %s: {scale}, %t: {scale}, %sum: f32):
    %0 = arith.scaling_extf %x, %s : {a}, {scale} to f32
    %1 = arith.scaling_extf %w, %t : {b}, {scale} to f32
    %2 = arith.mulf %0, %1 : f32
    %3 = arith.addf %sum, %2 : f32
    linalg.yield %3 : f32
  }} -> !c
  return %y : !c
}}
"""
FP4, FP8 = "f4E2M1FN", "f8E4M3FN"


@pytest.mark.parametrize(
    ("a", "b", "blocks", "target"),
    [
        (FP4, FP4, "?", "sm_90a"),
        pytest.param(FP8, FP4, 3, "sm_90a", marks=pytest.mark.thorough),
        pytest.param(FP8, FP8, 3, "sm_100a", marks=pytest.mark.thorough),
        pytest.param(FP4, FP4, 3, "sm_120a", marks=pytest.mark.thorough),
    ],
)
def test_scaled_contractions_as_iree_writes_them(a, b, blocks, target):
    random = np.random.default_rng(0)

    def operand(rows, element):
        """As it is passed, its scales, and what they stand for."""
        values = random.integers(0, 16, (rows, 3, 32), np.uint8).view(ml_dtypes.float4_e2m1fn)
        codes, scales = values.view(np.uint8), 2.0 ** random.integers(-2, 3, (rows, 3))
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        passed = packed if element == FP4 else values.astype("f").astype(ml_dtypes.float8_e4m3fn)
        meant = (values.astype(float) * scales[..., None]).reshape(rows, -1)
        return passed, scales.astype(ml_dtypes.float8_e8m0fnu), meant

    (x, x_scales, lhs), (w, w_scales, rhs) = operand(8, a), operand(16, b)
    c = random.integers(-3, 4, (8, 16)).astype(np.float32)
    text = SCALED.format(a=a, b=b, blocks=blocks, scale="f8E8M0FNU")
    kernel = gemmc.compile(text, target=target)
    np.testing.assert_array_equal(kernel(x, w, x_scales, w_scales, c), lhs @ rhs.T + c)
    with pytest.raises(gemmc.Error, match="axis 1"):
        kernel(x, w, x_scales[:, :2], w_scales, c)


def test_scales_that_a_scaling_cast_would_round_are_refused():
    with pytest.raises(gemmc.Error, match=r"scales of 'arith.scaling_extf' must be f8E8M0FNU"):
        compiled(SCALED.format(a=FP4, b=FP4, blocks=3, scale="f32"))


def test_a_column_that_is_only_repeated_is_refused_and_not_taken_for_a_product():
    text = """
    !T = tensor<8x8xf32>
    func.func @f(%x: !T, %column: tensor<8x1xf32>) -> (!T, !T) {
      %y = linalg.matmul ins(%x, %x : !T, !T) outs(%x : !T) -> !T
      %z = linalg.generic {
        indexing_maps = [affine_map<(i, j) -> (i, 0)>, affine_map<(i, j) -> (i, j)>],
        iterator_types = ["parallel", "parallel"]
      } ins(%column : tensor<8x1xf32>) outs(%x : !T) {
      ^bb0(%a: f32, %b: f32):
        linalg.yield %a : f32
      } -> !T
      return %y, %z : !T, !T
    }"""
    with pytest.raises(gemmc.Error, match="only of constants and smaller tensors"):
        compiled(text)
