"""Names MLIR element types as the runtime's table does."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.runtime.dtypes import ARRAY_TYPES, DTYPES, DType

# An `i1` is a "b1" only as an operand of the product, which its type does not tell.
_BY_SPELLING = {dtype.mlir: dtype for dtype in DTYPES.values() if dtype.name != "b1"}
# The 8-bit floats, by MLIR's names.
NARROW_FLOATS = {dtype.mlir: dtype for dtype in ARRAY_TYPES.values() if dtype.is_narrow_float}


def element_type(type_: ir.Type) -> ir.Type:
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def element_of(value: Value) -> ir.Type:
    return element_type(value.type)


def shape_of(value: Value) -> tuple[int, ...]:
    """Empty for a scalar."""
    return tuple(value.type.shape) if isinstance(value.type, ir.ShapedType) else ()


def dtype_of_value(value: Value) -> DType:
    return _BY_SPELLING[str(element_type(value.type))]


def is_packed(argument: Value) -> bool:
    """Whether an argument is a tensor of several elements to a byte, as one of `i1` is."""
    dtype = dtype_of_value(argument)
    return isinstance(argument.type, ir.ShapedType) and (dtype.packed or dtype.kind == "bool")
