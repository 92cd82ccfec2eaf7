"""Problem-level ops: the product, its scaling, and the epilogue's ops beyond `arith` and `math`.

Each `check` looks at one op. The rules for a whole function are in `dialect/rules`.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from gemmc.dialect.ir.definition import Attribute, Op, Operand, OptionalOperand, Result, Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ops.problem_checks import (
    MATRICES,
    SCALAR_OR_TENSOR,
    TENSOR,
    check_block,
    check_element_kept,
    check_result_shape,
    element_name,
    may_equal,
    padded,
    tensor,
)
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.axes import count_blocks
from gemmc.runtime.dtypes import ARRAY_TYPES, RESULT, UNPACKED, mlir_names, types_for

MAX_BLOCK = 2**31 - 1

# As MLIR spells them. A packed type counts only if it can be widened.
RESULT_TYPES, VALUE_TYPES = mlir_names(types_for(RESULT)), mlir_names(ARRAY_TYPES)
TENSOR_TYPES = mlir_names([*ARRAY_TYPES, *UNPACKED])


class Matmul(Op, name="gemm.matmul"):
    """`[M, K] x [K, N] -> [M, N]`: f64 if an operand is, i32 or i64 for integers, else f32.

    An operand of rank 3 has a leading batch axis, and so has the result then. An operand of rank 2
    is shared by the batch. Which types and options are legal depends on the ops under each operand,
    so those rules are in `rules/operands.py`.

        %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
    """

    lhs = Operand(MATRICES)
    rhs = Operand(MATRICES)
    # What stands for a multiplication of two bits: "xor_popc" or "and_popc".
    op = Attribute(str, None)
    # The type of the instruction's partial sum.
    acc = Attribute(str, None)
    # "tf32" lets f32 operands be rounded.
    precision = Attribute(str, None)
    # Lets a narrow partial sum run over all of K, and not be promoted to f32 on the way.
    fast_accum = Attribute(bool, False)
    # Refuses a K at which an i32 result could wrap.
    exact = Attribute(bool, False)
    result = Result(MATRICES)

    @property
    def grouped_axis(self) -> str | None:
        """Only a `GroupedMatmul` has one."""
        return None

    def check(self) -> None:
        *lhs_batch, rows, lhs_depth = shape_of(self.lhs)
        *rhs_batch, rhs_depth, columns = shape_of(self.rhs)
        if not may_equal([lhs_depth], [rhs_depth]):
            raise self.error(
                f"has {lhs_depth} columns on the left and {rhs_depth} rows on the right; "
                "they must be equal"
            )
        batch = self._result_batch(lhs_batch, rhs_batch)
        check_result_shape(self, self.result, (*batch, rows, columns))

    def _result_batch(self, lhs: list[int], rhs: list[int]) -> list[int]:
        """Takes and gives the extents before the matrix: one or none."""
        if lhs and rhs and not may_equal(lhs, rhs):
            raise self.error(
                f"has a batch of {lhs[0]} on the left and {rhs[0]} on the right; "
                "they must be equal, or the shared operand must have rank 2"
            )
        # A dynamic extent is negative, so the larger batch is the static one.
        return max(lhs, rhs)


class Scale(Op, name="gemm.scale"):
    """`(x - zero) * scale`, with one scale and one zero for each block of the last two axes.

    A block of -1 is the whole axis. It is legal only on the way into the product.

        %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>}
            : (tensor<?x512xf8E4M3FN>, tensor<?x4xf32>) -> tensor<?x512xf32>
    """

    source = Operand(MATRICES)
    scales = Operand(SCALAR_OR_TENSOR)
    zeros = OptionalOperand(SCALAR_OR_TENSOR)
    block = Attribute(tuple)
    result = Result(MATRICES)

    def check(self) -> None:
        if element_name(self.result) != "f32":
            raise self.error(f"gives f32, not {element_name(self.result)}")
        check_result_shape(self, self.result, shape_of(self.source))
        if len(self.block) != 2 or not all(
            size == WHOLE or 0 < size <= MAX_BLOCK for size in self.block
        ):
            raise self.error(
                f"has block = {list(self.block)}; it must be rows and columns, "
                "each from 1 to 2^31 - 1, or -1 for the whole axis"
            )
        self._check_factor("scales", self.scales)
        if not shape_of(self.scales) and self.block != (WHOLE, WHOLE):
            raise self.error(
                f"has one scale for block = {list(self.block)}; that needs block = [-1, -1]"
            )
        if self.zeros is not None:
            self._check_factor("zeros", self.zeros)
            zeros, scales = shape_of(self.zeros), shape_of(self.scales)
            if zeros and not may_equal(zeros, scales):
                raise self.error(
                    f"has zeros of shape {spell_shape(zeros)}; they must be a scalar, "
                    f"or have the scales' shape {spell_shape(scales)}"
                )

    def _check_factor(self, role: str, value: Value) -> None:
        *batch, rows, columns = shape_of(self.source)
        counts = tuple(map(count_blocks, (rows, columns), self.block))
        shape = shape_of(value)
        wanted = counts if len(shape) == 2 else (*batch, *counts)
        if shape and not may_equal(shape, wanted):
            raise self.error(
                f"has {role} of shape {spell_shape(shape)}; block = {list(self.block)} "
                f"over {spell_shape(shape_of(self.source))} needs {spell_shape(wanted)}"
            )


class Transpose(Op, name="gemm.transpose"):
    """Swaps the last two axes. It is a view: no data moves.

    Tensors are row-major, so this is how a column-major matrix is written.

        %t = "gemm.transpose"(%w) : (tensor<8x?xf16>) -> tensor<?x8xf16>
    """

    source = Operand(MATRICES)
    result = Result(MATRICES)

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        *batch, rows, columns = shape_of(self.source)
        check_result_shape(self, self.result, (*batch, columns, rows))


class Broadcast(Op, name="gemm.broadcast"):
    """Repeats a scalar or a tensor over the shape of `like`, whose elements are not read.

    Dimension `i` of the source runs along dimension `dims[i]` of the result. With `block`, one
    element of the source serves a whole block there. It is written as in `gemm.reduce`, for the
    source's last dimensions, so the same `block` spreads a reduced value back.

        %b = "gemm.broadcast"(%bias, %c) {dims = array<i64: 1>}
            : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    """

    source = Operand(SCALAR_OR_TENSOR)
    like = Operand(TENSOR)
    dims = Attribute(tuple)
    block = Attribute(tuple, ())
    result = Result(TENSOR)

    @property
    def blocks(self) -> tuple[int, ...]:
        """`block`, with an entry for every dimension of the source."""
        return padded(self.block, len(self.dims))

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        check_result_shape(self, self.result, shape_of(self.like))

        dims, source, shape = list(self.dims), shape_of(self.source), shape_of(self.like)
        if len(dims) != len(source):
            raise self.error(
                f"has dims = {dims} for a source of rank {len(source)}; "
                "it needs one entry per source dimension"
            )
        if dims != [dim for dim in range(len(shape)) if dim in dims]:
            raise self.error(
                f"has dims = {dims}; they must be strictly increasing, "
                f"from 0 and below the result's rank of {len(shape)}"
            )
        if "block" in self.attributes:
            check_block(self, self.block, self.source)
        for extent, dim, block in zip(source, dims, self.blocks, strict=True):
            if not may_equal([extent], [count := count_blocks(shape[dim], block)]):
                unit = "" if block == 1 else " blocks"
                raise self.error(
                    f"lays {extent} elements along dimension {dim}, which has {count}{unit}; "
                    "they must be equal"
                )


class Iota(Op, name="gemm.iota"):
    """Each element's own index along `axis`, in the shape of `like`, whose elements are not read.

    It counts rows, columns or the batch.

        %i = "gemm.iota"(%c) {axis = 0} : (tensor<?x?xf32>) -> tensor<?x?xi32>
    """

    like = Operand(tensor(1))
    axis = Attribute(int)
    result = Result(tensor(1))

    def check(self) -> None:
        shape = shape_of(self.like)
        if not 0 <= self.axis < len(shape):
            raise self.error(f"has axis = {self.axis}; the axes are 0 to {len(shape) - 1}")
        if element_name(self.result) != "i32":
            raise self.error(f"gives i32, not {element_name(self.result)}")
        check_result_shape(self, self.result, shape)


class Convert(Op, name="gemm.convert"):
    """A cast of a tensor or a scalar that is defined for every value. `i8` to `i64` are signed.

    To a float it rounds to nearest, and to fp8 it also saturates. To an integer it truncates and
    saturates, and NaN gives 0. To `i1` it tests for not zero, and `i1` itself counts as 0 or 1.

        %q = "gemm.convert"(%c) : (tensor<?x?xf32>) -> tensor<?x?xui8>
    """

    source = Operand(SCALAR_OR_TENSOR)
    result = Result(SCALAR_OR_TENSOR)

    def check(self) -> None:
        for direction, value, types in (
            ("from", self.source, TENSOR_TYPES),
            ("to", self.result, (*RESULT_TYPES, "i1")),
        ):
            if element_name(value) not in types:
                raise self.error(
                    f"cannot convert {direction} {element_name(value)}; "
                    f"the types are {', '.join(types)}"
                )
        if any(isinstance(value.type, ir.ShapedType) for value in (self.source, self.result)):
            TENSOR.check(self, self.source, "its source")
            TENSOR.check(self, self.result, "its result")
            check_result_shape(self, self.result, shape_of(self.source))


def spell_shape(shape: Sequence[int]) -> str:
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"
