"""Jitted functions under `jax.jit` and `shard_map`. Multiples of 1/8 keep every sum exact."""

import numpy as np
import pytest
from support.traced import array

import gemmc

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.sharding import AxisType, Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

X, W, BIAS = array(8, 16), array(24, 16), array(24)


@gemmc.jit
def layer(x, w, bias):
    return gemmc.relu(x @ w.T + bias)


def plain(x, w, bias):
    return jax.nn.relu(jnp.matmul(x, w.T, preferred_element_type="float32") + bias)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def check_against_eager(function, *arguments):
    assert_same(jax.jit(function)(*arguments), function.reference(*arguments))


def test_a_call_is_one_custom_call_between_xlas_own_ops():
    def model(f):
        return jax.jit(lambda x, w, bias: f(x + 1, bias=bias, w=w).sum(0))

    assert_same(model(layer)(X, W, BIAS), model(plain)(X, W, BIAS))
    text = model(layer).lower(X, W, BIAS).as_text()
    assert (text.count("custom_call"), text.count("xla_buffer_python")) == (1, 1)


def test_it_runs_in_loops_and_branches_and_on_constants():
    def model(f):
        def step(total, x):
            y = jax.lax.cond(x[0, 0] > 0, lambda: f(x, W, BIAS), lambda: -f(x, jnp.array(W), BIAS))
            return total + y, y[0]

        return jax.lax.scan(step, jnp.zeros((8, 24), "float32"), jnp.stack([abs(X) + 1, 0 * X]))

    assert_same(model(layer), model(plain))


def test_shapes_need_no_compile(monkeypatch):
    monkeypatch.setattr("gemmc.frontend.jit.kernels.Kernels.get", None)
    result = jax.eval_shape(layer, jax.ShapeDtypeStruct((3, 10**6, 16), "float16"), W, BIAS)
    assert (result.shape, result.dtype) == ((3, 10**6, 24), np.float32)


def test_several_kernels_and_results_and_an_empty_one():
    @gemmc.jit
    def f(x, w):
        y = x @ w.T
        return y.astype("bf16"), y.max(axis=0) > 9, y.astype("f16") @ w

    check_against_eager(f, X, W)
    assert jax.jit(layer)(X[:0], W, BIAS).shape == (0, 24)


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_number_means_the_same_as_a_constant_and_as_an_argument_of_jit(x64):
    @gemmc.jit
    def f(x, w, alpha, shift, negate):
        y = x @ w.T
        return y * (-alpha if negate else alpha), y.astype("i32") + (shift + 1)

    with jax.enable_x64(x64):
        for alpha in (0.0, -0.0, 0.5):
            expected = f.reference(X, W, alpha, -7, True)
            constant = jax.jit(lambda x, alpha=alpha: f(x, W, alpha, -7, True))(X)
            for found in (constant, jax.jit(f, static_argnums=4)(X, W, alpha, -7, True)):
                assert_same(found, expected)
                assert_same(np.signbit(found[0]), np.signbit(expected[0]))


@pytest.mark.thorough
def test_xla_makes_the_copies_that_a_kernel_needs():
    masked = gemmc.jit(lambda q, k, mask: q @ k.mT + mask)
    check_against_eager(masked, array(2, 2, 4, 8), array(2, 2, 8, 8), array(2, 1, 4, 8))
    repeated = gemmc.jit(lambda x, w, c: x @ w.T + c)
    check_against_eager(repeated, X, W, array(2, 8, 24))
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 8), np.int32)
    packed = gemmc.jit(lambda x, q: x @ gemmc.unpack(q, "u4", axis=0))
    check_against_eager(packed, array(4, 32), words)


def test_a_quantised_weight_passes_through_jit():
    random = np.random.default_rng(0)
    tensors = {
        "weight_packed": random.integers(-(2**31), 2**31, (16, 8), np.int32),
        "weight_scale": 2 ** random.integers(0, 3, (16, 2)).astype(np.float32),
    }
    tensors = jax.tree.map(jnp.asarray, tensors)
    weight = gemmc.load_weight("compressed-tensors", **tensors, group_size=32)
    f, x = gemmc.jit(lambda x, w: x @ w.T), jnp.asarray(array(4, 64))
    assert_same(jax.jit(lambda x: f(x, weight))(x), f.reference(x, weight))
    check_against_eager(f, x, weight)


def test_a_list_of_problems_is_a_call_for_each():
    found = jax.jit(lambda x: layer.grouped([(x, W, BIAS), (-x, W, BIAS)]))(X)
    assert_same(found, [plain(X, W, BIAS), plain(-X, W, BIAS)])


def test_errors_come_while_jax_traces_and_name_the_cause():
    def refused(message, function, *arguments):
        with pytest.raises(gemmc.Error, match=message):
            jax.jit(function).trace(*arguments)

    refused(r"test_jit.py:\d+: cannot multiply shapes", layer, X, W.T, BIAS)
    refused("leave out= and stream= out", lambda x: layer(x, W, BIAS, stream=0), X)
    refused("leave out= and stream= out", lambda x: layer(x, W, BIAS, out=x), X)
    refused("argument 'w': unknown element type 'complex64'", layer, X, W.astype("F"), BIAS)
    refused("argument 'bias': expected", lambda x: layer(x, W, [1]), X)
    refused(r'cast it with .astype\("int32"\)', gemmc.jit(lambda x, w: (x @ w.T).argmax(1)), X, W)


def mesh_of(devices, kind):
    return Mesh(np.array(devices), ("i",), axis_types=(kind,))


@pytest.mark.parametrize(
    "kind", [pytest.param(AxisType.Auto, marks=pytest.mark.thorough), AxisType.Explicit]
)
def test_shard_map_runs_each_shard_on_its_own_device(devices, kind):
    x, mesh = np.concatenate([X, -X][: len(devices)]), mesh_of(devices, kind)
    specs = P("i"), P(), P()
    arrays = jax.device_put((x, W, BIAS), tuple(NamedSharding(mesh, spec) for spec in specs))
    by_rows = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("i"))
    for run in (by_rows, jax.jit(by_rows)):
        assert_same(run(*arrays), plain(x, W, BIAS))
    assert "all-gather" not in jax.jit(by_rows).lower(*arrays).compile().as_text()
    with pytest.raises(ValueError, match="replication"):
        jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P())(*arrays)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_outside_shard_map_sharded_arrays_are_gathered(devices, kind):
    mesh = mesh_of(devices, kind)
    x, w = (jax.device_put(a, NamedSharding(mesh, s)) for a, s in [(X, P("i")), (W, P(None, "i"))])
    with jax.set_mesh(mesh):
        found = jax.jit(lambda x, w: layer(x, w, BIAS) + 1)(x, w)
    assert_same(found, plain(X, W, BIAS) + 1)
