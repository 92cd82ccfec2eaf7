"""A linear layer on a 4-bit GPTQ checkpoint's tensors. The f16 weights never exist in memory."""

import numpy as np

import gemmc


@gemmc.jit
def linear(x, w, bias):
    return (x @ w.T + bias).astype("f16")


# Stand-ins for a layer of 256 inputs and 128 outputs, as safetensors would give its tensors.
random = np.random.default_rng(0)
tensors = {
    "qweight": random.integers(-(2**31), 2**31, (256 // 8, 128), np.int32),
    "qzeros": np.full((2, 128 // 8), 0x77777777, np.int32),  # Symmetric: each is 8, less one.
    "scales": random.uniform(0.005, 0.01, (2, 128)).astype(np.float16),
    "g_idx": np.arange(256, dtype=np.int32) // 128,
}
x = random.normal(size=(16, 256)).astype(np.float16)
bias = random.normal(size=128).astype(np.float16)

w = gemmc.load_weight("gptq", **tensors)  # Once, when the model loads.
y = linear(x, w, bias)

np.testing.assert_allclose(y, linear.reference(x, w, bias), rtol=2**-9, atol=2**-8)
print(w)
print(f"{y.dtype}{list(y.shape)} matches NumPy")
