"""Tile-level ops that take operands to the tensor cores."""

from __future__ import annotations

import math
from typing import Any, cast

from mlir import ir

from gemmc.dialect.hardware.atoms import (
    A_SCALES,
    METADATA,
    REGISTERS,
    SHARED,
    A,
    Atom,
    TiledAtom,
    find_atom,
)
from gemmc.dialect.hardware.layouts import (
    CELL_BYTES,
    COLUMN,
    ROW,
    WORD_BYTES,
    Point,
    RegisterLayout,
    SharedLayout,
)
from gemmc.dialect.ir.definition import (
    I32,
    Attribute,
    Op,
    Operand,
    Operands,
    OptionalOperand,
    Result,
    Value,
)
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import layout_of, layout_text, register_layout, tile_shape
from gemmc.dialect.ops.group_table import GROUP_LIST, ListGroups
from gemmc.dialect.ops.tile_checks import (
    DIMS,
    GLOBAL,
    REGISTER_TILE,
    SCALES_TILE,
    TILE,
    UNSHARED_TILE,
)
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, UNPACKED
from gemmc.runtime.weights import (
    INTERLEAVED_RUN,
    INTERLEAVED_TYPES,
    METADATA_DEPTH,
    METADATA_ROWS,
    METADATA_WORDS,
)

# The least numbers whose last bit is worth 1.
BIASES = {name: 1 << DTYPES[name].mantissa for name in ("f16", "bf16")}
# By how much an e2m1 shrinks when its fields are read as those of a wider float.
E2M1_GAINS = {name: 2.0 ** (DTYPES[name].bias - DTYPES["e2m1"].bias) for name in BIASES}
_MAX_WARP_COLUMNS = 256
_SIDES = ("left", "right")


def check_part(op: Op, part: Value, whole: Value, offset: tuple[int, ...]) -> None:
    extents, limits = tile_shape(part), tile_shape(whole)
    if len(offset) != 2 or any(
        not 0 <= start <= limit - extent
        for start, extent, limit in zip(offset, extents, limits, strict=True)
    ):
        raise op.error(f"takes {list(extents)} at {list(offset)} of a tile of {list(limits)}")
    if element_of(part) != element_of(whole):
        raise op.error(f"takes {element_of(part)} from {whole.type}")


class Extract(Op, name="gemm.extract"):
    """The slice of a loaded operand that the next instructions take.

    %a0 = "gemm.extract"(%a) {offset = array<i64: 0, 16>} : (...) -> tensor<128x16xf16>

    With a `k_range`, a start and a stop, the source's other values along K are zero. Each of its
    elements holds `per_element` of them.
    """

    source = Operand(TILE)
    k_range = Operands(I32)
    offset = Attribute(tuple)
    per_element = Attribute(int, 1)
    result = Result(TILE)

    def check(self) -> None:
        if len(self.k_range) not in (0, 2):
            raise self.error("takes a start and a stop, or neither")
        check_part(self, self.result, self.source, self.offset)


class Unpack(Op, name="gemm.unpack"):
    """The values of type `packed` in a tile of bytes, lowest bits first along `dim`.

    %q = "gemm.unpack"(%bytes) {packed = "i4", dim = 1} : (tensor<64x8xi8>) -> tensor<64x16xi8>
    """

    source = Operand(TILE)
    packed = Attribute(str, among=tuple(UNPACKED))
    dim = Attribute(int, among=DIMS)
    result = Result(TILE)

    def check(self) -> None:
        shape = list(tile_shape(self.source))
        shape[self.dim] *= DTYPES[self.packed].per_byte
        types = BIASES if DTYPES[self.packed].kind == "float" else [UNPACKED[self.packed]]
        held, given = dtype_of_value(self.source).name, dtype_of_value(self.result).name
        if shape != list(tile_shape(self.result)) or held != "i8" or given not in types:
            raise self.error(f"turns i8 into {shape} of {' or '.join(types)}")
        source, result = layout_of(self.source), layout_of(self.result)
        if isinstance(result, RegisterLayout):
            is_local = result.run_length(self.dim) % 2 == 0 and source == result.packed(self.dim, 2)
        else:
            is_local = type(source) is type(result)
        if not is_local:
            raise self.error("needs layouts in which each byte's values stay where the byte is")


