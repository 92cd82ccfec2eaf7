"""Each rule against PyTorch's own gradient in f64. On the CPU, NumPy evaluates the kernels' IR."""

import inspect
import math

import pytest

torch = pytest.importorskip("torch")

from support.fuzzing.gradients import check, jitted, random_function, tensors  # noqa: E402
from support.fuzzing.searching import SCALE, SEED  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.autodiff import elementwise, saving  # noqa: E402
from gemmc.frontend.tracing import functions  # noqa: E402

pytestmark = pytest.mark.usefixtures("evaluated")

LAYER = {"x": (6, 8), "w": (8, 12), "b": (12,)}
ENDS = torch.tensor([2, 2, 5], dtype=torch.int32)


@pytest.fixture(params=["saved", "recomputed"])
def either_way(request, monkeypatch):
    rate = 1e-3 if request.param == "saved" else 1e6
    monkeypatch.setattr(saving, "MULTIPLICATIONS_PER_BYTE", rate)


UNARY = "abs round relu gelu silu sigmoid tanh erf exp sin cos"
ELEMENTWISE = {
    **{name: f"{name}(y)" for name in UNARY.split()},
    **{name: f"{name}(abs(y) + 0.1)" for name in ("log", "sqrt", "rsqrt")},
    **{name: f"{name}(y, b)" for name in ("maximum", "minimum")},
    "tanh_gelu": "gelu(y, approximate='tanh')",
    "clip": "clip(y, -0.3, 0.4)",
    "where": "where(y > b, y * b, -y)",
    "iota": "y * iota(y, 1)",
    "operators": "(y + b) * (y - b) / (b * b + 1)",
    "powers": "y ** 3 + (y * y + 1) ** b + 2.0 ** y + (y * y + 1) ** -1.5",
    "remainder": "y * 9 % b",
}


@pytest.mark.parametrize("text", ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_elementwise_functions(text, device):
    check(f"y = x @ w; {text}", tensors(LAYER, device))


def test_every_elementwise_function_is_checked():
    own = inspect.getmembers(functions, inspect.isfunction)
    public = {name for name, f in own if f.__module__ == functions.__name__ and name[0] != "_"}
    assert public <= ELEMENTWISE.keys()


def test_an_op_without_a_rule_is_refused_by_name(monkeypatch, device):
    monkeypatch.delitem(elementwise.DERIVATIVES, "math.sin")
    with pytest.raises(gemmc.Error, match=r"math\.sin has no derivative"):
        check("sin(x @ w + b)", tensors(LAYER, device))


@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}(y)" for name in ("relu", "abs", "silu", "sigmoid", "gelu", "tanh")),
        "gelu(y, approximate='tanh')",
        "maximum(y, y.amax(0))",
        "y.amin(1)",
        "pool(y, (2, 2), 'max')",
        "sqrt((relu(y - 1e4) ** 2).sum(1))",
    ],
)
def test_kinks_ties_and_overflows(text, device):
    x = torch.tensor([[0, 0, 1e3, -1e3], [0, 2, 1e3, -1e3]], dtype=torch.float64)
    arguments = {"x": x.to(device).requires_grad_(), "w": torch.eye(4).to(device, x.dtype)}
    check(f"y = x @ w; {text}", arguments)


PRODUCTS = {
    "batch_by_matrix": ((2, 3, 4, 8), (8, 6)),
    "matrix_by_batch": ((4, 8), (3, 8, 6)),
    "batches": ((3, 4, 8), (3, 8, 6)),
    "batch_of_one": ((1, 4, 8), (3, 8, 6)),
    "vector_by_matrix": ((8,), (8, 6)),
    "matrix_by_vector": ((4, 8), (8,)),
    "batch_by_vector": ((2, 4, 8), (8,)),
    "vector_by_batch": ((8,), (2, 8, 6)),
    "vectors": ((8,), (8,)),
    "one_row": ((1, 8), (8, 6)),
    "no_rows": ((0, 8), (8, 6)),
}


@pytest.mark.parametrize(("x", "w"), PRODUCTS.values(), ids=PRODUCTS)
def test_products_of_every_rank(x, w, device):
    check("sin(x @ w)", tensors({"x": x, "w": w}, device))


