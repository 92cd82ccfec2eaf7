"""Ops on tensor memory, where `tcgen05` keeps its sums and its block scales."""

from __future__ import annotations

from typing import cast

from gemmc.dialect.hardware.atoms import Atom, TiledAtom, atoms_of
from gemmc.dialect.hardware.layouts import TENSOR_COLUMNS, ScaleLayout, TensorLayout
from gemmc.dialect.ir.definition import (
    I1,
    I32,
    Attribute,
    Op,
    Operand,
    OptionalOperand,
    Result,
    Value,
)
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.types import layout_of, register_layout, tensor_layout, tile_shape
from gemmc.dialect.ops.mma import atom_of, check_in_place, check_product, warps_in
from gemmc.dialect.ops.pipeline import (
    PIPELINE,
    PLAIN_BUFFER,
    STATIC_MEMREF,
    check_stages,
    pipeline_behind,
)
from gemmc.dialect.ops.tile_checks import (
    REGISTER_TILE,
    SCALES_TILE,
    TILE,
    checked_layout,
    result_of,
    target_around,
)

# The `via` of a write to a stage that the tensor cores make.
TENSOR_CORES = "tensor_cores"
_MEMORY, _BUFFER = result_of("gemm.tensor_alloc", I32.irdl), result_of("gemm.tensor_buffer")
_ALLOCATIONS = tuple(TENSOR_COLUMNS >> shift for shift in range(4, -1, -1))


def allocation_for(columns: int) -> int:
    """The fewest columns that can be allocated and hold that many."""
    return next(size for size in _ALLOCATIONS if size >= columns)


class TensorAlloc(Op, name="gemm.tensor_alloc", pure=False):
    """Takes `columns` of tensor memory. The address reaches all warps through a shared `slot`.

    %memory = "gemm.tensor_alloc"(%slot) {columns = 512, ctas = 2} : (memref<1x1x4xi32>) -> i32

    That many `ctas` run their MMAs together, and each takes the same columns of its own.
    """

    slot = Operand(PLAIN_BUFFER)
    columns = Attribute(int, among=_ALLOCATIONS)
    ctas = Attribute(int, 1, among=range(1, 3))
    result = Result(I32)

    def check(self) -> None:
        target = target_around(self)
        if not any(atom.uses_tensor_memory for atom in atoms_of(target)):
            raise self.error(f"needs tensor memory, which {target.name} lacks")


class TensorFree(Op, name="gemm.tensor_free", pure=False):
    """Gives tensor memory back, once all the warps that could use it have come here.

    "gemm.tensor_free"(%memory) : (i32) -> ()
    """

    memory = Operand(_MEMORY)


class TensorBuffer(Op, name="gemm.tensor_buffer"):
    """Stages of a tile in tensor memory, from a `column` on.

    %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> memref<2x128x256xf32, #tmem>
    """

    memory = Operand(_MEMORY)
    column = Attribute(int, among=range(TENSOR_COLUMNS))
    result = Result(STATIC_MEMREF)

    @property
    def end(self) -> int:
        return self.column + shape_of(self.result)[0] * tensor_layout(self.result).columns

    def check(self) -> None:
        if not isinstance(checked_layout(self, self.result), TensorLayout):
            raise self.error(f"gives stages in tensor memory, not {self.result.type}")
        if self.end > (columns := allocation_of(self.result).columns):
            raise self.error(f"ends at column {self.end}, and {columns} are allocated")


def allocation_of(buffer: Value) -> TensorAlloc:
    return cast(TensorAlloc, cast(TensorBuffer, buffer.owner).memory.owner)


def _check_whole_stage(op: Op, buffer: Value, tile: Value) -> None:
    if (tile_shape(tile), element_of(tile)) != (tile_shape(buffer), element_of(buffer)):
        raise op.error(f"moves a whole stage of {buffer.type}, which {tile.type} is not")


class MmaInto(Op, name="gemm.mma_into", pure=False):
    """Starts a `gemm.mma` whose result is the indexed stage, and its accumulator if it `adds`.

    "gemm.mma_into"(%pipeline, %index, %sums, %a, %b, %adds) {atom = "tcgen05.m128k16"} : ...

    Its role's later commits and releases, on any pipeline, take effect when it has finished.
    """

    pipeline = Operand(PIPELINE)
    pipeline_index = Operand(I32)
    buffer = Operand(_BUFFER)
    lhs = Operand(TILE)
    rhs = Operand(TILE)
    adds = Operand(I1)
    atom = Attribute(str)
    packed = Attribute(list, None)
    via = TENSOR_CORES

    @property
    def instruction(self) -> Atom:
        return atom_of(self, self.buffer)

    def check(self) -> None:
        check_stages(self, self.buffer, pipeline_behind(self.pipeline))
        check_product(self, self.buffer, is_placed=True)
        atom, (rows, columns) = self.instruction, tile_shape(self.buffer)
        if not atom.uses_tensor_memory:
            raise self.error(f"has atom '{self.atom}', which sums in registers")
        if atom.ctas != (ctas := allocation_of(self.buffer).ctas):
            raise self.error(f"runs on {atom.ctas} CTAs, and its memory is allocated for {ctas}")
        if rows % atom.m or columns not in atom.widths:
            raise self.error(
                f"sums {rows}x{columns} elements; {atom.name} takes multiples of "
                f"{atom.m}x{atom.n}, and up to {atom.widths[-1]} columns"
            )
        for side, tile in enumerate((self.lhs, self.rhs)):
            check_in_place(self, atom, side, tile)


class TensorLoad(Op, name="gemm.tensor_load"):
    """The sums in the indexed stage, in registers. If a `condition` is false, it gives zeros.

    %acc = "gemm.tensor_load"(%sums, %index) : (...) -> tensor<128x256xf32, #regs>
    """

    buffer = Operand(_BUFFER)
    pipeline_index = Operand(I32)
    condition = OptionalOperand(I1)
    result = Result(REGISTER_TILE)

    def check(self) -> None:
        _check_whole_stage(self, self.buffer, self.result)
        layout = register_layout(self.result)
        atom = next(atom for atom in atoms_of(target_around(self)) if atom.uses_tensor_memory)
        if layout != TiledAtom(atom, *layout.shape, warps_in(layout)).accumulator_layout:
            raise self.error("needs an accumulator's layout, as a warp reaches only its own rows")


class TensorCopy(Op, name="gemm.tensor_copy"):
    """Starts to copy block scales from shared memory to the indexed stage, for later MMAs.

    %t = "gemm.tensor_copy"(%buffer, %index, %scales) : (...) -> tensor<128x16xf8E4M3FN, #tmem>

    Nothing orders it after earlier MMAs. So the index is that of the pipeline which holds the
    scales, whose stage is full again only when those that read this one have finished.
    """

    buffer = Operand(_BUFFER)
    pipeline_index = Operand(I32)
    source = Operand(TILE)
    result = Result(SCALES_TILE)

    def check(self) -> None:
        _check_whole_stage(self, self.buffer, self.source)
        _check_whole_stage(self, self.buffer, self.result)
        source, layout = layout_of(self.source), tensor_layout(self.buffer)
        if not isinstance(source, ScaleLayout) or layout_of(self.result) != layout:
            raise self.error("takes block scales in shared memory, and gives its buffer's layout")
        if source.contiguous == layout.lanes:
            raise self.error(f"cannot transpose: K is dimension {source.contiguous} of its source")
