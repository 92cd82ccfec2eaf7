"""What products of every type and scaling evaluate to, on values worked out on paper."""

import ml_dtypes
import numpy as np
import pytest
from support.ir.operand_text import Scaled, product_function, verified

from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.evaluator.gemm_ops import unpack
from gemmc.dialect.ir.casts import is_exact
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

pytestmark = pytest.mark.filterwarnings("error")

E4M3, F8 = ml_dtypes.float8_e4m3fn, "f8E4M3FN"


def run(function, *arguments, **options):
    (result,) = evaluate(function, arguments, **options)
    return result.astype(np.float64).tolist()


def packed(*rows):
    return np.array(rows, np.uint8)


@pytest.mark.parametrize(
    ("element", "values"),
    [
        ("i4", [0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1]),
        ("ui4", list(range(16))),
        ("f4E2M1FN", [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]),
    ],
)
def test_nibbles_go_lowest_first(element, values):
    codes = packed([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE])
    assert run(product_function(element, "f16"), codes, np.eye(16, dtype=np.float16)) == [values]


def test_k_is_all_that_two_packed_operands_hold_unless_a_type_says_less():
    a, b = packed([0x21, 0xF3]), packed([0x11, 0x71])
    assert run(product_function("i4", "ui4", "i32"), a, b) == [[1 + 2 + 3 - 7]]
    assert run(product_function("i4", "ui4", "i32", k=3), a, b) == [[6]]
    assert run(product_function("i4", "i8", "i32"), a, np.ones((1, 3), np.int8)) == [[6]]


@pytest.mark.parametrize(
    ("op", "k", "counts"),
    [
        ("and_popc", "?", [6, 0]),
        ("xor_popc", "?", [8, 12]),
        ("and_popc", 10, [4, 0]),
        ("xor_popc", 10, [4, 6]),
    ],
)
def test_bits_are_counted(op, k, counts):
    function = product_function("i1", "i1", "i32", options=f'op = "{op}"', k=k)
    assert run(function, packed([0x0F, 0xFF]), packed([0x3C, 0x0F], [0, 0])) == [counts]


def test_a_batch_packed_along_its_rows():
    function = verified("""
    func.func @f(%a: tensor<?x?xi8>, %b: tensor<?x?x?xui4> {gemm.packed_axis = 1})
        -> tensor<?x?x?xi32> {
      %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi8>, tensor<?x?x?xui4>) -> tensor<?x?x?xi32>
      return %c : tensor<?x?x?xi32>
    }""")
    b = packed([[0x21, 0x43]], [[0x65, 0x87]])
    assert run(function, np.int8([[1, 10]]), b) == [[[21, 43]], [[65, 87]]]


def test_integer_sums_are_exact_and_wrap():
    k = 2**16 + 1
    a = np.full((1, k), 255, np.uint8)
    assert run(product_function("ui8", "ui8", "i32"), a, a) == [[255 * 255 * k - 2**32]]


def test_f64_keeps_its_bits():
    a = np.array([[1, 2.0**-40]])
    assert run(product_function("f64", "f16", "f64"), a, np.float16([[1, 1]])) == [[1 + 2.0**-40]]


@pytest.mark.parametrize(
    ("element", "widening", "result", "value"),
    [
        ("i4", ("arith.extsi", "i8"), "i32", -2),
        ("i4", ("arith.extui", "i8"), "i32", 30),
        ("ui4", ("gemm.convert", "bf16"), "f32", 30),
        ("f4E2M1FN", ("arith.extf", "f16"), "f32", -12),
    ],
)
def test_widenings_keep_their_own_meaning(element, widening, result, value):
    function = product_function(element, "i8", result, on_a=[widening])
    assert run(function, packed([0xFF]), np.int8([[1, 1]])) == [[value]]


@pytest.mark.parametrize("transposed", [False, True])
def test_scales_in_either_stride_order(transposed):
    function = product_function(F8, F8, on_a=[Scaled((1, 128), transposed=transposed)])
    scales = np.float32([[2**m] * 4 for m in range(4)])
    a, b = np.ones((4, 512), E4M3), np.ones((2, 512), E4M3)
    assert run(function, a, scales.T if transposed else scales, b) == [
        [512 * 2**m] * 2 for m in range(4)
    ]


