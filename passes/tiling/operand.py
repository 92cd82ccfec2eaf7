"""One operand's chain in a k-tile: load, slice, unpack, convert, and scale or split."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd
from typing import Any, NamedTuple

from mlir.dialects import arith, math

from gemmc.dialect.analysis.axes import Use
from gemmc.dialect.analysis.operand_chains import OperandChain, Scaling
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.types import tile_shape, tile_type
from gemmc.dialect.ops.mma import (
    BIASES,
    Extract,
    RoundToTf32,
    Unpack,
    UnpackInterleaved,
)
from gemmc.dialect.ops.tile import Load
from gemmc.dialect.plan.workload import WHOLE, K
from gemmc.passes.planning.recipe import OperandPath
from gemmc.passes.planning.resources import ScaleLoad
from gemmc.passes.tiling import tiles
from gemmc.runtime.dtypes import DTYPES, UNPACKED
from gemmc.runtime.weights import INTERLEAVED_RUN

# f16 still holds every 8-bit value over this exactly, and then has room for zero points up to 2^24.
_HEADROOM = 2**8


class Terms(NamedTuple):
    """A slice for the instruction. A split one adds its `low` term, and `high` without its
    infinities and NaNs, which a zero in the other operand's low term would turn into NaN."""

    whole: Value
    high: Value
    low: Value | None = None


class Operand(NamedTuple):
    """The left (side 0) or right (side 1) operand, and the `extent` of a tile's other axis."""

    side: int
    chain: OperandChain
    path: OperandPath
    extent: int
    # All of K, and the bits that it leaves in a last byte.
    depth: Int
    tail_bits: int
    scalars: Mapping[Value, Value]
    # The set bits in each of its rows, if the product needs them.
    bit_counts: Use | None
    # Its tiles start wherever a group does.
    is_ragged: bool
    staged_scales: list[ScaleLoad]

    def load_factor(
        self, factor: Use, scaling: Scaling, origin: tiles.Origin, shape: Point
    ) -> Value:
        if factor.value in self.scalars:
            return tiles.convert(tiles.splat(self.scalars[factor.value], shape), "f32")
        attributes = {"granule": 1} if self.is_ragged or scaling.start else {}
        for load in self.staged_scales:
            own = self.chain.scalings[load.scaling]
            if own is scaling and factor is (own.zeros if load.is_zeros else own.scales):
                attributes = {"granule": load.granule, "staged": load.width}
        return tiles.load_factor(factor, scaling, origin, shape, **attributes)

    @property
    def headroom(self) -> int:
        """What its elements are divided by, so that a large zero point leaves them in range."""
        zeros = [scaling.zeros.value for scaling in self.chain.scalings if scaling.zeros]
        return _HEADROOM if self.path.may_shrink and not all(map(_is_small, zeros)) else 1

    @property
    def k_dim(self) -> int:
        return 1 - self.side

    def along_k(self, outer: int, k: int) -> Point:
        return (k, outer) if self.side else (outer, k)


