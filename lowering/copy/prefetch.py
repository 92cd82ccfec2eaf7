"""Prefetches a tile into L2. Each thread takes whole rows of the array."""

from __future__ import annotations

from mlir.dialects import nvvm

from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import when
from gemmc.dialect.ops.prefetch import Prefetch
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.memory import GlobalTensor
from gemmc.lowering.core.state import State, rule

# L2 reads this much from DRAM at a time.
_FETCHED_BYTES = 64


@rule(Prefetch.OPERATION_NAME)
def _prefetch(op: Prefetch, state: State) -> None:
    source: GlobalTensor = state[op.source]
    *batch, row, column = map(state.integer, op.indices)
    height, width = (op.tile[dim] for dim in op.dims[-2:])
    size, last = source.dtype.bytes, source.size(len(batch) + 1) - 1
    # Pinned, or LLVM would keep each address in registers for the whole of the mainloop.
    thread = Int(inline_ptx.pin(state.threads.index.value))
    for first in range(0, height, state.threads.count):
        own = [*batch, row + thread + first]
        with when(both(thread < height - first, source.contains([*own, column]))):
            for step in range(0, width, _FETCHED_BYTES // size):
                address = source.address([*own, (column + step).min(last)], size)
                nvvm.prefetch(address, cache_level=nvvm.PrefetchCacheLevel.L2)
