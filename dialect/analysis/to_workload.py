"""Reduces a problem-level function to the `Workload` that the selection passes read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import (
    Range,
    Use,
    argument_behind,
    body_of,
    crop_of,
    dependent_axes,
    granularity,
    is_loaded,
    is_reduced_over_batch,
    operand_uses,
    products_of,
    result_uses,
    sweep_of,
    swept_argument,
    uses_in_order,
)
from gemmc.dialect.analysis.extents import extents_of
from gemmc.dialect.analysis.group_windows import work_tiles_of
from gemmc.dialect.analysis.operand_chains import (
    OperandChain,
    Scaling,
    centred_digits,
    contractions_of,
)
from gemmc.dialect.analysis.signature import alignments
from gemmc.dialect.analysis.symmetry import symmetry_of
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.function_attrs import SWAPPED
from gemmc.dialect.ops.problem import Broadcast, Matmul, PerGroup, Reduce, Slice, Take, Transpose
from gemmc.dialect.ops.problem_heads import Crop, Exchange
from gemmc.dialect.plan.workload import (
    BATCH,
    FULL,
    WHOLE,
    Access,
    Blocking,
    Contraction,
    K,
    M,
    N,
    Product,
    Reshape,
    Workload,
    operands_on,
)
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES

# Instructions per element, where it is more than one.
_COSTS = {"arith.divf": 4, "arith.remf": 20, "arith.divsi": 20, "arith.remsi": 20, "math.exp2": 3}
_MATH_COST = 10
_RESHAPE_KINDS = {Slice: "slice", Reduce: "reduce", Broadcast: "spread"}


def describe(function: ir.OpView) -> Workload:
    """Gives the workload in the caller's orientation, also after the operands have been swapped.

    A sweep's has no contraction, and its first input is the array that it runs over.
    """
    arguments = list(body_of(function).arguments)
    aligns, blocks = alignments(function), granularity(function)
    results = result_uses(function)
    shares = _shares(results)

    def align_of(loaded: Use) -> int:
        return aligns[arguments.index(argument_behind(loaded.value))]

    def access(use: Use, align: int) -> Access:
        dtype = dtype_of_value(use.value).name
        kinds: dict[str, Any] = {"gathered": _is_gathered(use), "share": shares[use]}
        return Access(dtype, use.axes, align, blocks=blocks[use], **kinds)

    def run_of(factor: Use | None, outer: int) -> int:
        if factor is None or not factor.axes:
            return 0
        if outer != 1 or factor.axes[-1] not in (M, N):
            return 1
        return align_of(factor) // dtype_of_value(factor.value).bytes

    def depth_run_of(scales: Use, outer: int) -> int:
        if outer != 1 or scales.axes[-2:] not in ((M, K), (N, K)):
            return 0
        return align_of(scales) // dtype_of_value(scales.value).bytes

    def blocking_of(scaling: Scaling, *alike: Scaling) -> Blocking:
        outer = scaling.block.get(M) or scaling.block[N]
        return Blocking(
            *(dtype_of_value(scaling.scales.value).name, outer, scaling.block[K]),
            has_zeros=scaling.zeros is not None,
            scales_run=min(run_of(each.scales, outer) for each in (scaling, *alike)),
            zeros_run=min(run_of(each.zeros, outer) for each in (scaling, *alike)),
            zeros_dtype=dtype_of_value((scaling.zeros or scaling.scales).value).name,
            depth_run=min(depth_run_of(each.scales, outer) for each in (scaling, *alike)),
            swizzled=scaling.swizzled,
        )

    def operand_access(alike: list[OperandChain]) -> Access:
        """One kind of copy serves all the operands on a side, so the least aligned decides."""
        arrays = (x for each in alike for x in (each.argument, each.metadata) if x)
        tails = (aligns[arguments.index(tail)] for each in alike for tail in each.appended)
        align = min([*map(align_of, arrays), *tails])
        chain, scalings = alike[0], tuple(map(blocking_of, *(each.scalings for each in alike)))
        if chain.is_ragged:
            # No part need start on a brick either.
            scalings = tuple(replace(x, outer=min(x.outer, 1), swizzled=False) for x in scalings)
        axes, traits = chain.argument.axes, (chain.interleaved, chain.parts)
        kinds = _is_gathered(chain.argument), chain.metadata is not None
        digits = list(map(centred_digits, alike))
        most = max(filter(None, digits)) if all(digits) else None
        return Access(chain.dtype, axes, align, scalings, (), *traits, *kinds, most)

    epilogue = [use for use in uses_in_order(results) if use.axes and K not in use.axes]
    loaded = [use for use in epilogue if is_loaded(use.value)]
    if sweep := sweep_of(function):
        loaded = list(dict.fromkeys([swept_argument(sweep), *loaded]))
    inputs = tuple(access(use, align_of(use)) for use in loaded)
    outputs = tuple(access(use, aligns[len(arguments) + i]) for i, use in enumerate(results))
    cost = math.ceil(sum(_cost(use) * _density(use, blocks) * shares[use] for use in epilogue))
    reshapes = (*_reshapes(function, blocks), *dict.fromkeys(_head_windows(epilogue)))
    if sweep:
        return Workload((), inputs, outputs, cost, reshapes=reshapes)

    product, contractions = products_of(function)[0], contractions_of(function)
    chains = contractions[0].lhs, contractions[0].rhs
    lhs, rhs = (operand_access(operands_on(side, contractions)) for side in (0, 1))
    late_scales = [
        Access(blocking.dtype, (axis,))
        for operand, axis in ((lhs, M), (rhs, N))
        for blocking in operand.scalings
        if (blocking.outer, blocking.depth) == (1, WHOLE)
    ]
    workload = Workload(
        tuple(Contraction(lhs, rhs, each.accumulator) for each in contractions),
        (*late_scales, *inputs),
        outputs,
        len(late_scales) + cost,
        Product(
            dtype_of_value(product.result).name,
            product.op,
            product.acc,
            FULL if _widens_fp8(product, chains) else product.precision,
            product.fast_accum,
            _tail_bits(function, chains),
            product.exact,
        ),
        (*reshapes, *_pieces(chains)),
        work_tiles_of(function),
        symmetry_of(function),
    )
    return workload.swapped() if read(function, SWAPPED, False) else workload


def static_depth(function: ir.OpView) -> int | None:
    """K, if a type fixes it."""
    extents = extents_of(function)
    return extents.static.get(extents.of_axis[K])


def _is_gathered(use: Use) -> bool:
    return isinstance(use.value.owner, Take)


def _widens_fp8(product: Matmul, chains: tuple[OperandChain, OperandChain]) -> bool:
    """Whether fp8 is widened ahead of a product that an fp8 instruction could otherwise compute."""
    are_narrow = all(x.dtype in FP8_TYPES or DTYPES[x.dtype].bits == 4 for x in chains)
    if product.fast_accum or product.acc == "f16" or not are_narrow:
        return False
    return any(
        chain.dtype in FP8_TYPES and dtype_of_value(x).name != chain.dtype and not chain.scalings
        for x, chain in zip(product.operands, chains, strict=False)
    )


def _tail_bits(function: ir.OpView, chains: tuple[OperandChain, OperandChain]) -> int:
    """An operand that is not packed ends exactly, and its zeros silence the other's tail."""
    bits = max(DTYPES[chain.dtype].bits for chain in chains)
    return (static_depth(function) or 0) * bits % 8


