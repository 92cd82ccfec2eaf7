"""A kernel writes into the tensor that a model updates, where that changes no result."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.torch_backend import reporting  # noqa: E402


@gemmc.jit
def added(acc, a, b):
    return acc + a @ b


def keeps_the_old_values(acc, a, b):
    old = acc.clone()
    acc.add_(a @ b)
    return old


def returns_a_copy(acc, a, b):
    new = acc + a @ b
    acc.copy_(new)
    return new


# Each with whether the kernel is certain to write in place.
UPDATES = {
    "add_": (lambda acc, a, b: acc.add_(a @ b), True),
    "a view": (lambda acc, a, b: acc.view(16, 16).addmm_(a.float(), b.float()).sum(), False),
    "reshaped": (lambda acc, a, b: acc.add_((a @ b).view_as(acc)), True),
    "out=": (lambda acc, a, b: added(acc, a, b, out=acc), True),
    "an operand": (lambda acc, a, b: acc.add_(acc @ b.float()), False),
    "transposed": (lambda acc, a, b: acc.copy_(acc.T + a @ b), False),
    "old values": (keeps_the_old_values, False),
    "a copy": (returns_a_copy, False),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_is_eager_modes(compiled, device, name):
    update, is_in_place = UPDATES[name]
    shape = (2, 8, 16) if name in ("a view", "reshaped") else (16, 16)
    acc, factors = (
        randn(*shape, dtype=torch.float32, device=device),
        randn(2, 16, 16, device=device),
    )
    a, b, expected = *(x.clone() for x in factors), acc.clone()
    ours = compiled(update, options={"fallback_by_default": not is_in_place and device == "cpu"})
    with reporting():
        found = ours(acc, a, b)
    wanted = update(expected, a, b)
    assert_close((found, acc), (wanted, expected))
    assert (found.data_ptr() == acc.data_ptr()) == (wanted.data_ptr() == expected.data_ptr())
    if is_in_place:
        torch.compiler.reset()
        _, (code,) = torch._inductor.utils.run_and_get_code(ours, acc, a, b)
        assert "gemmc.run_into" in code
        assert not any(
            word in code.partition("def call")[2].partition("def ")[0]
            for word in ("fused", "copy_(", "clone")
        )


def test_a_later_call_may_update_a_view_of_its_operand(compiled, device):
    ours = compiled(lambda acc, a, b: acc.add_(a @ b))
    acc, a, b = (randn(16, 16, device=device) for _ in range(3))
    ours(acc, a, b)
    expected = a + a @ b
    assert_close(ours(a.view(16, 16), a, b), expected)
