"""The importer keeps a program's meaning, whether it takes all of it, a part or nothing."""

import contextlib
import re

import numpy as np
import pytest
from mlir import ir
from support.fuzzing.linalg import random_program
from support.ir.linalg_interpreter import interpret
from support.ir.linalg_text import Function

from gemmc.dialect.analysis.kernels import needs_cutting
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.context import create_context
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.importing import import_linalg
from gemmc.passes.linalg.convert_linalg import ConvertLinalg
from gemmc.runtime.errors import Error

CONTEXT = create_context()
M, N, K = 8, 16, 32
WHOLE, OUTLINED = {}, {}
# Of the outlined programs, those that can be imported whole, as several kernels.
JOINED = (
    "a_product_and_its_own_transpose",
    "a_slice_that_is_no_window",
    "an_operand_that_is_rounded",
    "scales_that_may_be_negative",
    "a_window_that_the_dialect_refuses",
    "two_layers_and_a_residual",
)


def whole(operands):
    """Registers a program that is one kernel, on operands of these types."""
    return lambda build: WHOLE.setdefault(build.__name__, (build, operands))


def outlined(kernels, remark):
    return lambda build: OUTLINED.setdefault(build.__name__, (build, kernels, remark))


def program(build):
    function = Function()
    results = build(function)
    return function, function.text(*(results if isinstance(results, list) else [results]))


def converted(function, text, outline="auto"):
    """Checks the result against the original on the function's own arrays."""
    module, arrays = ir.Module.parse(text, CONTEXT), function.arrays()
    wanted = interpret(module, function.name, arrays)
    remarks = ConvertLinalg(outline).convert(module.operation)
    module.operation.verify()
    verify(module.operation)
    for got, expected in zip(interpret(module, function.name, arrays), wanted, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got.astype(float), expected.astype(float), 1e-6, 1e-5)
    return module, remarks


def linear(f, x=None, n=N):
    x = x or f.argument((M, K), "bf16")
    w = f.transpose(f.argument((n, x.shape[1]), x.element), (1, 0))
    return (
        f.product("mk,kn->mn", x, w)
        if x.element == "f32"
        else f.named("matmul", [x, w], (x.shape[0], n))
    )


def sequences(f):
    """A linear layer on (2, 3, K)."""
    return f.expand(linear(f, f.collapse(f.argument((2, 3, K), "bf16"), [[0, 1], [2]])), 0, (2, 3))


def times(f, a, b):
    return f.map(f"arith.mulf a, b : {a.element}", a, b)


@whole("bf16 bf16")
def casts_above_and_below_a_transpose(f):
    x = f.transpose(f.cast("extf", f.argument((K, M), "bf16"), "f32"), (1, 0))
    w = f.cast("extf", f.transpose(f.argument((N, K), "bf16"), (1, 0)), "f32")
    return f.named("matmul", [x, w], (M, N))


@whole("f16 f16")
def matmul_with_maps(f):
    maps = ", ".join(f"affine_map<(m, n, k) -> ({own})>" for own in ("k, m", "n, k", "m, n"))
    xs = [f.argument((K, M), "f16"), f.argument((N, K), "f16")]
    return f.named(f"matmul indexing_maps = [{maps}]", xs, (M, N), fill=1)


@whole("f16 f16")
def contract_with_two_summed_loops(f):
    maps = (f"affine_map<(m, n, j, k) -> ({own})>" for own in ("m, j, k", "j, k, n", "n, m"))
    xs = [f.argument((M, 2, 8), "f16"), f.argument((2, 8, N), "f16")]
    return f.named(f"contract indexing_maps = [{', '.join(maps)}]", xs, (N, M))


@whole("bf16 bf16")
def batch_matmul_with_a_broadcast_weight(f):
    x, w = f.argument((2, M, K), "bf16"), f.argument((K, N), "bf16")
    repeated = f.einsum("kn->bkn", [w], "", outs=f.empty((2, K, N), "bf16"))
    return f.named("batch_matmul", [x, repeated], (2, M, N))


@whole("f32 f32")
def a_batch_that_shares_the_left_operand(f):
    return f.product("mk,bkn->bmn", f.argument((M, K)), f.argument((2, K, N)))


@whole("f32 f32")
def a_batch_whose_rows_do_not_fold(f):
    return f.product("bkm,kn->bmn", f.argument((2, K, M)), f.argument((K, N)))


