"""Why an op stays out of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.rules.violations import Violation


@dataclass(frozen=True)
class Remark:
    """A note on why an op stayed out. It holds no IR, so it outlives the op."""

    position: tuple[str, int, int] | None
    message: str

    def __str__(self) -> str:
        prefix = "{}:{}:{}: ".format(*self.position) if self.position else ""
        return f"{prefix}remark: {self.message}"


class Declined(Exception):
    """What was asked cannot be proven to fit a kernel. `op` is to blame, once that is known."""

    def __init__(self, reason: str, op: ir.OpView | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.op = op

    @property
    def message(self) -> str:
        subject = "this" if self.op is None else f"'{self.op.operation.name}'"
        return f"{subject} stays out of the kernel: {self.reason}"


def ask(rule: Callable[..., None], *proposal: object) -> None:
    """Declines what one of the dialect's rules refuses."""
    try:
        rule(*proposal)
    except Violation as violation:
        raise Declined(str(violation)) from None


@contextmanager
def blaming(op: ir.OpView) -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        declined.op = declined.op or op
        raise
    except RecursionError:
        raise Declined("it ends too long a chain of ops", op) from None
