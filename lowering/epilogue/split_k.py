"""Partial sums in the workspace. A thread reads back just what the same thread of a peer wrote."""

from __future__ import annotations

import math

from mlir.dialects import arith, llvm

from gemmc.dialect.hardware.layouts import CELL_BYTES, WORD_BYTES
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import branch
from gemmc.dialect.ops.split_k import Arrive, PartialSums, PutPartial, SplitKReduce
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, reinterpret, run_type, unpack
from gemmc.lowering.core.memory import GLOBAL_SPACE, GlobalTensor, advance, pointer_type
from gemmc.lowering.core.state import State, rolled_loop, rule, uniform
from gemmc.lowering.launch.grid import host_expression
from gemmc.runtime.dtypes import DTYPES

# A thread loads up to this many bytes before it adds them, as each round trip to L2 is slow.
_BYTES_IN_FLIGHT = 256
_MOST_PARTIALS_AT_ONCE = 8


@rule(PartialSums.OPERATION_NAME)
def _partial_sums(op: PartialSums, state: State) -> list[GlobalTensor]:
    count, size = host_expression(op.count, op, state), str(shape_of(op.result)[-1])
    address = state.parameters.workspace(PartialSums, f"{count} * {size}")
    return [GlobalTensor(state.parameters, DTYPES["i8"], address, (count, size), (size, "1"))]


class _Accesses:
    """A thread's part of a tile, in accesses that are neighbours from thread to thread."""

    def __init__(self, op: PutPartial | SplitKReduce, state: State) -> None:
        self._state, self._op = state, op
        self.dtype = dtype_of_value(op.tile)
        self.fragment: Fragment = state[op.tile]
        self.bytes = len(self.fragment.layout.offsets) * self.dtype.bytes
        self.width = math.gcd(self.bytes, CELL_BYTES)
        self.run = self.width // self.dtype.bytes

    def addresses(self, partial: Int) -> list[Value]:
        threads = self._state.threads
        own = threads.index * self.width + self._op.offset
        start = self._state[self._op.partials].address([partial, own], self.width)
        return [advance(start, at * threads.count) for at in range(0, self.bytes, self.width)]


@rule(PutPartial.OPERATION_NAME)
def _put_partial(op: PutPartial, state: State) -> None:
    accesses = _Accesses(op, state)
    values = accesses.fragment.packed(accesses.run)
    for value, address in zip(values, accesses.addresses(state.integer(op.partial)), strict=True):
        llvm.store(value, address, alignment=accesses.width)


@rule(Arrive.OPERATION_NAME)
def _arrive(op: Arrive, state: State) -> list[Value]:
    """One thread's release and acquire cover its consumer group, by the barriers around them."""
    counters = state.parameters.scalar("pointer", "counters", pointer_type(GLOBAL_SPACE))
    last = state.integer(op.count) - 1

    def count() -> list[Value]:
        counter = advance(counters, state.integer(op.counter) * WORD_BYTES)
        return [inline_ptx.count_arrival(counter, last.value)]

    state.threads.sync()
    (before,) = branch(state.threads.index.equals(0), [i32()], count, lambda: [Int(-1).value])
    is_last = state.threads.sync_any(last.equals(Int(before)))
    return [uniform(Int(1).where(is_last, 0)) > 0]


@rule(SplitKReduce.OPERATION_NAME)
def _splitk_reduce(op: SplitKReduce, state: State) -> list[Fragment]:
    """The first two terms commute, so their owners start from their registers and not from zero."""
    accesses = _Accesses(op, state)
    first, index, count = map(state.integer, (op.first, op.index, op.count))
    own = list(accesses.fragment.elements())
    element, is_float = own[0].type, accesses.dtype.kind == "float"
    zero = arith.constant(element, 0.0 if is_float else 0)
    add = arith.addf if is_float else arith.addi
    keeps_own = index < 2
    terms, skipped = count - Int(1).where(keeps_own, 0), index.where(keeps_own, count)
    batch = min(max(1, _BYTES_IN_FLIGHT // accesses.bytes), _MOST_PARTIALS_AT_ONCE)

    def load(term: Int) -> list[Value]:
        partial = first + term + Int(0).where(term < skipped, 1)
        exists = term < terms if batch > 1 else None
        words = [
            inline_ptx.load_from_l2(a, accesses.width, exists) for a in accesses.addresses(partial)
        ]
        vectors = [reinterpret(word, run_type(element, accesses.run)) for word in words]
        return [value for vector in vectors for value in unpack(vector, accesses.run)]

    def add_batch(term: Int, sums: list[Value]) -> list[Value]:
        for loaded in [load(term + later) for later in range(batch)]:
            sums = list(map(add, sums, loaded))
        return sums

    start = [arith.select(keeps_own, value, zero) for value in own]
    sums = rolled_loop(Int(0), terms, Int(batch), start, add_batch).results
    return [Fragment(accesses.fragment.layout, list(sums))]
