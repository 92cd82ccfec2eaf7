"""Which kernels are found to be symmetric. NumPy says which may be."""

import random

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.plan.workload import IN_BITS, IN_VALUE
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.frontend.specialize.to_mlir import emit_module

ARRAYS = {
    "x": array(16, 32),
    "y": array(16, 32, seed=1),
    "batch": array(3, 16, 32),
    "wide": array(16, 32, dtype=np.float32),
    "codes": array(16, 32, dtype=float8_e4m3fn),
    "s": array(16, 1, dtype=np.float32),
    "t": array(16, 1, dtype=np.float32, seed=1),
    "c": array(16, 16, dtype=np.float32),
    "v": array(16, dtype=np.float32),
    "index": np.arange(16, dtype=np.int32)[::-1].copy(),
    "ends": np.int32([8, 32]),
    "alpha": 0.5,
}
NAMES = {"g": gemmc, "rows": lambda x, s: gemmc.scale(x, s, (1, None))}
NAMES["vouched"] = lambda a, b: gemmc.matmul(a, b, symmetric=True)


def symmetries(text):
    """That of each product's kernel."""
    names = [name for name in ARRAYS if name in compile(text, "", "eval").co_names]
    function = eval(f"lambda {', '.join(names)}: ({text})", dict(NAMES))
    found = []
    for kernel in kernels_of(specialization_of(function, *map(ARRAYS.get, names))):
        module, problem = emit_module(kernel.problem)
        with module.context:
            found += [describe(problem).symmetry] * (not kernel.problem.is_sweep)
    return found


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("x @ x.T", [IN_BITS]),
        ("x.T @ x", [IN_BITS]),
        ("batch @ batch.mT", [IN_BITS]),
        ("x[index] @ x[index].T", [IN_BITS]),
        ("g.gelu(x @ x.T * alpha + 1).astype('bf16').T, x @ x.T > 0", [IN_BITS]),
        ("x @ x.T + (g.iota(x @ x.T, 0) == g.iota(x @ x.T, 1)) * alpha", [IN_BITS]),
        ("s + s.T - 2 * (x @ x.T)", [IN_BITS]),
        ("x @ x.T / (s * s.T) + g.maximum(c, c.T)", [IN_BITS]),
        ("x @ x.T + (s * c + s.T * c.T)", [IN_VALUE]),
        ("x @ x.T + (g.exp(c) + g.exp(c.T))", [IN_VALUE]),
        ("wide @ wide.T", [IN_VALUE]),
        ("rows(codes, s) @ rows(codes, s).T", [IN_VALUE]),
        ("g.relu(x).astype('f16') @ g.relu(x).astype('f16').T", [IN_BITS]),
        ("(h := (x @ y.T).astype('f16')) @ h.T", [None, IN_BITS]),
        ("vouched(x, y.T) * s * s.T + c", [IN_VALUE]),
        ("x @ y.T", [None]),
        ("c @ c", [None]),
        ("x @ x.T + c", [None]),
        ("x @ x.T + v", [None]),
        ("x @ x.T + s - s.T", [None]),
        ("x @ x.T * (s * t.T)", [None]),
        ("x @ x.T, x @ x.T * s", [None]),
        ("x @ x.T * (g.iota(x @ x.T, 0) < g.iota(x @ x.T, 1))", [None]),
        ("(x @ x.T) * (x @ y.T)", [None]),
        ("rows(codes, s) @ rows(codes, t).T", [None]),
        ("rows(codes, s) @ codes.T", [None]),
        ("x @ x[index].T", [None]),
        ("(x @ x.T)[:, ::2]", [None]),
        ("vouched(x, y.T) - vouched(x, y.T).max(1, keepdims=True)", [None]),
        ("(p := vouched(x, y.T)), g.iota(p, 0) < g.iota(p, 1)", [None]),
        ("(vouched(x, y.T) + c).astype('f16') @ x", [IN_VALUE, None]),
        ("(vouched(x, y.T) * s).astype('f16')[index] @ x", [None, None]),
        ("rows((vouched(x, y.T) / s).astype('f16'), s) @ x", [None, None]),
        ("g.unpack((vouched(x, y.T) * s).astype('u8'), 'i4') @ x.T", [None, None]),
        ("g.matmul(x, x.T, ends=ends)", [None]),
    ],
)
def test_what_is_found(text, wanted):
    assert symmetries(text) == wanted


def test_a_promise_does_not_cover_a_value_that_is_stored_midway():
    # The first kernel stores the product times `s`, which the second finishes.
    midway = "(vouched(x, y.T) * s).astype('f16')"
    assert symmetries(f"{midway} * (wide @ wide.T) * s.T").count(IN_VALUE) == 0


def random_text(rng, depth):
    """An expression and its transpose, so that many of them come out symmetric."""
    if depth == 0:
        return rng.choice([("c", "c.T"), ("s", "s.T"), ("t", "t.T"), ("v", "v[:, None]")])
    (a, a_turned), (b, b_turned) = (random_text(rng, rng.randrange(depth)) for _ in "ab")
    if rng.random() < 0.7:
        b, b_turned = a_turned, a
    op = rng.choice(["({} + {})", "({} * {})", "({} - {})", "g.maximum({}, {})"])
    op = rng.choice([op, op, "(({} == {}) * 2.0)", "(({} < {}) * 2.0)"])
    return op.format(a, b), op.format(a_turned, b_turned)


def test_whatever_is_found_is_symmetric_to_numpy():
    rng, found = random.Random(0), 0
    for _ in range(30):
        text = f"x @ x.T + {random_text(rng, 3)[0]}"
        if symmetries(text) != [None]:
            found += 1
            wanted = eval(text, {"g": np}, {name: widened(x) for name, x in ARRAYS.items()})
            np.testing.assert_array_equal(wanted, wanted.T, text)
    assert 5 <= found <= 25
