"""Verifies a problem-level function's arguments, results and `gemm.*` attributes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.analysis.extents import (
    ALIGN,
    PACKED_AXIS,
    SHAPE_HINT,
    location_of,
    parameters_of,
)
from gemmc.dialect.analysis.operand_chains import INTERLEAVED
from gemmc.dialect.hardware.targets import find_target
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError, errors_at
from gemmc.dialect.ir.elements import dtype_of_value, element_type, is_packed, shape_of
from gemmc.dialect.ops.problem import MAX_RANK, RESULT_TYPES, TENSOR_TYPES, VALUE_TYPES
from gemmc.dialect.plan.config import parse_preset
from gemmc.runtime.errors import Error

FLAGS = ("gemm.swapped", "gemm.table", "gemm.persistent", "gemm.ragged_parts")
FUNCTION_ATTRIBUTES = ("gemm.target", "gemm.config", *FLAGS)


def check_signature(function: ir.OpView) -> None:
    with errors_at(function.location):
        _check_function_attributes(function)
    parameters = parameters_of(function)
    count = len(body_of(function).arguments)
    if len(parameters) == count:
        raise LocatedError(function.location, "the function has no result; it needs at least one")
    for position, (value, attributes) in enumerate(parameters):
        is_tensor = isinstance(value.type, ir.ShapedType)
        legal: Sequence[str]
        if position < count:
            location, what = location_of(value, function), f"argument {position}"
            legal = TENSOR_TYPES if is_tensor else VALUE_TYPES
        else:
            location, what, legal = function.location, f"result {position - count}", RESULT_TYPES
        if position >= count and is_tensor and str(element_type(value.type)) == "i1":
            raise LocatedError(
                location,
                f"{what} is a tensor of i1, which means packed bits and is not supported; "
                "a mask of one byte per element is i8",
            )
        check_value_type(location, what, value.type, legal)
        with errors_at(location):
            _check_parameter_attributes(what, value, attributes)


def check_value_type(
    location: ir.Location, what: str, type_: ir.Type, legal: Sequence[str] = VALUE_TYPES
) -> None:
    if isinstance(type_, ir.ShapedType) and not (
        isinstance(type_, ir.RankedTensorType) and type_.rank <= MAX_RANK and type_.encoding is None
    ):
        raise LocatedError(
            location,
            f"{what} has type {type_}; it must be a scalar, "
            f"or a tensor of rank 0 to {MAX_RANK} without an encoding",
        )
    element = str(element_type(type_))
    if element not in legal:
        raise LocatedError(
            location, f"{what} has element type {element}; the types are {', '.join(legal)}"
        )


def _check_names(owner: str, names: Iterable[str], legal: Sequence[str]) -> None:
    for name in names:
        if name.startswith("gemm.") and name not in legal:
            allowed = ", ".join(legal) or "none, as it is a scalar"
            raise Error(f"{owner} cannot have '{name}'; its gemm attributes: {allowed}")


def _check_function_attributes(function: ir.OpView) -> None:
    _check_names("the function", map(str, function.attributes), FUNCTION_ATTRIBUTES)
    if "gemm.target" in function.attributes:
        find_target(read(function, "gemm.target"))
    parse_preset(read(function, "gemm.config"))
    for flag in FLAGS:
        if read(function, flag, True) is not True:
            raise Error(f"'{flag}' is {function.attributes[flag]}; it must be true or absent")


def _check_parameter_attributes(what: str, value: Value, attributes: dict[str, object]) -> None:
    is_tensor = isinstance(value.type, ir.ShapedType)
    legal = (
        (ALIGN, SHAPE_HINT, PACKED_AXIS, INTERLEAVED) if is_packed(value) else (ALIGN, SHAPE_HINT)
    )
    _check_names(what, attributes, legal if is_tensor else ())
    if PACKED_AXIS in attributes:
        _check_packed_axis(what, value, attributes[PACKED_AXIS])
    if INTERLEAVED in attributes and (
        attributes[INTERLEAVED] is not True
        or dtype_of_value(value).name != "u4"
        or PACKED_AXIS in attributes
    ):
        raise Error(f"'{INTERLEAVED}' of {what} must be true, and on ui4 without '{PACKED_AXIS}'")
    if ALIGN in attributes:
        _check_align(what, value, attributes[ALIGN])
    if SHAPE_HINT in attributes:
        _check_shape_hint(what, value, attributes[SHAPE_HINT])


def _check_packed_axis(what: str, value: Value, dim: object) -> None:
    rank = len(shape_of(value))
    if type(dim) is not int or not 0 <= dim < rank:
        raise Error(
            f"'{PACKED_AXIS}' of {what} is {dim}; it must be a dimension, from 0 and below {rank}"
        )


def _check_align(what: str, value: Value, align: object) -> None:
    least = dtype_of_value(value).bytes
    if type(align) is not int or align < least or align.bit_count() != 1:
        raise Error(
            f"'{ALIGN}' of {what} is {align}; it must be a power of two, in bytes, "
            f"and at least the element's {least}"
        )


def _check_shape_hint(what: str, value: Value, hint: object) -> None:
    shape = shape_of(value)
    shown = list(hint) if isinstance(hint, tuple) else hint
    found = f"'{SHAPE_HINT}' of {what} is {shown}"
    if not isinstance(hint, tuple) or len(hint) != len(shape):
        raise Error(f"{found}; it must be an array<i64: ...> of length {len(shape)}")
    if any(size < 0 for size in hint):
        raise Error(f"{found}; a size must be 0 or more")
    if any(0 <= fixed != size for fixed, size in zip(shape, hint, strict=True)):
        raise Error(f"{found}; it must agree with the static sizes of {value.type}")
