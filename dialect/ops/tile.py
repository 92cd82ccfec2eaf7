"""Tile-level ops: a kernel that loops over tiles of the result, and over K within each."""

from __future__ import annotations

import math

from mlir import ir

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, PLAIN, TMA
from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point, RegisterLayout
from gemmc.dialect.ir.definition import (
    I1,
    I32,
    Attribute,
    Body,
    Op,
    Operand,
    Operands,
    Result,
    Value,
)
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import layout_of, register_layout, tile_shape
from gemmc.dialect.ops.tile_checks import (
    DIMS,
    ELEMENT,
    GLOBAL,
    REGISTER_TILE,
    TILE,
    UNSHARED_TILE,
    check_between,
    check_has_tma,
    target_around,
)
from gemmc.dialect.plan.config import LAUNCH_PARAMETERS

# In `dims`: the tile stays at one index of this dimension, as it does in a batch.
FIXED = -1
_WIDTHS = {PLAIN: (1, 2, 4, 8, 16), CP_ASYNC: (4, 8, 16), TMA: (16,)}
COPY_KINDS = (TMA, CP_ASYNC, PLAIN)
# As a `triangle`: the diagonal of a matrix, and what lies below it or above it.
LOWER, UPPER = TRIANGLES = "lower", "upper"


def check_access(op: Op, element: ir.Type, memory: Value, indices: list[Value]) -> None:
    """Checks an op that moves a tile from or to `memory`, by its `dims`, `via` and `width`."""
    dims, via, width = (getattr(op, name) for name in ("dims", "via", "width"))
    rank = len(shape_of(memory))
    if not len(indices) == len(dims) == rank:
        raise op.error(
            f"has {len(indices)} indices and {len(dims)} dims for a memref of rank "
            f"{rank}; it needs one of each per dimension"
        )
    moving = [dim for dim in dims if dim != FIXED]
    if len(set(moving)) < len(moving) or not set(moving) <= {ROW, COLUMN}:
        raise op.error(f"has dims {list(dims)}; each is 0, 1 or -1, and only -1 may repeat")
    # A signless integer may be read as unsigned.
    if str(element).removeprefix("u") != str(element_of(memory)).removeprefix("u"):
        raise op.error(f"moves {element} from or to {memory.type}")
    if via is None and width is None:
        return
    if via is None or width is None:
        raise op.error("needs both of 'via' and 'width', or neither")
    widths = [each for each in _WIDTHS[via] if each >= dtype_of_value(memory).bytes]
    if width not in widths:
        raise op.error(f"has width = {width}; a {via} access to {element} takes {widths} bytes")
    if via == TMA:
        check_has_tma(op, f"via = '{TMA}'")


def check_tma_options(op: Op, source: Value) -> None:
    """Checks `multicast` and `tf32`. A load has them before its `via` is chosen."""
    via, multicast, tf32 = (getattr(op, name) for name in ("via", "multicast", "tf32"))
    if (multicast is not None or tf32) and via not in (None, TMA):
        raise op.error(f"has via = '{via}'; only {TMA} takes 'multicast' and 'tf32'")
    if tf32 and dtype_of_value(source).name != "f32":
        raise op.error(f"rounds {element_of(source)} to tf32; only f32 can be")
    if multicast is None:
        return
    if len(multicast) != 2 or min(multicast) < 1:
        raise op.error(f"has multicast = {list(multicast)}; it needs a positive count and distance")
    if math.prod(multicast) > (target := target_around(op)).max_cluster:
        raise op.error(
            f"has multicast = {list(multicast)}, which span {math.prod(multicast)} CTAs; "
            f"a cluster of {target.name} has at most {target.max_cluster}"
        )


class Extent(Op, name="gemm.extent"):
    """The size of one dimension of an argument, each of whose elements holds `per_element`.

    %m = "gemm.extent"(%x) {dim = 0} : (memref<?x?xf16, strided<[?, 1]>>) -> i32

    The kernel's guard refuses a result above `limit`.
    """

    source = Operand(GLOBAL)
    dim = Attribute(int)
    per_element = Attribute(int, 1, among=range(1, 9))
    limit = Attribute(int, None)
    result = Result(I32)

    def check(self) -> None:
        if not 0 <= self.dim < len(shape_of(self.source)):
            raise self.error(f"asks for dimension {self.dim} of {self.source.type}")


class ForEachTile(Op, name="gemm.for_each_tile", pure=False):
    """Runs its body for each tile of each matrix, in any order.

    "gemm.for_each_tile"(%batches, %m, %n) ({ ^bb0(%batch: i32, %row: i32, %column: i32): ... })
        {tile = array<i64: 128, 256>} : (i32, i32, i32) -> ()

    With a `triangle` the matrices are square, and it may skip the tiles that lie outside that.
    """

    batches = Operand(I32)
    rows = Operand(I32)
    columns = Operand(I32)
    tile = Attribute(tuple)
    triangle = Attribute(str, None, among=TRIANGLES)
    body = Body("batch", "row", "column")

    def check(self) -> None:
        if len(self.tile) != 2 or min(self.tile) < 1:
            raise self.error(f"has tile {list(self.tile)}; it needs positive rows and columns")


