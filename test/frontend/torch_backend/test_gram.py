"""A product of a tensor and its own transpose reaches the compiler as one argument."""

import pytest

torch = pytest.importorskip("torch")

from support.fusion import Fusion  # noqa: E402

thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("product", "shape", "arguments"),
    [
        (lambda x: x @ x.T, (16, 32), 1),
        pytest.param(lambda x: x.T @ x, (16, 32), 1, marks=thorough),
        pytest.param(lambda x: x @ x.mT, (2, 16, 32), 1, marks=thorough),
        pytest.param(lambda x: x[:8] @ x[8:].T, (16, 32), 2, marks=thorough),
        pytest.param(lambda x: x @ x.view(32, 16), (16, 32), 2, marks=thorough),
    ],
)
@pytest.mark.parametrize("mode", ["fake", pytest.param("symbolic", marks=thorough)])
def test_factors_that_mirror_each_other_are_one_argument(product, shape, arguments, mode):
    (call,) = Fusion(lambda x: product(x) * 2, [torch.randn(shape).half()], mode=mode).calls
    assert len(call.args[1]) == arguments
