"""An operand as a tensor and an elementwise expression, and what a k-tile makes of it."""

from __future__ import annotations

from math import gcd
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import arith, math

from gemmc.dialect.analysis.axes import Use
from gemmc.dialect.analysis.operand_chains import OperandChain
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.types import tile_shape, tile_type
from gemmc.dialect.ops.mma import (
    BIASES,
    E2M1_GAINS,
    Extract,
    Narrow,
    RoundToTf32,
    Scaled,
    Sparse,
    Unpack,
    UnpackInterleaved,
    metadata_shape,
)
from gemmc.dialect.plan.workload import WHOLE, K, M, N
from gemmc.passes.planning.recipe import OperandPath
from gemmc.passes.planning.resources import ScaleLoad
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.index_maps import IndexMap, IndexMaps, Tensor
from gemmc.passes.tiling.work_tile import TileLoop
from gemmc.runtime.dtypes import DTYPES, UNPACKED, is_signless_scale
from gemmc.runtime.weights import INTERLEAVED_RUN, METADATA_DEPTH, METADATA_ROWS, METADATA_WORDS

# f16 still holds every 8-bit value over this exactly, and then has room for zero points up to 2^24.
_HEADROOM = 2**8
# An e4m3 scale times e2m1's gain overflows by this much, in f16 and in bf16.
_GAIN_HEADROOM = 2**7


class SliceTerms(NamedTuple):
    """A slice for the instruction, to which a split one adds its `low` term.

    `high` meets the other operand's low term. It lacks the infinities of `whole`, which a low term
    of zero, or of the other sign, would turn into NaN.
    """

    whole: Value
    high: Value
    low: Value | None = None


class ScaleFactor(NamedTuple):
    """Scales, or zero points, of which one serves `depth` of K. `op` applies them."""

    op: Any
    tensor: Tensor
    depth: int
    staged: ScaleLoad | None
    is_signless: bool

    def load(self, maps: IndexMaps, shape: Point, dtype: str = "f32") -> Value:
        """Gives them in that type, for a tile that lies within one scale block along K."""
        granule, width = (self.staged.granule, self.staged.width) if self.staged else (None, None)
        if isinstance((source := self.tensor.memory).type, ir.ShapedType):
            stored = self.tensor.load(maps, shape, granule=granule, staged=width)
        else:
            stored = tiles.splat(source, shape)
        wide = tiles.convert(stored, dtype)
        return math.absf(wide) if self.is_signless else wide


class OperandExpression:
    """The left (side 0) or right (side 1) operand of a contraction, at that `part` of its chain.

    Its elements are those of its `source`, under each of its `factors` in turn. The recipe
    moves other scales out of those: the instruction takes them, or they multiply partial sums or
    the finished sum. `depth` is all of K, and `counts` has the set bits in each row of the chain,
    if the product needs them. A source with `metadata` has one element for each `sparsity` of K.
    """

    def __init__(self, loop: TileLoop, chain: OperandChain, part: int, counts: Tensor | None):
        candidate, self.depth = loop.candidate, loop.depth
        self.side = side = int(N in chain.argument.axes)
        self.path, axis = candidate.recipe.paths[side], (M, N)[side]
        self.meets_low_term = candidate.recipe.paths[1 - side].split
        self.extent, self.k_dim = candidate.accumulator_shape[side], 1 - side
        self.tail_bits = candidate.workload.product.tail_bits
        self.source = Tensor(*chain.argument).part(axis, part, chain.parts)
        self.sparsity = candidate.atom.sparsity(side)
        self.metadata = chain.metadata and Tensor(*chain.metadata).part(axis, part, chain.parts)
        staged = {(x.scaling, x.is_zeros): x for x in candidate.staged_scales if x.side == side}

        def factor(op: Any, use: Use, index: int) -> ScaleFactor:
            block, is_swizzled = chain.scalings[index].block, chain.scalings[index].swizzled
            tensor = Tensor(*use, tuple(block.items()))
            if chain.is_ragged and (block[axis] > 1 or is_swizzled):
                # No view of the scales can start inside one of their elements.
                tensor = tensor._replace(offsets=((axis, (self.source.extent(axis) * part).value),))
            else:
                tensor = tensor.part(axis, part, chain.parts)
            tensor = tensor.unswizzled() if is_swizzled else tensor
            load = staged.get((index, op is arith.subf))
            is_signless = is_signless_scale(dtype_of_value(use.value).name, (block[axis], block[K]))
            return ScaleFactor(op, tensor, block[K], load, is_signless)

        self.factors: list[ScaleFactor] = []
        self.of_partial_sums: list[ScaleFactor] = []
        self.of_sum: list[ScaleFactor] = []
        self.of_atom: ScaleFactor | None = None
        for index, scaling in enumerate(chain.scalings):
            scales = factor(arith.mulf, scaling.scales, index)
            if scaling.zeros:
                self.factors.append(factor(arith.subf, scaling.zeros, index))
            if self.path.access.scalings[index] in self.path.scaled_in_place:
                self.factors.append(scales)
            elif self.path.access.scalings[index] == self.path.scaled_by_atom:
                self.of_atom = scales
            else:
                (self.of_sum if scales.depth == WHOLE else self.of_partial_sums).append(scales)
        self.bit_counts = counts and counts.part(axis, part, chain.parts)
        # What its elements are divided by, so that a large zero point or scale stays in range.
        zeros = [scaling.zeros.value for scaling in chain.scalings if scaling.zeros]
        self.headroom = _HEADROOM if self.path.may_shrink and not all(map(_is_small, zeros)) else 1
        self.headroom *= _GAIN_HEADROOM if self.path.scales_take_gain else 1

    def along_k(self, outer: int, k: int) -> Point:
        return (k, outer) if self.side else (outer, k)