def _shares(results: list[Use]) -> dict[Use, float]:
    """The part of the tiles that compute each value, if the product ends with its last crop."""
    crops = [crop_of(result) for result in results]
    needing: dict[Use, set[Range | None]] = defaultdict(set)
    for result, crop in zip(results, crops, strict=True) if any(crops) else ():
        for use in uses_in_order([result]):
            needing[use].add(crop)
    extent = max((crop.stop for crop in crops if crop), default=1)
    shares = {
        use: min(sum(crop.stop - crop.start if crop else extent for crop in own) / extent, 1)
        for use, own in needing.items()
    }
    return defaultdict(lambda: 1, shares)


def _head_windows(epilogue: list[Use]) -> Iterator[Reshape]:
    for value, axes in epilogue:
        match op := value.owner:
            case Crop() if op.ends[0]:
                kind, dim, size = "crop", op.axis, op.ends[0]
            case Exchange():
                kind, dim, size = "exchange", op.axis, op.window
            case Broadcast() if op.period:
                size = max(op.period)
                kind, dim = "period", op.dims[op.period.index(size)]
            case _:
                continue
        yield Reshape(kind, (1, 1), (size, 1) if axes[dim] == M else (1, size))


def _pieces(chains: tuple[OperandChain, OperandChain]) -> Iterator[Reshape]:
    rows, columns = (math.gcd(*chain.ends) for chain in chains)
    return (Reshape("piece", (1, 1), x) for x in ((rows, 1), (1, columns)) if all(x))


def _cost(use: Use) -> int:
    op = use.value.owner
    if isinstance(op, (ir.Block, Broadcast, Crop, Exchange, PerGroup, Slice, Take, Transpose)):
        return 0
    name = op.operation.name
    return _COSTS.get(name, _MATH_COST if name.startswith("math.") else 1)


def _cover(use: Use, blocks: dict[Use, tuple[int, ...]]) -> tuple[int, int]:
    """How many of the product's rows and columns one element stands for."""
    along = dict(zip(use.axes, blocks[use], strict=True))
    return along.get(M, WHOLE), along.get(N, WHOLE)


def _density(use: Use, blocks: dict[Use, tuple[int, ...]]) -> float:
    """Elements that its op handles for each of the product's."""
    cover = _cover(operand_uses(use)[0] if isinstance(use.value.owner, Reduce) else use, blocks)
    return 0 if WHOLE in cover else 1 / math.prod(cover)


def _reshapes(function: ir.OpView, blocks: dict[Use, tuple[int, ...]]) -> Iterator[Reshape]:
    def has_batch(use: Use) -> bool:
        return use.axes[:1] == (BATCH,) and blocks[use][0] == 1

    dependent = dependent_axes(body_of(function))
    for use in uses_in_order(result_uses(function)):
        op = use.value.owner
        if not isinstance(op, Slice | Reduce | Broadcast) or op.source not in dependent:
            continue
        (source,) = operand_uses(use)
        before, after = _cover(source, blocks), _cover(use, blocks)
        # An unreduced value that gains a batch axis is just computed again for each batch.
        across_batch = has_batch(source) != has_batch(use) and (
            isinstance(op, Reduce) or is_reduced_over_batch(source)
        )
        if before != after or across_batch:
            yield Reshape(_RESHAPE_KINDS[type(op)], before, after, across_batch)
