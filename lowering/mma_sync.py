"""`mma.sync`: each warp multiplies fragments that it holds in registers."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import nvvm

from gemmc.dialect.atoms import Atom
from gemmc.dialect.definition import Value
from gemmc.dialect.layouts import COLUMN, Point, RegisterLayout
from gemmc.lowering.fragments import Fragment, as_word, from_struct, struct_type
from gemmc.runtime.dtypes import DTYPES


def multiply(atom: Atom, lhs: Fragment, rhs: Fragment, accumulator: Fragment) -> Fragment:
    assert atom.lhs_layout is not None and atom.rhs_layout is not None
    lhs_words = _Words(lhs, atom.lhs_layout, atom.lhs)
    rhs_words = _Words(rhs, atom.rhs_layout, atom.rhs)
    sums = list(accumulator.elements())
    count = len(atom.accumulator_layout.offsets)
    element = sums[0].type
    shape = ir.Attribute.parse(f"#nvvm.shape<m = {atom.m}, n = {atom.n}, k = {atom.k}>")
    for k in range(0, lhs.layout.shape[COLUMN], atom.k):
        for first in range(0, len(sums), count):
            row, column = accumulator.layout.offsets[first]
            result = nvvm.mma_sync(
                struct_type(element, count),
                shape,
                nvvm.MMALayout.row,
                nvvm.MMALayout.col,
                lhs_words.at((row, k)),
                rhs_words.at((k, column)),
                sums[first : first + count],
                multiplicand_a_ptx_type=nvvm.MMATypes[atom.lhs],
                multiplicand_b_ptx_type=nvvm.MMATypes[atom.rhs],
            )
            sums[first : first + count] = from_struct(result, element, count)
    return Fragment(accumulator.layout, sums)


class _Words:
    """An operand as the 32-bit registers that the instruction takes."""

    def __init__(self, fragment: Fragment, atom_layout: RegisterLayout, dtype: str) -> None:
        self._layout = fragment.layout
        self._run = 4 // DTYPES[dtype].bytes
        self._count = len(atom_layout.offsets) // self._run
        packed = fragment.packed(self._run)
        # The op takes f16 as vectors, and every other type as integers.
        self._words = packed if dtype == "f16" else [as_word(group) for group in packed]

    def at(self, offset: Point) -> Sequence[Value]:
        first = self._layout.register_at[offset] // self._run
        return self._words[first : first + self._count]
