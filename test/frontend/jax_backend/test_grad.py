"""Gradients against JAX's own, in f64."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import gemmc

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.sharding import AxisType, Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402


@pytest.fixture(autouse=True)
def _f64():
    with jax.enable_x64():
        yield


def normal(*shapes):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=shape) / 2) for shape in shapes]


def assert_close(found, expected, tolerance=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert np.linalg.norm(a - b) <= tolerance * (np.linalg.norm(b) + 1e-3)


@gemmc.jit
def layer(x, w, bias):
    return gemmc.tanh(x @ w.T + bias)


def plain(x, w, bias):
    return jnp.tanh(x @ w.T + bias)


def loss_of(function):
    """It weighs each element differently."""
    return lambda *arrays: sum(jnp.sin(y + 1).sum() for y in jax.tree.leaves(function(*arrays)))


def check(transform, *arrays, ours=layer, theirs=plain):
    assert_close(transform(ours)(*arrays), transform(theirs)(*arrays))


def calls_in(function, *arrays):
    return str(jax.make_jaxpr(function)(*arrays)).count("gemmc.run")


def test_the_backward_pass_is_one_program_inside_or_outside_jit():
    def gradient(f):
        return jax.value_and_grad(loss_of(f), (0, 1, 2))

    arrays = normal((6, 8), (4, 8), 4)
    check(lambda f: jax.jit(gradient(f)), *arrays)
    check(lambda f: gradient(jax.jit(f)), *arrays)
    assert calls_in(gradient(layer), *arrays) == 2


@pytest.mark.thorough
def test_numbers_unused_arguments_and_results_without_a_gradient(evaluated):
    def f(library, x, w, unused, alpha, beta):
        y = x @ w.T
        return library.tanh(y * alpha) * beta, y.argmax(1), y.sum(0), w * 1.0

    def gradient(function):
        def loss(x, unused, alpha):
            y, best, _, _ = function(x, w, unused, alpha, 3.0)
            return (y * best[:, None]).sum()

        return jax.grad(loss, (0, 1, 2))

    x, w = normal((6, 8), (4, 8))
    check(gradient, x, w, 0.5, ours=gemmc.jit(partial(f, gemmc)), theirs=partial(f, jnp))


def test_vmap_inside_grad_makes_no_gradient_for_each_member(evaluated):
    def gradient(f):
        return jax.grad(loss_of(jax.vmap(f, (0, None, None))), (1, 2))

    arrays = normal((6, 8), (4, 8), 4)
    check(gradient, *arrays)
    assert "[6,4,8]" not in str(jax.make_jaxpr(gradient(layer))(*arrays))


@pytest.mark.thorough
@pytest.mark.parametrize("is_taken", [True, False])
def test_a_backward_pass_takes_a_batch_or_goes_back_in_a_loop(is_taken, evaluated, monkeypatch):
    if not is_taken:
        monkeypatch.setattr("gemmc.frontend.specialize.forms.with_axes_apart", lambda x, *_: x)

    def f(x, w):
        y = x @ w
        return y * y, w * w

    def gradient(function):
        return jax.grad(loss_of(jax.vmap(function, (0, None))), (0, 1))

    arrays, ours = normal((2, 3, 4, 8), (3, 8, 4)), gemmc.jit(f)
    check(gradient, *arrays, ours=ours, theirs=f)
    assert calls_in(jax.vmap(ours, (0, None)), *arrays) == 1
    assert (calls_in(gradient(ours), *arrays) == 2) == is_taken


def test_vmap_outside_grad_and_a_jacobian(evaluated):
    arrays = normal((3, 6, 8), (4, 8), 4)
    check(lambda f: jax.vmap(jax.grad(loss_of(f), (0, 1, 2)), (0, None, None)), *arrays)
    check(lambda f: jax.jacrev(f, 1), *normal((2, 8), (4, 8), 4))


def test_scan_and_checkpoint(evaluated):
    def gradient(f):
        def model(x, ws, bias):
            return jax.lax.scan(jax.checkpoint(lambda x, w: (f(x, w, bias), None)), x, ws)[0]

        return jax.grad(loss_of(model), (0, 1, 2))

    check(gradient, *normal((6, 8), (2, 8, 8), 8))


def test_a_second_derivative_is_right_and_forward_mode_is_refused(evaluated):
    arrays = normal((6, 8), (4, 8), 4)
    check(lambda f: jax.grad(loss_of(jax.grad(loss_of(f))), (0, 1, 2)), *arrays)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(layer, arrays, arrays)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_sums_the_gradient_of_what_devices_share(devices, kind):
    mesh, specs = Mesh(np.array(devices), ("i",), axis_types=(kind,)), (P("i"), P(), P())
    arrays = normal((6 * len(devices), 8), (4, 8), 4)
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    expected = jax.grad(loss_of(plain), (0, 1, 2))(*arrays)
    with jax.set_mesh(mesh):
        by_rows = jax.shard_map(layer, in_specs=specs, out_specs=P("i"))
        assert_close(jax.jit(jax.grad(loss_of(by_rows), (0, 1, 2)))(*placed), expected)


@pytest.mark.thorough
def test_16_bits_without_x64():
    ours = gemmc.jit(lambda x, w, bias: gemmc.gelu(x @ w.T + bias).astype("bf16"))
    arrays = [x.astype("bfloat16") for x in normal((48, 64), (32, 64), 32)]
    theirs = loss_of(lambda x, w, bias: jax.nn.gelu(x @ w.T + bias, approximate=False))
    expected = jax.grad(theirs, (0, 1, 2))(*(x.astype("float64") for x in arrays))
    with jax.enable_x64(False):
        loss = loss_of(lambda *given: ours(*given).astype("float32"))
        found = jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays)
    assert_close(found, tuple(x.astype("bfloat16") for x in expected), 2**-6)


def _pool(x, window, kind):
    *leading, rows, columns = x.shape
    blocks = x.reshape(*leading, rows // window[0], window[0], columns // window[1], window[1])
    return getattr(blocks, kind)((-3, -1))


_ALIKE = ("abs", "tanh", "exp", "log", "sin", "cos", "clip", "where", "split", "concatenate")
JAX = SimpleNamespace(
    **{name: getattr(jnp, name) for name in _ALIKE},
    **{name: getattr(jax.nn, name) for name in ("relu", "sigmoid", "silu")},
    erf=jax.lax.erf,
    rsqrt=jax.lax.rsqrt,
    gelu=lambda x, approximate=False: jax.nn.gelu(x, bool(approximate)),
    logsumexp=lambda x, axis, keepdims: jax.nn.logsumexp(x, axis, keepdims=keepdims),
    iota=lambda x, axis: jax.lax.broadcasted_iota("int32", x.shape, axis % x.ndim),
    pool=_pool,
    cast=lambda x, dtype: x,
    unflatten=lambda x, sizes: x.reshape(*x.shape[:-1], *sizes),
    flatten=lambda x: x.reshape(*x.shape[:-2], -1),
)


def in_jaxs_words(text):
    text = re.sub(r"(\w+)\.unflatten\(-1, ", r"unflatten(\1, ", text)
    text = re.sub(r"= ([^;]*)\.flatten\(-2\)", r"= flatten(\1)", text)
    return re.sub(r"\.a(max|min)", r".\1", text).replace("keepdim=", "keepdims=")


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(16))
def test_random_functions(evaluated, seed):
    pytest.importorskip("torch")
    from support.fuzzing import gradients

    text, shapes = gradients.random_function(seed)

    def theirs(*arrays):
        return gradients.run(JAX, in_jaxs_words(text), dict(zip(shapes, arrays, strict=True)))

    def gradient(f):
        return jax.grad(loss_of(f), range(len(shapes)))

    check(gradient, *normal(*shapes.values()), ours=gradients.jitted(text, shapes), theirs=theirs)