SHAPES = [
    "y.mT * 2, x @ x.T",
    "y.sum()",
    "y.mean(0), y.mean(1, keepdim=True)",
    "logsumexp(y, 1), y.amax(0)",
    "(y - y.mean(-1, keepdim=True)) * rsqrt((y * y).mean(-1, keepdim=True)) * b",
    "e = exp(y - y.amax(1, keepdim=True)); e / e.sum(1, keepdim=True)",
    "take_along_axis(y, y.argmax(1, keepdim=True), 1)",
    "where(y == y.amax(1, keepdim=True), y, 0.0)",
    "p, q = split(y, 2); silu(p) * q",
    "split(y, 3)[1]",
    "p, q, r = split(y, [2, 7]); sin(p), q * q, r * 2",
    "y[1:, :-2] * y[:-1, 2:]",
    "y[::2, 1::4]",
    "pool(y, (2, 4), 'mean'), pool(y, (1, 2), 'sum')",
    "concatenate([sin(y), x], 1)",
    "sin(y).reshape(3, -1, 4)",
    "sin(y)[:, None]",
]


@pytest.mark.parametrize("text", SHAPES)
def test_changes_of_shape(text, either_way, device):
    check(f"y = x @ w + b; {text}", tensors(LAYER, device))


@pytest.mark.parametrize(
    "text",
    [
        "x @ x.T + (c + c.T)",
        "(x @ x.T * c * c.T) @ x",
        "t = x.sum(); v = x.sum(1); (x @ x.T * t + v).T * t + v",
        "n = (x * x).sum(1, keepdim=True); n + n.T - 2 * (x @ x.T)",
        "d = rsqrt((x * x).sum(1, keepdim=True)); x @ x.T * (d * d.T)",
    ],
)
def test_a_value_that_is_also_read_transposed(text, device):
    check(text, tensors({"x": (6, 8)} | ({"c": (6, 6)} if "c.T" in text else {}), device))


@pytest.mark.parametrize("needed", ["x", "w", "b", "r", "s", "br"])
def test_any_arguments_may_need_a_gradient(needed, device):
    arguments = tensors(LAYER | {"r": (6, 12), "s": (), "alpha": 0.5, "n": 3}, device)
    for name in "xwbrs":
        arguments[name].requires_grad_(name in needed)
    check("(gelu(x @ w + b) * alpha + r + s * n).sum(1) + s, x @ w + r", arguments)


def test_an_unused_result_adds_no_nan(either_way, device):
    check("y = x @ w; tanh(y), sqrt(abs(y) * 0 + b * 0)", tensors(LAYER, device), used=[0])


# Past the last group the oracle must zero what a kernel's epilogue does.
GROUPED = {
    "rows": "live(matmul(x, w, ends=ends))",
    "turned": "live(silu(matmul(x, w.mT, ends=ends) + b))",
    "bias": "live(gelu(matmul(x, w, ends=ends) + per_group(v, ends, 7)))",
    "scale": "live(sin(matmul(x, w, ends=ends) * per_group(s, ends, 7)))",
    "two": "live(matmul(live(exp(matmul(x, w, ends=ends))), w.mT, ends=ends))",
    "dense_after": "live(cos(matmul(x, w, ends=ends))) @ v.T",
    "dense_beside": "live(matmul(x, w, ends=ends) + x), sin(x @ v.T)",
    "view_after": "live(exp(matmul(x, w, ends=ends)))[:, :4] + b[:4]",
    "totals": "y = first(matmul(x, w, ends=ends) + per_group(v, ends, 7) + b); "
    "y.mean(0), (-y * y).amax(0), logsumexp(y, 0), logsumexp(y, (0, 1))",
    "depth": "sin(matmul(x.T, sin(x), ends=ends)) * w",
}


@pytest.mark.parametrize("text", GROUPED.values(), ids=GROUPED)
def test_groups(text, device):
    shapes = {"x": (7, 8), "w": (3, 8, 8), "b": (8,), "v": (3, 8), "s": (3,), "ends": ENDS}
    oracle = "live = lambda y: y * (iota(y, 0) < 5); first = lambda y: y[:5]; " + text
    check(text.replace("live", "").replace("first", ""), tensors(shapes, device), oracle=oracle)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[::2]", "a step, a window or a split of grouped rows"),
        ("x + y.sum(0)", "a total of grouped rows"),
        ("y * exp(per_group(v, ends, 6))", "apply it before per_group"),
    ],
)
def test_what_has_no_derivative_over_groups(text, message, device):
    arguments = tensors({"x": (6, 8), "w": (3, 8, 8), "v": (3, 8), "ends": ENDS}, device)
    with pytest.raises(gemmc.Error, match=message):
        jitted(f"y = matmul(x, w, ends=ends); {text}", list(arguments))(*arguments.values())


