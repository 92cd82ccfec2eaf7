"""Evaluates a verified problem-level function in NumPy. This defines what each op means.

Operands are scaled and the product is summed in float64. Every other op rounds once, to its result
type.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from mlir import ir

from gemmc.dialect.analysis.axes import body_of, dependent_labels, product_of, products_of, sized_by
from gemmc.dialect.analysis.extents import extents_of
from gemmc.dialect.analysis.group_windows import Lead, leads_of
from gemmc.dialect.analysis.kernels import needs_cutting, outline_kernels
from gemmc.dialect.analysis.operand_chains import is_interleaved, operand_chains, operand_dtype
from gemmc.dialect.analysis.signature import signature_of
from gemmc.dialect.evaluator import gemm_ops
from gemmc.dialect.evaluator.arguments import read_arguments
from gemmc.dialect.evaluator.elementwise import RULES
from gemmc.dialect.evaluator.views import apply_view
from gemmc.dialect.ir.casts import Array, as_float, convert, narrow
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.ir.scf_builder import terminator_of
from gemmc.dialect.ops import problem, problem_heads, problem_views
from gemmc.dialect.plan.workload import WHOLE, K, M, N
from gemmc.dialect.rules.axes import count_blocks
from gemmc.runtime.dtypes import DTYPES, DType, is_signless_scale
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import RANGE, View


def evaluate(
    function: ir.OpView,
    arguments: Sequence[Array | float],
    *,
    wide: bool = False,
    product_error: float = 0,
    sum_error: float = 0,
) -> list[Array]:
    """The function's results, as new dense arrays.

    A packed argument is the array of bytes that a kernel takes.

    With `wide`, every float stays a float64, the results too: a reference to measure error by.
    `product_error` makes the product wrong by that share, to show what becomes of such an error.
    `sum_error` does the same for each sum or mean of floats.
    """
    run = partial(_evaluate_kernel, wide=wide, product_error=product_error, sum_error=sum_error)
    if not needs_cutting(function):
        return run(function, arguments, ())
    parameters = list(body_of(function).arguments)
    if len(arguments) != len(parameters):
        raise Error(f"the function takes {len(parameters)} arguments; got {len(arguments)}")
    values: dict[Value, Array | float] = dict(zip(parameters, arguments, strict=True))

    def known(value: Value) -> Array | float:
        if value not in values and isinstance(op := value.owner, problem_views.ViewOp):
            sources = [np.asarray(known(x)) for x in op.operands]
            if {x.ndim for x in sources} != {rank := len(shape_of(op.operands[0]))}:
                raise Error(f"'{op.OPERATION_NAME}' needs arrays of rank {rank}")
            values[value] = apply_view(op.view, sources)
        return values[value]

    with function.context, function.location:
        scratch = ir.Module.create()
        for kernel, inputs, outputs in outline_kernels(function, scratch):
            computed = [at for at, value in enumerate(inputs) if value not in parameters]
            results = run(kernel, list(map(known, inputs)), computed)
            values.update(zip(outputs, results, strict=True))
    return [np.array(known(value)) for value in terminator_of(body_of(function)).operands]


def _evaluate_kernel(
    function: ir.OpView,
    arguments: Sequence[Array | float],
    handed_on: Collection[int],
    wide: bool,
    product_error: float,
    sum_error: float,
) -> list[Array]:
    """The arguments at the positions in `handed_on` come from earlier kernels, and may be wide."""
    body = body_of(function)
    ops, returned = _live_ops(body)
    readers = Counter([*returned, *(operand for op in ops for operand in op.operands)])
    with np.errstate(all="ignore"):
        parameters = signature_of(function).arguments
        arrays = read_arguments(parameters, arguments, handed_on, extents_of(function))
        values = dict(zip(body.arguments, arrays, strict=True))
        values |= _unpacked_operands(function, values)
        padding = _Padding(function, values)
        for op in ops:
            operands = [values[operand] for operand in op.operands]
            if isinstance(op, problem.Reduce):
                operands = [padding.left_out(op, operands[0])]
            computed = _apply(op, operands, product_error, sum_error)
            if isinstance(op, problem.Slice) and padding.is_sliced_by(op):
                computed = (padding.cleared(op.result, computed[0]),)
            for result, array in zip(op.results, computed, strict=True):
                values[result] = _round(array, op, dtype_of_value(result), wide)
            # Each value may be as large as the result, so none is kept past its last reader.
            for operand in op.operands:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]
    return [padding.cleared(value, values[value]) for value in returned]


class _Padding:
    """The rows past the last group. They count in no reduction, and are zero in every result and in
    every slice of the rows."""

    def __init__(self, function: ir.OpView, arguments: dict[Value, Array]) -> None:
        product = product_of(function)
        # For each value that has such rows: their dimension, and the first of them.
        self._starts: dict[Value, tuple[int, int]] = {}
        if not isinstance(product, problem.GroupedMatmul) or (axis := product.grouped_axis) == K:
            return
        operand, axes = operand_chains(product)[(M, N).index(axis)].argument
        argument, dim = sized_by(operand, axes.index(axis))
        extent = arguments[argument].shape[dim]
        end = int(arguments[product.ends].max(initial=0))
        leads = leads_of(function)
        for value, labels in dependent_labels(body_of(function)).items():
            for dim, label in enumerate(labels):
                if label.axis == axis and not label.is_whole:
                    lead = leads.get(value, Lead())
                    left = end - lead.part * (extent // label.parts) - lead.rows
                    self._starts[value] = dim, count_blocks(max(left, 0), label.block)

    def is_sliced_by(self, op: problem.Slice) -> bool:
        return op.source in self._starts and op.divisors[self._starts[op.source][0]] > 1

    def left_out(self, op: problem.Reduce, source: Array) -> Array:
        if op.source not in self._starts or (block := op.blocks[self._starts[op.source][0]]) == 1:
            return source
        if block == WHOLE:
            return source[self._before(op.source)]
        return self._filled(op.source, source, gemm_ops.identity_of(op.kind, source))

    def cleared(self, value: Value, array: Array) -> Array:
        return self._filled(value, array if shape_of(value) else array.reshape(()))

    def _filled(self, value: Value, array: Array, filler: float = 0) -> Array:
        result = np.zeros(array.shape, array.dtype)
        if filler:
            result[...] = filler
        result[self._before(value)] = array[self._before(value)]
        return result

    def _before(self, value: Value) -> tuple[slice, ...]:
        """Indexes all of a value but its padding."""
        if value not in self._starts:
            return ()
        dim, start = self._starts[value]
        return (*[slice(None)] * dim, slice(start))


def _live_ops(body: ir.Block) -> tuple[list[ir.OpView], list[Value]]:
    """The ops that the returned values need, and those values. No other op's shapes are checked."""
    *ops, terminator = body
    needed = set(terminator.operands)
    live = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            live.append(op)
    return live[::-1], list(terminator.operands)


