"""Which ops touch a pipeline's stages."""

from __future__ import annotations

from typing import Any

from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.ir.types import layout_of
from gemmc.dialect.ops.mma import Scaled, Sparse
from gemmc.dialect.ops.pipeline import (
    Acquire,
    AsyncCopy,
    AsyncCopyScales,
    Commit,
    LocalLoad,
    LocalLoadScales,
    LocalStore,
    MaskStage,
)
from gemmc.dialect.ops.tensor_memory import MmaInto, TensorCopy, TensorLoad

# What a producer may do between acquire and commit, and a consumer between wait and release.
STAGE_WRITES = (AsyncCopy, AsyncCopyScales, LocalStore, MmaInto)
STAGE_READS = (LocalLoad, LocalLoadScales, MaskStage, TensorLoad)
PRODUCER_OPS = (Acquire, *STAGE_WRITES, Commit)


def loads_in_place(mma: Any) -> list[LocalLoad]:
    """The loads that leave an MMA's operands and scales in their stages, for it to read."""
    loads = []
    for tile in mma.operands:
        if isinstance(op := tile.owner, (Scaled, Sparse, TensorCopy)):
            loads += loads_in_place(op)
        elif isinstance(op, LocalLoad) and isinstance(layout_of(tile), SharedLayout):
            loads.append(op)
    return loads