class OperandStep:
    """An operand's tile in one k-tile. Its values outside a `window` of K count as zeros."""

    def __init__(
        self, operand: Operand, origin: tiles.Origin, depth: int, window: tuple[Int, Int] | None
    ) -> None:
        self._window = window
        self._operand = operand
        self._origin = origin
        self._depth = depth
        self._slices: dict[int, Terms] = {}
        self._factors: dict[tuple[Use, int, Point], Value] = {}
        path, (source, axes) = operand.path, operand.chain.argument
        dtype = DTYPES[operand.chain.dtype]
        indices = {**origin, K: (Int(origin[K]) // dtype.per_byte).value}
        dims = tiles.RESULT_DIMS | {K: operand.k_dim}
        shape = operand.along_k(operand.extent, depth // dtype.per_byte)
        self._tile = Load.emit(
            [source, *(indices[axis] for axis in axes)],
            [tile_type(shape, tiles.element_named("i8" if dtype.packed else dtype.name))],
            dims=tuple(dims[axis] for axis in axes),
            tf32=(path.rounded and not path.in_registers) or None,
        ).result
        if path.unpacked_by_copy:
            self._tile = self._unpack(self._tile)

    def slice(self, start: int, depth: int) -> Terms:
        if start not in self._slices:
            self._slices[start] = self._emit_slice(start, depth)
        return self._slices[start]

    def promoted_scales(self, start: int, shape: Point) -> list[Value]:
        """Those that multiply the partial sum of the span from `start` on."""
        chain, path = self._operand.chain, self._operand.path
        return [
            self._factor(scaling.scales, scaling, start, shape)
            for scaling, blocking in zip(chain.scalings, path.access.scalings, strict=True)
            if blocking in path.scaled_by_promotion
        ]

    def _emit_slice(self, start: int, depth: int) -> Terms:
        operand, path = self._operand, self._operand.path
        per_byte = DTYPES[path.staged_dtype].per_byte
        if path.access.interleaved:
            tile = self._dequantize(
                self._unpack_interleaved(start, depth), start, BIASES[path.dtype]
            )
            return Terms(tile, tile)
        tile = self._extract(start // per_byte, depth // per_byte, self._window)
        if not path.in_registers:
            return Terms(tile, tile)

        if path.masked and operand.tail_bits:
            tile = self._clear_tail_bits(tile, (Int(self._origin[K]) + start) // per_byte, per_byte)
        if path.converted and per_byte > 1:
            tile = self._unpack(tile)
        if path.converted or path.access.has_zeros:
            tile = self._dequantize(tile, start)
        if not (path.split or path.rounded):
            return Terms(tile, tile)
        high = RoundToTf32.emit([tile], [tile.type]).result
        if path.rounded:
            return Terms(high, high)
        finite, zeros = math.isfinite(tile), tiles.filled(0, "f32", tile_shape(tile))
        low = arith.select(finite, arith.subf(tile, high), zeros)
        return Terms(high, arith.select(finite, high, zeros), low)

    def _extract(self, start: int, depth: int, window: tuple[Int, Int] | None) -> Value:
        """`start` and `depth` count the elements of the loaded tile."""
        operand, k = self._operand, Int(self._origin[K])
        per_byte = DTYPES[operand.path.staged_dtype].per_byte
        return Extract.emit(
            [self._tile, *((end - k).max(0).min(self._depth).value for end in window or ())],
            [tile_type(operand.along_k(operand.extent, depth), element_of(self._tile))],
            offset=operand.along_k(0, start),
            per_element=per_byte if window and per_byte > 1 else None,
        ).result

    def _unpack_interleaved(self, start: int, depth: int) -> Value:
        """Runs are taken whole. Outside a window, the other operand silences these values."""
        operand, first = self._operand, start % INTERLEAVED_RUN
        bytes_ = self._extract((start - first) // 2, max(depth, INTERLEAVED_RUN) // 2, None)
        shape = operand.along_k(operand.extent, depth)
        type_ = tile_type(shape, tiles.element_named(operand.path.dtype))
        return UnpackInterleaved.emit(
            [bytes_], [type_], dim=operand.k_dim, first=first or None
        ).result

    def _unpack(self, bytes_: Value) -> Value:
        packed, dim = self._operand.chain.dtype, self._operand.k_dim
        shape = self._operand.along_k(
            self._operand.extent, tile_shape(bytes_)[dim] * DTYPES[packed].per_byte
        )
        type_ = tile_type(shape, tiles.element_named(UNPACKED[packed]))
        return Unpack.emit([bytes_], [type_], packed=packed, dim=dim).result

    def _clear_tail_bits(self, bytes_: Value, first: Int, per_byte: int) -> Value:
        operand, shape = self._operand, tile_shape(bytes_)
        last = tiles.splat((operand.depth // per_byte).value, shape)
        is_last = arith.cmpi(
            arith.CmpIPredicate.eq, tiles.counting(first.value, operand.k_dim, shape), last
        )
        kept = arith.andi(bytes_, tiles.filled((1 << operand.tail_bits) - 1, "i8", shape))
        cleared: Value = arith.select(is_last, kept, bytes_)
        return cleared

    def _factor(self, factor: Use, scaling: Scaling, start: int, shape: Point) -> Value:
        """Slices that lie in one block, whichever the step, share one load."""
        block = scaling.block[K]
        run = self._depth if block == WHOLE else gcd(block, self._depth)
        start -= start % run
        if (key := (factor, start, shape)) not in self._factors:
            k = Int(self._origin[K]) + start
            loaded = self._operand.load_factor(factor, scaling, {**self._origin, K: k.value}, shape)
            if self._window and run < self._depth:
                # Another group's block may hold anything, and NaN times zero is NaN.
                is_own = both(k < self._window[1], k + run > self._window[0])
                loaded = arith.select(is_own, loaded, tiles.filled(0, "f32", shape))
            self._factors[key] = loaded
        return self._factors[key]

    def _dequantize(self, tile: Value, start: int, bias: int = 0) -> Value:
        """To the instruction's type, from elements that are each `bias` too large."""
        operand, path, shape = self._operand, self._operand.path, tile_shape(tile)
        scalings = zip(operand.chain.scalings, path.access.scalings, strict=True)
        steps: list[tuple[Any, Use, Scaling]] = []
        for scaling, blocking in scalings:
            steps += [(arith.subf, scaling.zeros, scaling)] if scaling.zeros else []
            steps += [(arith.mulf, scaling.scales, scaling)] * (blocking in path.scaled_in_place)

        def factor(use: Use, scaling: Scaling, dtype: str) -> Value:
            return tiles.convert(self._factor(use, scaling, start, shape), dtype)

        # Two at a time in 16 bits, wherever that gives what f32 and one rounding would.
        is_finite = not path.access.has_zeros
        if steps and steps[0][0] is arith.subf and _subtracts_exactly(path, steps[0][1].value):
            zeros = factor(*steps.pop(0)[1:], path.dtype)
            zeros = arith.addf(zeros, tiles.filled(bias, path.dtype, shape)) if bias else zeros
            tile = arith.subf(tiles.convert(tile, path.dtype), zeros)
            is_finite = all(op is arith.mulf for op, _, _ in steps)
        elif bias:
            tile = arith.subf(tile, tiles.filled(bias, path.dtype, shape))
        types = [(op, dtype_of_value(use.value).name) for op, use, _ in steps]
        dtype = path.dtype if types in ([], [(arith.mulf, path.dtype)]) else "f32"
        tile = tiles.convert(tile, dtype)
        for op, use, scaling in steps:
            other = factor(use, scaling, dtype)
            if op is arith.subf and operand.headroom > 1:
                # Dividing both terms first makes one FMA of it, with the same rounding.
                share = tiles.filled(1 / operand.headroom, dtype, shape)
                tile = tiles.fusable(arith.mulf, tile, share)
                tile = tiles.fusable(op, tile, arith.mulf(other, share))
            else:
                tile = op(tile, other)
        if path.access.has_zeros and not (is_finite and path.is_silenced):
            tile = self._clear_padding(tile, start)
        return tiles.convert(tile, path.dtype)

    def _clear_padding(self, tile: Value, start: int) -> Value:
        operand, shape = self._operand, tile_shape(tile)
        first, end = self._window or (Int(0), operand.depth)
        # Unsigned, so that it tests both ends.
        ks = tiles.counting((Int(self._origin[K]) + start - first).value, operand.k_dim, shape)
        inside = arith.cmpi(arith.CmpIPredicate.ult, ks, tiles.splat((end - first).value, shape))
        zeros = tiles.filled(0, dtype_of_value(tile).name, shape)
        cleared: Value = arith.select(inside, tile, zeros)
        return cleared


def _subtracts_exactly(path: OperandPath, zeros: Value) -> bool:
    """Whether a 16-bit float holds the difference of any 4-bit integer and these, also biased."""
    if path.access.dtype not in ("i4", "u4") or path.dtype not in BIASES:
        return False
    if isinstance(zeros.owner, arith.ConstantOp):
        return zeros.owner.literal_value in range(-128, 128)
    return dtype_of_value(zeros).name == "i8"


def _is_small(zeros: Value) -> bool:
    """Whether these are known to be below 256 in size."""
    if isinstance(zeros.owner, arith.ConstantOp):
        return bool(abs(zeros.owner.literal_value) < 256)
    return dtype_of_value(zeros).bits == 8
