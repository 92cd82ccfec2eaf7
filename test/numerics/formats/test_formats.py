"""Every type and mix of types, on each target that treats it in its own way."""

import numpy as np
import pytest
from support.arrays.quantized import E2M1, pack
from support.guarded import Guarded, Layout, assert_equal, by_device, small_integers
from support.products import BATCHED, STRIDED, cases, on, product, skewed

import gemmc
from gemmc.runtime.dtypes import DTYPES

NARROW = ("e4m3", "e5m2", "i8", "u8", "i4", "u4", "e2m1")


@cases(
    on("(80) 89 90a", product("e4m3", "e5m2")),
    on("(89) (90a)", product("e4m3", "e4m3"), product("e5m2", "e4m3"), product("e5m2", "e5m2")),
    on("80 90a", product("i4", "u4")),
    on("(80) 90a", product("u8", "i8")),
    on("(80) (90a)", product("i8", "i8"), product("i8", "u8"), product("u8", "u8")),
    on("(80) (90a)", product("i4", "i4"), product("u4", "i4"), product("u4", "u4")),
    on("80 (90a)", product("f32", "f32"), product("f64", "f64")),
    on("(80) 90a", product("b1", "b1")),
    on("(80) 90a", product("b1", "b1", op="and_popc"), product("f32", "f32", precision="tf32")),
    on("80 (90a)", product("i8", "u4"), product("f16", "bf16")),
    on("(80) (90a)", product("i4", "u8"), product("i8", "f32"), product("e4m3", "i8")),
    on("(90a)", product("e2m1", "e2m1"), product("e4m3", "i4"), product("f64", "f16")),
    on("(86)", product("i8", "f64"), product("f32", "f64"), product("e2m1", "e5m2")),
    on("80 (90a)", product("f16", "f16", acc="f16")),
    on("(80) (90a)", product("f16", "i4", acc="f16")),
    on("(80) (89) 90a", product("e4m3", "e5m2", acc="f16")),
    on("(89) 90a", product("e4m3", "e4m3", fast_accum=True)),
    on("(89) (90a)", product("e4m3", "e4m3", acc="f16", fast_accum=True)),
)
def test_types(case, target, config):
    case.check_on(target, config)


@cases(
    on("(80) 90a", product("bf16", "e4m3"), product("bf16", "i4")),
    on("80 (90a)", product("e5m2", "f16"), product("u8", "f16")),
    on("(80) (90a)", product("bf16", "i8"), product("bf16", "e2m1")),
    on("(80) (90a)", product("e4m3", "f16"), product("u4", "f16")),
    on("(80) (90a)", *(product(narrow, "bf16") for narrow in ("e5m2", "u8", "u4"))),
    on("(80) (90a)", *(product("f16", narrow) for narrow in ("i8", "i4", "e2m1"))),
    on("(89)", product("f16", "e4m3"), product("e4m3", "bf16")),
)
def test_mixed_input_converts_every_code_exactly(case, target, config):
    kernel = case.check_on(target, config)
    is_mirrored = case.a.dtype in NARROW
    wide, narrow = (case.b.dtype, case.a.dtype) if is_mirrored else (case.a.dtype, case.b.dtype)

    k, dtype = 32, DTYPES[narrow]
    if dtype.packed:
        codes = np.add.outer(np.arange(16), np.arange(k)) % 16
        stored, values = (
            pack(codes),
            {"u4": codes, "i4": (codes ^ 8) - 8, "e2m1": E2M1[codes]}[narrow],
        )
    else:
        # One code to a row, since an infinity or a NaN spoils all of it.
        stored = np.zeros((256, k), np.uint8)
        stored[np.arange(256), np.arange(256) % 29] = np.arange(256)
        stored = values = stored.view(dtype.numpy)
    with Guarded() as arrays, np.errstate(invalid="ignore"):
        x, w = arrays.input(np.eye(k), wide), arrays.input(stored, "u8" if dtype.packed else narrow)
        wanted = (values.astype(np.float64)[:, None, :] * np.eye(k)).sum(-1)
        wanted = wanted if is_mirrored else wanted.T
        out = arrays.output(wanted.shape, "f32")
        kernel(*((w, x) if is_mirrored else (x, w)), out=out)
        assert_equal(out, wanted, "f32")


@cases(
    on("89 (90a)", product("e4m3", "e5m2").but(STRIDED)),
    on("(89) (90a)", product("e4m3", "e4m3").but(STRIDED, STRIDED)),
    on("(80) 90a", product("i8", "u8").but(b=STRIDED), product("i4", "i4").but(STRIDED)),
    on("80 (90a)", product("u4", "i4").but(STRIDED, STRIDED)),
    on("(80) 90a", product("b1", "b1").but(b=STRIDED), product("i8", "f16").but(STRIDED)),
    on("(80) (90a)", product("f32", "f32").but(STRIDED, STRIDED)),
    on("(80) (90a)", product("f64", "f64").but(STRIDED)),
    on("(80) (90a)", product("bf16", "i4").but(STRIDED, STRIDED)),
    on("(90a)", product("f32", "f32", precision="tf32").but(b=STRIDED)),
    on("(90a)", product("b1", "b1").but(STRIDED, STRIDED)),
)
def test_operands_that_are_not_k_major(case, target, config):
    case.check_on(target, config)


