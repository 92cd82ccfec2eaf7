"""Pipelined-level ops: shared buffers, and the pipeline that hands their stages around.

An index counts a pipeline's hand-overs since the kernel began, and `p` uses stage `p % stages`.
For each index a producer does acquire, write, commit, and a consumer wait, read, release.
"""

from __future__ import annotations

import math
from itertools import takewhile

from mlir import ir

from gemmc.dialect.hardware.atoms import REGISTERS, C, atoms_of
from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, MAX_BOX_EXTENT, PLAIN, TMA
from gemmc.dialect.hardware.layouts import (
    BUFFER_ALIGNMENT,
    CELL_BYTES,
    COLUMN,
    ROW,
    ScaleLayout,
    SharedLayout,
)
from gemmc.dialect.ir.definition import (
    I1,
    I32,
    IS_MEMREF,
    Attribute,
    Constraint,
    Op,
    Operand,
    Operands,
    OptionalOperand,
    Result,
    Value,
)
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.scf_builder import users_of
from gemmc.dialect.ir.types import layout_of, register_layout, shared_layout, tile_shape
from gemmc.dialect.ops.group_table import Part
from gemmc.dialect.ops.mma import check_part
from gemmc.dialect.ops.problem import Take
from gemmc.dialect.ops.tile import COPY_KINDS, FIXED, check_access, check_tma_options
from gemmc.dialect.ops.tile_checks import (
    DIMS,
    GLOBAL,
    REGISTER_TILE,
    TILE,
    check_barriers_at,
    check_between,
    check_has_tma,
    checked_layout,
    result_of,
    target_around,
)
from gemmc.dialect.ops.warp_specialize import WHOLE_CTA, roles_in
from gemmc.runtime.dtypes import UNPACKED

PIPELINE_TYPE = "!gemm.pipeline"
MBARRIERS, GROUPS = "mbarriers", "groups"
# Far more groups of asynchronous work than any kernel keeps in flight.
MAX_PENDING = 63
PIPELINE = result_of("gemm.make_pipeline", ["irdl.base @gemm::@pipeline"])


def _buffer(*, staged: bool) -> Constraint:
    """A buffer holds stages of a tile, which have a layout, or is a plain array."""
    return Constraint(
        f"the result of a 'gemm.shared' {'with' if staged else 'without'} a layout",
        IS_MEMREF,
        lambda value: isinstance(value.owner, Shared) and staged == bool(layout_of(value)),
    )


STAGES, PLAIN_BUFFER = _buffer(staged=True), _buffer(staged=False)
STATIC_MEMREF = Constraint(
    "a static 3-D memref",
    IS_MEMREF,
    lambda v: isinstance(v.type, ir.MemRefType) and v.type.rank == 3 and min(v.type.shape) > 0,
)


def check_stages(op: Op, buffer: Value, pipeline: Pipeline) -> None:
    if (stages := shape_of(buffer)[0]) != pipeline.stages:
        raise op.error(f"has a buffer of {stages} stages on a pipeline of {pipeline.stages}")


def check_matrix_dims(op: Op, dims: tuple[int, ...]) -> None:
    if set(dims[-2:]) != {ROW, COLUMN}:
        raise op.error(f"has dims {list(dims)}; the last two must be 0 and 1, in either order")


class Shared(Op, name="gemm.shared"):
    """A buffer at a byte `offset` in shared memory.

    %a = "gemm.shared"() {offset = 0} : () -> memref<4x128x64xf16, #smem>
    """

    offset = Attribute(int)
    result = Result(STATIC_MEMREF)

    @property
    def bytes(self) -> int:
        if isinstance(layout := layout_of(self.result), SharedLayout):
            return shape_of(self.result)[0] * layout.bytes
        return math.prod(shape_of(self.result)) * dtype_of_value(self.result).bytes

    def check(self) -> None:
        type_ = self.result.type
        layout = checked_layout(self, self.result)
        alignment = BUFFER_ALIGNMENT if layout else CELL_BYTES
        if self.offset < 0 or self.offset % alignment:
            raise self.error(f"has offset {self.offset}; it needs a multiple of {alignment}")
        if not isinstance(layout, SharedLayout):
            if layout is not None:
                raise self.error(f"gives stages with a shared layout, or with none, not {type_}")
        elif layout.rows % layout.row_unit or layout.shape[layout.contiguous] % layout.panel_width:
            raise self.error(
                f"has {layout.rows} rows of {layout.shape[layout.contiguous]} elements; "
                f"its swizzle needs multiples of {layout.row_unit} and {layout.panel_width}"
            )


