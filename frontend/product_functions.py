"""The functions that traced code may call for the product and on its operands."""

from __future__ import annotations

from gemmc.frontend import operands
from gemmc.frontend.errors import error_here, unsupported
from gemmc.frontend.graph import Packing, ProductOptions, Value
from gemmc.frontend.labels import WHOLE
from gemmc.frontend.tracer import Tracer, as_number, named_type, operand_of, origin_of, product
from gemmc.runtime.dtypes import DTYPES

_PACKED_TYPES = tuple(name for name, dtype in DTYPES.items() if dtype.packed)
_MAX_EXTENT = 2**31 - 1


def matmul(
    a: Tracer,
    b: Tracer,
    *,
    acc: object = None,
    op: str | None = None,
    ends: Tracer | None = None,
    precision: str | None = None,
    fast_accum: bool = False,
) -> Tracer:
    """`a @ b`: f64 if an operand is, i32 for unscaled integers, else f32.

    `acc="f16"` narrows the instruction's partial sums. `op` is "xor_popc" or "and_popc", for bits.
    `precision="tf32"` lets f32 operands be rounded. `fast_accum` never promotes partial sums.
    """
    if ends is not None:
        raise unsupported("matmul's ends=")
    if not isinstance(op, str | None) or op not in (None, "xor_popc", "and_popc"):
        raise error_here(f'matmul\'s op= is "xor_popc", "and_popc" or None, found {op!r}')
    if not isinstance(precision, str | None) or precision not in (None, "tf32"):
        raise error_here(f'matmul\'s precision= is "tf32" or None, found {precision!r}')
    if not isinstance(fast_accum, bool):
        raise error_here(f"matmul's fast_accum= is True or False, found {fast_accum!r}")
    partial_sum = None if acc is None else named_type(acc)
    return product(a, b, ProductOptions(op, partial_sum, precision, fast_accum or None))


def unpack(x: Tracer, dtype: str, axis: int = -1, count: int | None = None) -> Tracer:
    """The elements that an integer array's bits hold along `axis`, lowest bits first.

    `dtype` is "i4", "u4", "e2m1" or "b1". `count` keeps only the first so many.
    """
    value = _matrix("unpack", x, min_rank=1)
    if not isinstance(dtype, str) or dtype not in _PACKED_TYPES:
        raise error_here(f"unpack's type is one of {', '.join(_PACKED_TYPES)}; found {dtype!r}")
    position = _constant("unpack's axis", axis, -value.ndim, value.ndim - 1) % value.ndim
    if position < value.ndim - 2:
        raise error_here(
            f"unpack's axis is {axis}, a leading axis; only K can be packed, which is -1 or -2"
        )
    length = None if count is None else _constant("unpack's count", count, 0, _MAX_EXTENT)
    packing = Packing(position - value.ndim, length)
    return Tracer(operands.unpacked(value, dtype, packing, origin_of(x)), "unpack")


def scale(
    x: Tracer,
    scales: Tracer | float,
    block: tuple[int | None, int | None] = (1, 128),
    zero: Tracer | float | None = None,
) -> Tracer:
    """`(x - zero) * scales` on the way into the product, with one scale for each block.

    `block` is over the last two axes of `x`; None is a whole axis. `scales` has the shape
    `ceil(x.shape / block)`, and `zero` has that shape or is a number.
    """
    value = _matrix("scale", x, min_rank=2)
    if operands.depends_on_product(value):
        raise error_here("scale takes an operand of the product; after the product, multiply")
    source = operands.stored_operand(value, "what scale is given", origin_of(x))
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise error_here(f"scale's block is a pair such as (1, 128) or (1, None), found {block!r}")
    what = "a block's size, unless it is None for the whole axis,"
    sizes = tuple(
        WHOLE if size is None else _constant(what, size, 1, _MAX_EXTENT) for size in block
    )
    factors = operands.stored_factor(operand_of(scales), "scales", as_float=True)
    zeros = (
        None if zero is None else operands.stored_factor(operand_of(zero), "zero", as_float=False)
    )
    return Tracer(operands.scaled(source, factors, zeros, sizes), "scale")


def _matrix(function: str, x: object, min_rank: int) -> Value:
    value = operand_of(x)
    if not isinstance(value, Value) or value.ndim < min_rank:
        found = f"rank {value.ndim}" if isinstance(value, Value) else "a number"
        raise error_here(f"{function} takes an array of rank {min_rank} or more, found {found}")
    return value


def _constant(what: str, value: object, low: int, high: int) -> int:
    if isinstance(value, Tracer):
        raise error_here(
            f"{what} shapes the kernel, so it cannot be a run-time argument; "
            "write it in the function or take it from a closure"
        )
    number = as_number(value)
    if type(number) is not int or not low <= number <= high:
        raise error_here(f"{what} is an integer from {low} to {high}, found {value!r}")
    return number
