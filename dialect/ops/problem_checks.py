"""The types and checks that problem-level ops share."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from gemmc.dialect.ir.definition import ANY, IS_TENSOR, Constraint, Op, Value
from gemmc.dialect.ir.elements import element_type, shape_of
from gemmc.dialect.ir.limits import BLOCK_SIZES
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import may_equal

MAX_RANK = 3
MAX_BLOCK = 2**31 - 1
WINDOWS = BLOCK_SIZES[1:]


def tensor(min_rank: int) -> Constraint:
    def accepts(value: Value) -> bool:
        type_ = value.type
        return isinstance(type_, ir.RankedTensorType) and min_rank <= type_.rank <= MAX_RANK

    return Constraint(f"a tensor of rank {min_rank} to {MAX_RANK}", IS_TENSOR, accepts)


TENSOR, MATRICES = tensor(0), tensor(2)
SCALAR_OR_TENSOR = Constraint(
    f"a scalar or {TENSOR.words}",
    ANY.irdl,
    lambda value: TENSOR.accepts(value) or not isinstance(value.type, ir.ShapedType),
)
ENDS = Constraint(
    "a vector of i32 or i64",
    IS_TENSOR,
    lambda v: TENSOR.accepts(v) and len(shape_of(v)) == 1 and element_name(v) in ("i32", "i64"),
)
ARRAY = Constraint(
    f"a tensor or a memref of rank 1 to {MAX_RANK}",
    ANY.irdl,
    lambda value: (
        isinstance(value.type, ir.RankedTensorType | ir.MemRefType)
        and 1 <= value.type.rank <= MAX_RANK
    ),
)
INDEX = Constraint(
    f"i32 or i64 of rank 1 to {MAX_RANK}",
    ANY.irdl,
    lambda value: ARRAY.accepts(value) and element_name(value) in ("i32", "i64"),
)


def spell_shape(shape: Sequence[int]) -> str:
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def check_below(op: Op, name: str, limit_name: str) -> None:
    values, limits = getattr(op, name), getattr(op, limit_name)
    if len(values) != 2 or not all(0 <= v < n for v, n in zip(values, limits, strict=True)):
        raise op.error(
            f"has {name} = {list(values)}; it must be rows and columns, "
            f"each from 0 and below {limit_name} = {list(limits)}"
        )


def check_divides(op: Op, shape: Sequence[int], divisors: Sequence[int]) -> None:
    for dim, (extent, divisor) in enumerate(zip(shape, divisors, strict=True)):
        if extent >= 0 and extent % divisor:
            raise op.error(
                f"divides dimension {dim} by {divisor}, but it has {extent} elements; "
                f"it must have a multiple of {divisor}"
            )


def check_ends(op: Op, ends: Value, groups: list[int]) -> None:
    if groups and not may_equal(groups, shape_of(ends)):
        raise op.error(
            f"has {shape_of(ends)[0]} ends for {groups[0]} groups; it needs one for each group"
        )


def check_element_kept(op: Op, source: Value, result: Value) -> None:
    if element_name(source) != element_name(result):
        raise op.error(
            f"keeps the element type, so gives {element_name(source)}, not {element_name(result)}"
        )


def check_result_shape(op: Op, result: Value, shape: Sequence[int]) -> None:
    if not may_equal(shape_of(result), shape):
        wanted = ir.RankedTensorType.get(list(shape), element_type(result.type), loc=op.location)
        raise op.error(f"gives {wanted}, not {result.type}")


def check_block(op: Op, block: Sequence[int], source: Value) -> None:
    rank = len(shape_of(source))
    if not min(rank, 2) <= len(block) <= rank:
        counts = "2 or 3" if rank == MAX_RANK else rank
        raise op.error(
            f"has block = {list(block)} for a source of rank {rank}; "
            f"it needs {counts} entries, for the last axes"
        )
    if not all(size == WHOLE or size in BLOCK_SIZES for size in block):
        raise op.error(
            f"has block = {list(block)}; each entry must be a power of two "
            f"up to {BLOCK_SIZES[-1]}, or -1 for the whole axis"
        )


def element_name(value: Value) -> str:
    return str(element_type(value.type))
