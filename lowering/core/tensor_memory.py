"""The instructions that order `tcgen05`, which runs apart from the thread that issues it."""

from __future__ import annotations

from mlir.dialects import nvvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.lowering.core.state import one_lane


def cta_group(ctas: int) -> nvvm.CTAGroupKind:
    return nvvm.CTAGroupKind.CTA_2 if ctas > 1 else nvvm.CTAGroupKind.CTA_1


def fence_before_sync() -> None:
    """Orders this thread's accesses to tensor memory before its next arrival at a barrier."""
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)


def fence_after_sync() -> None:
    """Orders this thread's later accesses after the barrier that it has just passed."""
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)


def arrive_after_mmas(barrier: Value, ctas: int) -> None:
    """Arrives, in each of the CTAs, once all that the warp has issued is done."""
    mask = Int((1 << ctas) - 1, 16).value if ctas > 1 else None
    with one_lane():
        nvvm.tcgen05_commit(barrier, multicast_mask=mask, group=cta_group(ctas))
