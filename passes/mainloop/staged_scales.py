"""The part of gemm-stage-copies that takes a k-tile's scales and zero points through the pipeline.

Loading them from global memory would put address arithmetic between a consumer's MMAs.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from gemmc.dialect.hardware.copy_kinds import CP_ASYNC
from gemmc.dialect.hardware.layouts import WORD_BYTES, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ir.types import alignment_of, layout_of
from gemmc.dialect.ops.pipeline import Shared
from gemmc.dialect.ops.pipeline_scales import AsyncCopyScales, LocalLoadScales
from gemmc.dialect.ops.tile import FIXED, Load
from gemmc.passes.planning import resources
from gemmc.passes.utils.rewriting import Cloner, replace


class Vector(NamedTuple):
    """A load that `cp.async` can do, in accesses of `width` bytes."""

    load: Load
    dim: int
    entries: int
    width: int

    @property
    def bytes(self) -> int:
        return self.entries * dtype_of_value(self.load.result).bytes

    def allocate(self, stages: int, offset: int) -> Value:
        type_ = ir.MemRefType.get([stages, 1, self.entries], element_of(self.load.result))
        return Shared.emit([], [type_], offset=offset).result

    def copy(self, pipeline: Value, position: Value, buffer: Value, cloner: Cloner) -> None:
        AsyncCopyScales.emit(
            [pipeline, position, buffer, *map(cloner.value, self.load.operands)],
            dims=self.load.dims,
            via=CP_ASYNC,
            width=self.width,
            block=self.load.block if self.load.block > 1 else None,
            granule=self._granule,
        )

    def fetch(self, position: Value, buffer: Value) -> None:
        with ir.InsertionPoint(self.load):
            types = [self.load.result.type]
            fetch = LocalLoadScales.emit(
                [buffer, position], types, dim=self.dim, granule=self._granule
            )
        replace(self.load, [fetch.result])

    @property
    def _granule(self) -> int | None:
        return self.load.granule if self.load.granule > 1 else None


def vectors_in(mainloop: ir.OpView) -> list[Vector]:
    return [vector for load in find_all(mainloop, Load) if (vector := _as_vector(load))]


def _as_vector(load: Load) -> Vector | None:
    layout, moving = layout_of(load.result), [dim for dim in load.dims if dim != FIXED]
    if not isinstance(layout, RegisterLayout) or len(moving) > 1 or not load.dims:
        return None
    dim, size = next(iter(moving), FIXED), dtype_of_value(load.result).bytes
    entries = 1 if dim == FIXED else layout.shape[dim] // load.granule
    if load.granule > 1 and load.granule % layout.lane_extent(dim):
        return None
    is_dense = load.dims[-1] != FIXED and load.block == 1
    width = resources.access_width(alignment_of(load.source), entries * size) if is_dense else size
    return Vector(load, dim, entries, width) if width >= WORD_BYTES else None
