"""Keeps track of what a run did not deliver, so that it never ends in a silent gap."""

from __future__ import annotations

from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli.options import GEMMC, Options
from gemmc.tools.profile.cli.type_names import Tensor
from gemmc.tools.profile.cli.values import warn
from gemmc.tools.profile.plan.config_filters import Ignored
from gemmc.tools.profile.plan.jobs import Gap, Job
from gemmc.tools.profile.rows import FAILED, INCORRECT, NOT_SUPPORTED, PASSED, REDUCED, Row

_MAX_WARNINGS = 20


class Tally:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._gaps: list[Gap] = []
        self._satisfied: set[str] = set()
        self._defaults: set[str] = set()
        self._rows = 0
        self._bad = 0

    def new_defaults(self, job: Job) -> str:
        """The types and layouts that nobody asked for, unless they have been named before."""
        product = job.subject.product
        chosen = {
            name: tensor
            for name, tensor in product.tensors.items()
            if None in job.point.get(name, Tensor())
        }
        flags = [f"--{name}={tensor}" for name, tensor in chosen.items()]
        flags += [f"--accum={job.arguments(None)['accum']}"] * ("accum" not in job.point)
        text = " ".join(flags)
        is_new = text not in self._defaults and not job.subject.is_users
        self._defaults.add(text)
        return text * is_new

    def count_gap(self, gap: Gap) -> None:
        self._gaps.append(gap)

    def count_row(self, job: Job, row: Row) -> None:
        disposition, note, _ = row.outcome
        if disposition in (FAILED, INCORRECT):
            warn(f"problem {row.problem}: {row.name} is {disposition}: {note}")
        elif disposition == NOT_SUPPORTED:
            warn(f"{row.provider} has no time for some rows: {note}")
        elif note.startswith(REDUCED):
            warn(f"problem {row.problem} is too large to check here, so {note.partition(';')[0]}")
        if row.provider == GEMMC:
            self._satisfied.update(job.request.asked)
            self._rows += 1
            is_required = self._options.verification_required
            self._bad += (
                disposition != PASSED if is_required else disposition in (FAILED, INCORRECT)
            )

    def conclude(self) -> None:
        """An illegal mix of values only warns. A value that never found a kernel is an error."""
        gaps = [gap for gap in self._gaps if not (self._rows and isinstance(gap.reason, Ignored))]
        fatal = [
            gap
            for gap in gaps
            if not (self._rows and self._satisfied.issuperset(gap.request.asked))
        ]
        others = [gap for gap in gaps if not fatal or gap is not fatal[0]]
        for gap in others[:_MAX_WARNINGS]:
            warn(_describe(gap))
        if others[_MAX_WARNINGS:]:
            warn(f"{len(others) - _MAX_WARNINGS:,} more problems have no kernel")
        if self._bad:
            also = f"; and {_describe(fatal[0])}" if fatal else ""
            raise Error(f"{self._bad} of {self._rows} rows did not pass{also}")
        if fatal:
            raise Error(_describe(fatal[0]))


def _describe(gap: Gap) -> str:
    return f"no kernel for {' '.join(gap.request.asked) or 'the problem'}: {gap.reason}"
