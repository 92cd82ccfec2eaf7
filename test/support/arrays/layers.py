"""Quantised layers as PyTorch's tensors, for hosts that lack the makers' packages."""

import json

import numpy as np
import torch
from ml_dtypes import float8_e4m3fn
from support.arrays.checkpoints import checkpoint
from support.arrays.pruned import pruned
from support.arrays.quantized import E2M1, as_torch, dequantized, integers, pack, powers_of_two

from gemmc.runtime.dtypes import DTYPES

LAYERS = ("gptq", "gptq-8-reordered", "awq", "int8", "fp8", "fp8-block", "nvfp4", "mxfp8", "nf4")
LAYERS += ("2:4",)


def written(name, n, k, seed=0):
    """A layer's format, its tensors and its value."""
    format, tensors, value = _in_numpy(name, n, k, seed)
    return format, {key: as_torch(x) for key, x in tensors.items()}, torch.tensor(value).float()


def _in_numpy(name, n, k, seed):
    q, bytes_ = integers(0, 16, n, k, seed=seed), integers(0, 256, n, k, seed=seed)
    if name == "gptq-8-reordered":
        groups = np.random.default_rng(seed).permutation(k).astype(np.int32) // 32
        z, s = integers(100, 150, n, k // 32), powers_of_two(n, k // 32, dtype=np.float16) / 64
        words = {"qweight": pack(bytes_.T, 8, 0, np.int32), "qzeros": pack(z.T, 8, 1, np.int32)}
        value = (bytes_ - z[:, groups]) * s[:, groups].astype(float)
        return "gptq_v2", {**words, "scales": s.T.copy(), "g_idx": groups}, value
    if name in ("int8", "fp8"):
        w = (bytes_ - 128).astype(np.int8) if name == "int8" else (q - 8).astype(float8_e4m3fn)
        s = powers_of_two(n, 1, seed=seed) / 64
        return "compressed-tensors", {"weight": w, "weight_scale": s}, w.astype(float) * s
    if name == "2:4":
        w, s = pruned(n, k, seed=seed).astype(np.int8), powers_of_two(n, 1, seed=seed) / 64
        return name, {"weight": w, "weight_scale": s}, w * s.astype(float)
    if name == "nvfp4":
        s, outer = powers_of_two(n, k // 16, dtype=float8_e4m3fn), np.array(0.1 + seed, "f4")
        tensors = {"weight": pack(q), "weight_scale": s, "weight_scale_2": outer}
        return "modelopt", tensors, dequantized(E2M1[q], s, (1, 16)) * outer
    if name == "mxfp8":
        s = integers(124, 130, n, k // 32, dtype=np.uint8)
        tensors = {"weight": (q - 8).astype(float8_e4m3fn), "weight_scale": s}
        return "modelopt", tensors, dequantized(q - 8, 2.0 ** (s - 127.0), (1, 32))
    if name == "nf4":
        table, s = np.array(DTYPES["nf4"].table, "f4"), powers_of_two(n, k // 64)
        state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [n, k]}).encode()
        tensors = {
            "weight": pack(q.reshape(-1, 2)[:, ::-1]),
            "weight.absmax": s.ravel(),
            "weight.quant_map": table,
            "weight.quant_state.bitsandbytes__nf4": np.array([*state], "u1"),
        }
        return "nf4", tensors, dequantized(table[q], s, (1, 64))
    return name, *checkpoint(name, (n, k), 32)
