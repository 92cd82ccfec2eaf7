"""Pipelined-level ops: shared buffers, and the pipeline that hands their stages around.

A position counts k-tiles since the kernel began, and position `p` uses stage `p % stages`.
For each position a producer does acquire, copy, commit, and a consumer wait, fetch, release.
"""

from __future__ import annotations

import math
from itertools import takewhile

from mlir import ir

from gemmc.dialect.hardware.atoms import atoms_of
from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, MAX_BOX_EXTENT, MBARRIER_BYTES, PLAIN, TMA
from gemmc.dialect.hardware.layouts import (
    BUFFER_ALIGNMENT,
    CHUNK_BYTES,
    COLUMN,
    ROW,
    SWIZZLE_ROWS,
    SharedLayout,
)
from gemmc.dialect.ir.definition import Attribute, Op, Operand, Operands, Result, Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import layout_of, shared_layout
from gemmc.dialect.ops.mma import check_part
from gemmc.dialect.ops.tile import check_tma_options, check_window
from gemmc.dialect.ops.tile_checks import (
    check_between,
    check_has_tma,
    check_indices,
    check_registers,
    checked_layout,
    target_around,
)
from gemmc.runtime.dtypes import UNPACKED

PIPELINE_TYPE = "!gemm.pipeline"
MBARRIERS, GROUPS = "mbarriers", "groups"
# Far more groups of asynchronous work than any kernel keeps in flight.
MAX_PENDING = 63


def check_position(op: Op, pipeline: Value, position: Value) -> None:
    if not isinstance(pipeline.owner, Pipeline):
        raise op.error(f"needs the result of a 'gemm.make_pipeline', not {pipeline.type}")
    check_indices(op, position)


def check_buffer(op: Op, buffer: Value, *, staged: bool = True) -> None:
    """A buffer holds stages of a tile, or is plain bytes."""
    if not isinstance(buffer.owner, Shared):
        raise op.error(f"needs the result of a 'gemm.shared', not {buffer.type}")
    if staged != (layout_of(buffer) is not None):
        raise op.error(
            f"needs a buffer {'with' if staged else 'without'} a layout, not {buffer.type}"
        )


def check_matrix_dims(op: Op, dims: tuple[int, ...]) -> None:
    if set(dims[-2:]) != {ROW, COLUMN}:
        raise op.error(f"has dims {list(dims)}; the last two must be 0 and 1, in either order")


class Shared(Op, name="gemm.shared"):
    """A buffer at a byte `offset` in shared memory.

    %a = "gemm.shared"() {offset = 0} : () -> memref<4x128x64xf16, #smem>
    """

    offset = Attribute(int)
    result = Result()

    @property
    def bytes(self) -> int:
        """A stage with a layout fills its panels, so both kinds are dense."""
        return math.prod(shape_of(self.result)) * dtype_of_value(self.result).bytes

    def check(self) -> None:
        type_ = self.result.type
        if not isinstance(type_, ir.MemRefType) or type_.rank != 3 or min(type_.shape) < 1:
            raise self.error(f"gives a three-dimensional memref of static shape, not {type_}")
        layout = checked_layout(self, self.result)
        alignment = BUFFER_ALIGNMENT if layout else CHUNK_BYTES
        if self.offset < 0 or self.offset % alignment:
            raise self.error(f"has offset {self.offset}; it needs a multiple of {alignment}")
        if not isinstance(layout, SharedLayout):
            if layout is not None:
                raise self.error(f"gives stages with a shared layout, or with none, not {type_}")
        elif layout.rows % SWIZZLE_ROWS or layout.shape[layout.contiguous] % layout.panel_width:
            raise self.error(
                f"has {layout.rows} rows of {layout.shape[layout.contiguous]} elements; "
                f"its swizzle needs multiples of {SWIZZLE_ROWS} and {layout.panel_width}"
            )


class Pipeline(Op, name="gemm.make_pipeline"):
    """Orders the producers and consumers of `stages` stages.

    %pipeline = "gemm.make_pipeline"() {stages = 4, sync = "mbarriers", offset = 229376} : ...

    With `mbarriers`, which lie at `offset`, warps proceed on their own. With `groups` every warp
    both copies and reads, and they meet at the block's barrier.
    """

    stages = Attribute(int)
    sync = Attribute(str)
    offset = Attribute(int, 0)
    result = Result()

    def check(self) -> None:
        if self.stages < 1:
            raise self.error(f"has {self.stages} stages; it needs at least one")
        if self.sync not in (MBARRIERS, GROUPS):
            raise self.error(f"has sync = '{self.sync}'; it is '{MBARRIERS}' or '{GROUPS}'")
        if str(self.result.type) != PIPELINE_TYPE:
            raise self.error(f"gives {PIPELINE_TYPE}, not {self.result.type}")
        if self.offset < 0 or self.offset % MBARRIER_BYTES:
            raise self.error(
                f"has offset {self.offset}; barriers need a multiple of {MBARRIER_BYTES}"
            )
        if self.sync == MBARRIERS:
            check_has_tma(self, f"sync = '{MBARRIERS}'")


