"""The winners in a `tuning.json` of version 1 still apply. Release 0.1.0 wrote `tuning_v1.json`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gemmc
from gemmc.frontend.cache import tuning_store
from gemmc.frontend.jit import kernels
from gemmc.runtime.dtypes import DTYPES


def blank(dtype, *shape):
    return np.zeros(shape, DTYPES[dtype].numpy)


def swiglu(x, w):
    gate, value = gemmc.split(x @ w.T, 2)
    return (gemmc.silu(gate) * value).astype("bf16")


def rms_norm(x, w):
    y = x @ w.T
    return y * gemmc.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)


X, W, BIAS = blank("bf16", 64, 256), blank("bf16", 128, 256), blank("f32", 128)
X8, W8 = blank("i8", 64, 256), blank("i8", 128, 256)
XF, WF, XS, WS = X.astype("f4"), W.astype("f4"), blank("f32", 64, 2), blank("f32", 1, 2)
PROBLEMS = {
    "plain": (lambda x, w: x @ w.T, X, W),
    "batched": (lambda x, w: x @ w, blank("f16", 3, 64, 32), blank("f16", 3, 32, 24)),
    "gelu": (lambda x, w, b: gemmc.gelu(x @ w.T + b).astype("bf16"), X, W, BIAS),
    "numbers": (lambda x, w, c, s, t: s * (x @ w.T) + t * c, X, W, blank("f32", 64, 128), 2.0, 3),
    "tf32": (lambda x, w: gemmc.matmul(x, w.T, precision="tf32"), XF, WF),
    "int8": (lambda x, w: gemmc.relu(x @ w.T) >> 3, X8, W8),
    "dequantised": (lambda x, w, s: ((x @ w.T) * s).astype("bf16"), X8, W8, BIAS),
    "blockwise": (
        lambda x, w, s, t: gemmc.scale(x, s) @ gemmc.scale(w, t, (128, 128)).T,
        *(blank("e4m3", 64, 256), blank("e4m3", 128, 256), XS, WS),
    ),
    "int4": (
        lambda x, q, s, z: x @ gemmc.scale(gemmc.unpack(q, "u4"), s, zero=z).T,
        *(X, blank("u8", 128, 128), blank("bf16", 128, 2), blank("i8", 128, 2)),
    ),
    "swiglu": (swiglu, X, W),
    "gates": (lambda x, v, w: gemmc.relu(x @ v.T) * (x @ w.T), X, W, W),
    "pool": (lambda x, w: gemmc.pool(x @ w.T, (2, 2), "mean"), X, W),
    "norm": (rms_norm, X, W),
    "quantize": (lambda x, w: gemmc.quantize(x @ w.T, "e4m3"), X, W),
    "experts": (
        lambda x, w, b, e: gemmc.matmul(x, w.mT, ends=e) + gemmc.per_group(b, e),
        *(X, blank("bf16", 4, 128, 256), blank("f32", 4, 128), blank("i32", 4)),
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_released_winner_applies(name, monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    shutil.copy(Path(__file__).with_name("tuning_v1.json"), tuning_store.path())
    function, *arguments = PROBLEMS[name]
    specialization = gemmc.jit(function).specialize(*arguments)
    winner = kernels.Kernels(kernels.Options({})).tuned(
        specialization, "sm_90a", None, lambda: "H200"
    )
    assert winner is not None and winner.raster == 3
