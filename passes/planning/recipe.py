"""How a product's operands reach an instruction, and where each of their scales is applied.

A scale that is constant along K moves into the epilogue. One that is not multiplies a partial sum,
once per scale block; but beside a 16-bit operand, the narrow one is scaled as it is converted, and
an instruction that takes block scales applies them itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmc.dialect.hardware.atoms import A_SCALES, REGISTERS, Atom
from gemmc.dialect.hardware.layouts import WORD_BYTES
from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.plan.workload import (
    FULL,
    PROMOTED,
    WHOLE,
    Access,
    Blocking,
    K,
    Product,
    Workload,
    longest_i32_sum,
)
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, WIDE_FLOATS
from gemmc.runtime.weights import INTERLEAVED_RUN, METADATA_DEPTH

# An instruction's sums that keep fewer bits than f32 are moved to f32 this often.
PROMOTION_DEPTH = 128

_FEW_COLUMNS = 32


def can_compute(atom: Atom, workload: Workload) -> bool:
    """Whether the instruction gives this product, after exact conversions of the operands."""
    product = workload.product
    lhs, rhs = workload.operands
    return (
        (_can_hold(atom.lhs, lhs) or atom.lhs == _fp8_beside(rhs, lhs))
        and (_can_hold(atom.rhs, rhs) or atom.rhs == _fp8_beside(lhs, rhs))
        and (not atom.scale_block or _takes_scales(atom, workload))
        and atom.sparse == any(operand.sparse for operand in workload.operands)
        and atom.op in (product.op, "and_popc" if product.op else None)
        and (atom.accumulator == product.acc if product.acc else atom.accumulator != "f16")
        and not (product.precision == FULL and _has_short_sums(atom))
        and (atom.accumulator == "f64") == (product.dtype == "f64")
        and (atom.accumulator == "i32" or DTYPES[product.dtype].kind == "float")
    )


def _takes_scales(atom: Atom, workload: Workload) -> bool:
    """Whether all that varies along K is one scaling on each side, of the instruction's kind."""
    wanted = [(atom.operands[A_SCALES].dtype, atom.scale_block, True)]
    # The scales beside a group along K may be NaN, and zeroing the operand would not silence them.
    return workload.tiles.grouped_axis != K and all(
        [(s.dtype, s.depth, s.depth_run > 0) for s in operand.scalings if s.depth != WHOLE]
        == wanted
        for operand in workload.operands
    )


def _can_hold(dtype: str, operand: Access) -> bool:
    """Whether an operand is of that type, or becomes it by unpacking or by widening to a float."""
    source, held = DTYPES[operand.dtype], DTYPES[dtype]
    if not (operand.has_zeros or operand.interleaved) and dtype in (source.name, source.unpacked):
        return True
    if source.packed and not (source.unpacked and held.bits == 16):
        return False
    # Subtracting a zero point needs more bits than the operand has, but f32's are enough.
    return dtype in WIDE_FLOATS and (is_exact(source, held) or dtype == source.name == "f32")


def _fp8_beside(other: Access, operand: Access) -> str | None:
    """The 8-bit float that a 4-bit operand becomes beside one, if any holds it less its zero point.

    e5m2 is preferred, as an f16 becomes it by losing a byte.
    """
    source = DTYPES[operand.dtype]
    if other.dtype not in FP8_TYPES or source.bits != 4 or source.table:
        return None
    digits = operand.centred_digits if operand.has_zeros else source.digits
    holding = (name for name in ("e5m2", "e4m3") if digits and digits <= DTYPES[name].digits)
    return next(holding, None)


