"""The pytest plugin of `bench.report`. It writes each test to a journal as it starts and ends.

So a test that takes its process with it is known, and the next process goes on after it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Generator
from pathlib import Path

import pytest

JOURNAL = "GEMMC_REPORT_JOURNAL"
STARTED, PASSED, SKIPPED, FAILED = "started", "passed", "skipped", "failed"
# Stands in the journal in place of a test, once none is left.
ALL_DONE = "all done"

Entry = tuple[str, str]


def read(journal: Path) -> dict[str, Entry]:
    """Each test's latest state, and the error that goes with it."""
    lines = journal.read_text().split("\n")[:-1]
    return {test: (state, error) for test, state, error in map(json.loads, lines)}


def write(journal: Path, test: str, state: str, error: str = "") -> None:
    with journal.open("a") as file:
        file.write(json.dumps([test, state, error]) + "\n")


def _journal() -> Path:
    return Path(os.environ[JOURNAL])


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    done = read(_journal())
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.skipped:
        write(_journal(), report.nodeid, SKIPPED)
    elif report.failed:
        write(_journal(), report.nodeid, FAILED, report.longreprtext.splitlines()[-1])


def pytest_sessionfinish(session: pytest.Session) -> None:
    entries = read(_journal())
    if all(entries.get(item.nodeid, (STARTED,))[0] != STARTED for item in session.items):
        write(_journal(), ALL_DONE, PASSED)


def pytest_runtest_logstart(nodeid: str) -> None:
    write(_journal(), nodeid, STARTED)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed or report.when == "call" or report.skipped:
        error = call.excinfo.exconly() if call.excinfo and report.failed else ""
        write(_journal(), item.nodeid, report.outcome, error)
        if "CUDA_ERROR_" in error or "CUDA error" in error:
            item.session.shouldstop = "a kernel's fault makes every later call in its process fail"
    return report
