"""Writes random weights as each checkpoint format stores them."""

import numpy as np
from ml_dtypes import float8_e4m3fn
from support.arrays.quantized import E2M1, dequantized, integers, pack, powers_of_two

FORMATS = ("gptq", "gptq_v2", "awq", "compressed-tensors", "fp8-block", "mxfp4")
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


def checkpoint(format, shape, group=128):
    """The tensors of an `[..., N, K]` weight, and its value. They leave no zero point in doubt."""
    *leading, n, k = shape
    q = integers(0, 16, *shape)
    if format == "fp8-block":
        values = (q - 8).astype(float8_e4m3fn)
        scales = powers_of_two(*leading, -(-n // 128), -(-k // 128))
        tensors = {"weight": values, "weight_scale_inv": scales}
        return tensors, dequantized(values, scales, (128, 128))
    if format == "mxfp4":
        exponents = integers(124, 130, *leading, n, k // 32, dtype=np.uint8)
        tensors = {"blocks": pack(q).reshape(*leading, n, k // 32, 16), "scales": exponents}
        return tensors, dequantized(E2M1[q], 2.0 ** (exponents - 127.0), (1, 32))

    z = integers(format == "gptq", 16, *leading, n, -(-k // group))
    s = powers_of_two(*z.shape, dtype=np.float16)
    value = dequantized(q, s, (1, group), z)
    if format == "compressed-tensors":
        tensors = {"weight_packed": _words(q, -1), "weight_zero_point": _words(z, -2)}
        return {**tensors, "weight_scale": s, "weight_shape": np.array([n, k])}, value
    q, z, s = (array.swapaxes(-1, -2).copy() for array in (q, z, s))
    if format == "awq":
        return {"qweight": _interleaved(q), "qzeros": _interleaved(z), "scales": s}, value
    tensors = {"qweight": _words(q, -2), "qzeros": _words(z - (format == "gptq"), -1), "scales": s}
    return {**tensors, "g_idx": np.arange(k, dtype=np.int32) // group}, value


def _words(codes, axis):
    return pack(codes, axis=axis, dtype=np.int32)


def _interleaved(codes):
    return _words(codes.reshape(-1, 8)[:, AWQ_COLUMNS].reshape(codes.shape), -1)
