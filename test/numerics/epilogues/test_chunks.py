"""Reductions whose tiles have more partial results than the workspace holds."""

from dataclasses import replace

import numpy as np
import pytest
from support.guarded import Blank, Guarded, assert_equal, by_device, small_integers, to_numpy
from support.reshapes import dtype_name, operands

import gemmc
from gemmc.runtime import Kernel
from gemmc.runtime.call.variants import CompiledVariant
from gemmc.runtime.format.description import Definition
from gemmc.runtime.format.expressions import Expressions

LIMIT = 64 << 20
SMALL = {"tile": (32, 32, 32), "warps": (2, 1)}
SETTINGS = {
    "mma": ("sm_80", SMALL),
    "pairs": ("sm_90a", {"tile": (64, 16, 64), "schedule": "pingpong", "cluster": (1, 2)}),
    "swapped_split": ("sm_80", {**SMALL, "swap_ab": True, "split_k": 2}),
    "two_accumulators": ("sm_90a", {"tile": (256, 16, 64), "cluster": (2, 1)}),
}
SUMS_PLUS_BATCHES = """
!half = tensor<?x?xf16>
!matrix = tensor<?x?xf32>
!batch = tensor<?x?x?xf32>
func.func @f(%a: !half, %b: !half, %c: !batch) -> !batch {
  %x = "gemm.matmul"(%a, %b) : (!half, !half) -> !matrix
  %sums = "gemm.reduce"(%x) {kind = "sum", block = array<i64: 1, -1>} : (!matrix) -> tensor<?xf32>
  %each = "gemm.broadcast"(%x, %c) {dims = array<i64: 1, 2>} : (!matrix, !batch) -> !batch
  %wide = "gemm.broadcast"(%sums, %each) {dims = array<i64: 1>} : (tensor<?xf32>, !batch) -> !batch
  %y = arith.addf %wide, %c : !batch
  return %y : !batch
}"""


def with_limit(kernel, limit):
    """The same code. Its chunks are as narrow as they can be if `limit` is 0."""
    variant = kernel.program.variants[0]
    first, *others = variant.definitions
    assert first.name == "limit_bytes"
    variant = replace(variant, definitions=(Definition(first.name, str(limit)), *others))
    return Kernel(replace(kernel.program, variants=(variant,)))


@pytest.fixture
def launches(monkeypatch):
    """How many each call has issued."""
    counts, bind = [], CompiledVariant.bind

    def counted(*arguments):
        counts.append(len(bound := list(bind(*arguments))))
        return bound

    monkeypatch.setattr(CompiledVariant, "bind", counted)
    return counts


def check_in_chunks(function, setting, values, types, launches, limit=0):
    target, config = SETTINGS[setting]
    jitted = gemmc.jit(function, target=target, config=config)
    with Guarded() as arrays:
        arguments = [arrays.input(x, dtype) for x, dtype in zip(values, types, strict=True)]
        wanted = [to_numpy(x) for x in jitted.reference(*arguments)]
        outs = tuple(arrays.output(x.shape, dtype_name(x)) for x in wanted)
        kernel = jitted.compile(*arguments, out=outs)
        with_limit(kernel, limit)(*arguments, out=outs)
        for out, expected in zip(outs, wanted, strict=True):
            assert_equal(out, expected)
    assert launches[-1] > len(kernel.program.variants[0].launches)


@pytest.mark.parametrize(
    "setting",
    [
        "pairs",
        "swapped_split",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("mma", "two_accumulators")),
    ],
)
def test_rows_columns_and_all_of_it_share_their_slots(setting, launches):
    def statistics(a, b):
        x = a @ b.T
        return x, (x + 1).sum(axis=1), (-1 - abs(x)).max(axis=0), x.sum(), x.min(axis=1).sum()

    rows = by_device(600 if setting == "two_accumulators" else 70, 1100)
    values = operands(rows, by_device(72, 424), 72)
    check_in_chunks(statistics, setting, values, ["f16"] * 2, launches)


@pytest.mark.parametrize("limit", [0, 700])
def test_totals_are_spread_back_over_every_chunk(limit, launches):
    def centred(a, b):
        x = a @ b.T
        gaps = x - x.max(axis=1, keepdims=True)
        return (gaps - gaps.sum(axis=1, keepdims=True),)

    check_in_chunks(centred, "mma", operands(33, 168, 32), ["i8"] * 2, launches, limit)


def test_a_block_that_spans_tiles_counts_once(launches):
    def scales(a, b):
        square, tall = (gemmc.quantize(a @ b.T, "i8", (128, n), max=64)[1] for n in (128, None))
        return square.sum(axis=0), square.sum(axis=1), tall

    check_in_chunks(scales, "mma", operands(136, 168, 16), ["f16"] * 2, launches)


def test_batches_share_slots(launches):
    def batched(a, b):
        x = a @ b.T
        return x.sum(axis=0), x.max(axis=(0, 2))

    check_in_chunks(batched, "mma", operands(9, 40, 16, batch=(3,)), ["f64"] * 2, launches)


