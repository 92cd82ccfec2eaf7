"""`x[index]` in operands, scales, epilogues and sweeps, against NumPy."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e8m0fnu
from support import gathers
from support.arrays.quantized import E2M1, dequantized, integers, pack, powers_of_two
from support.gathers import take
from support.guarded import by_device
from support.traced import array, widened

import gemmc
from gemmc.frontend.specialize.sequence import kernels_of

TARGETS = ("sm_80", "sm_90a", "sm_100a", "sm_120a")
# The rows to pick from, and the product's sizes.
S, M, N, K = by_device((11, 20, 24, 80), (700, 1100, 520, 400))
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
ON_EVERY_TARGET = ("rows of groups", "groups along K", "mxfp8")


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
