"""The functions that traced code may call for the product and on its operands."""

from __future__ import annotations

from collections.abc import Iterator

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import ARGUMENT, DECOMPRESS, PER_GROUP, Node, Packing, ProductOptions
from gemmc.dialect.rules.operands import BIT_OPS
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing import record_matmul
from gemmc.frontend.tracing.constants import axis_of, constant_in, pair_of
from gemmc.frontend.tracing.graph import Value, active_recorder, record
from gemmc.frontend.tracing.tracer import Tracer, apply, named_type, operand_of, origin_of, product
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import Encoding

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
    symmetric: bool = False,
) -> Tracer:
    """`a @ b`: f64 if an operand is, i32 for unscaled integers, else f32.

    `acc="f16"` narrows the instruction's partial sums. `op` is "xor_popc" or "and_popc", for bits.
    `precision="tf32"` lets f32 operands be rounded. `fast_accum` never promotes partial sums.

    `symmetric` vouches that the product is symmetric, and so are the matrices made of it element by
    element that the function returns or multiplies. Their lower triangles are then mirrored.

    `ends` holds where each group ends. `[M, K]` by `[G, K, N]` multiplies each group of rows by
    its own matrix, and `[M, K]` by `[K, N]` gives `[G, M, N]`, a product for each group along K.
    """
    if not isinstance(op, str | None) or op not in (None, *BIT_OPS):
        raise error_here(f'matmul\'s op= is "xor_popc", "and_popc" or None, found {op!r}')
    if not isinstance(precision, str | None) or precision not in (None, "tf32"):
        raise error_here(f'matmul\'s precision= is "tf32" or None, found {precision!r}')
    for name, flag in (("fast_accum", fast_accum), ("symmetric", symmetric)):
        if not isinstance(flag, bool):
            raise error_here(f"matmul's {name}= is True or False, found {flag!r}")
    if symmetric:
        if ends is not None:
            raise error_here("matmul takes no symmetric=True with ends=; leave it out")
        for operand in (a, b):
            _matrix("matmul with symmetric=True", operand, min_rank=2)
    partial_sum = None if acc is None else named_type(acc)
    options = ProductOptions(
        op, partial_sum, precision, fast_accum or None, symmetric=symmetric or None
    )
    return product(a, b, options, None if ends is None else _group_ends("matmul", ends))


def per_group(v: Tracer, ends: Tracer) -> Tracer:
    """Each row's group's entry of `v`: `[G, N]` gives `[M, N]`, and `[G]` gives `[M, 1]`."""
    value = _matrix("per_group", v, min_rank=1)
    if value.ndim > 2:
        raise error_here(f"per_group takes an array [G] or [G, N], found rank {value.ndim}")
    groups = _group_ends("per_group", ends)

    def rule(x: Value) -> Value:
        return active_recorder().add(Node(PER_GROUP, x.dtype, 2, (x.number, groups.number)))

    return apply("per_group", rule, v)


def unpack(x: Tracer, dtype: str, axis: int = -1, count: int | None = None) -> Tracer:
    """The elements that an integer array's bits hold along `axis`, lowest bits first.

    `dtype` is "i4", "u4", "e2m1", "nf4" or "b1". `count` keeps only the first so many.
    """
    value = _matrix("unpack", x, min_rank=1)
    if not isinstance(dtype, str) or dtype not in _PACKED_TYPES:
        raise error_here(f"unpack's type is one of {', '.join(_PACKED_TYPES)}; found {dtype!r}")
    position = axis_of("unpack", axis, value.ndim)
    if position < value.ndim - 2:
        raise error_here(
            f"unpack's axis is {axis}, a leading axis; only K can be packed, which is -1 or -2"
        )
    length = None if count is None else constant_in("unpack's count", count, 0, _MAX_EXTENT)
    packing = Packing(position - value.ndim, length)
    return Tracer(record_matmul.unpacked(value, dtype, packing, origin_of(x)), "unpack")


def decoded(encoding: Encoding, arrays: Iterator[Tracer]) -> Tracer:
    """The matrix that a weight stands for. It takes as many of the `arrays` as the weight has."""
    given = dict(zip(encoding.parts, arrays, strict=False))
    values = given["values"]
    if encoding.sparse:
        kept, metadata = (_matrix("a weight", given[x], 2) for x in ("values", "metadata"))
        values = Tracer(record(DECOMPRESS, kept.dtype, kept, metadata), "a sparse weight")
    if DTYPES[encoding.element].packed:
        packing = Packing(-1, None, encoding.interleaved)
        value = _matrix("unpack", values, min_rank=2)
        codes = record_matmul.unpacked(value, encoding.element, packing, origin_of(values))
        values = Tracer(codes, "unpack")
    if encoding.has_scales:
        values = scale(
            values, given["scales"], encoding.block, given.get("zeros", encoding.zero or None)
        )
    return scale(values, given["global_scale"], (None, None)) if "global_scale" in given else values


def scale(
    x: Tracer,
    scales: Tracer | float,
    block: tuple[int | None, int | None] = (1, 128),
    zero: Tracer | float | None = None,
    swizzled: bool = False,
) -> Tracer:
    """`(x - zero) * scales` on the way into the product, with one scale for each block.

    `block` is over the last two axes of `x`; None is a whole axis. `scales` has the shape
    `ceil(x.shape / block)`, and `zero` has that shape or is a number. `swizzled` scales lie as
    `torch._scaled_mm` takes them, and are viewed with a row for every 128 rows of `x`.
    """
    value = _matrix("scale", x, min_rank=2)
    source = record_matmul.stored_operand(value)
    what = "a block's size, unless it is None for the whole axis,"
    sizes = tuple(
        WHOLE if size is None else constant_in(what, size, 1, _MAX_EXTENT)
        for size in pair_of("scale's block", block)
    )
    if not isinstance(swizzled, bool):
        raise error_here(f"scale's swizzled= is True or False, found {swizzled!r}")
    if swizzled and not sizes[0] == 1 < sizes[1]:
        raise error_here(f"swizzled scales have a block of one row, such as (1, 32); found {block}")
    factors = record_matmul.stored_factor(operand_of(scales), as_float=True)
    zeros = None if zero is None else record_matmul.stored_factor(operand_of(zero), as_float=False)
    return Tracer(record_matmul.scaled(source, factors, zeros, sizes, swizzled), "scale")


def _matrix(function: str, x: object, min_rank: int) -> Value:
    value = operand_of(x)
    if not isinstance(value, Value) or value.ndim < min_rank:
        found = f"rank {value.ndim}" if isinstance(value, Value) else "a number"
        raise error_here(f"{function} takes an array of rank {min_rank} or more, found {found}")
    return value


def _group_ends(function: str, ends: object) -> Value:
    value = operand_of(ends)
    if not isinstance(value, Value) or value.node.op != ARGUMENT:
        raise error_here(f"{function}'s ends must be an argument; compute them before the call")
    if value.dtype not in ("i32", "i64") or value.ndim != 1:
        raise error_here(
            f"{function}'s ends are a vector of i32 or i64, "
            f"found {value.dtype} of rank {value.ndim}"
        )
    return value