class Grid(Op, name="gemm.grid", pure=False):
    """Launches a cluster per work tile, or if `persistent` at most as many as the GPU holds.

    %index, %count, %rank = "gemm.grid"(%work_tiles) {cluster = 2, persistent = true}
        : (i32) -> (i32, i32, i32)

    It gives the cluster's index, the number of clusters, and the CTA's rank in its cluster.
    """

    work_tiles = Operand(I32)
    cluster = Attribute(int)
    persistent = Attribute(bool)
    index = Result(I32)
    count = Result(I32)
    rank = Result(I32)

    def check(self) -> None:
        check_between(self, "cluster", 1, target_around(self).max_cluster)


class LaunchParameter(Op, name="gemm.launch_parameter"):
    """A field of the config that the host passes at launch, so one kernel serves all its values.

    %raster = "gemm.launch_parameter"() {field = "raster"} : () -> i32
    """

    field = Attribute(str)
    result = Result(I32)

    def check(self) -> None:
        if self.field not in LAUNCH_PARAMETERS:
            raise self.error(
                f"takes {' or '.join(LAUNCH_PARAMETERS)} as its field, not '{self.field}'"
            )


class Load(Op, name="gemm.load"):
    """Reads the tile that starts at `indices`.

    %b = "gemm.load"(%w, %column, %k) {dims = array<i64: 1, 0>} : (...) -> tensor<64x256xf16>

    `dims` gives the tile dimension that each of the source's runs along; along any other the tile
    repeats. Past the source's edge it holds zeros. With `block`, one element of the source serves
    that many rows or columns. With `period`, rows and columns count modulo its two entries, but
    for a 0. With `tf32`, the copy rounds to that type. With `staged`, the plan takes these scales
    through the pipeline, that many bytes at a time.

    Later passes add the rest. `via` and `width` say how it is read, and how many bytes at a time.
    `multicast` is the number of CTAs in the cluster that read the same tile, and the distance
    between their ranks. No warp's run of `granule` rows or columns straddles a `block`.
    """

    source = Operand(GLOBAL)
    indices = Operands(I32)
    dims = Attribute(tuple)
    block = Attribute(int, 1, among=range(1, 2**31))
    period = Attribute(tuple, (0, 0))
    tf32 = Attribute(bool, False)
    staged = Attribute(int, None)
    via = Attribute(str, None, among=COPY_KINDS)
    width = Attribute(int, None)
    multicast = Attribute(tuple, None)
    granule = Attribute(int, 1)
    result = Result(TILE)

    def run_length(self) -> int:
        """How many of a thread's registers one access fills."""
        run = register_layout(self.result).run_length(self.dims[-1]) if self.dims else 1
        return run if run * dtype_of_value(self.result).bytes <= self.width else 1

    def steps(self) -> list[tuple[int, ...]]:
        """For each access of a thread, its distance from the thread's first, by source dimension.

        Distances count the tile's rows and columns. Those within one scale block are equal.
        """
        layout = register_layout(self.result)

        def distance(offset: Point, dim: int) -> int:
            if dim == FIXED:
                return 0
            if period := int(self.period[dim]):
                return offset[dim] % period
            granule = math.gcd(self.granule, layout.warp_extent(dim))
            return offset[dim] - (0 if granule % layout.lane_extent(dim) else offset[dim] % granule)

        offsets = layout.offsets[:: self.run_length()]
        return [tuple(distance(offset, dim) for dim in self.dims) for offset in offsets]

    def registers(self) -> int:
        size = self.run_length() * dtype_of_value(self.result).bytes
        return len(set(self.steps())) * max(1, size // 4)

    def check(self) -> None:
        check_access(self, element_of(self.result), self.source, self.indices)
        check_tma_options(self, self.source)
        if len(self.period) != 2 or any(x < 0 or x.bit_count() > 1 for x in self.period):
            raise self.error(f"has period = {list(self.period)}; it takes two powers of two, or 0")
        if self.granule < 1 or self.block % self.granule:
            raise self.error(f"has granule = {self.granule}; it must divide block = {self.block}")
        if isinstance(layout_of(self.result), RegisterLayout) and self.via != PLAIN:
            raise self.error(f"fills registers, so it needs via = '{PLAIN}'")


class Gather(Op, name="gemm.gather"):
    """Reads each element at its own indices, which are not negative. Past the edge it is zero.

    %b = "gemm.gather"(%bias, %groups, %columns) : (memref<?x?xf32, ...>, ...) -> tensor<64x64xf32>

    Each dimension has a tile of indices, with the result's shape and layout.
    """

    source = Operand(GLOBAL)
    indices = Operands(UNSHARED_TILE)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        if len(self.indices) != len(shape_of(self.source)) or not self.indices:
            raise self.error(f"needs a tile of indices for each dimension of {self.source.type}")
        if element_of(self.result) != element_of(self.source):
            raise self.error(f"takes {element_of(self.result)} from {self.source.type}")
        index = self.indices[0]
        found = (str(element_of(index)), tile_shape(index), layout_of(index))
        if found != ("i32", tile_shape(self.result), layout_of(self.result)):
            raise self.error(f"needs indices of i32 that lie as its result does, not {index.type}")


class Store(Op, name="gemm.store", pure=False):
    """Writes the part of a tile that lies inside the destination. Attributes are as for a load.

    "gemm.store"(%tile, %y, %row, %column) {dims = array<i64: 0, 1>} : (...) -> ()

    A `direct` one goes straight from registers, and not through shared memory. With a `triangle`,
    it writes only within that part of the destination's matrix. Along the tile's dimension
    `early`, it may start before the destination does, but no warp's subtile lies across that edge.
    """

    tile = Operand(UNSHARED_TILE)
    destination = Operand(GLOBAL)
    indices = Operands(I32)
    dims = Attribute(tuple)
    via = Attribute(str, None, among=COPY_KINDS)
    width = Attribute(int, None)
    direct = Attribute(bool, False)
    early = Attribute(int, None, among=DIMS)
    triangle = Attribute(str, None, among=TRIANGLES)

    def check(self) -> None:
        check_access(self, element_of(self.tile), self.destination, self.indices)
        if self.early is not None and self.early not in self.dims:
            raise self.error(f"has early = {self.early}, which is none of its dims")
        if self.triangle and (self.direct or {*self.dims[-2:]} != {ROW, COLUMN}):
            raise self.error("has a 'triangle', so it must store a matrix, and not be direct")


class Splat(Op, name="gemm.splat"):
    """A tile full of one scalar.

    %zeros = "gemm.splat"(%zero) : (f32) -> tensor<128x256xf32>
    """

    scalar = Operand(ELEMENT)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        if self.scalar.type != element_of(self.result):
            raise self.error(f"cannot fill {self.result.type} with {self.scalar.type}")


class Range(Op, name="gemm.range"):
    """A tile that counts from `start` along `dim`.

    %rows = "gemm.range"(%row) {dim = 0} : (i32) -> tensor<128x256xi32>
    """

    start = Operand(I32)
    dim = Attribute(int, among=DIMS)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        if element_of(self.result) != self.start.type:
            raise self.error(f"counts in i32, not in {element_of(self.result)}")


class WarpOrigin(Op, name="gemm.warp_origin"):
    """The position in a tile of the first element that this warp holds.

    %row, %column = "gemm.warp_origin"(%acc) : (tensor<128x256xf32, ...>) -> (i32, i32)
    """

    like = Operand(REGISTER_TILE)
    row = Result(I32)
    column = Result(I32)


class WarpAny(Op, name="gemm.warp_any"):
    """Whether any element that this warp holds is true. All its lanes must come here.

    %any = "gemm.warp_any"(%flags) : (tensor<128x256xi1>) -> i1
    """

    flags = Operand(UNSHARED_TILE)
    result = Result(I1)

    def check(self) -> None:
        if element_of(self.flags) != self.result.type:
            raise self.error(f"takes a tile of i1, not {self.flags.type}")


class Pin(Op, name="gemm.pin"):
    """The same tile of f32. LLVM moves nothing that is computed from it ahead of this point.

    %pinned = "gemm.pin"(%scales) : (tensor<128x256xf32>) -> tensor<128x256xf32>
    """

    source = Operand(UNSHARED_TILE)
    result = Result(source)

    def check(self) -> None:
        if dtype_of_value(self.source).name != "f32":
            raise self.error(f"takes a tile of f32, not {self.source.type}")


class Subtile(Op, name="gemm.subtile"):
    """Each warp's own rectangle of a tile, `offset` from its origin. No data moves.

    %part = "gemm.subtile"(%acc) {offset = array<i64: 0, 64>} : (...) -> tensor<16x64xf32, ...>
    """

    source = Operand(REGISTER_TILE)
    offset = Attribute(tuple)
    result = Result(REGISTER_TILE)

    def registers(self) -> list[int | None]:
        """For each register of the result, the source's register that it is."""
        row, column = self.offset
        held = register_layout(self.source).register_at
        return [held.get((row + r, column + c)) for r, c in register_layout(self.result).offsets]

    def check(self) -> None:
        whole, part = register_layout(self.source), register_layout(self.result)
        if part.warp or part.lane != whole.lane:
            raise self.error("gives one warp's tile, in the same lanes as its operand")
        if element_of(self.result) != element_of(self.source):
            raise self.error(f"takes {element_of(self.result)} from {self.source.type}")
        if len(self.offset) != 2 or None in self.registers():
            raise self.error(f"asks for elements at {list(self.offset)} that a warp does not hold")
