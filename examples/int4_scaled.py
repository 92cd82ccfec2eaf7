"""int4 times int4, with a scale for each row and each column of the result, to bf16."""

import numpy as np

import gemmc


@gemmc.jit
def int4_scaled(x, x_scales, w, w_scales):
    x = gemmc.scale(gemmc.unpack(x, "i4"), x_scales, block=(1, None))
    w = gemmc.scale(gemmc.unpack(w, "i4"), w_scales, block=(1, None))
    return (x @ w.T).astype("bf16")


def pack(values):
    """Two to a byte, the first in the low bits."""
    return (values[:, 0::2] & 15 | (values[:, 1::2] & 15) << 4).astype(np.uint8)


random = np.random.default_rng(0)
x, w = random.integers(-8, 8, (64, 256)), random.integers(-8, 8, (128, 256))
x_scales = random.uniform(0.01, 0.1, (64, 1)).astype(np.float32)
w_scales = random.uniform(0.01, 0.1, (128, 1)).astype(np.float32)

y = int4_scaled(pack(x), x_scales, pack(w), w_scales)

np.testing.assert_allclose(y.astype(float), x @ w.T * x_scales * w_scales.T, rtol=2**-7)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
