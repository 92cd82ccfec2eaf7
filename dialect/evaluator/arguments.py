"""Checks what the evaluator is given against a function's signature."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real

import numpy as np

from gemmc.dialect.analysis.extents import Extents
from gemmc.dialect.ir.casts import Array, narrow
from gemmc.dialect.rules.signature import Division
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Parameter
from gemmc.runtime.format.expressions import Expressions, names_in


def read_arguments(
    parameters: Sequence[Parameter],
    arguments: Sequence[object],
    any_type: Collection[int],
    extents: Extents,
) -> list[Array]:
    """The arrays at the positions in `any_type` are checked only for their shapes."""
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise Error(
            f"the function takes {len(parameters)} arguments ({names}); got {len(arguments)}"
        )
    arrays = [
        _read_scalar(parameter, given)
        if parameter.shape is None
        else (np.asarray(given) if at in any_type else _read_tensor(parameter, given))
        for at, (parameter, given) in enumerate(zip(parameters, arguments, strict=True))
    ]
    _check_shapes(
        [
            (parameter.name, parameter.shape, array.shape)
            for parameter, array in zip(parameters, arrays, strict=True)
            if parameter.shape is not None
        ],
        extents.divisions,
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
    low, high = dtype.finite_range
    if not isinstance(number, Integral) or not low <= int(number) <= high:
        found = number if isinstance(number, Real) else type(given).__name__
        raise Error(f"{parameter.name} must be an integer from {low} to {high}; got {found}")
    return np.array([number], dtype.numpy)


def _read_tensor(parameter: Parameter, given: object) -> Array:
    wanted = DTYPES[parameter.dtype].numpy
    if not isinstance(given, np.ndarray | np.generic):
        raise Error(f"{parameter.name} must be a NumPy array; got {type(given).__name__}")
    is_mask = given.dtype == np.bool_ and wanted == np.int8
    if given.dtype != wanted and not is_mask:
        raise Error(f"{parameter.name} must hold {wanted}; got {given.dtype}")
    return np.asarray(given, wanted)


def _check_shapes(
    tensors: list[tuple[str, tuple[str, ...], tuple[int, ...]]], divisions: Iterable[Division]
) -> None:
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
    for division in divisions:
        if not division.holds(size := sizes.get(division.extent, 0)):
            raise Error(division.refusal(size))
    for name, extents, shape in tensors:
        wanted = Expressions(extents, sizes)(sizes)
        for extent, size, needed in zip(extents, shape, wanted, strict=True):
            if size != needed:
                named = [word for word in names_in(extent) if word in sizes]
                reasons = "".join(f", and {sources[n]} makes {n} {sizes[n]}" for n in named)
                raise Error(mismatch(name, extents, shape) + reasons)
