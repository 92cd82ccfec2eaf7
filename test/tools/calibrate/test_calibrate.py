"""Calibration: what it learns, what it stores, and what becomes of files that it cannot read."""

import json
import lzma
import os
import random
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.tools import ROOT, error_of

from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.plan.workload import Sizes
from gemmc.passes.planning import correction, ranked
from gemmc.passes.planning.search import cost_model
from gemmc.runtime import Error, gpu_unavailable_reason
from gemmc.tools.calibrate import fitting, main, timings
from gemmc.tools.calibrate.kinds import KINDS
from gemmc.tools.calibrate.layers import DENSE, Layer
from gemmc.tools.calibrate.sampling import plan_trials, predicted_points
from gemmc.tools.profile.cli.options import parse_options
from gemmc.tools.profile.worker import DeviceInfo

LINEAR = KINDS["linear"]
ADA = TARGETS["sm_89"].on(replace(TARGETS["sm_89"].card, name="L40S (sm_89)", sms=142))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    correction._correction_for.cache_clear()
    yield
    correction._correction_for.cache_clear()


def profile(flags, module):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "test"), *sys.path])}
    command = [sys.executable, "-m", module, *shlex.split(flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


def made_up(count):
    """Timings of a card on which a product takes half as long again unless it is swapped."""
    generator, points = random.Random(0), []
    for sizes in (LINEAR.draw(generator) for _ in range(count)):
        entries = ranked(LINEAR.workload, sizes, ADA, {})[:12]
        slowed = {e.config: e.cycles * (1.5 - e.config.swap_ab / 2) / 2e9 for e in entries}
        points.append(timings.Point("linear", sizes, slowed))
    return timings.Timings("sm_89", ADA.card, points)


def test_a_calibration_changes_the_choice_on_its_card_alone(monkeypatch, capsys):
    def swaps(target):
        shapes = [Sizes(m, 5000, 3000) for m in (256, 700, 1500, 3000, 5500, 9000)]
        firsts = (ranked(LINEAR.workload, sizes, target, {})[0] for sizes in shapes)
        return sum(entry.config.swap_ab for entry in firsts)

    monkeypatch.setattr(fitting, "_STEPS", 500)
    monkeypatch.setattr(main, "KINDS", {"linear": LINEAR})
    other = ADA.on(replace(ADA.card, name="another"))
    before = swaps(ADA)
    main.store_if_better(made_up(200), ADA)
    assert "It is now" in capsys.readouterr().out
    correction._correction_for.cache_clear()
    assert swaps(ADA) == 6 > before == swaps(other)


def test_work_that_was_not_timed_keeps_its_choices(monkeypatch):
    other = KINDS["fp8 by blocks"]
    before = timings.Timings("sm_89", ADA.card, predicted_points(other, ADA))
    monkeypatch.setattr(fitting, "_STEPS", 500)
    monkeypatch.setattr(main, "KINDS", {kind.name: kind for kind in (LINEAR, other)})
    main.store_if_better(made_up(200), ADA)
    fitted = correction.read(correction.calibration_path(ADA.card.name, "sm_89"))
    assert fitting.examples_of([before]).score(fitted).mean < 1.005


def test_a_fit_that_is_no_better_or_has_too_little_to_go_by_is_not_stored(monkeypatch, capsys):
    monkeypatch.setattr(fitting, "_STEPS", 1)
    monkeypatch.setattr(main, "KINDS", {"linear": LINEAR})
    with pytest.raises(Error, match="too few"):
        main.store_if_better(made_up(20), ADA)
    main.store_if_better(made_up(200), ADA)
    assert "no better" in capsys.readouterr().out
    assert not correction.calibration_path(ADA.card.name, "sm_89").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"version": 2}, "another release"),
        (lambda x: x | {"features": [["gone", 0, 1]]}, "another release"),
        (lambda x: x | {"layers": x["layers"][1:]}, "damaged"),
        (lambda x: x | {"layers": x["layers"][:1]}, "damaged"),
        (lambda x: x | {"layers": []}, "damaged"),
        (lambda x: [x], "damaged"),
    ],
)
def test_a_calibration_that_cannot_be_read_gives_way_with_a_notice(change, message, capsys):
    target, shipped = TARGETS["sm_90a"], correction.shipped_path("sm_90a")
    path = correction.calibration_path(target.card.name, "sm_90a")
    path.write_text(json.dumps(change(json.loads(shipped.read_text()))))
    assert correction.correction_for(target).encoded() == shipped.read_bytes()
    notice = capsys.readouterr().err
    assert message in notice and str(path) in notice and "--calibrate again" in notice


