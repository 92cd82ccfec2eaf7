"""Queries, keys and values with a norm and a rotation of each head, in gemmc and in NumPy."""

import numpy as np
from support.traced import array, widened

import gemmc

HEADS, GROUPS, WIDTH = 4, 2, 16


def attention_inputs(library, norm, heads=HEADS, groups=GROUPS, width=WIDTH):
    def prepared(x, gain, cos, sin):
        x = norm(x, gain).astype(np.float16)
        turned = library.concatenate([-x[..., width // 2 :], x[..., : width // 2]], -1)
        return (x * cos[:, None] + turned * sin[:, None]).astype(np.float16)

    def qkv(x, w, q_gain, k_gain, cos, sin):
        ends = [heads * width, (heads + groups) * width]
        q, k, v = library.split((x @ w.T).astype(np.float16), ends, -1)
        q, k = q.reshape(-1, heads, width), k.reshape(-1, groups, width)
        return prepared(q, q_gain, cos, sin), prepared(k, k_gain, cos, sin), v

    return qkv


def no_norm(x, gain):
    return x


def rms_norm(x, gain):
    return x * ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5 * gain


def layer_norm(x, gain):
    return rms_norm(x - x.sum(-1, keepdims=True) / 16, gain)


def attention_arrays(rows, heads=HEADS, groups=GROUPS, width=WIDTH):
    gains = (array(width, seed=seed) for seed in (1, 2))
    angles = (array(rows, width, seed=seed) for seed in (1, 2))
    return [array(rows, 32), array((heads + 2 * groups) * width, 32), *gains, *angles]


def check_heads(norm, rows, target=None, **sizes):
    function, arrays = attention_inputs(gemmc, norm, **sizes), attention_arrays(rows, **sizes)
    f = gemmc.jit(function, target=target)
    x, w, *others = map(widened, arrays)
    wanted = attention_inputs(np, lambda x, gain: norm(widened(x), gain), **sizes)(x, w, *others)
    for results in (f(*arrays), f.reference(*arrays)):
        for found, expected in zip(results, wanted, strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, atol=2**-9 * np.abs(expected).max())
