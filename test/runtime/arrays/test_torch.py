"""PyTorch tensors on the CPU."""

import pytest
from support.kernels import tiny

from gemmc.runtime import Error, Kernel
from gemmc.runtime.arrays import view_of
from gemmc.runtime.dtypes import ARRAY_TYPES, dtype_of

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ARRAY_TYPES.values(), ids=str)
def test_every_type_reaches_numpy(dtype):
    view = view_of(torch.ones(2, 3).to(dtype.torch).T)
    assert (dtype_of(dtype.torch), view.dtype, view.strides) == (dtype, dtype.name, (1, 3))
    values = view.library.to_numpy(view.owner)
    assert values.dtype == dtype.numpy
    assert values.astype(float).tolist() == [[1, 1]] * 3


def test_tensors_give_a_tensor():
    x = torch.arange(12.0).reshape(3, 4).T
    result = Kernel(tiny.axpy(axes=tiny.COLUMN_MAJOR))(2, x, x)
    assert result.stride() == (1, 4)
    assert torch.equal(result, 3 * x)


def test_a_gradient_is_never_dropped_silently():
    kernel, weight = Kernel(tiny.axpy()), torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        assert (kernel(2, weight, weight) == 3).all()
    with pytest.raises(Error, match="x: the tensor requires a gradient"):
        kernel(2, weight, weight)


def test_autograd_learns_that_out_was_overwritten():
    saved = torch.ones(2, 2)
    loss = (torch.ones(2, 2, requires_grad=True) * saved).sum()
    Kernel(tiny.axpy())(2, torch.ones(2, 2), saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_works_in_inference_mode():
    with torch.inference_mode():
        x, y = torch.ones(2, 2), torch.ones(2, 2)
        assert (Kernel(tiny.axpy())(2, x, y, out=y) == 3).all()


def test_tensors_without_plain_memory_are_refused():
    with pytest.raises(Error, match="is on meta"):
        view_of(torch.ones(2, device="meta"))
    with pytest.raises(Error, match="not a plain strided one"):
        view_of(torch.ones(2, 2).to_sparse())
