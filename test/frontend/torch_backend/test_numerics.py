"""Each fused op against eager mode, in every type, on the values where they could part.

The graph that the pass leaves runs op by op, so only a kernel can differ from eager mode.
"""

import itertools
import math
import operator
from contextlib import suppress
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from gemmc.frontend.torch_backend import growth, op, replacement, reporting  # noqa: E402
from gemmc.frontend.torch_backend.fusion import fuse_products  # noqa: E402

F16, BF16, F32, F64 = FLOATS = torch.half, torch.bfloat16, torch.float, torch.double
E4M3, E5M2 = FP8 = torch.float8_e4m3fn, torch.float8_e5m2
I8, U8, I16, I32 = INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32
TYPES = (*FLOATS, *FP8, *INTEGERS, torch.bool)

SIZES = [0, 1e-9, 0.1, 0.5, 1, 1 + 2**-8 + 2**-30, 2, 2.5, 3, 127, 128, 255.5, 257, 464, 465, 32768]
SIZES += [
    61439,
    61440,
    70001,
    2**24 + 2**16 + 1,
    2**31 - 1,
    2**31,
    2**32 + 1,
    2**63,
    1e38,
    math.inf,
]
EDGES = torch.tensor([*SIZES, *(-float(size) for size in SIZES), math.nan], dtype=F64)
NUMBERS = [
    True,
    0,
    -1,
    3,
    0x80,
    257,
    2**31,
    2**40 + 1,
    0.1,
    0.5,
    -0.5,
    2.0,
    1e40,
    -math.inf,
    math.nan,
]

UNARY = "neg abs reciprocal round relu sigmoid tanh erf erfc exp exp2 log log2 sqrt rsqrt"
UNARY += " logical_not bitwise_not clone"
BINARY = "add sub rsub mul div pow maximum minimum clamp_min clamp_max lt le gt ge eq ne"
BINARY += " logical_and logical_or bitwise_and bitwise_or bitwise_xor"
OF_ONE = {name: getattr(torch, name) for name in UNARY.split()}
OF_TWO = {name: getattr(torch, name) for name in BINARY.split()} | {
    "add with alpha": partial(torch.add, alpha=-1),
    "reflected pow": lambda a, b: b**a,
    "where": lambda a, b: torch.where(a.bool(), b, a),
}
CASTS = {f"to {dtype}": operator.methodcaller("to", dtype) for dtype in TYPES}


def edges(dtype, device):
    return (EDGES if dtype.is_floating_point else EDGES.nan_to_num().long()).to(dtype).to(device)


def fused(function, *arguments):
    """The results, and the kernels' entries in the report."""
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*arguments)
    module.graph.eliminate_dead_code()
    entries = fuse_products(module.graph)
    module.recompile()
    return module(*arguments), entries


