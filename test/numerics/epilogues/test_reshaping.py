"""Windows, gates, reductions and quantised results, against NumPy. Sizes end inside a tile."""

import numpy as np
import pytest
from support.guarded import (
    COLUMN_MAJOR,
    Blank,
    Guarded,
    assert_equal,
    by_device,
    small_integers,
    to_numpy,
)
from support.reshapes import SIDES, check, operands

import gemmc

SMALL_TILE = {"tile": (64, 64, 64)}
# One of each layout, and between them each schedule and orientation.
SETTINGS = {
    "wgmma": ("sm_90a", {"tile": (128, 48, 64), "schedule": "pingpong", "cluster": (1, 2)}),
    "mma_swapped": ("sm_80", {**SMALL_TILE, "warps": (2, 2), "swap_ab": True}),
    "wgmma_swapped": ("sm_90a", {**SMALL_TILE, "schedule": "cooperative", "swap_ab": True}),
    "mma": ("sm_80", {"tile": (64, 64, 32), "warps": (1, 4)}),
    "split_k": ("sm_90a", {**SMALL_TILE, "split_k": 2}),
    "chosen": ("sm_90a", {}),
}
settings = pytest.mark.parametrize(
    "setting",
    [
        "wgmma",
        "mma_swapped",
        *(pytest.param(n, marks=pytest.mark.thorough) for n in ("split_k", "chosen")),
    ],
)
F16 = ["f16", "f16"]


def jit(function, setting):
    target, config = SETTINGS[setting]
    return gemmc.jit(function, target=target, config=config, max_sms=4)


def sized():
    return operands(*by_device((136, 104, 72), (520, 424, 200)))


