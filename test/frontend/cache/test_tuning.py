"""The file of tuned configs, and compiling in parallel."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
from support.traced import array

import gemmc
from gemmc.dialect.plan.config import Config
from gemmc.dialect.plan.workload import (
    Access,
    Blocking,
    Contraction,
    Product,
    Sizes,
    Workload,
    WorkTiles,
)
from gemmc.frontend.cache import tuning_store
from gemmc.frontend.cache.tuning_store import TuningKey
from gemmc.frontend.compile import isolation
from gemmc.frontend.jit import kernels
from gemmc.runtime.support.notices import say_once

WORKLOAD = Workload(
    (Contraction(Access("f16", ("m", "k")), Access("f16", ("n", "k"))),),
    (),
    (Access("f32", ("m", "n")),),
)
KEY = TuningKey(WORKLOAD, Sizes(100, 64, 32), "sm_80", {})
CONFIG = Config("mma.m16n8k16", (64, 64, 32), (2, 2), 3, (1, 1), "multistage", 1, False, 4)
X, W = array(5, 16), array(8, 16)


@pytest.fixture
def file(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "cache"))
    say_once.cache_clear()
    return tuning_store.path()


def _with(*contractions, **fields):
    return {"workload": replace(WORKLOAD, contractions=contractions, **fields)}


LHS, RHS = WORKLOAD.operands
SCALINGS = Blocking("f16", 1, 128, True), Blocking("f32", -1, -1)
HALVES = [Contraction(replace(LHS, parts=2), RHS, (i, 0)) for i in range(2)]
XOR = Product("i32", "xor_popc", tail_bits=3, exact=True)
# What release 0.1.0 hashed them to.
RELEASED_HASHES = {
    "2010da2fb94f": _with(*(Contraction(LHS, RHS, (i, 0)) for i in range(3))),
    "723621f6c85a": _with(*HALVES, tiles=WorkTiles("m", spans_groups=True)),
    "8b99e650936c": _with(Contraction(LHS, Access("u4", RHS.axes, 16, SCALINGS, (), True))),
    "e6e9633a8315": _with(Contraction(LHS, RHS), product=XOR),
    "19d3c7e5072d": {"preset": {"tile": (64, 64, 32), "atom": "mma"}, "max_sms": 100},
}


@pytest.mark.parametrize("released", RELEASED_HASHES)
def test_keys_keep_their_released_text(released):
    assert str(replace(KEY, **RELEASED_HASHES[released])).endswith(f" sm_80 #{released}")


@pytest.mark.parametrize("m", [1, 3, 8])
def test_few_rows_keep_their_released_key(m):
    assert " m~8 " in str(replace(KEY, sizes=Sizes(m, 64, 32)))


def test_a_winner_serves_its_gpu_and_its_class_of_rows(file):
    other = replace(CONFIG, stages=2)
    for gpu, config in (("a", other), ("b", other), ("a", CONFIG)):
        tuning_store.record(KEY, gpu, config, 12.5e-6)
    assert tuning_store.winners(replace(KEY, sizes=Sizes(128, 64, 32))) == {
        "a": {104: CONFIG},
        "b": {104: other},
    }
    for change in (
        {"sizes": Sizes(129, 64, 32)},
        {"sizes": Sizes(100, 64, 48)},
        {"workload": replace(WORKLOAD, epilogue_cost=9)},
        {"target": "sm_89"},
        {"preset": {"stages": 3}},
        {"max_sms": 8},
    ):
        assert tuning_store.winners(replace(KEY, **change)) == {}
    contents = json.loads(file.read_text())
    assert contents["version"] == 1
    assert contents["winners"][0]["problem"].startswith(
        "f16[m,k] x f16[n,k] -> f32[m,n] m~128 n=64"
    )


def test_a_winner_does_not_serve_rows_that_would_take_it_another_wave(file):
    def at(m):
        return TuningKey(WORKLOAD, Sizes(m, 4096, 4096), "sm_90a", {})

    def found(*rows):
        return [at(m).tuned(lambda: "a") for m in rows]

    low, high = (replace(at(m).planned({}), raster=3) for m in (270, 512))
    tuning_store.record(at(270), "a", low, 1)
    assert found(260, 270, 512) == [low, low, None]
    tuning_store.record(at(512), "a", high, 1)
    assert found(270, 500) == [low, high]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_by_any_editor(file, encoding):
    tuning_store.record(KEY, "a", CONFIG, 1)
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_text(text, encoding, newline="\r\n")
    assert tuning_store.winners(KEY) == {"a": {104: CONFIG}}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], r"it is damaged \(.*line \d"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace('"stages": 3, ', ""), "winner 1: its config lacks 'stages'"),
        (lambda text: text.replace("[2, 2]", "4"), "winner 1: .*'warps'"),
        (lambda text: text.replace('"gpu"', '"GPU"'), "winner 1: it needs the texts 'gpu'"),
        (lambda text: "[]", "states no version"),
    ],
)
def test_a_file_that_cannot_be_read_is_reported_and_kept(file, capsys, damage, message):
    tuning_store.record(KEY, "a", CONFIG, 1)
    file.write_text(text := damage(file.read_text()))
    assert tuning_store.winners(KEY) == tuning_store.winners(KEY) == {}
    assert capsys.readouterr().err.count("no tuned config is used") == 1
    with pytest.raises(gemmc.Error, match=f"tuning.json: .*{message}"):
        tuning_store.record(KEY, "b", CONFIG, 1)
    assert file.read_text() == text


def test_processes_that_record_at_once_lose_nothing(file):
    names = [f"gpu {index}" for index in range(40)]
    jobs = [partial(tuning_store.record, KEY, name, CONFIG, 1) for name in names]
    assert isolation.run_all(jobs, "recording") == [None] * 40
    assert tuning_store.winners(KEY).keys() == set(names)


def test_a_winner_is_used_only_while_it_is_legal(file, monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    specialization = gemmc.jit(lambda x, w: x @ w.T).specialize(X, W)
    found = kernels.Kernels(kernels.Options({}))
    winner = replace(found.planned(specialization, "sm_80"), raster=3)
    for config, used in ((winner, winner), (replace(winner, stages=999), None)):
        tuning_store.record(found.tuning_key(specialization, "sm_80"), "a", config, 1)
        assert found.tuned(specialization, "sm_80", None, lambda: "a") == used


def test_without_a_gpu_the_models_choice_stands(monkeypatch, capsys):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    say_once.cache_clear()
    tuned, plain = (gemmc.jit(lambda x, w: x @ w.T, tune=t, target="sm_80") for t in (True, False))
    assert (
        tuned.compile(X, W).config == tuned.compile(X[:4], W).config == plain.compile(X, W).config
    )
    assert capsys.readouterr().err.count("tune=True needs a GPU") == 1
    with pytest.raises(gemmc.Error, match="drop one of them"):
        gemmc.jit(tune=True, batch_invariant=True)


def test_a_job_that_fails_or_crashes_takes_no_other_with_it(monkeypatch):
    monkeypatch.setattr(isolation, "worker_limit", lambda: 1)
    jobs = [partial(abs, -1), os.abort, partial(gemmc.runtime.load, "/nowhere")]
    one, crash, error = isolation.run_all(jobs, "trying")
    assert (one, str(crash)) == (1, "trying failed: Aborted")
    assert "/nowhere: cannot read it" in str(error)


@pytest.mark.parametrize(("free", "limit"), [(0, 1), (2**31, 2), (2**40, 8)])
def test_workers_are_bounded_by_cores_and_memory(monkeypatch, free, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(isolation, "_free_bytes", lambda: [2**41, free])
    assert isolation.worker_limit() == limit
