"""The table of tensor-core instructions, and the layouts that follow from tiling one."""

from __future__ import annotations

from dataclasses import dataclass

from gemmc.dialect.layouts import COLUMN, ROW, RegisterLayout
from gemmc.dialect.targets import Target

_ACCUMULATOR_16X8 = RegisterLayout.parse("2c1 2r8", "4c2 8r1")


@dataclass(frozen=True)
class Atom:
    """One instruction for one pair of operand types.

    `accumulator_layout` is that of the narrowest form; wider ones, up to `max_n`, repeat it along
    the columns. An operand without a layout is read straight from shared memory.
    """

    name: str
    lhs: str
    rhs: str
    accumulator: str
    k: int
    max_n: int
    accumulator_layout: RegisterLayout
    lhs_layout: RegisterLayout | None = None
    rhs_layout: RegisterLayout | None = None
    asynchronous: bool = False

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @property
    def m(self) -> int:
        return self.accumulator_layout.shape[ROW]

    @property
    def n(self) -> int:
        return self.accumulator_layout.shape[COLUMN]

    @property
    def warps(self) -> int:
        """How many warps issue it together. They lie along M."""
        return self.m // self.accumulator_layout.warp_extent(ROW)


def _mma(operand: str) -> Atom:
    lhs = RegisterLayout.parse("2c1 2r8 2c8", "4c2 8r1")
    rhs = RegisterLayout.parse("2r1 2r8", "4r2 8c1")
    return Atom("mma.m16n8k16", operand, operand, "f32", 16, 8, _ACCUMULATOR_16X8, lhs, rhs)


def _wgmma(operand: str) -> Atom:
    accumulator = _ACCUMULATOR_16X8.spread(4, ROW)
    return Atom("wgmma.m64k16", operand, operand, "f32", 16, 256, accumulator, asynchronous=True)


ATOMS = (_mma("f16"), _mma("bf16"), _wgmma("f16"), _wgmma("bf16"))


def operand_types() -> set[tuple[str, str]]:
    return {(atom.lhs, atom.rhs) for atom in ATOMS}


def atoms_for(target: Target, lhs: str, rhs: str) -> list[Atom]:
    """The target's instructions for these operands, fastest first."""
    return [
        atom
        for family, _ in target.mma_rates
        for atom in ATOMS
        if (atom.family, atom.lhs, atom.rhs) == (family, lhs, rhs)
    ]


def find_atom(name: str, lhs: str, rhs: str) -> Atom | None:
    return next((a for a in ATOMS if (a.name, a.lhs, a.rhs) == (name, lhs, rhs)), None)


@dataclass(frozen=True)
class TiledAtom:
    """An atom repeated over a `rows` x `columns` tile by a grid of warps.

    Warps interleave along M, as a warpgroup's do in `wgmma`. Along N each has one strip, since one
    instruction reads neighbouring columns.
    """

    atom: Atom
    rows: int
    columns: int
    warps: tuple[int, int]

    @property
    def strip(self) -> int:
        return self.columns // self.warps[COLUMN]

    @property
    def row_repeats(self) -> int:
        return self.rows // (self.atom.m * self._groups)

    @property
    def accumulator_layout(self) -> RegisterLayout:
        layout = self.atom.accumulator_layout.repeat(self.strip // self.atom.n, COLUMN)
        layout = layout.spread(self._groups, ROW).repeat(self.row_repeats, ROW)
        return layout.spread(self.warps[COLUMN], COLUMN)

    def operand_layout(self, operand: int) -> RegisterLayout | None:
        """The registers of one K step of the left (0) or right (1) operand, if it has any."""
        atom = self.atom
        if operand == 0 and atom.lhs_layout:
            strip = atom.lhs_layout.spread(self._groups, ROW).repeat(self.row_repeats, ROW)
            return strip.replicate(self.warps[COLUMN])
        if operand == 1 and atom.rhs_layout:
            strip = atom.rhs_layout.repeat(self.strip // atom.n, COLUMN).replicate(self.warps[ROW])
            return strip.spread(self.warps[COLUMN], COLUMN)
        return None

    @property
    def _groups(self) -> int:
        return self.warps[ROW] // self.atom.warps
