"""Evaluates a verified problem-level function in NumPy. This defines what each op means.

Operands are scaled and the product is summed in float64. Every other op rounds once, to its result
type.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real

import numpy as np
from mlir import ir

from gemmc.dialect.casts import Array, as_float, convert, narrow
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value
from gemmc.dialect.elementwise import RULES
from gemmc.dialect.extents import extents_of
from gemmc.dialect.indexing import body_of, product_of
from gemmc.dialect.operands import operand_chains, operand_dtype
from gemmc.dialect.problem_ops import Broadcast, Convert, Iota, Matmul, Scale, Transpose
from gemmc.dialect.product_rules import multiply, scale, unpack
from gemmc.dialect.shapes import signature_of
from gemmc.dialect.workload import K
from gemmc.runtime.description import Parameter
from gemmc.runtime.dtypes import DTYPES, DType
from gemmc.runtime.errors import Error
from gemmc.runtime.expressions import Expressions, names_in


def evaluate(
    function: ir.OpView,
    arguments: Sequence[Array | float],
    *,
    wide: bool = False,
    product_error: float = 0,
) -> list[Array]:
    """The function's results, as new dense arrays.

    A packed argument is the array of bytes that a kernel takes.

    With `wide`, every float stays a float64, the results too: a reference to measure error by.
    `product_error` makes the product wrong by that share, to show what becomes of such an error.
    """
    body = body_of(function)
    ops, returned = _live_ops(body)
    readers = Counter([*returned, *(operand for op in ops for operand in op.operands)])
    with np.errstate(all="ignore"):
        arrays = _read_arguments(signature_of(function).arguments, arguments)
        values = dict(zip(body.arguments, arrays, strict=True))
        values |= _unpacked_operands(function, values)
        for op in ops:
            computed = _apply(op, [values[operand] for operand in op.operands], product_error)
            for result, array in zip(op.results, computed, strict=True):
                values[result] = _round(array, op, dtype_of_value(result), wide)
            # Each value may be as large as the result, so none is kept past its last reader.
            for operand in op.operands:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]
    return [np.array(values[value], order="C") for value in returned]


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


def _apply(op: ir.OpView, operands: list[Array], product_error: float) -> tuple[Array, ...]:
    match op:
        case Matmul():
            lhs, rhs = operands
            result = multiply(lhs, rhs, op.op, dtype_of_value(op.result), product_error)
        case Scale():
            result = scale(op.block, *operands)
        case Transpose():
            result = operands[0].swapaxes(-1, -2)
        case Broadcast():
            result = _spread(operands[0], op.dims, operands[1].shape)
        case Iota():
            shape = operands[0].shape
            result = _spread(np.arange(shape[op.axis], dtype=np.int32), (op.axis,), shape)
        case Convert():
            result = convert(operands[0], dtype_of_value(op.result))
        case _:
            result = RULES[op.operation.name](op, *operands)
    return result if isinstance(result, tuple) else (result,)


def _spread(source: Array, dims: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    aligned = [size if dim in dims else 1 for dim, size in enumerate(shape)]
    return np.broadcast_to(source.reshape(aligned), shape)


def _round(array: Array, op: ir.OpView, dtype: DType, wide: bool) -> Array:
    # A scalar is kept as one element: NumPy promotes types differently at rank 0.
    array = np.atleast_1d(array)
    if wide and dtype.kind == "float":
        return as_float(array)
    return array if isinstance(op, Scale | Transpose) else narrow(array, dtype)


def _unpacked_operands(function: ir.OpView, values: dict[Value, Array]) -> dict[Value, Array]:
    """K is what a type or an operand that is not packed says, else all that the bytes hold."""
    product = product_of(function)
    assert product is not None, "only a problem-level function can be evaluated"
    dims = {chain.argument.value: chain.argument.axes.index(K) for chain in operand_chains(product)}
    dtypes = {value: DTYPES[operand_dtype(value)] for value in dims}
    if not any(dtype.packed for dtype in dtypes.values()):
        return {}
    extents = extents_of(function)
    held = min(values[value].shape[dim] * dtypes[value].per_byte for value, dim in dims.items())
    depth = extents.static.get(extents.of_axis[K], held)
    return {
        value: unpack(values[value], dtypes[value], dim, depth)
        for value, dim in dims.items()
        if dtypes[value].packed
    }


def _read_arguments(parameters: Sequence[Parameter], arguments: Sequence[object]) -> list[Array]:
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise Error(
            f"the function takes {len(parameters)} arguments ({names}); got {len(arguments)}"
        )
    arrays = [
        _read_scalar(parameter, given)
        if parameter.shape is None
        else _read_tensor(parameter, given)
        for parameter, given in zip(parameters, arguments, strict=True)
    ]
    _check_shapes(
        [
            (parameter.name, parameter.shape, array.shape)
            for parameter, array in zip(parameters, arrays, strict=True)
            if parameter.shape is not None
        ]
    )
    return [np.atleast_1d(array) for array in arrays]


def _read_scalar(parameter: Parameter, given: object) -> Array:
    dtype = DTYPES[parameter.dtype]
    number = (
        given.item() if isinstance(given, np.ndarray | np.generic) and not given.ndim else given
    )
    if dtype.kind == "float":
        if not isinstance(number, Real):
            raise Error(f"{parameter.name} must be a number; got {type(given).__name__}")
        return narrow(np.array([float(number)]), dtype)
    low, high = (0, 1) if dtype.kind == "bool" else _range_of(dtype)
    if not isinstance(number, Integral) or not low <= int(number) <= high:
        found = number if isinstance(number, Real) else type(given).__name__
        raise Error(f"{parameter.name} must be an integer from {low} to {high}; got {found}")
    return np.array([number], dtype.numpy)


def _range_of(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype.numpy)
    return limits.min, limits.max


def _read_tensor(parameter: Parameter, given: object) -> Array:
    wanted = DTYPES[parameter.dtype].numpy
    if not isinstance(given, np.ndarray | np.generic):
        raise Error(f"{parameter.name} must be a NumPy array; got {type(given).__name__}")
    is_mask = given.dtype == np.bool_ and wanted == np.int8
    if given.dtype != wanted and not is_mask:
        raise Error(f"{parameter.name} must hold {wanted}; got {given.dtype}")
    return np.asarray(given, wanted)


def _check_shapes(tensors: list[tuple[str, tuple[str, ...], tuple[int, ...]]]) -> None:
    """Takes each tensor's name, extents and shape. The first to bear an extent decides it."""

    def mismatch(name: str, extents: tuple[str, ...], shape: tuple[int, ...]) -> str:
        return f"{name} has shape {shape}; it must be ({', '.join(extents)})"

    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, extents, shape in tensors:
        if len(shape) != len(extents):
            raise Error(mismatch(name, extents, shape))
        for extent, size in zip(extents, shape, strict=True):
            if extent.isidentifier() and extent not in sizes:
                sizes[extent], sources[extent] = size, name
    for name, extents, shape in tensors:
        wanted = Expressions(extents, sizes)(sizes)
        for extent, size, needed in zip(extents, shape, wanted, strict=True):
            if size != needed:
                named = [word for word in names_in(extent) if word in sizes]
                reasons = "".join(f", and {sources[n]} makes {n} {sizes[n]}" for n in named)
                raise Error(mismatch(name, extents, shape) + reasons)