def in_blocks(x, block, padding):
    """With the axes (down, within, across, within)."""
    ends = [(0, -extent % size) for extent, size in zip(x.shape, block, strict=True)]
    x = np.pad(x, ends, constant_values=padding)
    return x.reshape(x.shape[0] // block[0], block[0], -1, block[1])


def assert_all_equal(found, wanted):
    for each, expected in zip(found, wanted, strict=True):
        assert_equal(each, expected)


@settings
def test_windows_gates_and_what_follows_them(setting):
    def windows(a, b, c):
        x = a @ b.T
        pooled = gemmc.pool(x, (2, 2), "max") + c
        gated = (gemmc.relu(x[:, 0::2]) * x[:, 1::2]).astype("i32")
        return pooled, gated, gemmc.pool(x, (8, 4), "mean") - x[5::8, 3::4], pooled[1::2, :]

    a, b = sized()
    x, c = a @ b.T, small_integers(len(a) // 2, len(b) // 2)
    pooled = in_blocks(x, (2, 2), 0).max((1, 3)) + c
    means = in_blocks(x, (8, 4), 0).mean((1, 3))
    assert_all_equal(
        check(jit(windows, setting), a, b, c, types=F16),
        [pooled, x[:, 0::2].clip(0) * x[:, 1::2], means - x[5::8, 3::4], pooled[1::2]],
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("setting", "rows"),
    list(zip(["wgmma_swapped", "mma", "mma_swapped", "chosen"], SIDES, strict=True)),
)
def test_every_window(setting, rows):
    def windows(a, b):
        x = a @ b.T
        return [gemmc.pool(x, (rows, n), "min") + x[rows - 1 :: rows, n // 2 :: n] for n in SIDES]

    a, b = sized()
    x = a @ b.T
    assert_all_equal(
        check(jit(lambda a, b: tuple(windows(a, b)), setting), a, b, types=F16),
        [in_blocks(x, (rows, n), 0).min((1, 3)) + x[rows - 1 :: rows, n // 2 :: n] for n in SIDES],
    )


@settings
def test_padding_enters_no_reduction(setting):
    def statistics(a, b):
        x = a @ b.T
        # Padding would be the largest value of the first, and would add to the second.
        below, above = -1 - abs(x), x + 1
        return below.max(axis=1), above.sum(axis=0), (-below).min(), above.sum(axis=1).max(), x

    a, b = operands(*by_device((133, 101, 24), (517, 419, 200)))
    x = a @ b.T
    assert_all_equal(
        check(jit(statistics, setting), a, b, types=F16),
        [(-1 - abs(x)).max(1), (x + 1).sum(0), (1 + abs(x)).min(), (x + 1).sum(1).max(), x],
    )


@pytest.mark.parametrize("setting", ["wgmma", pytest.param("mma", marks=pytest.mark.thorough)])
def test_a_softmax_spans_all_its_tiles_and_repeats_bit_for_bit(setting, monkeypatch):
    def softmax(a, b):
        x = a @ b.T * 0.1
        powers = gemmc.exp(x - x.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True), gemmc.rsqrt((x * x).mean(axis=1))

    a, b = (x.astype(np.float16) for x in operands(*by_device((9, 104, 24), (261, 2100, 200))))
    function, runs = jit(softmax, setting), []
    for seed in "12":
        monkeypatch.setenv("GEMMC_SIMULATOR_SEED", seed)
        runs.append(function(a, b))
    assert_all_equal(*runs)
    x = a.astype(float) @ b.T * 0.1
    np.testing.assert_allclose(runs[0][0], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-4)
    np.testing.assert_allclose(runs[0][1], (x * x).mean(1) ** -0.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "config", "block"),
    [
        ("sm_90a", {"tile": (128, 128, 64), "schedule": "pingpong"}, (128, 128)),
        ("sm_89", {"tile": (32, 128, 32), "warps": (1, 4)}, (1, 128)),
        ("sm_90a", {**SMALL_TILE, "swap_ab": True}, (1, 32)),
        *(
            pytest.param(target, {}, block, marks=pytest.mark.thorough)
            for target, block in [("sm_80", (1, 32)), ("sm_90a", (1, 128)), ("sm_90a", (1, None))]
        ),
    ],
)
def test_quantised_blocks_have_their_own_scales(target, config, block):
    def quantised(a, b):
        return gemmc.quantize(abs(a @ b.T) + 1, "e4m3", block)

    a, b = (x.astype(np.float16) for x in operands(*by_device((133, 144, 24), (517, 560, 200))))
    values, scales = gemmc.jit(quantised, target=target, config=config, max_sms=2)(a, b)
    x, block = abs(a.astype(float) @ b.T) + 1, (block[0], block[1] or len(b))
    np.testing.assert_allclose(scales, in_blocks(x, block, 0).max((1, 3)) / 448, rtol=1e-6)
    spread = scales.repeat(block[0], 0).repeat(block[1], 1)[: len(a), : len(b)]
    np.testing.assert_allclose(values.astype(float) * spread, x, rtol=2**-4)


@pytest.mark.parametrize(
    ("target", "config"),
    [
        ("sm_90a", {}),
        pytest.param("sm_80", {}, marks=pytest.mark.thorough),
    ],
)
def test_a_gate_of_alternate_columns_is_quantised_in_the_largest_blocks(target, config):
    def gated(a, b):
        x = a @ b.T
        return gemmc.quantize(gemmc.relu(x[:, 0::2]) * x[:, 1::2], "e4m3", (1, 128))

    a, b = (x.astype(np.float16) for x in operands(*by_device((9, 304, 24), (517, 560, 200))))
    values, scales = gemmc.jit(gated, target=target, config=config)(a, b)
    x = a.astype(float) @ b.T
    y = x[:, 0::2].clip(0) * x[:, 1::2]
    np.testing.assert_allclose(scales, in_blocks(abs(y), (1, 128), 0).max((1, 3)) / 448, rtol=1e-6)
    spread = scales.repeat(128, 1)[:, : y.shape[1]]
    assert np.all(abs(values.astype(float) * spread - y) <= abs(y) / 16 + spread / 2**9)


@pytest.mark.parametrize(
    ("dtype", "largest", "target", "block"),
    [
        ("e4m3", 448, "sm_90a", (1, 32)),
        ("e5m2", 57344, "sm_80", (2, 32)),
        ("i8", 127, "sm_80", (1, 32)),
        *(
            pytest.param(dtype, largest, target, block, marks=pytest.mark.thorough)
            for dtype, largest in [("e4m3", 448), ("e5m2", 57344), ("i8", 127)]
            for target, block in [("sm_89", (2, 32)), ("sm_90a", (1, None))]
        ),
    ],
)
def test_a_block_of_zeros_is_quantised_to_zeros_with_the_least_scale(dtype, largest, target, block):
    a, b = np.ones((4, 16), np.float16), np.ones((72, 16), np.float16)
    a[:2] = b[32:64] = 0
    function = gemmc.jit(lambda a, b: gemmc.quantize(a @ b.T, dtype, block), target=target)
    values, scales = function(a, b)
    x = a.astype(float) @ b.T
    np.testing.assert_array_equal(values.astype(float), np.where(x, largest, 0))
    peaks = in_blocks(x, (block[0], block[1] or len(b)), 0).max((1, 3))
    np.testing.assert_allclose(scales, np.where(peaks, peaks / largest, 2.0**-126), rtol=1e-6)


def test_a_reduction_may_use_only_the_products_shape():
    function = gemmc.jit(lambda a, b: (gemmc.iota(a @ b.T, 0).sum(0),), config=SMALL_TILE)
    assert_all_equal(check(function, *operands(70, 72, 8), types=F16), [[sum(range(70))] * 72])


def test_the_next_product_takes_a_quantised_result():
    first = gemmc.jit(lambda a, b: gemmc.quantize(a @ b.T, "i8"), target="sm_80")
    second = gemmc.jit(lambda q, s, w: gemmc.scale(q, s, (1, 128)) @ w.T, target="sm_80")
    a, b, w = (x.astype(np.int8) for x in (*operands(5, 144, 32), small_integers(16, 144)))
    wanted = a.astype(float) @ b.T @ w.T
    assert np.linalg.norm(second(*first(a, b), w) - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("dtype", "target"), [("f64", "sm_80"), ("i8", "sm_90a")])
def test_batches_are_reduced_apart_or_together(dtype, target):
    def reductions(a, b):
        x = a @ b.T
        return x.max(axis=-2), x.sum(axis=0)[:, 1::2], x.sum()

    a, b = operands(70, 40, 32, batch=(3,))
    x, function = a @ b.T, gemmc.jit(reductions, target=target, config={"tile": (64, 32, 32)})
    found = check(function, a, b, types=[dtype] * 2, layout=COLUMN_MAJOR)
    assert_all_equal(found, [x.max(-2), x.sum(0)[:, 1::2], x.sum()])


@settings
def test_reductions_of_groups_leave_out_the_rows_past_the_last(setting):
    def grouped(a, b, ends):
        x = gemmc.matmul(a, b.mT, ends=ends) + 1
        return x.sum(axis=1), x.max(axis=0), x.mean(axis=0)

    a, b = small_integers(150, 24), small_integers(4, 56, 24)
    ends, groups = np.array([3, 3, 70, 128]), np.repeat([0, 2, 3], [3, 67, 58])
    x = np.einsum("mk,mnk->mn", a[:128], b[groups]) + 1
    assert_all_equal(
        check(jit(grouped, setting), a, b, ends, types=[*F16, "i32"]),
        [np.pad(x.sum(1), (0, 22)), x.max(0), x.mean(0)],
    )


def test_a_quantised_result_is_zero_past_the_last_group():
    def grouped(a, b, ends):
        return gemmc.quantize(gemmc.matmul(a, b.mT, ends=ends) * 0 + 7, "e4m3", (1, 32))

    a, b, ends = small_integers(9, 16), small_integers(2, 48, 16), np.array([2, 6])
    values, scales = check(jit(grouped, "mma"), a, b, ends, types=[*F16, "i32"])
    in_group = np.arange(9)[:, None] < 6
    assert_equal(values, np.tile(448 * in_group, 48))
    assert_equal(scales, np.tile(in_group / 64, 2))


@pytest.fixture(scope="module")
def centred():
    def function(a, b, c):
        x = a @ b.T + c
        return x, x - x.max(axis=1, keepdims=True), x.sum(axis=0)

    matrices = [Blank().output((256, 256), dtype) for dtype in (*F16, "f32")]
    return jit(function, "mma").compile(*matrices)


def run_centred(kernel, a, b, c, in_place=None):
    with Guarded() as arrays:
        outs = [arrays.output(c.shape, "f32", values=c) for _ in range(2)]
        given = arrays.input(c, "f32") if in_place is None else outs[in_place]
        outs.append(arrays.output(c.shape[1:], "f32"))
        kernel(arrays.input(a, "f16"), arrays.input(b, "f16"), given, out=tuple(outs))
        return list(map(to_numpy, outs))


def test_a_nan_spoils_only_its_own_row_and_column(centred):
    (a, b), c = operands(9, 70, 8), np.zeros((9, 70))
    c[4, 66] = np.nan
    x = a @ b.T + c
    assert_all_equal(run_centred(centred, a, b, c), [x, x - x.max(1, keepdims=True), x.sum(0)])


def test_a_sum_of_no_rows_is_zero(centred):
    assert_equal(run_centred(centred, *operands(0, 70, 8), np.zeros((0, 70)))[2], np.zeros(70))


def test_a_result_replaces_an_input_only_if_no_later_launch_reads_that(centred):
    (a, b), c = operands(9, 70, 8), small_integers(9, 70)
    x = a @ b.T + c
    assert_equal(run_centred(centred, a, b, c, in_place=1)[1], x - x.max(1, keepdims=True))
    with pytest.raises(gemmc.Error, match=r"out\[0\] overlaps c"):
        run_centred(centred, a, b, c, in_place=0)


def test_pooling_allocates_its_result_and_nothing_of_the_products_size():
    pool = gemmc.jit(lambda a, b, c: gemmc.pool(a @ b.T, (2, 2), "sum") + c)
    a, c = Blank().output((8192, 1024), "i8"), Blank().output((4096, 4096), "i32")
    program = pool.compile(a, a, c).program
    assert [result.shape for result in program.signature.results] == [("m // 2", "n // 2")]
    assert [(v.workspace_bytes, len(v.launches)) for v in program.variants] == [("0", 1)]


@pytest.mark.gpu
def test_pooling_takes_only_its_result_from_the_gpus_allocator():
    torch = pytest.importorskip("torch")
    pool = gemmc.jit(lambda a, b, c: gemmc.pool(a @ b.T, (2, 2), "sum") + c)
    a = torch.ones(4096, 256, dtype=torch.int8, device="cuda")
    c = torch.ones(2048, 2048, dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = pool(a, a, c)
    assert torch.cuda.max_memory_allocated() - before < result.nbytes + 2**20
    assert bool((result == 4 * 256 + 1).all())
