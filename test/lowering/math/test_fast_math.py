"""The error bounds that `fast_math` states, over the whole range of f32."""

import math

import numpy as np
import pytest
from support.kernels.elementwise import Case, kernel_ptx, run, spacing

AFN = "fastmath = #arith.fastmath<afn>"
SMALLEST_NORMAL = 2.0**-126
EXACT = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def sweep(pytestconfig):
    """Evenly spaced bit patterns, more points where the functions bend, and the edges."""
    count = 2**21 if pytestconfig.getoption("--gpu") else 2**13
    patterns = np.linspace(0, 2**32 - 1, count).astype(np.uint32).view(np.float32)
    bends = [np.linspace(-limit, limit, count // 2) for limit in (2.1, 11, 152)]
    near_one = 1 + np.arange(-64, 64) * 2.0**-23
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.72283, 88.72284, 3.4028235e38, 1e-45]
    return np.concatenate([patterns, *bends, near_one, edges]).astype(np.float32)


def apply(name, *operands, attributes=""):
    case = Case(name, "f32 " * len(operands), attributes=attributes)
    return run([case], [operands])[0][0].astype(np.float64)


def assert_within(got, exact, bound, x):
    rounded = exact.astype(np.float32)
    special = ~np.isfinite(rounded)
    np.testing.assert_array_equal(got[special], rounded[special])
    assert (np.signbit(got) == np.signbit(exact))[(exact == 0) & (got == 0)].all()
    excess = np.where(special, 0, abs(got - exact) / bound)
    worst = np.argmax(excess)
    assert excess[worst] <= 1, f"{got[worst]} at {x[worst]!r} should be {exact[worst]}"


def ulp(x):
    return spacing(x, np.float32)


@pytest.mark.parametrize(
    ("name", "ulps"),
    {"rsqrt": 2, "exp": 4, "exp2": 3, "log": 6, "log2": 6, "tanh": 3, "erf": 3, "erfc": 9}.items(),
)
def test_accurate_functions(name, ulps, sweep):
    exact = EXACT[name](sweep.astype(np.float64))
    assert_within(apply(f"math.{name}", sweep), exact, ulps * ulp(exact), sweep)


def test_square_root(sweep):
    exact = np.sqrt(sweep.astype(np.float64))
    bound = np.where(sweep < 2.0**-102, 2, 1) * ulp(exact)
    assert_within(apply("math.sqrt", sweep), exact, bound, sweep)


def test_division(sweep):
    divisors = np.random.default_rng(0).permutation(sweep)
    exact = sweep.astype(np.float64) / divisors
    extreme = (np.minimum(abs(sweep), abs(divisors)) < 2.0**-102) | (abs(divisors) > 2.0**126)
    bound = np.where(extreme, 2, 1) * ulp(exact)
    assert_within(apply("arith.divf", sweep, divisors), exact, bound, sweep)


def test_whole_quotients_and_roots_are_exact():
    a, b = np.random.default_rng(0).integers(1, 4096, (2, 4096)).astype(np.float32)
    np.testing.assert_array_equal(apply("arith.divf", a * b, b), a)
    np.testing.assert_array_equal(apply("math.sqrt", a * a), a)


APPROXIMATE_BOUNDS = {
    "sqrt": lambda x, y: 2 * ulp(y),
    "rsqrt": lambda x, y: 2 * ulp(y),
    "exp2": lambda x, y: 3 * ulp(y),
    "exp": lambda x, y: (3 + 1.2 * np.minimum(abs(x), 110)) * ulp(y),
    "log2": lambda x, y: 2.0**-22 * np.maximum(abs(y), 1),
    "log": lambda x, y: 2.0**-21 * np.maximum(abs(y), 1),
    "tanh": lambda x, y: 2.0**-11 * abs(y),
    "erf": lambda x, y: 4e-7,
    "erfc": lambda x, y: np.where(x <= 5, np.minimum(4e-7, 0.004 * y), 4e-7),
}


@pytest.mark.parametrize("name", APPROXIMATE_BOUNDS)
def test_approximate_functions(name, sweep):
    x = sweep[(sweep == 0) | ~(abs(sweep) < SMALLEST_NORMAL)]
    exact = EXACT[name](x.astype(np.float64))
    bound = APPROXIMATE_BOUNDS[name](x, exact) + SMALLEST_NORMAL
    assert_within(apply(f"math.{name}", x, attributes=AFN), exact, bound, x)


def test_approximate_division(sweep):
    b = sweep[(abs(sweep) >= SMALLEST_NORMAL) & (abs(sweep) <= 1 / SMALLEST_NORMAL)]
    a = np.random.default_rng(0).permutation(b)
    exact = a.astype(np.float64) / b
    assert_within(apply("arith.divf", a, b, attributes=AFN), exact, 3 * ulp(exact), a)


@pytest.mark.parametrize(
    ("name", "operands", "flags", "instructions"),
    [
        ("math.exp2", "f32", "afn,arcp,contract", ["ex2.approx.ftz.f32"]),
        ("math.exp", "f32", "fast", ["mul.rn.f32", "ex2.approx.ftz.f32"]),
        ("math.tanh", "f32", "afn", ["tanh.approx.f32"]),
        ("arith.divf", "f32 f32", "arcp", ["rcp.approx.ftz.f32", "mul.rn.f32"]),
        ("math.exp2", "f32", "arcp,contract", ["ex2.approx.f32"]),
    ],
)
def test_flags_choose_the_bare_instructions(name, operands, flags, instructions):
    case = Case(name, operands, attributes=f"fastmath = #arith.fastmath<{flags}>")
    words = kernel_ptx([case], "sm_80").split()
    assert [word for word in words if word.endswith(".f32")] == instructions
