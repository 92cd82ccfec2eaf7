"""Runs the check, the tests and the benchmarks on this GPU, and writes a report to send to us.

The report names the GPU, its driver and the releases of gemmc, Python and PyTorch. Paths, the
user's name and the host's are taken out of it. It is whole after each step, so Ctrl-C loses little.
"""

from __future__ import annotations

import argparse
import csv
import getpass
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from bench import report_plugin as journals
from bench.report_plugin import FAILED, PASSED, SKIPPED, STARTED, Entry
from gemmc.runtime.devices.architectures import driver_release, model_of
from gemmc.runtime.errors import Error
from gemmc.runtime.support.files import write_atomically
from gemmc.runtime.support.release import release

ROOT = Path(__file__).resolve().parents[1]
STEPS = ("check", "tests", "benchmarks")

_PROFILE = (sys.executable, "-m", "gemmc.tools.profile.main")
_SWEEPS = (
    "--A=bf16,e4m3,s8",
    "--operation=block_scaled_gemm --A=e2m1,e4m3",
    "--operation=blockwise_gemm",
)
_SIZES = ("--m=16,512,8192", "--n=8192", "--k=8192")
_SUITES = ("dense", "layouts", "gelu", "fp8_row", "grouped", "w4a16")
_COMMAND_SECONDS = 900
# A file of tests is given up after so many crashes, faults and hangs.
_MOST_ACCIDENTS = 3
_MESSAGE_LENGTH = 300


class Report:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sections: dict[str, Sequence[str]] = {}

    def set(self, title: str, lines: Sequence[str]) -> None:
        if title not in self._sections:
            print(title, flush=True)
        self._sections[title] = lines
        blocks = ("\n".join([f"## {name}", "", *body, ""]) for name, body in self._sections.items())
        write_atomically(self._path, "\n".join(blocks).encode(errors="backslashreplace"))


def anonymous(text: str) -> str:
    """A path in the checkout becomes relative. Other paths, and the names, go."""
    text = text.replace(f"{ROOT}{os.sep}", "")
    # These may have spaces, at which the pattern for any path would stop.
    for folder in (ROOT, sys.prefix, tempfile.gettempdir(), os.path.expanduser("~")):
        text = re.sub(rf"(?<![\w.]){re.escape(str(folder))}\b", "/…", text)
    text = re.sub(r"""(['"])~?/[^'"\n]*\1|(?<![\w)\]/])~?/[^\s'",;)\]]+""", "<path>", text)
    text = re.sub(r"(GPU|MIG)-[0-9a-f-]{36}", "<gpu>", text)
    names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    with suppress(OSError, KeyError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.I)
    return text


def _message(text: str) -> str:
    """Only an error's first line: the others may show a process's whole environment."""
    return anonymous(text.strip().partition("\n")[0])[:_MESSAGE_LENGTH]


def run(
    command: Sequence[str],
    seconds: float,
    progress: Callable[[], object] = lambda: None,
    settings: Mapping[str, str] = {},
) -> tuple[str, str]:
    """Its output, and how it failed if it did. The time starts anew when `progress` changes."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **settings},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            seen, since = progress(), time.monotonic()
            while child.poll() is None and time.monotonic() < since + seconds:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.2)
                if (now := progress()) != seen:
                    seen, since = now, time.monotonic()
            status = child.poll()
        finally:
            # Whatever it started goes too, or a hung kernel would keep the GPU.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                child.wait(10)
        log.seek(0)
        output = log.read()
    if status is None:
        return output, f"hung for {seconds:g} s"
    if status < 0:
        return output, f"crashed ({signal.strsignal(-status)})"
    return output, f"ended with status {status}" * bool(status)


def _printed(command: Sequence[str]) -> list[str]:
    output, failure = run(command, _COMMAND_SECONDS)
    return [*anonymous(output).splitlines(), *([f"It {failure}."] if failure else [])]


def run_tests(file: Path, seconds: float, journal: Path) -> dict[str, Entry]:
    """After a crash, a fault or a hang, a new process goes on with the file's other tests."""
    journal.write_text("")
    # A test's name starts at the root, and must not show the folders above it.
    root = ROOT if file.is_relative_to(ROOT) else file.parent
    command = [sys.executable, "-m", "pytest", "--gpu", "-p", journals.__name__, str(file)]
    command.append(f"--rootdir={root}")
    settings = {journals.JOURNAL: str(journal), "PYTEST_ADDOPTS": "-p no:cacheprovider"}
    name = str(file.relative_to(root))
    for _ in range(_MOST_ACCIDENTS):
        before = journals.read(journal)
        output, failure = run(command, seconds, lambda: journal.stat().st_size, settings)
        entries = journals.read(journal)
        if entries.pop(journals.ALL_DONE, None):
            return entries
        if entries == before:
            last = output.strip().rpartition("\n")[2]
            return entries | {name: (FAILED, f"pytest {failure} before a test began: {last}")}
        unfinished = [test for test, (state, _) in entries.items() if state == STARTED]
        # Between two tests, pytest ends with a status of its own after a fault.
        for test in unfinished or [name] * (not failure.startswith("ended")):
            journals.write(journal, test, FAILED, f"it {failure or 'ended its process'}")
    return journals.read(journal) | {name: (FAILED, "any later tests of this file were left out")}


