"""Every legal config computes the same product, with or without the optional passes."""

import math
import random

import pytest
from support.guarded import Guarded, Layout, assert_equal, on_gpu, small_integers
from support.pipelines import OPTIONAL, compile_with, passes_without
from support.traced import mlir_of
from support.variants import CHOICES, legal_variants, read_table

import gemmc
from gemmc.runtime import Kernel

RANDOM_VARIANTS_ON_GPU = 6


def pytest_generate_tests(metafunc):
    gpu = metafunc.config.getoption("--gpu")
    if "variant" in metafunc.fixturenames:
        # The simulator takes one row in three.
        rows = enumerate(read_table())
        variants = [pytest.param(v, marks=[pytest.mark.thorough] * (i % 3 > 0)) for i, v in rows]
        if gpu:
            seeds = range(RANDOM_VARIANTS_ON_GPU)
            variants += [next(legal_variants(random.Random(seed))) for seed in seeds]
        metafunc.parametrize("variant", variants, ids=str)


def biased_product(dtype):
    return lambda a, b, per_row, per_column: (a @ b + per_row + per_column).astype(dtype)


def biased_operands(m, n, k):
    return (
        small_integers(m, k, seed=1),
        small_integers(k, n, seed=2),
        small_integers(m, 1, seed=3) * 8,
        small_integers(n, seed=4) / 2,
    )


def runs_of(kernel, footprint):
    """Kernels and sizes with ragged edges, several tiles to a block and pipelines that wrap."""
    rows, columns = footprint
    depth, stages = kernel.config["tile"][2], kernel.config["stages"]
    # One cluster of a persistent kernel takes all the tiles.
    narrowed = Kernel(kernel.program, max_sms=math.prod(kernel.config["cluster"]))
    if not on_gpu():
        return [(narrowed, rows + 5, columns + 3, depth * (stages + 1) - 7)]
    return [
        (kernel, 3, 5, 7),
        (kernel, rows * 2, columns * 3, depth * stages),
        (narrowed, rows * 4 + 5, columns * 4 + 3, depth * (3 * stages + 2) - 7),
        (kernel, min(rows * 19, 2400) - 3, min(columns * 17, 2200) - 5, depth * (stages + 1) + 9),
    ]


def test_variant(variant):
    a_order, b_order = variant.orders.split(",")

    def place(arrays, values):
        a, b, per_row, per_column = values
        return (
            arrays.input(a, variant.operands, Layout(a_order, variant.a_align)),
            arrays.input(b, variant.operands, Layout(b_order, variant.b_align)),
            arrays.input(per_row[:, 0], "f32", Layout(align=variant.out_align))[:, None],
            arrays.input(per_column, variant.operands, Layout(align=variant.out_align)),
        ), arrays.output(
            (len(a), len(per_column)), variant.result, Layout(variant.out_order, variant.out_align)
        )

    function = gemmc.jit(biased_product(variant.result), config=variant.preset)
    arguments, out = place(Guarded(), biased_operands(3, 5, 7))
    compiled = function.compile(*arguments, out=out, target=variant.target)
    assert tuple(compiled.config["tile"]) == variant.preset["tile"]

    for kernel, m, n, k in runs_of(compiled, variant.footprint):
        a, b, per_row, per_column = values = biased_operands(m, n, k)
        with Guarded() as arrays:
            arguments, out = place(arrays, values)
            kernel(*arguments, out=out)
            assert_equal(out, a @ b + per_row + per_column, variant.result)


def test_the_table_holds_every_choice():
    table = read_table()
    assert all(variant.is_legal() for variant in table)
    for name, values in CHOICES.items():
        assert {getattr(variant, name) for variant in table} == set(values)


PATHS = {
    "mma": ("sm_80", {"tile": (64, 32, 32), "warps": (2, 2), "stages": 3}),
    "wgmma": ("sm_90a", {"tile": (64, 32, 32), "schedule": "multistage", "stages": 3}),
    "cooperative": (
        "sm_90a",
        {"tile": (128, 32, 32), "schedule": "cooperative", "cluster": (2, 1), "stages": 3},
    ),
    "pingpong": (
        "sm_90a",
        {"tile": (64, 32, 32), "schedule": "pingpong", "cluster": (1, 1), "stages": 3},
    ),
}
# Each pass, on the paths that it changes.
OMISSIONS = [
    ("mma", "gemm-pipeline-copies"),
    ("mma", "gemm-prefetch-fragments"),
    ("wgmma", "gemm-overlap-mma"),
    ("wgmma", "gemm-pipeline-copies"),
    *(
        (path, name)
        for path in ("cooperative", "pingpong")
        for name in ("gemm-overlap-mma", "gemm-specialize-warps", "persistence")
    ),
]


def check_pipeline(path, passes, between=None):
    def place(arrays, a, b, per_row, per_column):
        vectors = arrays.input(per_row[:, 0], "f32"), arrays.input(per_column, "f32")
        return arrays.input(a, "bf16"), arrays.input(b, "bf16"), *vectors

    a, b, per_row, per_column = place(Guarded(), *biased_operands(3, 5, 7))
    text = mlir_of(biased_product("f32"), a, b, per_row[:, None], per_column)
    kernel = compile_with(passes, text, *PATHS[path], between)

    for m, n, k in [(2500, 1100, 520)] if on_gpu() else [(261, 67, 121)]:
        a, b, per_row, per_column = values = biased_operands(m, n, k)
        with Guarded() as arrays:
            out = kernel(*place(arrays, *values), out=arrays.output((m, n), "f32"))
            assert_equal(out, a @ b + per_row + per_column, "f32")


@pytest.mark.parametrize(("path", "name"), OMISSIONS)
def test_without_one_optional_pass(path, name):
    check_pipeline(path, passes_without([name]))


@pytest.mark.parametrize("path", PATHS)
def test_without_any_optional_pass(path):
    check_pipeline(path, passes_without(OPTIONAL))


@pytest.mark.parametrize("path", PATHS)
def test_with_upstream_cleanup_between_all_passes(path):
    check_pipeline(path, passes_without([]), between="canonicalize,cse")
