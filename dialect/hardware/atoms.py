"""The table of tensor-core instructions, and the layouts that follow from tiling one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gemmc.dialect.hardware.layouts import COLUMN, ROW, RegisterLayout
from gemmc.dialect.hardware.targets import BASE_PTX_VERSION, Target
from gemmc.runtime.dtypes import DTYPES

_PTX_TYPES = {"i4": "s4", "i8": "s8", "i32": "s32"}


@dataclass(frozen=True)
class Atom:
    """One instruction for one set of types. An `f32` operand is read as tf32.

    The layouts of a packed operand are those of its bytes.

    `accumulator_layout` is that of the narrowest form; an instruction that `reads_shared` repeats
    it along the columns. Such an instruction is asynchronous, takes its right operand from shared
    memory, and its left one from there or from registers.
    """

    name: str
    lhs: str
    rhs: str
    accumulator: str
    k: int
    accumulator_layout: RegisterLayout
    lhs_layout: RegisterLayout
    rhs_layout: RegisterLayout | None
    op: str | None = None

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @property
    def reads_shared(self) -> bool:
        return self.rhs_layout is None

    @property
    def transposes(self) -> bool:
        """Whether it can read an operand from shared memory in which K is not contiguous."""
        return DTYPES[self.lhs].bits == 16

    @property
    def m(self) -> int:
        return self.accumulator_layout.shape[ROW]

    @property
    def n(self) -> int:
        return self.accumulator_layout.shape[COLUMN]

    @property
    def stored_k(self) -> int:
        return self.k // DTYPES[self.lhs].per_byte

    @property
    def warps(self) -> int:
        """How many warps issue it together. They lie along M."""
        return self.m // self.accumulator_layout.warp_extent(ROW)

    @property
    def ptx_types(self) -> tuple[str, str, str]:
        """How the instruction spells its operands' types and its sum's."""
        lhs, rhs = (_PTX_TYPES.get(t, "tf32" if t == "f32" else t) for t in (self.lhs, self.rhs))
        return lhs, rhs, _PTX_TYPES.get(self.accumulator, self.accumulator)

    @property
    def ptx_version(self) -> int:
        """The first that has it, or the base version if that is later."""
        if self.name == "mma.m16n8k32.fp8":
            return 87 if self.accumulator == "f16" else 84
        mixes_signs = self.name == "wgmma.m64k32.int8" and self.lhs != self.rhs
        return 84 if mixes_signs else BASE_PTX_VERSION

    def column_unit(self, columns: int) -> int:
        """What a warp's number of columns must be a multiple of."""
        is_wide_integer = self.reads_shared and self.accumulator == "i32" and columns > 3 * self.n
        return 2 * self.n if is_wide_integer else self.n


_LANES = "4c2 8r1"
_ACCUMULATOR = RegisterLayout.parse("2c1 2r8", _LANES)


def _mma(name: str, types: Iterable[tuple[str, str]], *sums: str) -> Iterator[Atom]:
    """The m16n8 shapes. Their K is 32 bytes, of which a thread holds two words; f64's is 8."""
    for (lhs, rhs), accumulator in itertools.product(types, sums):
        run = max(1, 4 // DTYPES[lhs].bytes)
        left = RegisterLayout.parse(f"{run}c1 2r8 2c{4 * run}", f"4c{run} 8r1")
        right = RegisterLayout.parse(f"{run}r1 2r{4 * run}", f"4r{run} 8c1")
        k = 8 * run * DTYPES[lhs].per_byte
        yield Atom(name, lhs, rhs, accumulator, k, _ACCUMULATOR, left, right)


def _wgmma(name: str, types: Iterable[tuple[str, str]], *sums: str) -> Iterator[Atom]:
    """Four warps, each with the rows that it would have in `mma.sync`."""
    for atom in _mma(name, types, *sums):
        accumulator, left = atom.accumulator_layout.spread(4, ROW), atom.lhs_layout.spread(4, ROW)
        yield replace(atom, accumulator_layout=accumulator, lhs_layout=left, rhs_layout=None)


def _any_mix(*types: str) -> list[tuple[str, str]]:
    return list(itertools.product(types, types))


ATOMS = (
    *_mma("mma.m16n8k16", _any_mix("f16"), "f32", "f16"),
    *_mma("mma.m16n8k16", _any_mix("bf16"), "f32"),
    *_mma("mma.m16n8k8.tf32", _any_mix("f32"), "f32"),
    *_mma("mma.m16n8k8.f64", _any_mix("f64"), "f64"),
    *_mma("mma.m16n8k32.fp8", _any_mix("e4m3", "e5m2"), "f32", "f16"),
    *_mma("mma.m16n8k32.int8", _any_mix("i8", "u8"), "i32"),
    *_mma("mma.m16n8k64.int4", _any_mix("i4", "u4"), "i32"),
    *(replace(a, op="and_popc") for a in _mma("mma.m16n8k256.and", _any_mix("b1"), "i32")),
    *(replace(a, op="xor_popc") for a in _mma("mma.m16n8k256.xor", _any_mix("b1"), "i32")),
    Atom(
        *("mma.m8n8k4.f64", "f64", "f64", "f64", 4),
        RegisterLayout.parse("2c1", _LANES),
        RegisterLayout.parse("", "4c1 8r1"),
        RegisterLayout.parse("", "4r1 8c1"),
    ),
    *_wgmma("wgmma.m64k16", _any_mix("f16"), "f32", "f16"),
    *_wgmma("wgmma.m64k16", _any_mix("bf16"), "f32"),
    *_wgmma("wgmma.m64k8.tf32", _any_mix("f32"), "f32"),
    *_wgmma("wgmma.m64k32.fp8", _any_mix("e4m3", "e5m2"), "f32", "f16"),
    *_wgmma("wgmma.m64k32.int8", _any_mix("i8", "u8"), "i32"),
    *(replace(a, op="and_popc") for a in _wgmma("wgmma.m64k256.and", _any_mix("b1"), "i32")),
)


def atoms_of(target: Target) -> list[Atom]:
    """The target's instructions, in the order in which it prefers them."""
    return [atom for name, _ in target.mma_rates for atom in ATOMS if atom.name == name]


def find_atom(name: str, lhs: str, rhs: str, accumulator: str) -> Atom | None:
    wanted = (name, lhs, rhs, accumulator)
    return next((a for a in ATOMS if (a.name, a.lhs, a.rhs, a.accumulator) == wanted), None)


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
        return self._down_the_rows(layout).spread(self.warps[COLUMN], COLUMN)

    def operand_layout(self, operand: int, steps: int) -> RegisterLayout:
        """The registers of the left (0) or right (1) operand, for `steps` instructions along K."""
        atom = self.atom
        if operand == 0:
            strip = self._down_the_rows(atom.lhs_layout.repeat(steps, COLUMN))
            return strip.replicate(self.warps[COLUMN])
        assert atom.rhs_layout is not None, "this instruction reads it from shared memory"
        strip = atom.rhs_layout.repeat(steps, ROW).repeat(self.strip // atom.n, COLUMN)
        return strip.replicate(self.warps[ROW]).spread(self.warps[COLUMN], COLUMN)

    def _down_the_rows(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.spread(self._groups, ROW).repeat(self.row_repeats, ROW)

    @property
    def _groups(self) -> int:
        return self.warps[ROW] // self.atom.warps
