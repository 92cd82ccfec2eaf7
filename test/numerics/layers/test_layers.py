"""Functions of several kernels, against NumPy."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support.fuzzing.layers import random_layer
from support.traced import array, widened

import gemmc
from gemmc.runtime import Kernel

TARGETS = ("sm_90a", "sm_80")


def mlp(x, gain, w, down):
    h = (x * gemmc.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain).astype("bf16")
    gate, up = gemmc.split(h @ w.T, 2)
    return x + (gemmc.silu(gate) * up).astype("bf16") @ down.T


def numpy_mlp(*arrays):
    x, gain, w, down = map(widened, arrays)
    h = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain).astype(bfloat16)
    gate, up = np.split(widened(h) @ w.T, 2, -1)
    return x + widened((gate / (1 + np.exp(-gate)) * up).astype(bfloat16)) @ down.T


def mlp_arrays(*rows, width=72, inner=24):
    shapes = (*rows, width), (width,), (2 * inner, width), (width, inner)
    return [array(*shape, dtype=bfloat16) for shape in shapes]


def assert_close(found, wanted, share=2e-3):
    assert found.shape == wanted.shape
    np.testing.assert_allclose(widened(found), wanted, atol=share * np.abs(wanted).max(initial=0))


@pytest.mark.parametrize("target", TARGETS)
def test_an_mlp_is_one_program_for_any_number_of_rows(target):
    f, arrays = gemmc.jit(mlp, target=target), mlp_arrays(2, 5)
    assert_close(f(*arrays), numpy_mlp(*arrays))
    assert_close(f.reference(*arrays), numpy_mlp(*arrays))
    kernel = Kernel.from_bytes(f.compile(*arrays).to_bytes())
    (variant,) = kernel.program.variants
    assert [launch.module for launch in variant.launches] == [0, 1, 2]
    assert all(launch.early == (target == "sm_90a") for launch in variant.launches)
    for rows in ((1, 1), (3, 12), (0, 4)):
        others = mlp_arrays(*rows, width=40, inner=16)
        assert_close(kernel(*others), numpy_mlp(*others))
    with pytest.raises(gemmc.Error, match="x's extent 1 is at most 128"):
        kernel(*mlp_arrays(1, 2, width=136))
    with pytest.raises(gemmc.Error, match=r"down has shape \(72, 16\), but its axis 1 must be"):
        kernel(*arrays[:3], arrays[3][:, :16])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("block", [(1, None), (1, 128)], ids=["rows", "blocks"])
def test_an_operand_is_quantised_and_then_multiplied(target, block):
    @gemmc.jit(target=target)
    def f(x, w):
        return gemmc.scale(*gemmc.quantize(x, "e4m3", block), block) @ w.T

    x, w = array(6, 256, dtype=bfloat16), array(16, 256, dtype=float8_e4m3fn)
    # Each block's largest value is 448 times a power of two, so no scale rounds.
    x[:, ::128] = 7 * 2.0 ** np.arange(6)[:, None]
    scales = np.abs(widened(x)).max(1, keepdims=True) / 448
    rounded = widened((widened(x) / scales).astype(float8_e4m3fn)) * scales
    assert_close(f(x, w), rounded @ widened(w).T, 1e-3)
    assert len(f.compile(x, w).program.variants[0].launches) == 2


def test_a_scale_for_the_whole_tensor_is_computed_first():
    @gemmc.jit
    def f(x, w):
        step = gemmc.abs(x).max() / 64
        return gemmc.scale((x / step).astype("i8"), step, (None, None)) @ w.T

    x, w = array(40, 48), array(16, 48, dtype=np.int8)
    np.testing.assert_array_equal(f(x, w), widened(x) @ widened(w).T)


def test_padding_along_k_reaches_no_sum():
    """The rows of an intermediate are padded with NaN, as the simulator's workspace holds."""
    f = gemmc.jit(lambda x, v, w: gemmc.exp(x @ v * 0).astype("f16") @ w)
    x, v, w = array(5, 16), array(16, 19), array(19, 8)
    np.testing.assert_array_equal(f(x, v, w), np.ones((5, 19)) @ widened(w))


def test_groups_are_zero_past_their_end_when_another_product_reads_them():
    @gemmc.jit
    def f(x, up, bias, w, ends):
        h = gemmc.matmul(x, up, ends=ends) + gemmc.per_group(bias, ends)
        return h.astype("f16") @ w + 1

    x, up, bias, w = array(9, 16), array(2, 16, 16), array(2, 16), array(16, 8)
    ends, h = np.array([3, 7], np.int32), np.zeros((9, 16))
    for group, rows in enumerate((slice(0, 3), slice(3, 7))):
        h[rows] = widened(x[rows]) @ widened(up[group]) + bias[group]
    wanted = widened(h.astype(np.float16)) @ widened(w) + 1
    np.testing.assert_array_equal(f(x, up, bias, w, ends), wanted)
    np.testing.assert_array_equal(f.reference(x, up, bias, w, ends), wanted)


