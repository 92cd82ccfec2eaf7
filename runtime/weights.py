"""A quantised weight: several arrays that a caller passes as one argument."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

INTERLEAVED_TYPES, INTERLEAVED_RUN = ("u4", "e2m1", "nf4"), 32
# The least and the greatest zero point of 4-bit values. GPTQ stores one less, so it reaches 16.
ZEROS_RANGE = 0, 16

# A 2:4 sparse matrix keeps two of each four elements along K, and a nibble of metadata has their
# positions. A block of it covers 16 rows by 64 of K, with a word for each lane of a warp: word
# `4 * r + c` has the four nibbles from `16 * c` on of row `r`, and then those of row `r + 8`.
SPARSE_TYPES = ("f16", "bf16", "e4m3", "e5m2", "i8", "u8")
SPARSE_KEPT, SPARSE_RUN = 2, 4
METADATA_ROWS, METADATA_DEPTH, METADATA_WORDS = 16, 64, 32
# A nibble is stored xor this, so that the zeros past an array's edge name positions 0 and 1.
METADATA_FLIP = 0b0100


def interleaved_order(element: str) -> list[int]:
    """For each nibble of a run of interleaved values, which of them it holds.

    Each 32-bit word has what one thread gives the tensor cores. The two of a register lie 16 bits
    apart, where a mask takes both; or side by side, if they are looked up in a table.
    """
    places = [(pair, half) for half in range(2) for pair in range(4)]
    places = sorted(places) if DTYPES[element].table else places
    return [2 * word + 8 * pair + half for word in range(4) for pair, half in places]


class Encoding(NamedTuple):
    """How a weight's arrays make its value: `(element - zero) * scale`."""

    element: str
    block: tuple[int, int | None]
    """The rows and columns that share a scale; None is a whole row."""
    zero: int | None
    """The zero point of every block, or None if the weight has an array of them."""
    interleaved: bool = False
    """Its 4-bit values lie in `interleaved_order`."""
    has_global_scale: bool = False
    """One more scale multiplies the whole matrix."""
    sparse: bool = False
    """Its values are two of each four along K, and its metadata says which."""
    has_scales: bool = True

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of a weight's arrays, in their order."""
        optional = {
            "scales": self.has_scales,
            "zeros": self.zero is None,
            "global_scale": self.has_global_scale,
            "metadata": self.sparse,
        }
        return "values", *(name for name, is_there in optional.items() if is_there)

    def __str__(self) -> str:
        rows, columns = self.block
        zero = "zero points" if self.zero is None else f"zero point {self.zero}"
        element = "interleaved " * self.interleaved + "2:4 sparse " * self.sparse + self.element
        if not self.has_scales:
            return element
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
