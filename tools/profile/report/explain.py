"""`--explain`: the candidates that the cost model weighed, and why the others are illegal."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from rich import box
from rich.console import Group
from rich.table import Table

from gemmc.dialect.hardware.targets import KB
from gemmc.dialect.plan.config import Config
from gemmc.passes.planning import rejected
from gemmc.runtime.errors import Error
from gemmc.tools.command_line import format_field
from gemmc.tools.profile.plan.jobs import Job
from gemmc.tools.profile.report.screen import describe_config

_SHOWN = 12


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
