"""Symmetric products, of which one triangle is computed and stored twice."""

import random

import numpy as np
import pytest
from support.busy import assert_repeats
from support.fuzzing.products import legal_preset
from support.fuzzing.searching import SCALE, SEED
from support.guarded import (
    Blank,
    Guarded,
    Layout,
    assert_equal,
    by_device,
    small_integers,
    to_numpy,
)
from support.products import product

import gemmc
from gemmc.frontend.specialize import savings
from gemmc.frontend.specialize.bf16_terms import with_bf16_terms
from gemmc.lowering.emit.ptxas import assemble

thorough = pytest.mark.thorough


def gram(x):
    return (x @ x.mT).astype("bf16")


def vouched(a, b, c):
    return gemmc.matmul(a, b.mT, symmetric=True) + 2 * c


def mirrored(values):
    return np.tril(values) + np.tril(values, -1).swapaxes(-1, -2)


def check_in_place(target, config, dtype, shape, layout=Layout(), shared=False, max_sms=None):  # noqa: B008
    """The promise is broken on purpose, so a result shows which place each element came from."""
    a, b = small_integers(*shape), small_integers(*shape[-2 * shared :], seed=1)
    c = small_integers(*shape[:-1], shape[-2], seed=2)
    sums = {"i8": "i32", "f64": "f64"}.get(dtype, "f32")
    function = gemmc.jit(vouched, target=target, config=config, max_sms=max_sms)
    with Guarded() as arrays:
        out = arrays.output(c.shape, sums, layout, values=c)
        operands = arrays.input(a, dtype), arrays.input(b, dtype)
        function(*operands, out, out=out)
        assert_equal(out, mirrored(a @ b.swapaxes(-1, -2) + 2 * c), sums)


@pytest.mark.parametrize(
    ("target", "config", "size"),
    [
        ("sm_90a", {"tile": (64, 128, 64), "schedule": "pingpong", "split_k": "stream"}, 200),
        ("sm_80", {"tile": (32, 16, 32), "swap_ab": True, "split_k": 2}, 75),
        pytest.param("sm_90a", {"tile": (128, 256, 64), "cluster": (2, 1)}, 530, marks=thorough),
        pytest.param("sm_90a", {"tile": (64, 40, 64), "cluster": (1, 2)}, 201, marks=thorough),
        pytest.param("sm_100a", {"tile": (128, 64, 64), "cluster": (2, 1)}, 300, marks=thorough),
        pytest.param("sm_120a", {}, 130, marks=thorough),
    ],
)
def test_the_lower_triangle_is_mirrored_in_place(target, config, size):
    check_in_place(target, config, "f16", (by_device(size, 7 * size), by_device(40, 1000)))


def test_a_batch_that_shares_an_operand_stays_square():
    config = {"tile": (16, 32, 32), "warps": (1, 1)}
    check_in_place("sm_80", config, "i8", (2, 37, 32), Layout("column", align=4), shared=True)


@thorough
@pytest.mark.parametrize("seed", range(20 * SCALE))
def test_random_configs_sizes_and_layouts(seed):
    rng = random.Random(SEED << 32 | seed)
    targets = ["sm_90a", "sm_90a", "sm_90a", "sm_80", "sm_89"]
    target = rng.choice(targets + by_device(["sm_100a", "sm_120a"], []))
    dtype = rng.choice(["f16", "bf16", "bf16", "i8", "e4m3", "f32", "f64"])
    config = legal_preset(product(dtype, dtype), target, rng) | {"raster": rng.choice([1, 2, 5])}
    batch, most = rng.choice([((), by_device(300, 3000)), ((3,), by_device(100, 700))])
    shape = (*batch, rng.randint(1, most), rng.choice([16, 48, by_device(144, 1040)]))
    layout = Layout(rng.choice(["row", "column"]), rng.choice([16, 16, 8, 4]))
    check_in_place(target, config, dtype, shape, layout, rng.random() < 0.3, rng.choice([None, 8]))


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        ("bf16", {"triangle": True, "tile": (64, 32, 64)}),
        *(pytest.param(dtype, {}, marks=thorough) for dtype in ("bf16", "f32")),
    ],
)
def test_a_product_that_is_found_is_exactly_symmetric_and_repeats(dtype, config):
    def function(x, v):
        y = (v + v.mT) - x @ x.mT
        return y, y.astype("bf16").mT

    random = np.random.default_rng(0)
    values = random.normal(size=by_device((2, 72, 24), (2, 1500, 2000)))
    jitted = gemmc.jit(function, config=config)
    with Guarded() as arrays:
        arguments = arrays.input(values, dtype), arrays.input(values[..., :1], "f32")
        first = jitted(*arguments)
        assert_repeats(lambda: jitted(*arguments)[0], first[0], seconds=0.1)
        x, v = (to_numpy(each).astype(np.float64) for each in arguments)
    wanted = v + v.swapaxes(1, 2) - x @ x.swapaxes(1, 2)
    for found, error in zip(map(to_numpy, first), (1e-5, 2**-8), strict=True):
        assert_equal(found, found.swapaxes(1, 2))
        assert np.linalg.norm(found.astype(np.float64) - wanted) < error * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("function", "is_gram"),
    [(lambda x, y: x.T @ x, True), (lambda x, y: x @ x, False), (lambda x, y: x @ y.T, False)],
)
def test_only_one_array_and_its_transpose_share_their_bf16_terms(function, is_gram):
    x = np.zeros((8, 8), np.float32)
    graph = gemmc.jit(function)._trace((x, x), (), None).graph
    graph = with_bf16_terms(graph, graph.results)
    product = graph.nodes[graph.results[0]]
    assert bool(product.options.symmetric_sums) == is_gram
    assert sum(node.op == "math.absf" for node in graph.nodes) == 2 - is_gram


