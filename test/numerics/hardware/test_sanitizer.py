"""Has NVIDIA's checker watch what the simulator cannot: the hardware's accesses and barriers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gemmc.dialect.plan.config import SCHEDULES

CASES = Path(__file__).with_name("sanitized_cases.py")


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [*SCHEDULES, "ampere", "clustered", "swapped"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, schedule):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the path")
    # Otherwise each probe that cuda-python makes for a newer driver symbol is an error.
    command = [sanitizer, f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=9"]
    command += [sys.executable, "-m", "pytest", "-q", "--gpu", "-k", schedule, CASES]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "6 passed" in run.stdout