def _summary(entries: Mapping[str, Entry], files: str) -> Iterator[str]:
    counts = Counter(state for state, _ in entries.values())
    yield (
        ", ".join(f"{counts[state]} {state}" for state in (PASSED, FAILED, SKIPPED)) + f"; {files}"
    )
    for test, (state, error) in entries.items():
        if state == FAILED:
            file, separator, case = test.partition("::")
            yield f"{file}{separator}{_message(case)}: {_message(error)}"


def _report_tests(report: Report, paths: Sequence[Path], seconds: float, folder: Path) -> None:
    found = [file for path in paths for file in sorted(path.rglob("test_*.py")) or [path]]
    files = list(dict.fromkeys(found))
    entries: dict[str, Entry] = {}
    for number, file in enumerate(files, 1):
        entries |= run_tests(file, seconds, folder / "journal")
        lines = list(_summary(entries, f"{number} of {len(files)} files"))
        report.set("Tests", lines)
        print(f"  {lines[0]}", flush=True)


def profiled(flags: Sequence[str], folder: Path) -> list[str]:
    """A line for each row of gemm-profile's, which keeps those that it finished before a hang."""
    with tempfile.TemporaryDirectory(dir=folder) as rows:
        lines = _printed([*_PROFILE, *flags, "--verbose=false", f"--output={rows}/rows"])
        for path in Path(rows).glob("*.csv"):
            lines += [
                f"{row['m']}x{row['n']}x{row['k']} {row['Disposition']}, "
                f"{row['Runtime'] or '?'} ms: {row['Operation']}"
                for row in csv.DictReader(path.read_text().splitlines())
            ]
    return [line for line in lines if line.strip()]


def _report_benchmarks(report: Report, targets: Sequence[str], folder: Path) -> None:
    for target in targets:
        for sweep in _SWEEPS:
            peers = ["--providers=cublas"] * (target == targets[0] and "operation" not in sweep)
            flags = [f"--target={target}", *sweep.split(), *_SIZES, *peers]
            report.set(f"gemm-profile {' '.join(flags)}", profiled(flags, folder))
    if _version("torch"):
        for suite in _SUITES:
            report.set(f"python -m bench {suite}", _printed([sys.executable, "-m", "bench", suite]))


def _version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return ""


def _write(options: argparse.Namespace, folder: Path) -> None:
    model = model_of(0)
    model.check_supported(0)
    # The user's own cache may hold tuned configs, and this is a report on the GPU's own target.
    os.environ.update(GEMMC_CACHE_DIR=str(folder / "cache"), GEMMC_NATIVE="1", GEMMC_DEVICE="cuda")
    report = Report(options.output)
    machine = [
        f"GPU: {model}",
        f"Target: {model.targets[0]}",
        f"Driver: {driver_release()}",
        f"gemmc: {release()}",
        f"Python: {platform.python_version()} on {platform.machine()}",
        f"PyTorch: {_version('torch') or 'none, so its tests and benchmarks are left out'}",
    ]
    report.set("Machine", machine)
    if "check" in options.steps:
        report.set("Check", _printed([*_PROFILE, "--check-gpu"]))
    if "benchmarks" in options.steps:
        _report_benchmarks(report, model.targets, folder)
    if "tests" in options.steps:
        _report_tests(report, [path.resolve() for path in options.tests], options.seconds, folder)
    report.set("End", ["Every step has run."])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/report.txt"))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument(
        "--tests",
        nargs="+",
        type=Path,
        default=[ROOT / "test" / "numerics", ROOT / "test"],
        help="files and folders of tests, in the order to run them",
    )
    parser.add_argument("--seconds", type=float, default=300, help="after which a test has hung")
    options = parser.parse_args()
    if missing := [path for path in options.tests if not path.exists()]:
        parser.error(f"--tests: there is no {missing[0]}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            _write(options, Path(folder))
    except (Error, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(f"Interrupted. The report so far is in {options.output}.") from None
    print(f"The report is in {options.output}. Please read it before you send it.")


if __name__ == "__main__":
    main()
