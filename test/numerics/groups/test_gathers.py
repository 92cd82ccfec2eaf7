"""`x[index]` in operands, scales, epilogues and sweeps, against NumPy."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from support import gathers
from support.arrays.quantized import E2M1, dequantized, integers, pack, powers_of_two
from support.gathers import take
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.frontend.specialize import savings
from gemmc.frontend.specialize.sequence import kernels_of

TARGETS = ("sm_80", "sm_90a", "sm_100a", "sm_120a")
# The rows to pick from, and the product's sizes.
S, M, N, K = 11, 20, 24, 80
ENDS = np.array([M // 4, M // 4, M - 3], np.int32)
picks = partial(gathers.picks, among=S)


def spans(ends):
    return list(map(slice, [0, *ends], ends))


def grouped(x, w, ends):
    y = np.zeros((len(x), w.shape[1]))
    for rows, matrix in zip(spans(ends), w, strict=True):
        y[rows] = x[rows] @ matrix.T
    return y


def fp8(*shape, seed=0):
    return array(*shape, dtype=float8_e4m3fn, seed=seed)


def before_nans(rows, length):
    """Its rows are aligned, and whatever reads past their end spoils the result."""
    whole = array(rows, K)
    whole[:, length:] = np.nan
    return whole[:, :length]


def halves_of(y):
    return gemmc.split(y, 2)[0] * gemmc.split(y, 2)[1]


# The function, its meaning, its arguments and its kernels.
CASES = {
    "rows": (
        lambda x, i, w: x[i] @ w.T,
        lambda x, i, w: take(x, i) @ w.T,
        lambda: (array(S, K), picks(M), array(N, K)),
        1,
    ),
    "rows that end inside a copy": (
        lambda x, i, w: x[i] @ w.T,
        lambda x, i, w: take(x, i) @ w.T,
        lambda: (before_nans(S, K - 3), picks(M), before_nans(N, K - 3)),
        1,
    ),
    "rows of groups": (
        lambda x, i, w, e: halves_of(gemmc.matmul(x[i], w.mT, ends=e)),
        lambda x, i, w, e: np.multiply(*np.split(grouped(take(x, i), w, e), 2, -1)),
        lambda: (array(S, K), picks(M, dtype=np.int64), array(3, 2 * N, K), ENDS),
        1,
    ),
    "groups along K": (
        lambda dy, x, i, e: gemmc.matmul(dy.T, x[i], ends=e),
        lambda dy, x, i, e: np.stack([dy[k].T @ take(x, i)[k] for k in spans(e)]),
        lambda: (array(M, N), array(S, K), picks(M), ENDS),
        1,
    ),
    "blockwise fp8": (
        lambda x, s, i, w: gemmc.scale(x, s, (1, 128))[i] @ w.T,
        lambda x, s, i, w: take(dequantized(x, s, (1, 128)), i) @ w.T,
        lambda: (fp8(S, 256), powers_of_two(S, 2), picks(M), fp8(N, 256)),
        1,
    ),
    "mxfp8": (
        lambda x, s, i, w, t: gemmc.scale(x[i], s[i], (1, 32)) @ gemmc.scale(w, t, (1, 32)).T,
        lambda x, s, i, w, t: take(dequantized(x, s, (1, 32)), i) @ dequantized(w, t, (1, 32)).T,
        lambda: (
            *(fp8(S, 128), powers_of_two(S, 4, dtype=float8_e8m0fnu), picks(M)),
            *(fp8(N, 128), powers_of_two(N, 4, dtype=float8_e8m0fnu)),
        ),
        1,
    ),
    "columns of the result": (
        lambda x, w, b, i: x @ w[i].T + b[i],
        lambda x, w, b, i: x @ take(w, i).T + take(b, i),
        lambda: (array(M, K), array(S, K), array(S), picks(N)),
        1,
    ),
    "within rows": (
        lambda x, i, w: x[:, i] @ w.T,
        lambda x, i, w: take(x, i, 1) @ w.T,
        lambda: (array(M, S), picks(K), array(N, K)),
        1,
    ),
    "column-major": (
        lambda x, i, w: x[i] @ w.T,
        lambda x, i, w: take(x, i) @ w.T,
        lambda: (array(K, S, dtype=np.float32).T, picks(M), array(N, K, dtype=np.float32)),
        1,
    ),
    "both along K": (
        lambda x, w, i, j: x[i].T @ w[j],
        lambda x, w, i, j: take(x, i).T @ take(w, j),
        lambda: (array(S, 16), array(7, N), picks(K), picks(K, among=7)[::-1]),
        1,
    ),
    "matrices": (
        lambda x, w, i: x @ w[i].mT,
        lambda x, w, i: x @ take(w, i).mT,
        lambda: (array(3, 4, K), array(2, N, K), picks(3, among=2)),
        1,
    ),
    "an embedding": (
        lambda x, i, w: x[i] @ w.T,
        lambda x, i, w: take(x, i) @ w.T,
        lambda: (array(S, K), picks(2, M // 2), array(N, K)),
        1,
    ),
    "an embedding for each matrix": (
        lambda x, i, w: x[i] @ w.mT,
        lambda x, i, w: take(x, i) @ w.mT,
        lambda: (array(S, K), picks(M // 2, 2).T, array(2, N, K)),
        1,
    ),
    "a split of the rows": (
        lambda x, i, w: halves_of((x[i] @ w.T).T),
        lambda x, i, w: np.multiply(*np.split(w @ take(x, i).T, 2, -1)),
        lambda: (array(S, K), picks(M + 2), array(N, K)),
        1,
    ),
    "packed rows": (
        lambda q, s, i, x: x @ gemmc.scale(gemmc.unpack(q, "e2m1"), s, (1, 32))[i].T,
        lambda q, s, i, x: x @ take(dequantized(E2M1[integers(0, 16, S, 64)], s, (1, 32)), i).T,
        lambda: (pack(integers(0, 16, S, 64)), powers_of_two(S, 2), picks(N), array(M, 64)),
        1,
    ),
    "an epilogue's inputs": (
        lambda x, w, r, p, i: (x @ w.T + r[i]) * p[i, None],
        lambda x, w, r, p, i: (x @ w.T + take(r, i)) * take(p, i)[:, None],
        lambda: (array(M, K), array(N + 1, K), array(S, N + 8)[:, : N + 1], array(S), picks(M)),
        1,
    ),
    "a computed index and source": (
        lambda x, i, w: (x + x)[i // 2] @ w.T,
        lambda x, i, w: take(x + x, i // 2) @ w.T,
        lambda: (array(S, K, dtype=np.float32), picks(M), array(N, K, dtype=np.float32)),
        3,
    ),
    "a product's rows": (
        lambda x, w, i: (x @ w.T)[i],
        lambda x, w, i: take(x @ w.T, i),
        lambda: (array(S, K), array(N, K), picks(M)),
        2,
    ),
    "a weighted combine": (
        lambda x, w, i, p: ((x @ w.T)[i] * p[..., None]).sum(1),
        lambda x, w, i, p: (take(x @ w.T, i) * p[..., None]).sum(1),
        lambda: (array(S, K), array(N, K), picks(5, 6), array(5, 6, dtype=np.float32)),
        2,
    ),
    "a long combine": (
        lambda x, w, i: (x @ w.T)[i].max(1),
        lambda x, w, i: take(x @ w.T, i).max(1),
        lambda: (array(S, K), array(N, K), picks(2, 17)),
        2,
    ),
}
# The paths of an operand's copy differ most between targets. The other cases take turns.
ON_EVERY_TARGET = ("rows that end inside a copy", "rows of groups", "groups along K", "mxfp8")


def on_targets():
    for number, name in enumerate(CASES):
        for target in TARGETS:
            is_quick = name in ON_EVERY_TARGET or target == TARGETS[number % 2]
            yield pytest.param(name, target, marks=[] if is_quick else [pytest.mark.thorough])


def check(name, **options):
    function, meaning, arguments, kernels = CASES[name]
    jitted, arrays = gemmc.jit(function, **options), arguments()
    expected = meaning(*map(widened, arrays))
    np.testing.assert_allclose(jitted.reference(*arrays), expected, rtol=1e-6)
    np.testing.assert_allclose(jitted(*arrays), expected, rtol=1e-6)
    assert len(kernels_of(jitted.specialize(*arrays))) == kernels


@pytest.mark.parametrize(("name", "target"), list(on_targets()))
def test_a_gather(name, target):
    check(name, target=target)


@pytest.mark.parametrize(
    "config",
    [
        {"schedule": "multistage", "swap_ab": False},
        {"schedule": "pingpong", "swap_ab": False, "split_k": 2},
        # Too many rows for each thread to keep, so it looks them up as it copies.
        pytest.param({"tile": (256, 16, 128), "warps": (8, 1)}, marks=pytest.mark.thorough),
        pytest.param({"split_k": "stream"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_gathered_rows_under_a_preset(config):
    check("rows", target="sm_90a", config=config)


@gemmc.jit(target="sm_90a")
def layer(x, up, down, token, ends, p, place):
    gate, value = gemmc.split(gemmc.matmul(x[token], up.mT, ends=ends), 2)
    y = gemmc.matmul((gemmc.silu(gate) * value).astype("bf16"), down.mT, ends=ends)
    return (y * p[:, None])[place].sum(1).astype("bf16")


def test_a_layer_of_experts_is_two_products_and_a_sweep_of_one_launch():
    x, up, down = (array(*s, dtype=bfloat16) for s in [(S, K), (3, 2 * N, K), (3, K, N)])
    token, p, place = picks(M), array(M, dtype=np.float32), picks(S, 2, among=M)
    arguments = x, up, down, token, ENDS, p, place
    gate, value = np.split(grouped(take(widened(x), token), widened(up), ENDS), 2, -1)
    y = grouped(gate * (1 + np.tanh(gate / 2)) / 2 * value, widened(down), ENDS)
    expected = take(y * p[:, None], place).sum(1)
    error = np.linalg.norm(widened(layer(*arguments)) - expected) / np.linalg.norm(expected)
    assert error < 2**-7

    (variant,) = layer.compile(*arguments).program.variants
    first, _, combine = variant.modules
    # Each product has a launch ahead of it, which lists the groups.
    assert len(variant.launches) == 5 and combine.config["atom"] == "column_sweep"
    assert "cp.async.cg" in first.ptx and "cp.async.bulk.tensor.3d.shared" in first.ptx
    assert "ld.global.v4" in combine.ptx


def test_a_combine_holds_no_more_rows_than_the_next_power_of_two():
    f = gemmc.jit(lambda x, w, place: (x @ w.T)[place].sum(1))
    x, w = array(M, K), array(N, K)
    for top, height in [(2, 2), (3, 4), (4, 4), (6, 8), (1, 2), (9, 16), (2, 2), (5, 8), (0, 2)]:
        place = picks(S, top, among=M)
        expected = take(widened(x) @ widened(w).T, place).sum(1)
        np.testing.assert_array_equal(f(x, w, place), expected)
        if top > 1:
            (variant,) = f.compile(x, w, place).program.variants
            assert variant.modules[-1].config["tile"][0] == height


def test_one_kernel_takes_any_number_of_rows_to_pick_from():
    kernel = gemmc.jit(CASES["rows"][0]).compile(array(S, K), picks(M), w := array(N, K))
    assert kernel.program.signature.arguments[0].shape == ("rows0", "k")
    for rows, count in [(0, M), (1, M), (3 * S, 1), (S, 0)]:
        x, index = array(rows, K), picks(count, among=rows)
        np.testing.assert_array_equal(kernel(x, index, w), take(widened(x), index) @ widened(w).T)


def test_a_result_cannot_replace_an_array_that_is_gathered():
    f = gemmc.jit(lambda x, w, r, index: x @ w.T + r + r[index])
    r = array(M, N, dtype=np.float32)
    with pytest.raises(gemmc.Error, match="overlap"):
        f(array(M, K), array(N, K), r, picks(M, among=M), out=r)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, q, i: x[i > 0] @ x.T, "a mask would make the size depend on the data"),
        (lambda x, q, i: x[i * 0.5] @ x.T, r'found f32 of rank 1; cast it with .astype\("i32"\)'),
        (lambda x, q, i: x[i.sum()] @ x.T, "for one line, pass an array of one index"),
        (lambda x, q, i: x[i, i] @ x.T, "takes one array of indices"),
        (lambda x, q, i: x[ENDS] @ x.T, "pass the array as an argument"),
        (lambda x, q, i: gemmc.scale(x, x, (2, 16))[i] @ x.T, "shared in blocks"),
        (lambda x, q, i: gemmc.scale(q, 2.0, (None, None), 8)[i] @ x.T, "would not be zeros"),
        (lambda x, q, i: gemmc.unpack(q, "i4")[:, i] @ x.T, "the axis that is packed"),
        (lambda x, q, i: gemmc.unpack(q, "nf4")[i] @ x.T, "cannot pick from nf4"),
        (lambda x, q, i: gemmc.scale(q[i], x[:1, :2][i], (1, 16)) @ x.T, "each needs its own"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(function).reference(array(4, 32), array(4, 32, dtype=np.uint8), picks(3))


def test_a_gathered_operand_takes_no_cluster():
    f = gemmc.jit(CASES["rows"][0], target="sm_90a", config={"cluster": (2, 1)})
    with pytest.raises(gemmc.Error, match="TMA, which copies no gathered rows"):
        f.compile(*CASES["rows"][2]())


def test_only_an_operand_that_is_gathered_within_its_rows_is_stored_first(monkeypatch):
    monkeypatch.setattr(savings, "_LEAST_WORK", 1)
    monkeypatch.setattr(savings, "_COPY_COST", 1)
    for name, kernels in {"rows": 1, "within rows": 2, "column-major": 2}.items():
        function, meaning, arguments, _ = CASES[name]
        jitted, arrays = gemmc.jit(function), arguments()
        assert len(kernels_of(specialization_of(function, *arrays))) == kernels
        if name == "within rows":
            np.testing.assert_array_equal(jitted(*arrays), meaning(*map(widened, arrays)))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, float8_e4m3fn, np.int8])
def test_rows_that_end_inside_a_threads_load(dtype):
    def function(x, w, table, i, place):
        return x @ w.T + table[i].astype("f32") + table[place].astype("f32").sum(1)

    table = array(S, K).astype(dtype)[:, : N - 3]
    x, w, i, place = array(M, K), array(N - 3, K), picks(M), picks(M, 3)
    rows = table.astype(np.float64)
    wanted = widened(x) @ widened(w).T + take(rows, i) + take(rows, place).sum(1)
    np.testing.assert_array_equal(gemmc.jit(function)(x, w, table, i, place), wanted)


def test_no_rows_combine_to_zeros():
    f = gemmc.jit(lambda x, w, place: (x @ w.T)[place].sum(1))
    found = f(array(M, K), array(N, K), np.zeros((3, 0), np.int32))
    np.testing.assert_array_equal(found, np.zeros((3, N)))
