"""Tells a user what became of each product."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fused:
    """One product's kernel. `stops` names the ops after it that Inductor keeps, with the reasons.

    `prologue` has the ops of any sweep before it.
    """

    site: str
    products: tuple[str, ...]
    epilogue: tuple[str, ...]
    results: int
    stops: tuple[str, ...]
    prologue: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"fused {' and '.join(self.products)}", f"  at {self.site}"]
        if self.prologue:
            lines.append(f"  after a sweep of {', '.join(self.prologue)}")
        if self.epilogue:
            results = f" ({self.results} results)" if self.results > 1 else ""
            lines.append(f"  with {', '.join(self.epilogue)}{results}")
        return "\n".join(lines + [f"  but not {stop}" for stop in self.stops])


@dataclass(frozen=True)
class Left:
    """A product that Inductor keeps."""

    site: str
    product: str
    reason: str

    def __str__(self) -> str:
        return f"left {self.product}\n  at {self.site}\n  because {self.reason}"


@dataclass(eq=False)
class Report:
    fused: list[Fused] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    def __str__(self) -> str:
        """A model's layers repeat, so equal entries are counted."""
        entries = Counter(map(str, [*self.fused, *self.left]))
        heading = f"kernels: {len(self.fused)}; products left to Inductor: {len(self.left)}"
        return "\n".join([heading, *(f"{count} x {entry}" for entry, count in entries.items())])


# For the whole process, as autograd compiles the backward graph on a thread of its own.
_open: list[Report] = []


@contextmanager
def reporting() -> Iterator[Report]:
    """Collects a report of every graph that is compiled inside the block."""
    report = Report()
    _open.append(report)
    try:
        yield report
    finally:
        _open.remove(report)


def is_wanted() -> bool:
    return bool(_open)


def add(entries: Iterable[Fused | Left]) -> None:
    for entry in entries:
        for report in _open:
            if isinstance(entry, Fused):
                report.fused.append(entry)
            else:
                report.left.append(entry)
