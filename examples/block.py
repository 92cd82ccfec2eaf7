"""A transformer's block without its attention, as one call.

It projects the attention's output, adds the MLP, and makes the next queries, keys and values.
"""

import numpy as np
from ml_dtypes import bfloat16

import gemmc

TOKENS, HIDDEN, INNER, HEADS, GROUPS, WIDTH = 6, 64, 96, 2, 1, 64
ENDS = [HEADS * WIDTH, (HEADS + GROUPS) * WIDTH]
QKV = (HEADS + 2 * GROUPS) * WIDTH


def rms_norm(x, gain):
    return (x * gemmc.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain).astype("bf16")


def rotated(library, x, heads, cos, sin):
    x = x.reshape(-1, heads, WIDTH)
    turned = library.concatenate([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1)
    return (x * cos[:, None] + turned * sin[:, None]).astype(x.dtype)


@gemmc.jit
def block(x, attended, w_out, mlp_gain, w_gate_up, w_down, qkv_gain, w_qkv, cos, sin):
    x = (x + attended @ w_out.T).astype("bf16")
    gate, up = gemmc.split(rms_norm(x, mlp_gain) @ w_gate_up.T, 2)
    x = (x + (gemmc.silu(gate) * up).astype("bf16") @ w_down.T).astype("bf16")
    q, k, v = gemmc.split((rms_norm(x, qkv_gain) @ w_qkv.T).astype("bf16"), ENDS)
    return x, rotated(gemmc, q, HEADS, cos, sin), rotated(gemmc, k, GROUPS, cos, sin), v


random = np.random.default_rng(0)
shapes = [(TOKENS, HIDDEN), (TOKENS, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN,)]
shapes += [(2 * INNER, HIDDEN), (HIDDEN, INNER), (HIDDEN,), (QKV, HIDDEN), *[(TOKENS, WIDTH)] * 2]
arrays = [random.normal(size=shape, scale=0.3).astype(bfloat16) for shape in shapes]
block.explain(*arrays)
results = block(*arrays)

*arrays, cos, sin = (array.astype(float) for array in arrays)
x, attended, w_out, mlp_gain, w_gate_up, w_down, qkv_gain, w_qkv = arrays
x = x + attended @ w_out.T
gate, up = np.split(x / np.sqrt((x * x).mean(-1, keepdims=True)) * mlp_gain @ w_gate_up.T, 2, -1)
x = x + gate / (1 + np.exp(-gate)) * up @ w_down.T
q, k, v = np.split(x / np.sqrt((x * x).mean(-1, keepdims=True)) * qkv_gain @ w_qkv.T, ENDS, -1)
q, k = rotated(np, q, HEADS, cos, sin), rotated(np, k, GROUPS, cos, sin)
for found, expected in zip(results, (x, q, k, v), strict=True):
    assert np.linalg.norm(found.astype(float) - expected) < 2**-6 * np.linalg.norm(expected)
print(f"{results[1].dtype}{list(results[1].shape)} matches NumPy")
