"""Decides what to compile for on a GPU, where the user names no target.

A target that has never run on hardware must first pass a check on that model of GPU.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from gemmc.runtime.devices.architectures import model_of
from gemmc.runtime.errors import Error
from gemmc.runtime.support.notices import say_once


class Choice(NamedTuple):
    """`notice` tells the user why the target is not the GPU's own, if they did not ask for that."""

    target: str
    notice: str = ""


def default_for(ordinal: int) -> Choice:
    model = model_of(ordinal)
    model.check_supported(ordinal)
    native, portable = model.targets[0], model.targets[-1]
    if native == portable:
        return Choice(native)
    if setting := os.environ.get("GEMMC_NATIVE", ""):
        if setting not in ("0", "1"):
            raise Error(
                f"GEMMC_NATIVE is {setting!r}; it must be 1 for {native}, 0 for {portable} or unset"
            )
        return Choice(native if setting == "1" else portable)

    # Other GPUs do not even pay for these imports.
    from gemmc.runtime.devices.check_process import FAILED, PASSED
    from gemmc.runtime.devices.check_verdicts import verdict_for

    verdict = verdict_for(ordinal, model)
    if verdict.outcome == PASSED:
        return Choice(native)
    advice = (
        "`gemm-profile --check-gpu` checks again, and GEMMC_NATIVE=0 silences this"
        if verdict.outcome == FAILED
        else "the next process tries again, and so does `gemm-profile --check-gpu`"
    )
    notice = f"{verdict.worded(model)}. Using the portable {portable} code instead; {advice}"
    return Choice(portable, notice)


def target_for(ordinal: int) -> str:
    target, notice = default_for(ordinal)
    if notice:
        say_once(notice)
    return target
