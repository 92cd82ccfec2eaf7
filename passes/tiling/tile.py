from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import (
    ProblemGraph,
    Use,
    body_of,
    product_of,
    sized_by,
    takes_of,
)
from gemmc.dialect.analysis.kernels import require_one_kernel
from gemmc.dialect.analysis.operand_chains import OperandChain, contractions_of
from gemmc.dialect.analysis.signature import alignments, hinted_sizes, requirements, signature_of
from gemmc.dialect.analysis.to_workload import describe, static_depth
from gemmc.dialect.ir.attributes import to_record, write
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.function_attrs import GUARD, PLAN, SIGNATURE, SWAPPED, config_of, target_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.types import global_type, is_tile
from gemmc.dialect.ops.mma import CountBits
from gemmc.dialect.plan.workload import BATCH, K, M, N, operands_on
from gemmc.dialect.rules.axes import Label, axes_of, uses_of
from gemmc.lowering.core.memory import MAX_EXTENT
from gemmc.passes.planning import best_candidate
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling.epilogue import Epilogue
from gemmc.passes.tiling.groups import tile_loop
from gemmc.passes.tiling.index_maps import Tensor
from gemmc.passes.tiling.operand import OperandExpression, least_packed
from gemmc.passes.tiling.product import ProductTiler
from gemmc.passes.tiling.work_tile import Extents, TileLoop
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import erase_unused
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption
from gemmc.runtime.weights import INTERLEAVED_RUN


class Tile(Pass):
    """Turns the problem into a sequential kernel with a loop over tiles and a mainloop.

    Before:  return relu(matmul(scale(x, s), transpose(w)))
    After:   for_each_tile (batch, row, column):
               acc = for k: acc + mma(load x[row, k], load w[column, k]) * load s[row, k / 128]
               store relu(acc), result[row, column]

    Results become trailing arguments, and packed arguments become bytes. Transposes and broadcasts
    disappear into the `dims` of the loads and stores, and a take becomes a view. `planning.recipe`
    says what each operand's chain holds, and where each scale goes. The mainloop has an accumulator
    for each contraction, and groups change where a work tile lies, or which k-tiles it takes. The
    k-tiles of appended arrays follow the first array's, so only a load's source differs for them.

    It writes the config's `gemm.plan` for the later passes, and marks the scales to be staged.
    """

    name = "gemm-tile"

    def run_on_function(self, function: ir.OpView) -> None:
        product = product_of(function)
        if product is None:
            return
        # The analyses read the arguments' types, so they all run before those change.
        require_one_kernel(function)
        candidate = _checked_candidate(function)
        aligns, depth = alignments(function), static_depth(function)
        write(function, PLAN, candidate.kernel_plan.to_dict())
        write(function, SIGNATURE, to_record(signature_of(function)))
        contractions = contractions_of(function)
        chains = [chain for each in contractions for chain in (each.lhs, each.rhs)]
        epilogue = Epilogue(function)
        batched = batched_argument(function, epilogue.results)
        if guard := (*requirements(function), *_whole_runs(chains)):
            write(function, GUARD, to_record(guard))
        *ops, terminator = body_of(function)
        destinations = turn_into_memory(function, chains, epilogue.results)

        with ir.InsertionPoint(terminator):
            *starts, k = _ends_along_k(chains, candidate, depth)
            loop = tile_loop(candidate, product, chains, k)
            operands = [_operands(operands_on(side, contractions), loop, starts) for side in (0, 1)]
            tensors = [operands[0][0].source, operands[1][0].source, *batched, *destinations]
            with loop.emit(_extents(tensors)) as work:
                height, width = candidate.accumulator_shape
                for (down, across), sums in ProductTiler(candidate, operands, work).emit().items():
                    at = work.moved(M, down, height).moved(N, across, width)
                    epilogue.emit(sums, at, destinations)
        finish_tiling(function, [*ops, terminator], aligns)


def _checked_candidate(function: ir.OpView) -> Candidate:
    config = config_of(function)
    if config.swap_ab and SWAPPED not in function.attributes:
        raise Error("the config has swap_ab = true; run gemm-swap-operands first")
    sizes, target = hinted_sizes(function), target_of(function)
    candidate = best_candidate(describe(function), sizes, target, config.to_dict())
    if (limit := candidate.recipe.deepest_k) and sizes.k > limit:
        raise Error(f"{config.atom} sums in i32, which can wrap above K = {limit}; K is {sizes.k}")
    if (limit := candidate.deepest_k) and sizes.k > limit:
        raise Error(f"stream-K takes K up to {limit}; K is {sizes.k}")
    return candidate


def _whole_runs(chains: list[OperandChain]) -> Iterator[Assumption]:
    for operand, axes in (chain.argument for chain in chains if chain.interleaved):
        argument, dim = sized_by(operand, axes.index(K))
        name = f"arg{ir.BlockArgument(argument).arg_number}"
        yield Assumption(
            f"{name}_size{dim} % {INTERLEAVED_RUN // 2} == 0",
            f"{{{name}}} holds whole runs of {INTERLEAVED_RUN} interleaved values",
        )


