"""The simulator as the device of last resort."""

import io
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.kernels import tiny

from gemmc.runtime import Error, Kernel, SimulatorError, device_for, gpu_unavailable_reason
from gemmc.runtime.devices import simulated

X = np.ones((4, 5), np.float32)


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")


def run_without_a_gpu(script, *args):
    environment = {**os.environ, "GEMMC_DEVICE": "", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", script, *args]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_a_saved_kernel_runs_without_a_gpu_or_the_compiler(tmp_path):
    Kernel(tiny.axpy()).save(tmp_path / "axpy.gemm")
    script = """
import sys, numpy, gemmc.runtime
def loaded(*names):
    return [name for name in names if name in sys.modules]
print(loaded("cuda.bindings", "gemmc.simulator", "ml_dtypes", "rich"))
kernel, x = gemmc.runtime.load(sys.argv[1]), numpy.ones((1, 1), "float32")
print(kernel(2, x, x), kernel(3, x, x))
print(loaded("mlir", "torch", "gemmc.dialect", "gemmc.passes", "gemmc.lowering"))
"""
    run = run_without_a_gpu(script, tmp_path / "axpy.gemm")
    assert run.stdout == "[]\n[[3.]] [[4.]]\n[]\n"
    assert run.stderr.count("there is no GPU, so kernels run on the CPU simulator") == 1


def test_forcing_a_missing_gpu(monkeypatch):
    if gpu_unavailable_reason() is None:
        pytest.skip("there is a GPU")
    monkeypatch.setenv("GEMMC_DEVICE", "cuda")
    with pytest.raises(Error, match=r"GEMMC_DEVICE=cuda, but .*; unset it"):
        Kernel(tiny.axpy())(1, X, X)


@pytest.mark.parametrize("name", ["GEMMC_DEVICE", "GEMMC_SIMULATOR_SEED", "GEMMC_SIMULATOR_LIMIT"])
def test_a_bad_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "gpu")
    with pytest.raises(Error, match=f"{name} is 'gpu'; it must be"):
        Kernel(tiny.axpy())(1, X, X)


def test_the_simulator_has_the_default_target_and_no_streams():
    assert device_for([]).target == "sm_90a"
    with pytest.raises(Error, match="stream= was given"):
        Kernel(tiny.axpy())(1, X, X, stream=0)


def test_a_vast_problem_is_refused_before_its_result_is_allocated():
    vast = np.broadcast_to(X[0], (2**40, 5))
    with pytest.raises(Error, match=r"the limit is 2,147,483,648; .*GEMMC_SIMULATOR_LIMIT="):
        Kernel(tiny.axpy())(1, vast, vast)


@pytest.mark.parametrize(("shape", "work"), [(("M", "N"), 20), (("4", "5"), 89)])
def test_the_limit_can_be_moved(monkeypatch, shape, work):
    monkeypatch.setenv("GEMMC_SIMULATOR_LIMIT", str(work - 1))
    with pytest.raises(Error, match=f"about {work} multiply-adds"):
        Kernel(tiny.axpy(shape=shape))(1, X, X)
    monkeypatch.setenv("GEMMC_SIMULATOR_LIMIT", str(work))
    assert (Kernel(tiny.axpy(shape=shape))(1, X, X) == 2).all()


@pytest.mark.parametrize(
    "fault",
    [{"x": ("arg1_address + 4", "4 * arg1_stride0")}, {"out": tiny.matrix(1)}],
    ids=["reads one element too far", "writes an argument"],
)
def test_a_stray_access_is_caught_even_inside_a_larger_buffer(fault):
    kernel = Kernel(tiny.axpy(tiny.axpy_variant(launches=(tiny.axpy_launch(**fault),))))
    with pytest.raises(SimulatorError, match="axpy: on the simulator"):
        kernel(1, X[:2], X[:2])


def test_memory_that_no_launch_wrote_reads_as_nan():
    twice = tiny.axpy_twice().variants[0]
    never_run = replace(twice.launches[1], repeats="0")
    for launches in ((never_run,), twice.launches[1:]):
        assert np.isnan(Kernel(tiny.axpy(replace(twice, launches=launches)))(1, X, X)).all()


def test_the_seed_decides_a_race(monkeypatch):
    launch = tiny.axpy_launch(out=("arg3_address", "0"))
    kernel = Kernel(tiny.axpy(tiny.axpy_variant(launches=(launch,))))
    rows = np.arange(3, dtype=np.float32).reshape(3, 1)

    def winner(seed):
        monkeypatch.setenv("GEMMC_SIMULATOR_SEED", str(seed))
        return kernel(0, rows, rows)[0, 0]

    winners = [winner(seed) for seed in range(8)]
    assert len(set(winners)) > 1
    assert winners == [winner(seed) for seed in range(8)]


@pytest.mark.parametrize(("patience", "shown"), [(0, True), (60, False)])
def test_only_a_long_launch_shows_progress(monkeypatch, patience, shown):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(simulated, "_SECONDS_BEFORE_PROGRESS", patience)
    Kernel(tiny.axpy())(1, X, X)
    assert ("simulating axpy" in terminal.getvalue()) == shown
