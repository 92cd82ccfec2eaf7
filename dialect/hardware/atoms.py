"""The table of tensor-core instructions, and the layouts that follow from tiling one."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gemmc.dialect.hardware.layouts import COLUMN, ROW, TENSOR_LANES, RegisterLayout, count_of
from gemmc.dialect.hardware.targets import (
    BASE_PTX_VERSION,
    PAIR,
    WARP_SIZE,
    WARPGROUP_WARPS,
    Target,
)
from gemmc.runtime.dtypes import DTYPES

# The rows of `Atom.operands`, for C += A @ B. The block scales of A and B may follow.
A, B, C, A_SCALES, B_SCALES = range(5)
# Or else the metadata of a sparse A does.
METADATA = A_SCALES
# The memory spaces of an operand.
REGISTERS, SHARED, TENSOR = "registers", "shared", "tensor"
# The issuers of an instruction, as numbers of threads.
THREAD, WARP, WARPGROUP = 1, WARP_SIZE, WARPGROUP_WARPS * WARP_SIZE


@dataclass(frozen=True)
class AtomOperand:
    """One operand of an instruction: its type, and where and how it may lie."""

    dtype: str
    # In registers, for 8 columns. A packed type's is that of its bytes, and a sum's in tensor
    # memory is that in which it is loaded.
    layout: RegisterLayout | None
    spaces: tuple[str, ...] = (REGISTERS,)
    # In shared memory, K need not be its contiguous axis.
    transposes: bool = False

    @property
    def register_layout(self) -> RegisterLayout:
        assert self.layout is not None, "this operand never lies in registers"
        return self.layout

    def is_read_in_place(self, k_major: bool) -> bool:
        """Whether the instruction itself can read it from a shared tile of that order."""
        return SHARED in self.spaces and (k_major or self.transposes)


@dataclass(frozen=True, eq=False)
class Atom:
    """One tensor-core instruction for one set of types. An `f32` operand is read as tf32."""

    name: str
    # Its shape. `m` is one CTA's part of the rows, and `widths` are the values that N may have.
    m: int
    widths: tuple[int, ...]
    k: int
    operands: tuple[AtomOperand, ...]
    # The significant bits that it keeps as it adds, which may be fewer than those of C's type.
    sum_bits: int
    issuer: int = WARP
    # This many neighbours along M in a cluster run it together.
    ctas: int = 1
    # It only starts, and holds its operands until it is waited for.
    asynchronous: bool = False
    op: str | None = None
    # How much of K one of its block scales serves, if it takes any.
    scale_block: int | None = None
    # It takes two of each four of A's elements along K, and metadata that says which.
    sparse: bool = False
    # The target has no such instruction for bits. This one takes a bit of each byte at a time.
    by_planes: Atom | None = None
    ptx_version: int = BASE_PTX_VERSION

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @property
    def lhs(self) -> str:
        return self.operands[A].dtype

    @property
    def rhs(self) -> str:
        return self.operands[B].dtype

    @property
    def accumulator(self) -> str:
        return self.operands[C].dtype

    @property
    def n(self) -> int:
        return self.widths[0]

    @property
    def stored_k(self) -> int:
        return self.k // DTYPES[self.lhs].per_byte

    def sparsity(self, side: int) -> int:
        """How many of that operand's elements along K each that it takes stands for."""
        return 2 if self.sparse and side == A else 1

    @cached_property
    def warps(self) -> int:
        """How many warps share its result. They lie along M."""
        return count_of(self.operands[C].register_layout.warp)

    @cached_property
    def uses_tensor_memory(self) -> bool:
        """Whether it sums there, and so runs apart from the warps that take its result."""
        return self.reads(C, TENSOR)

    @property
    def ptx_types(self) -> tuple[str, str, str]:
        """How the instruction spells its operands' types and its sum's."""
        lhs, rhs = ("tf32" if t == "f32" else DTYPES[t].ptx for t in (self.lhs, self.rhs))
        return lhs, rhs, DTYPES[self.accumulator].ptx

    @property
    def scales_per_row(self) -> int:
        return self.k // self.scale_block if self.scale_block else 0

    @property
    def scaled_kind(self) -> str:
        """How an instruction that takes block scales spells their kind."""
        count = self.scales_per_row
        is_mxf4 = count == 2 and self.uses_tensor_memory
        kind = "mxf8f6f4" if count == 1 else "mxf4" if is_mxf4 else "mxf4nvf4"
        return f"{kind}.block_scale"

    def reads(self, operand: int, space: str) -> bool:
        return space in self.operands[operand].spaces

    def column_unit(self, columns: int) -> int:
        """What a warp's number of columns must be a multiple of: the step between widths there."""
        edges = (0, *self.widths)
        above = min(bisect.bisect(edges, columns), len(self.widths))
        return edges[above] - edges[above - 1]


_LANES = "4c2 8r1"
# No other compiler's kernel has shown where `tcgen05` takes the block scales of any other N.
_SCALED_WIDTHS = (16, 32, 64, 128, 192, 256)


