"""The learned factor between a kernel's analytic time and its measured one, and its files.

A small network gives the factor from the `features`. One ships for each target that has been
measured, and `gemm-profile --calibrate` stores one for a user's own card.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gemmc.dialect.hardware.targets import Target
from gemmc.passes.planning import features
from gemmc.passes.planning.analytic import Array
from gemmc.passes.planning.candidate import Candidate
from gemmc.runtime.errors import Error
from gemmc.runtime.support import files
from gemmc.runtime.support.environment import cache_folder
from gemmc.runtime.support.notices import say_once

VERSION = 1
# The factor's logarithm stays within this, so that far from any data the analysis still counts.
REACH = 1.0
_MAX_BYTES = 2**24
_DIGITS = 4
# BLAS multiplies so few rows on one thread. Waking more takes longer, above all on a busy machine.
_BATCH = 64


@dataclass(frozen=True, eq=False)
class Correction:
    """`mainloops` names the kinds that it was fitted on, and `low` and `high` each feature's range.

    Each of the `layers` is a matrix whose last row is the bias.
    """

    mainloops: frozenset[str]
    low: Array
    high: Array
    layers: Sequence[Array]

    def covers(self, mainloops: set[str]) -> bool:
        """Corrected times cannot be compared with others, so it serves all candidates or none."""
        return mainloops <= self.mainloops

    def __call__(self, inputs: Array) -> Array:
        count, width = inputs.shape
        batches = np.pad(inputs, ((0, -count % _BATCH), (0, 0))).reshape(-1, _BATCH, width)
        return np.exp(REACH * np.tanh(self.activations(batches)[-1].ravel()[:count]))

    def activations(self, inputs: Array) -> list[Array]:
        """What enters each layer, and what leaves the last. A feature's range becomes -1 to 1."""
        middle, half = (self.high + self.low) / 2, (self.high - self.low) / 2
        scale = np.divide(1, half, out=np.zeros_like(half), where=half > 0)
        scaled = inputs - middle
        scaled *= scale
        found = [scaled.clip(-1, 1, out=scaled)]
        for layer in self.layers:
            sums = found[-1] @ layer[:-1]
            sums += layer[-1]
            found.append(sums if layer is self.layers[-1] else np.maximum(sums, 0, out=sums))
        return found

    def encoded(self) -> bytes:
        def rounded(array: Array) -> list[Any]:
            return list(array.astype(float).round(_DIGITS).tolist())

        ranges = zip(features.NAMES, rounded(self.low), rounded(self.high), strict=True)
        contents = {
            "version": VERSION,
            "mainloops": sorted(self.mainloops),
            "features": list(ranges),
            "layers": list(map(rounded, self.layers)),
        }
        lines = (f' "{key}": {json.dumps(value)}' for key, value in contents.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def mainloop_kind(candidate: Candidate) -> str:
    copies = "+".join(sorted({copy.via for copy in candidate.copies}))
    narrows = " narrowing" * any(path.narrowed for path in candidate.recipe.paths)
    return f"{candidate.atom.name} {candidate.config.schedule} {copies}{narrows}"


def shipped_path(target: str) -> Path:
    return Path(__file__).with_name("corrections") / f"{target}.json"


def calibration_path(card: str, target: str) -> Path:
    words = re.findall(r"[A-Za-z0-9]+", f"{card} {target}")
    return cache_folder() / f"calibration-{'-'.join(words)}.json"


def correction_for(target: Target) -> Correction | None:
    return _correction_for(target.card.name, target.name)


@cache
def _correction_for(card: str, target: str) -> Correction | None:
    """It is read once, so that a process never changes its choice."""
    try:
        if os.path.exists(path := calibration_path(card, target)):
            return read(path)
    except Error as error:
        say_once(f"no calibration is used: {error}")
    return shipped(target)


def shipped(target: str) -> Correction | None:
    return read(path) if (path := shipped_path(target)).exists() else None


def read(path: Path) -> Correction:
    again = "run gemm-profile --calibrate again, or delete it"
    try:
        contents = json.loads(files.read_at_most(path, _MAX_BYTES))
        if (
            contents["version"] != VERSION
            or tuple(x[0] for x in contents["features"]) != features.NAMES
        ):
            raise Error(f"{path}: it was fitted by another release of gemmc; {again}")
        low, high = np.array([each[1:] for each in contents["features"]], np.float32).T
        layers = [np.array(layer, np.float32, ndmin=2) for layer in contents["layers"]]
        correction = Correction(frozenset(contents["mainloops"]), low, high, layers)
        if not (
            layers
            and layers[-1].shape[1] == 1
            and np.isfinite(correction(np.array([low, high]))).all()
        ):
            raise ValueError("it gives no number")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise Error(f"{path}: it is damaged ({error!r}); {again}") from None
    return correction
