"""What holds of every plan, whatever the cost model's constants are."""

import itertools
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import asdict, replace

import pytest

from gemmc import Error
from gemmc.dialect.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    TARGETS,
    WARP_SIZE,
)
from gemmc.dialect.plan.config import FIELDS
from gemmc.dialect.plan.kernel_plan import CONSUMER
from gemmc.dialect.plan.workload import (
    BATCH,
    WHOLE,
    Access,
    Blocking,
    Contraction,
    K,
    M,
    N,
    Product,
    Reshape,
    Sizes,
    Workload,
    WorkTiles,
)
from gemmc.passes.planning import best_candidate
from gemmc.passes.planning.legality import reason_against
from gemmc.runtime.dtypes import DTYPES

FP8, INTEGERS, HALVES = ("e4m3", "e5m2"), ("i8", "u8", "i4", "u4"), ("f16", "bf16")
MIXED = list(itertools.product(HALVES, (*FP8, *INTEGERS, "e2m1")))
# The operands' types, and the product's.
TYPES = [
    *((half, half, Product()) for half in HALVES),
    *((a, b, Product()) for a, b in [*itertools.product(FP8, FP8), *MIXED]),
    *((b, a, Product()) for a, b in MIXED),
    *((a, b, Product("i32")) for a, b in itertools.product(INTEGERS, INTEGERS)),
    *((a, a, Product(acc="f16")) for a in ("f16", "e4m3")),
    *(("b1", "b1", Product("i32", op=op)) for op in ("and_popc", "xor_popc")),
    ("e4m3", "e4m3", Product(fast_accum=True)),
    ("f32", "f32", Product()),
    ("f32", "f32", Product(precision="tf32")),
    ("f64", "f64", Product("f64")),
]
ORDERS = list(itertools.product([(M, K), (K, M)], [(N, K), (K, N)]))
PLAIN = Workload(
    (Contraction(Access("bf16", (M, K)), Access("bf16", (N, K))),), (), (Access("bf16", (M, N)),)
)

each_target = pytest.mark.parametrize("target", list(TARGETS.values()), ids=list(TARGETS))


def best_config(*args, **options):
    return best_candidate(*args, **options).config


def random_workload(rng):
    *dtypes, product = rng.choice(TYPES)
    is_scaled = product.op is None and product.dtype != "f64" and rng.random() < 0.5

    def access(dtype, axes, scalings=()):
        align = max(DTYPES[dtype].bytes, rng.choice([1, 4, 16, 16, 16]))
        return Access(dtype, axes, align, scalings)

    def scalings_of(dtype):
        has_zeros = dtype in INTEGERS and rng.random() < 0.3
        outer, depth = rng.choice([1, 128, WHOLE]), rng.choice([32, 128, WHOLE])
        return rng.choice([(), (Blocking("f32", outer, depth, has_zeros),)])

    lhs, rhs = (
        access(dtype, axes, scalings_of(dtype) if is_scaled else ())
        for dtype, axes in zip(dtypes, rng.choice(ORDERS), strict=True)
    )
    result = access(rng.choice(["bf16", "f32", "i8"]), rng.choice([(M, N), (N, M)]))
    product = Product() if lhs.scalings or rhs.scalings else product
    return Workload((Contraction(lhs, rhs),), (), (result,), rng.choice([0, 1, 30]), product)


def random_sizes(rng):
    m, n, k = (int(2 ** rng.uniform(0, 17)) for _ in range(3))
    return Sizes(m, n, k, rng.choice([1, 1, 7, 4096]))


def assert_fits(candidate):
    assert reason_against(candidate) is None
    plan = candidate.kernel_plan
    regions = list(plan.shared.values())
    assert all(a.offset + a.bytes == b.offset for a, b in itertools.pairwise(regions))
    assert sum(region.bytes for region in regions) <= candidate.target.shared_bytes
    assert candidate.needed_registers <= plan.role(CONSUMER).registers <= MAX_THREAD_REGISTERS
    per_lane = sum(role.warps * role.registers for role in plan.roles.values())
    assert per_lane * WARP_SIZE <= REGISTERS_PER_SM
    assert candidate.resident_ctas() >= 1


@each_target
def test_every_plan_is_legal_and_fits(target):
    rng = random.Random(target.name)
    for workload in (random_workload(rng) for _ in range(6)):
        for sizes in (random_sizes(rng) for _ in range(10)):
            candidate = best_candidate(workload, sizes, target, {})
            assert_fits(candidate)
            assert (
                best_config(workload, sizes, target, candidate.config.to_dict()) == candidate.config
            )