def test_numbers_copies_and_results_in_place():
    @gemmc.jit(target="sm_80")
    def f(x, w, residual, alpha, shift, unused):
        h = (x @ w * alpha).astype("f16")
        return h, residual + h @ w * alpha + gemmc.iota(h, -1) * (1 << shift)

    x, w, residual = array(6, 32)[:, ::2], array(16, 16), array(6, 16, dtype=np.float32)
    h = (widened(x) @ widened(w) * 0.5).astype(np.float16)
    wanted = residual + widened(h) @ widened(w) * 0.5 + (np.arange(16) << 2)
    strided = np.zeros((6, 32), np.float16)[:, ::2]
    f(x, w, residual, 0.5, 2, array(3), out=(strided, residual))
    np.testing.assert_array_equal(strided, h)
    np.testing.assert_array_equal(residual, wanted)
    with pytest.raises(gemmc.Error, match="shift is not negative"):
        f(x, w, residual, 0.5, -1, array(3), out=(strided, residual))


def test_a_result_may_replace_the_first_operand():
    f = gemmc.jit(lambda x, v, w: ((x @ v).astype("f16") @ w).astype("f16"), target="sm_80")
    x, w = array(6, 16), np.eye(16, dtype=np.float16)[::-1].copy()
    wanted = 2 * x
    np.testing.assert_array_equal(f(x, w, 2 * w, out=x), wanted)


def test_a_result_may_not_replace_what_a_later_kernel_reads():
    @gemmc.jit(target="sm_80")
    def f(x, w, c):
        h = (x @ w + c).astype("f16")
        return h, h @ w + c

    x, w, c = array(6, 16), array(16, 16), array(6, 16, seed=1)
    with pytest.raises(gemmc.Error, match=r"out\[0\] overlaps c"):
        f(x, w, c, out=(c, np.zeros((6, 16), np.float32)))


def test_equal_layers_share_a_kernel_and_a_second_process_needs_no_mlir(tmp_path, monkeypatch):
    script = """if True:
        import sys, numpy, gemmc
        def deep(x, *weights):
            for w in weights:
                x = (x @ w).astype("f16")
            return x
        x, w = numpy.ones((8, 16), "float16"), numpy.eye(16, dtype="float16")
        kernel = gemmc.jit(deep, target="sm_80").compile(x, w, w, w, w, w)
        (variant,) = kernel.program.variants
        slots = [each for each in variant.definitions if each.name.startswith("slot")]
        print(len(variant.launches), len(variant.modules), len(slots), "mlir" in sys.modules)
    """
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert [run.split() for run in runs] == [["5", "1", "2", "True"], ["5", "1", "2", "False"]]


def test_explain_says_what_each_launch_holds_and_why(capsys):
    gemmc.jit(mlp, target="sm_90a").explain(*mlp_arrays(2, 5))
    text, line = capsys.readouterr().out, mlp.__code__.co_firstlineno
    assert text.startswith("mlp: 3 kernels in 3 launches, for sm_90a\nkernel 1: a sweep of 10x72")
    assert f"1 reduction, 8 other ops, from test_layers.py:{line + 1}\n" in text
    assert "intermediate1: bf16 (2, 5, 24), 480 bytes" in text
    assert "kernel 3 takes its operand from memory" in text
    assert text.count("launch  gemmc_mlp") == 3


def test_what_takes_one_kernel_refuses_several():
    with pytest.raises(gemmc.Error, match=r"mlp is 3 kernels, and \.grouped runs one"):
        gemmc.jit(mlp).grouped([mlp_arrays(4)])


def check_random_layer(seed, as_kernels):
    layer = random_layer(seed, products=1 + seed % 3, gathers=seed % 4 == 1)
    f = layer.jitted(target=TARGETS[seed % 2])
    layer.check(f(*layer.arguments) if as_kernels else f.reference(*layer.arguments))


def test_random_layers_are_cut_without_changing_their_meaning():
    for seed in range(30):
        check_random_layer(seed, as_kernels=False)


@pytest.mark.parametrize("seed", range(2))
def test_random_layers(seed):
    check_random_layer(seed, as_kernels=True)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2, 42))
def test_many_random_layers(seed):
    check_random_layer(seed, as_kernels=True)


def test_a_product_of_a_scaled_operand_is_an_operand_itself():
    arrays = [array(*shape, dtype=np.float32) for shape in ((5, 8), (5, 1), (8, 4), (4, 4))]
    f = gemmc.jit(lambda x, s, w, v: gemmc.scale(x, s, (1, None)) @ w @ v)
    x, s, w, v = map(widened, arrays)
    assert_close(f(*arrays), x * s @ w @ v, 1e-6)
