"""Fits a correction to timings, and scores the choices that it makes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmc.dialect.hardware.targets import Target, find_target
from gemmc.dialect.plan.config import Config
from gemmc.passes.planning import features
from gemmc.passes.planning.analytic import Array
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.correction import REACH, Correction, mainloop_kind
from gemmc.passes.planning.cost import CostModel, ways_of
from gemmc.passes.planning.search import cost_model
from gemmc.runtime.errors import Error
from gemmc.tools.calibrate.kinds import KINDS, Kind
from gemmc.tools.calibrate.timings import Point, Timings

_WIDTHS = (len(features.NAMES), 48, 32, 1)
_STEPS, _POINTS_PER_STEP = 24000, 48
_LEARNING_RATE, _WEIGHT_DECAY = 5e-3, 0.5
_FINE_TUNING = 0.2
# Errors in a time's logarithm count as their square up to this, and beyond it as their size.
_NOISE = 0.02
# What matters is the order within a point. The level counts only this much.
_LEVEL_WEIGHT = 0.1
# A config counts for less by a factor of e for each such distance from the best.
_FOCUS = 0.15


class Score(NamedTuple):
    """The chosen configs' times over the best ones': their geometric mean, and the tail."""

    points: int
    mean: float
    percentile_95: float
    worst: float

    def __str__(self) -> str:
        return (
            f"{self.mean - 1:.1%} slower than the best on average, at most "
            f"{self.percentile_95 - 1:.1%} on 95% of {self.points} points, "
            f"and {self.worst - 1:.1%} at worst"
        )


class Examples(NamedTuple):
    """A row for each point, and a column for each of its configs. Times are logarithms of cycles.

    Rows are filled up with their own first entry, and there `is_real` is false.
    """

    features: Array
    analytic: Array
    measured: Array
    is_real: Array
    kinds: Array
    is_held_out: Array
    mainloops: frozenset[str]

    @property
    def is_grouped(self) -> Array:
        return np.array([not KINDS[kind].workload.tiles.are_uniform for kind in self.kinds])

    def where(self, rows: Array) -> Examples:
        return self._replace(**{name: getattr(self, name)[rows] for name in self._fields[:-1]})

    def losses(self, correction: Correction | None) -> Array:
        """For each point, the time of the config that the model picks over that of the best."""
        predicted = self.analytic
        if correction:
            flat = self.features.reshape(-1, self.features.shape[-1])
            predicted = predicted + np.log(correction(flat)).reshape(predicted.shape)
        picked = np.take_along_axis(self.measured, predicted.argmin(axis=1)[:, None], axis=1)
        return np.exp(picked[:, 0] - self.measured.min(axis=1))

    def score(self, correction: Correction | None) -> Score:
        losses = self.losses(correction)
        mean, tail = np.exp(np.log(losses).mean()), np.quantile(losses, 0.95)
        return Score(len(losses), float(mean), float(tail), float(losses.max()))


def examples_of(timings: Iterable[Timings]) -> Examples:
    rows: list[tuple[Array, Array, Array, Point]] = []
    mainloops: set[str] = set()
    for each in timings:
        target = find_target(each.target).on(each.card)
        for kind, group in itertools.groupby(each.points, lambda point: point.kind):
            points = list(group)
            candidates = _candidates(KINDS[kind], points, target)
            mainloops |= set(map(mainloop_kind, candidates.values()))
            rows += _rows(points, candidates, target)
    if not rows:
        raise Error("there are no timings to fit to")
    width = max(len(row[1]) for row in rows)

    def filled(arrays: Iterable[Array]) -> Array:
        padded = [np.concatenate([x, x[:1].repeat(width - len(x), axis=0)]) for x in arrays]
        return np.array(padded, np.float32)

    inputs, analytic, measured, sources = zip(*rows, strict=True)
    return Examples(
        features=filled(inputs),
        analytic=filled(analytic),
        measured=filled(measured),
        is_real=np.arange(width) < np.array(list(map(len, measured)))[:, None],
        kinds=np.array([point.kind for point in sources]),
        is_held_out=np.array([point.is_held_out for point in sources]),
        mainloops=frozenset(mainloops),
    )


def _candidates(kind: Kind, points: list[Point], target: Target) -> dict[Config, Candidate]:
    """By the config without its split. One that this release cannot build is passed over."""
    found = {}
    for config in dict.fromkeys(_unsplit(config) for point in points for config in point.seconds):
        with suppress(Error):
            found[config] = cost_model(kind.workload, 0, target, config.to_dict()).candidates[0]
    return found


def _unsplit(config: Config) -> Config:
    return replace(config, split_k=1)


def _rows(
    points: list[Point], candidates: dict[Config, Candidate], target: Target
) -> Iterator[tuple[Array, Array, Array, Point]]:
    numbers = {config: number for number, config in enumerate(candidates)}
    model = CostModel(list(candidates.values()), [1]) if candidates else None
    for point in points:
        configs = [config for config in point.seconds if _unsplit(config) in numbers]
        if model and len(configs) > 1:
            chosen = np.array([numbers[_unsplit(config)] for config in configs])
            ways = ways_of([config.split_k for config in configs])
            cycles, inputs = model.uncorrected(point.sizes, chosen, ways)
            measured = np.array([point.seconds[config] for config in configs]) * target.card.hertz
            yield inputs, np.log(cycles), np.log(measured), point


def fit(examples: Examples, start: Correction | None = None) -> Correction:
    """By Adam, at a rate that falls to zero. It goes on from `start`, if given, and more gently."""
    generator = np.random.default_rng(0)
    start, pace = (start, _FINE_TUNING) if start else (_untrained(examples, generator), 1)
    layers = [layer.copy() for layer in start.layers]
    correction = replace(start, mainloops=start.mainloops | examples.mainloops, layers=layers)
    means, squares = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
    for step in range(1, _STEPS + 1):
        batch = examples.where(generator.integers(0, len(examples.kinds), _POINTS_PER_STEP))
        rate = pace * _LEARNING_RATE * min(step / 100, 1 - step / _STEPS)
        gradients = _gradients(correction, batch)
        for layer, gradient, mean, square in zip(layers, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            layer -= rate * (mean / (np.sqrt(square) + 1e-8) + _WEIGHT_DECAY * layer)
    return correction


def _untrained(examples: Examples, generator: np.random.Generator) -> Correction:
    """One whose factor is 1."""
    layers = [
        (generator.standard_normal((ins + 1, outs)) / math.sqrt(ins)).astype(np.float32)
        for ins, outs in itertools.pairwise(_WIDTHS)
    ]
    layers[-1][:] = 0
    ranges = np.quantile(examples.features[examples.is_real], (0.001, 0.999), axis=0)
    low, high = ranges.round(3).astype(np.float32)
    return Correction(examples.mainloops, low, high, layers)


def _gradients(correction: Correction, batch: Examples) -> list[Array]:
    *inputs, last = correction.activations(batch.features.reshape(-1, _WIDTHS[0]))
    squashed = np.tanh(last).reshape(batch.measured.shape)
    predicted = batch.analytic + REACH * squashed
    # A config matters if it is fast, and also if the model takes it to be.
    behind = np.minimum(*(x - x.min(axis=1, keepdims=True) for x in (batch.measured, predicted)))
    weights = batch.is_real * np.exp(-behind / _FOCUS)
    weights /= weights.sum(axis=1, keepdims=True)
    errors = predicted - batch.measured
    level = (weights * errors).sum(axis=1, keepdims=True)
    slopes = np.clip((errors - level) / _NOISE, -1, 1)
    slopes -= (weights * slopes).sum(axis=1, keepdims=True)
    slopes += _LEVEL_WEIGHT * np.clip(level / _NOISE, -1, 1)
    back = (weights * slopes * (1 - squashed**2)).reshape(-1, 1)
    gradients = []
    for layer, entering in zip(correction.layers[::-1], inputs[::-1], strict=True):
        gradients.append(np.vstack([entering.T @ back, back.sum(axis=0)]))
        back = back @ layer[:-1].T * (entering > 0)
    return gradients[::-1]
