"""Grouped products: along M, along K, and as a list of unrelated problems."""

import itertools

import numpy as np
import pytest
from support.arrays.checkpoints import checkpoint
from support.arrays.quantized import as_torch, dequantized, integers, pack, powers_of_two
from support.guarded import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Guarded,
    assert_equal,
    by_device,
    on_gpu,
    small_integers,
    to_numpy,
)

import gemmc

SMALL = {"tile": (64, 32, 64), "stages": 2}
CONFIGS = {
    "hopper": ("sm_90a", SMALL),
    "swapped-cluster": ("sm_90a", SMALL | {"swap_ab": True, "cluster": (1, 2)}),
    "ampere-split": ("sm_80", SMALL | {"split_k": 2}),
}
ON_GPU = {
    "chosen": ("sm_90a", {}),
    "pingpong": ("sm_90a", {"schedule": "pingpong"}),
    "wide": ("sm_90a", {"tile": (128, 256, 64), "cluster": (2, 1), "split_k": 2}),
    "multistage": ("sm_90a", {"schedule": "multistage"}),
    "ada": ("sm_89", {}),
}
each_config = pytest.mark.parametrize(
    ("target", "config"),
    [
        *(pytest.param(*case, id=name) for name, case in CONFIGS.items()),
        *(
            pytest.param(*case, id=name, marks=pytest.mark.thorough)
            for name, case in ON_GPU.items()
        ),
    ],
)


def spans(ends, extent):
    clamped = np.maximum.accumulate(np.clip([0, *ends], 0, extent))
    return [slice(*pair) for pair in itertools.pairwise(clamped)]


def by_rows(ends, m, n, product):
    """`product(group, rows)` gives a group's rows."""
    result = np.zeros((m, n))
    for group, rows in enumerate(spans(ends, m)):
        result[rows] = product(group, rows)
    return result


def experts(x, w, ends, bias):
    return (gemmc.matmul(x, w.mT, ends=ends) + gemmc.per_group(bias, ends)).astype("f16")


def ends_to_try(extent):
    """Uneven and empty groups; a tail; ends that decrease, are negative or pass the extent."""
    cases = [[3, 3, extent - 21, extent], [0, 5, 7, 7], [50, 9, -4, 2**31 - 1]]
    return cases + by_device([], [sorted(integers(0, extent, 77)), [extent]])


@each_config
def test_groups_of_rows(target, config):
    function = gemmc.jit(experts, target=target, config=config)
    m, n, k = by_device((90, 40, 72), (2900, 600, 520))
    for ends in ends_to_try(m):
        x, w, bias = (
            small_integers(m, k),
            small_integers(len(ends), n, k),
            small_integers(len(ends), n),
        )
        with Guarded() as arrays:
            out = arrays.output((m, n), "f16")
            values = zip((x, w, ends, bias), ("bf16", "bf16", "i32", "f32"), strict=True)
            function(*(arrays.input(*each) for each in values), out=out)
        wanted = by_rows(ends, m, n, lambda g, rows, x=x, w=w, b=bias: x[rows] @ w[g].T + b[g])
        assert_equal(out, wanted, "f16")


