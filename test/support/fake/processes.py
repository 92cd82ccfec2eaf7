"""The environment for a process that runs on the fake driver, as do all that it starts."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from gemmc.runtime import gpu_unavailable_reason

HERE = Path(__file__).parent


def on_the_fake_driver(**settings):
    """FAKE_FAULT says how the check of native kernels goes wrong: see `break_the_check`."""
    if gpu_unavailable_reason() is None:
        pytest.skip("the real driver is here")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the fake driver needs Linux and a C compiler")
    paths = [HERE / "startup", HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "GEMMC_DEVICE": "", "GEMMC_NATIVE": ""}
    return {**os.environ, **own, **{name: str(value) for name, value in settings.items()}}
