"""Addresses in global and shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.hardware.layouts import (
    BRICK_BYTES,
    BRICK_ROWS,
    CELL_BYTES,
    LINE_BYTES,
    WORD_BYTES,
    Point,
    ScaleLayout,
    SharedLayout,
    brick_offset,
)
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both, i32, integer_type
from gemmc.lowering.core.kernel_params import Parameters
from gemmc.runtime.dtypes import DType
from gemmc.runtime.format.description import TensorMap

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
    byte = integer_type(8)
    moved: Value = llvm.getelementptr(
        pointer.type, pointer, [offset.value], [_DYNAMIC_INDEX], byte, None
    )
    return moved


@dataclass(frozen=True)
class GlobalTensor:
    """A tensor whose address, sizes and strides the host works out from these expressions.

    `name` stands for the caller's array in the guard. The workspace has none, and needs no guard.
    `clip` is a dimension and where it ends for threads, which is not for TMA. `accumulates` is a
    kind of reduction, and the condition under which a direct store joins the old value by it.
    """

    parameters: Parameters
    dtype: DType
    base: str
    sizes: tuple[str, ...]
    strides: tuple[str, ...]
    name: str | None = None
    clip: tuple[int, Int] | None = None
    accumulates: tuple[str, Value] | None = None

    @staticmethod
    def of_argument(
        parameters: Parameters, position: int, dtype: DType, shape: tuple[int, ...]
    ) -> GlobalTensor:
        arg = f"arg{position}"
        sizes = tuple(f"{arg}_size{d}" if size < 0 else str(size) for d, size in enumerate(shape))
        strides = tuple(f"{arg}_stride{dim}" for dim in range(len(shape)))
        return GlobalTensor(parameters, dtype, f"{arg}_address", sizes, strides, f"{{{arg}}}")

    def part(self, dim: int, part: int, parts: int) -> GlobalTensor:
        whole = self.sizes[dim]
        size = str(int(whole) // parts) if whole.isdigit() else f"({whole} // {parts})"
        stride = "1" if dim == len(self.sizes) - 1 else self.strides[dim]
        base = f"({self.base} + {part} * {size} * {stride} * {self.dtype.bytes})"
        sizes = (*self.sizes[:dim], size, *self.sizes[dim + 1 :])
        name = self.name and f"part {part} of {self.name}"
        return replace(self, base=base if part else self.base, sizes=sizes, name=name)

    def size(self, dim: int, times: int = 1, limit: int = MAX_EXTENT) -> Int:
        if self.clip and self.clip[0] == dim:
            return self.clip[1]
        size = self._bounded_size(dim, limit // times)
        term = int(size) if size.isdigit() else self.parameters.scalar("i32", size, i32())
        return Int(term) * times

    def contains(self, indices: Sequence[Int]) -> Value:
        """Whether an element exists, at indices that are not negative."""
        return reduce(both, (index < self.size(dim) for dim, index in enumerate(indices)))

    def nearby(self, address: Value, indices: Sequence[Int], steps: Sequence[int]) -> Value:
        """The address of the element that lies `steps` from that at `address`, with `indices`."""
        for dim, step in enumerate(steps):
            address = advance(address, self.stride(dim) * step)
        return address

    def stride(self, dim: int) -> Int:
        """In bytes."""
        if dim == len(self.sizes) - 1:
            return Int(self.dtype.bytes, 64)
        if self.strides[dim].isdigit():
            return Int(int(self.strides[dim]) * self.dtype.bytes, 64)
        wide = integer_type(64)
        return Int(self.parameters.scalar("i64", self._byte_stride(dim), wide), 64)

    def address(self, indices: Sequence[Int], width: int) -> Value:
        """The address of one element, for accesses of `width` bytes."""
        self._assume_aligned(width)
        base = self.parameters.scalar("pointer", self.base, pointer_type(GLOBAL_SPACE))
        offset = Int(0, 64)
        for dim, index in enumerate(indices):
            offset += index.wide() * self.stride(dim)
        return advance(base, offset)

    def tensor_map(
        self, layout: SharedLayout, rows: int, tf32: bool = False, rows_used: str = ""
    ) -> Value:
        """A map whose box is `rows` rows of one panel of `layout`, or only `rows_used` of them."""
        self._assume_aligned(CELL_BYTES)
        dims = range(len(self.sizes) - 1, -1, -1)
        strides = tuple(map(self._byte_stride, dims[1:]))
        for stride in strides:
            self._assume(f"{stride} < {_MAX_TMA_STRIDE}", "'s strides are below 2^40 bytes")
        sizes = tuple(map(self._bounded_size, dims))
        box = (layout.panel_width, rows, 1)[: len(dims)]
        swizzle = layout.swizzle if layout.cell_mask else 0
        return self.parameters.tensor_map(
            TensorMap(self.dtype.bytes, self.base, sizes, strides, box, swizzle, tf32, rows_used)
        )

    def _byte_stride(self, dim: int) -> str:
        return f"{self.strides[dim]} * {self.dtype.bytes}"

    def _bounded_size(self, dim: int, limit: int = MAX_EXTENT) -> str:
        self._assume(f"{self.sizes[dim]} <= {limit}", f"'s extent {dim} is at most {limit}")
        return self.sizes[dim]

    def _assume_aligned(self, width: int) -> None:
        self._assume(f"{self.base} % {width} == 0", f" is aligned to {width} bytes")
        pitches = len(self.sizes) - 1 if width > self.dtype.bytes else 0
        for stride in map(self._byte_stride, range(pitches)):
            self._assume(f"{stride} % {width} == 0", f"'s pitch is a multiple of {width} bytes")

    def _assume(self, condition: str, predicate: str) -> None:
        if self.name:
            self.parameters.assume(condition, self.name + predicate)


@dataclass(frozen=True)
class BrickTensor(GlobalTensor):
    """Swizzled scales. Its sizes count rows and scale blocks, but its strides are as stored."""

    @staticmethod
    def of(stored: GlobalTensor) -> BrickTensor:
        *batch, rows, length = stored.sizes
        sizes = (*batch, f"({rows} * {BRICK_ROWS})", f"({length} // {BRICK_ROWS})")
        return replace(BrickTensor(**vars(stored)), sizes=sizes)

    def address(self, indices: Sequence[Int], width: int) -> Value:
        *batch, row, scale = indices
        byte = brick_offset(row % BRICK_ROWS, scale, 0)
        return advance(super().address([*batch, row // BRICK_ROWS], width), byte.wide())

    def nearby(self, address: Value, indices: Sequence[Int], steps: Sequence[int]) -> Value:
        return self.address([index + step for index, step in zip(indices, steps, strict=True)], 1)

    def brick_map(self, layout: ScaleLayout) -> Value:
        """A map of words, with an axis for those of a brick. Its box is a tile of that layout."""
        self._assume_aligned(CELL_BYTES)
        *batch, rows, scales = map(self._bounded_size, range(len(self.sizes)))
        words = BRICK_BYTES // WORD_BYTES
        sizes = (str(words), f"{scales} // {WORD_BYTES}", f"{rows} // {BRICK_ROWS}", *batch)
        strides = (str(BRICK_BYTES), *map(self._byte_stride, range(len(batch), -1, -1)))
        box = (words, layout.panels, layout.rows // BRICK_ROWS, *[1] * len(batch))
        return self.parameters.tensor_map(TensorMap(WORD_BYTES, self.base, sizes, strides, box, 0))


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
        if isinstance(layout, ScaleLayout):
            return cast(Int, brick_offset(row, column, layout.panels))
        offset = row * layout.swizzle
        if layout.panels > 1:
            offset += column // layout.panel_width * layout.panel_bytes
            column %= layout.panel_width
        return offset + column * layout.element_bytes

    def cursor(self, position: tuple[Int, Int]) -> Callable[[Point], Value]:
        """Gives the addresses at constant distances from a thread's own `position`.

        Within eight rows of a panel, the distance and the position must have no bit in common.
        Their sum is then their exclusive or, over which swizzling distributes. So most of the
        distance goes into the instruction's immediate, and a few registers serve a whole tile.
        """
        offset, mask = self.unswizzled_offset(position), self.layout.cell_mask
        swizzled = offset ^ (offset // (LINE_BYTES // CELL_BYTES) & mask)

        def address(distance: Point) -> Value:
            row, column = self.origin
            constant = self.layout.offset((row + distance[0], column + distance[1]))
            cell = constant & mask
            return advance(advance(self.shared, (swizzled ^ cell) + self.offset), constant - cell)

        return address
