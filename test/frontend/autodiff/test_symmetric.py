"""Gradients and `vmap` under `symmetric=True`, whose promise covers no saved value."""

import numpy as np
import pytest
from support.guarded import by_device

import gemmc

CONFIG = {"tile": (16, 16, 16), "warps": (1, 1)}


@pytest.mark.parametrize("is_vouched", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_gradients_are_those_of_the_whole_square(is_vouched):
    torch = pytest.importorskip("torch")

    def function(x, d, e, matmul=lambda a, b: gemmc.matmul(a, b, symmetric=is_vouched), m=gemmc):
        return m.tanh(matmul(x, x.T) * d * e)

    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": by_device("cpu", "cuda")}
    x, d, cotangent = (torch.randn(6, n, **options) / 2 for n in (8, 1, 6))
    leaves = x.requires_grad_(), d.requires_grad_(), d.detach().T.clone().requires_grad_()
    found = gemmc.jit(lambda x, d, e: function(x, d, e), target="sm_80", config=CONFIG)(*leaves)
    wanted = function(*leaves, torch.matmul, torch)
    ours, theirs = ((y, *torch.autograd.grad(y, leaves, cotangent)) for y in (found, wanted))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.thorough
def test_a_forward_pass_that_saves_only_operands_still_mirrors():
    torch = pytest.importorskip("torch")
    a, b = torch.randn(2, 6, 8, dtype=torch.float64, device=by_device("cpu", "cuda"))
    function = gemmc.jit(lambda a, b, c: gemmc.matmul(a, b.T, symmetric=True) + c, target="sm_80")
    y = function(a.requires_grad_(), b, a.detach()[:, :6].contiguous())
    assert y.requires_grad and torch.equal(y, y.T)


@pytest.mark.thorough
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_keeps_each_matrix_square(axes):
    jax = pytest.importorskip("jax")
    x = np.random.default_rng(0).integers(-3, 4, (6, 16)).astype(np.float16)
    batch = x * np.float16([1, 2, -3])[:, None, None]
    a, b = (x if axis is None else batch for axis in axes)
    function = gemmc.jit(lambda a, b: gemmc.matmul(a, b.T, symmetric=True), target="sm_80")
    found = jax.vmap(function, axes)(jax.numpy.asarray(a), jax.numpy.asarray(b))
    np.testing.assert_array_equal(found, np.float32(a) @ np.float32(b).swapaxes(-1, -2))
