"""A quantised weight: several arrays that a caller passes as one argument."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from gemmc.runtime.errors import Error

# For each nibble of a run of 32 interleaved values, which of them it holds. Each 32-bit word has
# what one thread gives the tensor cores, with the two of a register 16 bits apart.
INTERLEAVED_ORDER = tuple(
    2 * word + 8 * pair + half for word in range(4) for half in range(2) for pair in range(4)
)
INTERLEAVED_RUN = len(INTERLEAVED_ORDER)


class Encoding(NamedTuple):
    """How a weight's arrays make its value: `(element - zero) * scale`."""

    element: str
    block: tuple[int, int | None]
    """The rows and columns that share a scale; None is a whole row."""
    zero: int | None
    """The zero point of every block, or None if the weight has an array of them."""
    interleaved: bool = False
    """Its 4-bit values lie in `INTERLEAVED_ORDER`."""
    has_global_scale: bool = False
    """One more scale multiplies the whole matrix."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of a weight's arrays, in their order."""
        optional = {"zeros": self.zero is None, "global_scale": self.has_global_scale}
        return "values", "scales", *(name for name, is_there in optional.items() if is_there)

    def __str__(self) -> str:
        rows, columns = self.block
        zero = "zero points" if self.zero is None else f"zero point {self.zero}"
        element = "interleaved " * self.interleaved + self.element
        outer = " and a global scale" * self.has_global_scale
        return f"{element} in blocks of {rows}x{columns or 'K'} with {zero}{outer}"


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """Stands for a matrix of `shape`, `[N, K]` or a stack of them. `encoding` names `arrays`."""

    shape: tuple[int, ...]
    encoding: Encoding
    arrays: tuple[Any, ...]
    order: Any = None
    """Which of the checkpoint's columns each of these is, `[..., K]`; None if they are in order."""

    @property
    def T(self) -> NoReturn:
        raise Error("pass the weight as an argument of a jitted function, and transpose it there")

    mT = T

    def __repr__(self) -> str:
        return f"<gemmc weight {list(self.shape)} of {self.encoding}>"