class Pipeline(Op, name="gemm.make_pipeline"):
    """Hands `stages` stages from the roles that are its `producers` to its `consumers`, and back.

    %p = "gemm.make_pipeline"() {stages = 4, sync = "mbarriers", offset = 229376,
                                 producers = ["producer"], consumers = ["consumer"]} : ...

    One copy of each of those roles takes each index. With `mbarriers`, which lie at `offset`,
    warps proceed on their own. With `groups` all the CTA's warps both copy and read, and they meet
    at its barrier. A pipeline that is only acquired and released holds no data, and orders turns.
    """

    stages = Attribute(int)
    sync = Attribute(str, among=(MBARRIERS, GROUPS))
    offset = Attribute(int, 0)
    producers = Attribute(list, [WHOLE_CTA])
    consumers = Attribute(list, [WHOLE_CTA])
    result = Result(
        Constraint(PIPELINE_TYPE, PIPELINE.irdl, lambda v: str(v.type) == PIPELINE_TYPE)
    )

    def check(self) -> None:
        if self.stages < 1:
            raise self.error(f"has {self.stages} stages; it needs at least one")
        check_barriers_at(self, self.offset)
        known = [WHOLE_CTA]
        if self.sync == MBARRIERS:
            check_has_tma(self, f"sync = '{MBARRIERS}'")
            known += [role.label for role in roles_in(self.operation.block)]
        for side, labels in (("producers", self.producers), ("consumers", self.consumers)):
            if not labels or sum(label in labels for label in known) != len(labels):
                raise self.error(f"has {side} = {labels}; it needs one or more of {known}")


