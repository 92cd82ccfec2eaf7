"""Whole layers in StableHLO become one function of several kernels, or are refused truly."""

import numpy as np
import pytest
from mlir import ir
from support.ir.linalg_interpreter import interpret

import gemmc
from gemmc.dialect.context import create_context
from gemmc.frontend.compile.importing import import_linalg

jax = pytest.importorskip("jax")
jnp = jax.numpy
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return (RANDOM.standard_normal(shape) / 2).astype(np.float32)


X, SEQUENCES, GAIN = normal(4, 8), normal(2, 4, 8), normal(8)
W, V, WIDE, TABLE = normal(8, 16), normal(16, 8), normal(8, 24), normal(4, 8)


def rms(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rotate_half(q):
    low, high = jnp.split(q, 2, -1)
    return jnp.concatenate([-high, low], -1)


def swiglu(y):
    gate, up = jnp.split(y, 2, -1)
    return jax.nn.silu(gate) * up


def rotary(x, w, angles):
    q = (x @ w).reshape(*x.shape[:-1], -1, 8)
    return q * jnp.cos(angles)[:, None] + rotate_half(q) * jnp.sin(angles)[:, None]


def rotate_pairs(x, w):
    q = x @ w
    return jnp.stack([-q[:, 1::2], q[:, ::2]], -1).reshape(q.shape)


def attention(x, w):
    q, k, v = (part.reshape(2, 4, 2, 4) for part in jnp.split(x @ w, 3, -1))
    weights = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q, k))
    return jnp.einsum("bhst,bthd->bshd", weights, v).reshape(x.shape)


def mlp(x, gain, w, v):
    return x + jax.nn.gelu((layer_norm(x) * (1 + gain)) @ w) @ v


def quantised(x, w):
    scale = jnp.abs(x).max(-1, keepdims=True) / 127
    codes = jnp.round(x / scale).astype("int8")
    return jnp.matmul(codes, w, preferred_element_type="int32") * scale


def arg_max(x, w):
    y = x @ w
    return jnp.where(y == y.max(-1, keepdims=True), jnp.arange(16), 16).min(-1)


def bytes_side_by_side(x, w):
    return jnp.concatenate([(x @ w > 0).astype("uint8") + 200, (x > 0).astype("uint8")], -1) >> 1


def gradient(function, *arrays):
    """Of the mean square, with its value."""
    every = tuple(range(len(arrays)))
    return jax.value_and_grad(lambda *xs: (function(*xs) ** 2).mean(), every), *arrays