class Acquire(Op, name="gemm.acquire", pure=False):
    """Waits until the position's stage has been released and may be overwritten.

    "gemm.acquire"(%pipeline, %position) : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand()
    position = Operand()

    def check(self) -> None:
        check_position(self, self.pipeline, self.position)


class AsyncCopy(Op, name="gemm.async_copy", pure=False):
    """Starts a `gemm.load` into the position's stage of a buffer.

    "gemm.async_copy"(%pipeline, %position, %a, %x, %row, %k) {via = "tma", ...}

    With `packed`, it does a `gemm.unpack` of that type on the way. If `trimmed`, rows past the
    source's edge need not be zeroed: they may keep whatever the stage held.
    """

    pipeline = Operand()
    position = Operand()
    buffer = Operand()
    source = Operand()
    indices = Operands()
    dims = Attribute(tuple)
    via = Attribute(str)
    width = Attribute(int)
    multicast = Attribute(tuple, None)
    tf32 = Attribute(bool, False)
    packed = Attribute(str, None)
    trimmed = Attribute(bool, False)

    def check(self) -> None:
        check_position(self, self.pipeline, self.position)
        check_buffer(self, self.buffer)
        check_window(
            self, element_of(self.source if self.packed else self.buffer), self.source, self.indices
        )
        check_tma_options(self, self.source)
        check_matrix_dims(self, self.dims)
        pipeline, layout = pipeline_behind(self.pipeline), shared_layout(self.buffer)
        if (stages := shape_of(self.buffer)[0]) != pipeline.stages:
            raise self.error(f"has a buffer of {stages} stages on a pipeline of {pipeline.stages}")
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
        count = self.multicast[0] if self.multicast else 1
        if layout.rows % (count * SWIZZLE_ROWS) or layout.rows > count * MAX_BOX_EXTENT:
            raise self.error(
                f"copies {layout.rows} rows in {count} shares; "
                f"each must be a multiple of {SWIZZLE_ROWS}, up to {MAX_BOX_EXTENT}"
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


class Commit(Op, name="gemm.commit", pure=False):
    """Says that all of the position's copies have started; with `via`, all those of that way.

    "gemm.commit"(%pipeline, %position) : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand()
    position = Operand()
    via = Attribute(str, None)

    @property
    def copies(self) -> list[AsyncCopy]:
        """Those of its position that come before it in its block."""
        before = takewhile(lambda op: op != self, self.operation.block)
        return [op for op in before if isinstance(op, AsyncCopy) and op.position == self.position]

    def check(self) -> None:
        if self.via not in (None, TMA, CP_ASYNC, PLAIN):
            raise self.error(f"has via = '{self.via}'; the ways are {TMA}, {CP_ASYNC} and {PLAIN}")
        check_position(self, self.pipeline, self.position)


class Wait(Op, name="gemm.wait", pure=False):
    """Waits for the position's copies. On a `groups` pipeline, `pending` later commits precede it.

    "gemm.wait"(%pipeline, %position) {pending = 2} : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand()
    position = Operand()
    pending = Attribute(int, 0)

    def check(self) -> None:
        check_position(self, self.pipeline, self.position)
        check_between(
            self, "pending", 0, min(pipeline_behind(self.pipeline).stages - 1, MAX_PENDING)
        )


class MaskStage(Op, name="gemm.mask_stage", pure=False):
    """Zeroes all of the position's stage but its values from `start` to `stop` along `dim`.

    "gemm.mask_stage"(%a, %position, %start, %stop) {dim = 1} : (...) -> ()

    Each element holds `per_element` values. The whole team does this together.
    """

    buffer = Operand()
    position = Operand()
    start = Operand()
    stop = Operand()
    dim = Attribute(int)
    per_element = Attribute(int, 1)

    def check(self) -> None:
        check_buffer(self, self.buffer)
        check_indices(self, self.position, self.start, self.stop)
        check_between(self, "dim", ROW, COLUMN)
        check_between(self, "per_element", 1, 8)


class LocalLoad(Op, name="gemm.local_load"):
    """The part at `offset` of the position's stage: loaded, if its layout is one of registers.

    %f = "gemm.local_load"(%a, %position) {offset = array<i64: 0, 16>} : ...
    """

    buffer = Operand()
    position = Operand()
    offset = Attribute(tuple)
    result = Result()

    def check(self) -> None:
        check_buffer(self, self.buffer)
        check_indices(self, self.position)
        check_part(self, self.result, self.buffer, self.offset)
        part, stage = layout_of(self.result), shared_layout(self.buffer)
        if not isinstance(part, SharedLayout):
            check_registers(self, self.result, "its result")
        elif (part.contiguous, part.swizzle) != (stage.contiguous, stage.swizzle):
            raise self.error("leaves its result in place, so that needs the buffer's layout")


class Release(Op, name="gemm.release", pure=False):
    """Says that this warp has finished with the position's stage.

    "gemm.release"(%pipeline, %position) : (!gemm.pipeline, i32) -> ()
    """

    pipeline = Operand()
    position = Operand()

    def check(self) -> None:
        check_position(self, self.pipeline, self.position)


class MmaWait(Op, name="gemm.mma_wait", pure=False):
    """Waits for all but the last `pending` asynchronous `gemm.mma`s, and passes a tile through.

    %sum = "gemm.mma_wait"(%started) {pending = 0} : (tensor<...>) -> tensor<...>

    Only another `gemm.mma` may use an accumulator before a wait that leaves none pending.
    """

    accumulator = Operand()
    pending = Attribute(int)
    result = Result()

    def check(self) -> None:
        check_registers(self, self.accumulator, "its operand")
        check_between(self, "pending", 0, MAX_PENDING)
        target = target_around(self)
        if not any(atom.asynchronous for atom in atoms_of(target)):
            raise self.error(f"waits for an asynchronous instruction, which {target.name} lacks")
        if self.result.type != self.accumulator.type:
            raise self.error(f"gives {self.accumulator.type}, not {self.result.type}")


def pipeline_behind(pipeline: Value) -> Pipeline:
    owner = pipeline.owner
    assert isinstance(owner, Pipeline), "the verifier checks this"
    return owner