@whole("f32 f32")
def matvec(f):
    return f.named("matvec", [f.argument((M, K)), f.argument((K,))], (M,))


@whole("f32 f32")
def a_multiplication_and_then_a_sum(f):
    return f.reduce("mk->m", times(f, f.argument((M, K)), f.argument((K,))))


@whole("f32 f32")
def an_outer_product(f):
    return f.named("matmul", [f.argument((M, 1)), f.argument((1, N))], (M, N))


@whole("u8 u8")
def unsigned_integers(f):
    xs = [f.argument((M, K), "i8"), f.argument((K, N), "i8")]
    return f.named("matmul {cast = #linalg.type_fn<cast_unsigned>}", xs, (M, N), "i32")


@whole("i8 i8")
def integers_summed_as_floats(f):
    return f.named("matmul", [f.argument((M, K), "i8"), f.argument((K, N), "i8")], (M, N))


@whole("i8 i8")
def integers_that_wrap(f):
    return f.named("matmul", [f.argument((M, K), "i8"), f.argument((K, N), "i8")], (M, N), "i16", 3)


@whole("i8 i8")
def results_and_reductions_in_i64(f):
    y = f.named("matmul", [f.argument((M, K), "i8"), f.argument((K, N), "i8")], (M, N), "i32")
    wide = f.map("arith.muli a, b : i64", f.cast("extsi", y, "i64"), f.argument((N,), "i64"))
    return [wide, f.reduce("mn->m", wide, "addi"), f.reduce("mn->n", wide, "maxsi")]


@whole("f32 f32")
def a_count_along_two_dynamic_axes(f):
    x, w = f.argument((M, K), hidden=(0,)), f.argument((K, N), hidden=(1,))
    size = f.emit(f"arith.muli {f.dim(x, 0)}, {f.dim(w, 1)} : index")
    count = f.emit(f"arith.index_cast {size} : index to i64")
    total = f.reduce("mn->", f.product("mk,kn->mn", x, w))
    return f.map(f"arith.sitofp {count} : i64 to f32; arith.divf a, t0 : f32", total)


def quantized(f, depth, zeros):
    xs = [f.argument((M, depth), "i8"), f.argument((depth, N), "i8")]
    return f.named("quantized_matmul", [*xs, *((zero, "i32") for zero in zeros)], (M, N), "i32")


@whole("i8 i8")
def constant_zero_points(f):
    return quantized(f, K, [f.emit(f"arith.constant {zero} : i32") for zero in (-3, 120)])


@whole("f16 i8")
def a_weight_with_groups_of_scales_and_zeros(f):
    x, q = f.argument((M, K), "f16"), f.expand(f.argument((N, K), "i8"), 1, (2, 16))
    body = "arith.sitofp a : i8 to f32; arith.subf t0, b : f32; arith.mulf c, t1 : f32"
    w = f.einsum("ngk,ng,ng->ngk", [q, f.argument((N, 2)), f.argument((N, 2))], body)
    return f.product("mk,nk->mn", f.cast("extf", x, "f32"), f.collapse(w, [[0], [1, 2]]))


@whole("f32 f32")
def dynamic_sizes_and_their_assertions(f):
    x, w = f.argument((M, K), hidden=(0, 1)), f.argument((K, N), hidden=(0, 1))
    equal = f.emit(f"arith.cmpi eq, {f.dim(x, 1)}, {f.dim(w, 0)} : index")
    f.lines.append(f'cf.assert {equal}, "mismatching contracting dimension"')
    y = f.product("mk,kn->mn", x, w)
    count = f.emit(f"arith.index_cast {f.dim(w, 1)} : index to i64")
    return f.map(f"arith.sitofp {count} : i64 to f32; arith.divf a, t0 : f32", f.reduce("mn->m", y))


@whole("bf16 bf16")
def a_value_for_each_sequence_and_each_position(f):
    return times(f, times(f, sequences(f), f.argument((2, 1, N))), f.argument((3, N)))


@whole("bf16 bf16")
def heads_split_and_moved_outward(f):
    return f.transpose(f.expand(linear(f), 1, (2, 8)), (1, 0, 2))


@whole("bf16 bf16")
def masks_in_and_out(f):
    kept = f.map("arith.select b, a, c : f32", linear(f), f.argument((M, N), "i1"), f.argument(()))
    return f.map("arith.cmpf ogt, a, b : f32", kept, f.argument((M, 1)), element="i1")


