"""Addresses in global and shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import CHUNK_BYTES, LINE_BYTES, Point, SharedLayout
from gemmc.lowering.parameters import Parameters
from gemmc.runtime.description import TensorMap
from gemmc.runtime.dtypes import DType

GLOBAL_SPACE, SHARED_SPACE, CLUSTER_SPACE = 1, 3, 7
# Indices are 32 bits wide, and a cluster's tiles may reach a little past the edge.
MAX_EXTENT = 2**31 - 2**16
_MAX_TMA_STRIDE = 2**40
_DYNAMIC_INDEX = -(2**31)


def pointer_type(space: int) -> ir.Type:
    pointer: ir.Type = llvm.PointerType.get(space)
    return pointer


def advance(pointer: Value, offset: Int | int) -> Value:
    """The address `offset` bytes on."""
    offset = offset if isinstance(offset, Int) else Int(offset)
    if offset.is_constant(0):
        return pointer
    byte = ir.IntegerType.get_signless(8)
    moved: Value = llvm.getelementptr(
        pointer.type, pointer, [offset.value], [_DYNAMIC_INDEX], byte, None
    )
    return moved


@dataclass(frozen=True)
class GlobalTensor:
    """Parameter number `position` of the signature."""

    parameters: Parameters
    position: int
    dtype: DType
    shape: tuple[int, ...]

    def size_expression(self, dim: int) -> str:
        return f"arg{self.position}_size{dim}" if self.shape[dim] < 0 else str(self.shape[dim])

    def size(self, dim: int) -> Int:
        expression = self._bounded_size(dim)
        if self.shape[dim] >= 0:
            return Int(self.shape[dim])
        return Int(self.parameters.scalar("i32", expression, i32()))

    def stride(self, dim: int) -> Int:
        """In bytes."""
        if dim == len(self.shape) - 1:
            return Int(self.dtype.bytes, 64)
        wide = ir.IntegerType.get_signless(64)
        return Int(self.parameters.scalar("i64", self._stride_expression(dim), wide), 64)

    def address(self, indices: Sequence[Int], width: int) -> Value:
        """The address of one element, for accesses of `width` bytes."""
        self._assume_aligned(width)
        base = self.parameters.scalar("pointer", self._address, pointer_type(GLOBAL_SPACE))
        offset = Int(0, 64)
        for dim, index in enumerate(indices):
            offset += index.wide() * self.stride(dim)
        return advance(base, offset)

    def tensor_map(self, layout: SharedLayout, rows: int) -> Value:
        """A map whose box is `rows` rows of one panel of `layout`."""
        self._assume_aligned(CHUNK_BYTES)
        dims = range(len(self.shape) - 1, -1, -1)
        strides = tuple(self._stride_expression(dim) for dim in dims[1:])
        for stride in strides:
            self.parameters.assume(
                f"{stride} < {_MAX_TMA_STRIDE}", f"{self._name}'s strides are below 2^40 bytes"
            )
        return self.parameters.tensor_map(
            TensorMap(
                self.dtype.bytes,
                self._address,
                tuple(self._bounded_size(dim) for dim in dims),
                strides,
                (layout.panel_width, rows, 1)[: len(dims)],
                layout.swizzle if layout.swizzle > CHUNK_BYTES else 0,
            )
        )

    @property
    def _name(self) -> str:
        return f"{{arg{self.position}}}"

    @property
    def _address(self) -> str:
        return f"arg{self.position}_address"

    def _stride_expression(self, dim: int) -> str:
        return f"arg{self.position}_stride{dim} * {self.dtype.bytes}"

    def _bounded_size(self, dim: int) -> str:
        size = self.size_expression(dim)
        self.parameters.assume(
            f"{size} <= {MAX_EXTENT}", f"{self._name}'s extents are at most {MAX_EXTENT}"
        )
        return size

    def _assume_aligned(self, width: int) -> None:
        width = max(width, self.dtype.bytes)
        self.parameters.assume(
            f"{self._address} % {width} == 0", f"{self._name} is aligned to {width} bytes"
        )
        for dim in range(len(self.shape) - 1):
            self.parameters.assume(
                f"{self._stride_expression(dim)} % {width} == 0",
                f"{self._name}'s pitch is a multiple of {width} bytes",
            )


@dataclass(frozen=True)
class SharedTile:
    """The part from `origin` on of a tile that starts `offset` bytes into shared memory."""

    shared: Value
    offset: Int
    layout: SharedLayout
    origin: Point = (0, 0)

    def unswizzled_offset(self, position: tuple[Int, Int]) -> Int:
        """`SharedLayout.unswizzled_offset` for a position that is known only at run time."""
        layout = self.layout
        row, column = position[1 - layout.contiguous], position[layout.contiguous]
        offset = row * layout.swizzle
        if layout.panels > 1:
            offset += column // layout.panel_width * layout.panel_bytes
            column %= layout.panel_width
        return offset + column * layout.element_bytes

    def cursor(self, position: tuple[Int, Int]) -> SharedCursor:
        offset = self.unswizzled_offset(position)
        swizzle = offset // (LINE_BYTES // CHUNK_BYTES) & self.layout.chunk_mask
        return SharedCursor(self, offset ^ swizzle)


@dataclass(frozen=True)
class SharedCursor:
    """A thread's own place in a tile, from which it reaches others at constant distances."""

    tile: SharedTile
    swizzled: Int

    def address(self, distance: Point) -> Value:
        """Within eight rows of a panel, the distance and the place must have no bit in common.

        Their sum is then their exclusive or, over which swizzling distributes. So most of the
        distance goes into the instruction's immediate, and a few registers serve a whole tile.
        """
        tile = self.tile
        constant = tile.layout.offset((tile.origin[0] + distance[0], tile.origin[1] + distance[1]))
        chunk = constant & tile.layout.chunk_mask
        return advance(
            advance(tile.shared, (self.swizzled ^ chunk) + tile.offset), constant - chunk
        )
