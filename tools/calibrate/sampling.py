"""Chooses what to time. A kernel takes a second to compile and serves any size, so few must do."""

from __future__ import annotations

import itertools
import random
from typing import NamedTuple

import numpy as np

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config
from gemmc.dialect.plan.workload import Sizes
from gemmc.passes.planning.analytic import Array
from gemmc.passes.planning.cost import CONTENDING, CostModel
from gemmc.passes.planning.search import cost_model
from gemmc.tools.calibrate.kinds import Kind
from gemmc.tools.calibrate.timings import Point

_CONFIGS_PER_TRIAL = 32
_PREDICTED_POINTS = 40
# The share of the problems that are kept. The longest would take most of the time.
_KEPT = 0.97
# A config that the model finds this many times slower than its best teaches it nothing.
_PLAUSIBLE = 2
# The scales of the noise on a cost's logarithm: kernels are picked under each in turn, so that some
# are the model's favourites and others would show where it is wrong.
_NOISES = (0.01, 0.03, 0.06, 0.12)


class Trial(NamedTuple):
    """Configs to time side by side, and about how long a call takes."""

    sizes: Sizes
    configs: list[Config]
    rough_seconds: float


def plan_trials(kind: Kind, model: CostModel, count: int, kernels: int, seed: int) -> list[Trial]:
    """About `count` trials, whose configs need at most so many `kernels`."""
    draws, noise = random.Random(f"{kind.name} {seed}"), np.random.default_rng(seed)
    hertz = model.candidates[0].target.card.hertz
    estimates: list[tuple[Sizes, Array]] = []
    for sizes in (kind.draw(draws) for _ in range(count)):
        seconds = model.estimate(sizes, [sizes.m]).cycles[0] / hertz
        estimates.append((sizes, np.where(seconds < _PLAUSIBLE * seconds.min(), seconds, np.inf)))
    longest = np.quantile([seconds.min() for _, seconds in estimates], _KEPT)
    estimates = [(sizes, seconds) for sizes, seconds in estimates if seconds.min() <= longest]

    def noisy(seconds: Array, scale: float, among: Array) -> Array:
        """The plausible positions `among` those given, from the best."""
        positions = np.argwhere(among & np.isfinite(seconds))
        costs = np.log(seconds[tuple(positions.T)]) - noise.gumbel(0, scale, len(positions))
        return positions[costs.argsort()]

    compiled = np.zeros((len(model.candidates), len(model.splits)), bool)
    turns = zip(itertools.cycle(estimates), itertools.cycle(_NOISES))
    for (_, seconds), scale in itertools.islice(turns, kernels):
        for number, split in noisy(seconds, scale, ~compiled)[:1]:
            compiled[number] |= model.codes[model.codes[:, split].argmax()]

    def configs(seconds: Array) -> list[Config]:
        chosen = noisy(seconds, _NOISES[-1], compiled)[:_CONFIGS_PER_TRIAL]
        return [model.config(n, s) for n, s in chosen]

    return [Trial(sizes, configs(each), float(each.min())) for sizes, each in estimates]


def predicted_points(kind: Kind, target: Target) -> list[Point]:
    """What the model now says of that work, in the form of timings."""
    model, draws = cost_model(kind.workload, 0, target, {}), random.Random(kind.name)
    points = []
    for sizes in (kind.draw(draws) for _ in range(_PREDICTED_POINTS)):
        seconds = model.estimate(sizes, [sizes.m]).cycles[0] / target.card.hertz
        plausible = np.argwhere(seconds < CONTENDING * seconds.min())
        plausible = plausible[seconds[tuple(plausible.T)].argsort()]
        # From the best on, ever more thinly.
        ranks = np.geomspace(1, len(plausible), _CONFIGS_PER_TRIAL).round().astype(int) - 1
        times = {model.config(n, s): float(seconds[n, s]) for n, s in plausible[ranks]}
        points.append(Point(kind.name, sizes, times))
    return points
