"""fp8 with a scale for each 1x128 of the activations and each 128x128 of the weights."""

import numpy as np
from ml_dtypes import float8_e4m3fn

import gemmc


@gemmc.jit
def blockwise_fp8(x, x_scales, w, w_scales):
    x = gemmc.scale(x, x_scales, block=(1, 128))
    w = gemmc.scale(w, w_scales, block=(128, 128))
    return (x @ w.T).astype("bf16")


random = np.random.default_rng(0)
x = random.normal(size=(64, 384)).astype(float8_e4m3fn)
w = random.normal(size=(256, 384)).astype(float8_e4m3fn)
x_scales = random.uniform(0.1, 0.3, (64, 3)).astype(np.float32)
w_scales = random.uniform(0.1, 0.3, (2, 3)).astype(np.float32)

y = blockwise_fp8(x, x_scales, w, w_scales)

expected = (x.astype(float) * x_scales.repeat(128, 1)) @ (
    w.astype(float) * w_scales.repeat(128, 0).repeat(128, 1)
).T
np.testing.assert_allclose(y.astype(float), expected, rtol=2**-7, atol=2**-7)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