class Acquire(Op, name="gemm.acquire", pure=False):
    """Waits until the indexed stage has been released and may be overwritten.

    "gemm.acquire"(%pipeline, %index) : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)


def take_behind(memory: Value) -> Take | None:
    """The take that a memref is, or is a part of."""
    op = memory.owner
    while isinstance(op, Part | LookUp):
        op = op.source.owner
    return op if isinstance(op, Take) else None


class LookUp(Op, name="gemm.look_up"):
    """A take, with the rows that one tile has of it read from its index ahead of their copies.

    %rows = "gemm.look_up"(%taken, %a, %row) {width = 16} : (...) -> memref<?x?xf16, ...>

    It has an index for each of the index's dimensions. Only a `gemm.async_copy` from there, with
    this buffer and this width, may use the result.
    """

    source = Operand(GLOBAL)
    buffer = Operand(STAGES)
    indices = Operands(I32)
    width = Attribute(int)
    result = Result(source)

    def check(self) -> None:
        take = take_behind(self.source)
        if take is None or take.dims.stop == len(shape_of(self.source)):
            raise self.error("needs a 'gemm.take' of whole rows as its source")
        for user in users_of(self.result):
            is_alike = (
                isinstance(user, AsyncCopy)
                and (user.via, user.buffer, user.width) == (CP_ASYNC, self.buffer, self.width)
                and user.indices[take.axis : take.dims.stop] == self.indices
            )
            if not is_alike:
                raise self.error(f"serves only a {CP_ASYNC} copy with its buffer, rows and width")


class AsyncCopy(Op, name="gemm.async_copy", pure=False):
    """Starts a `gemm.load` into the indexed stage of a buffer.

    "gemm.async_copy"(%pipeline, %index, %a, %x, %row, %k) {via = "tma", ...}

    With `packed`, it does a `gemm.unpack` of that type on the way. If `trimmed`, rows past the
    source's edge need not be zeroed: they may keep whatever the stage held.
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)
    buffer = Operand(STAGES)
    source = Operand(GLOBAL)
    indices = Operands(I32)
    dims = Attribute(tuple)
    via = Attribute(str, among=COPY_KINDS)
    width = Attribute(int)
    multicast = Attribute(tuple, None)
    tf32 = Attribute(bool, False)
    packed = Attribute(str, None)
    trimmed = Attribute(bool, False)

    def check(self) -> None:
        check_access(
            self, element_of(self.source if self.packed else self.buffer), self.source, self.indices
        )
        check_tma_options(self, self.source)
        check_matrix_dims(self, self.dims)
        pipeline, layout = pipeline_behind(self.pipeline), shared_layout(self.buffer)
        check_stages(self, self.buffer, pipeline)
        if self.dims[-1] != layout.contiguous:
            raise self.error(
                f"cannot transpose: dimension {self.dims[-1]} is contiguous in its source, "
                f"and {layout.contiguous} in its buffer"
            )
        if self.via == TMA:
            self._check_boxes(pipeline, layout)
        if self.trimmed:
            self._check_trimming()
        if self.packed is not None:
            self._check_unpacking()

    def _check_boxes(self, pipeline: Pipeline, layout: SharedLayout) -> None:
        if pipeline.sync != MBARRIERS:
            raise self.error(f"needs a pipeline of '{MBARRIERS}' for via = '{TMA}'")
        if take_behind(self.source):
            raise self.error(f"copies from a 'gemm.take', which {TMA} cannot")
        if isinstance(layout, ScaleLayout) and (self.multicast or self.trimmed):
            raise self.error("copies block scales, which are neither multicast nor trimmed")
        count = self.multicast[0] if self.multicast else 1
        if layout.rows % (count * layout.row_unit) or layout.rows > count * MAX_BOX_EXTENT:
            raise self.error(
                f"copies {layout.rows} rows in {count} shares; "
                f"each must be a multiple of {layout.row_unit}, up to {MAX_BOX_EXTENT}"
            )

    def _check_trimming(self) -> None:
        if self.via != TMA:
            raise self.error(f"is trimmed, which needs via = '{TMA}'")
        if not any(isinstance(op, Commit) and self in op.copies for op in self.operation.block):
            raise self.error("is trimmed, so its 'gemm.commit' must follow it in the same block")

    def _check_unpacking(self) -> None:
        source, buffer = dtype_of_value(self.source), dtype_of_value(self.buffer)
        if (source.name, buffer.bytes) != ("i8", 1) or UNPACKED.get(self.packed) != buffer.name:
            raise self.error("unpacks bytes of i4 to i8, or of u4 to ui8")
        if self.via != PLAIN:
            raise self.error(f"unpacks in registers, so it needs via = '{PLAIN}'")


class LocalStore(Op, name="gemm.local_store", pure=False):
    """Writes a tile in registers, such as an accumulator, at `offset` of the indexed stage.

    "gemm.local_store"(%pipeline, %index, %sums, %acc) {offset = array<i64: 0, 0>} : ...
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)
    buffer = Operand(STAGES)
    tile = Operand(REGISTER_TILE)
    offset = Attribute(tuple)
    via = PLAIN

    def check(self) -> None:
        check_stages(self, self.buffer, pipeline_behind(self.pipeline))
        check_part(self, self.tile, self.buffer, self.offset)


class Commit(Op, name="gemm.commit", pure=False):
    """Says that this role has started all of its writes to the indexed stage.

    "gemm.commit"(%pipeline, %index) : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)

    @property
    def copies(self) -> list[AsyncCopy]:
        """Those of its index that come before it in its block."""
        before = takewhile(lambda op: op != self, self.operation.block)
        return [
            op
            for op in before
            if isinstance(op, AsyncCopy) and op.pipeline_index == self.pipeline_index
        ]


