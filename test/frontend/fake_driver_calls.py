"""Jitted calls on a fake GPU. test_fake_driver.py runs this in a process of its own."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.fake import cupy, driver
from support.fake.arrays import DeviceArrays, clean_driver, logged, on_gpu  # noqa: F401 (a fixture)
from support.traced import array

import gemmc
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.frontend.cache import layer_plans, tuning_store
from gemmc.frontend.jit import tuning
from gemmc.frontend.jit.function import Jitted
from gemmc.frontend.jit.kernels import Kernels, Programs
from gemmc.frontend.tracing.trace import without_product
from gemmc.runtime.call.problem_lists import Groups
from gemmc.runtime.card import Card

X, W = array(40, 16), array(8, 16)
PRODUCT = X.astype(np.float32) @ W.astype(np.float32).T
SMALL = {"tile": (16, 32, 32), "swap_ab": False, "split_k": 1}


@pytest.fixture
def general_calls(monkeypatch):
    calls, general = [], Jitted._call_in_general
    monkeypatch.setattr(Jitted, "_call_in_general", lambda *a: calls.append(a) or general(*a))
    return calls


def test_new_rows_and_addresses_take_a_shortcut_within_their_class(general_calls):
    f, x, w = gemmc.jit(lambda x, w: x @ w.T, target="sm_80", config=SMALL), on_gpu(X), on_gpu(W)
    counts = []
    for rows in (slice(0, 9), slice(3, 17), slice(0, 17), slice(5, 28), slice(0, 16), slice(0, 1)):
        np.testing.assert_array_equal(f(x[rows], w).values, PRODUCT[rows])
        counts.append(len(general_calls))
    assert counts == [1, 1, 2, 2, 2, 3]
    with pytest.raises(gemmc.Error, match="16"):
        f(x[:9, :8], w)


def test_cupys_arrays_take_a_shortcut_too(general_calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    f = gemmc.jit(lambda x, w: x @ w.T, target="sm_80", config=SMALL)
    x, w = cupy.asarray(X), cupy.asarray(W)
    for rows in (slice(0, 9), slice(3, 17), slice(0, 30, 3)):
        np.testing.assert_array_equal(f(x[rows], w).values, PRODUCT[rows])
    assert len(general_calls) == 1
    assert {launch["stream"] for launch in logged("launch")} == {cupy.STREAM}
    assert f(x[:0], w).shape == (0, 8)
    with pytest.raises(gemmc.Error, match="multiples of its 2-byte elements"):
        f(cupy.ndarray((9, 16), x.dtype, x.data, (33, 2)), w)


def test_several_kernels_take_one_shortcut(general_calls):
    @gemmc.jit(target="sm_80")
    def f(x, w):
        return (((x * 2).astype("f16") @ w.T).astype("f16") @ w[:, 8:]).reshape(-1, 2, 4)

    x, w = on_gpu(X), on_gpu(W)
    wanted = (2 * PRODUCT).astype(np.float16).astype(np.float32) @ W[:, 8:].astype(np.float32)
    wanted = wanted.reshape(-1, 2, 4)
    for rows in (slice(0, 9), slice(3, 17), slice(20, 30)):
        np.testing.assert_array_equal(f(x[rows], w).values, wanted[rows])
    assert len(general_calls) == 1


def test_a_new_class_takes_the_shortcut_if_its_kernel_is_the_same(general_calls, monkeypatch):
    def planned(self, specialization, *others):
        config = plan(self, specialization, *others)
        return replace(config, stages=2 if specialization.sizes.m > 56 else 3)

    plan = Kernels.planned
    monkeypatch.setattr(Kernels, "planned", planned)
    f, w = gemmc.jit(lambda x, w: x @ w.T, target="sm_80", config=SMALL), on_gpu(W)
    counts = []
    for rows in (40, 50, 33, 64, 57, 48, 65):
        found = f(on_gpu(np.resize(X, (rows, X.shape[1]))), w)
        np.testing.assert_array_equal(found.values, np.resize(PRODUCT, found.shape))
        counts.append(len(general_calls))
    assert counts == [1, 1, 1, 2, 2, 2, 3]


def test_a_new_class_borrows_no_shortcut_where_configs_are_tuned(general_calls, monkeypatch):
    monkeypatch.setattr("gemmc.frontend.jit.m_buckets.winners", lambda key: {"a GPU": {}})
    f, w = gemmc.jit(lambda x, w: x @ w.T, target="sm_80", config=SMALL), on_gpu(W)
    for rows in (40, 33, 50):
        f(on_gpu(np.resize(X, (rows, X.shape[1]))), w)
    assert len(general_calls) == 2


def test_a_layer_that_gathers_takes_a_shortcut_with_new_tokens(general_calls):
    @gemmc.jit(target="sm_80", config=SMALL)
    def f(x, w, p, choice, ends, place):
        y = gemmc.matmul(x[choice // 4], w.mT, ends=ends) * p.flatten()[choice, None]
        return y[place].sum(1)

    stack, counts = np.stack([W, -W]), []
    for tokens in (9, 16, 12, 11, 17):
        ids, p = np.random.default_rng(tokens).integers(0, 2, (2, tokens, 4))
        choice, ends = ids.argsort(None), np.bincount(ids.flat).cumsum()
        arrays = X[:tokens], stack, p.astype(np.float32), choice, ends
        found = f(*map(on_gpu, arrays), on_gpu(choice.argsort().reshape(tokens, 4)))
        factors = ((1 - 2 * ids) * p).sum(1, keepdims=True)
        np.testing.assert_array_equal(found.values, PRODUCT[:tokens] * factors)
        counts.append(len(general_calls))
    assert counts == [1, 1, 1, 1, 2]


def test_a_sweep_takes_a_shortcut_with_rows_of_a_new_length(general_calls):
    f, x = gemmc.jit(without_product(lambda x: x.sum(1)), target="sm_80"), array(3, 80)
    for length in (40, 64, 33, 80):
        found = f(on_gpu(x)[:, :length])
        np.testing.assert_array_equal(found.values, x[:, :length].astype(np.float32).sum(1))
    assert len(general_calls) == 2


def test_rows_that_misalign_a_result_get_a_kernel_of_their_own(general_calls):
    f = gemmc.jit(lambda x, w: (x @ w.T).T, target="sm_80", config=SMALL)
    x, w = on_gpu(X), on_gpu(W)
    for rows in (15, 16, 15, 12):
        np.testing.assert_array_equal(f(x[:rows], w).values, PRODUCT[:rows].T)
    assert len(general_calls) == 2


def test_a_shortcut_sees_numbers_keywords_constants_and_closures(general_calls):
    sign = 1

    @gemmc.jit(target="sm_80", config=SMALL)
    def f(x, w, alpha=2.0, *, negate=False):
        return (x @ w.T * (-alpha if negate != (sign < 0) else alpha),)

    x, w, out = on_gpu(X[:3]), on_gpu(W), on_gpu(PRODUCT[:3])
    cases = [({}, 2), ({"alpha": 0.5}, 0.5), ({"negate": True}, -2), ({"out": out}, 2)]
    for keywords, factor in cases * 2:
        (y,) = f(x, w=w, **keywords)
        np.testing.assert_array_equal(y.values, factor * PRODUCT[:3])
    assert len(general_calls) == 3
    for sign in (-1, 1):
        for _ in range(2):
            np.testing.assert_array_equal(f(x, w)[0].values, 2 * sign * PRODUCT[:3])
    assert len(general_calls) == 5


def test_a_shortcut_sees_new_defaults_attributes_and_arguments_that_only_seem_equal(general_calls):
    class Mode(str):
        sign = 1

    class Layer:
        scale = 2

        @gemmc.jit(target="sm_80", config=SMALL)
        def forward(self, x, w, mode, alpha=1.0):
            return x @ w.T * (alpha * self.scale * getattr(mode, "sign", 1))

    layer, x, w, plus, minus = Layer(), on_gpu(X[:3]), on_gpu(W), Mode("a"), Mode("a")
    minus.sign = -1

    def check(mode, factor):
        for _ in range(2):
            np.testing.assert_array_equal(layer.forward(x, w, mode).values, factor * PRODUCT[:3])

    check(plus, 2)
    check(minus, -2)
    Layer.forward.__wrapped__.__defaults__ = (3.0,)
    check(plus, 6)
    layer.scale = -2
    check(plus, -6)
    assert len(general_calls) == 3


def test_a_warm_group_takes_a_shortcut(monkeypatch):
    f = gemmc.jit(lambda x, w, alpha: x @ w.T * alpha, target="sm_80", config=SMALL)
    x, w = on_gpu(X), on_gpu(W)
    f.grouped([(x[:6], w, 1.0), (x[:26], w[:4], 1.0)])
    monkeypatch.setattr(f, "_trace", None)
    for alpha in (0.0, -0.0, 2.0):
        first, second = f.grouped([(x[9:], w[4:], 3.0), (x[:5], w, alpha)], stream=8)
        np.testing.assert_array_equal(first.values, 3 * PRODUCT[9:, 4:])
        assert second.values.tobytes() == (alpha * PRODUCT[:5]).tobytes()
    assert [launch["stream"] for launch in logged("launch")] == [DeviceArrays.stream, 8, 8, 8]


def test_a_warm_group_with_further_launches_takes_a_shortcut(monkeypatch):
    f = gemmc.jit(lambda x, w: (x @ w.T).max(axis=1), target="sm_80", config=SMALL)
    x, w = on_gpu(X), on_gpu(W)
    f.grouped([(x[:6], w), (x[:26], w[:4])])
    monkeypatch.setattr(f, "_trace", None)
    for start in (9, 12):
        first, second = f.grouped([(x[start:], w[4:]), (x[:5], w)])
        np.testing.assert_array_equal(first.values, PRODUCT[start:, 4:].max(axis=1))
        np.testing.assert_array_equal(second.values, PRODUCT[:5].max(axis=1))
    assert len(logged("launch")) == 6


def test_a_warm_batch_invariant_group_gives_each_layer_its_own_kernel(monkeypatch):
    f = gemmc.jit(lambda x, w: x @ w.T, target="sm_80", batch_invariant=True)
    x, w = on_gpu(X), on_gpu(W)
    used, launch = [], Groups.launch
    monkeypatch.setattr(Groups, "launch", lambda *a: used.append(a[0]) or launch(*a))
    f.grouped([(x[:6], w), (x[:26], w[:3]), (x[:2], w)])
    monkeypatch.setattr(f, "_trace", None)
    first, second, third = f.grouped([(x[9:], w[5:]), (x[:5], w), (x[7:9], w)])
    np.testing.assert_array_equal(first.values, PRODUCT[9:, 5:])
    np.testing.assert_array_equal(second.values, PRODUCT[:5])
    np.testing.assert_array_equal(third.values, PRODUCT[7:9])
    wide, narrow = used[:2]
    assert wide is not narrow and used[2:] == [narrow, wide]


def test_tuning_finds_the_fastest_leaves_the_arrays_and_is_remembered(
    monkeypatch, tmp_path, capsys
):
    def add(x, w, c):
        return x @ w.T + c

    monkeypatch.setattr(tuning_store, "path", lambda: tmp_path / "tuning.json")
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    x, w, c = on_gpu(X[:3]), on_gpu(W), on_gpu(PRODUCT[:3])
    options = {"target": "sm_80", "config": {"split_k": 1}}
    planned = gemmc.jit(add, **options).compile(x, w, c)
    elsewhere = [on_gpu(each.values, "ampere") for each in (x, w, c)]
    untuned = gemmc.jit(add, **options).compile(*elsewhere)
    monkeypatch.setattr(driver, "milliseconds", lambda ptx: 2.0 if ptx == planned.ptx else 1.0)
    monkeypatch.setattr("gemmc.runtime.timing._WARM_UP_ROUNDS", 0)
    with driver.capturing(DeviceArrays.stream):
        assert gemmc.jit(add, tune=True, **options).compile(x, w, c).config == planned.config
    assert "cannot measure during graph capture" in capsys.readouterr().err

    gemmc.jit(add, tune=True, **options)(x, w, c, out=c)
    np.testing.assert_array_equal(c.values, 2 * PRODUCT[:3])
    (entry,) = json.loads(tuning_store.path().read_text())["winners"]
    assert (entry["gpu"], entry["microseconds"]) == ("hopper (sm_90)", 1000)
    driver.log.clear()
    for tune in (False, True):
        later = gemmc.jit(add, tune=tune, **options).compile(x[:2], w, c[:2])
        assert later.config != planned.config
        assert json.loads(json.dumps(later.config)) == entry["config"]
    assert not logged("launch")
    assert gemmc.jit(add, **options).compile(*elsewhere).config == untuned.config


def test_a_call_is_planned_for_its_card_and_a_named_target_for_a_typical_one(monkeypatch):
    cards, plan = [], layer_plans._plan

    def recorded(workload, sizes, target, *others):
        cards.append(target.card)
        return plan(workload, sizes, target, *others)

    monkeypatch.setattr(layer_plans, "_plan", recorded)
    monkeypatch.setattr(Kernels, "get", lambda *_: None)
    gemmc.jit(lambda x, w: x @ w.T).compile(on_gpu(X), on_gpu(W))
    gemmc.jit(lambda x, w: x @ w.T, max_sms=3).compile(X, W)
    gemmc.jit(lambda x, w: x @ w.T).compile(X, W, target="sm_90a")
    assert cards[0] == Card("hopper (sm_90)", 4, 1024, 10**9, 10**9, (2, 1, 1, 0, 0, 0, 0))
    assert (cards[1].sms, cards[1].clusters[:3]) == (3, (1, 1, 0))
    assert cards[2].name == "a typical H100"


def test_a_second_class_of_m_starts_the_layers_other_kernels(monkeypatch):
    started = []
    monkeypatch.delenv("GEMMC_COMPILE_AHEAD")
    monkeypatch.setattr(Programs, "start", lambda _, jobs, *urgent: started.extend(jobs))
    f, w = gemmc.jit(lambda x, w: x @ w.T), on_gpu(W)
    for rows in (3, 4):
        f(on_gpu(X[:rows]), w)
    assert not started
    f(on_gpu(np.resize(X, (9, X.shape[1]))), w)
    monkeypatch.setattr(Kernels, "get", lambda self, specialization, target, config: config)
    needed = {f.compile(np.resize(X, (m, X.shape[1])), W) for m in (2, 77, 1000, 16384)}
    assert needed <= {job.config for job in started}


def test_the_kernels_of_other_cuts_and_of_sweeps_are_foreseen(monkeypatch):
    started = set()
    monkeypatch.delenv("GEMMC_COMPILE_AHEAD")
    monkeypatch.setattr(Programs, "start", lambda _, jobs, *urgent: started.update(jobs))
    f, card = gemmc.jit(lambda x, w: x @ w.T, target="sm_90a"), TARGETS["sm_90a"].card

    def call_and_form(m):
        arguments = [np.empty((rows, 1023), np.float16) for rows in (m, 4096)]
        return (call := f._trace(arguments, (), None, needs_data=False)), f._specialize(call)

    f._start_other_rows(*call_and_form(16), "sm_90a", card)
    needed = {job for m in (30, 700, 5000) for job in f._jobs_for(*call_and_form(m), None)}
    assert any(job.problem.is_sweep for job in needed) and needed <= started
