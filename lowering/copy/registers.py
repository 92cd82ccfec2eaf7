"""Loads and stores that go straight between global memory and registers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point, RegisterLayout, copies_in
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import branch
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.tile import FIXED, Gather, Load, Store
from gemmc.dialect.ops.tile_reduce import combine
from gemmc.lowering.copy.gathers import GatheredTensor, located
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, pack, reinterpret, run_type, unpack
from gemmc.lowering.core.memory import GlobalTensor, advance
from gemmc.lowering.core.scalar import width_of
from gemmc.lowering.core.state import State, rolled_loop, rule
from gemmc.lowering.math.elementwise import scalar_type

# Up to this many elements cost less to test one by one than to branch around.
_FEW = 4

Distances = tuple[int, ...]


@rule(Load.OPERATION_NAME)
def _load(op: Load, state: State) -> list[Fragment]:
    layout, source, run = register_layout(op.result), state[op.source], op.run_length()
    corner = [
        _wrapped(op, state.integer(index), dim)
        for index, dim in zip(op.indices, op.dims, strict=True)
    ]
    own = [_own_index(op, index, dim, state) for index, dim in zip(corner, op.dims, strict=True)]
    blocks = [1 if dim == FIXED else op.block for dim in op.dims]
    element, steps = scalar_type(element_of(op.result)), op.steps()
    reader, distinct = _Reader(source, own, blocks, element, run), list(dict.fromkeys(steps))

    def inside() -> list[Value]:
        return list(map(reader.whole, distinct))

    def at_edge() -> list[Value]:
        return list(map(reader.tested, distinct))

    if isinstance(source, GatheredTensor):
        values = _load_gathered(source, source.resolved(own, distinct, blocks), element, run)
    elif not op.dims:
        values = inside()
    elif op.block > 1 or len(distinct) * run <= _FEW:
        values = at_edge()
    else:
        # A tile that several warps share may end past the edge for only some, which is harmless.
        spans = [min(n, period or n) for n, period in zip(layout.shape, op.period, strict=True)]
        ends = (i + (1 if d == FIXED else spans[d]) for i, d in zip(corner, op.dims, strict=True))
        fits = reduce(both, (end <= source.size(axis) for axis, end in enumerate(ends)))
        values = branch(fits, [run_type(reader.element, run)] * len(distinct), inside, at_edge)
    loaded = dict(zip(distinct, values, strict=True))
    return [Fragment(layout, [loaded[step] for step in steps], run)]


def _load_gathered(
    source: GatheredTensor, starts: list[list[Int]], element: ir.Type, run: int
) -> list[Value]:
    """Loads a run from each of the resolved `starts`. Any row may be missing, so all are tested."""

    def load(indices: list[Int], count: int) -> Value:
        width, exists = count * source.dtype.bytes, source.stored.contains(indices)
        words = inline_ptx.load_global(source.address(indices, width), exists, width)
        return reinterpret(words, run_type(element, count))

    def whole() -> list[Value]:
        return [load(start, run) for start in starts]

    def by_element() -> list[Value]:
        # Unrolled, these loads would take so many registers that an SM held half as many sweeps.
        zeros = [llvm.mlir_zero(run_type(element, run))] * len(starts)
        return list(rolled_loop(Int(0), Int(run), Int(1), zeros, shift_in).results)

    def shift_in(i: Int, runs: list[Value]) -> list[Value]:
        pairs = zip(runs, starts, strict=True)
        return [pack([*unpack(x, run)[1:], load([*row, last + i], 1)]) for x, (*row, last) in pairs]

    if run == 1:
        return whole()
    has_whole_runs = (source.size(len(source.sizes) - 1) % run).equals(0)
    return branch(has_whole_runs, [run_type(element, run)] * len(starts), whole, by_element)


def _own_index(op: Load, corner: Int, dim: int, state: State) -> Int:
    """Where the thread's first element lies along one dimension of the source."""
    if dim == FIXED:
        return corner
    layout = register_layout(op.result)
    if op.granule % layout.lane_extent(dim) == 0:
        # All lanes read one scale block, and ptxas can keep its address in uniform registers.
        layout = replace(layout, lane=())
    # Pinned, or LLVM would keep each address in registers for the whole of the mainloop.
    own = _wrapped(op, corner + state.threads.origin_in(layout)[dim], dim)
    return Int(inline_ptx.pin(own.value))


def _wrapped(op: Load, index: Int, dim: int) -> Int:
    return index % op.period[dim] if dim != FIXED and op.period[dim] else index


