"""Places buffers in the shared memory that the kernel's plan has for them."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.hardware.layouts import BUFFER_ALIGNMENT, CELL_BYTES
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.types import layout_of
from gemmc.dialect.ops.pipeline import Shared
from gemmc.dialect.plan.kernel_plan import KernelPlan
from gemmc.passes.planning.resources import padded


def allocate(plan: KernelPlan, name: str, types: list[ir.Type]) -> list[Value]:
    """Emits a buffer of each type, one after another in the region of that name."""
    buffers, used = [], 0
    for type_ in types:
        region = plan.region(name)
        buffer = Shared.emit([], [type_], offset=region.offset + used)
        used += padded(buffer.bytes, BUFFER_ALIGNMENT if layout_of(buffer.result) else CELL_BYTES)
        plan.check_room(name, used)
        buffers.append(buffer.result)
    return buffers
