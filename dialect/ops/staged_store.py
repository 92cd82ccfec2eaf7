"""Ops that take results out through shared memory."""

from __future__ import annotations

from typing import cast

from gemmc.dialect.hardware.copy_kinds import PLAIN, TMA
from gemmc.dialect.hardware.layouts import BUFFER_ALIGNMENT
from gemmc.dialect.ir.definition import I32, Attribute, Op, Operand, Operands
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import register_layout, tile_shape
from gemmc.dialect.ops.pipeline import MAX_PENDING, PLAIN_BUFFER, Shared, check_matrix_dims
from gemmc.dialect.ops.tile import TRIANGLES, check_access
from gemmc.dialect.ops.tile_checks import GLOBAL, REGISTER_TILE, check_has_tma


class StagedStore(Op, name="gemm.staged_store", pure=False):
    """A `gemm.store` of one warp's tile through an epilogue `stage` in its row of `staging`.

    "gemm.staged_store"(%part, %staging, %y, %row, %column) {stage = 1, pending = 1, ...}

    If stores by TMA may be in flight, it first waits for all but the warp's last `pending`.
    With `after_loads`, TMA may overwrite an input that a thread has loaded and not yet used.
    """

    tile = Operand(REGISTER_TILE)
    staging = Operand(PLAIN_BUFFER)
    destination = Operand(GLOBAL)
    indices = Operands(I32)
    dims = Attribute(tuple)
    via = Attribute(str, among=(TMA, PLAIN))
    width = Attribute(int)
    stage = Attribute(int)
    pending = Attribute(int, None, among=range(MAX_PENDING + 1))
    after_loads = Attribute(bool, False)
    triangle = Attribute(str, None, among=TRIANGLES)

    def check(self) -> None:
        check_access(self, element_of(self.tile), self.destination, self.indices)
        check_matrix_dims(self, self.dims)
        if self.pending is not None:
            check_has_tma(self, "'pending'")
        if register_layout(self.tile).warp:
            raise self.error("stores one warp's tile; this one has warp digits")
        _, stages, stage_bytes = shape_of(self.staging)
        if (cast(Shared, self.staging.owner).offset or 0) % BUFFER_ALIGNMENT:
            raise self.error(f"swizzles, so its staging needs a multiple of {BUFFER_ALIGNMENT}")
        rows, columns = tile_shape(self.tile)
        if (size := rows * columns * dtype_of_value(self.tile).bytes) > stage_bytes:
            raise self.error(f"stores {size} bytes through a stage of {stage_bytes}")
        if not 0 <= self.stage < stages:
            raise self.error(f"uses stage {self.stage} of {stages}")


class AwaitStores(Op, name="gemm.await_stores", pure=False):
    """Waits until this warp's staged stores have left shared memory.

    "gemm.await_stores"() : () -> ()
    """

    def check(self) -> None:
        check_has_tma(self, "its stores")
