"""The report that a GPU's owner sends, made on the fake driver from tests that misbehave."""

import socket
import subprocess
import sys

import pytest
from support.fake.processes import on_the_fake_driver
from support.tools import ROOT

QUICK = "--config=tile=16x32x32,atom=mma,schedule=multistage,split_k=1"
TESTS = """
import getpass, os, socket, time
import pytest

def test_passes(): pass
def test_crashes(): os.abort()
def test_skips(): pytest.skip()
def test_faults(): os.environ["RUINED"] = "1"; raise OSError("CUDA_ERROR_ILLEGAL_ADDRESS")
def test_follows_a_fault(): assert "RUINED" not in os.environ
def test_tells():
    raise OSError(f"{getpass.getuser()}@{socket.gethostname()} lacks {__file__}\\n{os.environ}")
"""


def report(*words, **settings):
    """Its children do without a fake driver, which would only slow their start."""
    start = "import os; os.environ.pop('PYTHONPATH', ''); from bench.report import main; main()"
    command = [sys.executable, "-c", start, *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **settings)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return pytest.importorskip("bench.report")


def write_tests(folder, text):
    option = "def pytest_addoption(parser): parser.addoption('--gpu', action='store_true')"
    (folder / "conftest.py").write_text(option)
    (folder / "test_some.py").write_text(text)
    return folder / "test_some.py"


def test_it_survives_its_tests_and_tells_nothing_private(tmp_path):
    write_tests(tmp_path, TESTS)
    (tmp_path / "test_broken.py").write_text("import nothing_of_that_name")
    environment = on_the_fake_driver(
        CUDA_VISIBLE_DEVICES=6, LOGNAME="winifred", TOKEN="secret", PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
    )
    output = tmp_path / "report.txt"
    run = report("--steps", "tests", "--tests", tmp_path, "--output", output, env=environment)
    assert run.returncode == 0, run.stderr
    text = output.read_text()
    for expected in (
        "GPU: b200 (sm_100)\nTarget: sm_100a\nDriver: for CUDA 12.2\ngemmc: ",
        "2 passed, 4 failed, 1 skipped; 2 of 2 files",
        "No module named 'nothing_of_that_name'",
        "test_some.py::test_crashes: it crashed (Aborted)",
        "test_faults: OSError: CUDA_ERROR_ILLEGAL_ADDRESS",
        "test_tells: OSError: <name>@<name> lacks <path>\n",
        "Every step has run.",
    ):
        assert expected in text
    for private in ("winifred", "secret", tmp_path.name, str(ROOT), f"@{socket.gethostname()}"):
        assert private not in text


def test_a_hang_is_ended_with_all_that_it_started(script, tmp_path):
    # The pipe ends when the last process that holds it does.
    pipe = tmp_path / "pipe"
    subprocess.run(["mkfifo", pipe], check=True)
    with subprocess.Popen(["cat", pipe]) as reader:
        command = ["sh", "-c", f"exec 3>{pipe}; echo so far; sleep 100 & wait"]
        assert script.run(command, 1) == ("so far\n", "hung for 1 s")
        assert reader.wait(20) == 0


def test_paths_and_names_are_taken_out(script, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setenv("LOGNAME", "ann")
    for text, expected in (
        ("no /home/Ann Lee/x.py:3, or ~/y", "no <path>, or <path>"),
        ("'/mnt/a b/c' of pytest-of-ann", "<path> of pytest-of-<name>"),
        (f"{ROOT}/test/a.py cannot do 3 GB/s or 1 / 2", "test/a.py cannot do 3 GB/s or 1 / 2"),
        ("on GPU-5f1e0a2c-1111-2222-3333-0123456789ab", "on <gpu>"),
    ):
        assert script.anonymous(text) == expected


def test_a_sweep_gives_a_line_for_each_row(script, tmp_path):
    *_, line = script.profiled(["--m=8", "--n=16", "--k=32", "--mode=dry_run", QUICK], tmp_path)
    assert line.startswith("8x16x32 not_run, ? ms: gemmc_sm")


def test_it_needs_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = report("--output", tmp_path / "report.txt")
    assert run.stderr.startswith("error: cannot use cuda:0: ")
    assert not (tmp_path / "report.txt").exists()