@pytest.mark.parametrize("seed", range(SEED * 1000, SEED * 1000 + 6 * SCALE))
def test_random_functions(seed, monkeypatch, device):
    monkeypatch.setattr(saving, "MULTIPLICATIONS_PER_BYTE", (1, 1e6)[seed % 2])
    text, shapes = random_function(seed)
    check(text, tensors(shapes, device))


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_narrow_types_lose_no_more_than_their_rounding(dtype, either_way, device):
    library_type = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}[dtype]
    arguments = tensors(LAYER | {"u": (8, 12)}, device, library_type)
    text = f"cast(silu(x @ w + b) * (x @ u), '{dtype}') @ w.T"
    found = check(text, arguments, 4 * torch.finfo(library_type).eps)
    assert {gradient.dtype for gradient in found} == {library_type}


def test_a_confident_softmax_keeps_its_small_gradient(either_way, device):
    x = torch.tensor([[10.0, 0, 0, 0]], dtype=torch.bfloat16, device=device, requires_grad=True)
    arguments = {"x": x, "w": torch.eye(4).to(x), "label": torch.tensor([[0]], device=device)}
    check("y = x @ w; logsumexp(y, 1, True) - take_along_axis(y, label, 1)", arguments, 0.02)


def test_a_row_that_is_all_masked_shares_its_gradient(either_way, device):
    x = torch.zeros(2, 4, device=device, requires_grad=True)
    mask = torch.tensor([[-1e9] * 4, [0, 0, -1e9, -1e9]], device=device)
    f = jitted("logsumexp(x @ w + mask, 1)", ["x", "w", "mask"])
    f(x, torch.eye(4).to(x), mask)[0].sum().backward()
    torch.testing.assert_close(x.grad, mask.softmax(1))


@pytest.mark.parametrize("text", ["y.amax(1)", "y.amin(1)", "pool(y, (1, 4), 'max')"])
def test_an_extremum_that_is_nan_has_gradients_of_nan(text, device):
    b = torch.tensor([[0, math.nan, 1, 2], [0, 3, 1, 2]], device=device, requires_grad=True)
    zeros = torch.zeros(4, 4, device=device)
    jitted(f"y = x @ w + b; {text}", "xwb")(zeros[:2], zeros, b)[0].sum().backward()
    (expected,) = torch.autograd.grad((b.amin(1) if "min" in text else b.amax(1)).sum(), b)
    torch.testing.assert_close(b.grad, expected, equal_nan=True)


def test_a_cast_passes_its_gradient_through(device):
    arguments = tensors({"x": (6, 8), "w": (8, 12)}, device, torch.float32)
    x, w = arguments.values()
    jitted("cast(x, 'e4m3') @ cast(w, 'e4m3')", "xw")(x, w)[0].sum().backward()
    rounded = w.detach().to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(x.grad, rounded.sum(1).expand(6, 8))


@pytest.mark.parametrize("is_left", [False, True])
def test_a_quantised_weight_is_a_constant(is_left, device):
    @gemmc.jit
    def layer(x, q, s):
        w = gemmc.scale(gemmc.unpack(q, "u4"), s, (1, 16), zero=8)
        return (w @ x.T).T if is_left else x @ w.T

    x = tensors({"x": (4, 32)}, device, torch.bfloat16)["x"]
    codes = torch.arange(8 * 32, device=device).view(8, 32) * 7 % 16
    q = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    s = 2.0 ** -(torch.arange(16, device=device).view(8, 2) % 3)
    layer(x, q, s).sum().backward()
    w = (codes - 8) * s.repeat_interleave(16, 1)
    torch.testing.assert_close(x.grad, w.sum(0).expand(4, 32).bfloat16())
    with pytest.raises(gemmc.Error, match=r"test_rules.py:\d+: a scaled or packed operand is a"):
        layer(x, q, s.requires_grad_())


