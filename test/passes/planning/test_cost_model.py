"""The choice of config, judged by timings from real cards, and for cards of other sizes."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.guarded import Blank
from support.tools import ROOT
from support.traced import specialization_of

import gemmc
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.plan.workload import Sizes
from gemmc.frontend.jit.kernels import Kernels, Options
from gemmc.frontend.jit.tuning import shortlist
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.passes.planning import best_candidate, correction, plan_layer, ranked, with_depth_class
from gemmc.passes.planning.analytic import tiling_of
from gemmc.passes.planning.choice import MAX_KERNELS
from gemmc.passes.planning.search import cost_model
from gemmc.tools.calibrate import timings
from gemmc.tools.calibrate.fitting import examples_of
from gemmc.tools.calibrate.kinds import KINDS

HOPPER = TARGETS["sm_90a"]
FILES = sorted((ROOT / "bench" / "timings").glob("*.xz"))


@pytest.fixture(scope="module")
def held_out():
    stored = map(timings.read, FILES)
    return [replace(each, points=[p for p in each.points if p.is_held_out]) for each in stored]


def test_the_timings_are_small_and_cover_every_kind_and_both_cards(held_out):
    def kinds_on(card):
        return {p.kind for each in held_out if card in each.card.name for p in each.points}

    assert sum(path.stat().st_size for path in FILES) < 2_000_000
    assert kinds_on("H100") | kinds_on("H200") == set(KINDS)
    usual = {"linear", "gelu", "fp8 by blocks", "4-bit weights", "experts"}
    assert usual <= kinds_on("H100") & kinds_on("H200")


def test_the_choice_on_held_out_layers_is_near_the_best(held_out):
    examples = examples_of(held_out)
    # The model does not know the sizes of groups.
    for is_grouped, points, mean, tail in (False, 600, 1.015, 1.08), (True, 150, 1.042, 1.22):
        own = examples.where(examples.is_grouped == is_grouped)
        score = own.score(correction.shipped("sm_90a"))
        assert score.points > points
        assert score.mean < mean and score.percentile_95 < tail
        assert score.mean < own.score(None).mean - 0.01


def test_the_planner_estimates_as_the_fit_does(held_out):
    """The one works on all candidates and rows at once, and the other on a list of configs."""
    each, shipped = held_out[0], correction.shipped("sm_90a")
    target, compared = HOPPER.on(each.card), 0
    for point in [point for point in each.points if point.kind == "linear"][:8]:
        examples = examples_of([replace(each, points=[point])])
        fitted = np.exp(examples.analytic[0]) * shipped(examples.features[0])
        entries = ranked(KINDS["linear"].workload, point.sizes, target, {})
        planned = {entry.config: entry.cycles for entry in entries[:100]}
        for config, cycles in zip(point.seconds, fitted, strict=True):
            if config in planned:
                compared += 1
                assert planned[config] == pytest.approx(cycles, rel=1e-3)
    assert compared > 20


@pytest.mark.parametrize("kind", ["linear", "gelu", "fp8 by blocks", "4-bit weights", "experts"])
def test_the_correction_covers_the_usual_search_and_no_other_mainloop(kind):
    def is_covered(preset):
        model = cost_model(KINDS[kind].workload, 4096, HOPPER, preset)
        mainloops = set(map(correction.mainloop_kind, model.candidates))
        return correction.shipped("sm_90a").covers(mainloops)

    assert is_covered({})
    assert not is_covered({"schedule": "multistage"})


@pytest.mark.parametrize("sizes", [Sizes(2048, 4096, 14336), Sizes(4096, 28672, 4096)])
def test_a_narrowed_weight_takes_the_tile_that_measured_fastest(sizes):
    config = best_candidate(KINDS["fp8 by 4-bit weights"].workload, sizes, HOPPER, {}).config
    assert (config.tile, config.stages) == ((128, 256, 128), 4)


@pytest.mark.parametrize("sms", [132, 114, 78])
@pytest.mark.parametrize("sizes", [Sizes(512, 4096, 8192), Sizes(1024, 2048, 8192)])
def test_the_last_wave_fills_the_card_at_hand(sms, sizes):
    target = HOPPER.on(replace(HOPPER.card, sms=sms, clusters=()))
    config = best_candidate(KINDS["linear"].workload, sizes, target, {"split_k": 1}).config
    extents = (sizes.n, sizes.m) if config.swap_ab else (sizes.m, sizes.n)
    tiles = math.prod(-(-n // size) for n, size in zip(extents, config.tile, strict=False))
    assert tiles / sms / math.ceil(tiles / sms) > 0.8


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1280, 8192), (28672, 512)])
def test_few_kernels_serve_every_m_and_all_are_foreseen(n, k):
    workload = KINDS["linear"].workload
    rows = [*range(1, 600, 7), *range(600, 20000, 61), 10**5, 10**7]
    chosen = [best_candidate(workload, Sizes(m, n, k), HOPPER, {}).config for m in rows]
    plan = plan_layer(workload, Sizes(300, n, k), HOPPER, {})
    foreseen = plan.nearest_first(300)
    assert chosen == list(map(plan.at, rows)) and set(chosen) <= set(foreseen)
    assert foreseen[0] == best_candidate(workload, Sizes(300, n, k), HOPPER, {}).config
    assert len({config.as_compiled for config in foreseen}) <= MAX_KERNELS == 32


def test_a_layers_kernels_serve_rows_that_are_not_round():
    workload, losses = KINDS["linear"].workload, []
    for n, k in ((11008, 4096), (4096, 6144)):
        plan = plan_layer(workload, Sizes(0, n, k), HOPPER, {})
        for m in (198, 387, 589, 675, 714, 1065, 1401):
            cycles = {x.config: x.cycles for x in ranked(workload, Sizes(m, n, k), HOPPER, {})}
            losses.append(cycles[plan.at(m)] / min(cycles.values()))
    assert max(losses) < 1.05 and sum(losses) / len(losses) < 1.01


@pytest.mark.parametrize("n", [256, 576])
def test_a_narrow_layer_takes_no_further_wave_for_a_few_more_rows(n):
    workload, sizes = KINDS["linear"].workload, Sizes(17000, n, 7168)
    cycles = {x.config: x.cycles for x in ranked(workload, sizes, HOPPER, {})}
    assert cycles[best_candidate(workload, sizes, HOPPER, {}).config] < 1.15 * min(cycles.values())


def test_the_token_counts_of_a_weights_gradient_share_plans():
    gradient = next(kind.workload for kind in KINDS.values() if kind.is_gradient)
    sizes = [Sizes(768, 768, k) for k in range(4097, 8193)]
    assert len({with_depth_class(gradient, each) for each in sizes}) == 8
    assert with_depth_class(KINDS["linear"].workload, sizes[0]) == sizes[0]


def test_a_class_of_k_never_costs_an_integer_product_its_instruction():
    a = np.empty((32800, 64), np.uint8)
    form = gemmc.jit(lambda a, b: a.T.astype("f32") @ b.astype("f32")).specialize(a, a)
    assert Kernels(Options({})).planned(form, "sm_80").atom.endswith("int8")


def test_tuning_tries_more_kinds_of_config_than_the_favourites_have():
    def kinds(configs):
        return {(c.schedule, c.swap_ab, c.tile[0], c.cluster, c.split_k) for c in configs}

    entries = ranked(KINDS["linear"].workload, Sizes(16, 8192, 4096), HOPPER, {})
    favourites = [entry.config for entry in entries[:24]]
    tried = shortlist(favourites[3], entries, 24)
    assert tried[0] == favourites[3] and len(set(tried)) == 24
    assert len(kinds(tried)) > 1.5 * len(kinds(favourites))


@pytest.mark.parametrize("total", [lambda y: y.argmax(-1), lambda y: gemmc.logsumexp(y, -1)])
def test_a_total_of_a_long_row_gets_tiles_that_leave_few_partials(total):
    """With tiles of 64 columns, adding their partials took an H200 as long as the product did."""
    x, w = Blank().output((16, 2048), "bf16"), Blank().output((128256, 2048), "bf16")
    key = Kernels(Options({})).tuning_key(
        specialization_of(lambda x, w: total(x @ w.T), x, w), "sm_90a"
    )
    config = best_candidate(key.workload, Sizes(16, 128256, 2048), HOPPER, {}).config
    assert config.tile[not config.swap_ab] >= 128


def test_a_preset_tile_gets_the_warps_that_the_search_would_give_it():
    found = ranked(
        KINDS["gelu"].workload, Sizes(4096, 4096, 4096), HOPPER, {"tile": (128, 256, 64)}
    )
    assert {entry.config.warps for entry in found} == {(8, 1)}


def test_a_gather_of_more_than_one_batch_is_known_to_be_slow():
    """On an H200, 136 gathered rows took 3.5 times as long as 128."""

    def cycles(rows):
        preset = {"schedule": "pingpong", "swap_ab": True, "tile": (128, rows, 64)}
        sizes = Sizes(2032, 5760, 2880, 32)
        return ranked(KINDS["gated experts"].workload, sizes, HOPPER, preset)[0].cycles

    assert cycles(136) > 3 * cycles(128)


@pytest.mark.parametrize("rows", [0.05, 0.5, 3, 40, 85, 130, 200, 700])
def test_the_tiles_of_groups_are_as_many_as_a_random_routing_takes(rows):
    groups, workload = 256, KINDS["experts"].workload
    generator, m = np.random.default_rng(0), round(rows * groups)
    counts = generator.multinomial(m, generator.dirichlet([11] * groups, 50))
    heights = np.array([8, 24, 64, 88, 112, 128, 192, 256])
    tile = SimpleNamespace(m=heights, n=128, k=64, clusters=132)
    found = tiling_of(tile, workload, Sizes(m, 128, 64, groups), np.float32(m)).tiles
    taken = np.ceil(counts[..., None] / heights).sum(axis=1).mean(axis=0)
    np.testing.assert_allclose(found, taken, rtol=0.05)


def test_one_token_of_two_experts_is_not_planned_as_more():
    """With half of its SMs idle, such a product took an H200 30 us, and Humming's 23."""
    sizes = Sizes(2, 4096, 14336, 8)
    config = best_candidate(KINDS["4-bit experts"].workload, sizes, HOPPER, {}).config
    assert sizes.m * sizes.n / config.tile[not config.swap_ab] * config.split_k > 100


def test_gathered_weights_of_rows_do_not_become_the_columns_of_a_wide_tile():
    """Swapped, 128x168 took an H100 492 us for this product, and matmul_ogs 377."""

    def weighted(x, w, ends, p, choice):
        return (gemmc.matmul(x, w.mT, ends=ends) * p[choice, None]).astype("bf16")

    shapes = (65536, 768), (128, 2048, 768), (128,), (65536,), (65536,)
    arrays = map(Blank().output, shapes, ("bf16", "bf16", "i32", "f32", "i64"))
    (kernel,) = kernels_of(gemmc.jit(weighted).specialize(*arrays))
    assert not Kernels(Options({})).planned(kernel, "sm_90a").swap_ab