@each_target
def test_no_target_refuses_a_pair_of_types_in_any_order(target):
    """Unless GEMMC_TEST_ALL_KERNELS is set, the targets take a pair's orders in turn, and those
    without wgmma share the pairs out."""
    turn = list(TARGETS).index(target.name)
    cases = [(types, ORDERS[(turn + i) % len(ORDERS)]) for i, types in enumerate(TYPES)]
    cases = cases if target.name == "sm_90a" else cases[turn % 3 :: 3]
    if os.environ.get("GEMMC_TEST_ALL_KERNELS"):
        cases = itertools.product(TYPES, ORDERS)
    for (a, b, product), (a_axes, b_axes) in cases:
        result = Access(product.dtype, (M, N))
        workload = Workload(
            (Contraction(Access(a, a_axes), Access(b, b_axes)),), (), (result,), 0, product
        )
        assert_fits(best_candidate(workload, Sizes(), target, {}))


@each_target
def test_any_of_a_plans_fields_can_be_preset_and_are_kept(target):
    rng = random.Random(target.name)
    for _ in range(6):
        workload = random_workload(rng)
        chosen = best_config(workload, random_sizes(rng), target, {}).to_dict()
        fields = rng.sample(FIELDS, rng.randrange(3, len(FIELDS)))
        preset = {field: chosen[field] for field in fields}
        candidate = best_candidate(workload, random_sizes(rng), target, preset)
        assert_fits(candidate)
        assert preset.items() <= candidate.config.to_dict().items()


@each_target
def test_a_large_product_gets_a_large_pipelined_tile(target):
    config = best_config(PLAIN, Sizes(8192, 8192, 8192), target, {})
    assert config.tile[0] * config.tile[1] >= 128 * 128
    assert config.stages >= 2


@each_target
def test_few_rows_get_a_narrow_tile(target):
    config = best_config(PLAIN, Sizes(16, 8192, 8192), target, {})
    assert config.tile[1 if config.swap_ab else 0] <= 64


def test_an_illegal_preset_is_refused_with_the_numbers():
    preset = {"tile": (128, 256, 64), "stages": 5}
    with pytest.raises(Error, match=r"\(240 KB for the operands\); sm_86 has 99 KB"):
        best_config(PLAIN, Sizes(), TARGETS["sm_86"], preset)


@each_target
def test_a_new_size_is_planned_in_a_few_milliseconds(target):
    def seconds(m):
        start = time.process_time()
        best_config(PLAIN, Sizes(m=m), target, {})
        return time.process_time() - start

    assert min(map(seconds, range(100, 110))) < 0.005


def test_a_workload_survives_json():
    rng = random.Random(0)
    for workload in (random_workload(rng) for _ in range(20)):
        assert Workload.from_dict(json.loads(json.dumps(asdict(workload)))) == workload
        assert workload.swapped().swapped() == workload


def test_planning_imports_no_mlir():
    code = "import sys, gemmc.passes.planning; print('mlir' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout == "False\n"


def test_a_cluster_is_no_larger_than_max_sms():
    assert best_config(PLAIN, Sizes(), TARGETS["sm_90a"].limited_to(1), {}).cluster == (1, 1)


def test_a_batch_invariant_config_ignores_the_alignment_that_m_gives():
    def config(align):
        reshapes = (Reshape("reduce", (1, 1), (1, WHOLE)),)
        workload = replace(
            PLAIN,
            contractions=(Contraction(Access("bf16", (K, M), align), PLAIN.rhs),),
            reshapes=reshapes,
        )
        return best_config(workload, Sizes(8), TARGETS["sm_90a"], {}, batch_invariant=True)

    assert config(16) == config(2)


@each_target
def test_a_batch_invariant_plan_is_legal_for_any_workload(target):
    rng = random.Random(target.name)
    for workload in (random_workload(rng) for _ in range(3)):
        assert_fits(best_candidate(workload, random_sizes(rng), target, {}, batch_invariant=True))


@each_target
def test_groups_without_rows_do_not_count_as_work(target):
    weights = Access("bf16", (BATCH, N, K))
    workload = replace(PLAIN, contractions=(Contraction(PLAIN.lhs, weights),), tiles=WorkTiles(M))
    config = best_config(workload, Sizes(8, 512, 7168, batch=256), target, {})
    items = 8 * 512 // config.tile[0 if config.swap_ab else 1] * config.split_k
    assert items > target.card.sms / 3


def test_a_targets_rates_steer_its_choice():
    hopper, sizes = TARGETS["sm_90a"], Sizes(16, 1024, 16384)
    slow = replace(hopper, rates=replace(hopper.rates, splitk_latency=10**6, stream_start=10**6))
    assert best_config(PLAIN, sizes, hopper, {}).split_k != 1
    assert best_config(PLAIN, sizes, slow, {}).split_k == 1


def test_a_batch_invariant_config_ignores_how_the_rows_scales_lie():
    def config(run):
        lhs = Access("e4m3", (M, K), scalings=(Blocking("e8m0", 1, 32, scales_run=run),))
        workload = replace(PLAIN, contractions=(Contraction(lhs, Access("e4m3", (N, K))),))
        return best_config(workload, Sizes(8), TARGETS["sm_90a"], {}, batch_invariant=True)

    assert config(1) == config(16)
