"""`tcgen05`: one thread starts a product of shared operands, whose sums stay in tensor memory."""

from __future__ import annotations

import itertools
from typing import cast

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.atoms import A_SCALES, Atom
from gemmc.dialect.hardware.layouts import (
    BRICK_BYTES,
    BRICK_ROWS,
    CELL_BYTES,
    COLUMN,
    ROW,
    TENSOR_LANES,
    WORD_BYTES,
    Point,
    SharedLayout,
)
from gemmc.dialect.hardware.targets import WARP_SIZE, Target
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.dialect.ir.types import register_layout, tensor_layout, tile_shape
from gemmc.dialect.ops.tensor_memory import (
    MmaInto,
    TensorAlloc,
    TensorBuffer,
    TensorCopy,
    TensorFree,
    TensorLoad,
    allocation_of,
)
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, reinterpret, run_type, unpack, with_scales
from gemmc.lowering.core.memory import SharedTile, advance
from gemmc.lowering.core.state import State, offset_at, one_lane, rule, sync_cta, uniform
from gemmc.lowering.core.tensor_memory import cta_group, fence_after_sync, fence_before_sync
from gemmc.lowering.mma.descriptors import Descriptor

# An address is a column, plus this for each lane.
_LANE = 1 << 16
_BRICK_COLUMNS = 4
_BRICK_SHAPE, _TO_EACH_WARP = nvvm.Tcgen05CpShape.SHAPE_32x128b, nvvm.Tcgen05CpMulticast.WARPX4
# One load takes 16 rows, and up to 64 columns in runs of 8.
_LOAD_ROWS, _LOAD_RUN, _WIDEST_LOAD = 16, 8, 64
_KINDS = {"f16": "f16", "bf16": "f16", "f32": "tf32", "e4m3": "f8f6f4", "e5m2": "f8f6f4"}
_KINDS |= {"u8": "i8", "i8": "i8"}
# In an instruction's descriptor. Each kind numbers its own types.
_TYPE_CODES = {"f16": 0, "bf16": 1, "f32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "i8": 1, "e2m1": 1}
_SUM_CODES = {"f32": 1, "i32": 2}
# From this version on, an MMA may name the size of its scale blocks, and on sm_103a it must.
_BLOCK_SIZE_PTX_VERSION = 88


def _pointer(address: Int) -> Value:
    pointer: Value = llvm.inttoptr(llvm.PointerType.get(6), address.value)
    return pointer


def _stage(buffer: Value, index: Value, state: State) -> Int:
    stage = state.integer(index) % shape_of(buffer)[0]
    return state.integer(buffer) + stage * tensor_layout(buffer).columns


@rule(TensorAlloc.OPERATION_NAME)
def _alloc(op: TensorAlloc, state: State) -> list[Value]:
    slot, group = advance(state.shared, state[op.slot]), cta_group(op.ctas)
    with when(state.threads.warp.equals(0)):
        nvvm.tcgen05_alloc(slot, Int(op.columns).value, group=group)
        nvvm.tcgen05_relinquish_alloc_permit(group=group)
    fence_before_sync()
    sync_cta()
    fence_after_sync()
    return [uniform(Int(llvm.load(i32(), slot, alignment=WORD_BYTES))).value]


@rule(TensorFree.OPERATION_NAME)
def _free(op: TensorFree, state: State) -> None:
    alloc = cast(TensorAlloc, op.memory.owner)
    fence_before_sync()
    if alloc.ctas > 1:
        nvvm.cluster_arrive()
        nvvm.cluster_wait()
    else:
        sync_cta()
    fence_after_sync()
    with when(state.threads.warp.equals(0)):
        address, columns = _pointer(state.integer(op.memory)), Int(alloc.columns).value
        nvvm.tcgen05_dealloc(address, columns, group=cta_group(alloc.ctas))


@rule(TensorBuffer.OPERATION_NAME)
def _buffer(op: TensorBuffer, state: State) -> list[Value]:
    return [(state.integer(op.memory) + op.column).value]


@rule(TensorCopy.OPERATION_NAME)
def _copy(op: TensorCopy, state: State) -> list[Int]:
    """In tensor memory the bricks run along the rows first, as one MMA may take two of those."""
    tile, layout = state[op.source], tensor_layout(op.buffer)
    start = _stage(op.buffer, op.pipeline_index, state)
    cells = SharedLayout((tile.layout.bytes // CELL_BYTES, CELL_BYTES), 1, COLUMN, CELL_BYTES)
    source = Descriptor(SharedTile(tile.shared, tile.offset, cells), (Int(0), Int(0)), COLUMN, 1)
    bricks = itertools.product(range(tile.layout.panels), range(layout.wraps))
    group = cta_group(allocation_of(op.buffer).ctas)
    for number, (word, wrap) in enumerate(bricks):
        place = _pointer(start + number * _BRICK_COLUMNS)
        brick = source[(wrap * tile.layout.panels + word) * BRICK_BYTES // CELL_BYTES, 0]
        with one_lane():
            nvvm.tcgen05_cp(_BRICK_SHAPE, place, brick, group=group, multicast=_TO_EACH_WARP)
    return [start]


@rule(MmaInto.OPERATION_NAME)
def _mma_into(op: MmaInto, state: State) -> None:
    atom, (rows, columns) = op.instruction, tile_shape(op.buffer)
    state.require_instruction(op)
    if state.threads.count > WARP_SIZE:
        raise op.error("needs a role of one warp; run gemm-specialize-warps first")
    (lhs, lhs_scales), (rhs, rhs_scales) = map(with_scales, (state[op.lhs], state[op.rhs]))
    left, right = (Descriptor(x, (Int(0), Int(0)), k, 1) for x, k in ((lhs, COLUMN), (rhs, ROW)))
    fields = _shape_and_types(atom, columns, left.is_k_major, right.is_k_major)
    sums, adds = _stage(op.buffer, op.pipeline_index, state), state[op.adds]
    count = atom.scales_per_row
    form = f"cta_group::{atom.ctas}.kind::{_kind(atom, state.target)}"
    steps = range(tile_shape(op.lhs)[COLUMN] // atom.stored_k)
    for step, row in itertools.product(steps, range(0, rows, atom.m)):
        k, (word, byte) = step * atom.stored_k, divmod(step * count, WORD_BYTES)
        place = (sums + row // atom.m * columns).value
        descriptors = left[row, k], right[k, 0], Int(fields | byte << 4 | byte << 29).value
        scales = []
        if count:
            scales = [
                (lhs_scales + _brick_column(word, row, rows)).value,
                (rhs_scales + _brick_column(word, 0, columns)).value,
            ]
        # ptxas drops the choice of a lane around one instruction, but branches around several.
        with one_lane():
            inline_ptx.tcgen05_mma(
                form, place, descriptors, scales, Int(1, 1).value if step else adds
            )


def _kind(atom: Atom, target: Target) -> str:
    if not atom.scale_block:
        return _KINDS[atom.lhs]
    if target.ptx_version >= _BLOCK_SIZE_PTX_VERSION:
        return f"{atom.scaled_kind}.block{atom.scale_block}"
    return f"{atom.scaled_kind}.scale_vec::{atom.scales_per_row}X"


def _brick_column(word: int, row: int, rows: int) -> int:
    return (word * -(-rows // BRICK_ROWS) + row // BRICK_ROWS) * _BRICK_COLUMNS


def _shape_and_types(atom: Atom, columns: int, *is_k_major: bool) -> int:
    """The instruction's descriptor, but for the first byte of each side's scales."""
    fields = columns // 8 << 17 | atom.m * atom.ctas // 16 << 24
    for side, dtype in enumerate((atom.lhs, atom.rhs)):
        fields |= _TYPE_CODES[dtype] << 7 + 3 * side | (not is_k_major[side]) << 15 + side
    if atom.scale_block:
        return fields | (atom.operands[A_SCALES].dtype == "e8m0") << 23
    return fields | _SUM_CODES[atom.accumulator] << 4


@rule(TensorLoad.OPERATION_NAME)
def _load(op: TensorLoad, state: State) -> list[Fragment]:
    layout, element = register_layout(op.result), element_of(op.result)
    width, strip = layout.shape[COLUMN], layout.warp_extent(COLUMN)

    def address(row: Int, column: Int) -> Int:
        return row % TENSOR_LANES * _LANE + row // TENSOR_LANES * width + column

    def load() -> list[Value]:
        own = address(*offset_at(layout.warp, state.threads.warp))
        start, words = _stage(op.buffer, op.pipeline_index, state) + own, {}
        for row in sorted({row - row % _LOAD_ROWS for row, _ in layout.offsets}):
            column = 0
            while column < strip:
                columns = min(1 << (strip - column).bit_length() - 1, _WIDEST_LOAD)
                place = _pointer(start + address(Int(row), Int(column)))
                words.update(_load_rows(place, (row, column), columns))
                column += columns
        nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)
        # LLVM takes the loads for done at once, and could use their results ahead of the wait.
        return [reinterpret(inline_ptx.pin(words[at]), element) for at in layout.offsets]

    def zeros() -> list[Value]:
        return [llvm.mlir_zero(element)] * len(layout.offsets)

    types = [element] * len(layout.offsets)
    values = load() if op.condition is None else branch(state[op.condition], types, load, zeros)
    return [Fragment(layout, values)]


def _load_rows(place: Value, corner: Point, columns: int) -> dict[Point, Value]:
    """Loads 16 rows in the layout of `mma.sync`'s sums, and gives each register by its offset."""
    runs = range(0, columns, _LOAD_RUN)
    offsets = [
        (corner[ROW] + row, corner[COLUMN] + run + column)
        for run, row, column in itertools.product(runs, (0, _LOAD_ROWS // 2), (0, 1))
    ]
    words = nvvm.tcgen05_ld(
        run_type(i32(), len(offsets)), nvvm.Tcgen05LdStShape.SHAPE_16X256B, place
    )
    return dict(zip(offsets, unpack(words, len(offsets)), strict=True))