def _mma(name: str, types: str, sums: str, **fields: Any) -> Iterator[Atom]:
    """The m16n8 shapes, for any mix of `types`. K is 32 bytes, two words a thread; f64's is 8."""
    for lhs, rhs, total in itertools.product(types.split(), types.split(), sums.split()):
        run = max(1, 4 // DTYPES[lhs].bytes)
        operands = (
            AtomOperand(lhs, RegisterLayout.parse(f"{run}c1 2r8 2c{4 * run}", f"4c{run} 8r1")),
            AtomOperand(rhs, RegisterLayout.parse(f"{run}r1 2r{4 * run}", f"4r{run} 8c1")),
            AtomOperand(total, RegisterLayout.parse("2c1 2r8", _LANES)),
        )
        k = 8 * run * DTYPES[lhs].per_byte
        yield replace(Atom(name, 16, (8,), k, operands, DTYPES[total].digits), **fields)


def _wgmma(name: str, types: str, sums: str, **fields: Any) -> Iterator[Atom]:
    """Four warps, each with the rows that it would have in `mma.sync`."""
    for atom in _mma(name, types, sums, issuer=WARPGROUP, asynchronous=True, **fields):
        a, b, c = atom.operands
        left, total = (each.register_layout.spread(WARPGROUP_WARPS, ROW) for each in (a, c))
        transposes = DTYPES[a.dtype].bits == 16
        operands = (
            AtomOperand(a.dtype, left, (REGISTERS, SHARED), transposes),
            AtomOperand(b.dtype, None, (SHARED,), transposes),
            AtomOperand(c.dtype, total),
        )
        widths = (8, 16, 24, *range(32, 257, 16 if c.dtype == "i32" else 8))
        yield replace(atom, m=atom.m * WARPGROUP_WARPS, widths=widths, operands=operands)


def _tcgen05(name: str, types: str, sums: str, **fields: Any) -> Iterator[Atom]:
    """One thread starts it, for one CTA or a pair. A warp can load 32 of the rows."""
    held = RegisterLayout.parse("2c1 2r8 2r16", _LANES, "4r32")
    for atom, ctas in itertools.product(_mma(name, types, sums, **fields), (1, 2)):
        a, b, c = atom.operands
        transposes = DTYPES[a.dtype].bits in (8, 16)
        widths = (
            _SCALED_WIDTHS[ctas - 1 :] if atom.scale_block else range(16 * ctas, 257, 16 * ctas)
        )
        operands = (
            *(AtomOperand(x.dtype, None, (SHARED,), transposes) for x in (a, b)),
            AtomOperand(c.dtype, held, (TENSOR,)),
        )
        yield replace(
            atom,
            name=name + PAIR * (ctas > 1),
            m=TENSOR_LANES,
            widths=tuple(widths),
            operands=operands,
            issuer=THREAD,
            ctas=ctas,
            asynchronous=True,
        )


def _block_scaled(family: Callable[..., Iterator[Atom]], shape: str) -> Iterator[Atom]:
    """A family's forms for MXFP8, MXFP4 and NVFP4. `shape` is their name up to the K."""
    for name, types, dtype, block in (
        ("k32.mxfp8", "e4m3 e5m2", "e8m0", 32),
        ("k64.mxfp4", "e2m1", "e8m0", 32),
        ("k64.nvfp4", "e2m1", "e4m3", 16),
    ):
        for atom in family(shape + name, types, "f32", scale_block=block):
            count, scales = atom.scales_per_row, [AtomOperand(dtype, None, (TENSOR,))] * 2
            if not atom.uses_tensor_memory:
                scales = [
                    AtomOperand(dtype, RegisterLayout.parse(f"{count}c1", "2r8 2r0 8r1")),
                    AtomOperand(dtype, RegisterLayout.parse(f"{count}r1", "4c0 8c1")),
                ]
            yield replace(atom, operands=(*atom.operands, *scales))


def _sparse(family: Callable[..., Iterator[Atom]], *row: str, **fields: Any) -> Iterator[Atom]:
    """A family's forms for 2:4 sparsity. A lies as the dense form's does, and B is twice as deep.

    The metadata's layout is that of one block's words. A lane of an 8-bit form needs half of each
    of two.
    """
    for atom in family(*row, sparse=True, **fields):
        a, b, c = atom.operands
        digits = ("", "32c1") if DTYPES[a.dtype].bits == 16 else ("2c1", "2r0 16c2")
        metadata = AtomOperand("i32", RegisterLayout.parse(*digits).spread(atom.warps, ROW))
        deep = replace(b, layout=b.layout and b.layout.repeat(2, ROW))
        yield replace(atom, k=2 * atom.k, operands=(a, deep, c, metadata))


_F64_OPERANDS = tuple(
    AtomOperand("f64", RegisterLayout.parse(*digits))
    for digits in (("", "4c1 8r1"), ("", "4r1 8c1"), ("2c1", _LANES))
)
(_BYTES,) = _mma("mma.m16n8k32.int8", "u8", "i32")
ATOMS = (
    *_mma("mma.m16n8k16", "f16", "f32 f16"),
    *_mma("mma.m16n8k16", "bf16", "f32"),
    *_mma("mma.m16n8k8.tf32", "f32", "f32"),
    *_mma("mma.m16n8k8.f64", "f64", "f64"),
    *_mma("mma.m16n8k32.fp8", "e4m3 e5m2", "f32", sum_bits=14, ptx_version=84),
    *_mma("mma.m16n8k32.fp8", "e4m3 e5m2", "f16", ptx_version=87),
    *_mma("mma.m16n8k32.int8", "i8 u8", "i32"),
    *_mma("mma.m16n8k64.int4", "i4 u4", "i32"),
    *_mma("mma.m16n8k256.and", "b1", "i32", op="and_popc"),
    *_mma("mma.m16n8k256.and.int8", "b1", "i32", op="and_popc", by_planes=_BYTES),
    *_mma("mma.m16n8k256.xor", "b1", "i32", op="xor_popc"),
    Atom("mma.m8n8k4.f64", 8, (8,), 4, _F64_OPERANDS, DTYPES["f64"].digits),
    *_wgmma("wgmma.m64k16", "f16", "f32 f16"),
    *_wgmma("wgmma.m64k16", "bf16", "f32"),
    *_wgmma("wgmma.m64k8.tf32", "f32", "f32"),
    *_wgmma("wgmma.m64k32.fp8", "e4m3 e5m2", "f32", sum_bits=14),
    *_wgmma("wgmma.m64k32.fp8", "e4m3 e5m2", "f16"),
    # Operands of different signs came later.
    *(
        atom if atom.lhs == atom.rhs else replace(atom, ptx_version=84)
        for atom in _wgmma("wgmma.m64k32.int8", "i8 u8", "i32")
    ),
    *_wgmma("wgmma.m64k256.and", "b1", "i32", op="and_popc"),
    *_sparse(_mma, "mma.sp.m16n8k32", "f16", "f32 f16", ptx_version=85),
    *_sparse(_mma, "mma.sp.m16n8k32", "bf16", "f32", ptx_version=85),
    *_sparse(_mma, "mma.sp.m16n8k64.fp8", "e4m3 e5m2", "f32", sum_bits=14, ptx_version=85),
    *_sparse(_mma, "mma.sp.m16n8k64.int8", "i8 u8", "i32", ptx_version=85),
    *_sparse(_wgmma, "wgmma.sp.m64k32", "f16", "f32 f16", ptx_version=82),
    *_sparse(_wgmma, "wgmma.sp.m64k32", "bf16", "f32", ptx_version=82),
    *_sparse(_wgmma, "wgmma.sp.m64k64.fp8", "e4m3 e5m2", "f32", sum_bits=14, ptx_version=82),
    *_sparse(_wgmma, "wgmma.sp.m64k64.fp8", "e4m3 e5m2", "f16", ptx_version=82),
    *_sparse(_wgmma, "wgmma.sp.m64k64.int8", "i8 u8", "i32", ptx_version=84),
    *_block_scaled(_mma, "mma.m16n8"),
    *_tcgen05("tcgen05.m128k16", "f16", "f32"),
    *_tcgen05("tcgen05.m128k16", "bf16", "f32"),
    *_tcgen05("tcgen05.m128k8.tf32", "f32", "f32"),
    *_tcgen05("tcgen05.m128k32.fp8", "e4m3 e5m2", "f32"),
    *_tcgen05("tcgen05.m128k32.int8", "i8 u8", "i32"),
    *_block_scaled(_tcgen05, "tcgen05.m128"),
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
    def width(self) -> int:
        """The columns that one issuer multiplies."""
        return self.columns if self.atom.uses_tensor_memory else self.strip

    @property
    def row_repeats(self) -> int:
        return self.rows // (self.atom.m * self._groups)

    @cached_property
    def accumulator_layout(self) -> RegisterLayout:
        layout = self.atom.operands[C].register_layout
        layout = layout.repeat(self.strip // layout.shape[COLUMN], COLUMN)
        return self._down_the_rows(layout).spread(self.warps[COLUMN], COLUMN)

    def operand_layout(self, operand: int, steps: int) -> RegisterLayout:
        """The registers of an operand for `steps` instructions along K, or blocks of metadata."""
        layout = self.atom.operands[operand].register_layout
        if operand in (A, A_SCALES):
            return self._down_the_rows(layout.repeat(steps, COLUMN)).replicate(self.warps[COLUMN])
        strip = layout.repeat(steps, ROW).repeat(self.strip // self.atom.n, COLUMN)
        return strip.replicate(self.warps[ROW]).spread(self.warps[COLUMN], COLUMN)

    def _down_the_rows(self, layout: RegisterLayout) -> RegisterLayout:
        return layout.spread(self._groups, ROW).repeat(self.row_repeats, ROW)

    @property
    def _groups(self) -> int:
        return self.warps[ROW] // self.atom.warps
