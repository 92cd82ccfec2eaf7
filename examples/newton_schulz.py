"""Muon's Newton-Schulz iteration, which takes a matrix's singular values towards 1."""

import numpy as np
from ml_dtypes import bfloat16

import gemmc

A, B, C = 3.4445, -4.7750, 2.0315


@gemmc.jit
def step(x):
    # The compiler sees that this is symmetric, as both operands are one array.
    s = (x @ x.mT).astype("bf16")
    # It cannot see that `s` is, so here we vouch for it.
    polynomial = (B * s + C * gemmc.matmul(s, s, symmetric=True)).astype("bf16")
    return (A * x + polynomial @ x).astype("bf16")


gradient = np.random.default_rng(0).normal(size=(16, 48))
x = (gradient / np.linalg.norm(gradient)).astype(bfloat16)
step.explain(x)
u, values, v = np.linalg.svd(x.astype(float), full_matrices=False)
for _ in range(5):
    x = step(x)
    values = A * values + B * values**3 + C * values**5

expected = u * values @ v
assert np.linalg.norm(x.astype(float) - expected) < 0.1 * np.linalg.norm(expected)
print(f"{x.dtype}{list(x.shape)} matches NumPy's singular value decomposition")
