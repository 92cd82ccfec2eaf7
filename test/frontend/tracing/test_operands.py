"""Operand types, unpacking and scaling, against plain NumPy: as IR and as kernels."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2, float8_e8m0fnu
from support.arrays.quantized import E2M1, as_torch, dequantized, integers, pack, powers_of_two
from support.traced import mlir_of, specialization_of

import gemmc
from gemmc import matmul, scale, unpack

E4M3, E5M2, E8M0 = float8_e4m3fn, float8_e5m2, float8_e8m0fnu
M, N, K = 5, 24, 96


@pytest.fixture(params=["reference", "kernel"])
def run(request):
    def run(function, *args):
        jitted = gemmc.jit(function)
        return jitted.reference(*args) if request.param == "reference" else jitted(*args)

    return run


def small(*shape, dtype=np.float16, seed=0):
    return integers(0 if np.dtype(dtype).kind == "u" else -4, 5, *shape, dtype=dtype, seed=seed)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)


def assert_equal(found, expected, dtype=np.float32):
    np.testing.assert_array_equal(found, np.asarray(expected).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [
        (E4M3, E5M2, np.float32),
        (np.int8, np.uint8, np.int32),
        (np.float32, np.float32, np.float32),
        (np.float64, np.float64, np.float64),
        (bfloat16, np.int8, np.float32),
        (E4M3, np.float16, np.float32),
    ],
)
def test_operand_types(lhs, rhs, result, run):
    a, b = small(M, K, dtype=lhs), small(N, K, dtype=rhs)
    assert_equal(run(lambda a, b: a @ b.T, a, b), product(a, b), result)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(E4M3, -448, 448), (E5M2, -57344, 57344), (np.uint16, 0, 65535), (np.int8, -128, 127)],
)
def test_narrow_results_saturate(dtype, low, high, run):
    a, signs = np.ones((2, 32), bfloat16), np.array([[4096], [-4096]], np.float32)
    found = run(lambda a, signs: (a @ a.T * signs).astype(dtype), a, signs)
    assert_equal(found, [[high] * 2, [low] * 2], dtype)


@pytest.mark.parametrize(
    ("dtype", "wide", "result"),
    [(np.int8, "bf16", np.float32), (np.int8, "i32", np.int32), (np.float32, "f64", np.float64)],
)
def test_a_widening_decides_the_products_type(dtype, wide, result, run):
    a, b = small(M, K, dtype=dtype), small(N, K, dtype=dtype)
    found = run(lambda a, b: a.astype(wide) @ b.T.astype(wide), a, b)
    assert_equal(found, product(a, b), result)


def test_options_reach_the_ir():
    a, f32 = small(M, K, dtype=E4M3), small(M, K, dtype=np.float32)
    text = mlir_of(lambda a: matmul(a, a.T, acc=np.float16, fast_accum=True), a)
    assert '{acc = "f16", fast_accum = true}' in text
    assert '{precision = "tf32"}' in mlir_of(lambda a: matmul(a, a.T, precision="tf32"), f32)


@pytest.mark.parametrize("container", [np.uint8, np.int8, np.int16, np.int32, np.int64])
@pytest.mark.parametrize("library", [np.asarray, as_torch])
def test_any_integer_array_unpacks(container, library, run):
    a, b = integers(-8, 8, M, K), integers(0, 16, N, K)
    args = library(pack(a, dtype=container)), library(pack(b, axis=1, dtype=container).T.copy())
    found = run(lambda a, b: unpack(a, "i4") @ unpack(b, "u4", axis=0), *args)
    assert_equal(np.asarray(found), a @ b.T, np.int32)


def test_unpacking_under_and_over_a_transpose_is_the_same():
    x, w = small(M, K), pack(integers(0, 16, N, K))
    under = mlir_of(lambda x, w: x @ unpack(w, "e2m1").T, x, w)
    assert under == mlir_of(lambda x, w: x @ unpack(w.T, "e2m1", axis=0), x, w)
    assert "packed_axis" not in under
    assert "gemm.packed_axis = 0" in mlir_of(lambda x, w: x @ unpack(w, "u4", 0), x, w.T.copy())


def test_a_count_may_end_inside_a_byte(run):
    x, codes = small(M, 37), integers(0, 16, N, 37)
    found = run(lambda x, w: x @ unpack(w, "e2m1", count=37).T, x, pack(codes, dtype=np.int32))
    assert_equal(found, product(x, E2M1[codes]))


@pytest.mark.parametrize(("op", "rule"), [("xor_popc", np.bitwise_xor), ("and_popc", np.minimum)])
def test_batched_bits(op, rule, run):
    a, b = integers(0, 2, 2, M, 203), integers(0, 2, 2, N, 203)
    found = run(
        lambda a, b: matmul(unpack(a, "b1", count=203), unpack(b, "b1", count=203).mT, op=op),
        *(pack(a, bits=1), pack(b, bits=1, dtype=np.uint32)),
    )
    assert_equal(found, rule(a[:, :, None], b[:, None]).sum(-1), np.int32)


def test_a_packed_vector(run):
    v, w = integers(-8, 8, K), integers(-8, 8, N, K)
    found = run(lambda w, v: unpack(w, "i4") @ unpack(v, "i4"), pack(w), pack(v))
    assert_equal(found, w @ v, np.int32)


@pytest.mark.parametrize(
    ("block", "dtype", "order"),
    [
        ((1, 32), np.float32, "C"),
        ((1, 64), E8M0, "F"),
        ((16, 64), bfloat16, "C"),
        ((1, None), np.float16, "C"),
        ((None, 32), np.float32, "F"),
        ((None, None), np.float32, "C"),
    ],
)
def test_blocks_under_and_over_a_transpose(block, dtype, order, run):
    a, b = small(M, K, dtype=E4M3), small(N, K, dtype=E4M3)
    shape = [-(-size // (step or size)) for size, step in zip(b.shape, block, strict=True)]
    scales = powers_of_two(*shape, dtype=dtype).copy(order)

    def under(a, b, s):
        return a @ scale(b, s, block).T

    def over(a, b, s):
        return a @ scale(b.T, s.T, block[::-1])

    assert (
        mlir_of(under, a, b, scales).partition("(")[2]
        == mlir_of(over, a, b, scales).partition("(")[2]
    )
    assert_equal(run(under, a, b, scales), product(a, dequantized(b, scales, block)))


@pytest.mark.parametrize("factor", [0.5, 2, np.array(0.5, np.float32), np.array(0.5, bfloat16)])
def test_a_scale_for_the_tensor_nests_around_blocks(factor, run):
    a, b, s = small(M, K, dtype=np.int8), small(N, K, dtype=np.int8), powers_of_two(N, 3)
    whole = (None, None)
    found = run(
        lambda a, b, s, t: scale(a, 4, whole) @ scale(scale(b, s, (1, 32)).T, t, whole),
        *(a, b, s, factor),
    )
    assert_equal(found, 4 * float(factor) * product(a, dequantized(b, s, (1, 32))))


@pytest.mark.parametrize("zero", [8, 0.5, np.array(3, np.uint8), integers(0, 16, N, 3, dtype="u1")])
def test_zero_points(zero, run):
    x, q, s = small(M, K), integers(0, 16, N, K), powers_of_two(N, 3, dtype=np.float16)
    found = run(lambda x, q, s, z: x @ scale(unpack(q, "u4"), s, (1, 32), z).T, x, pack(q), s, zero)
    assert_equal(found, product(x, dequantized(q, s, (1, 32), zero)))


@pytest.mark.parametrize(
    ("block", "shape", "rank"),
    [
        ((1, 32), (2, M, 3), 2),
        ((1, 32), (M, 3), 3),
        ((4, 32), (2, 2, 3), 3),
        ((None, None), (2, 1, 1), 3),
        ((None, 32), (1, 3), 2),
    ],
)
def test_leading_axes_fold_into_rows_only_where_the_scales_do(block, shape, rank, run):
    a, b, s = small(2, M, K, dtype=E4M3), small(N, K, dtype=E4M3), powers_of_two(*shape)

    def f(a, b, s):
        return scale(a, s, block) @ b.T

    assert specialization_of(f, a, b, s).problem.steps[0].rank == rank
    assert_equal(run(f, a, b, s), product(dequantized(a, s, block), b))


def test_one_scaled_argument_on_both_sides(run):
    x, s = small(N, K, dtype=np.int8), powers_of_two(2, 3)
    found = run(lambda x, s: scale(x, s, (16, 32)) @ scale(x, s, (16, 32)).T, x, s)
    assert_equal(found, product(*[dequantized(x, s, (16, 32))] * 2))


def test_a_column_of_scales_is_read_as_a_row_if_it_can_be():
    a, wide = small(M, K, dtype=np.int8), powers_of_two(M, 4)
    for scales, axes in ((wide[:, :1].copy(), ((), (0,))), (wide[:, :1], ((0,), ()))):
        binding = specialization_of(lambda a, s: scale(a, s, (1, None)) @ a.T, a, scales).binding
        assert binding.signature.arguments[1].axes == axes
        assert binding.sources[1].placement.is_direct


def grouped_int4(a, b, s):
    return unpack(a, "i4") @ scale(unpack(b, "i4"), s, (1, 32)).T


def test_a_saved_kernel_takes_other_sizes_and_containers(tmp_path):
    example = pack(integers(0, 1, M, K)), pack(integers(0, 1, N, K)), powers_of_two(N, 3)
    gemmc.jit(grouped_int4).compile(*example).save(tmp_path / "k.gemm")
    kernel = gemmc.runtime.load(tmp_path / "k.gemm")
    a, b, s = integers(-8, 8, 9, 224), integers(-8, 8, 8, 224), powers_of_two(8, 7)
    found = kernel(pack(a, dtype=np.int32), pack(b, dtype=np.int8), s)
    assert_equal(found, product(a, dequantized(b, s, (1, 32))))
    with pytest.raises(gemmc.Error, match=r"s has shape \(8, 6\), but its axis 1 must be .* = 7"):
        kernel(pack(a), pack(b), s[:, :6])


def test_precompiling_resizes_blocks_of_rows():
    a, s = small(N, K, dtype=E4M3), powers_of_two(2, 3)
    f = gemmc.jit(lambda a, b, s: scale(a, s, (16, 32)) @ b.T)
    f.precompile(a, a, s, m=[40])
    rows, s = small(40, K, dtype=E4M3), powers_of_two(3, 3)
    assert_equal(f(rows, a, s), product(dequantized(rows, s, (16, 32)), a))


def test_a_kernel_cannot_gather_wide_words():
    f = gemmc.jit(lambda x, w: x @ unpack(w, "u4", axis=0))
    with pytest.raises(gemmc.Error, match="'w' must be contiguous on its packed axis"):
        f.compile(small(M, K), np.zeros((K // 8, N), np.int32))


@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [(E4M3, E5M2, bfloat16), (np.int8, np.float16, np.float16), (np.float64,) * 3],
)
def test_gemm_result_types(lhs, rhs, result):
    a, b = small(M, K, dtype=lhs), small(N, K, dtype=rhs)
    assert_equal(gemmc.gemm(a, b.T, alpha=0.5), product(a, b) / 2, result)


def test_gemm_of_integers_is_exact():
    a, c = np.full((2, 1041), 127, np.int8), np.full((2, 2), 2**24 + 1, np.int32)
    expected = np.full((2, 2), 3 * 1041 * 127**2 - 2 * (2**24 + 1))
    assert_equal(gemmc.gemm(a, a.T, c, alpha=3.0, beta=-2), expected, np.int32)


@pytest.mark.parametrize(
    ("alpha", "beta", "dtype"),
    [
        (1000.0, 0, np.int32),
        (0.1, 0, np.int32),
        (-1e30, 0, np.int32),
        (2**29 + 1, -(2**29), np.int32),
        (2**29 + 1, 0, np.int64),
        (0.5, 0.25, np.int32),
        (0.3, 0, np.int8),
        (1, 0, np.uint8),
    ],
)
def test_gemm_rounds_and_saturates_an_integer_result(alpha, beta, dtype):
    a = np.repeat(np.int8([[127], [-127], [125], [0], [0]]), 2049, axis=1)
    a[3:, 0] = 4, 5
    sums, limits = a.astype(np.int64) @ a.T, np.iinfo(dtype)
    found = gemmc.gemm(a, a.T, sums.astype(np.int32), alpha, beta, dtype)
    exact = [round(alpha * y + beta * y) for y in sums.ravel().tolist()]
    assert found.dtype == dtype
    assert found.ravel().tolist() == [min(max(y, limits.min), limits.max) for y in exact]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, q, s: scale(x, s) @ x.T, r"shape \(5, 3\), but .* \(1, 128\) needs \(5, 1\)"),
        (lambda x, q, s: scale(x, s.T, (1, 32)) @ x.T, r"needs \(5, 3\); transpose them"),
        (lambda x, q, s: scale(x, 2.0) @ x.T, r"one number.* takes block=\(None, None\)"),
        (lambda x, q, s: scale(x, s, (1, 40)) @ x.T, "block of 40 along K.* 32 or 48, or None"),
        (lambda x, q, s: scale(x, s, (1, -1)) @ x.T, "None for the whole axis.* found -1"),
        (lambda x, q, s: scale(x, s, 32) @ x.T, "block is a pair.* found 32"),
        (lambda x, q, s: scale(x, s, (0, 32)) @ x.T, "integer from 1 .* found 0"),
        (lambda x, q, s: scale(x, s, (1, s)) @ x.T, "cannot be a run-time argument"),
        (lambda x, q, s: scale(x, s, (1, 32), q) @ x.T, r"zero has shape \(5, 48\); .* \(5, 3\)"),
        (lambda x, q, s: scale(x, q, (1, 2)) @ x.T, "scales of u8; the types are f16, .* e8m0"),
        (lambda x, q, s: scale(x @ x.T, s), "after it, broadcast and multiply"),
        (lambda x, q, s: x @ x.T + scale(x, s, (1, 32)), "only be an operand of the product"),
        (lambda x, q, s: x.T @ unpack(q, "i4"), "packed along dimension 1 .* K, .* is dimension 0"),
        (lambda x, q, s: x @ unpack(q, "i2").T, "one of i4, u4, e2m1, nf4, b1; found 'i2'"),
        (lambda x, q, s: x @ unpack(x, "i4").T, "array of integers.* found bf16"),
        (lambda x, q, s: x @ unpack(q + 1, "i4").T, r"takes an argument.* result of '\+'"),
        (lambda x, q, s: x @ unpack(q, "i4", axis=2).T, "from -2 to 1, found 2"),
        (lambda x, q, s: x @ unpack(q, "i4", count=97).T, "count is 97.* holds only 96 i4"),
        (lambda x, q, s: unpack(q, "u4") @ unpack(q, "i4").T, "unpacked as u4 already"),
        (lambda x, q, s: unpack(q, "b1") @ unpack(q, "b1").T, 'b1 x b1 needs op="xor_popc"'),
        (lambda x, q, s: matmul(x, x.T, acc="f16"), 'acc="f16"; bf16 x bf16 sums in "f32"'),
        (lambda x, q, s: matmul(x, x.T, op="xor_popc"), "only b1 x b1 takes an op"),
        (lambda x, q, s: matmul(x, x.T, op="xor"), "op= is .* found 'xor'"),
        (lambda x, q, s: matmul(x, x.T, precision="tf32"), "needs an f32 argument"),
        (lambda x, q, s: matmul(q, q.T, fast_accum=True), "fast_accum on u8 x u8"),
        (lambda x, q, s: (x @ x.T).astype("i4"), "cannot cast to i4"),
    ],
)
def test_bad_input_is_refused_at_its_line(function, message):
    args = small(M, K, dtype=bfloat16), np.zeros((M, K // 2), np.uint8), powers_of_two(M, 3)
    with pytest.raises(gemmc.Error, match=message) as raised:
        gemmc.jit(function)(*args)
    assert str(raised.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
