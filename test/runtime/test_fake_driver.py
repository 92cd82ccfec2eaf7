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
    files = [HERE / name for name in ("fake_driver_cases.py", "test_launch.py", "test_tables.py")]
    files.append(HERE.parent / "frontend" / "fake_driver_calls.py")
    files.append(HERE / "fake_driver_dlpack.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.fake.driver", "--gpu", *files]
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
