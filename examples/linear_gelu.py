"""gelu(x @ w.T + bias) as one kernel. It runs on the GPU, or on the simulator without one."""

import numpy as np
from ml_dtypes import bfloat16

import gemmc


@gemmc.jit
def linear_gelu(x, w, bias):
    return gemmc.gelu(x @ w.T + bias).astype("bf16")


random = np.random.default_rng(0)
x = random.normal(size=(128, 64)).astype(bfloat16)
w = random.normal(size=(192, 64), scale=0.125).astype(bfloat16)
bias = random.normal(size=192).astype(bfloat16)

y = linear_gelu(x, w, bias)

expected = linear_gelu.reference(x, w, bias)
np.testing.assert_allclose(
    y.astype(np.float32), expected.astype(np.float32), rtol=2**-7, atol=2**-8
)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
print(linear_gelu.compile(x, w, bias).config)