@dataclass(frozen=True)
class OperandPath:
    """What happens to one operand between global memory and the instruction."""

    access: Access
    dtype: str
    # The scalings that multiply it in registers, and those that multiply partial sums.
    scaled_in_place: tuple[Blocking, ...]
    scaled_by_promotion: tuple[Blocking, ...]
    scaled_by_atom: Blocking | None
    # It needs all of f32's bits, as a high and a low tf32 term; or it may be rounded to one.
    split: bool
    rounded: bool
    # Elements past K are not zero, so they are cleared.
    masked: bool
    in_registers: bool
    # The other operand is zero wherever this one is padding, so finite values there do no harm.
    is_silenced: bool
    # It has f16's range and the sums have f32's, so a power of two can move from it to them.
    may_shrink: bool
    # It is NVFP4, and what corrects its exponents' bias multiplies the scales, which are fewer.
    scales_take_gain: bool

    @property
    def converted(self) -> bool:
        return self.dtype != self.access.dtype

    @property
    def narrowed(self) -> bool:
        """Whether it is decoded in f16, and then becomes the instruction's 8-bit float."""
        return self.converted and self.dtype in FP8_TYPES

    @property
    def decoded_dtype(self) -> str:
        return "f16" if self.narrowed else self.dtype

    def holds(self, scale: str) -> bool:
        """Whether scales of that type multiply it as they are, in its decoded type."""
        return _holds(self.decoded_dtype, scale)

    @property
    def unpacked_by_copy(self) -> bool:
        return self.converted and not self.in_registers

    @property
    def staged_dtype(self) -> str:
        """Its type in shared memory."""
        return self.dtype if self.unpacked_by_copy else self.access.dtype


@dataclass(frozen=True)
class Recipe:
    """How a k-tile is multiplied: in spans, each promoted if `promotes`, and those in slices."""

    atom: Atom
    paths: tuple[OperandPath, OperandPath]
    promotes: bool
    span: int
    slice: int
    # xor comes from and: popc(a ^ b) = popc(a) + popc(b) - 2 popc(a & b).
    counts_bits: bool
    # The K up to which an i32 sum that must not wrap cannot; None if there is no such sum.
    deepest_k: int | None

    @property
    def terms(self) -> int:
        """Instructions for each product of slices. Low times low is too small to matter."""
        return 1 + sum(path.split for path in self.paths)

    def reason_against(self, depth: int) -> str | None:
        atom = self.atom
        if self.paths[1].access.sparse:
            return f"{atom.name} takes the sparse operand on its left; try the other swap_ab"
        if atom.sparse and depth % METADATA_DEPTH:
            return f"a sparse weight needs a tile's K of a multiple of {METADATA_DEPTH}"
        for side, (name, path) in enumerate(zip(("left", "right"), self.paths, strict=True)):
            if path.in_registers and not atom.reads(side, REGISTERS):
                access, other = path.access, "swap_ab, or " * atom.reads(1 - side, REGISTERS)
                order = "K-contiguous" if access.contiguous_axis == K else "strided along K"
                return (
                    f"{atom.name} reads its {name} operand from shared memory, and cannot take "
                    f"this one ({access.dtype}, {order}, aligned to {access.align}) as it is; "
                    f"try {other}mma"
                )
        if atom.scale_block and depth % (word := WORD_BYTES * atom.scale_block):
            return f"{atom.name} takes scales four at a time, so a tile's K is a multiple of {word}"
        if depth % INTERLEAVED_RUN and any(path.access.interleaved for path in self.paths):
            return f"an interleaved weight needs a tile's K of a multiple of {INTERLEAVED_RUN}"
        if self.slice % atom.k or self.span % atom.k:
            blocks = {s.depth for path in self.paths for s in path.access.scalings} - {WHOLE}
            return (
                f"{atom.name} sums {atom.k} of K at a time, so a tile's K of {depth} and scale "
                f"blocks of {sorted(blocks)} must share a multiple of that"
            )
        return None


