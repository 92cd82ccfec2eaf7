"""Everything that a run says, from its first row to its summary."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.sweep_flags import GEMM
from gemmc.tools.profile.report.files import Reports, check_plot, csv_header, csv_row, draw_plot
from gemmc.tools.profile.report.screen import RULE, describe_row, summary
from gemmc.tools.profile.rows import Row

# For tables that go to a file or a pipe.
_UNBOUNDED_WIDTH = 200


class Output:
    def __init__(self, options: Options, total: int) -> None:
        self.rows: list[Row] = []
        self._options = options
        self._reports = Reports(options, options.operation or [GEMM])
        if options.plot:
            check_plot(options.plot)
        self._is_terminal = sys.stdout.isatty()
        width = None if self._is_terminal else _UNBOUNDED_WIDTH
        self._console = Console(markup=False, highlight=False, emoji=False, width=width)
        # It is drawn by hand, as a thread must not run while the worker is forked.
        self._progress = Progress(
            *(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._progress.add_task("", total=total)

    @contextmanager
    def working(self, activity: str, done: int) -> Iterator[None]:
        """Shows progress for as long as nothing else is printed."""
        self._progress.update(self._task, description=activity, completed=done)
        if self._progress.disable:
            yield
        else:
            with self._progress:
                yield

    def say(self, text: str) -> None:
        print(text, flush=True)

    def show(self, renderable: RenderableType) -> None:
        self._console.print(renderable, crop=False)

    def add(self, row: Row) -> None:
        self._reports.add(row)
        self.rows.append(row)
        if self._options.verbose:
            self.say(f"\n{describe_row(row, self._options)}")

    def finish(self, device: str) -> None:
        options = self._options
        has_kernels = any(row.name for row in self.rows)
        if options.plot and has_kernels:
            draw_plot(self.rows, options.plot, device)
        if not options.output:
            self._print_csv()
        if self._is_terminal and has_kernels:
            self.show(summary(self.rows))
        for path in self._reports.written if options.verbose else ():
            self.say(f"Wrote {'jUnit ' * path.endswith('.xml')}results to '{path}'")

    def _print_csv(self) -> None:
        options = self._options
        in_order = sorted(self.rows, key=lambda row: row.operation)
        for operation, group in itertools.groupby(in_order, lambda row: row.operation):
            rows = list(group)
            if options.sort_results_flops_per_byte:
                rows.sort(key=lambda row: row.flops / max(row.bytes, 1))
            if options.sort_results_flops_per_sec:
                rows.sort(key=lambda row: -row.gflops)
            lines = [csv_header(operation, options), *(csv_row(row, options) for row in rows)]
            self.say(f"\n{RULE}\n\nCSV Results:\n\n{''.join(lines)}".removesuffix("\n"))
