"""Which target a GPU gets. Each program here, and the check that it starts, has the fake driver."""

import json
import subprocess
import sys

import pytest
from support.fake.processes import on_the_fake_driver
from support.tools import run_tool

from gemmc.dialect.hardware.targets import TARGETS
from gemmc.runtime import Error
from gemmc.runtime.devices import check_process, check_verdicts, default_target
from gemmc.runtime.devices.architectures import Model, capability_of
from gemmc.runtime.devices.check_process import (
    FAILED,
    PASSED,
    PREPARING,
    RUNNING,
    UNDECIDED,
    Verdict,
    run_check,
)
from gemmc.tools.profile.cli.options import parse_options

# Its place among the fake driver's GPUs.
B200 = 6
ASK = f"from gemmc.runtime.devices import gpu_of; print(gpu_of({B200}).target)"
CHECKING = "gemmc: checking the sm_100a kernels on b200 (sm_100), before their first use\n"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def cache(kernels):
    """It keeps the compiled kernels, but no verdict."""
    for path in kernels.glob("check-*"):
        path.unlink()
    return kernels


def start(script, cache, **settings):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=on_the_fake_driver(GEMMC_CACHE_DIR=cache, **settings),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True},
    )


def finish(process):
    printed, said = process.communicate(timeout=200)
    assert process.returncode == 0, said
    return printed.split(), said


def outcomes(cache):
    return [json.loads(path.read_text())["outcome"] for path in cache.glob("check-*.json")]


def test_processes_that_start_together_check_once_and_then_use_the_native_target(cache):
    script = f"{ASK}; import sys; assert 'mlir' not in sys.modules"
    first, second = map(finish, [start(script, cache), start(script, cache)])
    assert first[0] == second[0] == ["sm_100a"]
    assert first[1] + second[1] == CHECKING
    assert outcomes(cache) == [PASSED]


def test_after_wrong_results_a_call_runs_portable_code_even_in_a_capture(cache):
    script = """if True:
        import numpy as np, gemmc
        from gemmc.runtime import arrays
        from support.fake import driver
        from support.fake.arrays import DeviceArray, DeviceArrays, on_gpu
        arrays._libraries[DeviceArray] = DeviceArrays()
        x = on_gpu(np.ones((16, 32), np.float16), "b200")
        f = gemmc.jit(lambda x: x @ x.T, config={"tile": (16, 32, 32), "split_k": 1})
        with driver.capturing(DeviceArrays.stream) as launches:
            y = f(x)
        launches.pop()()
        print(y.values.min(), y.values.max(), f.compile(x).program.variants[0].target)
    """
    printed, said = finish(start(script, cache, FAKE_FAULT="wrong"))
    assert printed == ["32.0", "32.0", "sm_89"]
    (notice,) = said.removeprefix(CHECKING).splitlines()
    assert "sm_100a kernels FAILED their check on b200 (sm_100): for bf16, " in notice
    assert "elements are wrong. Using the portable sm_89 code" in notice

    # The profiler's answer is the same, with no new check, until it is asked for one.
    environment = on_the_fake_driver(GEMMC_CACHE_DIR=cache)
    run = run_tool("profile.main", "--device-info", f"--devices={B200}", env=environment)
    assert "target sm_89" in run.stdout and notice.removeprefix("gemmc: ") in run.stderr
    run = run_tool("profile.main", "--check-gpu", f"--devices={B200}", env=environment)
    assert run.stdout == "the sm_100a kernels passed their check on b200 (sm_100)\n", run.stderr
    assert outcomes(cache) == [PASSED]


