"""One row of a report, with cutlass_profiler's columns and formulas."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.dtypes import DTYPES
from gemmc.tools.profile.cli.sweep_flags import COLUMNS
from gemmc.tools.profile.cli.type_names import bits
from gemmc.tools.profile.plan.problems import Subject, function_of, parameters

FIRST_COLUMNS = ("Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status")
LAST_COLUMNS = ("Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs")

PASSED, INCORRECT, FAILED = "passed", "incorrect", "failed"
NOT_VERIFIED, NOT_RUN, NOT_SUPPORTED = "not_verified", "not_run", "not_supported"
_STATUSES = {FAILED: "internal", NOT_SUPPORTED: NOT_SUPPORTED}
_SCALE_BYTES = 4
# Starts the note of a row whose own problem was too large to check.
REDUCED = "checked at the smaller size"


class Outcome(NamedTuple):
    """`note` says how it was checked, or what went wrong."""

    disposition: str
    note: str = ""
    seconds: float | None = None


@dataclass(frozen=True)
class Row:
    """Rows with the same `contest` did the same work. `floor` is the roofline's time for it."""

    problem: int
    provider: str
    operation: str
    name: str
    arguments: dict[str, str]
    outcome: Outcome
    bytes: int = 0
    flops: int = 0
    contest: int = 0
    config: str = ""
    floor: float | None = None

    @property
    def status(self) -> str:
        return _STATUSES.get(self.outcome.disposition, "success")

    @property
    def intensity(self) -> int:
        return self.flops // max(self.bytes, 1)

    @property
    def gflops(self) -> float:
        return self.flops / self.outcome.seconds / 1e9 if self.outcome.seconds else 0

    @property
    def timing(self) -> list[str]:
        """Milliseconds, GiB/s and GFLOP/s; empty if the row was not timed."""
        if not (seconds := self.outcome.seconds):
            return ["", "", ""]
        return [f"{x:g}" for x in (seconds * 1e3, self.bytes / 2**30 / seconds, self.gflops)]

    def cells(self) -> list[str]:
        first = self.problem, self.provider, self.operation, self.name, self.outcome.disposition
        arguments = (self.arguments.get(name, "") for name in COLUMNS[self.operation])
        last = self.bytes, self.flops, self.intensity, *self.timing
        return [str(cell) for cell in (*first, self.status, *arguments, *last)]


def header(operation: str) -> list[str]:
    return [*FIRST_COLUMNS, *COLUMNS[operation], *LAST_COLUMNS]


def flops_of(subject: Subject) -> int:
    workload = subject.workload
    products = len(workload.contractions) // (workload.lhs.parts * workload.rhs.parts)
    return sum(
        2
        * (products * s.m * s.n * s.k + s.m * s.n)
        * (s.batch if workload.tiles.are_uniform else 1)
        for s in subject.shapes
    )


def bytes_of(subject: Subject) -> int:
    """CUTLASS's count, which sizes the result by C's type. A user's function has no C to go by."""
    if subject.is_users:
        return bytes_moved(subject)
    return sum(_cutlass_bytes(subject, sizes) for sizes in subject.shapes)


def bytes_moved(subject: Subject) -> int:
    """Every argument and every result, once."""
    return sum(
        math.prod(shape) * DTYPES[parameter.dtype].bytes * subject.shapes.count(sizes)
        for sizes in set(subject.shapes)
        for parameter, shape in parameters(function_of(subject.mlir), sizes)
        if shape is not None
    )


def _cutlass_bytes(subject: Subject, sizes: Sizes) -> int:
    types, block, m, n, k = subject.product.types, subject.product.block, sizes.m, sizes.n, sizes.k
    passes = 2 if "beta" in subject.source.numbers else 1
    # Of each four, a sparse A has two elements and a nibble.
    a_bits = bits(types.a) // 2 + 1 if subject.product.sparse else bits(types.a)
    total = (a_bits * m * k + bits(types.b) * n * k + passes * bits(types.c) * m * n) // 8
    if block and not subject.product.is_block_scaled:
        rows, columns, depth = (
            -(-size // each) for size, each in zip((m, n, k), block, strict=True)
        )
        total += (rows + columns) * depth * _SCALE_BYTES
    return total * sizes.batch