@pytest.mark.parametrize(("k", "split"), [(0, 1), (8, 1), (584, 1), (584, 3)])
@pytest.mark.parametrize("schedule", ["cooperative", "pingpong"])
def test_ctas_claim_many_more_tiles_than_their_queue_holds(schedule, k, split):
    """The tiles past the last group have no k-tiles, so nothing else holds the producer back."""
    config = SMALL | {"schedule": schedule, "split_k": split}
    function = gemmc.jit(experts, target="sm_90a", config=config, max_sms=by_device(2, None))
    m, n = by_device((400, 72), (9000, 1400))
    ends = [1, 1, m // 5, m // 4, m // 2]
    x, w, bias = small_integers(m, k), small_integers(5, n, k), small_integers(5, n)
    with Guarded() as arrays:
        out = arrays.output((m, n), "f16")
        values = zip((x, w, ends, bias), ("bf16", "bf16", "i32", "f32"), strict=True)
        arguments = [arrays.input(*each) for each in values]
        function(*arguments, out=out)
        assert "atom.relaxed" in function.compile(*arguments).ptx
    assert_equal(out, by_rows(ends, m, n, lambda g, rows: x[rows] @ w[g].T + bias[g]), "f16")


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_groups_of_rows_that_are_contiguous(target):
    m, n, k, ends = 75, 24, 40, [3, 68, 71]
    x, w, bias = small_integers(m, k), small_integers(3, n, k), small_integers(3, n)
    with Guarded() as arrays:
        out = arrays.output((m, n), "f16", COLUMN_MAJOR)
        arguments = arrays.input(x, "f16", COLUMN_MAJOR), arrays.input(w, "f16", COLUMN_MAJOR)
        function = gemmc.jit(experts, target=target, config=SMALL)
        function(*arguments, arrays.input(ends, "i32"), arrays.input(bias, "f32"), out=out)
    assert_equal(out, by_rows(ends, m, n, lambda g, rows: x[rows] @ w[g].T + bias[g]), "f16")


@pytest.mark.parametrize("block", [(1, 128), (16, 64)])
def test_scale_blocks_keep_their_place_in_a_group_that_starts_anywhere(block):
    def function(x, x_scales, w, w_scales, ends):
        x, w = gemmc.scale(x, x_scales, block), gemmc.scale(w, w_scales, (128, 128))
        return gemmc.matmul(x, w.mT, ends=ends)

    (m, n, k), ends = by_device((50, 136, 200), (700, 400, 900)), [5, 27, 48]
    x, w = small_integers(m, k), small_integers(3, n, k)
    x_scales = powers_of_two(-(-m // block[0]), -(-k // block[1]))
    w_scales = powers_of_two(3, -(-n // 128), -(-k // 128))
    with Guarded() as arrays:
        types = ("e4m3", "f32", "e4m3", "f32", "i32")
        values = zip((x, x_scales, w, w_scales, ends), types, strict=True)
        found = gemmc.jit(function)(*(arrays.input(*each) for each in values))
    x, w = dequantized(x, x_scales, block), dequantized(w, w_scales, (128, 128))
    assert_equal(found, by_rows(ends, m, n, lambda g, rows: x[rows] @ w[g].T))


@each_config
def test_gates_may_share_the_matrices_of_the_groups(target, config):
    def function(x, z, w, ends):
        return gemmc.matmul(x, w.mT, ends=ends) - 2 * gemmc.matmul(z, w.mT, ends=ends)

    m, n, k = by_device((75, 24, 72), (900, 600, 520))
    x, z, w = small_integers(m, k), small_integers(m, k, seed=1), small_integers(3, n, k)
    ends = [3, 3, m - 4]
    if "tile" in config:
        config = config | {"tile": (128, 32, 64)}
    with Guarded() as arrays:
        arguments = *(arrays.input(each, "f16") for each in (x, z, w)), arrays.input(ends, "i32")
        found = gemmc.jit(function, target=target, config=config)(*arguments)
    assert_equal(found, by_rows(ends, m, n, lambda g, rows: (x - 2 * z)[rows] @ w[g].T))


def test_stacked_four_bit_experts():
    (tensors, w), x, ends = checkpoint("gptq", (2, 16, 128), 64), small_integers(20, 128), [7, 18]
    if on_gpu():
        tensors = {name: as_torch(tensor, "cuda") for name, tensor in tensors.items()}
    with Guarded() as arrays:
        function = gemmc.jit(lambda x, w, ends: gemmc.matmul(x, w.mT, ends=ends))
        weight = gemmc.load_weight("gptq", **tensors)
        found = function(arrays.input(x, "f16"), weight, arrays.input(ends, "i32"))
    assert_equal(found, by_rows(ends, 20, 16, lambda g, rows: x[rows] @ w[g].T))


def test_rows_past_the_last_group_count_in_no_reduction():
    def function(x, w, ends):
        y = gemmc.matmul(x, w.mT, ends=ends) + 100
        return y.min(axis=0), y.sum(axis=1) + 1

    x, w, ends = small_integers(80, 16), small_integers(3, 24, 16), [66, 66, 70]
    with Guarded() as arrays:
        arguments = arrays.input(x, "f16"), arrays.input(w, "f16"), arrays.input(ends, "i32")
        columns, rows = gemmc.jit(function, config=SMALL)(*arguments)
    y = by_rows(ends, 80, 24, lambda g, rows: x[rows] @ w[g].T + 100)[:70]
    assert_equal(columns, y.min(axis=0))
    assert_equal(rows, [*(y.sum(axis=1) + 1), *[0] * 10])


def test_results_of_every_kind_of_type_are_zero_past_the_last_group():
    types = ("u8", "bool", "e4m3", "i16", "f64")

    def function(x, w, ends):
        y = gemmc.matmul(x, w.mT, ends=ends) + 100
        return tuple(y.astype(dtype) for dtype in types)

    x, w, ends = small_integers(12, 16), small_integers(2, 8, 16), [5, 9]
    with Guarded() as arrays:
        arguments = arrays.input(x, "f16"), arrays.input(w, "f16"), arrays.input(ends, "i32")
        results = gemmc.jit(function, target="sm_80")(*arguments)
    wanted = by_rows(ends, 12, 8, lambda g, rows: x[rows] @ w[g].T + 100)
    for found, dtype in zip(results, types, strict=True):
        assert_equal(found, wanted, dtype)


def test_no_rows_and_no_groups():
    function, arrays = gemmc.jit(experts, config=SMALL), Guarded()
    for m, groups in ((0, 2), (5, 0)):
        shapes = {(m, 16): "f16", (groups, 8, 16): "f16", (groups,): "i32", (groups, 8): "f32"}
        found = function(*(arrays.input(np.zeros(s), dtype) for s, dtype in shapes.items()))
        assert_equal(found, np.zeros((m, 8)), "f16")


def gradients(a, b, ends):
    return gemmc.matmul(a, b, ends=ends)


@each_config
@pytest.mark.parametrize(
    "layouts",
    [
        (COLUMN_MAJOR, ROW_MAJOR),
        pytest.param((ROW_MAJOR, COLUMN_MAJOR), marks=pytest.mark.thorough),
    ],
    ids=["strided", "k-major"],
)
def test_groups_of_k(target, config, layouts):
    function = gemmc.jit(gradients, target=target, config=config)
    m, n, k = by_device((20, 24, 150), (300, 400, 3268))
    for ends in ends_to_try(k) + by_device([], [np.cumsum([162, 0, 2577, 446, 0, 83])]):
        a, b = small_integers(m, k), small_integers(k, n, seed=1)
        # What belongs to no group, or to another, must not leak even as NaN times zero.
        a[:, spans(ends, k)[-1].stop :] = b[spans(ends, k)[-1].stop :] = np.nan
        with Guarded() as arrays:
            out = arrays.output((len(ends), m, n), "f32")
            operands = arrays.input(a, "bf16", layouts[0]), arrays.input(b, "bf16", layouts[1])
            function(*operands, arrays.input(ends, "i32"), out=out)
        assert_equal(out, [a[:, span] @ b[span] for span in spans(ends, k)])


def test_groups_of_k_under_a_split_gate():
    """Swapped, the operand that tells K is a part of its argument."""

    def function(a, b, ends):
        gate, up = gemmc.split(gradients(a, b, ends), 2)
        return gate - up

    a, b, ends = small_integers(16, 40), small_integers(40, 32), [5, 37]
    with Guarded() as arrays:
        arguments = arrays.input(a, "f16"), arrays.input(b, "f16"), arrays.input(ends, "i32")
        found = gemmc.jit(function, target="sm_80", config={"swap_ab": True})(*arguments)
    assert_equal(found, [a[:, span] @ (b[span, :16] - b[span, 16:]) for span in spans(ends, 40)])


@pytest.mark.parametrize("layout", [ROW_MAJOR, COLUMN_MAJOR], ids=["k-major", "strided"])
def test_a_group_of_k_may_end_inside_a_byte_and_a_scale_block(layout):
    def function(a, scales, b, ends):
        a = gemmc.scale(gemmc.unpack(a, "i4"), scales, (1, 64))
        return gemmc.matmul(a, b.T, ends=ends)

    a, b, ends = integers(-8, 8, 16, 192), integers(-99, 99, 8, 192), [1, 37, 38, 151]
    scales = powers_of_two(16, 3)
    with Guarded() as arrays:
        found = gemmc.jit(function, target="sm_80")(
            arrays.input(pack(a), "u8", layout),
            *(arrays.input(*each) for each in ((scales, "f32"), (b, "i8"), (ends, "i32"))),
        )
    a = dequantized(a, scales, (1, 64))
    assert_equal(found, [a[:, span] @ b[:, span].T for span in spans(ends, 192)])


@pytest.mark.parametrize(
    ("layout", "count", "config"),
    [(ROW_MAJOR, 1277, {}), (COLUMN_MAJOR, None, {"swap_ab": True})],
    ids=["k-major", "strided-swapped"],
)
def test_xor_counts_the_bits_of_each_group_of_k(layout, count, config):
    def function(a, b, ends):
        a, b = (gemmc.unpack(x, "b1", count=count) for x in (a, b))
        return gemmc.matmul(a, b.T, ends=ends, op="xor_popc")

    jitted = gemmc.jit(function, target="sm_90a", config=config)
    a, b = integers(0, 2, 11, 1280), integers(0, 2, 9, 1280, seed=1)
    differ = a[:, None] != b
    for ends in ([3, 5, 5, 130, 1157, 1275], [256, 9, 1270, 9999]):
        with Guarded() as arrays:
            operands = (arrays.input(pack(x, 1), "u8", layout) for x in (a, b))
            found = jitted(*operands, arrays.input(ends, "i32"))
        assert_equal(found, [differ[..., span].sum(-1) for span in spans(ends, count or 1280)])


@pytest.mark.parametrize(
    ("target", "config"), [("sm_90a", SMALL | {"cluster": (2, 1)}), ("sm_80", SMALL)]
)
def test_unrelated_problems_share_a_launch(target, config):
    sizes = [(70, 40, 24), (0, 8, 8), (3, 70, 136), (9, 9, 0), (1, 1, 8)]
    sizes += by_device([], [tuple(integers(1, 700, 3, seed=seed)) for seed in range(40)])
    values = [(small_integers(m, k), small_integers(n, k, seed=1), k + 0.5) for m, n, k in sizes]
    function = gemmc.jit(lambda a, b, shift: a @ b.T + shift, target=target, config=config)
    with Guarded() as arrays:
        problems = [(arrays.input(a, "f16"), arrays.input(b, "f16"), s) for a, b, s in values]
        results = function.grouped(problems)
    for found, (a, b, shift) in zip(results, values, strict=True):
        assert_equal(found, a @ b.T + shift)


@pytest.mark.gpu
def test_ends_written_by_the_kernel_before_are_the_ones_used():
    torch = pytest.importorskip("torch")
    x = torch.ones(512, 64, dtype=torch.bfloat16, device="cuda")
    w = (
        torch.arange(1.0, 3.0, device="cuda")
        .bfloat16()
        .view(2, 1, 1)
        .expand(2, 64, 64)
        .contiguous()
    )
    ends, function = torch.tensor([0, 512], dtype=torch.int32).cuda(), gemmc.jit(gradients)
    first_sums = []
    for _ in range(200):
        ends[:1] += 1
        first_sums.append((function(x, w, ends)[:, 0] == 64).sum())
    assert torch.stack(first_sums).tolist() == list(range(1, 201))


@pytest.mark.gpu
def test_groups_lie_past_32_bit_offsets():
    torch = pytest.importorskip("torch")
    memory = torch.empty(2**31 + 128 * 128, dtype=torch.int8, device="cuda")
    w = memory.as_strided((3, 128, 128), (2**30, 128, 1))
    for group in range(3):
        w[group] = group + 1
    x, ends = torch.ones(48, 128, dtype=torch.int8).cuda(), torch.tensor([16, 32, 48]).int().cuda()
    found = to_numpy(gemmc.jit(gradients)(x, w.mT, ends))
    assert_equal(found, np.repeat([128, 256, 384], 16)[:, None].repeat(128, axis=1))


def test_reductions_of_no_rows_read_nothing():
    def function(x, w, ends):
        y = gemmc.matmul(x, w.mT, ends=ends)
        return y.sum(axis=1), y.sum(axis=0)

    with Guarded() as arrays:
        x, w = arrays.input(np.zeros((0, 16)), "f16"), arrays.input(np.ones((2, 8, 16)), "f16")
        rows, columns = gemmc.jit(function, config=SMALL)(x, w, arrays.input([0, 0], "i32"))
    assert rows.shape == (0,)
    assert_equal(columns, np.zeros(8))


def test_another_groups_scales_do_not_reach_a_group_of_k():
    def function(a, scales, b, ends):
        return gemmc.matmul(gemmc.scale(a, scales, (1, 32)), b.T, ends=ends)

    scales = np.tile([np.nan, 2, np.inf, np.nan], (8, 1))
    with Guarded() as arrays:
        a, b = (arrays.input(np.ones((8, 128)), "i8") for _ in range(2))
        arguments = a, arrays.input(scales, "f32"), b, arrays.input([32, 64], "i32")
        found = gemmc.jit(function, config={"tile": (64, 16, 128)})(*arguments)
    assert_equal(found[1], np.full((8, 8), 64))


@pytest.mark.parametrize("count", [128, 131])
def test_more_groups_than_a_warp_lists_at_once(count):
    generator = np.random.default_rng(count)
    x, w = (generator.integers(-4, 5, s).astype(np.float16) for s in ((90, 16), (count, 8, 16)))
    ends = np.repeat(np.int32([-2, 3, 1, 4, 9, 11, 80]), [3, 1, 60, 1, 61, 1, 4])[-count:]
    group = np.searchsorted(np.maximum.accumulate(ends), range(90), side="right")
    expected = np.einsum("mk,mnk->mn", x, np.concatenate([w, 0 * w[:1]])[group])
    found = gemmc.jit(lambda x, w, ends: gemmc.matmul(x, w.mT, ends=ends))(x, w, ends)
    np.testing.assert_array_equal(found, expected)