@cases(
    on("(89) 90a", product("e4m3", "e4m3").but(skewed(1), skewed(4))),
    on("(80) (90a)", product("i8", "i8").but(skewed(2, "column"), skewed(1))),
    on("(80) (90a)", product("i4", "u4").but(skewed(8), skewed(1))),
    on("(80) 90a", product("b1", "b1").but(skewed(1), skewed(4))),
    on("(80) (90a)", product("f16", "e2m1").but(skewed(2), skewed(1))),
    on("(90a)", product("f32", "f32", precision="tf32").but(skewed(4))),
    on("(90a)", product("f32", "f32").but(skewed(8), skewed(4, "column"))),
    on("(90a)", product("f64", "f64").but(skewed(8), skewed(8, "column"))),
)
def test_unaligned_operands(case, target, config):
    case.check_on(target, config)


@cases(
    on("(80) (90a)", product("b1", "b1").but(BATCHED, BATCHED)),
    on("90a", product("b1", "b1", result="i16").but(b=BATCHED)),
    on("(90a)", product("b1", "b1").but(BATCHED), product("i4", "i4").but(BATCHED, BATCHED)),
    on("(90a)", product("e4m3", "e4m3").but(b=BATCHED), product("f32", "f32").but(b=BATCHED)),
    on("(80)", product("i8", "i8").but(BATCHED), product("f64", "f64").but(BATCHED, BATCHED)),
    on("(90a)", product("bf16", "u4").but(BATCHED)),
)
def test_batches(case, target, config):
    case.check_on(target, config)


@cases(
    on("80 (90a)", product("b1", "b1", count=1029)),
    on("(80) (90a)", product("b1", "b1", count=263, op="and_popc")),
    on("(80) 90a", product("i4", "u4", count=259)),
    on("80 (90a)", product("f16", "i4", count=67)),
    on("(80) (90a)", product("b1", "b1", count=3).but(STRIDED)),
    on("(90a)", product("e2m1", "e2m1", count=1), product("u4", "i8", count=131).but(STRIDED)),
)
def test_k_ends_inside_a_byte_whose_other_bits_are_set(case, target, config):
    case.check_on(target, config)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_int8_at_the_ends_of_its_range_and_with_few_rows(target):
    function, k = gemmc.jit(lambda a, b: a @ b.T, target=target), by_device(200, 32768)
    for m in (1, 8, 16, 17):
        product("i8", "i8").check(function, {"b": 1, "m": m, "n": 24, "k": 100})
    with Guarded() as arrays:
        a, b = (arrays.input(np.full((rows, k), -128), "i8") for rows in (17, 24))
        assert_equal(function(a, b), np.full((17, 24), k * 2**14), "i32")


RESULT_TYPES = ("f16", "bf16", "f32", "f64", "e4m3", "e5m2", "i8", "u8", "i16", "i32")


@pytest.mark.parametrize(
    ("target", "dtype", "order"),
    [
        ("sm_80", "i8", "row"),
        ("sm_80", "e4m3", "column"),
        pytest.param("sm_89", "e5m2", "row", marks=pytest.mark.thorough),
        pytest.param("sm_86", "f64", "row", marks=pytest.mark.thorough),
        pytest.param("sm_90a", "i8", "column", marks=pytest.mark.thorough),
        ("sm_90a", "e4m3", "row"),
    ],
)
def test_results_of_every_type_round_and_saturate(target, dtype, order):
    def function(a, b, factors):
        y = a @ b.T * factors
        return tuple(y.astype(result) for result in RESULT_TYPES)

    m, n, k = by_device((37, 43, 40), (517, 403, 136))
    a, b = small_integers(m, k), small_integers(n, k)
    if dtype == "i8":
        factors, factor_type = 1 << np.arange(n) % 20, "i32"
    else:
        factors, factor_type = 2.0 ** (np.arange(n) % 43 - 14), "f32"
    config = {"tile": (64, 32, 64), "warps": (4, 1)}
    with Guarded() as arrays:
        outs = gemmc.jit(function, target=target, config=config)(
            arrays.input(a, dtype),
            arrays.input(b, dtype),
            arrays.input(factors, factor_type),
            out=tuple(arrays.output((m, n), result, Layout(order)) for result in RESULT_TYPES),
        )
        for out, result in zip(outs, RESULT_TYPES, strict=True):
            assert_equal(out, a @ b.T * factors, result)
