"""MXFP8, MXFP4 and NVFP4: making them with `quantize`, and their scales in the swizzled order."""

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from support.arrays.quantized import dequantized, integers, pack, powers_of_two, swizzled
from support.guarded import Guarded, assert_equal, converted, small_integers, to_numpy

import gemmc

FORMATS = {
    "mxfp8": ("e4m3", 32, "e8m0"),
    "mxfp4": ("e2m1", 32, "e8m0"),
    "nvfp4": ("e2m1", 16, "e4m3"),
}


def quantized(y, dtype, block, scale_dtype):
    """By ml_dtypes' conversions, for an f32 matrix of whole blocks."""
    limit = np.float32(6 if dtype == "e2m1" else 448)
    exact = np.abs(y).reshape(len(y), -1, block).max(-1) / limit
    if scale_dtype == "e8m0":
        powers = np.ceil(np.log2(np.maximum(exact.astype(np.float64), 2.0**-127)))
        scales = (2**powers).astype(float8_e8m0fnu)
    else:
        scales = np.clip(exact, 2.0**-9, 448).astype(float8_e4m3fn)
    values = np.clip(y * (1 / scales.astype(np.float32)).repeat(block, 1), -limit, limit)
    if dtype == "e2m1":
        return pack(values.astype(float4_e2m1fn).view(np.uint8)), scales
    return values.astype(float8_e4m3fn), scales


def zero_factors(arrays, y):
    return (arrays.input(np.zeros((rows, 16)), "bf16") for rows in y.shape)


