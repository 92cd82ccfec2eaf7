"""A fuzzer: random products, groups, gates and configs against NumPy, with tiles for several waves.

Only then do stages, turns and counters pass from tile to tile while all SMs compete for memory.
"""

import random

import numpy as np
import pytest
from hypothesis import strategies as st
from support.busy import assert_repeats
from support.fuzzing.partitions import partitioned
from support.fuzzing.products import layouts, legal_preset
from support.fuzzing.searching import search, shards
from support.guarded import Guarded, assert_equal, by_device, small_integers

import gemmc

# The most rows, columns and K: a large result, few rows, few columns, and a long K.
SHAPES = [(4000, 4000, 900), (100, 30000, 700), (30000, 200, 700), (1800, 1800, 1800)]


@st.composite
def examples(draw, target):
    rng = random.Random(f"{target} {draw(st.integers(0, 2**32))}")
    problem = draw(partitioned(rng))
    config = legal_preset(problem.planned_case, target, rng, **problem.structure)
    most = by_device((150, 150, 200), rng.choice(SHAPES))
    sizes = {axis: rng.randint(n // 2, n) for axis, n in zip("mnk", most, strict=True)}
    sizes["b"] = rng.randint(1, 2 if problem.is_batched else 5)
    # Each gate has operands of the result's size.
    sizes[problem.gate_axis] //= problem.gates
    cuts = [*(rng.choice([0, rng.random(), rng.random()]) for _ in range(sizes["b"] - 1)), 1]
    max_sms = by_device(4, rng.choice([None, None, 16]))
    # The compiler's own choice matters most.
    options = {"config": rng.choice([config, config, {}]), "max_sms": max_sms}
    return problem, options, problem.fitted(sizes), cuts, draw(layouts)


def check(target, example):
    problem, options, sizes, cuts, layout = example

    @gemmc.jit(target=target, **options)
    def function(floor, *operands):
        return gemmc.maximum(problem.traced(iter(operands)), floor)

    with Guarded() as arrays:
        operands, product = problem.filled(arrays, sizes, cuts)
        floor, dtype = 40 * small_integers(*product.shape[-2:]) - 120, problem.case.dtype
        arguments = [arrays.input(floor, dtype, layout), *operands]
        out = function(*arguments, out=arrays.output(product.shape, dtype, layout))
        assert_equal(out, np.maximum(product, floor), dtype)
        assert_repeats(lambda: function(*arguments), function(*arguments), seconds=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize(("target", "shard"), shards(on_gpu=True))
def test_several_waves_agree_with_numpy(target, shard):
    search(examples, check, target, shard)