@thorough
def test_bf16_terms_keep_a_product_symmetric(monkeypatch):
    monkeypatch.setattr(savings, "_LEAST_WORK", 1)
    monkeypatch.setattr(savings, "_TERMS_COST", 0)
    x = np.random.default_rng(0).standard_normal((72, 24), np.float32)
    v, wanted = x[:, 0].copy(), np.float64(x) @ np.float64(x).T
    found = gemmc.jit(lambda x: x @ x.T)(x)
    assert_equal(found, found.T)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_allclose(gemmc.jit(lambda x, v: x @ x.T + v)(x, v), wanted + v, atol=1e-5)
    c = small_integers(72, 72).astype(np.float32)
    np.testing.assert_allclose(gemmc.jit(vouched)(x, x, c), mirrored(wanted + 2 * c), atol=1e-5)


def test_an_array_that_a_product_gathers_and_scales_is_not_mirrored():
    def function(a, b, scales, index):
        codes = (gemmc.matmul(a, b.T, symmetric=True) / scales).astype("f16")
        return gemmc.scale(codes, scales, (1, None))[index] @ a

    x, index = small_integers(16, 16), np.arange(16, dtype=np.int32)[::-1].copy()
    scales = 2.0 ** (index[:, None] % 3)
    with Guarded() as arrays:
        given = zip((x, x, scales, index), ("f16", "f16", "f32", "i32"), strict=True)
        found = gemmc.jit(function, target="sm_80")(*(arrays.input(*each) for each in given))
        assert_equal(found, (x @ x.T)[index] @ x, "f32")


def compiled(shape, target="sm_90a"):
    return gemmc.jit(gram, target=target).compile(Blank().output(shape, "bf16"))


@pytest.mark.parametrize(
    ("target", "size"),
    [
        ("sm_90a", 8192),
        *(pytest.param(x, 4096, marks=thorough) for x in ("sm_90a", "sm_80", "sm_100a", "sm_120a")),
    ],
)
def test_a_large_product_takes_the_triangle_and_assembles_cleanly(target, size):
    kernel = compiled((size, size), target)
    assembly = assemble(kernel.ptx, target)
    assert kernel.config["triangle"]
    assert (assembly.spill_bytes, assembly.warnings) == (0, ()), kernel.config


def test_matrices_of_one_tile_take_the_square():
    assert compiled((4096, 64, 64)).config["triangle"] is False


def test_a_compiled_kernel_refuses_a_product_that_is_not_square():
    a, b = np.ones((16, 32), np.float16), np.ones((24, 32), np.float16)
    function = gemmc.jit(lambda a, b: gemmc.matmul(a, b.T, symmetric=True), target="sm_80")
    with pytest.raises(gemmc.Error, match=r"needs a square product, but .* gives \(16, 24\)"):
        function(a, b)
    with pytest.raises(gemmc.Error, match="24"):
        function.compile(a, a)(a, b)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, e: gemmc.matmul(x, x, symmetric=1), "symmetric= is True or False, found 1"),
        (lambda x, e: gemmc.matmul(x, x, ends=e, symmetric=True), "no symmetric=True with ends="),
        (lambda x, e: gemmc.matmul(x, e, symmetric=True), "rank 2 or more, found rank 1"),
    ],
)
def test_what_cannot_be_symmetric_is_refused(function, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(function)(np.ones((2, 2), np.float16), np.int32([1, 2]))
