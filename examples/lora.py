"""A linear layer with a low-rank adapter beside it."""

import numpy as np
from ml_dtypes import bfloat16

import gemmc

TOKENS, WIDTH, RANK = 6, 64, 8


@gemmc.jit
def lora(x, w, down, up, alpha):
    # Two kernels: a small one for `x @ down.T`, and one whose accumulator takes both terms.
    return (x @ w.T + (x @ down.T).astype("bf16") @ up.T * alpha).astype("bf16")


random = np.random.default_rng(0)
shapes = (TOKENS, WIDTH), (WIDTH, WIDTH), (RANK, WIDTH), (WIDTH, RANK)
arrays = [random.normal(size=shape).astype(bfloat16) for shape in shapes]
lora.explain(*arrays, 0.25)
y = lora(*arrays, 0.25)

x, w, down, up = (array.astype(float) for array in arrays)
expected = x @ w.T + x @ down.T @ up.T * 0.25
assert np.linalg.norm(y.astype(float) - expected) < 2**-7 * np.linalg.norm(expected)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