def difference(found, expected, ulps=0):
    """None, or where the two first differ and their values there."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    limits = torch.finfo(found.dtype) if ulps and found.dtype in FLOATS else None
    # On the CPU, eager mode's erf is good to 1e-7 only.
    rtol, atol = (ulps * limits.eps, min(ulps * limits.eps, 2e-7)) if limits else (0, 0)
    wrong = ~torch.isclose(found.double(), expected.double(), rtol, atol, equal_nan=True)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        return at, found[at].item(), expected[at].item()


def sweep(functions, x, *others, ulps=4):
    """Compares the functions that eager mode takes, all in one epilogue, whose entry it returns."""
    x, expected = x[:, None].repeat(1, len(x)), {}
    for name, function in functions.items():
        with suppress(RuntimeError, TypeError, OverflowError):
            expected[name] = function(x, *others)

    def model(ones, x, *others):
        x = torch.where(ones @ ones > 0, x, x)
        return x, {name: functions[name](x, *others) for name in expected}

    (_, found), (entry,) = fused(model, torch.ones_like(x, dtype=BF16), x, *others)
    differences = {name: difference(found[name], expected[name], ulps) for name in expected}
    assert {name: each for name, each in differences.items() if each} == {}
    assert "where" in entry.epilogue
    return entry


@pytest.fixture
def unlimited(monkeypatch):
    """An epilogue may be of any length, and NumPy evaluates its IR."""
    real = op.load
    monkeypatch.setattr(op, "load", lambda text: (real(text)[0], real(text)[1].reference))
    monkeypatch.setattr(op, "check", lambda *_: None)
    monkeypatch.setattr(op, "compile_ahead", lambda *_: None)
    monkeypatch.setattr("gemmc.dialect.verify.function.MAX_RESULTS", math.inf)
    monkeypatch.setattr(growth, "_MAX_STEPS", math.inf)
    monkeypatch.setattr(replacement, "_MAX_RESULTS", math.inf)
    monkeypatch.setattr(replacement, "_MAX_INPUTS", math.inf)


@pytest.fixture
def programs(evaluated, monkeypatch):
    """Those that have been loaded, in order."""
    loaded, load = [], op.load
    monkeypatch.setattr(op, "load", lambda text: loaded.append(load(text)[0]) or load(text))
    return loaded


def cases(every, usual):
    marked = partial(pytest.param, marks=pytest.mark.thorough)
    return [pytest.param(*each) if each in usual else marked(*each) for each in every]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_casts(unlimited, device, dtype):
    entry = sweep(CASTS, edges(dtype, device), ulps=0)
    assert entry.results >= len(TYPES) - (1 if device == "cpu" else 3)


@pytest.mark.parametrize("dtype", cases(zip(TYPES), [(BF16,), (U8,), (I32,)]), ids=str)
def test_ops_of_one_tensor(unlimited, device, dtype):
    sweep(OF_ONE, edges(dtype, device))


PAIRS = cases(itertools.product(TYPES, TYPES), [(BF16, I32), (I8, U8), (I32, F32), (I32, I32)])


@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_ops_of_two_tensors(unlimited, device, left, right):
    sweep(OF_TWO, edges(left, device), edges(right, device))


USUAL = [(I8, 0x80), (U8, -1), (I32, 2**31), (I32, 0.1), (BF16, 257), (F32, -0.5), (F32, 1e40)]


@pytest.mark.parametrize(
    ("dtype", "number"), cases(itertools.product(TYPES, NUMBERS), USUAL), ids=str
)
def test_ops_with_a_number(unlimited, device, dtype, number):
    functions = {name: lambda x, f=f: f(x, number) for name, f in OF_TWO.items()}
    sweep(functions, edges(dtype, device))


SCALARS = [(F16, 1e5), (BF16, 0.1), (F32, 1e40), (I8, 128), (U8, -1), (I32, 0.1)]


@pytest.mark.parametrize(("dtype", "number"), cases(SCALARS, SCALARS[:1]), ids=str)
def test_ops_with_a_wider_tensor_of_no_axes(unlimited, device, dtype, number):
    scalar = torch.tensor(number, dtype=F64 if type(number) is float else I32, device=device)
    sweep(OF_TWO, edges(dtype, device), scalar)


def test_a_kernel_casts_as_eager_mode_does(device):
    def model(ones, x):
        x = torch.where(ones @ ones > 0, x, x)
        return x.to(U8), x.to(I32), x.to(E4M3), x.to(E5M2)

    x = edges(F32, device)[:, None].repeat(1, len(EDGES))
    arguments = torch.ones_like(x, dtype=BF16), x
    found, (entry,) = fused(model, *arguments)
    assert [*map(difference, found, model(*arguments))] == [None] * 4
    assert entry.results == 4 or device == "cuda"


@pytest.mark.parametrize(("dtype", "limit"), [(I8, 127), (E4M3, 448), (E5M2, 57344)], ids=str)
def test_a_cast_after_a_clamp_is_one_conversion(programs, device, dtype, limit):
    def model(x):
        return (x @ x).round().clamp(-limit, limit).to(dtype)

    x = torch.diag(torch.tensor([0, 3, 15, 200, 1e3, 1e10, math.nan, 1], device=device))
    found, _ = fused(model, x)
    assert difference(found, model(x)) is None
    assert [node.op for node in programs[-1].graph.nodes[-2:]] == ["arith.minimumf", "gemm.convert"]


# Each starts from 257, which is 256 in bf16.
TELLING = {
    "a widening": lambda y: y.float(),
    "a cast to an integer": lambda y: (y - 256).to(I32),
    "a comparison": lambda y: y - 256 > 0,
    "a truth value": lambda y: (y - 256).logical_not(),
    "round": lambda y: (y - 256).round(),
}


@pytest.mark.parametrize("after", [*TELLING.values(), None], ids=[*TELLING, "emulated"])
def test_a_16_bit_value_rounds_where_that_shows(evaluated, device, after):
    def model(x):
        return after(x @ x.T) if after else x @ x.T - 256

    x = torch.ones(8, 257, dtype=BF16, device=device)
    with torch._inductor.config.patch(emulate_precision_casts=after is None):
        found, (entry,) = fused(model, x)
    assert (difference(found, model(x)), entry.stops) == (None, ())


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_a_scaled_product_rounds_to_its_type(evaluated, device, dtype):
    def model(a, b, one):
        return torch._scaled_mm(a, b.T, one, one, out_dtype=dtype).float()

    a, b = torch.zeros(2, 16, 16, device=device)
    a[:3, :2] = torch.tensor([[48, 1.5], [256, 1], [448, 448]])
    b[:, :2] = 1
    arguments = a.to(E4M3), b.to(E4M3), torch.ones((), device=device)
    found, (entry,) = fused(model, *arguments)
    assert (difference(found, model(*arguments)), entry.stops) == (None, ())


def test_widened_fp8_operands_sum_in_f32(device):
    a, b = torch.ones(2, 16, 32, device=device)
    a[:, 0], a[:, 1:], b[:, 0] = 128, 2**-4, 128
    found, (entry,) = fused(lambda a, b: a.float() @ b.float().T, a.to(E4M3), b.to(E5M2))
    assert (found.unique().tolist(), entry.results) == ([2**14 + 31 / 16], 1)


@pytest.mark.parametrize(("alpha", "beta", "expected"), [(0, 2, 2), (2, 0, 16), (0, 0, 0)])
@pytest.mark.parametrize("product", [torch.addmm, torch.baddbmm])
def test_a_factor_of_0_hides_a_nan(evaluated, device, product, alpha, beta, expected):
    """As in BLAS. On the CPU, eager mode does so only at the sizes and types that it gives BLAS."""
    shape = (8, 8) if product is torch.addmm else (2, 8, 8)
    a, c = (torch.full(shape, 1.0 if f else math.nan, device=device) for f in (alpha, beta))
    found, (entry,) = fused(lambda c, a: product(c, a, a, alpha=alpha, beta=beta), c, a)
    assert (found.unique().tolist(), entry.results) == ([expected], 1)


def test_cudas_tf32_flag_is_for_cudas_tensors(request, device):
    flags = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    identity = torch.eye(8, device=device)
    found, (entry,) = fused(lambda a, b: a @ b, identity * (1 + 2**-12), identity)
    assert (found[0, 0].item(), entry.results) == (1 if device == "cuda" else 1 + 2**-12, 1)


@pytest.mark.parametrize(("dtype", "emulate"), [(BF16, False), (F32, False), (BF16, True)], ids=str)
def test_only_a_16_bit_activation_is_approximate(compiled, programs, device, dtype, emulate):
    def model(x):
        return torch.nn.functional.gelu((x @ x).to(dtype), approximate="tanh")

    x = torch.eye(8, dtype=BF16, device=device)
    with reporting():
        found = compiled(model, options={"emulate_precision_casts": emulate})(x)
    assert difference(found, model(x), ulps=2) is None
    (tanh,) = (node for node in programs[-1].graph.nodes if node.op == "math.tanh")
    assert (tanh.detail == "afn") == (dtype is BF16 and not emulate)
