"""`gemm-profile --calibrate`: fits the cost model to the GPU at hand, and stores the result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemmc.dialect.hardware.targets import Target, find_target
from gemmc.passes.planning.correction import calibration_path, correction_for
from gemmc.runtime.errors import Error
from gemmc.runtime.support import files
from gemmc.runtime.support.environment import make_cache_folder
from gemmc.tools.calibrate import timings
from gemmc.tools.calibrate.collecting import collect
from gemmc.tools.calibrate.fitting import examples_of, fit
from gemmc.tools.calibrate.kinds import KINDS
from gemmc.tools.calibrate.sampling import predicted_points
from gemmc.tools.calibrate.timings import Timings
from gemmc.tools.profile.worker import DeviceInfo, Worker

# Fewer held-out points cannot tell a better model from a lucky one.
_FEWEST_POINTS = 30
# The compiles must not keep the worker from feeding the GPU.
_NICENESS = 5


def calibrate(
    device: DeviceInfo, worker: Worker, seconds: float, seed: int, names: Sequence[str] = ()
) -> None:
    """Adds to the timings that the card has already, so that a further run improves the fit.

    It times the kinds of work with those `names`, or else all.
    """
    if device.card is None:
        raise Error("--calibrate times kernels, so it needs a GPU")
    make_cache_folder()
    target = find_target(device.target).on(device.card)
    path = timings_path(target)
    found = timings.read(path) if path.exists() else Timings(target.name, target.card, [])
    if (found.target, found.card.name) != (target.name, target.card.name):
        raise Error(
            f"{path}: it holds timings of {found.card.name} as {found.target}; move it away"
        )
    print(f"Timing kernels on {device.name} for about {seconds:.0f} s. Keep other work off it.")
    kinds = [kind for kind in KINDS.values() if kind.name in names or not names]
    os.nice(_NICENESS)
    for points in collect(target, worker, kinds, seconds, seed + len(found.points)):
        found.points.extend(points)
        files.write_atomically(path, found.encoded())
        count = sum(len(point.seconds) for point in points)
        print(f"  {points[0].kind}: {count} timings of {len(points)} problems", flush=True)
    print(f"The timings are in '{path}'.")
    store_if_better(found, target)


def timings_path(target: Target) -> Path:
    return calibration_path(target.card.name, target.name).with_suffix(".timings.xz")


def store_if_better(found: Timings, target: Target) -> None:
    if sum(point.is_held_out for point in found.points) < _FEWEST_POINTS:
        raise Error("these timings are too few to fit to; run it again, which adds to them")
    # One factor serves all work, so what was not timed is held to its present estimates.
    timed = {point.kind for point in found.points}
    untimed = (kind for kind in KINDS.values() if kind.name not in timed)
    held = [point for kind in untimed for point in predicted_points(kind, target)]
    examples = examples_of([replace(found, points=found.points + held)])
    current = correction_for(target)
    fitted = fit(examples.where(~examples.is_held_out), current)
    tested = examples.where(examples.is_held_out & np.isin(examples.kinds, [*timed]))
    before, after = map(tested.score, (current, fitted))
    print(f"On layers that were left out of the fit, the choice was {before}.")
    if after.mean >= before.mean:
        print("The new fit is no better, so the model stays as it is.")
        return
    path = calibration_path(target.card.name, target.name)
    files.write_atomically(path, fitted.encoded())
    print(f"It is now {after}.\nLater processes plan by '{path}'.")
