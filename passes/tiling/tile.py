from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from mlir import ir
from mlir.dialects import gpu

from gemmc.dialect.analysis.axes import Use, body_of, product_of
from gemmc.dialect.analysis.extents import granularity
from gemmc.dialect.analysis.operand_chains import OperandChain
from gemmc.dialect.analysis.signature import alignments, hinted_sizes, requirements, signature_of
from gemmc.dialect.analysis.to_workload import describe, static_depth
from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir.attributes import write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.function_attrs import GUARD, PLAN, SIGNATURE, SWAPPED, config_of, target_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.records import to_record
from gemmc.dialect.ir.types import global_type, is_tile
from gemmc.dialect.ops.mma import CountBits
from gemmc.dialect.ops.problem_groups import GroupedMatmul
from gemmc.dialect.ops.tile import Extent, ForEachTile
from gemmc.dialect.plan.workload import BATCH, K, M, N
from gemmc.passes.planning import best_candidate
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling.gates import GateTiler, viewed
from gemmc.passes.tiling.groups import Groups, list_along_k
from gemmc.passes.tiling.operand import Operand
from gemmc.passes.tiling.product import ProductTiler
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import erase_unused
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption
from gemmc.runtime.weights import INTERLEAVED_RUN


@dataclass(frozen=True)
class Tile(Pass):
    """Turns the problem into a sequential kernel with a loop over tiles and a loop over K.

    Before:  return relu(matmul(scale(x, s), transpose(w)))
    After:   for_each_tile (batch, row, column):
               acc = for step: acc + mma(load x[row, k], load w[column, k]) * load s[row, k / 128]
               store relu(acc), result[row, column]

    Results become trailing arguments, and packed arguments become bytes. Transposes and broadcasts
    disappear into the `dims` of the loads and stores. `planning.recipe` says what each operand's
    chain holds, and where each scale goes. A gate is one more accumulator of the mainloop, and
    groups change where a tile lies, or which steps it takes.

    It writes the config's `gemm.plan` for the later passes, and marks the scales to be staged.
    """

    name = "gemm-tile"

    def run_on_function(self, function: ir.OpView) -> None:
        product = product_of(function)
        if product is None:
            return
        # The analyses read the arguments' types, so they all run before those change.
        plan, aligns, depth = _checked_plan(function), alignments(function), static_depth(function)
        write(function, PLAN, asdict(plan.kernel_plan))
        write(function, SIGNATURE, to_record(signature_of(function)))
        gates, batched = GateTiler(function), _batched_argument(function)
        if guard := (*requirements(function), *_whole_runs(gates.chains)):
            write(function, GUARD, to_record(guard))
        ends = product.ends if isinstance(product, GroupedMatmul) else None
        block, grouped_axis = body_of(function), plan.workload.tiles.grouped_axis
        *ops, terminator = block
        destinations = _turn_into_memory(function, gates.chains, gates.results)

        # Work on scalars stays where it is.
        values = [*block.arguments, *(result for op in ops for result in op.results)]
        scalars = {v: v for v in values if not isinstance(v.type, ir.ShapedType)}
        with ir.InsertionPoint(terminator):
            k = _depth(gates.chains, plan.deepest_k) if depth is None else Int(depth)
            along_k = list_along_k(ends, gates.chains) if ends and grouped_axis == K else None
            operands = [_operands(gates, side, plan, k, scalars, along_k) for side in (0, 1)]
            first = [side[0] for side in operands]
            extents = _extents(first, [*batched, *destinations])
            groups = Groups(plan, extents, first, ends, along_k)
            bounds = [groups.bounds[axis] for axis in (BATCH, M, N)]
            tiles = ForEachTile.emit(bounds, tile=plan.footprint)
            ir.Operation.create("func.return")
        with ir.InsertionPoint(body := tiles.regions[0].blocks.append(i32(), i32(), i32())):
            place, shape = groups.place(*body.arguments), plan.accumulator_shape
            for (down, across), sums in ProductTiler(plan, operands, place).emit().items():
                band = place.moved(M, down, shape[ROW]).moved(N, across, shape[COLUMN])
                gates.finish(sums, band, extents, shape, scalars, destinations)
            gpu.YieldOp([])

        for op in [terminator, *(op for op in reversed(ops) if op.results[0] not in scalars)]:
            op.erase()
        erase_unused(function)
        _declare_arguments(function, aligns)


def _checked_plan(function: ir.OpView) -> Candidate:
    config = config_of(function)
    if config.swap_ab and SWAPPED not in function.attributes:
        raise Error("the config has swap_ab = true; run gemm-swap-operands first")
    sizes, target = hinted_sizes(function), target_of(function)
    plan = best_candidate(describe(function), sizes, target, config.to_dict())
    if (limit := plan.recipe.deepest_k) and sizes.k > limit:
        raise Error(f"{config.atom} sums in i32, which can wrap above K = {limit}; K is {sizes.k}")
    if (limit := plan.deepest_k) and sizes.k > limit:
        raise Error(f"stream-K takes K up to {limit}; K is {sizes.k}")
    return plan