@dataclass(frozen=True)
class _Reader:
    """Loads a thread's elements. Its first lies at `own`, in the tile's rows and columns."""

    source: GlobalTensor
    own: list[Int]
    blocks: list[int]
    element: ir.Type
    run: int

    def whole(self, step: Distances) -> Value:
        width = self.run * self.source.dtype.bytes
        address = self._address(step, width)
        value: Value = llvm.load(run_type(self.element, self.run), address, alignment=width)
        return value

    def tested(self, step: Distances) -> Value:
        return pack([self._element((*step[:-1], step[-1] + i)) for i in range(self.run)])

    def _element(self, step: Distances) -> Value:
        source, size = self.source, self.source.dtype.bytes
        indices = [(i + d) // b for i, d, b in zip(self.own, step, self.blocks, strict=True)]
        exists = source.contains(indices)
        is_blocked = max(self.blocks) > 1
        address = source.address(indices, size) if is_blocked else self._address(step, size)
        return reinterpret(inline_ptx.load_global(address, exists, size), self.element)

    def _address(self, step: Distances, width: int) -> Value:
        """A constant distance from the first, which the instruction can add."""
        return self.source.nearby(self.source.address(self.own, width), self.own, step)


@rule(Gather.OPERATION_NAME)
def _gather(op: Gather, state: State) -> list[Fragment]:
    """Registers with the same indices share one load."""
    size, element = state[op.source].dtype.bytes, scalar_type(element_of(op.result))

    def load(point: tuple[Value, ...]) -> Value:
        source, indices = located(state[op.source], list(map(Int, point)))
        exists = source.contains(indices)
        address = source.address(indices, size)
        return reinterpret(inline_ptx.load_global(address, exists, size), element)

    points = list(zip(*(state[index].elements() for index in op.indices), strict=True))
    loaded = {point: load(point) for point in dict.fromkeys(points)}
    return [Fragment(register_layout(op.result), [loaded[point] for point in points])]


@rule(Store.OPERATION_NAME)
def _store(op: Store, state: State) -> None:
    """Stores each element from the first of the lanes that hold it."""
    if not op.direct:
        raise op.error("is not direct; run gemm-stage-copies first")
    fragment, size = state[op.tile], state[op.destination].dtype.bytes
    destination: GlobalTensor = state[op.destination]
    origin = state.threads.origin_in(fragment.layout)
    own = [
        state.integer(index) + (Int(0) if dim == FIXED else origin[dim])
        for index, dim in zip(op.indices, op.dims, strict=True)
    ]
    left = [destination.size(axis) - index for axis, index in enumerate(own)]
    is_first = (state.threads.lane & copies_in(fragment.layout.lane)).equals(0)
    start = destination.address(own, size)

    def store(kind: str | None = None) -> None:
        for offset, element in zip(fragment.layout.offsets, fragment.elements(), strict=True):
            address, conditions = start, [is_first]
            for axis, dim in enumerate(op.dims):
                distance = 0 if dim == FIXED else offset[dim]
                address = advance(address, destination.stride(axis) * distance)
                conditions.append(left[axis] > distance)
            exists = reduce(both, conditions)
            if kind:
                old = inline_ptx.load_global(address, exists, size)
                element = combine(kind, reinterpret(old, element.type), element)
            inline_ptx.store_global_if(address, _bytes(element, size), exists, size)

    def store_runs() -> None:
        along, first = op.dims[-1], destination.address(own, run * size)
        for offset, value in _runs(fragment, along, run).items():
            address = first
            for axis, dim in moving:
                address = advance(address, destination.stride(axis) * offset[dim])
            llvm.store(value, address, alignment=run * size)

    moving = [(axis, dim) for axis, dim in enumerate(op.dims) if dim != FIXED]
    if destination.accumulates is not None:
        kind, condition = destination.accumulates
        branch(condition, [], lambda: store(kind), store)
    elif (run := _run_of(op, fragment.layout)) > 1:
        last = fragment.layout.offsets[-1]
        fits = (left[axis] > (0 if dim == FIXED else last[dim]) for axis, dim in enumerate(op.dims))
        branch(reduce(both, fits, is_first), [], store_runs, store)
    else:
        store()


def _run_of(op: Store, layout: RegisterLayout) -> int:
    """How many neighbouring elements a thread holds, as far as one access can take them."""
    if not op.dims or op.dims[-1] == FIXED:
        return 1
    most = (op.width or 0) // dtype_of_value(op.tile).bytes
    return math.gcd(RegisterLayout(layout.register, ()).warp_extent(op.dims[-1]), max(most, 1))


def _runs(fragment: Fragment, dim: int, run: int) -> dict[Point, Value]:
    """Each vector of `run` neighbours along a dimension, by where it starts."""
    offsets = fragment.layout.offsets
    if all(offsets[step] == _moved(offsets[0], dim, step) for step in range(run)):
        return dict(zip(offsets[::run], fragment.packed(run), strict=True))
    elements = dict(zip(offsets, fragment.elements(), strict=True))
    return {
        start: pack([elements[_moved(start, dim, step)] for step in range(run)])
        for start in offsets
        if start[dim] % run == 0
    }


def _moved(offset: Point, dim: int, distance: int) -> Point:
    return offset[ROW] + distance * (dim == ROW), offset[COLUMN] + distance * (dim == COLUMN)


def _bytes(element: Value, size: int) -> Value:
    type_ = inline_ptx.access_type(size)
    return llvm.zext(type_, element) if width_of(element.type) < 8 else reinterpret(element, type_)
