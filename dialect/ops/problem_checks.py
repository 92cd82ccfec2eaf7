"""What the `check` methods of the problem-level ops have in common."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from gemmc.dialect.ir.definition import ANY, IS_TENSOR, Constraint, Op, Value
from gemmc.dialect.ir.elements import element_type, shape_of
from gemmc.dialect.ir.limits import BLOCK_SIZES
from gemmc.dialect.plan.workload import WHOLE

MAX_RANK = 3


def element_name(value: Value) -> str:
    return str(element_type(value.type))


def may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes can be the same at run time."""
    return len(first) == len(second) and all(
        a == b or min(a, b) < 0 for a, b in zip(first, second, strict=True)
    )


def padded(block: Sequence[int], rank: int) -> tuple[int, ...]:
    """An attribute that covers the last axes, with a 1 for each axis before them."""
    return (*(1,) * (rank - len(block)), *block)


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
