"""Ops that take a k-tile's scales and zero points through the pipeline, beside its operands.

Their buffer is `stages x 1 x entries`. Each entry serves `granule` rows or columns.
"""

from __future__ import annotations

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC
from gemmc.dialect.hardware.layouts import COLUMN
from gemmc.dialect.ir.definition import (
    I1,
    I32,
    Attribute,
    Op,
    Operand,
    Operands,
    OptionalOperand,
    Result,
)
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import register_layout, tile_shape
from gemmc.dialect.ops.pipeline import (
    PIPELINE,
    PLAIN_BUFFER,
    Acquire,
    AsyncCopy,
    Commit,
    LocalLoad,
    LocalStore,
    MaskStage,
)
from gemmc.dialect.ops.tile import FIXED, check_access
from gemmc.dialect.ops.tile_checks import GLOBAL, REGISTER_TILE, check_between


class AsyncCopyScales(Op, name="gemm.async_copy_scales", pure=False):
    """Starts a `gemm.load` that runs along at most one dimension, into the position's stage.

    "gemm.async_copy_scales"(%pipeline, %position, %s, %scales, %row, %block) {...}
    """

    pipeline = Operand(PIPELINE)
    position = Operand(I32)
    buffer = Operand(PLAIN_BUFFER)
    source = Operand(GLOBAL)
    indices = Operands(I32)
    dims = Attribute(tuple)
    via = Attribute(str, among=(CP_ASYNC,))
    width = Attribute(int)
    block = Attribute(int, 1, among=range(1, 2**31))
    granule = Attribute(int, 1)

    def check(self) -> None:
        check_access(self, element_of(self.buffer), self.source, self.indices)
        check_between(self, "granule", 1, self.block)
        if sum(dim != FIXED for dim in self.dims) > 1:
            raise self.error("copies along at most one dimension")
        size = dtype_of_value(self.buffer).bytes
        is_dense = self.dims[-1:] != (FIXED,) and self.block == 1
        if self.width > size and (not is_dense or shape_of(self.buffer)[-1] * size % self.width):
            raise self.error(f"has width = {self.width}, but its entries are not such runs")


class LocalLoadScales(Op, name="gemm.local_load_scales"):
    """The position's scales, laid along `dim` of a tile in registers; with -1, its one entry.

    %s = "gemm.local_load_scales"(%buffer, %position) {dim = 0} : (...) -> tensor<128x128xf32, ...>

    If it has a `condition` that is false, it reads nothing and gives zeros.
    """

    buffer = Operand(PLAIN_BUFFER)
    position = Operand(I32)
    condition = OptionalOperand(I1)
    dim = Attribute(int, among=range(FIXED, COLUMN + 1))
    granule = Attribute(int, 1)
    result = Result(REGISTER_TILE)

    def entries(self) -> list[int]:
        """For each of a thread's registers, its entry's distance from the first one's."""
        offsets = register_layout(self.result).offsets
        return [0 if self.dim == FIXED else offset[self.dim] // self.granule for offset in offsets]

    def registers(self) -> int:
        return len(set(self.entries()))

    def check(self) -> None:
        if element_of(self.result) != element_of(self.buffer):
            raise self.error(f"takes {element_of(self.result)} from {self.buffer.type}")
        if self.dim == FIXED:
            return
        layout, entries = register_layout(self.result), shape_of(self.buffer)[-1]
        if entries * self.granule != tile_shape(self.result)[self.dim]:
            raise self.error(f"cannot cover its result with {entries} entries of {self.granule}")
        if self.granule > 1 and (
            self.granule % layout.lane_extent(self.dim)
            or layout.warp_extent(self.dim) % self.granule
        ):
            raise self.error(f"has granule = {self.granule}, which a warp's lanes straddle")


# What a producer may do between acquire and commit, and a consumer between wait and release.
STAGE_WRITES = (AsyncCopy, AsyncCopyScales, LocalStore)
STAGE_READS = (LocalLoad, LocalLoadScales, MaskStage)
PRODUCER_OPS = (Acquire, *STAGE_WRITES, Commit)
