"""Compiles in the background: their order, their number, and what a call waits for."""

import threading

import numpy as np
import pytest

import gemmc
from gemmc.frontend.compile import background
from gemmc.frontend.jit import kernels
from gemmc.runtime.format.description import Scalar


@pytest.fixture
def queue(monkeypatch):
    monkeypatch.setattr(background, "worker_limit", lambda: 2)
    return background.Background()


def test_an_urgent_task_passes_the_others_which_leave_it_a_core(queue):
    done, gate = [], threading.Event()
    queue.submit({"first": gate.wait, "second": lambda: done.append("second")})
    queue.submit({"urgent": lambda: done.append("urgent")}, is_urgent=True)
    queue.take_over("urgent")
    assert done == ["urgent"]
    gate.set()
    queue.wait()
    assert done == ["urgent", "second"]


def test_a_task_that_is_taken_over_never_runs_and_a_failure_stops_no_other(queue):
    def fail():
        gate.wait()
        raise gemmc.Error("no")

    done, gate = [], threading.Event()
    queue.submit({"failing": fail, "a": lambda: done.append("a"), "b": lambda: done.append("b")})
    queue.take_over("a")
    gate.set()
    queue.wait()
    assert done == ["b"]


def test_one_background_compile_serves_every_split_and_raster(monkeypatch):
    def linear(x, w):
        return x @ w.T + 1

    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, (rows, 320)).astype(np.float16) for rows in (70, 130))
    fields = {"tile": (32, 32, 32), "warps": (1, 1), "stages": 2}
    first = gemmc.jit(linear, target="sm_80", config=fields | {"split_k": 2})
    specialization = first.specialize(x, w)
    first._kernels.start(specialization, "sm_80", None, is_urgent=True)
    first.compile(x, w)
    monkeypatch.setattr(kernels, "_compile", None)
    for split, raster in ((3, 1), (5, 2)):
        f = gemmc.jit(linear, target="sm_80", config=fields | {"split_k": split, "raster": raster})
        kernel = f.compile(x, w)
        assert (kernel.config["split_k"], kernel.config["raster"]) == (split, raster)
        assert f"raster = {raster} " in kernel.mlir and f"split_k = {split} " in kernel.mlir
        assert Scalar("i32", str(raster)) in kernel.program.variants[0].launches[0].parameters
        np.testing.assert_array_equal(kernel(x, w), linear(x.astype(float), w.astype(float)))
