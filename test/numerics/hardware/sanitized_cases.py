"""A sample of every schedule, for test_sanitizer.py. Each array is an allocation of its own."""

import ml_dtypes
import numpy as np
import pytest
from support.guarded import assert_equal, small_integers

import gemmc

SMALL = {"tile": (64, 32, 128), "stages": 3}
LARGE = {"tile": (128, 128, 128), "schedule": "cooperative"}
CONFIGS = {
    "ampere": ("sm_80", SMALL | {"split_k": 3}),
    "multistage": ("sm_90a", SMALL | {"schedule": "multistage", "split_k": "stream"}),
    "cooperative": ("sm_90a", LARGE | {"cluster": (1, 1)}),
    "clustered": ("sm_90a", LARGE | {"cluster": (2, 1)}),
    "pingpong": ("sm_90a", SMALL | {"schedule": "pingpong", "split_k": "stream"}),
    "swapped": ("sm_90a", {"tile": (64, 16, 128), "swap_ab": True, "split_k": 2}),
}
M, N, K = 154, 272, 1152


def gated(a, b):
    h = a @ b.T
    return gemmc.maximum(h[:, 0::2], h[:, 1::2]), h.max(axis=1)


def blockwise(a, b, a_scales, b_scales):
    return gemmc.scale(a, a_scales) @ gemmc.scale(b, b_scales, (128, 128)).T


def weight_only(a, codes, scales):
    return a @ gemmc.scale(gemmc.unpack(codes, "u4"), scales).T


def experts(a, b, ends):
    return gemmc.matmul(a, b.mT, ends=ends)


def halves(*shape):
    return small_integers(*shape, seed=sum(shape)).astype(np.float16)


def assert_is_right(function, *arguments):
    found, wanted = function(*arguments), function.reference(*arguments)
    for pair in zip(found, wanted, strict=True) if isinstance(found, tuple) else [(found, wanted)]:
        assert_equal(*pair)


@pytest.fixture(params=CONFIGS)
def options(request):
    target, config = CONFIGS[request.param]
    return {"target": target, "config": config}


def test_a_gate_and_a_reduction(options):
    assert_is_right(gemmc.jit(gated, **options), halves(M, K), halves(N, K))


def test_blockwise_scales(options):
    a, b = (halves(rows, K).astype(ml_dtypes.float8_e4m3fn) for rows in (M, N))
    scales = np.full((M, K // 128), 0.5, np.float32), np.ones((3, K // 128), np.float32)
    assert_is_right(gemmc.jit(blockwise, **options), a, b, *scales)


def test_operands_that_are_read_into_registers(options):
    codes = np.random.default_rng(0).integers(0, 256, (N, K // 2), np.uint8)
    scales = np.full((N, K // 128), 0.5, np.float16)
    assert_is_right(gemmc.jit(weight_only, **options), halves(M, K), codes, scales)


@pytest.mark.parametrize("k", [K - 4, K - 1], ids=["cp_async", "plain_loads"])
def test_operands_that_threads_copy(options, k):
    options["config"] = options["config"] | {"cluster": (1, 1), "atom": "mma"}
    assert_is_right(gemmc.jit(gated, **options), halves(M, k), halves(N, k))


def test_groups_whose_ends_decrease_and_overrun(options):
    options["config"] = options["config"] | {"split_k": 1}
    ends = np.array([3, 3, 77, 20, 999], np.int32)
    assert_is_right(gemmc.jit(experts, **options), halves(M, K), halves(len(ends), N, K), ends)