@pytest.mark.parametrize(
    ("dtype", "block", "scale_dtype"),
    [("e4m3", (1, 16), "f32"), ("i8", (1, None), "f32"), ("e2m1", (1, 32), "e8m0")],
)
def test_a_gradient_goes_straight_through_quantize(dtype, block, scale_dtype, device):
    def rounded(x, factor=None):
        values, scales = gemmc.quantize(x, dtype, block, scale_dtype=scale_dtype)
        values = gemmc.unpack(values, dtype) if dtype == "e2m1" else values
        return gemmc.scale(values, scales if factor is None else scales * factor, block)

    x, w = tensors({"x": (4, 32), "w": (8, 32)}, device, torch.bfloat16).values()
    gemmc.jit(lambda x, w: rounded(x) @ rounded(w).T)(x, w).sum().backward()
    decode = gemmc.jit(lambda x, identity: rounded(x) @ identity).reference
    for leaf, other in ((x, w), (w, x)):
        wanted = decode(other.detach(), torch.eye(32).to(x)).sum(0).expand(leaf.shape)
        assert (leaf.grad - wanted).norm() < 2**-7 * wanted.norm()
    with pytest.raises(gemmc.Error, match="give scale the results of quantize as they are"):
        gemmc.jit(lambda x, w: rounded(x, 2) @ w.T)(x, w)
    with pytest.raises(gemmc.Error, match="quantize has a derivative only as the operand"):
        gemmc.jit(lambda x, w: gemmc.quantize(x @ w.T, "e4m3"))(x, w)


def test_a_gradient_goes_through_one_scale(device):
    @gemmc.jit
    def layer(x, w, s):
        return gemmc.scale((x / s).astype("e4m3"), s, (None, None)) @ w

    x, w, _ = tensors(LAYER, device, torch.bfloat16).values()
    layer(x, w, 0.25).sum().backward()
    rounded = (x.detach().float() * 4).to(torch.float8_e4m3fn).float() / 4
    torch.testing.assert_close(x.grad, w.sum(1).expand(6, 8))
    torch.testing.assert_close(w.grad, rounded.sum(0)[:, None].expand(8, 12).bfloat16())


GATHERS = [
    "sin(x[rows] @ w)",
    "sin(x @ w)[pairs].sum(1)",
    "sin(x @ w[:, rows]) * b[rows]",
    "sin(x.T[:, rows] @ sin(x)[rows])",
    "sin(x @ w).reshape(6, 3, 4)[rows]",
    "matmul(x[rows], v, ends=ends) * b[rows, None]",
]


@pytest.mark.parametrize("text", GATHERS)
def test_gathers(text, device):
    indices = {"rows": torch.tensor([4, 0, 4, 5, 1]), "pairs": torch.tensor([[1, 1], [0, 3]])}
    check(text, tensors(LAYER | indices | {"v": (3, 8, 4), "ends": ENDS}, device))


def test_what_is_not_finite_keeps_to_the_gathered_line(device):
    rows, seeds = torch.tensor([0, 1, 2, 3, 3, 4], device=device), torch.ones(6, 8, device=device)
    seeds[1:5, 0] = torch.tensor([math.inf, math.nan, math.inf, -math.inf])
    x, w = torch.ones(6, 8, device=device).requires_grad_(), torch.eye(8, device=device)
    found, wanted = (
        torch.autograd.grad(f(x, w, rows), x, seeds)[0]
        for f in (gemmc.jit(lambda x, w, i: x[i] + w[i] @ w), lambda x, w, i: x[i] + w[i] @ w)
    )
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.parametrize(("factor", "weight"), [(1e5, 2.0**-10), (1e-8, 1024.0)])
def test_f16_that_is_widened_takes_cotangents_beyond_its_range(factor, weight, device):
    x = torch.ones(2, 16, device=device).half().requires_grad_()
    w = torch.full((16, 8), weight, device=device).half()
    gemmc.jit(lambda x, w: x.astype("f32") @ w.astype("f32") * factor)(x, w).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 8 * factor * weight), atol=0, rtol=1e-3)


def test_what_has_no_derivative_names_its_line(device):
    @gemmc.jit
    def layer(x, w):
        whole = (x @ w).astype("i32")
        return (whole + 1) * 0.5

    line = inspect.getsourcelines(layer.__wrapped__)[1] + 2
    x, w, _ = tensors(LAYER, device).values()
    with pytest.raises(gemmc.Error, match=f"test_rules.py:{line}: a cast to an integer has no"):
        layer(x, w)


def test_a_step_function_has_a_gradient_of_zero(device):
    x, w, b = tensors(LAYER, device).values()
    whole, index = jitted("x @ w // b, (x @ w).argmax(1)", "xwb")(x, w, b)
    whole.sum().backward()
    assert not index.requires_grad
    assert math.fsum(each.grad.abs().sum().item() for each in (x, w, b)) == 0