class Wait(Op, name="gemm.wait", pure=False):
    """Waits for the index's writes. On a `groups` pipeline, `pending` later commits precede it.

    "gemm.wait"(%pipeline, %index) {pending = 2} : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)
    pending = Attribute(int, 0)

    def check(self) -> None:
        check_between(
            self, "pending", 0, min(pipeline_behind(self.pipeline).stages - 1, MAX_PENDING)
        )


class MaskStage(Op, name="gemm.mask_stage", pure=False):
    """Zeroes all of the indexed stage but its values from `start` to `stop` along `dim`.

    "gemm.mask_stage"(%a, %index, %start, %stop) {dim = 1} : (...) -> ()

    Each element holds `per_element` values. The whole consumer group does this together.
    """

    buffer = Operand(STAGES)
    pipeline_index = Operand(I32)
    start = Operand(I32)
    stop = Operand(I32)
    dim = Attribute(int, among=DIMS)
    per_element = Attribute(int, 1, among=range(1, 9))


class LocalLoad(Op, name="gemm.local_load"):
    """The part at `offset` of the indexed stage: loaded, if its layout is one of registers.

    %f = "gemm.local_load"(%a, %index) {offset = array<i64: 0, 16>} : ...

    If it has a `condition` that is false, it reads nothing and gives zeros.
    """

    buffer = Operand(STAGES)
    pipeline_index = Operand(I32)
    condition = OptionalOperand(I1)
    offset = Attribute(tuple)
    result = Result(TILE)

    def check(self) -> None:
        check_part(self, self.result, self.buffer, self.offset)
        part, stage = layout_of(self.result), shared_layout(self.buffer)
        if not isinstance(part, SharedLayout):
            REGISTER_TILE.check(self, self.result, "its result")
        elif self.condition is not None:
            raise self.error("leaves its result in place, so it takes no condition")
        elif (part.contiguous, part.swizzle) != (stage.contiguous, stage.swizzle):
            raise self.error("leaves its result in place, so that needs the buffer's layout")


class Release(Op, name="gemm.release", pure=False):
    """Says that this warp has finished with the indexed stage.

    "gemm.release"(%pipeline, %index) : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)


class MmaWait(Op, name="gemm.mma_wait", pure=False):
    """Waits for all but the last `pending` asynchronous `gemm.mma`s, and passes a tile through.

    %sum = "gemm.mma_wait"(%started) {pending = 0} : (tensor<...>) -> tensor<...>

    Only another `gemm.mma` may use an accumulator before a wait that leaves none pending.
    """

    accumulator = Operand(REGISTER_TILE)
    pending = Attribute(int, among=range(MAX_PENDING + 1))
    result = Result(accumulator)

    def check(self) -> None:
        target = target_around(self)
        if not any(atom.asynchronous and atom.reads(C, REGISTERS) for atom in atoms_of(target)):
            raise self.error(f"waits for an asynchronous instruction, which {target.name} lacks")


def pipeline_behind(pipeline: Value) -> Pipeline:
    owner = pipeline.owner
    assert isinstance(owner, Pipeline), "the verifier checks this"
    return owner


class AsyncCopyScales(Op, name="gemm.async_copy_scales", pure=False):
    """Starts a `gemm.load` that runs along at most one dimension, into the indexed stage.

    "gemm.async_copy_scales"(%pipeline, %index, %s, %scales, %row, %block) {...}

    The buffer is `stages x 1 x entries`. Each entry serves `granule` rows or columns.
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)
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
    """The index's scales, laid along `dim` of a tile in registers; with -1, its one entry.

    %s = "gemm.local_load_scales"(%buffer, %index) {dim = 0} : (...) -> tensor<128x128xf32, ...>

    If it has a `condition` that is false, it reads nothing and gives zeros.
    """

    buffer = Operand(PLAIN_BUFFER)
    pipeline_index = Operand(I32)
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