@whole("bf16 bf16")
def a_cast_to_fp8_that_overflows(f):
    large = f.map("arith.constant 232.0 : f32; arith.mulf a, t0 : f32", linear(f))
    return f.cast("truncf", large, "f8E4M3FN")


@whole("bf16 bf16")
def halves_as_a_gate(f):
    y = sequences(f)
    return times(f, f.slice(y, 2, 0, N // 2), f.slice(y, 2, N // 2, N // 2))


@whole("bf16 bf16")
def pairs_as_a_gate(f):
    y = f.expand(linear(f), 1, (N // 2, 2))
    return times(f, f.slice(y, 2, 0, 1), f.slice(y, 2, 1, 1))


@whole("bf16 bf16")
def two_weights_as_a_gate(f):
    x = f.argument((M, K), "bf16")
    return times(f, linear(f, x), linear(f, x))


def pooled(f, stride, shape):
    y, window = f.expand(linear(f), 0, (1, 1, M)), f.empty((2, 2), "f32")
    options = f"{{dilations = dense<1> : vector<2xi64>, strides = dense<{stride}> : vector<2xi64>}}"
    return f.named(f"pooling_nchw_max {options}", [y, window], (1, 1, *shape), fill=-1)


@whole("bf16 bf16")
def named_pooling(f):
    return pooled(f, 2, (M // 2, N // 2))


@whole("bf16 bf16")
def a_result_and_its_sum_over_each_sequence(f):
    y = sequences(f)
    return [y, f.reduce("bsn->bn", y)]


@whole("bf16 bf16")
def a_maximum_that_skips_nan(f):
    roots = f.map("math.sqrt a : f32", linear(f, n=2))
    return f.einsum("mn->m", [roots], "arith.maxnumf a, out : f32", fill=0.5)


@outlined(1, "skips elements or visits them twice")
def windows_that_overlap(f):
    return pooled(f, 1, (M - 1, N - 1))


@outlined(1, "different places of the product")
def a_product_and_its_own_transpose(f):
    y = linear(f, n=M)
    return times(f, y, f.transpose(y, (1, 0)))


@outlined(1, "every n-th row or column")
def a_slice_that_is_no_window(f):
    return f.map("math.absf a : f32", f.slice(linear(f), 1, 1, N // 2))


@outlined(1, "rounds an operand of a product to bf16")
def an_operand_that_is_rounded(f):
    return linear(f, f.cast("truncf", f.argument((M, K)), "bf16"))


@outlined(1, "would ignore the signs of its e4m3 scales")
def scales_that_may_be_negative(f):
    x, scales = f.expand(f.argument((M, K)), 1, (2, 16)), f.argument((M, 2), "f8E4M3FN")
    body = "arith.extf b : f8E4M3FN to f32; arith.mulf a, t0 : f32"
    return linear(f, f.collapse(f.einsum("mgk,mg->mgk", [x, scales], body), [[0], [1, 2]]))


@outlined(1, "no sum, maximum or minimum")
def a_reduction_that_multiplies(f):
    return f.einsum("mn->m", [linear(f, n=2)], "arith.mulf a, out : f32", fill=1)


@outlined(1, "must be a power of two")
def a_window_that_the_dialect_refuses(f):
    return f.reduce("mnw->mn", f.expand(f.map("math.absf a : f32", linear(f, n=12)), 1, (4, 3)))


@outlined(1, None)
def an_assertion_that_could_fail(f):
    x = f.argument((M, K), hidden=(0,))
    enough = f.emit(f"arith.cmpi sgt, {f.dim(x, 0)}, {f.emit('arith.constant 1 : index')} : index")
    f.lines.append(f'cf.assert {enough}, "too few rows"')
    return linear(f, x)


@outlined(2, None)
def two_layers_and_a_residual(f):
    x = f.argument((M, K))
    hidden = f.map("math.absf a : f32", linear(f, x))
    return f.map("arith.addf a, b : f32", linear(f, hidden, n=K), x)


@outlined(1, None)
def a_product_in_a_loop(f):
    x, w = f.argument((M, N)), f.argument((N, N))
    zero, one, two = (f.emit(f"arith.constant {n} : index") for n in range(3))
    loop = f.emit(
        f"scf.for %i = {zero} to {two} step {one} iter_args(%h = {x.name}) -> {x.type} {{"
    )
    y = f.map("math.absf a : f32", f.product("mk,kn->mn", x._replace(name="%h"), w))
    f.lines.append(f"scf.yield {y.name} : {y.type} }}")
    return x._replace(name=loop)


@outlined(0, "no tensor core multiplies i32")
def wide_integers(f):
    xs = [f.argument((M, K), "i32"), f.argument((K, N), "i32")]
    return f.named("matmul", xs, (M, N), "i32")


@outlined(0, "could pass the 2^24")
def zero_points_over_a_long_sum(f):
    return quantized(f, 300, [f.emit("arith.constant 127 : i32")] * 2)


@outlined(0, None)
def a_maximum_of_sums(f):
    xs = [f.argument((M, K)), f.argument((K, N))]
    return f.einsum("mk,kn->mn", xs, "arith.addf a, b : f32; arith.maximumf out, t0 : f32", fill=0)


@pytest.mark.parametrize("name", WHOLE)
def test_one_kernel(name):
    build, operands = WHOLE[name]
    module, remarks = converted(*program(build))
    (function,) = module.body
    assert "linalg" not in str(function) and not remarks
    with CONTEXT:
        workload = describe(function)
    assert sorted([workload.lhs.dtype, workload.rhs.dtype]) == sorted(operands.split())


@pytest.mark.parametrize("name", OUTLINED)
def test_what_does_not_fit_stays_and_is_explained(name):
    build, kernels, remark = OUTLINED[name]
    function, text = program(build)
    module, remarks = converted(function, text)
    assert len(module.body.operations) == kernels + 1
    assert [remark in each.message for each in remarks] == ([True] if remark else [])
    if not kernels:
        assert str(module) == str(ir.Module.parse(text, CONTEXT))
    if name in JOINED:
        (whole,) = converted(function, text, outline="never")[0].body
        assert needs_cutting(whole)
        return
    error = rf"^-:\d+:\d+: error: .*@main cannot be compiled whole.*{re.escape(remark or '')}"
    with pytest.raises(Error, match=error):
        import_linalg(ir.Module.parse(text, CONTEXT))


def test_a_function_that_is_called_keeps_its_type():
    function, text = program(sequences)
    arguments, result = re.search(r"@main\((.*)\) -> (.*) {", text).groups()
    types = ", ".join(x.type for x in function.arguments)
    text += f"""func.func @outer({arguments}) -> {result} {{
      %y = call @main(%arg0, %arg1) : ({types}) -> {result}
      return %y : {result.strip("()")} }}"""
    module, _ = converted(function, text)
    assert [op.sym_name.value for op in module.body] == ["main_gemm0", "main", "outer"]


def test_a_whole_axis_is_not_reduced_and_spread_again_in_a_larger_function():
    def centred(f):
        y = linear(f)
        return f.map("arith.subf a, b : f32", y, f.reduce("mn->m0", y))

    assert converted(*program(centred))[1] == []
    (remark,) = converted(*program(centred), outline="always")[1]
    assert "the product would run again" in remark.message


def test_random_programs_of_several_kernels_are_imported_whole():
    imported = several = 0
    for seed in range(100, 160):
        with contextlib.suppress(Error):
            module, _ = converted(*random_program(seed), outline="never")
            (function,) = module.body
            imported, several = imported + 1, several + needs_cutting(function)
    assert imported >= 55 and several >= 20


def test_only_the_lowest_bit_of_a_stored_byte_makes_a_mask():
    def masked(f):
        codes = f.argument((M, K), "i8")
        mask = codes._replace(element="i1")
        mask = mask._replace(
            name=f.emit(f"arith.trunci {codes.name} : {codes.type} to {mask.type}")
        )
        x = f.argument((M, K))
        return linear(
            f, f.map("arith.negf b : f32; arith.select a, b, t0 : f32", mask, x, element="f32")
        )

    converted(*program(masked), outline="never")


def test_random_programs_keep_their_meaning():
    seeds = range(60)
    kernels = 0
    for seed in seeds:
        module, _ = converted(*random_program(seed), outline=("auto", "always")[seed % 4 == 0])
        kernels += "gemm.matmul" in str(module)
    assert kernels > 0.9 * len(seeds)