class UnpackInterleaved(Op, name="gemm.unpack_interleaved"):
    """The values of type `packed` in a tile of interleaved bytes, from the `first` on.

    %q = "gemm.unpack_interleaved"(%bytes) {dim = 1} : (tensor<64x16xi8>) -> tensor<64x32xbf16>

    Their bits are only moved. So a u4 comes out `BIASES[type]` too large, and an e2m1 divided by
    `E2M1_GAINS[type]`.
    """

    source = Operand(UNSHARED_TILE)
    packed = Attribute(str, "u4", among=INTERLEAVED_TYPES)
    dim = Attribute(int, among=DIMS)
    first = Attribute(int, 0)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        held, shape = list(tile_shape(self.source)), list(tile_shape(self.result))
        shape[self.dim] = -(-(self.first + shape[self.dim]) // INTERLEAVED_RUN) * CELL_BYTES
        types = dtype_of_value(self.source).name, dtype_of_value(self.result).name
        if held != shape or types[0] != "i8" or types[1] not in BIASES or self.first not in (0, 16):
            raise self.error(f"makes f16 or bf16 of {shape} i8, from value 0 or 16 on")
        runs = (2,) if DTYPES[self.packed].table else (2, 4)
        if layout_of(self.result) and (
            register_layout(self.result).run_length(self.dim) not in runs
            or layout_of(self.source) != register_layout(self.result).interleaved(self.dim)
        ):
            raise self.error(
                f"needs the layout of an instruction's operand, not {self.result.type}"
            )


class Narrow(Op, name="gemm.narrow"):
    """The values of an f16 tile in an 8-bit float, which must hold each of them exactly.

    %q8 = "gemm.narrow"(%q) : (tensor<64x32xf16>) -> tensor<64x32xf8E5M2>
    """

    source = Operand(UNSHARED_TILE)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        source, result = self.source, self.result
        if dtype_of_value(source).name != "f16" or dtype_of_value(result).name not in FP8_TYPES:
            raise self.error(f"makes e4m3 or e5m2 of f16, not {result.type} of {source.type}")
        if (tile_shape(source), layout_of(source)) != (tile_shape(result), layout_of(result)):
            raise self.error("needs one shape and layout on its source and its result")
        if layout_of(result) and len(register_layout(result).offsets) % WORD_BYTES:
            raise self.error(f"needs whole registers of its result, not {result.type}")


class RoundToTf32(Op, name="gemm.round_to_tf32"):
    """The nearest finite f32 that has only tf32's bits. Infinities and NaNs stay what they are.

    %high = "gemm.round_to_tf32"(%a) : (tensor<64x8xf32>) -> tensor<64x8xf32>

    A subnormal number is truncated.
    """

    source = Operand(UNSHARED_TILE)
    result = Result(source)

    def check(self) -> None:
        if dtype_of_value(self.source).name != "f32":
            raise self.error(f"takes a tile of f32, not {self.source.type}")


class Bricks(Op, name="gemm.bricks"):
    """Swizzled scales, seen with a row for each of the operand's and a column for each scale block.

    %s = "gemm.bricks"(%swizzled) : (memref<?x?xf8E8M0FNU, ...>) -> memref<?x?xf8E8M0FNU, ...>

    No data moves. The view includes the padding of the last bricks.
    """

    source = Operand(GLOBAL)
    result = Result(GLOBAL)
    is_view = True

    def check(self) -> None:
        source, result = ((len(shape_of(x)), element_of(x)) for x in (self.source, self.result))
        if source != result or source[0] < 2 or dtype_of_value(self.source).bits != 8:
            raise self.error(f"cannot see {self.source.type} as bricks of {self.result.type}")


class Scaled(Op, name="gemm.scaled"):
    """An operand with its block scales, for an MMA that applies those itself.

    %as = "gemm.scaled"(%a, %s) : (tensor<128x128xi8>, tensor<128x16xf8E4M3FN>) -> tensor<...>
    """

    tile = Operand(TILE)
    scales = Operand(SCALES_TILE)
    result = Result(tile)


class Sparse(Op, name="gemm.sparse"):
    """The kept half of a left operand with its metadata, for a sparse MMA.

    %as = "gemm.sparse"(%a, %words) : (tensor<128x32xf16>, tensor<8x32xi32>) -> tensor<128x32xf16>

    The metadata is in whole blocks, as `gemm.decompress` has them. The operand starts `first` of K
    into those.
    """

    tile = Operand(TILE)
    metadata = Operand(UNSHARED_TILE)
    first = Attribute(int, 0)
    result = Result(tile)

    def check(self) -> None:
        rows, kept = tile_shape(self.tile)
        wanted = metadata_shape(rows, self.first + 2 * kept)
        found = tile_shape(self.metadata), dtype_of_value(self.metadata).name
        if found != (wanted, "i32") or self.first not in (0, METADATA_DEPTH // 2):
            raise self.error(
                f"takes {list(wanted)} words of i32 as its metadata, from K = 0 or 32 on"
            )


def metadata_shape(rows: int, depth: int) -> Point:
    """That of the blocks that cover so much of a sparse operand."""
    return -(-rows // METADATA_ROWS), -(-depth // METADATA_DEPTH) * METADATA_WORDS


class Mma(Op, name="gemm.mma"):
    """`lhs @ rhs`, plus `accumulator` if there is one.

    %sum = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (...) -> tensor<128x256xf32>

    `packed` names the operands' types if they are tiles of bytes. An `asynchronous` one is only
    started: see `gemm.mma_wait`. One that `overwrites` takes only its accumulator's registers.
    If two CTAs run the atom together, each comes to hold only its half of the right operand.
    """

    lhs = Operand(TILE)
    rhs = Operand(TILE)
    accumulator = OptionalOperand(TILE)
    atom = Attribute(str)
    packed = Attribute(list, None)
    asynchronous = Attribute(bool, False)
    overwrites = Attribute(bool, False)
    result = Result(accumulator)

    @property
    def accumulates(self) -> bool:
        return self.accumulator is not None and not self.overwrites

    @property
    def instruction(self) -> Atom:
        return atom_of(self, self.result)

    def check(self) -> None:
        is_placed = any(map(layout_of, (*self.operands, self.result)))
        check_product(self, self.result, is_placed)
        if self.asynchronous and not self.instruction.asynchronous:
            raise self.error(f"is asynchronous, which {self.atom} cannot be")
        if is_placed:
            self._check_layouts()

    def _check_layouts(self) -> None:
        tiled = self._tiled()
        atom, steps = tiled.atom, tile_shape(self.rhs)[ROW] // tiled.atom.stored_k
        if isinstance(sparse := self.lhs.owner, Sparse):
            blocks = tile_shape(sparse.metadata)[COLUMN] // METADATA_WORDS
            if layout_of(sparse.metadata) != (wanted := tiled.operand_layout(METADATA, blocks)):
                raise self.error(f"needs the layout {layout_text(wanted)} on its metadata")
        for side, tile in enumerate((self.lhs, self.rhs)):
            is_shared = atom.reads(side, SHARED) and isinstance(layout_of(tile), SharedLayout)
            if is_shared or not atom.reads(side, REGISTERS):
                check_in_place(self, atom, side, tile)
                continue
            held = [(side, tile, "operand")]
            if isinstance(tile.owner, Scaled):
                held.append((A_SCALES + side, tile.owner.scales, "scales"))
            for operand, value, role in held:
                if layout_of(value) != (wanted := tiled.operand_layout(operand, steps)):
                    raise self.error(
                        f"needs the layout {layout_text(wanted)} on its {_SIDES[side]} {role}"
                    )

    def _tiled(self) -> TiledAtom:
        """The tiling of the atom that gives the result its layout."""
        REGISTER_TILE.check(self, self.result, "its result")
        atom, layout = self.instruction, register_layout(self.result)
        tiled = TiledAtom(atom, *layout.shape, warps_in(layout))
        if tiled.warps[ROW] % atom.warps or layout != tiled.accumulator_layout:
            raise self.error(f"has a layout on its result that no tiling of {atom.name} gives")
        if tiled.width % (unit := atom.column_unit(tiled.width)) or tiled.width > _MAX_WARP_COLUMNS:
            raise self.error(
                f"gives each warp {tiled.width} columns; "
                f"{atom.name} takes multiples of {unit}, up to {_MAX_WARP_COLUMNS}"
            )
        return tiled


def warps_in(layout: RegisterLayout) -> Point:
    """How many lie down a tile, and across."""
    down, across = (math.prod(d.extent for d in layout.warp if d.dim == dim) for dim in DIMS)
    return down, across


def atom_of(mma: Any, sums: Value) -> Atom:
    """The instruction of an MMA whose result is, or lies in, `sums`."""
    types = mma.packed or [dtype_of_value(tile).name for tile in (mma.lhs, mma.rhs)]
    lhs, rhs, total = types[0], types[-1], dtype_of_value(sums).name
    atom = find_atom(mma.atom, lhs, rhs, total)
    if atom is None:
        raise mma.error(f"has atom '{mma.atom}', which does not take {lhs} x {rhs} to {total}")
    return atom


def check_product(mma: Any, sums: Value, is_placed: bool) -> None:
    """Checks an MMA's types and shapes. Once it `is_placed`, a pair has shared out its operand."""
    if mma.packed is not None:
        _check_packed(mma)
    (m, k), (rhs_k, n), atom = tile_shape(mma.lhs), tile_shape(mma.rhs), atom_of(mma, sums)
    if [isinstance(tile.owner, Sparse) for tile in (mma.lhs, mma.rhs)] != [atom.sparse, False]:
        wanted = "a 'gemm.sparse' on its left only" if atom.sparse else "no 'gemm.sparse'"
        raise mma.error(f"has atom {atom.name}, which takes {wanted}")
    if atom.sparse and mma.lhs.owner.first % atom.k:
        raise mma.error(f"starts inside the metadata of one {atom.name}")
    k *= atom.sparsity(A)
    shapes = [(m, n * atom.ctas)] + [(m, n)] * (not is_placed)
    if k != rhs_k or tile_shape(sums) not in shapes:
        raise mma.error(f"cannot make {sums.type} of {m}x{k} @ {rhs_k}x{n}")
    if k % atom.stored_k:
        raise mma.error(f"has K = {k}; {atom.name} takes multiples of {atom.stored_k}")
    for side, tile in enumerate((mma.lhs, mma.rhs)):
        found = wanted = "no scales"
        if isinstance(tile.owner, Scaled):
            scales = tile.owner.scales
            found = f"{list(tile_shape(scales))} scales of {dtype_of_value(scales)}"
        if atom.scale_block:
            shape = [k // atom.stored_k * atom.scales_per_row] * 2
            shape[side] = tile_shape(sums)[side]
            wanted = f"{shape} scales of {atom.operands[A_SCALES + side].dtype}"
        if found != wanted:
            raise mma.error(f"has {found} on its {_SIDES[side]}; {atom.name} takes {wanted}")


def _check_packed(mma: Any) -> None:
    names = [dtype.name for dtype in DTYPES.values() if dtype.packed]
    if len(mma.packed) != 2 or any(name not in names for name in mma.packed):
        raise mma.error(f"needs two of {', '.join(names)} for 'packed'")
    if any(dtype_of_value(tile).name != "i8" for tile in (mma.lhs, mma.rhs)):
        raise mma.error("takes packed operands as tiles of i8")


def check_in_place(mma: Op, atom: Atom, side: int, tile: Value) -> None:
    """Checks that the instruction can read an operand from shared memory."""
    if not isinstance(layout := layout_of(tile), SharedLayout):
        raise mma.error(f"needs its {_SIDES[side]} operand in shared memory for {atom.name}")
    if not atom.operands[side].is_read_in_place(layout.contiguous == 1 - side):
        raise mma.error(f"needs K contiguous in its {_SIDES[side]} operand for {atom.name}")


class CountBits(Op, name="gemm.count_bits"):
    """The number of set bits along `dim` of an argument, counted by a launch of its own.

    %sums = "gemm.count_bits"(%x) {dim = 1} : (memref<?x?xi8, ...>) -> memref<?xi32>

    The result lies in the workspace. With `tail_bits`, only that many of the last byte count. With
    `groups`, a `gemm.list_groups` along those bits, it has a row of counts for each group.
    """

    source = Operand(GLOBAL)
    groups = OptionalOperand(GROUP_LIST)
    dim = Attribute(int)
    tail_bits = Attribute(int, 0, among=range(8))
    result = Result(GLOBAL)

    def check(self) -> None:
        found = (dtype_of_value(self.source).name, dtype_of_value(self.result).name)
        if found != ("i8", "i32") or not isinstance(self.source.owner, ir.Block):
            raise self.error("counts the bits of an argument of i8, in i32")
        rank = len(shape_of(self.source))
        if self.groups is not None:
            listed = cast(ListGroups, self.groups.owner)
            if rank != 2 or listed.height or listed.compact:
                raise self.error("counts groups in a matrix, by a list that has an entry for each")
        kept = rank - (self.groups is None)
        if not 0 <= rank - 2 <= self.dim < rank or len(shape_of(self.result)) != kept:
            raise self.error(
                f"cannot make {self.result.type} along {self.dim} of {self.source.type}"
            )
