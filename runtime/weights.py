"""A quantised weight: several arrays that a caller passes as one argument."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from gemmc.runtime.errors import Error

PARTS = ("values", "scales", "zeros")


class Encoding(NamedTuple):
    """How a weight's arrays make its value: `(element - zero) * scale`."""

    element: str
    block: tuple[int, int | None]
    """The rows and columns that share a scale; None is a whole row."""
    zero: int | None
    """The zero point of every block, or None if the weight has an array of them."""

    @property
    def array_count(self) -> int:
        return 3 if self.zero is None else 2

    def __str__(self) -> str:
        rows, columns = self.block
        zero = "zero points" if self.zero is None else f"zero point {self.zero}"
        return f"{self.element} in blocks of {rows}x{columns or 'K'} with {zero}"


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """Stands for a matrix of `shape`, `[N, K]` or a stack of them. `arrays` follow `PARTS`."""

    shape: tuple[int, ...]
    encoding: Encoding
    arrays: tuple[Any, ...]

    @property
    def T(self) -> NoReturn:
        raise Error("pass the weight as an argument of a jitted function, and transpose it there")

    mT = T

    def __repr__(self) -> str:
        return f"<gemmc weight {list(self.shape)} of {self.encoding}>"