def test_blocks_may_be_partial():
    function = product_function(F8, F8, on_b=[Scaled((128, 128))])
    scales = np.float32([[1, 2, 3, 4, 5]] * 5)
    a, b = np.ones((5, 576), E4M3), np.ones((576, 576), E4M3)
    assert run(function, a, b, scales) == [[1600] * 576] * 5
    with pytest.raises(Error, match=r"must be \(ceildiv\(n, 128\), ceildiv\(k, 128\)\), and arg0"):
        run(function, a, b, scales[:, :4])


@pytest.mark.parametrize(("zero", "value"), [(0, 384), (15, -1536), (3, 0)])
@pytest.mark.parametrize("zeros", ["tensor<?x?xui8>", "i32"])
def test_zero_points(zeros, zero, value):
    function = product_function("f16", "ui4", on_b=[Scaled((1, 128), zeros=zeros)])
    a, q = np.ones((1, 128), np.float16), np.full((8, 64), 0x33, np.uint8)
    given = zero if zeros == "i32" else np.full((8, 1), zero, np.uint8)
    assert run(function, a, q, np.ones((8, 1), np.float32), given) == [[value] * 8]


def test_a_scale_per_tensor_over_e8m0_blocks():
    steps = [Scaled((1, 32), "tensor<?x?xf8E8M0FNU>"), Scaled((-1, -1), "f32")]
    function = product_function("f4E2M1FN", "bf16", on_a=steps)
    scales = packed([127, 130]).view(ml_dtypes.float8_e8m0fnu)
    a, b = np.full((1, 32), 0x33, np.uint8), np.ones((1, 64), ml_dtypes.bfloat16)
    assert run(function, a, scales, 0.25, b) == [[1.5 * 32 * (1 + 8) / 4]]


def test_scaled_operands_are_not_rounded():
    function = product_function("i8", "i8", on_a=[Scaled((-1, -1), "tensor<f32>")])
    scale = np.array(1 + 2.0**-23, np.float32)
    assert run(function, np.int8([[127, 126]]), scale, np.int8([[1, -1]])) == [[1 + 2.0**-23]]


def test_an_empty_k():
    function = product_function("i4", "i4", on_a=[Scaled((1, -1)), Scaled((1, 32))])
    a, rows = np.zeros((1, 0), np.uint8), np.float32([[2]])
    assert run(function, a, rows, np.zeros((1, 0), np.float32), a) == [[0]]


@pytest.mark.parametrize(
    ("element", "values", "expected"),
    [
        (F8, [1024, -np.inf, np.nan, 17, 19, 17 + 2.0**-40], [448, -448, np.nan, 16, 20, 18]),
        ("f8E5M2", [1e6, np.inf, np.nan, 9, 2.0**-17], [57344, 57344, np.nan, 8, 0]),
    ],
)
def test_converting_to_fp8_rounds_once_and_saturates(element, values, expected):
    function = product_function("f64", "f64", "f64", epilogue=element)
    a, b = np.ones((1, 1)), np.array(values)[:, None]
    np.testing.assert_array_equal(run(function, a, b), [expected])
    np.testing.assert_array_equal(run(function, a, b, wide=True)[0][:3], expected[:3])


@pytest.mark.parametrize("source", ["i4", "u4", "e2m1", "i8", "u8", "e4m3", "e5m2", "f16", "bf16"])
def test_a_widening_is_exact_when_every_value_survives(source):
    narrow = DTYPES[source]
    codes = np.arange(256**narrow.bytes).astype(f"u{narrow.bytes}")
    with np.errstate(all="ignore"):
        held = unpack(codes, narrow, 0, 512) if narrow.packed else codes.view(narrow.numpy)
        values = held.astype(np.float64)
        values = values[np.isfinite(values)]
        for wide in (dtype for dtype in DTYPES.values() if dtype.bits > narrow.bits):
            survive = np.array_equal(values.astype(wide.numpy).astype(np.float64), values)
            assert is_exact(narrow, wide) == survive, wide