def test_timings_come_back_as_stored_and_others_are_refused(tmp_path):
    path, stored = tmp_path / "t.xz", made_up(3)
    path.write_bytes(stored.encoded())
    found = timings.read(path)
    assert (found.target, found.card) == (stored.target, stored.card)
    for point, original in zip(found.points, stored.points, strict=True):
        assert point[:2] == original[:2]
        assert point.seconds == pytest.approx(original.seconds, rel=1e-3)
    text = lzma.decompress(stored.encoded())
    for data, message in (
        (stored.encoded()[:200], "damaged"),
        (text, "damaged"),
        (lzma.compress(text.replace(b'"linear"', b'"newer"')), "unknown kind 'newer'"),
        (lzma.compress(text.replace(b'"version":1', b'"version":2')), "format version 2"),
        (lzma.compress(text.replace(b'"microseconds":[', b'"microseconds":[-')), "not positive"),
    ):
        path.write_bytes(data)
        with pytest.raises(Error, match=message):
            timings.read(path)


def test_trials_keep_to_their_kernels_and_go_beyond_the_favourites():
    target = TARGETS["sm_90a"]
    trials = plan_trials(LINEAR, cost_model(LINEAR.workload, 0, target, {}), 20, 60, seed=0)
    assert len({config.as_compiled for trial in trials for config in trial.configs}) <= 60
    places = []
    for trial in trials:
        order = [entry.config for entry in ranked(LINEAR.workload, trial.sizes, target, {})]
        places.append(list(map(order.index, trial.configs)))
    first = np.concatenate(places[:5])
    assert min(first) < 5 and np.median(first) > 24
    assert min(map(min, places)) == 0


def test_a_layer_is_held_out_in_both_orientations():
    assert 0.15 < np.mean([layer.is_held_out for layer in DENSE]) < 0.25
    assert all(Layer(k, n).is_held_out == Layer(n, k).is_held_out for n, k, _ in DENSE)


def test_it_needs_a_gpu_and_takes_no_sweep():
    with pytest.raises(Error, match="needs a GPU"):
        main.calibrate(DeviceInfo("the simulator", "sm_90a"), None, 1, 0)
    with pytest.raises(Error, match="cannot take --m"):
        parse_options(["--calibrate", "--m=16"])
    with pytest.raises(Error, match="add --calibrate"):
        parse_options(["--calibration-seconds=5"])


def test_another_cards_timings_are_not_added_to():
    card = replace(ADA.card, name="another")
    main.timings_path(ADA.on(card)).write_bytes(made_up(1).encoded())
    with pytest.raises(Error, match="it holds timings of L40S"):
        main.calibrate(DeviceInfo("another", "sm_89", card=card), None, 1, 0)


def test_a_run_on_a_fake_gpu_adds_to_the_timings(monkeypatch):
    if not gpu_unavailable_reason():
        pytest.skip("the real driver is here")
    monkeypatch.setenv("GEMMC_DEVICE", "cuda")
    card = replace(ADA.card, name="hopper (sm_90)")
    earlier = timings.Timings("sm_90a", card, [made_up(1).points[0]._replace(kind="experts")])
    path = correction.calibration_path("hopper (sm_90)", "sm_90a").with_suffix(".timings.xz")
    path.write_bytes(earlier.encoded())
    flags = "--calibrate --calibration-seconds=1 --calibration-kinds='4-bit weights,gated experts'"
    run = profile(flags, "support.fake.calibration_gpu")
    assert "too few" in error_of(run) and "warning" not in run.stderr
    kept, *points = timings.read(path).points
    assert kept.sizes == earlier.points[0].sizes
    # The fake takes 2 ms for a launch, and groups have one ahead of the product.
    found = {(p.kind, round(seconds, 6)) for p in points for seconds in p.seconds.values()}
    assert found == {("4-bit weights", 0.002), ("gated experts", 0.004)}
