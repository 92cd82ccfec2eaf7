"""Kernels without a product, in each of their layouts, against NumPy."""

import numpy as np
import pytest
from support.fuzzing.layers import GEMMC, NUMPY
from support.guarded import by_device
from support.traced import array, widened

import gemmc
from gemmc.frontend.specialize.sequence import kernels_of

# The work, the array's shape and type, and the launches that it takes.
SWEEPS = {
    "flat": (lambda np, x: x * 2 + np.iota(x, -1), (5, 1100), np.float16, 1),
    "odd pitch": (lambda np, x: x + 1, (19, 37), np.float16, 1),
    "bytes": (lambda np, x: np.cast(x + 1, "i8"), (70, 48), np.int8, 1),
    "vector": (lambda np, x: x - x.max(), (300,), np.float32, 1),
    "narrow rows": (lambda np, x: x - x.min(-1, keepdims=True), (2, 70, 24), np.float64, 1),
    "rows of several warps": (lambda np, x: x - x.sum(-1, keepdims=True), (3, 2056), np.float16, 1),
    "the longest rows": (lambda np, x: x.max(-1), (2, 16384), np.float16, 1),
    "longer rows": (lambda np, x: x - x.sum(-1, keepdims=True), (1, 16392), np.float16, 3),
    "columns": (lambda np, x: x - x.max(-2, keepdims=True), (140, 40), np.float64, 3),
    "batches": (lambda np, x: x - x.max(0, keepdims=True), (3, 5, 8), np.float32, 3),
    "transposed": (lambda np, x: np.cast(np.mT(x), "i8"), (136, 48), np.int8, 1),
    "windows": (lambda np, x: np.pool(x, (2, 4), "max") + x[1::2, ::4], (36, 136), np.float16, 1),
    "halves": (lambda np, x: np.split(x, 2, -1)[0] * np.split(x, 2, -1)[1], (3, 44), np.float16, 1),
}


def sweep_alone(work, x, target):
    """A function needs a product, so this has one beside the sweep, and leaves it uncompiled."""
    f = gemmc.jit(lambda x, w: (work(GEMMC, x), w @ w), target=target)
    (sweep,) = (each for each in kernels_of(f.specialize(x, array(8, 8))) if each.problem.is_sweep)
    return f._kernels.get(sweep, target, f._kernels.planned(sweep, target))


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep(name):
    work, shape, dtype, launches = SWEEPS[name]
    target = ("sm_90a", "sm_80")[list(SWEEPS).index(name) % 2]
    x = array(*shape, dtype=dtype)
    kernel = sweep_alone(work, x, target)
    assert len(kernel.program.variants[0].launches) == launches
    more = array(*shape[:-2], *(by_device(1, 40) * n for n in shape[-2:-1]), shape[-1], dtype=dtype)
    np.testing.assert_array_equal(widened(kernel(more)), work(NUMPY, widened(more)))


def test_a_column_major_array_is_swept_along_its_columns():
    x = array(24, 200).T
    kernel = sweep_alone(lambda np, x: np.mT(x + 1), x, "sm_80")
    assert kernel.config["tile"][:2] == (256, 16)
    np.testing.assert_array_equal(kernel(x), widened(x).T + 1)


def test_aligned_rows_move_16_bytes_at_a_time():
    kernel = sweep_alone(lambda np, x: np.cast(x * 2, "f16"), array(4, 1024), "sm_90a")
    assert kernel.ptx.count("ld.global.v4.b32") == kernel.ptx.count("st.global.v4.b32") == 2


def test_the_totals_of_empty_rows_are_stored():
    kernel = sweep_alone(lambda np, x: x.sum(-1) + 1, array(3, 0), "sm_80")
    np.testing.assert_array_equal(kernel(array(3, 0)), np.ones(3))