def _apply(
    op: ir.OpView, operands: list[Array], product_error: float, sum_error: float
) -> tuple[Array, ...]:
    match op:
        case problem.Matmul():
            product = partial(
                gemm_ops.multiply, op=op.op, result=dtype_of_value(op.result), error=product_error
            )
            if isinstance(op, problem.GroupedMatmul):
                result = gemm_ops.multiply_groups(product, op.grouped_axis, *operands)
            else:
                result = product(*operands)
        case problem.PerGroup():
            result = gemm_ops.per_group(operands[0], operands[1], operands[2].shape, op.axis)
        case problem.Slice() if op.is_split:
            result = gemm_ops.take_part(operands[0], op.part, op.parts)
        case problem.Slice():
            result = gemm_ops.take_steps(operands[0], op.offset, op.step)
        case problem.Reduce():
            reduced = gemm_ops.reduce(operands[0], op.kind, op.blocks, sum_error)
            result = reduced.reshape([reduced.shape[dim] for dim in op.kept_dims])
        case problem.Scale():
            source, scales, *zeros = operands
            if is_signless_scale(dtype_of_value(op.scales).name, op.block):
                scales = np.abs(as_float(scales))
            scales = gemm_ops.unswizzle(scales, op.block) if op.swizzled else scales
            result = gemm_ops.scale(op.block, source, scales, *zeros)
        case problem.Decompress():
            result = gemm_ops.decompress(*operands)
        case problem.Sweep():
            result = operands[0]
        case problem.Take():
            result = gemm_ops.take(operands[0], operands[1], op.axis)
        case problem.Append():
            result = np.concatenate(operands, op.axis)
        case problem.Transpose():
            result = operands[0].swapaxes(-1, -2)
        case problem.Broadcast():
            result = gemm_ops.spread(operands[0], op.dims, op.blocks, operands[1].shape, op.period)
        case problem_heads.Exchange():
            indices = np.arange(operands[0].shape[op.axis])
            result = operands[0].take(indices ^ (op.window // 2), op.axis)
        case problem_heads.Crop():
            result = apply_view(View(RANGE, op.axis, op.ends), operands)
        case problem.Iota():
            shape = operands[0].shape
            indices = np.arange(shape[op.axis], dtype=np.int32)
            result = gemm_ops.spread(indices, (op.axis,), (1,), shape)
        case problem.Convert():
            result = convert(operands[0], dtype_of_value(op.result))
        case _:
            result = RULES[op.operation.name](op, *operands)
    return result if isinstance(result, tuple) else (result,)


def _round(array: Array, op: ir.OpView, dtype: DType, wide: bool) -> Array:
    # A scalar is kept as one element: NumPy promotes types differently at rank 0.
    array = np.atleast_1d(array)
    if wide and dtype.kind == "float":
        return as_float(array)
    is_kept = isinstance(op, problem.Scale | problem.Take | problem.Transpose)
    return array if is_kept else narrow(array, dtype)


def _unpacked_operands(function: ir.OpView, values: dict[Value, Array]) -> dict[Value, Array]:
    """K is what a type or an operand that is not packed says, else all that the bytes hold."""
    chains = [chain for product in products_of(function) for chain in operand_chains(product)]
    dims = dict(sized_by(chain.argument.value, chain.argument.axes.index(K)) for chain in chains)
    dtypes = {value: DTYPES[operand_dtype(value)] for value in dims}
    if not any(dtype.packed for dtype in dtypes.values()):
        return {}
    extents = extents_of(function)
    held = min(values[value].shape[dim] * dtypes[value].per_byte for value, dim in dims.items())
    depth = extents.static.get(extents.of_axis[K], held)
    return {
        value: gemm_ops.unpack(values[value], dtypes[value], dim, depth, is_interleaved(value))
        for value, dim in dims.items()
        if dtypes[value].packed
    }
