"""int8 with a scale for each 1x128 and 128x128, on Ampere. The last blocks are partial."""

import numpy as np

import gemmc


@gemmc.jit(target="sm_80")
def blockwise_int8(x, x_scales, w, w_scales):
    x = gemmc.scale(x, x_scales, block=(1, 128))
    w = gemmc.scale(w, w_scales, block=(128, 128))
    return (x @ w.T).astype("f16")


random = np.random.default_rng(0)
x = random.integers(-128, 128, (50, 320), np.int8)
w = random.integers(-128, 128, (200, 320), np.int8)
x_scales = random.uniform(0.001, 0.01, (50, 3)).astype(np.float32)
w_scales = random.uniform(0.001, 0.01, (2, 3)).astype(np.float32)

y = blockwise_int8(x, x_scales, w, w_scales)

expected = blockwise_int8.reference(x, x_scales, w, w_scales)
np.testing.assert_allclose(y, expected, rtol=2**-10, atol=2**-14)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
