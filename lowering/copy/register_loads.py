"""Loads straight from global memory into a register layout, each distinct element once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import branch
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.tile import FIXED, Load
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, pack, reinterpret, run_type
from gemmc.lowering.core.memory import GlobalTensor, advance
from gemmc.lowering.core.state import State, rule
from gemmc.lowering.math.elementwise import scalar_type

# Up to this many elements cost less to test one by one than to branch around.
_FEW = 4

Step = tuple[int, ...]


@rule(Load.OPERATION_NAME)
def _load(op: Load, state: State) -> list[Fragment]:
    layout, source, run = register_layout(op.result), state[op.source], op.run_length()
    corner = [state.integer(index) for index in op.indices]
    own = [_own_index(op, index, dim, state) for index, dim in zip(corner, op.dims, strict=True)]
    blocks = [1 if dim == FIXED else op.block for dim in op.dims]
    reader = _Reader(source, own, blocks, scalar_type(element_of(op.result)), run)
    steps = op.steps()
    distinct = list(dict.fromkeys(steps))

    def inside() -> list[Value]:
        return list(map(reader.whole, distinct))

    def at_edge() -> list[Value]:
        return list(map(reader.tested, distinct))

    if not op.dims:
        values = inside()
    elif op.block > 1 or len(distinct) * run <= _FEW:
        values = at_edge()
    else:
        # A tile that several warps share may end past the edge for only some, which is harmless.
        ends = (
            i + (1 if d == FIXED else layout.shape[d]) for i, d in zip(corner, op.dims, strict=True)
        )
        fits = reduce(both, (end <= source.size(axis) for axis, end in enumerate(ends)))
        values = branch(fits, [run_type(reader.element, run)] * len(distinct), inside, at_edge)
    loaded = dict(zip(distinct, values, strict=True))
    return [Fragment(layout, [loaded[step] for step in steps], run)]


def _own_index(op: Load, corner: Int, dim: int, state: State) -> Int:
    """Where the thread's first element lies along one dimension of the source."""
    if dim == FIXED:
        return corner
    layout = register_layout(op.result)
    if op.granule % layout.lane_extent(dim) == 0:
        # All lanes read one block, and ptxas can keep its address in uniform registers.
        layout = replace(layout, lane=())
    # Pinned, or LLVM would keep each address in registers for the whole of the mainloop.
    return Int(inline_ptx.pin((corner + state.threads.origin_in(layout)[dim]).value))


@dataclass(frozen=True)
class _Reader:
    """`own` is where the thread's first element lies, in the tile's rows and columns."""

    source: GlobalTensor
    own: list[Int]
    blocks: list[int]
    element: ir.Type
    run: int

    def whole(self, step: Step) -> Value:
        width = self.run * self.source.dtype.bytes
        address = self._address(step, width)
        value: Value = llvm.load(run_type(self.element, self.run), address, alignment=width)
        return value

    def tested(self, step: Step) -> Value:
        return pack([self._element((*step[:-1], step[-1] + i)) for i in range(self.run)])

    def _element(self, step: Step) -> Value:
        source, size = self.source, self.source.dtype.bytes
        indices = [(i + d) // b for i, d, b in zip(self.own, step, self.blocks, strict=True)]
        exists = reduce(both, (index < source.size(axis) for axis, index in enumerate(indices)))
        is_blocked = max(self.blocks) > 1
        address = source.address(indices, size) if is_blocked else self._address(step, size)
        return reinterpret(inline_ptx.load_global_or_zero(address, exists, size), self.element)

    def _address(self, step: Step, width: int) -> Value:
        """A constant distance from the first, which the instruction can add."""
        address = self.source.address(self.own, width)
        for axis, distance in enumerate(step):
            address = advance(address, self.source.stride(axis) * distance)
        return address
