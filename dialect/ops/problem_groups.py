"""Problem-level ops for products whose rows, columns or depth come in groups.

`ends` holds where each group ends, and a group starts where the one before it ends. Each end is
first clamped to lie from the previous clamped end, or 0, to the extent. So any ends are valid, and
one that decreases makes an empty group.
"""

from __future__ import annotations

from gemmc.dialect.ir.definition import IS_TENSOR, Attribute, Constraint, Op, Operand, Result, Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ops.problem import Matmul, spell_shape
from gemmc.dialect.ops.problem_checks import (
    TENSOR,
    check_element_kept,
    check_result_shape,
    element_name,
    may_equal,
    tensor,
)
from gemmc.dialect.rules.epilogue import GROUPED_AXES

_ENDS = Constraint(
    "a vector of i32 or i64",
    IS_TENSOR,
    lambda v: TENSOR.accepts(v) and len(shape_of(v)) == 1 and element_name(v) in ("i32", "i64"),
)


class GroupedMatmul(Matmul, name="gemm.grouped_matmul"):
    """One product for each group. The operands' ranks tell which axis is grouped:

        [M, K] x [G, K, N] -> [M, N]      rows
        [G, M, K] x [K, N] -> [M, N]      columns
        [M, K] x [K, N]    -> [G, M, N]   K; an empty group gives zeros

    The group is the problem's batch axis. Rows or columns past the last group are zero in every
    result of the function, whatever its epilogue. The attributes are those of `gemm.matmul`.

        %c = "gemm.grouped_matmul"(%a, %b, %ends)
            : (tensor<?x?xf16>, tensor<?x?x?xf16>, tensor<?xi32>) -> tensor<?x?xf32>
    """

    ends = Operand(_ENDS)

    @property
    def grouped_axis(self) -> str:
        return GROUPED_AXES[len(shape_of(self.lhs)), len(shape_of(self.rhs))]

    def _result_batch(self, lhs: list[int], rhs: list[int]) -> list[int]:
        if lhs and rhs:
            raise self.error(
                "has two operands of rank 3; at most one may have a matrix for each group"
            )
        _check_ends(self, self.ends, lhs or rhs)
        return [] if lhs or rhs else list(shape_of(self.ends))


class PerGroup(Op, name="gemm.per_group"):
    """Gives each row of `like`, whose elements are not read, its group's entry of the source.

    The source has one number for each group, `[G]`, or one row, `[G, N]`. With `axis = 1` the
    groups run along the columns of `like`, and the source is `[G]` or `[G, M]`.

        %b = "gemm.per_group"(%bias, %ends, %c)
            : (tensor<?x?xf32>, tensor<?xi32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    """

    source = Operand(tensor(1))
    ends = Operand(_ENDS)
    like = Operand(tensor(1))
    axis = Attribute(int, 0)
    result = Result(TENSOR)

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        source, shape = shape_of(self.source), shape_of(self.like)
        if len(shape) != 2:
            raise self.error(f"needs a matrix as its 'like', not {self.like.type}")
        if self.axis not in (0, 1):
            raise self.error(f"has axis = {self.axis}; it is 0 for rows or 1 for columns")
        _check_ends(self, self.ends, list(source[:1]))
        across = shape[1 - self.axis]
        if source[1:] and not may_equal(source[1:], [across]):
            raise self.error(
                f"has a source of shape {spell_shape(source)}; "
                f"it must be {spell_shape(source[:1])} or {spell_shape((source[0], across))}"
            )
        check_result_shape(self, self.result, shape)


def _check_ends(op: Op, ends: Value, groups: list[int]) -> None:
    if groups and not may_equal(groups, shape_of(ends)):
        raise op.error(
            f"has {shape_of(ends)[0]} ends for {groups[0]} groups; it needs one for each group"
        )
