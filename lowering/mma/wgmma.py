"""`wgmma`: each warpgroup starts a product whose right operand stays in shared memory."""

from __future__ import annotations

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.atoms import A, Atom, B, C
from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.types import register_layout, tile_shape
from gemmc.dialect.ops.mma import Mma
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, Words, reinterpret
from gemmc.lowering.core.memory import SharedTile
from gemmc.lowering.core.state import State, offset_at
from gemmc.lowering.mma.descriptors import Descriptor
from gemmc.lowering.mma.metadata import with_metadata


def multiply(op: Mma, atom: Atom, state: State) -> Fragment:
    """Commits one group of instructions, and waits for it unless the op is asynchronous."""
    lhs, metadata = with_metadata(state[op.lhs], atom, state.threads.lane)
    rhs, layout = state[op.rhs], register_layout(op.result)
    if op.accumulator is not None:
        total = state[op.accumulator]
    else:
        # The first instruction overwrites these registers, so they need no value.
        total = Fragment(layout, [llvm.mlir_undef(element_of(op.result))] * len(layout.offsets))
    columns = layout.warp_extent(COLUMN)
    # The warps of a warpgroup address its operands alike, from the first one's origin.
    row, column = offset_at(layout.warp[1:], state.threads.warp // atom.warps)
    right = Descriptor(rhs, (Int(0), column), k_dim=ROW)
    left: Descriptor | Words
    if isinstance(lhs, SharedTile):
        left = Descriptor(lhs, (row, Int(0)), k_dim=COLUMN)
    else:
        left = Words(lhs, atom.operands[A].register_layout)
        # They must be ready before the fence.
        left.all = [inline_ptx.pin(reinterpret(word, i32())) for word in left.all]
    sums = Words(total, atom.operands[C].register_layout.repeat(columns // atom.n, COLUMN))

    lhs_type, rhs_type, sum_type = atom.ptx_types
    form = f"m{atom.m}n{columns}k{atom.k}.{sum_type}.{lhs_type}.{rhs_type}"
    form += ".and.popc" if atom.op else ""
    signs = [] if atom.accumulator == "i32" else [1, 1]
    in_shared = [operand for operand in (left, right) if isinstance(operand, Descriptor)]
    transposes = [int(not tile.is_k_major) for tile in in_shared if atom.operands[B].transposes]

    nvvm.wgmma_fence_aligned()
    for k in range(0, tile_shape(op.rhs)[ROW], atom.stored_k):
        flags = [int(op.accumulates or k > 0), *signs, *transposes]
        for origin in sums.origins:
            a, b = left[origin[ROW], k // atom.sparsity(A)], right[k, 0]
            own = metadata[origin[ROW], k] if metadata else None
            sums[origin] = inline_ptx.wgmma(form, a, b, sums[origin], flags, own)
    nvvm.wgmma_commit_group_sync_aligned()
    return sums.fragment() if op.asynchronous else wait(sums.fragment(), 0)


def wait(accumulator: Fragment, pending: int) -> Fragment:
    nvvm.wgmma_wait_group_sync_aligned(pending)
    # LLVM takes the instruction to be synchronous, and would read its results earlier.
    return accumulator if pending else pinned(accumulator)


def pinned(fragment: Fragment) -> Fragment:
    words = Words(fragment, fragment.layout)
    words.all = list(map(inline_ptx.pin, words.all))
    return words.fragment()