def least_packed(chains: list[OperandChain]) -> tuple[Tensor, int | None]:
    """The operand that knows K best, and its elements to a byte if it has several."""
    dense = (chain for chain in chains if not chain.metadata)
    chain = min(dense, key=lambda chain: DTYPES[chain.dtype].per_byte)
    count = DTYPES[chain.dtype].per_byte
    return Tensor(*chain.argument), count if count > 1 else None


class OperandTile:
    """An operand in the k-tile of that `depth` from `k` on. Outside a `k_range` it counts as 0."""

    def __init__(
        self,
        operand: OperandExpression,
        maps: IndexMaps,
        k: Int,
        depth: int,
        k_range: tuple[Int, Int] | None,
    ) -> None:
        self._operand, self._maps, self._k, self._depth = operand, maps, k, depth
        self._range = k_range
        self._slices: dict[int, SliceTerms] = {}
        self._runs: dict[int, Value] = {}
        self._factors: dict[tuple[Tensor, int, Point, str], Value] = {}
        path, dtype = operand.path, DTYPES[operand.path.access.dtype]
        covered = dtype.per_byte * operand.sparsity
        self._tile = operand.source.load(
            {**maps, K: IndexMap((k // covered).value, operand.k_dim)},
            operand.along_k(operand.extent, depth // covered),
            tiles.element_named("i8" if dtype.packed else dtype.name),
            tf32=(path.rounded and not path.in_registers) or None,
        )
        if path.unpacked_by_copy:
            self._tile = self._unpack(self._tile)
        if scales := operand.of_atom:
            # This tile has an element for each scale block, so its map counts those.
            self._block_scales = scales.tensor._replace(blocks=()).load(
                {**maps, K: IndexMap((k // scales.depth).value, operand.k_dim)},
                operand.along_k(operand.extent, depth // scales.depth),
            )
        if operand.metadata:
            # Its maps count blocks of rows, and words.
            rows = maps[M]._replace(start=(Int(maps[M].start) // METADATA_ROWS).value)
            words = IndexMap((k // (METADATA_DEPTH // METADATA_WORDS)).value, operand.k_dim)
            shape = metadata_shape(operand.extent, depth)
            self._metadata = operand.metadata.load({**maps, M: rows, K: words}, shape)
            self._blocks: dict[int, Value] = {}

    def slice(self, start: int, depth: int) -> SliceTerms:
        if start not in self._slices:
            terms = self._emit_slice(start, depth)
            if scales := self._operand.of_atom:
                terms = self._scaled(terms.whole, start // scales.depth, depth // scales.depth)
            if self._operand.metadata:
                terms = self._sparse(terms.whole, start, depth)
            self._slices[start] = terms
        return self._slices[start]

    def promoted_scales(self, start: int, shape: Point) -> list[tuple[Value, float]]:
        """The scales of the span from `start` on, each with the largest value of its type."""
        return [
            (self._factor(x, start, shape), dtype_of_value(x.tensor.memory).finite_range[1])
            for x in self._operand.of_partial_sums
        ]

    def _scaled(self, tile: Value, first: int, count: int) -> SliceTerms:
        """The slice beside `count` of each row's block scales."""
        operand, whole = self._operand, self._block_scales
        type_ = tile_type(operand.along_k(operand.extent, count), element_of(whole))
        scales = Extract.emit([whole], [type_], offset=operand.along_k(0, first)).result
        scaled = Scaled.emit([tile, scales], [tile.type]).result
        return SliceTerms(scaled, scaled)

    def _sparse(self, tile: Value, start: int, depth: int) -> SliceTerms:
        """The slice beside its metadata. Those within one block share a load of it."""
        block, first = divmod(start, METADATA_DEPTH)
        if block not in self._blocks:
            whole, offset = self._metadata, (0, block * METADATA_WORDS)
            type_ = tile_type(metadata_shape(self._operand.extent, depth), element_of(whole))
            self._blocks[block] = Extract.emit([whole], [type_], offset=offset).result
        sparse = Sparse.emit([tile, self._blocks[block]], [tile.type], first=first or None).result
        return SliceTerms(sparse, sparse)

    def _emit_slice(self, start: int, depth: int) -> SliceTerms:
        operand, path = self._operand, self._operand.path
        per_byte = DTYPES[path.staged_dtype].per_byte
        if path.access.interleaved:
            tile = self._dequantize_interleaved(self._unpack_interleaved(start, depth), start)
            return SliceTerms(tile, tile)
        covered = per_byte * operand.sparsity
        tile = self._extract(start // covered, depth // covered, self._range)
        if not path.in_registers:
            return SliceTerms(tile, tile)

        if path.masked and operand.tail_bits:
            tile = self._clear_tail_bits(tile, (self._k + start) // per_byte, per_byte)
        if path.converted and per_byte > 1:
            tile = self._unpack(tile)
        if path.converted or path.access.has_zeros:
            tile = self._dequantize(tile, start)
        whole = RoundToTf32.emit([tile], [tile.type]).result if path.split or path.rounded else tile
        has_infinities = DTYPES[path.access.dtype].beyond == "inf"
        if not (path.split or (operand.meets_low_term and has_infinities)):
            return SliceTerms(whole, whole)
        finite, zeros = math.isfinite(tile), tiles.filled(0, "f32", tile_shape(tile))
        low = arith.select(finite, arith.subf(tile, whole), zeros) if path.split else None
        return SliceTerms(whole, arith.select(finite, whole, zeros), low)

    def _extract(self, start: int, depth: int, k_range: tuple[Int, Int] | None) -> Value:
        """Takes a slice. `start` and `depth` count the elements of the loaded tile."""
        operand, k = self._operand, self._k
        per_byte = DTYPES[operand.path.staged_dtype].per_byte
        return Extract.emit(
            [self._tile, *((end - k).max(0).min(self._depth).value for end in k_range or ())],
            [tile_type(operand.along_k(operand.extent, depth), element_of(self._tile))],
            offset=operand.along_k(0, start),
            per_element=per_byte if k_range and per_byte > 1 else None,
        ).result

    def _unpack_interleaved(self, start: int, depth: int) -> Value:
        """Unpacks whole runs. Outside a range of K, the other operand silences these values."""
        operand, first = self._operand, start % INTERLEAVED_RUN
        if (offset := (start - first) // 2) not in self._runs:
            self._runs[offset] = self._extract(offset, max(depth, INTERLEAVED_RUN) // 2, None)
        bytes_ = self._runs[offset]
        shape = operand.along_k(operand.extent, depth)
        type_ = tile_type(shape, tiles.element_named(operand.path.decoded_dtype))
        options = {"packed": operand.path.access.dtype, "dim": operand.k_dim}
        return UnpackInterleaved.emit([bytes_], [type_], **options, first=first or None).result

    def _unpack(self, bytes_: Value) -> Value:
        operand, packed, dim = self._operand, self._operand.path.access.dtype, self._operand.k_dim
        shape = operand.along_k(operand.extent, tile_shape(bytes_)[dim] * DTYPES[packed].per_byte)
        dtype = operand.path.decoded_dtype if DTYPES[packed].kind == "float" else UNPACKED[packed]
        type_ = tile_type(shape, tiles.element_named(dtype))
        return Unpack.emit([bytes_], [type_], packed=packed, dim=dim).result

    def _clear_tail_bits(self, bytes_: Value, first: Int, per_byte: int) -> Value:
        operand, shape = self._operand, tile_shape(bytes_)
        last = tiles.splat((operand.depth // per_byte).value, shape)
        indices = tiles.counting(first.value, operand.k_dim, shape)
        is_last = arith.cmpi(arith.CmpIPredicate.eq, indices, last)
        kept = arith.andi(bytes_, tiles.filled((1 << operand.tail_bits) - 1, "i8", shape))
        cleared: Value = arith.select(is_last, kept, bytes_)
        return cleared

    def _factor(self, factor: ScaleFactor, start: int, shape: Point, dtype: str = "f32") -> Value:
        """Loads it once for the slices that lie in one scale block, whichever the k-tile."""
        run = self._depth if factor.depth == WHOLE else gcd(factor.depth, self._depth)
        start -= start % run
        if (key := (factor.tensor, start, shape, dtype)) not in self._factors:
            k = self._k + start
            loaded = factor.load({**self._maps, K: IndexMap(k.value)}, shape, dtype)
            if self._range and run < self._depth:
                # A scale block outside the range may hold anything, and NaN times zero is NaN.
                is_inside = both(k < self._range[1], k + run > self._range[0])
                loaded = tiles.zero_unless(is_inside, loaded)
            self._factors[key] = loaded
        return self._factors[key]

    def _dequantize_interleaved(self, tile: Value, start: int) -> Value:
        """Undoes the bias or the gain that they were unpacked with, as part of the expression."""
        operand, path, shape = self._operand, self._operand.path, tile_shape(tile)
        dtype = path.decoded_dtype
        if path.access.dtype != "e2m1":
            return self._dequantize(tile, start, BIASES[dtype] * (path.access.dtype == "u4"))
        if not path.scales_take_gain:
            gain = tiles.filled(E2M1_GAINS[dtype], dtype, shape)
            return self._dequantize(arith.mulf(tile, gain), start)
        # bf16 is reached through f32 in any case, where the product also takes off the sign.
        wide = "f32" if dtype == "bf16" else dtype
        gain = tiles.filled(E2M1_GAINS[dtype] / operand.headroom, wide, shape)
        scales = arith.mulf(self._factor(operand.factors[0], start, shape, wide), gain)
        scaled: Value = arith.mulf(tile, scales if wide == dtype else tiles.upper_half(scales))
        return scaled

    def _dequantize(self, tile: Value, start: int, bias: int = 0) -> Value:
        """Applies the expression to elements that are each `bias` too large, and converts them."""
        operand, path, shape = self._operand, self._operand.path, tile_shape(tile)
        factors, decoded = list(operand.factors), path.decoded_dtype

        def loaded(factor: ScaleFactor, dtype: str) -> Value:
            return self._factor(factor, start, shape, dtype)

        # Two at a time in 16 bits, wherever that gives what f32 and one rounding would.
        is_finite = not path.access.has_zeros
        starts_with_zeros = factors and factors[0].op is arith.subf
        if starts_with_zeros and _subtracts_exactly(path, factors[0].tensor.memory):
            zeros = loaded(factors.pop(0), decoded)
            zeros = arith.addf(zeros, tiles.filled(bias, decoded, shape)) if bias else zeros
            tile = arith.subf(tiles.convert(tile, decoded), zeros)
            is_finite = all(factor.op is arith.mulf for factor in factors)
        elif bias:
            tile = arith.subf(tile, tiles.filled(bias, decoded, shape))
        is_short = len(factors) < 2 and all(
            factor.op is arith.mulf and path.holds(dtype_of_value(factor.tensor.memory).name)
            for factor in factors
        )
        dtype = decoded if is_short else "f32"
        tile = tiles.convert(tile, dtype)
        for factor in factors:
            other = loaded(factor, dtype)
            if factor.op is arith.subf and operand.headroom > 1:
                # Dividing both terms first makes one FMA of it, with the same rounding.
                inverse = tiles.filled(1 / operand.headroom, dtype, shape)
                tile = tiles.fusable(arith.mulf, tile, inverse)
                tile = tiles.fusable(arith.subf, tile, arith.mulf(other, inverse))
            else:
                tile = factor.op(tile, other)
        if path.access.has_zeros and not (is_finite and path.is_silenced):
            first, end = self._range or (Int(0), operand.depth)
            ks = tiles.counting((self._k + start - first).value, operand.k_dim, shape)
            tile = tiles.zero_unless(tiles.is_below(ks, end - first), tile)
        tile = tiles.convert(tile, decoded)
        type_ = tile_type(shape, tiles.element_named(path.dtype))
        return Narrow.emit([tile], [type_]).result if path.narrowed else tile


def _subtracts_exactly(path: OperandPath, zeros: Value) -> bool:
    """Whether a 16-bit float holds the difference of any of its integers and these, also biased."""
    source = DTYPES[path.access.dtype]
    if source.kind == "float" or path.decoded_dtype not in BIASES:
        return False
    kind = "i8" if source.packed else source.name
    if isinstance(zeros.owner, arith.ConstantOp):
        least, greatest = map(int, DTYPES[kind].finite_range)
        return zeros.owner.literal_value in range(least, greatest + 1)
    return dtype_of_value(zeros).name == kind


def _is_small(zeros: Value) -> bool:
    """Whether these are known to be below 256 in size."""
    if isinstance(zeros.owner, arith.ConstantOp):
        return bool(abs(zeros.owner.literal_value) < 256)
    return dtype_of_value(zeros).bits == 8
