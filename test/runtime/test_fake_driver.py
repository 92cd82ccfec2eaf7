"""Runs the GPU code path, through the real cuda-python, where there is no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gemmc.runtime import gpu_unavailable_reason

HERE = Path(__file__).parent


def test_the_gpu_path_on_a_fake_driver():
    if gpu_unavailable_reason() is None:
        pytest.skip("the real driver is here")
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the fake driver needs Linux and a C compiler")
    names = ("fake_driver_cases", "call/test_launch", "call/test_tables", "fake_driver_dlpack")
    files = [
        *(HERE / f"{name}.py" for name in names),
        HERE.parent / "frontend/fake_driver_calls.py",
        HERE.parent / "frontend/jax_backend/fake_driver_cases.py",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.fake.driver", "--gpu", *files]
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
