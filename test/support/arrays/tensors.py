"""PyTorch tensors for tests."""

import torch


def randn(*shape, dtype=torch.bfloat16, device="cpu"):
    return (torch.randn(shape) / 3).to(device, dtype)


def error(found, expected):
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def assert_close(found, expected, tolerance=1e-2):
    """Takes a tensor or a sequence of them. The default suits a few roundings to bf16."""
    pairs = zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True)
    for a, b in pairs:
        assert (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
        assert error(a, b) <= tolerance