def test_a_product_that_is_computed_for_each_batch_counts_once():
    kernel = gemmc.compile(SUMS_PLUS_BATCHES, target="sm_80", config=SMALL)
    (a, b), c = operands(9, 72, 16), small_integers(3, 9, 72)
    found = with_limit(kernel, 0)(a.astype("f2"), b.T.astype("f2", order="C"), c.astype("f4"))
    assert_equal(found, (a @ b.T).sum(1, keepdims=True) + c)


def test_a_reduction_of_a_shape_alone_counts_each_row_once(launches):
    def rows(a, b):
        return (gemmc.iota((a @ b.T).sum(axis=1), 0).sum(),)

    check_in_chunks(rows, "mma", operands(70, 72, 8), ["f16"] * 2, launches)


@pytest.mark.parametrize("setting", ["mma", pytest.param("pairs", marks=pytest.mark.thorough)])
def test_groups_go_through_chunks(setting, launches):
    def grouped(a, b, ends):
        x = gemmc.matmul(a, b.mT, ends=ends) + 1
        return x.sum(axis=1), x.max(axis=0), x.mean(axis=0)

    values = small_integers(75, 24), small_integers(4, 40, 24), np.array([3, 3, 40, 64])
    check_in_chunks(grouped, setting, values, ["f16", "f16", "i32"], launches)


def normalised(a, b):
    x = a @ b.T
    return (x - x.max(axis=1, keepdims=True)).astype("bf16"), x.sum(axis=0), x.sum()


@pytest.fixture(scope="module")
def variant():
    matrix = Blank().output((4096, 4096), "bf16")
    config = {"tile": (128, 128, 64), "cluster": (1, 2), "swap_ab": False, "split_k": 1}
    kernel = gemmc.jit(normalised, target="sm_90a", config=config).compile(matrix, matrix)
    return kernel.program.variants[0]


def evaluated(variant, m, n):
    """Whether the totals fit, the workspace's bytes, and the product's repeats."""
    values = {"arg0_size0": m, "arg1_size0": n}
    for definition in variant.definitions:
        (values[definition.name],) = Expressions([definition.value], values)(values)
    (guard,) = (each.condition for each in variant.guard if "64 MB" in each.message)
    texts = [guard, variant.workspace_bytes, variant.launches[0].repeats]
    return Expressions(texts, values)(values)


def test_a_size_that_fits_is_one_chunk(variant):
    for m, n in [(0, 0), (1, 1), (4096, 4096), (16384, 63000), (0, 2**20)]:
        fits, size, repeats = evaluated(variant, m, n)
        assert (fits, repeats) == (True, 1) and size <= LIMIT


def test_any_other_keeps_to_the_limit_in_chunks(variant):
    sizes = np.exp(np.random.default_rng(0).uniform(10.6, 14.8, (200, 2))).astype(int).tolist()
    for m, n in sizes:
        fits, size, repeats = evaluated(variant, m, n)
        assert fits and size <= LIMIT and repeats > 1
        assert m * n / repeats > 2**26 or max(m, n) > 2**17


def test_only_totals_that_do_not_fit_are_refused(variant):
    assert evaluated(variant, 5_000_000, 2**19)[0]
    assert not evaluated(variant, 6_000_000, 2**19)[0]


def test_batch_invariant_refuses_a_size_that_needs_chunks():
    config = {**SMALL, "swap_ab": False}
    options = {"target": "sm_80", "config": config, "batch_invariant": True}
    function = gemmc.jit(lambda a, b: (a @ b.T).sum(axis=1), **options)
    a, b = np.ones((4100, 2), np.float16), np.ones((2**17, 2), np.float16)
    assert_equal(function(a[:3], b[:40]), np.full(3, 80))
    with pytest.raises(gemmc.Error, match="as batch_invariant needs; call it on fewer rows"):
        function(a, b)


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_build_of_pytorch")
def test_partial_results_far_past_the_limit_also_in_a_graph():
    import torch

    @gemmc.jit
    def statistics(a, b):
        x = a @ b.T
        return x.sum(axis=0), (x - x.max(axis=1, keepdims=True)).sum(axis=1)

    generator = torch.Generator("cuda").manual_seed(0)
    a, b = (
        torch.randint(-2, 3, (rows, 16), generator=generator, device="cuda").half()
        for rows in (70_001, 131_000)
    )
    statistics(a, b)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    columns, rows = statistics(a, b)
    assert torch.cuda.max_memory_allocated() - before <= LIMIT + 4 * 2**20

    # Every sum is a whole number below 2^24, and so exact.
    wide_a, wide_b = a.double(), b.double()
    tops = torch.cat([(part @ b.T).max(dim=1).values for part in a.split(2048)]).double()
    assert torch.equal(columns.double(), wide_b @ wide_a.sum(0))
    assert torch.equal(rows.double(), wide_a @ wide_b.sum(0) - len(b) * tops)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = statistics(a, b)
    for _ in range(2):
        graph.replay()
        assert torch.equal(replayed[0], columns) and torch.equal(replayed[1], rows)
