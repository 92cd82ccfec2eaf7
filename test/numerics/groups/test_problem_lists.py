"""`f.grouped` where it takes more than one launch."""

import numpy as np
import pytest
from support.guarded import assert_equal, by_device
from support.reshapes import operands

import gemmc
from gemmc.lowering.core import workspace
from gemmc.runtime.call import problem_lists
from gemmc.runtime.call.variants import CompiledVariant

CONFIGS = [
    ("sm_80", {"tile": (32, 32, 32), "warps": (2, 1)}),
    ("sm_90a", {"tile": (64, 16, 64), "cluster": (1, 2)}),
]
SIZES = [(70, 72, 24), (1, 8, 16), (9, 136, 0), (0, 40, 8), (33, 104, 72)]


@pytest.fixture
def grids(monkeypatch):
    """The CTAs of every launch."""
    ctas, bind = [], CompiledVariant.bind_table

    def counted(*arguments):
        bound = list(bind(*arguments))
        ctas.extend(each.ctas for each in bound)
        return bound

    monkeypatch.setattr(CompiledVariant, "bind_table", counted)
    return ctas


def centred(a, b):
    x = a @ b.T
    return x - x.max(axis=1, keepdims=True), (x + 1).sum(axis=0), x.sum()


def check_centred(function, sizes):
    problems = [operands(*each) for each in sizes]
    found = function.grouped([tuple(x.astype(np.float16) for x in each) for each in problems])
    for (a, b), results in zip(problems, found, strict=True):
        for result, wanted in zip(results, centred(a, b), strict=True):
            assert_equal(result, wanted)


@pytest.mark.parametrize(("target", "config"), CONFIGS)
def test_each_problem_has_its_own_totals_in_launches_that_all_share(target, config, grids):
    function = gemmc.jit(centred, target=target, config=config)
    check_centred(function, SIZES + by_device([], [(1500, 1104, 200)]))
    assert len(grids) == 5


def test_problems_take_turns_in_the_workspace_and_go_through_chunks(monkeypatch, tmp_path, grids):
    target, config = CONFIGS[0]
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    definitions = workspace.chunk_definitions
    monkeypatch.setattr(
        workspace, "chunk_definitions", lambda *given: definitions(*given[:2], 2000)
    )
    function = gemmc.jit(centred, target=target, config=config)
    check_centred(function, SIZES)
    in_chunks = len(grids)
    monkeypatch.setattr(problem_lists, "WORKSPACE_MB", 0)
    check_centred(function, SIZES)
    assert 5 < in_chunks < len(grids) - in_chunks


@pytest.mark.parametrize(("target", "config"), CONFIGS)
def test_a_list_keeps_to_max_sms(target, config, grids):
    check_centred(gemmc.jit(centred, target=target, config=config, max_sms=2), SIZES[1:])
    assert max(grids) == 2


def test_blocks_that_span_tiles():
    target, config = CONFIGS[0]
    function = gemmc.jit(
        lambda a, b: gemmc.quantize(a @ b.T, "i8", (128, 128)), target=target, config=config
    )
    problems = [tuple(x.astype(np.float16) for x in operands(*each)) for each in SIZES]
    for arguments, results in zip(problems, function.grouped(problems), strict=True):
        for result, wanted in zip(results, function.reference(*arguments), strict=True):
            assert_equal(result, wanted)


def test_a_batch_invariant_problem_has_the_bits_that_it_has_alone(grids):
    """A wider weight or an odd pitch would get another tile, which sums a row in another order."""
    draw = np.random.default_rng(0).standard_normal
    x, narrow, wide, padded = (
        draw(shape).astype(np.float16) for shape in [(9, 72), (296, 72), (1200, 72), (5, 73)]
    )
    problems = [(x, narrow), (x, wide), (padded[:, :72], narrow), (x[2:], narrow)]
    function = gemmc.jit(lambda a, b: (a @ b.T).sum(axis=1), batch_invariant=True)
    for arguments, result in zip(problems, function.grouped(problems), strict=True):
        np.testing.assert_array_equal(result, function(*arguments))
    assert len(grids) == 3 * 2


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_build_of_pytorch")
def test_partial_results_past_the_limit_also_in_a_graph():
    import torch

    def numbers(rows):
        return torch.randint(-2, 3, (rows, 16), device="cuda").half()

    function = gemmc.jit(lambda a, b: (a @ b.T).sum(axis=1))
    sizes = [(300, 520), (70_001, 131_000), (0, 8), (40_000, 60_000), (40_000, 60_008)]
    problems = [(numbers(m), numbers(n)) for m, n in sizes]
    function.grouped(problems)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    eager = function.grouped(problems)
    assert torch.cuda.max_memory_allocated() - before <= 68 << 20

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function.grouped(problems)
    graph.replay()
    for (a, b), *results in zip(problems, eager, captured, strict=True):
        # Every sum is a whole number below 2^24, and so exact.
        assert all(torch.equal(each.double(), a.double() @ b.double().sum(0)) for each in results)
