"""`jax.vmap` gives what a loop over the batch does, in the same kernels where it can."""

import itertools

import numpy as np
import pytest
from support.fuzzing.layers import random_layer
from support.traced import array

import gemmc

jax = pytest.importorskip("jax")

BATCH = 3


def batch_of(x, axis):
    members = [np.random.default_rng(i).permuted(x.ravel()).reshape(x.shape) for i in range(BATCH)]
    return x if axis is None else np.stack(members, axis)


def check(function, arguments, axes, expected=None):
    """Returns whether the batch went without a loop."""
    arrays = list(map(batch_of, arguments, axes))
    members = (
        [
            x if axis is None else np.asarray(x.take(i, axis))
            for x, axis in zip(arrays, axes, strict=True)
        ]
        for i in range(BATCH)
    )
    wanted = jax.tree.map(
        lambda *x: np.stack(x), *map(expected or function.reference, *zip(*members, strict=True))
    )
    mapped = jax.vmap(function, axes)
    for a, b in zip(jax.tree.leaves(mapped(*arrays)), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(np.asarray(a, float), b.astype(float), strict=True)
    with jax.disable_jit(False):
        return "scan" not in str(jax.make_jaxpr(mapped)(*arrays))


def some_mapped(count):
    return [axes for axes in itertools.product((None, 0), repeat=count) if 0 in axes]


def test_kernels_take_a_batch_along_any_axis():
    layer = gemmc.jit(lambda x, w, bias: gemmc.relu(x @ w.T + bias))
    assert check(layer, [array(16), array(24, 16), array(24)], (1, None, None))
    assert check(layer, [array(8, 16), array(24, 16), array(24)], (None, 2, 0))


def test_groups_run_once_for_each_member():
    experts = gemmc.jit(lambda x, w, ends: gemmc.matmul(x, w.mT, ends=ends))
    ends = np.array([3, 8], np.int32)
    assert not check(experts, [array(8, 16), array(2, 8, 16), ends], (0, None, None))


@pytest.mark.parametrize("lhs", [(8,), (4, 8), pytest.param((2, 4, 8), marks=pytest.mark.thorough)])
@pytest.mark.parametrize("rhs", [(8,), (8, 3), (2, 8, 3)])
def test_products_of_every_rank(evaluated, lhs, rhs):
    product = gemmc.jit(lambda a, b: a @ b)
    for axes in some_mapped(2):
        is_whole = check(product, [array(*lhs), array(*rhs)], axes, np.matmul)
        assert is_whole or max(len(lhs), len(rhs)) > 2


def test_axes_keep_their_meaning_and_a_result_may_lack_the_batch(evaluated):
    @gemmc.jit
    def f(x, w, bias, alpha):
        y = x @ w.T
        z = y * alpha + 2 * bias + gemmc.iota(y, 0)
        return y, z.sum(0), z.max(), z[1:, ::2], gemmc.split(z, 2, axis=0)[1].T

    for axes in [(0, None, None, 0), (None, 0, 0, None), (None, None, 0, None)]:
        is_whole = check(f, [array(4, 8), array(6, 8), array(6), np.array(2, np.float32)], axes)
        assert is_whole or axes[:2] == (None, None)


@pytest.mark.thorough
def test_scaled_and_packed_operands(evaluated):
    @gemmc.jit
    def f(x, q, scales):
        return x @ gemmc.scale(gemmc.unpack(q, "u4"), scales, block=(1, 32)).T

    q = np.random.default_rng(0).integers(0, 256, (8, 32), np.uint8)
    for axes in some_mapped(3):
        is_whole = check(f, [array(4, 64), q, array(8, 2).astype(np.float32)], axes)
        assert is_whole or axes[1] is None


def test_a_batch_of_batches(evaluated):
    x, w = array(2, 4, 8), array(3, 8, 6)
    found = jax.vmap(jax.vmap(gemmc.jit(lambda a, b: (a @ b).sum(0)), (0, None)), (None, 0))(x, w)
    np.testing.assert_array_equal(found, np.einsum("imk,jkn->jin", x, w, dtype=np.float32))


def check_random_layer(seed):
    layer, random = random_layer(seed), np.random.default_rng(seed)
    axes = [0 if random.random() < 0.5 else None for _ in layer.arguments]
    axes[random.integers(len(axes))] = 0

    def in_numpy(*arguments):
        layer.arguments = arguments
        return tuple(layer.expected()[result] for result in layer.results)

    return check(layer.jitted(), layer.arguments, tuple(axes), in_numpy)


@pytest.mark.thorough
def test_random_layers(evaluated):
    assert sum(map(check_random_layer, range(40))) >= 20
