"""A row as cutlass_profiler prints it, the table that sums up a run, and that of `--explain`."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Group
from rich.table import Table

from gemmc.dialect.hardware.targets import KB
from gemmc.dialect.plan.config import STREAM, Config
from gemmc.passes.planning import rejected
from gemmc.runtime.errors import Error
from gemmc.tools.command_line import format_field
from gemmc.tools.profile.cli.options import CUBLAS, GEMMC, Options
from gemmc.tools.profile.cli.sweep_flags import COLUMNS
from gemmc.tools.profile.plan.jobs import Job
from gemmc.tools.profile.plan.kernel_names import oriented
from gemmc.tools.profile.rows import INCORRECT, PASSED, Row

RULE = "=" * 29
_LABEL_WIDTH = 16
_LINE_WIDTH = 100

_SHOWN = 12


class Result(NamedTuple):
    """Our best row for some work, and cuBLAS's."""

    ours: Row
    peer: Row | None

    @property
    def ratio(self) -> float | None:
        return self.ours.gflops / self.peer.gflops if self.peer and self.peer.gflops else None


def results_of(rows: Sequence[Row]) -> Iterator[Result]:
    for _, group in itertools.groupby(rows, lambda row: row.contest):
        contest = list(group)
        if ours := [row for row in contest if row.provider == GEMMC and row.name]:
            peer = next((row for row in contest if row.provider == CUBLAS), None)
            yield Result(max(ours, key=lambda row: row.gflops), peer)


def describe_row(row: Row, options: Options) -> str:
    def labelled(*pairs: tuple[str, object]) -> str:
        return "\n".join(
            f"{label:>{_LABEL_WIDTH}}: {value}" for label, value in pairs if value != ""
        )

    def worded(word: str) -> str:
        return word.replace("_", " ").capitalize()

    outcome = row.outcome
    was_checked = outcome.disposition in (PASSED, INCORRECT)
    flags = [f"--{n}={row.arguments[n]}" for n in COLUMNS[row.operation] if row.arguments.get(n)]
    lines = textwrap.wrap(
        " ".join(flags), _LINE_WIDTH, break_on_hyphens=False, break_long_words=False
    )
    runtime, memory, math = row.timing
    paragraphs = [
        f"{RULE}\n  Problem ID: {row.problem}"
        + f"\n        Tags: {','.join(map(':'.join, options.tags))}" * bool(options.tags),
        labelled(
            ("Provider", row.provider), ("OperationKind", row.operation), ("Operation", row.name)
        ),
        labelled(
            ("Status", worded(row.status)),
            ("Verification", "ON" if options.verifies else "OFF"),
            ("Disposition", worded(outcome.disposition)),
        ),
        labelled(
            ("reference_host", worded(outcome.disposition) * was_checked), ("Note", outcome.note)
        ),
        labelled(("Arguments", f"  \\\n{'':{_LABEL_WIDTH + 2}}".join(lines))),
        labelled(("Bytes", f"{row.bytes}  bytes"), ("FLOPs", f"{row.flops}  flops"))
        + f"\n           FLOPs/Byte: {row.intensity}",
        runtime and labelled(("Runtime", f"{runtime}  ms"), ("Memory", f"{memory} GiB/s")),
        runtime and labelled(("Math", f"{math} GFLOP/s")),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def describe_config(config: Config) -> str:
    """Briefly, and in the caller's M and N."""
    tile, cluster = (
        format_field(oriented(x, config.swap_ab)) for x in (config.tile, config.cluster)
    )
    split = {1: "", STREAM: " stream-K"}.get(config.split_k, f" split {config.split_k}")
    return f"{tile} in {cluster} {config.schedule}{split}{' swapped' * config.swap_ab}"


def summary(rows: Sequence[Row]) -> Table:
    results = list(results_of(rows))
    is_timed = any(result.ours.gflops for result in results)
    has_peer = any(result.ratio for result in results)
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    for title in ("MxNxK", "A x B -> D", "Best config", "Check"):
        table.add_column(title, overflow="fold")
    for title in ("us", "TFLOP/s", "Roofline") * is_timed + ("vs\ncuBLAS",) * has_peer:
        table.add_column(title, justify="right")
    for result in results:
        row, ratio = result.ours, result.ratio
        shape = "x".join(row.arguments[axis] for axis in "mnk")
        cells = [shape, tensors_of(row), row.config, row.outcome.disposition]
        if seconds := row.outcome.seconds:
            share = f"{row.floor / seconds:.0%}" if row.floor else ""
            cells += [f"{seconds * 1e6:.1f}", f"{row.gflops / 1e3:.1f}", share]
            cells += [f"{ratio:.2f}"] if ratio else []
        table.add_row(*cells)
    return table


def tensors_of(row: Row) -> str:
    a, b, d = (row.arguments[name].replace(":row", ":t").replace(":column", ":n") for name in "ABD")
    return f"{a} x {b} -> {d}"


def explanation(job: Job, seconds: Mapping[Config, float]) -> Group:
    """`seconds` has the configs that were timed."""
    entries, sizes = job.selection.entries, job.subject.largest
    winner, reason = job.configs[0], job.selection.reason
    if len(seconds) > 1:
        winner, reason = min(seconds, key=seconds.__getitem__), "it was the fastest"
    table = Table("", "Candidate", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for title in ("Stages", "Predicted\ncycles", "Shared\nmemory", "Registers", "Waves"):
        table.add_column(title, justify="right")
    if seconds:
        table.add_column("Measured\nus", justify="right")
    for place, entry in enumerate(sorted(entries, key=lambda entry: entry.cycles)):
        config = entry.config
        if place < _SHOWN or config in job.configs:
            table.add_row(
                *("*" * (config == winner), describe_config(config), str(config.stages)),
                *(f"{entry.cycles:,.0f}", f"{entry.shared_bytes / KB:.0f} KB"),
                *(str(entry.registers), f"{entry.waves:.2f}"),
                *([f"{seconds[config] * 1e6:.1f}"] if config in seconds else []),
            )
    preset = ",".join(f"{name}={format_field(x)}" for name, x in winner.to_dict().items())
    return Group(
        f"Problem {job.request.problem}, {sizes.m}x{sizes.n}x{sizes.k} on {job.target.name}: "
        f"{len(entries)} legal configs. The one marked * was chosen: {reason}.",
        f"  --config={preset}",
        table,
        *_illegal(job),
    )


def _illegal(job: Job) -> list[str]:
    """One example of each reason."""
    kinds: defaultdict[str, list[tuple[Config, str]]] = defaultdict(list)
    for preset in job.selection.presets:
        try:
            objections = rejected(job.subject.workload, job.target, preset)
        except Error:
            continue  # No instruction suits this orientation, so no config was even tried.
        for config, reason in objections:
            kinds[re.sub(r"[\dx]*\d", "", reason)].append((config, reason))
    lines = [
        f"  {len(found):5} like {describe_config(found[0][0])}: {found[0][1]}"
        for found in sorted(kinds.values(), key=len, reverse=True)
    ]
    return [f"Illegal configs: {sum(map(len, kinds.values()))}", *lines, ""]
