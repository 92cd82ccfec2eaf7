"""The files of a run: CSV, JUnit and the plot.

The first two are complete after every row, so an interrupted run loses none.
"""

from __future__ import annotations

import csv
import importlib.util
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from xml.etree import ElementTree

from gemmc.runtime.errors import Error
from gemmc.runtime.support.files import write_atomically
from gemmc.tools.profile.cli import list_files
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.sweep_flags import COLUMNS
from gemmc.tools.profile.report.screen import describe_row, results_of, tensors_of
from gemmc.tools.profile.rows import FAILED, INCORRECT, NOT_RUN, NOT_SUPPORTED, Row, header

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_JUNIT_START = b'<?xml version="1.0" encoding="UTF-8"?>\n<testsuite name="gemm-profile">\n'
_JUNIT_END = b"</testsuite>\n"

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_PLOT_AXES = ("m", "n", "k", "batch_count", "num_groups")
_MAX_LABELS = 16


def csv_line(cells: Iterable[str]) -> str:
    """A spreadsheet would run a cell that starts like a formula, so it gets an apostrophe."""

    def inert(cell: str) -> str:
        is_formula = re.match(r"\s*[-+=@]", cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    line = io.StringIO()
    csv.writer(line).writerow(map(inert, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def csv_header(operation: str, options: Options) -> str:
    return csv_line([*(column for column, _ in options.tags), *header(operation)])


def csv_row(row: Row, options: Options) -> str:
    return csv_line([*(value for _, value in options.tags), *row.cells()])


class Reports:
    """A file is made by its first row, so none holds just a header or replaces one for nothing."""

    def __init__(self, options: Options, operations: Sequence[str]) -> None:
        self._options = options
        self.written: list[str] = []
        columns = [column for column, _ in options.tags]
        for column in columns:
            if columns.count(column) > 1 or any(column in header(each) for each in COLUMNS):
                raise Error(f"--tags: the report already has a column '{column}'")
        for operation in operations:
            for path in filter(None, (self._csv_path(operation), self._junit_path(operation))):
                check_writable(path)
            if self._appends(path := self._csv_path(operation)):
                _continuation(path, csv_header(operation, options))

    def add(self, row: Row) -> None:
        if path := self._csv_path(row.operation):
            self._add_to_csv(path, row)
        if path := self._junit_path(row.operation):
            self._add_to_junit(path, row)

    def _csv_path(self, operation: str) -> str:
        output = self._options.output
        return output and f"{output.removesuffix('.csv')}.{operation}.csv"

    def _junit_path(self, operation: str) -> str:
        output = self._options.junit_output
        base = output.removesuffix(".xml").removesuffix(".junit")
        return output and f"{base}.{operation}.junit.xml"

    def _appends(self, path: str) -> bool:
        return self._options.append and os.path.isfile(path) and os.path.getsize(path) > 0

    def _add_to_csv(self, path: str, row: Row) -> None:
        header, line = csv_header(row.operation, self._options), csv_row(row, self._options)
        if path in self.written:
            _extend(path, _encoded(line))
            return
        if self._appends(path):
            _extend(path, _encoded(_continuation(path, header) + line))
        else:
            write_atomically(path, _encoded(header + line))
        self.written.append(path)

    def _add_to_junit(self, path: str, row: Row) -> None:
        case = _test_case(row, self._options) + b"\n"
        if path in self.written:
            _extend(path, case, _JUNIT_END)
        else:
            write_atomically(path, _JUNIT_START + case + _JUNIT_END)
            self.written.append(path)


def check_writable(path: str) -> None:
    """Before any work is spent on what could not be kept."""
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        raise Error(f"{path}: cannot write it: there is no folder '{folder}'")
    is_locked = os.path.exists(path) and not os.access(path, os.W_OK)
    if os.path.isdir(path) or is_locked or not os.access(folder, os.W_OK):
        raise Error(f"{path}: cannot write it: it is a folder, or it or its folder is read-only")


def _extend(path: str, data: bytes, ending: bytes = b"") -> None:
    """Adds `data` before the file's `ending`. A full disk leaves the file as it was."""
    try:
        with open(path, "r+b" if ending else "ab", buffering=0) as file:
            start = file.seek(-len(ending), os.SEEK_END) if file.seekable() else 0
            try:
                rest = data + ending
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                with suppress(OSError):
                    file.truncate(file.seek(start))
                    file.write(ending)
                raise
    except OSError as error:
        raise Error(f"{path}: cannot write it: {error.strerror}") from None


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _continuation(path: str, header_line: str) -> str:
    """What must come before a new row. Rows of other columns would spoil the file."""
    with open(path, "rb") as file:
        start = file.read(list_files.MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
        file.seek(-1, os.SEEK_END)
        ending = file.read()
    expected = _encoded(header_line).decode().removesuffix("\n")
    if not re.match(rf"{re.escape(expected)}([\r\n]|\Z)", start):
        raise Error(f"{path}: cannot append, as its header has other columns or other tags")
    return "" if ending == b"\n" else "\n"


def _test_case(row: Row, options: Options) -> bytes:
    def text(value: str) -> str:
        return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], value)

    disposition = row.outcome.disposition
    arguments = (row.arguments.get(name, "") for name in COLUMNS[row.operation])
    words = (*(value for _, value in options.tags), row.operation, row.name, *arguments)
    is_skipped = disposition in (NOT_RUN, NOT_SUPPORTED)
    case = ElementTree.Element(
        "testcase", name=text("_".join(words)), status="notrun" if is_skipped else "run"
    )
    if is_skipped or disposition in (FAILED, INCORRECT):
        kind = "skipped" if is_skipped else "failure"
        ElementTree.SubElement(case, kind, message=disposition).text = text(row.outcome.note)
    ElementTree.SubElement(case, "system-out").text = text(describe_row(row, options))
    return ElementTree.tostring(case, encoding="unicode").encode()


def check_plot(path: str) -> None:
    if os.path.splitext(path)[1].lower() not in _PLOT_FORMATS:
        raise Error(f"--plot={path}: the name must end in one of {', '.join(_PLOT_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib; `pip install 'gemmc[plot]'` adds it")
    check_writable(path)


def draw_plot(rows: Sequence[Row], path: str, device: str) -> None:
    """Draws speed against the size that a sweep varies most, with a line for each of the rest."""
    """Rows that were not timed have no speed, so a run without any shows arithmetic intensity."""
    from matplotlib.figure import Figure

    shown = [row for result in results_of(rows) for row in result if row and row.name]
    is_timed = any(row.gflops for row in shown)
    shown = [row for row in shown if row.gflops or not is_timed]
    counts = {axis: len({row.arguments.get(axis) for row in shown}) for axis in _PLOT_AXES}
    axis = max(_PLOT_AXES, key=counts.__getitem__)
    others = [name for name in _PLOT_AXES if name != axis and counts[name] > 1]
    lines: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for row in shown:
        fixed = (f"{name}={row.arguments[name]}" for name in others)
        line = lines[" ".join([row.provider, tensors_of(row), *fixed])]
        x, y = int(row.arguments[axis]), row.gflops / 1e3 if is_timed else row.intensity
        line[x] = max(y, line.get(x, 0))

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    plot = figure.subplots()
    for label, points in lines.items():
        plot.plot(*zip(*sorted(points.items()), strict=True), marker="o", markersize=3, label=label)
    sizes = [x for points in lines.values() for x in points]
    if max(sizes) > 32 * min(sizes):
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter("{x:g}")
    plot.set(xlabel=axis, ylabel="TFLOP/s" if is_timed else "FLOPs/Byte", ylim=(0, None))
    plot.set_title(device if is_timed else "Nothing was timed")
    plot.grid(alpha=0.3)
    if len(lines) <= _MAX_LABELS:
        plot.legend(fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format=path.rpartition(".")[2].lower(), dpi=150)
    write_atomically(path, image.getvalue())