def turn_into_memory(
    function: ir.OpView, chains: list[OperandChain], results: list[Use]
) -> list[Tensor]:
    """Retypes the tensor arguments and their takes, and gives the results' new arguments."""
    block = body_of(function)
    for (operand, axes), dtype in ((chain.argument, DTYPES[chain.dtype]) for chain in chains):
        for value, dim in ((operand, axes.index(K)), sized_by(operand, axes.index(K))):
            if dtype.packed and is_tile(value):
                shape = list(shape_of(value))
                if shape[dim] > 0:
                    shape[dim] = -(-shape[dim] // dtype.per_byte)
                value.set_type(global_type(shape, integer_type(8)))
    takes = (op for op in takes_of(function) if {*op.operands} <= {*block.arguments})
    for value in filter(is_tile, [*block.arguments, *(op.result for op in takes)]):
        value.set_type(global_type(shape_of(value), element_of(value)))
    types = (global_type(shape_of(use.value), element_of(use.value)) for use in results)
    return [
        Tensor(block.add_argument(type_, function.location), use.axes)
        for type_, use in zip(types, results, strict=True)
    ]


def batched_argument(function: ir.OpView, results: list[Use]) -> list[Tensor]:
    """Some argument that tells the extent of those results' batch, if one does."""
    graph = ProblemGraph(body_of(function))
    uses = uses_of(graph.nodes, [graph.numbers[use.value] for use in results], graph.known)
    batched = (
        Use(graph.values[number], axes_of(labels))
        for number, labels in uses
        if labels[:1] == (Label(BATCH),)
    )
    return [Tensor(*use) for use in batched if isinstance(use.value.owner, ir.Block)][:1]


def _extents(tensors: list[Tensor]) -> Extents:
    """Each axis's extent, from the first tensor that has it: a result may be smaller."""
    return {a: next((t.extent(a) for t in tensors if a in t.axes), Int(1)) for a in (BATCH, M, N)}


def _ends_along_k(chains: list[OperandChain], candidate: Candidate, depth: int | None) -> list[Int]:
    """Where each piece of the operands ends. Each but the last is padded to whole k-tiles."""
    source, count = least_packed(chains)
    limit, step = candidate.deepest_k, candidate.config.tile[2]
    tails = [Tensor(tail, chains[0].argument.axes) for tail in chains[0].appended]
    tails = [] if chains[0].ends else tails
    if tails:
        limit = (limit or MAX_EXTENT) // (1 + len(tails)) // step * step
    is_known = depth is not None and not tails
    ends = [Int(depth or 0) if is_known else source.extent(K, per_element=count, limit=limit)]
    for tail in tails:
        ends[-1] = ends[-1].ceildiv(step) * step
        ends.append(ends[-1] + tail.extent(K, limit=limit))
    return ends


def _operands(
    chains: list[OperandChain], loop: TileLoop, starts: list[Int]
) -> list[OperandExpression]:
    counted = dict.fromkeys(chain.argument for chain in chains if loop.candidate.recipe.counts_bits)
    counts = {operand: _count_bits(operand, loop) for operand in counted}
    operands = [OperandExpression(loop, x, i, counts.get(x.argument)) for i, x in enumerate(chains)]
    for part, (chain, operand) in enumerate(zip(chains, operands, strict=True)):
        tails = (Tensor(tail, chain.argument.axes) for tail in chain.appended)
        axis = (M, N)[operand.side]
        parts = [tail.part(axis, part, chain.parts) for tail in tails]
        if chain.ends:
            operand.source = operand.source.followed_by(parts, [*map(Int, chain.ends[:-1])], axis)
        else:
            operand.source = operand.source.followed_by(parts, starts, K)
    return operands


def _count_bits(operand: Use, loop: TileLoop) -> Tensor:
    (source, axes), k_ranges = operand, loop.k_ranges
    sizes = {BATCH: ir.ShapedType.get_dynamic_size()} if k_ranges else {}
    sizes |= {axis: size for axis, size in zip(axes, shape_of(source), strict=True) if axis != K}
    counts = CountBits.emit(
        [source, k_ranges] if k_ranges else [source],
        [global_type(list(sizes.values()), i32())],
        dim=axes.index(K),
        tail_bits=loop.candidate.workload.product.tail_bits or None,
    )
    return Tensor(counts.result, tuple(sizes))


def finish_tiling(function: ir.OpView, problem: list[Any], aligns: list[int]) -> None:
    """Takes out the ops of the `problem`, but for scalars and views, and declares the arguments."""
    *ops, terminator = problem
    ir.Operation.create("func.return", ip=ir.InsertionPoint(terminator))
    for op in [terminator, *reversed([op for op in ops if is_tile(op.results[0])])]:
        op.erase()
    erase_unused(function)
    types: list[Any] = [argument.type for argument in body_of(function).arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    write(function, "arg_attrs", [{"gemm.align": align} if align else {} for align in aligns])
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]
