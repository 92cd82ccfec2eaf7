"""A function of each 2x2 window of an int8 product, plus C. The product never reaches memory."""

import numpy as np

import gemmc


@gemmc.jit(target="sm_80")
def window_function(a, b, c):
    x = a @ b.T
    diagonal, antidiagonal = x[0::2, 0::2] + x[1::2, 1::2], x[0::2, 1::2] + x[1::2, 0::2]
    return gemmc.maximum(diagonal, antidiagonal) - (x[0::2, 0::2] >> 4) + c


random = np.random.default_rng(0)
a = random.integers(-128, 128, (100, 96), np.int8)
b = random.integers(-128, 128, (152, 96), np.int8)
c = random.integers(-1000, 1000, (50, 76), np.int32)

y = window_function(a, b, c)

(p, q), (r, s) = (a.astype(np.int32) @ b.T).reshape(50, 2, 76, 2).transpose(1, 3, 0, 2)
np.testing.assert_array_equal(y, np.maximum(p + s, q + r) - (p >> 4) + c)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
