"""How near to the true product the inexact paths come. `pytest -rP` shows the errors."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2
from support.arrays.quantized import as_torch, dequantized
from support.guarded import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Guarded,
    Layout,
    assert_equal,
    assert_nowhere,
    by_device,
    converted,
    to_numpy,
)

import gemmc

thorough = pytest.mark.thorough
both_paths = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
fp8_paths = pytest.mark.parametrize("target", ["sm_89", "sm_90a"])


def multiplied(target, a, b, dtype, layout=ROW_MAJOR, **options):
    config = {"tile": (64, 32, 64 if dtype == "f32" else 128)}
    function = gemmc.jit(lambda a, b: gemmc.matmul(a, b.T, **options), target=target, config=config)
    with Guarded() as arrays:
        return to_numpy(function(arrays.input(a, dtype, layout), arrays.input(b, dtype, layout)))


def random_operands(dtype, k, signs="positive"):
    """With their true product."""
    a, b = (np.random.default_rng(rows).standard_normal((rows, k)) for rows in (48, 32))
    a, b = (converted(np.abs(x) if signs == "positive" else x, dtype) for x in (a, b))
    return a, b, a.astype(np.float64) @ b.astype(np.float64).T


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@both_paths
@pytest.mark.parametrize("signs", ["mixed", "positive"])
def test_f32_is_about_as_accurate_as_a_sum_in_f32(target, signs):
    a, b, wanted = random_operands("f32", by_device(256, 4096), signs)
    in_order = np.cumsum(a[:, None, :] * b, axis=-1, dtype=np.float32)[..., -1]
    error, peer = (relative_error(x, wanted) for x in (multiplied(target, a, b, "f32"), in_order))
    print(f"the error is {error:.3g}; that of a sum in f32 is {peer:.3g}")
    assert error <= 2 * peer


@both_paths
@pytest.mark.parametrize("side", ["left", "right"])
def test_f32_keeps_infinities_and_its_largest_numbers(target, side):
    largest = float(np.finfo(np.float32).max)
    special = np.ones((7, 8))
    special[:, 3] = np.inf, -np.inf, np.nan, largest, -largest, 1 + 2.0**-20, 2.0**-100
    other = np.zeros((5, 8))
    other[:, 3] = 1, -0.5, 0, 0.25 + 2.0**-20, np.inf
    a, b = (special, other) if side == "left" else (other, special)
    with np.errstate(invalid="ignore"):
        wanted = (a[:, None, :] * b).sum(-1)
    np.testing.assert_allclose(multiplied(target, a, b, "f32"), wanted, rtol=2.0**-20)


@pytest.mark.parametrize(
    ("target", "dtype", "side"),
    [("sm_80", np.float16, 0), ("sm_90a", bfloat16, 1), ("sm_90a", float8_e5m2, 0)],
)
def test_a_narrow_operand_keeps_its_infinities_beside_f32(target, dtype, side):
    narrow, wide = np.ones((3, 16)), np.ones((4, 16))
    narrow[:, 3] = np.inf, -np.inf, 2
    # The low terms are zero, or of either sign.
    wide[:, 3] = 1, 1 + 2.0**-20, 1 - 2.0**-20, 0
    with np.errstate(invalid="ignore"):
        wanted = (narrow[:, None, :] * wide).sum(-1)
    function = gemmc.jit(lambda x, y: y @ x.T if side else x @ y.T, target=target)
    found = function(narrow.astype(dtype), wide.astype(np.float32))
    np.testing.assert_allclose(found, wanted.T if side else wanted, rtol=2.0**-22)


@pytest.mark.parametrize(
    ("target", "layout", "precision"),
    [
        ("sm_80", ROW_MAJOR, None),
        ("sm_90a", ROW_MAJOR, None),
        ("sm_80", ROW_MAJOR, "tf32"),
        ("sm_90a", ROW_MAJOR, "tf32"),
        ("sm_90a", Layout(align=4), "tf32"),
    ],
    ids=["split-sm_80", "split-sm_90a", "mma", "by-the-copy", "unaligned"],
)
def test_f32_keeps_a_nan_whatever_its_payload(target, layout, precision):
    payloads = [1, 0xFFF, 0x1000, 0x1FFF, 0x2000, 0x3FFF, 0x400000, 0x7FF000, 0x7FFFFF, 0]
    bits = [sign | 0x7F800000 | payload for sign in (0, 1 << 31) for payload in payloads]
    a = np.ones((len(bits) + 1, 8), np.float32)
    a.view(np.uint32)[1:, 3] = bits
    with np.errstate(invalid="ignore"):
        wanted = (a[:, None, :] * a).sum(-1)
        found = multiplied(target, a, a, "f32", layout, precision=precision)
    np.testing.assert_array_equal(found, wanted)


def test_tf32_in_registers_keeps_the_largest_numbers_finite():
    a = np.diag(np.array([0x7F7FFFFF, 0xFF7FF000] * 4, np.uint32).view(np.float32))
    found = multiplied("sm_80", a, np.eye(8) / 2, "f32", precision="tf32")
    np.testing.assert_allclose(found, a / 2, rtol=2.0**-10)


@pytest.mark.parametrize(
    ("target", "layout"),
    [
        ("sm_80", ROW_MAJOR),
        ("sm_90a", ROW_MAJOR),
        pytest.param("sm_90a", COLUMN_MAJOR, marks=thorough),
        ("sm_90a", Layout(align=4)),
    ],
    ids=["mma", "by-the-copy", "strided", "unaligned"],
)
def test_tf32_rounds_where_the_tensor_cores_would_truncate(target, layout):
    a, b, wanted = random_operands("f32", by_device(128, 1024))
    found = multiplied(target, a, b, "f32", layout, precision="tf32")
    bias = np.mean(found / wanted - 1)
    print(f"the mean error is {bias:.3g}; truncating one operand gives -3.5e-4")
    assert abs(bias) < 4e-5
    assert 1e-6 < relative_error(found, wanted) < 1e-4


@fp8_paths
@pytest.mark.parametrize(("fast_accum", "bound"), [(False, 2.0**-9), (True, 2.0**-3)])
def test_fp8_sums_of_one_sign_drift_little(target, fast_accum, bound):
    a, b, wanted = random_operands("e4m3", 4096)
    error = relative_error(multiplied(target, a, b, "e4m3", fast_accum=fast_accum), wanted)
    print(f"the error is {error:.3g}")
    assert error <= bound


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
def test_fp8_sums_drift_no_more_than_pytorchs(fast_accum):
    torch = pytest.importorskip("torch")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("compares Hopper's kernels")
    a, b, wanted = random_operands("e4m3", 4096)
    one, lhs, rhs = torch.ones((), device="cuda"), as_torch(a, "cuda"), as_torch(b, "cuda").T
    theirs = torch._scaled_mm(lhs, rhs, one, one, out_dtype=torch.float, use_fast_accum=fast_accum)
    ours = multiplied("sm_90a", a, b, "e4m3", fast_accum=fast_accum)
    error, peer = (relative_error(to_numpy(x), wanted) for x in (ours, theirs))
    print(f"the error is {error:.3g}; PyTorch's is {peer:.3g}")
    assert error <= 1.5 * peer


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_90a", marks=thorough)])
def test_f16_sums_are_promoted_before_they_overflow_unless_fast_accum_is_set(target):
    a = np.full((8, 512), 16)
    assert_equal(multiplied(target, a, a, "f16", acc="f16"), np.full((8, 8), 2**17), "f32")
    fast = multiplied(target, a, a, "f16", acc="f16", fast_accum=True)
    assert_equal(fast, np.full((8, 8), np.inf), "f32")


@fp8_paths
@pytest.mark.parametrize("largest", [22, 448])
def test_f16_partial_sums_of_blocks_are_right_or_not_finite(target, largest):
    """128 * 22^2 is just under f16's largest number."""

    def function(a, a_scales, b, b_scales):
        a, b = gemmc.scale(a, a_scales, (1, 128)), gemmc.scale(b, b_scales, (1, 128))
        return gemmc.matmul(a, b.T, acc="f16")

    def quantized(rows):
        x = np.random.default_rng(rows).standard_normal((rows, 3, 128))
        x[0] = 1
        scales = (np.abs(x).max(-1) / largest).astype(np.float32)
        return converted((x / scales[..., None]).reshape(rows, -1), "e4m3"), scales

    operands = quantized(48), quantized(32)
    a, b = (dequantized(*operand, (1, 128)) for operand in operands)
    with Guarded() as arrays:
        typed = zip(sum(operands, ()), ("e4m3", "f32") * 2, strict=True)
        jitted = gemmc.jit(function, target=target, config={"tile": (64, 32, 128)})
        found = to_numpy(jitted(*(arrays.input(*each) for each in typed)))
    is_near = np.abs(found - a @ b.T) <= 2.0**-8 * (np.abs(a) @ np.abs(b).T)
    assert_nowhere(np.isfinite(found) & ~is_near, found, a @ b.T)
    assert np.isfinite(found).all() == (largest == 22)
