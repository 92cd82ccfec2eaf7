"""The benchmarks' cases and their check, at small sizes."""

import sys
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import pytest
from support.tools import ROOT

pytest.importorskip("torch")
sys.path.append(str(ROOT))

import torch

from bench import sparse
from bench.blocks import training, works
from bench.cases.experts import MIXTURES, Experts, Fp8Experts, Int4Experts
from bench.cases.floats import Dense
from bench.cases.formats import FORMATS
from bench.cases.scaled import W8A8
from bench.cases.weights import Fp8Activations, Weighted, ZeroPoints
from bench.fit_model import FOLDER
from bench.measuring import Buffers
from bench.peers.peer import is_installed, optional
from bench.processes import Worker, run_rows, share_out
from bench.suites import SUITES
from bench.timing import WrongResultError, compare
from gemmc.tools.calibrate import timings
from gemmc.tools.calibrate.kinds import KINDS

CASES = [
    *(Weighted(2, 64, 256, name) for name in FORMATS),
    Fp8Activations(4, 64, 256),
    ZeroPoints(4, 64, 256),
    ZeroPoints(4, 64, 256, static=True),
    # Older versions take no scales for rows on the CPU.
    *[W8A8(16, 32, 64, "fp8")] * (torch.__version__ >= "2.13"),
]


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{type(case).__name__} {case}")
def test_our_kernel_and_the_peer_give_the_expected_result(case):
    buffers = Buffers(case, "cpu")
    assert buffers.check() == {}
    assert "sweep" not in buffers.config().split(" + ")[-1]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [Experts, Fp8Experts, Int4Experts])
def test_our_layer_of_experts_gives_the_expected_result(kind):
    case = kind(3, 128, 256, count=9, top=3, skewed=True)
    data = case.data("cpu")
    found = case.jitted()(*case.arguments(*data))
    compare("ours", found, case.expected(*data), case.tolerance)


def test_every_draw_of_experts_has_the_same_routing():
    case = Experts(16, 8, 8, count=9, top=3, skewed=True)
    (x, choices, *_), (other_x, other_choices, *_) = case.data("cpu"), case.data("cpu")
    assert torch.equal(choices.ids, other_choices.ids)
    assert not torch.equal(x, other_x)


def unseen_layers():
    """The name of each benchmark that claims an unseen layer, and the sides of that layer."""
    prefixes = "held_out", "strongest", "formats", "nf4", "w4a8", "zero_points"
    for name in (name for name in SUITES if name.startswith(prefixes)):
        yield from ((name, (case.n, case.k)) for case in SUITES[name])
    yield from (("gradient", (case.m, case.n)) for case in SUITES["gradient"])
    yield from sparse.LAYERS.items()
    *_, inner, width = MIXTURES["ERNIE-4.5-21B"]
    yield from (("experts", (n, width)) for n in (inner, 2 * inner))
    with torch.device("meta"):
        for work in works.UNSEEN_WORKS:
            yield from ((work.name, w.shape) for _, w in work.operands(*work.data(1)))
        for name in training.LAYERS.keys() - {"cross-entropy"}:
            yield from ((name, w.shape[-2:]) for w in training.LAYERS[name].data(1))
    if is_installed("jax"):
        from bench.blocks.xla import SHAPES

        yield "xla", SHAPES["SigLIP-400M"][1:]


def test_the_cost_model_was_fitted_to_no_layer_that_is_called_unseen():
    points = [point for path in FOLDER.glob("*.xz") for point in timings.read(path).points]
    layers = {KINDS[each.kind].layer_of(each.sizes) for each in points if not each.is_held_out}
    fitted = {sides for n, k, _ in layers for sides in ((n, k), (k, n))}
    assert (4096, 4096) in fitted
    assert {name: sides for name, sides in unseen_layers() if sides in fitted} == {}


@dataclass(frozen=True)
class Spoiled(Dense):
    """Stands in for a kernel that gets some rows wrong."""

    rows: range = range(0)
    value: float = 0

    def call(self, kernel, a, b, out):
        out.copy_(a.float() @ b.float())
        out[self.rows] = self.value

    def peers(self, a, b):
        wrong, broken = optional("wrong", lambda: lambda: -a @ b), optional("broken", lambda: 1 / 0)
        return [*super().peers(a, b), wrong, broken]


def test_an_optional_peer_that_fails_is_named_and_the_others_go_on():
    failures = Buffers(Spoiled(1000, 8, 8), "cpu").check()
    assert {index: why.split(":")[0] for index, why in failures.items()} == {
        1: "WrongResultError",
        2: "ZeroDivisionError",
    }


@pytest.mark.parametrize(
    ("rows", "value"),
    [*((range(at, at + 8), 0) for at in (0, 496, 992)), (range(998, 999), float("nan"))],
)
def test_a_sample_of_rows_finds_a_wrong_tile_and_an_unwritten_row(rows, value):
    with pytest.raises(WrongResultError, match="our kernel"):
        Buffers(Spoiled(1000, 8, 8, rows=rows, value=value), "cpu").check()


def test_heavy_jobs_take_turns_and_light_ones_overtake_them():
    with closing(Worker()) as first, closing(Worker()) as second:
        jobs = [partial(divmod, 1, n) for n in range(3)]
        heavy, _, light = share_out(jobs, [0.6, 0.6, 0], [first, second])
        assert light is not heavy
        assert share_out(jobs, [0.6, 2, 0.6], [first, second]) == [second] * 3


def checked_row(row):
    return f"{1 / row}" if row != 2 else None


def timed_row(row):
    return f"{1 / (row - 1)}"


def test_a_row_that_fails_is_named_and_asked_no_more(capsys):
    with pytest.raises(SystemExit, match="2 of the rows failed"):
        run_rows([0, 1, 2], str, checked_row, "heading", timed_row, timed_row)
    lines = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["0 failed", "1.0", "heading", "1 failed", "1.0", "1.0"]