@pytest.mark.parametrize(
    ("name", "target"), [("mxfp8", "sm_90a"), ("mxfp4", "sm_120a"), ("nvfp4", "sm_100a")]
)
def test_quantize(name, target):
    """Rows range from zeros to past what a scale holds, and the first has each tie of e2m1."""
    dtype, block, scale_dtype = FORMATS[name]
    y = np.random.default_rng(0).normal(size=(40, 96)) * 2.0 ** integers(-16, 16, 40, 1)
    y[0] = np.resize([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 96) * np.repeat([1, -1], 48)
    y[1], y[2], y[3] = 0, y[2] * 2.0**100, y[3] * 2.0**-120
    y = y.astype(np.float32)

    def function(x, w, y):
        return gemmc.quantize(x @ w.T + y, dtype, (1, block), scale_dtype=scale_dtype)

    jitted = gemmc.jit(function, target=target, config={"tile": (128, 64, 64)})
    with Guarded() as arrays:
        arguments = *zero_factors(arrays, y), arrays.input(y, "f32")
        for results in (jitted(*arguments), jitted.reference(*arguments)):
            for found, wanted in zip(results, quantized(y, *FORMATS[name]), strict=True):
                assert to_numpy(found).dtype == wanted.dtype
                assert_equal(found, wanted)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_block_that_is_not_finite_has_nan_for_its_e8m0_scale(value):
    @gemmc.jit
    def function(x, w, y):
        return gemmc.quantize(x @ w.T + y, "e2m1", (1, 32), scale_dtype="e8m0")

    y = np.ones((2, 64), np.float32)
    y[1, 40] = value
    with Guarded() as arrays:
        _, scales = function(*zero_factors(arrays, y), arrays.input(y, "f32"))
        assert_equal(scales, [[0.25, 0.25], [0.25, np.nan]])


@pytest.mark.parametrize("target", ["sm_100a"])
def test_a_function_quantizes_its_own_operand(target, capsys):
    def decoded(codes, scales):
        return gemmc.scale(gemmc.unpack(codes, "e2m1"), scales, (1, 32))

    def function(x, q, s):
        return decoded(*gemmc.quantize(x, "e2m1", (1, 32), scale_dtype="e8m0")) @ decoded(q, s).T

    x, w = small_integers(20, 128), small_integers(24, 128, seed=1).astype(np.float32)
    codes, scales = quantized(w, *FORMATS["mxfp4"])
    with Guarded() as arrays:
        arguments = arrays.input(x, "bf16"), arrays.input(codes, "u8"), arrays.input(scales, "e8m0")
        jitted = gemmc.jit(function, target=target)
        assert_equal(jitted(*arguments), x @ w.T)
        assert_equal(jitted.reference(*arguments), x @ w.T)
        jitted.explain(*arguments)
    assert "mxfp4" in capsys.readouterr().out


def gate(x, w, ends):
    left, right = gemmc.split(x @ w.T, 2)
    return left - right


def experts(x, w, ends):
    return gemmc.matmul(x, w.mT, ends=ends)


@pytest.mark.parametrize(
    ("function", "shape", "target"),
    [
        (gate, (256,), "sm_100a"),
        (gate, (80,), "sm_100a"),
        (experts, (2, 40), "sm_100a"),
        pytest.param(gate, (80,), "sm_90a", marks=pytest.mark.thorough),
        pytest.param(experts, (2, 40), "sm_120a", marks=pytest.mark.thorough),
    ],
)
def test_parts_and_groups_need_not_start_on_a_brick(function, shape, target):
    def scaled(x, s, w, t, ends):
        x, w = (gemmc.scale(*each, (1, 32), swizzled=True) for each in ((x, s), (w, t)))
        return function(x, w, ends)

    with Guarded() as arrays:
        arguments, values = [], []
        for rows in ((150,), shape):
            elements, scales = small_integers(*rows, 160), powers_of_two(*rows, 5)
            values.append(dequantized(elements, scales, (1, 32)))
            bricks = swizzled(converted(scales, "e8m0"))
            arguments += [arrays.input(elements, "e4m3"), arrays.input(bricks, "e8m0")]
        arguments.append(arrays.input(np.array([37, 150]), "i32"))
        y = values[0] @ values[1].swapaxes(-1, -2)
        wanted = np.subtract(*np.split(y, 2, 1)) if y.ndim == 2 else np.r_[y[0, :37], y[1, 37:]]
        jitted = gemmc.jit(scaled, target=target, config={"tile": (128, 128, 128)})
        assert_equal(jitted(*arguments), wanted)
        assert_equal(jitted.reference(*arguments), wanted)


@pytest.mark.parametrize("target", ["sm_100a"])
def test_flat_scales_that_torchao_has_swizzled(target):
    """The simulator must not take their lengths for sizes of the product, either."""
    torch = pytest.importorskip("torch")
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked

    def function(x, s, w, t):
        x, w = (
            gemmc.scale(each, flat.reshape(-1, 1024), (1, 32), swizzled=True)
            for each, flat in ((x, s), (w, t))
        )
        return x @ w.T

    arguments, values = [], []
    for rows in (150, 136):
        elements, scales = small_integers(rows, 160), powers_of_two(rows, 5)
        values.append(dequantized(elements, scales, (1, 32)))
        codes = scales.astype(float8_e8m0fnu).view(np.uint8)
        flat = to_blocked(torch.tensor(codes)).numpy()
        np.testing.assert_array_equal(swizzled(codes).ravel(), flat)
        arguments += [converted(elements, "e4m3"), flat.view(float8_e8m0fnu)]
    jitted = gemmc.jit(function, target=target, config={"tile": (128, 128, 128)})
    assert_equal(jitted(*arguments), values[0] @ values[1].T)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ((200, 8), "e8m0", {}, r"needs \(2, 1024\); reshape them"),
        ((2, 1024), "f32", {}, "must be a row-major array of"),
        ((2, 1024), "e8m0", {"zero": 1}, "without zero points"),
        ((2, 1024), "e8m0", {"block": (32, 32)}, "have a block of one row"),
        ((2, 1024), "e8m0", {"swizzled": "yes"}, "is True or False"),
    ],
)
def test_swizzled_scales_that_are_refused(shape, dtype, options, message):
    options = {"block": (1, 32), "swizzled": True, **options}
    function = gemmc.jit(lambda x, s: gemmc.scale(x, s, **options) @ x.T, target="sm_100a")
    with pytest.raises(gemmc.Error, match=message):
        function.compile(converted(np.ones((200, 256)), "e4m3"), converted(np.ones(shape), dtype))
