"""Work that treats leading axes unlike each other, or crosses axes, against PyTorch in f64."""

import pytest

torch = pytest.importorskip("torch")

from support.fuzzing.gradients import check, jitted, tensors  # noqa: E402

import gemmc  # noqa: E402
from gemmc.dialect.rules import cuts  # noqa: E402
from gemmc.frontend.torch_backend import op  # noqa: E402

evaluated = pytest.mark.usefixtures("evaluated")

HEADS = {"x": (2, 3, 4, 6), "w": (2, 3, 6, 5)}
ROTARY = (
    "t = (x @ w.T).unflatten(-1, (-1, 8)); "
    "t = t * rsqrt((t * t).mean(-1, keepdim=True) + 1e-6) * gain; "
    "t * c[..., None, :] + concatenate([-t[..., 4:], t[..., :4]], -1) * s[..., None, :]"
)


@evaluated
@pytest.mark.parametrize(
    ("table", "is_learnt"), [((3, 8), False), ((1, 3, 8), False), ((3, 8), True)]
)
def test_a_norm_of_each_head_and_its_rotation(table, is_learnt, device):
    shapes = {"x": (2, 3, 16), "w": (32, 16), "gain": (8,), "c": table, "s": table}
    arguments = tensors(shapes, device)
    for name in "cs":
        arguments[name].requires_grad_(is_learnt)
    check(ROTARY, arguments)
    del arguments["gain"]
    check(ROTARY.replace(" * gain", ""), arguments)


@evaluated
@pytest.mark.parametrize(
    ("x", "w"), [((2, 3), (2, 1)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((2, 3, 2), (3, 1))], ids=str
)
def test_operands_that_share_some_leading_axes(x, w, device):
    check("sin(x @ w.mT)", tensors({"x": (*x, 4, 6), "w": (*w, 5, 6)}, device))


@evaluated
@pytest.mark.parametrize("gain", [(3, 1, 1), (2, 1, 4, 1), (3, 1, 5), (2, 1, 4, 5)], ids=str)
@pytest.mark.parametrize("text", ["s", "s.unflatten(-1, (-1,))"], ids=["argument", "view"])
def test_a_gain_along_some_leading_axes(gain, text, device):
    check(f"sin(x @ w * {text})", tensors(HEADS | {"s": gain}, device))


@evaluated
@pytest.mark.parametrize(
    "text",
    [
        "y.sum(1)",
        "y.mean((0, 2, 3))",
        "y.amax((1, 3))",
        "sin(y.sum(3)).sum(1)",
        "exp(y - logsumexp(y, (0, 2), True))",
        "(y * y.mean((1, 2), keepdim=True)).mT",
        "(y * y.mean((0, 2, 3), keepdim=True)).sum((0, 1, 3))",
        "concatenate([y.sum(1), y.amin(1)], -1)",
        "take_along_axis(y, y.argmax(1, keepdim=True), 1)",
    ],
)
def test_reductions_over_some_leading_axes(text, device):
    check(f"y = x @ w; {text}", tensors(HEADS, device))


@evaluated
@pytest.mark.parametrize(
    "text", ["(logsumexp(y, 0) + logsumexp(y, 1)).mean()", "y - y.amax(1)", "y * sin(y).T"]
)
def test_axes_that_cross(text, device):
    check(f"y = x @ w.T; {text}", tensors({"x": (5, 8), "w": (5, 8)}, device))


@evaluated
@pytest.mark.parametrize("x", [(0, 3, 4, 6), (2, 3, 0, 6)], ids=str)
def test_a_gain_of_nothing(x, device):
    check("x @ w * s", tensors({"x": x, "w": (6, 8), "s": (3, 1, 1)}, device))


def test_a_total_of_heads_goes_into_an_array_with_gaps(device):
    x, w = (each.detach() for each in tensors(HEADS, device, torch.float16).values())
    out = torch.zeros(2, 4, 9, device=device)[..., :5]
    gemmc.jit(lambda x, w: (x @ w).sum(1))(x, w, out=out)
    torch.testing.assert_close(out, (x.double() @ w.double()).sum(1).float())


def test_axes_that_cross_over_groups_are_refused(device):
    ends = torch.tensor([2, 5], dtype=torch.int32)
    arguments = tensors({"x": (6, 8), "w": (2, 8, 6), "ends": ends}, device)
    with pytest.raises(gemmc.Error, match="combine them outside the function"):
        jitted("y = matmul(x, w, ends=ends); y.sum(0) + y.sum(1)", list(arguments))(
            *arguments.values()
        )


def test_the_kernels_of_shared_keys_serve_other_sizes(device):
    text = "q @ k.mT"
    function = jitted(text, "qk")
    for batch, heads, rows in (2, 3, 8), (3, 2, 16):
        shapes = {"q": (batch, heads, rows, 8), "k": (batch, 1, rows, 8)}
        check(text, tensors(shapes, device, torch.bfloat16), 2**-6, function=function)


@evaluated
def test_an_error_of_a_backward_program_says_so(monkeypatch, device):
    x, w = tensors({"x": (6, 8), "w": (8, 12)}, device).values()
    y = gemmc.jit(lambda x, w: x @ w * 17)(x, w)
    monkeypatch.setattr(cuts, "MAX_KERNELS", 1)
    with pytest.raises(
        gemmc.Error, match=r"axes.py:\d+: while computing the gradient: the product"
    ):
        y.sum().backward(retain_graph=True)

    def refuse(*_):
        raise gemmc.Error("no tile fits")

    monkeypatch.setattr(op, "_run", refuse)
    with pytest.raises(gemmc.Error, match=r"^while computing the gradient: no tile fits$"):
        y.sum().backward()
