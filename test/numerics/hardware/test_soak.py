"""Each way of filling and reading a stage, under each schedule, many times on a busy GPU."""

import os

import pytest
from support.busy import assert_repeats
from support.fuzzing.partitions import Partitioned
from support.guarded import COLUMN_MAJOR, Guarded, assert_equal, by_device, small_integers
from support.products import STRIDED, Scaling, product, skewed

import gemmc
from gemmc.dialect.plan.workload import K, M, N

SECONDS = float(os.environ.get("GEMMC_TEST_SOAK_SECONDS", "0.3"))
BF16, FP8 = product("bf16", "bf16"), product("e4m3", "e4m3")
BLOCKWISE = product("e4m3", "e4m3", Scaling(1, 128), Scaling(128, 128))
# A product, its grouped axis and its presets. Without TMA it has no clusters.
BY_TMA = {
    "wgmma": (BF16, None, {}),
    "ldmatrix": (BF16, None, {"atom": "mma"}),
    "f32": (product("f32", "f32"), None, {}),
    "f64": (product("f64", "f64"), None, {}),
    "widened": (product("bf16", "i8"), None, {}),
    "scaled_weights": (product("bf16", "u4", on_b=Scaling(1, 128, "bf16")), None, {}),
    "narrowed_weights": (product("e4m3", "i4", on_b=Scaling(1, 128)), None, {}),
    "staged_scales": (BLOCKWISE, None, {}),
    "gathered": (FP8.but(STRIDED), None, {}),
    "resting_warps": (product("f64", "f64").but(b={"batched": True}), M, {}),
    "masked_stages": (BF16, K, {}),
}
BY_THREADS = {
    "cp_async": (BF16.but(skewed(8)), None, {}),
    "cp_async_ldmatrix": (BF16.but(skewed(8)), None, {"atom": "mma"}),
    "plain_loads": (BF16.but(b=skewed(2)), None, {}),
    "indexed_rows": (BF16.but(b={"batched": True}), M, {}),
    "indexed_scales": (BLOCKWISE, None, {}),
    "indexed_depth": (BF16.but(STRIDED, STRIDED), K, {}),
    "widening_producer": (product("i4", "i4"), None, {}),
}
PATHS = BY_TMA | BY_THREADS
GATHERED_AXES = {"indexed_rows": M, "indexed_scales": M, "indexed_depth": K}
SCHEDULES = {
    "multistage": ("sm_90a", {"schedule": "multistage"}),
    "cooperative": ("sm_90a", {"schedule": "cooperative", "cluster": (1, 1)}),
    "pingpong": ("sm_90a", {"schedule": "pingpong", "cluster": (1, 1)}),
    "clustered": ("sm_90a", {"schedule": "cooperative", "cluster": (2, 1)}),
    "split": ("sm_90a", {"split_k": 3}),
    "ampere": ("sm_80", {}),
}
CASES = [(p, s) for p in PATHS for s in SCHEDULES if p in BY_TMA or s != "clustered"]


@pytest.mark.thorough
@pytest.mark.parametrize(("path", "schedule"), CASES)
def test_every_call_is_right(path, schedule):
    """The epilogue's scattered loads hold up those of the warps that are in their mainloops."""
    (case, grouped_axis, presets), (target, config) = PATHS[path], SCHEDULES[schedule]
    problem = Partitioned(case, grouped_axis, 1, False, N, None, GATHERED_AXES.get(path))
    sizes = dict(zip("bmnk", by_device((2, 70, 40, 640), (2, 2300, 2560, 640)), strict=True))

    @gemmc.jit(target=target, config=config | presets)
    def function(residual, *operands):
        return problem.traced(iter(operands)) + residual

    with Guarded() as arrays:
        operands, wanted = problem.filled(arrays, sizes, [0.4, 1])
        residual = small_integers(*wanted.shape[-2:])
        arguments = [arrays.input(residual, case.dtype, COLUMN_MAJOR), *operands]
        first = function(*arguments)
        assert_equal(first, wanted + residual, case.dtype)
        assert_repeats(lambda: function(*arguments), first, SECONDS)