def _whole_runs(chains: list[OperandChain]) -> Iterator[Assumption]:
    for argument, axes in (chain.argument for chain in chains if chain.interleaved):
        name = f"arg{ir.BlockArgument(argument).arg_number}"
        yield Assumption(
            f"{name}_size{axes.index(K)} % {INTERLEAVED_RUN // 2} == 0",
            f"{{{name}}} holds whole runs of {INTERLEAVED_RUN} interleaved values",
        )


def _turn_into_memory(
    function: ir.OpView, chains: list[OperandChain], results: list[Use]
) -> list[Use]:
    """Retypes the tensor arguments, and gives the arguments that it adds for the results."""
    block = body_of(function)
    for (argument, axes), dtype in ((chain.argument, DTYPES[chain.dtype]) for chain in chains):
        if dtype.packed and is_tile(argument):
            shape = list(shape_of(argument))
            if shape[dim := axes.index(K)] > 0:
                shape[dim] = -(-shape[dim] // dtype.per_byte)
            argument.set_type(global_type(shape, integer_type(8)))
    for argument in filter(is_tile, block.arguments):
        argument.set_type(global_type(shape_of(argument), element_of(argument)))
    types = (global_type(shape_of(use.value), element_of(use.value)) for use in results)
    return [
        Use(block.add_argument(type_, function.location), use.axes)
        for type_, use in zip(types, results, strict=True)
    ]


def _extent(use: Use, axis: str, **attributes: int | None) -> Int:
    return Int(Extent.emit([use.value], [i32()], dim=use.axes.index(axis), **attributes).result)


def _batched_argument(function: ir.OpView) -> list[Use]:
    """Some argument that tells the extent of the batch, if one does."""
    uses = granularity(function).items()
    arguments = ((use, blocks) for use, blocks in uses if isinstance(use.value.owner, ir.Block))
    return [use for use, blocks in arguments if (use.axes[:1], blocks[:1]) == ((BATCH,), (1,))][:1]


def _extents(operands: list[Operand], others: list[Use]) -> dict[str, Value]:
    """A result may be smaller than the product, but it alone may have the batch."""
    uses = [*(operand.chain.argument for operand in operands), *others]
    sizes = {a: next((_extent(u, a) for u in uses if a in u.axes), Int(1)) for a in (BATCH, M, N)}
    return {axis: size.value for axis, size in sizes.items()}


def _operands(
    gates: GateTiler,
    side: int,
    plan: Candidate,
    depth: Int,
    scalars: Mapping[Value, Value],
    groups_along_k: Value | None,
) -> list[Operand]:
    axis, tail_bits = (M, N)[side], plan.workload.product.tail_bits
    wholes = {chain.argument: chain for chain, _ in gates.gates_on(side) if plan.recipe.counts_bits}
    counts = {use: _count_bits(chain, tail_bits, groups_along_k) for use, chain in wholes.items()}
    return [
        Operand(
            side,
            viewed(chain, view, axis),
            plan.recipe.paths[side],
            plan.accumulator_shape[side],
            depth,
            tail_bits,
            scalars,
            view(counts[chain.argument]) if counts else None,
            plan.workload.tiles.unaligned_axis == axis,
            [load for load in plan.staged_scales if load.side == side],
        )
        for chain, view in gates.gates_on(side)
    ]


def _depth(chains: list[OperandChain], limit: int | None) -> Int:
    """The operand with the fewest elements to a byte knows K best."""
    chain = min(chains, key=lambda chain: DTYPES[chain.dtype].per_byte)
    count = DTYPES[chain.dtype].per_byte
    return _extent(chain.argument, K, per_element=count if count > 1 else None, limit=limit)


def _count_bits(chain: OperandChain, tail_bits: int, groups: Value | None) -> Use:
    source, axes = chain.argument
    sizes = {BATCH: ir.ShapedType.get_dynamic_size()} if groups else {}
    sizes |= {axis: size for axis, size in zip(axes, shape_of(source), strict=True) if axis != K}
    counts = CountBits.emit(
        [source, groups] if groups else [source],
        [global_type(list(sizes.values()), i32())],
        dim=axes.index(K),
        tail_bits=tail_bits or None,
    )
    return Use(counts.result, tuple(sizes))


def _declare_arguments(function: ir.OpView, aligns: list[int]) -> None:
    types: list[Any] = [argument.type for argument in body_of(function).arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    write(function, "arg_attrs", [{"gemm.align": align} if align else {} for align in aligns])
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]
