"""A transformer's block without its attention, as one call.

It projects the attention's output, adds the MLP, and makes the next queries, keys and values.
"""

import numpy as np
from ml_dtypes import bfloat16

import gemmc

TOKENS, HIDDEN, INNER, QKV = 6, 64, 96, 128


def rms_norm(x, gain):
    return (x * gemmc.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain).astype("bf16")


@gemmc.jit
def block(x, attended, w_out, mlp_gain, w_gate_up, w_down, qkv_gain, w_qkv):
    x = (x + attended @ w_out.T).astype("bf16")
    gate, up = gemmc.split(rms_norm(x, mlp_gain) @ w_gate_up.T, 2)
    x = (x + (gemmc.silu(gate) * up).astype("bf16") @ w_down.T).astype("bf16")
    return x, (rms_norm(x, qkv_gain) @ w_qkv.T).astype("bf16")


random = np.random.default_rng(0)
shapes = [(TOKENS, HIDDEN), (TOKENS, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN,)]
shapes += [(2 * INNER, HIDDEN), (HIDDEN, INNER), (HIDDEN,), (QKV, HIDDEN)]
arrays = [random.normal(size=shape, scale=0.3).astype(bfloat16) for shape in shapes]
block.explain(*arrays)
results = block(*arrays)

x, attended, w_out, mlp_gain, w_gate_up, w_down, qkv_gain, w_qkv = (a.astype(float) for a in arrays)
x = x + attended @ w_out.T
gate, up = np.split(x / np.sqrt((x * x).mean(-1, keepdims=True)) * mlp_gain @ w_gate_up.T, 2, -1)
x = x + gate / (1 + np.exp(-gate)) * up @ w_down.T
qkv = x / np.sqrt((x * x).mean(-1, keepdims=True)) * qkv_gain @ w_qkv.T
for found, expected in zip(results, (x, qkv), strict=True):
    assert np.linalg.norm(found.astype(float) - expected) < 2**-6 * np.linalg.norm(expected)
print(f"{results[1].dtype}{list(results[1].shape)} matches NumPy")
