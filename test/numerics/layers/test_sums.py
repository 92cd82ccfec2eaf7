"""Sums of products in one accumulator, against NumPy."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from mlir import ir
from support.fuzzing.layers import random_layer
from support.fuzzing.linalg import random_sum
from support.ir.linalg_interpreter import interpret
from support.ir.linalg_text import Function
from support.ir.problems import SUM_OF_PRODUCTS
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.rules.graph import APPEND
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.importing import import_linalg
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.passes.configure.fold_sums import FoldSums
from gemmc.runtime import Kernel

TARGETS = ("sm_90a", "sm_80", "sm_100a", "sm_120a")
thorough = pytest.mark.thorough


def two(x, w, t, b):
    return x @ w.T + t @ b.T


def lora(x, w, a, b, scale):
    return x @ w.T + (x @ a.T).astype("bf16") @ b.T * scale


def terms(*depths, rows=(20,), columns=24, dtype=np.float16):
    shapes = (shape for k in depths for shape in ((*rows, k), (columns, k)))
    return [array(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def pieces(function, *arrays):
    """For each kernel, how many products its accumulator sums."""
    problems = (kernel.problem for kernel in kernels_of(specialization_of(function, *arrays)))
    return [max(_depth(problem.steps, step) for step in problem.steps) for problem in problems]


def _depth(steps, step):
    return 1 + _depth(steps, steps[step.operands[0]]) if step.op == APPEND else 1


def check(function, *arrays, **options):
    found = gemmc.jit(function, **options)(*arrays)
    np.testing.assert_array_equal(found, function(*map(widened, arrays)))


@pytest.mark.parametrize("target", [*TARGETS[:3], pytest.param(TARGETS[3], marks=thorough)])
def test_one_kernel_takes_any_two_depths(target):
    kernel = Kernel.from_bytes(gemmc.jit(two, target=target).compile(*terms(72, 8)).to_bytes())
    assert len(kernel.program.variants[0].launches) == 1
    for depths in ((72, 8), (8, 136), (0, 16), (64, 0)):
        arrays = terms(*depths)
        np.testing.assert_array_equal(kernel(*arrays), two(*map(widened, arrays)))
    with pytest.raises(gemmc.Error, match=r"b has shape \(24, 16\)"):
        kernel(*terms(72, 8)[:3], terms(16)[1])


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("sm_90a", {"split_k": 3}),
        ("sm_80", {"split_k": 2}),
        *(
            pytest.param(*case, marks=thorough)
            for case in (
                ("sm_90a", {"split_k": "stream"}),
                ("sm_90a", {"cluster": (2, 1), "swap_ab": False, "tile": (128, 64, 64)}),
                ("sm_90a", {"schedule": "pingpong", "swap_ab": True}),
                ("sm_80", {"split_k": "stream"}),
                ("sm_100a", {"split_k": 3}),
                ("sm_100a", {"cluster": (2, 1), "tile": (128, 64, 64)}),
            )
        ),
    ],
)
def test_slices_of_k_may_straddle_the_terms(target, config):
    def three(x, w, t, b, u, c):
        return two(x, w, t, b) + u @ c.T

    check(three, *terms(136, 72, 200, rows=(140,)), target=target, config=config)


@thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (two, terms(72, 8, rows=(2, 3, 5))),
        (two, [np.asfortranarray(x) for x in terms(72, 8, rows=(24,))]),
        (lambda x, w, t, b: two(x, w, t, b).T, terms(16, 80, rows=(1,))),
        (lambda x, w, t, b: x @ w.mT + t @ b.mT, [array(3, 8, k, seed=k) for k in (72, 72, 8, 8)]),
        (lambda x, t: x @ t.T + t @ x.T, [array(24, 72, seed=seed) for seed in range(2)]),
        (lambda x, t: x @ x.T + t @ t.T, terms(72, 8, rows=(136,))[::2]),
        (lambda x, w, t, b: (y := two(x, w, t, b)) - y.max(-1, keepdims=True), terms(72, 8)),
        (lambda x, w, t, b: two(x, w, t, b)[:, ::2] + 1, terms(72, 8)),
    ],
)
def test_layouts_and_epilogues(function, arrays, target):
    assert pieces(function, *arrays) == [2]
    check(function, *arrays, target=target)


@pytest.mark.parametrize("target", [TARGETS[0], pytest.param(TARGETS[1], marks=thorough)])
def test_each_part_of_a_split_has_its_part_of_each_term(target):
    def gated(split, *arrays):
        gate, up = split(two(*arrays), 2, -1)
        return gate - up

    arrays = terms(72, 8, columns=48)
    f = gemmc.jit(lambda *arrays: gated(gemmc.split, *arrays), target=target)
    np.testing.assert_array_equal(f(*arrays), gated(np.split, *map(widened, arrays)))


@thorough
@pytest.mark.parametrize("target", TARGETS)
def test_the_most_gates_of_the_most_terms(target):
    def gates(*arrays):
        inputs, weights = arrays[:4], [arrays[at : at + 4] for at in range(4, 20, 4)]
        return tuple(sum(x @ w.T for x, w in zip(inputs, own, strict=True)) for own in weights)

    depths = 72, 24, 16, 8
    arrays = [array(8 + 8 * (at > 0), k, seed=at) for at in range(5) for k in depths]
    assert pieces(gates, *arrays) == [4]
    check(gates, *arrays, target=target)


def test_an_adapters_factor_is_applied_before_its_one_rounding():
    x, w, _, b = terms(72, 8, dtype=bfloat16)
    a = array(8, 72, dtype=bfloat16)
    assert pieces(lora, x, w, a, b, 0.3) == [1, 2]
    low = (widened(x) @ widened(a).T).astype(np.float32) * np.float32(0.3)
    wanted = widened(x) @ widened(w).T + widened(low.astype(bfloat16)) @ widened(b).T
    f = gemmc.jit(lora)
    np.testing.assert_allclose(f(x, w, a, b, 0.3), wanted, atol=1e-4)
    np.testing.assert_allclose(f.reference(x, w, a, b, 0.3), wanted, atol=1e-4)


def test_a_result_may_not_replace_an_appended_array():
    def f(x, w, t, b):
        return (two(x, w, t, b) + t).astype("f16")

    arrays = terms(72, 24)
    with pytest.raises(gemmc.Error, match="overlaps t"):
        gemmc.jit(f, target="sm_80")(*arrays, out=arrays[2])


def _scaled(dtype):
    return lambda x, w, a, b: x @ w.T + (x @ a.T).astype(dtype) @ b.T * 3


X, W, T, B = terms(72, 8)


@pytest.mark.parametrize(
    ("function", "arrays", "wanted"),
    [
        (lambda x, w, t, b, c: (c + x @ w.T) + (t @ b.T + c), [X, W, T, B, array(24)], [2]),
        (lambda *a: sum(a[i] @ a[i + 1].T for i in range(0, 10, 2)), terms(*[8] * 5), [1, 4]),
        # Gates load their shared operand once.
        (lambda x, w, v: x @ w.T + x @ v.T, [X, W, W + 1], [1]),
        # A cast, or another reader, needs the term itself.
        (lambda x, w, t, b: x @ w.T + (t @ b.T).astype("f16"), [X, W, T, B], [1, 1]),
        (lambda x, w, t, b: (two(x, w, t, b), t @ b.T), [X, W, T, B], [1, 1]),
        # The factor would add a rounding, or could take f16 out of its range.
        (lambda x, w, t, b: x @ w.T + t @ b.T * 3, [X, W, T, B], [1, 1]),
        (_scaled("f16"), [X, W, array(8, 72), B], [1, 1, 1]),
        # These would not be copied alike.
        (two, terms(72, 4), [1, 1]),
        (two, [X, W, T, np.asfortranarray(B)], [1, 1]),
        (two, [X, W, *terms(8, dtype=bfloat16)], [1, 1]),
        (two, [X, W, T[:1], B], [1, 1, 1]),
        (lambda x, w, t, b: two(x, w, t, b[:, :8]), [X, W, T, np.asfortranarray(W)], [1, 1]),
    ],
)
def test_which_sums_are_folded(function, arrays, wanted):
    assert sorted(pieces(function, *arrays)) == wanted


def test_random_sums_keep_their_meaning():
    for seed in range(10):
        layer = random_layer(seed, products=seed % 2, sums=True)
        layer.check(layer.jitted().reference(*layer.arguments))


@thorough
@pytest.mark.parametrize(("seed", "target"), [(n, TARGETS[n // 2 % 4]) for n in range(16)])
def test_random_sums(seed, target):
    layer = random_layer(seed, products=seed % 2, sums=True)
    layer.check(layer.jitted(target=target)(*layer.arguments))


@pytest.mark.parametrize(
    ("target", "depths"),
    [("sm_80", (19, 5)), *(pytest.param(each, (72, 4), marks=thorough) for each in TARGETS)],
)
def test_the_dialect_takes_pieces_of_any_alignment(target, depths):
    arrays = terms(*depths, dtype=bfloat16)
    found = gemmc.compile(SUM_OF_PRODUCTS, target=target)(*arrays)
    np.testing.assert_array_equal(found, two(*map(widened, arrays)).astype(bfloat16))


@thorough
def test_a_product_that_starts_from_another_in_linalg_is_one_launch():
    f = Function()
    x, w, t, b = (f.argument(shape, "f16") for shape in ((4, 72), (72, 8), (4, 16), (16, 8)))
    first = f.named("matmul", [x, w], (4, 8))
    text = f"linalg.matmul ins({t.name}, {b.name} : {t.type}, {b.type}) "
    total = f.emit(f"{text} outs({first.name} : {first.type}) -> {first.type}")
    kernel = gemmc.compile(f.text(first._replace(name=total)), target="sm_80")
    assert [len(variant.launches) for variant in kernel.program.variants] == [1, 1]
    x, w, t, b = arrays = [array(*each.shape) for each in (x, w, t, b)]
    np.testing.assert_array_equal(kernel(*arrays), two(*map(widened, (x, w.T, t, b.T))))


def test_random_sums_in_linalg_keep_their_meaning():
    folded = scaled = 0
    for seed in range(16):
        function, text = random_sum(seed)
        module, arrays = ir.Module.parse(text, create_context()), function.arrays()
        wanted = interpret(module, function.name, arrays)
        import_linalg(module)
        FoldSums().run(module.operation)
        verify(module.operation)
        np.testing.assert_array_equal(evaluate(module.body.operations[0], arrays), wanted, text)
        folded += APPEND in str(module)
        scaled += bool(re.search(r"(%\w+) = arith.mulf .*\n.* \1\b.* to .*bf16", str(module)))
    assert folded >= 6 and scaled >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("target", [None, "sm_80"])
@pytest.mark.parametrize("rows", [1, 16, 300, 4096])
def test_an_adapter_at_a_layers_size(rows, target):
    """Two columns of `a` count, so that no value is rounded."""
    x, w, _, b = terms(2056, 40, rows=(rows,), columns=4104, dtype=bfloat16)
    x, a = np.sign(x), np.zeros((40, 2056), bfloat16)
    a[:, [0, -1]] = array(40, 2, dtype=bfloat16)
    found = gemmc.jit(lora, target=target)(x, w, a, b, 3.0)
    x, w, a, b = (each.astype(np.float32) for each in (x, w, a, b))
    np.testing.assert_array_equal(found, x @ w.T + x @ a.T @ b.T * 3)
