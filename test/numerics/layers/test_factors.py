"""A norm's factor behind the next product, against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.guarded import Blank
from support.traced import specialization_of

import gemmc
from gemmc.dialect.rules import factors
from gemmc.frontend.specialize.sequence import kernels_of


def factor_of(x):
    return gemmc.rsqrt((x * x).mean(-1, keepdims=True) + 1e-30)


def normed(x, gain):
    return (x * factor_of(x) * gain).astype("bf16")


def normed_in_two_steps(x, gain):
    return (gain * (x * factor_of(x)).astype("bf16")).astype("bf16")


def block(norm):
    def f(a, w, gain, v):
        x = (a @ w.T).astype("bf16")
        gate, up = gemmc.split(norm(x, gain) @ v.T, 2)
        return x, gate - up

    return f


def count_sweeps(function, rows):
    shapes = (rows, 64), (2048, 64), (2048,), (128, 2048)
    form = specialization_of(function, *(Blank().output(shape, "bf16") for shape in shapes))
    return sum(kernel.problem.is_sweep for kernel in kernels_of(form))


def test_only_a_large_norm_loses_its_sweep():
    assert [count_sweeps(block(normed), rows) for rows in (16, 2048, 2049)] == [1, 1, 0]


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, gain: (x * factor_of(x) * gain).astype("f16"),
        lambda x, gain: ((x * factor_of(x)).astype("f16") * gain).astype("bf16"),
        lambda x, gain: (x * factor_of(x) + gain).astype("bf16"),
        lambda x, gain: normed(x - x.mean(-1, keepdims=True), gain),
        # Neither total overflows before the product of the bare operand would.
        lambda x, gain: (x * gemmc.rsqrt(abs(x).max(-1, keepdims=True))).astype("bf16"),
        lambda x, gain: (gemmc.exp(x) * factor_of(x)).astype("bf16"),
        lambda x, gain: (x * (1 / abs(x).max(-1, keepdims=True))).astype("bf16"),
    ],
)
def test_a_factor_stays_if_moving_it_would_change_more_than_a_rounding(norm):
    assert count_sweeps(block(norm), 4096) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [normed, normed_in_two_steps])
def test_a_norm_at_a_layers_size(norm):
    random, shapes = np.random.default_rng(0), ((4000, 64), (2048, 64), (2048,), (256, 2048))
    arrays, f = [random.normal(size=s).astype(bfloat16) for s in shapes], gemmc.jit(block(norm))
    (_, found), (_, wanted) = f(*arrays), f.reference(*arrays)
    assert np.linalg.norm(found - wanted) < 2**-7 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("norm", "target"),
    [(normed, "sm_90a"), pytest.param(normed_in_two_steps, "sm_80", marks=pytest.mark.thorough)],
)
def test_rows_of_any_size_keep_the_error_of_one_rounding(norm, target, monkeypatch):
    monkeypatch.setattr(factors, "LEAST_ELEMENTS", 1)
    assert count_sweeps(block(norm), 6) == 0
    random = np.random.default_rng(0)
    a, w, gain, v = (random.normal(size=s) for s in ((6, 16), (72, 16), (72,), (32, 72)))
    a *= np.array([0, 1e-12, 1e-3, 1, 1e6, 1e15])[:, None]
    arrays = [each.astype(bfloat16) for each in (a, w, gain, v)]
    x, found = gemmc.jit(block(norm), target=target)(*arrays)
    x, gain, v = (each.astype(float) for each in (x, *arrays[2:]))
    h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-30) * gain
    weights = v[:16] - v[16:]
    bound = 2**-8 * (np.abs(h) @ (np.abs(v[:16]) + np.abs(v[16:])).T)
    assert (np.abs(found - h @ weights.T) <= bound).all()
    assert np.linalg.norm(found - h @ weights.T) < 2**-8 * np.linalg.norm(found)
