from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.hardware.copy_kinds import pipeline_bytes
from gemmc.dialect.hardware.layouts import ROW, TensorLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.function_attrs import plan_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.scf_builder import find_all, terminator_of, users_of
from gemmc.dialect.ir.types import shared_layout, stages_type, tile_shape, tile_type
from gemmc.dialect.ops.mma import Mma, Scaled
from gemmc.dialect.ops.pipeline import (
    MBARRIERS,
    Acquire,
    Commit,
    Pipeline,
    Release,
    Wait,
    pipeline_behind,
)
from gemmc.dialect.ops.tensor_memory import (
    MmaInto,
    TensorAlloc,
    TensorBuffer,
    TensorCopy,
    TensorFree,
    TensorLoad,
    allocation_for,
)
from gemmc.dialect.plan.kernel_plan import SUMS, TENSOR_ADDRESS
from gemmc.passes.layout.shared_memory import allocate
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.kernel_queries import tile_loop_of
from gemmc.passes.utils.rewriting import carry_more, carry_nothing, erase_unused


class StageSums(MainloopPass):
    """Routes the sums of an MMA that keeps them in tensor memory through a pipeline of their own.

    Before:  acc = for k: mma(a, b, acc)
             epilogue(acc)
    After:   acquire t; for k: mma_into sums[t] (a, b, adds = k > 0); commit t
             wait t; acc = tensor_load sums[t]; release t
             epilogue(acc)

    The index `t` counts the work tiles. In a loop that promotes, each partial sum takes that way
    instead, within its k-tile. Block scales are copied to tensor memory ahead of their MMA.
    """

    name = "gemm-stage-sums"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        mmas, waits = find_all(mainloop, Mma), find_all(mainloop, Wait)
        if not (mmas and waits and mmas[0].instruction.uses_tensor_memory):
            return
        operands, k_index = pipeline_behind(waits[0].pipeline), waits[0].pipeline_index
        chains = [_chain_from(mma) for mma in mmas if not _continues(mma)]
        promotes = not chains[0][0].accumulates
        plan, tile_loop = plan_of(function), tile_loop_of(function)
        sums = [chain[-1].result for chain in (chains[:1] if promotes else chains)]
        layout = TensorLayout(tile_shape(sums[0]), ROW)
        stages = plan.columns(SUMS) // (layout.columns * len(sums))

        with ir.InsertionPoint(tile_loop):
            (slot,) = allocate(plan, TENSOR_ADDRESS, [ir.MemRefType.get([1, 1, 4], i32())])
            memory = _Memory(slot, sum(plan.tensor.values()), mmas[0].instruction.ctas)
            buffers = [memory.buffer(stages, total, layout) for total in sums]
            offset, types = (
                operands.offset + pipeline_bytes(operands.stages),
                [operands.result.type],
            )
            pipeline = Pipeline.emit([], types, stages=stages, sync=MBARRIERS, offset=offset).result
            _copy_scales(mainloop, memory, operands.stages, k_index)
        with ir.InsertionPoint.after(tile_loop):
            TensorFree.emit([memory.address])
        if promotes:
            _stage_partial_sums(chains, pipeline, buffers[0], Int(k_index))
        else:
            _stage_totals(chains, pipeline, buffers, mainloop, tile_loop)
        erase_unused(function)


class _Memory:
    """A kernel's tensor memory, which its buffers take one after another."""

    def __init__(self, slot: Value, columns: int, ctas: int) -> None:
        size, self._used = allocation_for(columns), 0
        self.address = TensorAlloc.emit([slot], [i32()], columns=size, ctas=ctas).result

    def buffer(self, stages: int, tile: Value, layout: TensorLayout) -> Value:
        type_ = stages_type(stages, element_of(tile), layout)
        op = TensorBuffer.emit([self.address], [type_], column=self._used)
        self._used = op.end
        return op.result


def _continues(mma: Mma) -> bool:
    return mma.accumulator is not None and isinstance(mma.accumulator.owner, Mma)


def _chain_from(first: Mma) -> list[Mma]:
    """The MMAs that add to one sum, in their order."""
    following = [op for op in users_of(first.result) if isinstance(op, Mma)]
    return [first, *(_chain_from(following[0]) if following else [])]


def _copy_scales(mainloop: Any, memory: _Memory, stages: int, index: Value) -> None:
    for op in find_all(mainloop, Scaled):
        shape, scales = tile_shape(op.scales), op.scales
        layout = TensorLayout(shape, 1 - shared_layout(scales).contiguous)
        buffer = memory.buffer(stages, scales, layout)
        with ir.InsertionPoint(op):
            type_ = tile_type(shape, element_of(scales), layout)
            op.operands[1] = TensorCopy.emit([buffer, index, scales], [type_]).result


def _multiply_into(stage: list[Value], chain: list[Mma], first_adds: Value) -> None:
    """`stage` is a pipeline, an index and a buffer."""
    for mma in chain:
        with ir.InsertionPoint(mma):
            adds = first_adds if mma == chain[0] else arith.constant(integer_type(1), 1)
            MmaInto.emit([*stage, mma.lhs, mma.rhs, adds], atom=mma.atom, packed=mma.packed)


def _hand_over(place: list[Value], sums: dict[Value, Value], *condition: Value) -> None:
    """Loads each of the `sums` from its buffer. `place` is a pipeline and an index."""
    Commit.emit(place)
    Wait.emit(place)
    for total, buffer in sums.items():
        loaded = TensorLoad.emit([buffer, place[1], *condition], [total.type])
        total.replace_all_uses_with(loaded.result)
    Release.emit(place)


def _stage_partial_sums(
    chains: list[list[Mma]], pipeline: Value, buffer: Value, k_index: Int
) -> None:
    for number, chain in enumerate(chains):
        with ir.InsertionPoint(chain[0]):
            place = [pipeline, (k_index * len(chains) + number).value]
            Acquire.emit(place)
            _multiply_into([*place, buffer], chain, arith.constant(integer_type(1), 0))
        with ir.InsertionPoint.after(chain[-1]):
            _hand_over(place, {chain[-1].result: buffer})


def _stage_totals(
    chains: list[list[Mma]], pipeline: Value, buffers: list[Value], mainloop: Any, tile_loop: Any
) -> None:
    with ir.InsertionPoint(tile_loop):
        tile_loop = carry_more(tile_loop, [Int(0).value])
    place, terminator = [pipeline, tile_loop.inner_iter_args[-1]], terminator_of(tile_loop.body)
    with ir.InsertionPoint(terminator):
        terminator.operands[len(terminator.operands) - 1] = (Int(place[1]) + 1).value
    with ir.InsertionPoint(mainloop):
        Acquire.emit(place)
    with ir.InsertionPoint.at_block_begin(mainloop.body):
        adds = Int(mainloop.induction_variable) > Int(mainloop.lowerBound)
    totals, yielded = {}, list(terminator_of(mainloop.body).operands)
    for chain, buffer in zip(chains, buffers, strict=True):
        _multiply_into([*place, buffer], chain, adds)
        totals[mainloop.results[yielded.index(chain[-1].result)]] = buffer
    with ir.InsertionPoint.after(mainloop):
        # Without a k-tile, nothing has written the stage.
        _hand_over(place, totals, Int(mainloop.lowerBound) < Int(mainloop.upperBound))
    carry_nothing(mainloop)