@pytest.mark.parametrize(
    ("fault", "outcome", "reason"),
    [
        ("hang", FAILED, "the kernel for bf16 did not finish in 1 s"),
        ("old driver", FAILED, "the driver, for CUDA 12.2, is too old"),
        ("no memory", UNDECIDED, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_a_check_fails_unless_the_machine_is_to_blame(cache, monkeypatch, fault, outcome, reason):
    seconds = 1 if fault == "hang" else ""
    settings = {"GEMMC_CACHE_DIR": cache, "FAKE_FAULT": fault, "GEMMC_CHECK_SECONDS": seconds}
    for name, value in on_the_fake_driver(**settings).items():
        monkeypatch.setenv(name, value)
    verdict = run_check(B200, Model("b200", (10, 0)))
    assert verdict.outcome == outcome and reason in verdict.reason


@pytest.mark.parametrize(
    ("step", "ending", "verdict"),
    [
        (RUNNING, "os.abort()", (FAILED, "it ended its process (Aborted)")),
        (RUNNING, "os._exit(0)", (FAILED, "it ended its process (status 0)")),
        (RUNNING, "os.kill(os.getpid(), 9)", (UNDECIDED, "it ended its process (Killed)")),
        (PREPARING, "raise OSError('no')", (UNDECIDED, "it ended its process (OSError: no)")),
    ],
)
def test_a_child_that_dies_is_judged_by_its_last_step(monkeypatch, step, ending, verdict):
    script = f"import os; print('gemmc check {step}: it', flush=True); {ending}"
    monkeypatch.setattr(check_process, "_CHILD", script)
    assert run_check(0, Model("any", (10, 0))) == verdict


def test_hopper_a_named_target_and_a_saved_kernel_never_check(cache):
    script = """if True:
        import sys, numpy as np, gemmc
        from gemmc.runtime import Kernel, arrays, device_for
        from support.fake.arrays import DeviceArray, DeviceArrays, on_gpu
        arrays._libraries[DeviceArray] = DeviceArrays()
        x = on_gpu(np.ones((16, 32), np.float16), "b200")
        config = {"atom": "mma", "schedule": "multistage", "tile": (16, 32, 32), "split_k": 1}
        f = gemmc.jit(lambda x: x @ x.T, target="sm_100a", config=config)
        saved = Kernel.from_bytes(f.compile(x).to_bytes())
        print(device_for([]).target, saved(x).values.min())
        assert "gemmc.runtime.devices.check_process" not in sys.modules
    """
    assert finish(start(script, cache)) == (["sm_90a", "32.0"], "")


def test_the_profilers_check_takes_no_sweep():
    with pytest.raises(Error, match="takes only --devices"):
        parse_options(["--check-gpu", "--m=8"])


def test_each_target_is_that_of_its_own_gpu():
    for name in TARGETS:
        fallback = ("sm_89",) if capability_of(name) > (9, 0) else ()
        assert Model("", capability_of(name)).targets == (name, *fallback)


class Machine:
    """In this process, a GPU whose checks are counted and not run."""

    def __init__(self, monkeypatch, cache):
        self.checks, self.outcome = 0, PASSED
        self.name, self.driver, self.release = "B300", "580", "1"
        monkeypatch.setenv("GEMMC_NATIVE", "")
        monkeypatch.setenv("GEMMC_CACHE_DIR", str(cache))
        monkeypatch.setattr(default_target, "model_of", lambda _: Model(self.name, (10, 3)))
        monkeypatch.setattr(check_verdicts, "driver_release", lambda: self.driver)
        monkeypatch.setattr(check_verdicts, "release", lambda: self.release)
        monkeypatch.setattr(check_verdicts, "run_check", self._check)
        monkeypatch.setattr(check_verdicts, "_verdicts", {})

    def _check(self, ordinal, model):
        self.checks += 1
        return Verdict(self.outcome)

    def new_process(self):
        check_verdicts._verdicts.clear()
        return default_target.target_for(0), self.checks


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize("changed", ["name", "driver", "release"])
def test_a_verdict_holds_for_one_model_driver_and_release(machine, changed):
    machine.outcome = FAILED
    assert machine.new_process() == machine.new_process() == ("sm_89", 1)
    machine.outcome = PASSED
    setattr(machine, changed, "another")
    assert machine.new_process() == machine.new_process() == ("sm_103a", 2)


def test_a_check_that_could_not_run_holds_for_its_process(machine, capsys):
    machine.outcome = UNDECIDED
    assert machine.new_process() == ("sm_89", 1)
    assert "could not be checked on B300 (sm_103). Using the portable" in capsys.readouterr().err
    machine.outcome = PASSED
    assert default_target.target_for(1) == "sm_89"
    assert machine.new_process() == ("sm_103a", 2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "[" * 10**5,
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace(PASSED, "fine"),
    ],
)
def test_a_damaged_verdict_is_replaced(machine, tmp_path, damage):
    machine.new_process()
    (path,) = tmp_path.glob("check-*.json")
    path.write_text(damage(path.read_text()))
    assert machine.new_process() == machine.new_process() == ("sm_103a", 2)


def test_the_check_needs_no_cache_folder(machine, monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert machine.new_process() == ("sm_103a", 1)
    assert "lasts only as long as this process" in capsys.readouterr().err


def test_the_environment_overrides_the_check(machine, monkeypatch):
    for setting, target in (("0", "sm_89"), ("1", "sm_103a")):
        monkeypatch.setenv("GEMMC_NATIVE", setting)
        assert machine.new_process() == (target, 0)
    monkeypatch.setenv("GEMMC_NATIVE", "yes")
    with pytest.raises(Error, match="it must be 1 for sm_103a, 0 for sm_89 or unset"):
        machine.new_process()
