"""A layer of experts in blockwise fp8, as two grouped products with nothing between them.

The first applies SwiGLU and quantises its result, which is just what the second takes.
"""

import numpy as np
from ml_dtypes import float8_e4m3fn

import gemmc

TOKENS, HIDDEN, INNER, EXPERTS = 40, 128, 128, 3


def project(x, x_scales, w, w_scales, ends):
    x = gemmc.scale(x, x_scales, block=(1, 128))
    w = gemmc.scale(w, w_scales, block=(128, 128))
    return gemmc.matmul(x, w.mT, ends=ends)


@gemmc.jit
def gate_and_up(x, x_scales, w, w_scales, ends):
    gate, up = gemmc.split(project(x, x_scales, w, w_scales, ends), 2)
    return gemmc.quantize(gemmc.silu(gate) * up, "e4m3", block=(1, 128))


@gemmc.jit
def down(h, h_scales, w, w_scales, ends):
    return project(h, h_scales, w, w_scales, ends).astype("bf16")


random = np.random.default_rng(0)


def quantised(*shape, rows):
    """Values, a scale for each `rows` x 128 of them, and what they stand for."""
    values = random.normal(size=shape).astype(float8_e4m3fn)
    blocks = (*shape[:-2], shape[-2] // rows, shape[-1] // 128)
    scales = random.uniform(0.1, 0.3, blocks).astype(np.float32)
    return (values, scales), values.astype(float) * scales.repeat(rows, -2).repeat(128, -1)


x, real_x = quantised(TOKENS, HIDDEN, rows=1)
w_in, real_w_in = quantised(EXPERTS, 2 * INNER, HIDDEN, rows=128)
w_out, real_w_out = quantised(EXPERTS, HIDDEN, INNER, rows=128)
# The tokens are sorted by expert, and the second expert has none.
ends = np.array([27, 27, TOKENS], np.int32)

h = gate_and_up(*x, *w_in, ends)
y = down(*h, *w_out, ends)

expert = np.searchsorted(ends, np.arange(TOKENS), side="right")
gate, up = np.split(np.einsum("tk,tnk->tn", real_x, real_w_in[expert]), 2, axis=1)
expected = np.einsum("tk,tnk->tn", gate / (1 + np.exp(-gate)) * up, real_w_out[expert])
# fp8 keeps four bits of each value between the products.
assert np.linalg.norm(y.astype(float) - expected) < 2**-4 * np.linalg.norm(expected)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
