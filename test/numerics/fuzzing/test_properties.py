"""Random products, shapes, layouts, configs and epilogues give what NumPy gives."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import strategies as st
from support.fuzzing.epilogues import TYPES, Epilogue, epilogues
from support.fuzzing.partitions import partitioned
from support.fuzzing.products import layouts, legal_preset, products
from support.fuzzing.searching import has_tensor_memory, search, shards
from support.guarded import (
    Blank,
    Guarded,
    Layout,
    assert_equal,
    by_device,
    small_integers,
    to_numpy,
)
from support.products import TUNED_FOR, assert_near
from support.reshapes import check as check_reshaped
from support.reshapes import operands as reshaped_operands
from support.reshapes import reshapings
from support.variants import legal_variants

import gemmc
from gemmc.dialect.hardware.targets import TARGETS

# An input's axes, of which "1" is broadcast. None is a Python number.
MATRIX_INPUTS = ("n", "m1", "mn", "1n", "11", "", None)
BATCHED_INPUTS = ("b1n", "bm1", "bmn", "b11", *MATRIX_INPUTS)


@dataclass(frozen=True)
class Tensor:
    axes: str | None
    dtype: str
    layout: Layout

    def shape(self, sizes):
        return tuple(sizes.get(axis, 1) for axis in self.axes)

    @property
    def vector_order(self):
        return {"m1": "column", "1n": "row"}.get((self.axes or "")[-2:], self.layout.order)

    def blank(self):
        if self.axes is None:
            return self.filled(None, None, None)
        return Blank().output(self.shape(TUNED_FOR), self.dtype, self.layout)

    def filled(self, arrays, sizes, seed):
        if self.axes is None:
            return 3 if self.dtype.startswith("i") else -2.0
        values = small_integers(*self.shape(sizes), seed=seed)
        return arrays.input(values > 0 if self.dtype == "bool" else values, self.dtype, self.layout)


@dataclass(frozen=True)
class Example:
    config: dict
    arguments: tuple[Tensor, ...]
    epilogue: Epilogue
    results: tuple[Tensor, ...]
    sizes: tuple[dict, ...]
    simulator_seed: int


def extents(tile, limit):
    near_tiles = [n * tile + rest for n in (1, 2, 5) for rest in (1, 0, -1, 8)]
    special = [n for n in (*near_tiles, 2, 7, 13, 31, 67, 127, 257, 1021, 1, 0) if n <= limit]
    return st.sampled_from(special) | st.integers(2, limit)


@st.composite
def endings(draw, batch, input_counts):
    """An epilogue, with its inputs and results."""
    kinds = st.sampled_from(BATCHED_INPUTS if batch else MATRIX_INPUTS)
    an_input = st.builds(Tensor, kinds, st.sampled_from(TYPES), layouts)
    inputs = [draw(an_input) for _ in range(draw(st.sampled_from(input_counts)))]
    epilogue = draw(epilogues(len(inputs), rank=len(batch) + 2))
    results = [Tensor(batch + "mn", dtype, draw(layouts)) for _, dtype in epilogue.results]
    return inputs, epilogue, results


@st.composite
def examples(draw, target):
    fixed = {"atom": "tcgen05", "schedule": "cooperative"} if has_tensor_memory(target) else {}
    rng = random.Random(draw(st.integers(0, 2**32)))
    variant = next(legal_variants(rng, target=target, **fixed))
    # Without a preset, the compiler chooses for the sizes.
    config = draw(st.sampled_from([variant.preset] * 4 + [{}, {"swap_ab": True}]))
    batched = draw(st.sampled_from([("", ""), ("", ""), ("b", "b"), ("b", ""), ("", "b")]))
    batch = "b" if any(batched) else ""

    orders, aligns = variant.orders.split(","), (variant.a_align, variant.b_align)
    operands = [
        Tensor(leading + axes, variant.operands, replace(draw(layouts), order=order, align=align))
        for leading, axes, order, align in zip(batched, ("mk", "kn"), orders, aligns, strict=True)
    ]
    inputs, epilogue, results = draw(endings(batch, [2, 1, 3, 0, 4]))

    rows, columns = variant.footprint
    limit = by_device(140, 400) if batch else by_device(270, 1100)
    # One run is sure to have work and to cross a tile's edge along every axis.
    ragged = {"b": 2, "m": min(rows + 3, limit), "n": min(columns + 5, limit)}
    drawn = st.fixed_dictionaries(
        {
            "b": st.sampled_from([2, 3, 1, 0, *by_device([], [7])]),
            "m": extents(rows, limit),
            "n": extents(columns, limit),
            "k": extents(variant.tile_k, by_device(140, 1100)),
        }
    )
    sizes = ragged | {"k": variant.tile_k + 7}, draw(drawn)
    seed = draw(st.integers(0, 2**16))
    return Example(config, (*operands, *inputs), epilogue, tuple(results), sizes, seed)


def check(target, example):
    epilogue = example.epilogue
    function = gemmc.jit(
        lambda a, b, *inputs: epilogue(a @ b, inputs),
        target=target,
        config=example.config,
        # So that a persistent block takes several tiles at these sizes.
        max_sms=4,
    )
    for sizes in example.sizes:
        with Guarded() as arrays, pytest.MonkeyPatch.context() as patch:
            patch.setenv("GEMMC_SIMULATOR_SEED", str(example.simulator_seed))
            arguments = [t.filled(arrays, sizes, seed) for seed, t in enumerate(example.arguments)]
            outs = tuple(arrays.output(t.shape(sizes), t.dtype, t.layout) for t in example.results)
            function(*arguments, out=outs)
            for out, wanted in zip(outs, function.reference(*arguments), strict=True):
                assert_equal(out, to_numpy(wanted))


@st.composite
def format_examples(draw, target):
    case = draw(products())
    config = legal_preset(case, target, random.Random(draw(st.integers(0, 2**32))))
    inputs, *ending = draw(endings("b" * (case.a.batched or case.b.batched), [0, 1, 2]))
    # A compiled kernel takes a vector only if it is contiguous.
    inputs = [replace(t, layout=replace(t.layout, order=t.vector_order)) for t in inputs]
    inputs = [replace(t, axes="b1n", layout=Layout()) if t.axes == "b11" else t for t in inputs]
    limit = by_device(60, 700)
    sizes = {"b": st.sampled_from([2, 1]), "k": extents(128, by_device(300, 1100))}
    sizes |= {"m": extents(16, limit), "n": extents(64, 2 * limit)}
    seed = draw(st.integers(0, 2**16))
    return case, config, (inputs, *ending), draw(st.fixed_dictionaries(sizes)), seed


def check_format(target, example):
    """The product is compared with NumPy's. Where it is exact, the epilogue's results are too."""
    case, config, (inputs, epilogue, results), drawn_sizes, simulator_seed = example
    results = [Tensor(results[0].axes, case.dtype, results[0].layout), *results]

    def function(*arguments):
        product = case.traced(rest := iter(arguments))
        return product, *epilogue(product if case.dtype == "i32" else gemmc.round(product), [*rest])

    jitted = gemmc.jit(function, target=target, config=config, max_sms=4)
    blanks = *case.blank()[0], *(t.blank() for t in inputs)
    kernel = jitted.compile(*blanks, out=tuple(t.blank() for t in results))
    for sizes in [drawn_sizes, *case.sizes_for(kernel)[: by_device(0, 1)]]:
        with Guarded() as arrays, pytest.MonkeyPatch.context() as patch:
            patch.setenv("GEMMC_SIMULATOR_SEED", str(simulator_seed))
            arguments, wanted, slack = case.filled(arrays, sizes)
            arguments += [t.filled(arrays, sizes, seed) for seed, t in enumerate(inputs)]
            outs = tuple(arrays.output(t.shape(sizes), t.dtype, t.layout) for t in results)
            kernel(*arguments, out=outs)
            assert_near(outs[0], wanted, slack, case.dtype)
            for out, evaluated in zip(outs, jitted.reference(*arguments), strict=True):
                assert_equal(*(np.where(slack, 0, to_numpy(x)) for x in (out, evaluated)))


@st.composite
def partition_examples(draw, target):
    rng = random.Random(f"{target} {draw(st.integers(0, 2**32))}")
    problem = draw(partitioned(rng))
    config = legal_preset(problem.planned_case, target, rng, **problem.structure)
    ending = draw(endings("b" * problem.is_batched, [0, 1, 2]))
    # Stream-K cuts only a K of many steps.
    least_k, limit = 600 * (config.get("split_k") == "stream"), by_device(40, 500)
    sizes = {"b": rng.randint(1, 4), "k": least_k + rng.randint(1, by_device(300, 900))}
    sizes |= {"m": rng.randint(2, 2 * limit), "n": rng.randint(2, limit)}
    cuts = [rng.choice([0, 1, rng.random(), rng.random(), rng.random()]) for _ in range(4)]
    return problem, config, ending, problem.fitted(sizes), cuts, rng.randrange(2**16)


def check_partitioned(target, example):
    problem, config, (inputs, epilogue, results), sizes, cuts, simulator_seed = example
    dtype = problem.case.dtype
    results = [Tensor(results[0].axes, dtype, results[0].layout), *results]

    def function(*arguments):
        product = problem.traced(rest := iter(arguments))
        whole = product if dtype == "i32" else gemmc.round(product)
        return product, *epilogue(whole, [*rest]), *problem.windows(product)

    jitted = gemmc.jit(function, target=target, config=config, max_sms=4)
    with Guarded() as arrays, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMMC_SIMULATOR_SEED", str(simulator_seed))
        arguments, _ = problem.filled(arrays, sizes, cuts)
        arguments += [t.filled(arrays, sizes, seed) for seed, t in enumerate(inputs)]
        outs = tuple(arrays.output(t.shape(sizes), t.dtype, t.layout) for t in results)
        references = jitted.reference(*arguments)
        outs += tuple(arrays.output(x.shape, dtype) for x in references[len(outs) :])
        jitted(*arguments, out=outs)
        for out, wanted in zip(outs, references, strict=True):
            assert_equal(out, to_numpy(wanted))


@st.composite
def reshaping_examples(draw, target):
    """The blocks that `reshapings` draws divide any of these tiles, or span several."""
    batch = draw(st.sampled_from([(), (), (2,)]))
    schedules = ["multistage", *["pingpong", "cooperative"] * TARGETS[target].has_register_trading]
    config = {
        "tile": (*draw(st.sampled_from([(64, 64), *by_device([], [(128, 64), (64, 128)])])), 64),
        "schedule": draw(st.sampled_from(schedules)),
        "swap_ab": draw(st.booleans()),
        "split_k": draw(st.sampled_from([1, 1, 2, "stream"])),
    }
    if has_tensor_memory(target):
        cluster = draw(st.sampled_from([(1, 1), (2, 1)]))
        config |= {"tile": (128, 64, 64), "schedule": "cooperative", "cluster": cluster}
    sizes = [8 * draw(st.integers(1, by_device(12, 90))) for _ in "mnk"]
    dtype = draw(st.sampled_from(["f16", "i8", "bf16"]))
    return draw(reshapings(len(batch) + 2)), config, (*sizes, batch), dtype, draw(layouts)


def check_reshaping(target, example):
    reshaping, config, sizes, dtype, layout = example
    function = gemmc.jit(lambda a, b: reshaping(a @ b.T), target=target, config=config, max_sms=4)
    check_reshaped(function, *reshaped_operands(*sizes), types=[dtype] * 2, layout=layout)


@st.composite
def grouped_reshaping_examples(draw, target):
    _, config, (*sizes, _), *rest = draw(reshaping_examples(target))
    config |= {"split_k": draw(st.sampled_from([1, 1, 3]))}
    rng = random.Random(f"{target} {draw(st.integers(0, 2**32))}")
    ends = sorted(rng.randint(0, sizes[0] + 2) for _ in range(rng.randint(1, 5)))
    return draw(reshapings(2)), config, sizes, ends, *rest


def check_grouped_reshaping(target, example):
    reshaping, config, (m, n, k), ends, dtype, layout = example

    def function(x, w, ends, bias):
        return reshaping(gemmc.matmul(x, w.mT, ends=ends) + gemmc.per_group(bias, ends))

    jitted = gemmc.jit(function, target=target, config=config, max_sms=4)
    x, w = small_integers(m, k), small_integers(len(ends), n, k, seed=1)
    values, types = (x, w, ends, small_integers(len(ends), n)), [dtype, dtype, "i32", "i32"]
    check_reshaped(jitted, *values, types=types, layout=layout)


def pytest_generate_tests(metafunc):
    # This one's example takes over half a minute to simulate.
    slow = test_splits_groups_and_gates_agree_with_the_evaluator, "sm_100a"
    cases = [
        pytest.param(
            target, shard, marks=[pytest.mark.thorough] * ((metafunc.function, target) == slow)
        )
        for target, shard in shards(metafunc.config.getoption("--gpu"))
    ]
    metafunc.parametrize(("target", "shard"), cases)


def test_kernels_agree_with_the_evaluator(target, shard):
    search(examples, check, target, shard)


def test_every_format_and_scaling_agrees_with_numpy_and_the_evaluator(target, shard):
    search(format_examples, check_format, target, shard)


def test_splits_groups_and_gates_agree_with_the_evaluator(target, shard):
    search(partition_examples, check_partitioned, target, shard)


def test_windows_and_reductions_agree_with_the_evaluator(target, shard):
    search(reshaping_examples, check_reshaping, target, shard)


def test_windows_over_groups_agree_with_the_evaluator(target, shard):
    search(grouped_reshaping_examples, check_grouped_reshaping, target, shard)
