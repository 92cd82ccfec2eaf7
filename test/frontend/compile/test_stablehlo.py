"""What JAX lowers to StableHLO compiles, and gives what XLA gives."""

import re
import sys

import numpy as np
import pytest
from support.tools import ROOT, error_of, run_tool
from support.traced import array

import gemmc
from gemmc.frontend.compile import parsing

jax = pytest.importorskip("jax")
jnp = jax.numpy

X, W, BIAS = array(8, 32), array(16, 32), array(16, dtype=np.float32)
BYTES = [array(rows, 32, dtype=np.int8).view(np.uint8) for rows in (8, 16)]


def product(x, w, dtype="float32"):
    return jnp.matmul(x, w.T, preferred_element_type=dtype)


def layer(x, w, bias):
    return jax.nn.relu(product(x, w) + bias).astype("bfloat16")


def gated(x, w):
    gate, up = jnp.split(jnp.tril(product(x, w)), 2, axis=1)
    return jax.nn.silu(gate) * up


def unsigned(x, w):
    y = product(x, w, "int32")
    return y, y.astype("uint8") >> 1


def check(function, *arrays, as_module=False):
    with jax.default_device(jax.devices("cpu")[0]):
        lowered, expected = jax.jit(function).lower(*arrays), jax.jit(function)(*arrays)
    kernel = gemmc.compile(lowered.compiler_ir() if as_module else lowered.as_text())
    for got, wanted in zip(
        jax.tree.leaves(kernel(*arrays)), jax.tree.leaves(expected), strict=True
    ):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got.astype(float), np.asarray(wanted, float), 1e-5, 1e-5)
    return kernel


def test_a_module_keeps_its_names_and_its_private_functions_fuse():
    kernel = check(layer, array(2, 4, 32), W, BIAS, as_module=True)
    assert [each.name for each in kernel.program.signature.arguments] == ["x", "w", "bias"]
    assert len(kernel.program.variants[0].launches) == 1


def test_unsigned_integers_keep_their_meaning():
    check(unsigned, *BYTES)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda x, w, b: jax.nn.gelu(product(x, w) + b, approximate=False), (X, W, BIAS)),
        (lambda x, w: jax.nn.softmax(product(x, w)), (X, W)),
        (lambda x, w: (product(x, w).mean(1), product(x, w).max(0)), (X, W)),
        (lambda x, w: product(jax.jit(layer)(x, w, 1.0).astype(x.dtype), w.T), (X, W)),
        (lambda x, w, a: product(x, w) * a, (X, W, np.array(3, np.float32))),
        (lambda x, w: jnp.einsum("bmk,bnk->bmn", x, w), (array(2, 8, 8), array(2, 16, 8))),
        (lambda x, w: jnp.einsum("mk,nk->nm", x, w, preferred_element_type="int32"), BYTES),
        (lambda x, w: product(x, w, "uint32"), BYTES),
        (lambda x, w, mask: jnp.where(mask, 1, 2) * product(x, w), (X, W, BIAS > 0)),
        (gated, (X, W)),
    ],
)
def test_other_functions(function, arrays):
    check(function, *arrays)


@pytest.mark.thorough
def test_the_manuals_example():
    page = (ROOT / "docs" / "reference" / "linalg.md").read_text()
    (example,) = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    with jax.default_device(jax.devices("cpu")[0]):
        exec(example, names := {"gemmc": gemmc})
    assert (names["y"] == 64).all()


def test_gemm_opt_takes_it_and_points_at_its_lines():
    text = jax.jit(layer).lower(X, W, BIAS).as_text()
    run = run_tool("gemm-opt", "--convert-linalg-to-gemm", stdin=text)
    assert (run.stdout.count("func.func"), run.stdout.count("gemm.matmul")) == (1, 1), run.stderr
    error = error_of(run_tool("gemm-opt", stdin=text.replace("stablehlo.add", "stablehlo.ad")))
    assert error.startswith("<stdin>:7:") and "'stablehlo.ad' is unknown" in error


def test_an_op_that_has_no_linalg_is_named():
    text = jax.jit(lambda x, w: jnp.sort(product(x, w))).lower(X, W).as_text()
    with pytest.raises(
        gemmc.Error, match=r"<mlir>:\d+:\d+: error: jaxlib cannot turn 'stablehlo.sort'"
    ):
        gemmc.compile(text)


def test_without_jaxlib_the_error_says_what_to_install(monkeypatch):
    source = parsing.decode(jax.jit(product).lower(X, W).as_text(), "model.mlir")
    monkeypatch.setattr(parsing, "run_isolated", lambda job, *_, **__: job())
    monkeypatch.delitem(sys.modules, "gemmc.frontend.compile.stablehlo", raising=False)
    monkeypatch.setitem(sys.modules, "jaxlib.mlir", None)
    with pytest.raises(
        gemmc.Error, match=r"model.mlir:1:1: error: .* pip install --upgrade jaxlib"
    ):
        parsing.parse_module(source)