def recipe_for(workload: Workload, atom: Atom, columns: int, depth: int) -> Recipe:
    """The recipe for a tile whose N and K are `columns` and `depth`."""
    lhs, rhs = paths = (_path(workload, atom, 0, columns), _path(workload, atom, 1, columns))
    product = workload.product
    blocks = [scaling.depth for path in paths for scaling in path.scaled_by_promotion]
    if product.precision == PROMOTED or (_has_short_sums(atom) and not product.fast_accum):
        # A sparse sum has as many terms in twice the K.
        blocks.append(PROMOTION_DEPTH * atom.sparsity(0))
    # The tensor cores truncate as they add, which over a long K would undo the split.
    promotes = bool(blocks) or lhs.split or rhs.split
    # No instruction sums in i64, and no k-tile is long enough to wrap i32.
    promotes |= product.dtype == "i64"
    # An instruction cannot add to only some of its accumulator's elements.
    promotes |= workload.tiles.masked_axis is not None
    span = math.gcd(depth, *blocks)

    varying = [s for p in paths for s in p.access.scalings if s.has_zeros or s in p.scaled_in_place]
    slice_ = math.gcd(span, *(scaling.depth for scaling in varying if scaling.depth != WHOLE))
    is_interleaved = lhs.access.interleaved or rhs.access.interleaved
    if not atom.asynchronous or (is_interleaved and slice_ % INTERLEAVED_RUN):
        slice_ = math.gcd(slice_, INTERLEAVED_RUN if is_interleaved else atom.k)
    if lhs.narrowed:
        # Each instruction runs while the next one's operand is converted.
        slice_ = math.gcd(slice_, atom.k)
    if atom.sparse and slice_ % METADATA_DEPTH:
        # A slice's metadata is whole blocks, or lies within one.
        slice_ = math.gcd(slice_, atom.k)
    if atom.sparse and not (promotes or lhs.in_registers or slice_ % (2 * METADATA_DEPTH)):
        # One half of the k-tile runs while the other's metadata is replaced.
        slice_ //= 2
    must_fit = (
        product.exact if product.dtype == "i32" else atom.accumulator == "i32" and not promotes
    )
    deepest_k = longest_i32_sum(lhs.access.dtype, rhs.access.dtype) if must_fit else None
    return Recipe(atom, paths, promotes, span, slice_, product.op != atom.op, deepest_k)


def _holds(dtype: str, other: str) -> bool:
    return dtype == other or is_exact(DTYPES[other], DTYPES[dtype])


def _is_nvfp4(access: Access) -> bool:
    varying = [scaling.dtype for scaling in access.scalings if scaling.depth != WHOLE]
    return access.dtype == "e2m1" and varying == ["e4m3"] and not access.has_zeros


def _fits_in_f16(access: Access, scaling: Blocking) -> bool:
    """Whether each scaled element does. A loaded u4 has f16 scales only if all of its do."""
    is_checked = access.interleaved and (access.dtype, scaling.dtype) == ("u4", "f16")
    return is_checked or _is_nvfp4(access)


def _has_short_sums(atom: Atom) -> bool:
    return atom.sum_bits < DTYPES["f32"].digits


def _path(workload: Workload, atom: Atom, side: int, columns: int) -> OperandPath:
    access, other = workload.operands[side], workload.operands[1 - side]
    dtype = (atom.lhs, atom.rhs)[side]
    varying = [scaling for scaling in access.scalings if scaling.depth != WHOLE]
    by_atom = varying.pop() if atom.scale_block else None
    is_mixed = other.dtype == dtype and DTYPES[dtype].bits == 16 and access.dtype != dtype
    fits = [s for s in varying if dtype == "bf16" or _fits_in_f16(access, s)]
    in_place = fits if is_mixed else []
    if side == 0 and columns <= _FEW_COLUMNS:
        # There are fewer sums to scale than elements, unless the scale blocks are short.
        in_place = [s for s in in_place if s.depth < 4 * columns and _holds(dtype, s.dtype)]
    is_full_f32 = dtype == "f32" and (access.dtype == "f32" or access.has_zeros)
    split = is_full_f32 and workload.product.precision != "tf32"
    masked = access.has_zeros or _clears_tail(workload.product, atom, side)

    # If it cannot pass through the consumers' registers, the producer widens it.
    is_widened_integer = dtype in ("i8", "u8") and DTYPES[access.dtype].packed
    is_widened_integer &= access.contiguous_axis == K and not atom.reads(side, REGISTERS)
    shared_as_it_is = (
        atom.operands[side].is_read_in_place(access.contiguous_axis == K)
        and not (split or masked)
        and (dtype == access.dtype or is_widened_integer)
        # Only TMA rounds as it copies.
        and (not is_full_f32 or access.suits_tma)
    )
    return OperandPath(
        access,
        dtype,
        tuple(in_place),
        tuple(scaling for scaling in varying if scaling not in in_place),
        by_atom,
        split,
        is_full_f32 and not split,
        masked,
        not shared_as_it_is,
        not (other.has_zeros or DTYPES[other.dtype].packed),
        (dtype, atom.accumulator) == ("f16", "f32"),
        access.interleaved and bool(in_place) and _is_nvfp4(access) and atom.accumulator == "f32",
    )


def _clears_tail(product: Product, atom: Atom, side: int) -> bool:
    """Whether an operand's last byte is cleared. The left silences the right, except under xor."""
    return bool(product.tail_bits) and (side == 0 or atom.op == "xor_popc")