LAYERS = {
    "rms": (lambda x, w: rms(x) @ w, X, W),
    "rms of a vector": (lambda x, w: rms(x) @ w, GAIN, W),
    "rms, two layers": (lambda x, w, v: jnp.tanh(rms(x) @ w) @ v, X, W, V),
    "rms, two products": (lambda x, w, v: rms(x) @ w @ v, X, W, V),
    "layer norm": (lambda x, w: layer_norm(x) @ w, X, W),
    "mlp": (mlp, SEQUENCES, GAIN, W, V),
    "weight norm": (lambda x, w: x @ (w / jnp.linalg.norm(w, axis=0)), X, W),
    "one scale": (lambda x, w: (x * jnp.abs(x).max()) @ w, X, W),
    "one number": (lambda x, w, a: (rms(x) * jnp.exp(a)) @ w * a, X, W, np.array(0.5, "f")),
    "quantised": (quantised, X, (W * 20).astype(np.int8)),
    "masked": (lambda x, w, mask: jnp.where(mask, x, 0) @ w, X, W, X > 0),
    "pooled": (lambda x, w: x.mean(1) @ w, SEQUENCES, W),
    "last token": (lambda x, w: x[:, -1] @ w, SEQUENCES, W),
    "part of a weight": (lambda x, w: x @ w[:, 3:12], X, W),
    "unequal parts": (lambda x, w: jnp.split(x @ w, [8, 12], -1), X, W),
    "every third": (lambda x, w: (x @ w)[:, 1::3], X, W),
    "rotate half": (lambda x, w: rotate_half(x @ w), X, W),
    "rotate pairs": (rotate_pairs, X, W),
    "rotary": (rotary, SEQUENCES, W, TABLE),
    "rotary, three heads": (rotary, SEQUENCES, WIDE, TABLE),
    "joined operand": (lambda x, v: jnp.concatenate([x, x * x], -1) @ v, SEQUENCES, V),
    "joined masks": (lambda x, w: jnp.concatenate([x > 0, x @ w > 0], -1), X, W),
    "joined bytes": (bytes_side_by_side, X, W),
    "attention": (attention, SEQUENCES, WIDE),
    "own transpose": (lambda x, y: (lambda c: c + c.T)(x @ y.T), X, TABLE),
    "halves and a total": (lambda x, w: (swiglu(x @ w), (x @ w).sum(1)), X, W),
    "beside the product": (lambda x, w: (x @ w, x.sum(0), x.T, x), X, W),
    "arg-max": (arg_max, X, W),
    "gradient": (jax.grad(lambda x, w: jnp.tanh(x @ w).sum(), (0, 1)), X, W),
    "gradient of a gate": gradient(lambda x, w: swiglu(x @ w), X, W),
    "gradient of an mlp": gradient(mlp, SEQUENCES, GAIN, W, V),
    "gradient of a softmax": gradient(lambda x, w: jax.nn.log_softmax(rms(x) @ w), X, W),
}
COMPILED = ("rms, two layers", "unequal parts", "joined bytes")


def lowered(function, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*arrays).as_text()


def assert_as_jax(results, function, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arrays))
    for got, wanted in zip(jax.tree.leaves(results), expected, strict=True):
        assert (got.shape, got.itemsize) == (wanted.shape, wanted.dtype.itemsize)
        np.testing.assert_allclose(got.astype(float), np.asarray(wanted, float), 1e-5, 1e-5)


def imported(text):
    from gemmc.frontend.compile.stablehlo import to_linalg

    module = ir.Module.parse(to_linalg(text), create_context())
    import_linalg(module)
    return module


@pytest.mark.parametrize("name", LAYERS)
def test_the_import_keeps_the_meaning(name):
    module = imported(lowered(*LAYERS[name]))
    assert "linalg" not in str(module)
    assert_as_jax(interpret(module, "main", LAYERS[name][1:]), *LAYERS[name])


@pytest.mark.parametrize(
    "name", [x if x in COMPILED else pytest.param(x, marks=pytest.mark.thorough) for x in LAYERS]
)
def test_the_kernels_give_what_xla_gives(name):
    kernel = gemmc.compile(lowered(*LAYERS[name]))
    assert_as_jax(kernel(*LAYERS[name][1:]), *LAYERS[name])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: (x @ w).argmax(-1), "for an arg-max, take the least index"),
        (lambda x, w: x[x[:, 0].astype(int)] @ w, "it gathers elements"),
        (lambda x, w: (x @ w)[::-1], "it reverses"),
        (lambda x, w: jnp.pad(x @ w, 1), "no kernel pads"),
        (lambda x, w: jnp.repeat(x @ w, 2, 1), "only of constants and smaller tensors"),
        (jax.grad(lambda x, w: (x @ w).sum(), (0, 1)), "only of constants and smaller tensors"),
        (lambda x, w: rms(x) @ w @ V, "pass the data as an argument"),
        (lambda x, w: (x @ w)[:, ::3], "step of 3 does not divide"),
        (lambda x, w: jax.lax.dynamic_slice(x @ w, x[0, :2].astype(int), (2, 2)), "static place"),
        (lambda x, w: (x @ w * 1j).real, "complex numbers"),
    ],
)
def test_what_is_refused_says_why(function, message):
    with pytest.raises(gemmc.Error, match=message):
        imported(lowered(function, X, W))
