"""The ops that use the tensor cores. Each goes to its atom's family of instructions."""

from __future__ import annotations

from gemmc.dialect.layouts import COLUMN
from gemmc.dialect.ring_ops import MmaWait
from gemmc.dialect.tile_ops import Mma
from gemmc.dialect.tile_types import tile_shape
from gemmc.lowering import mma_sync, wgmma
from gemmc.lowering.fragments import Fragment
from gemmc.lowering.state import State, rule


@rule(Mma.OPERATION_NAME)
def _mma(op: Mma, state: State) -> list[Fragment]:
    atom = op.instruction
    if atom.family not in dict(state.target.mma_rates):
        raise op.error(f"uses {atom.name}, which {state.target.name} lacks")
    lhs, rhs, accumulator = (state[operand] for operand in op.operands)
    if not atom.asynchronous:
        return [mma_sync.multiply(atom, lhs, rhs, accumulator)]
    started = wgmma.start(atom, lhs, rhs, accumulator, tile_shape(op.lhs)[COLUMN], state)
    return [started if op.asynchronous else wgmma.wait(started, 0)]


@rule(MmaWait.OPERATION_NAME)
def _mma_wait(op: MmaWait, state: State) -> list[Fragment]:
    return [wgmma.wait(state[op.accumulator], op.pending)]
