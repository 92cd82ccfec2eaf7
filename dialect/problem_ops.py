"""Problem-level ops: the product and the epilogue's ops beyond `arith` and `math`.

Each `check` looks at one op. The rules for a whole function are in `verify.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from gemmc.dialect.atoms import operand_types
from gemmc.dialect.definition import Attribute, Op, Operand, Result, Value
from gemmc.dialect.elements import element_type, shape_of
from gemmc.runtime.dtypes import DTYPES

MAX_RANK = 3
CONVERTIBLE_TYPES = ("f16", "bf16", "f32", "f64", "i1", "i8", "i16", "i32", "ui8", "ui16", "ui32")


class Matmul(Op, name="gemm.matmul"):
    """`[M, K] x [K, N] -> [M, N]`, summed in f32.

    An operand of rank 3 has a leading batch axis, and so has the result then. An operand of rank 2
    is shared by the batch.

        %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
    """

    lhs = Operand()
    rhs = Operand()
    op = Attribute(str, None)
    acc = Attribute(str, "f32")
    precision = Attribute(str, None)
    # Allows a sum narrower than f32, which no instruction on 16-bit operands has a use for.
    fast_accum = Attribute(bool, False)
    result = Result()

    def check(self) -> None:
        _check_tensor(self, "left operand", self.lhs, min_rank=2)
        _check_tensor(self, "right operand", self.rhs, min_rank=2)
        _check_tensor(self, "result", self.result, min_rank=2)
        self._check_types()
        self._check_options()
        self._check_shapes()

    def _check_types(self) -> None:
        legal = sorted((DTYPES[lhs].mlir, DTYPES[rhs].mlir) for lhs, rhs in operand_types())
        given = (_element(self.lhs), _element(self.rhs))
        if given not in legal:
            pairs = ", ".join(map(" x ".join, legal))
            raise self.error(f"cannot multiply {' x '.join(given)}; the operand types are {pairs}")
        if _element(self.result) != "f32":
            raise self.error(f"gives f32, not {_element(self.result)}; cast the result afterwards")

    def _check_options(self) -> None:
        operands = _element(self.lhs)
        if self.acc != "f32":
            raise self.error(f'does not support acc = "{self.acc}"; {operands} sums in "f32"')
        if self.op is not None:
            raise self.error(
                f'does not support op = "{self.op}"; {operands} is multiplied, so leave it out'
            )
        if self.precision is not None:
            raise self.error(
                f'does not support precision = "{self.precision}"; '
                f"{operands} operands are never rounded, so leave it out"
            )

    def _check_shapes(self) -> None:
        *lhs_batch, rows, lhs_depth = shape_of(self.lhs)
        *rhs_batch, rhs_depth, columns = shape_of(self.rhs)
        if not _may_equal([lhs_depth], [rhs_depth]):
            raise self.error(
                f"has {lhs_depth} columns on the left and {rhs_depth} rows on the right; "
                "they must be equal"
            )
        if lhs_batch and rhs_batch and not _may_equal(lhs_batch, rhs_batch):
            raise self.error(
                f"has a batch of {lhs_batch[0]} on the left and {rhs_batch[0]} on the right; "
                "they must be equal, or the shared operand must have rank 2"
            )
        # A dynamic extent is negative, so the larger batch is the static one.
        _check_result_shape(self, self.result, (*max(lhs_batch, rhs_batch), rows, columns))


class Transpose(Op, name="gemm.transpose"):
    """Swaps the last two axes. It is a view: no data moves.

    Tensors are row-major, so this is how a column-major matrix is written.

        %t = "gemm.transpose"(%w) : (tensor<8x?xf16>) -> tensor<?x8xf16>
    """

    source = Operand()
    result = Result()

    def check(self) -> None:
        _check_tensor(self, "source", self.source, min_rank=2)
        _check_tensor(self, "result", self.result, min_rank=2)
        _check_element_kept(self, self.source, self.result)
        *batch, rows, columns = shape_of(self.source)
        _check_result_shape(self, self.result, (*batch, columns, rows))


class Broadcast(Op, name="gemm.broadcast"):
    """Repeats a scalar or a tensor over the shape of `like`, whose elements are not read.

    Dimension `i` of the source runs along dimension `dims[i]` of the result.

        %b = "gemm.broadcast"(%bias, %c) {dims = array<i64: 1>}
            : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    """

    source = Operand()
    like = Operand()
    dims = Attribute(tuple)
    result = Result()

    def check_attributes(self) -> None:
        if "block" in self.attributes:
            raise self.error("does not support 'block'; give one value per row, column or batch")
        super().check_attributes()

    def check(self) -> None:
        if isinstance(self.source.type, ir.ShapedType):
            _check_tensor(self, "source", self.source)
        _check_tensor(self, "'like'", self.like)
        _check_tensor(self, "result", self.result)
        _check_element_kept(self, self.source, self.result)
        _check_result_shape(self, self.result, shape_of(self.like))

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
        for extent, dim in zip(source, dims, strict=True):
            if not _may_equal([extent], [shape[dim]]):
                raise self.error(
                    f"lays {extent} elements along dimension {dim}, which has {shape[dim]}; "
                    "they must be equal"
                )


class Iota(Op, name="gemm.iota"):
    """Each element's own index along `axis`, in the shape of `like`, whose elements are not read.

    It counts rows, columns or the batch.

        %i = "gemm.iota"(%c) {axis = 0} : (tensor<?x?xf32>) -> tensor<?x?xi32>
    """

    like = Operand()
    axis = Attribute(int)
    result = Result()

    def check(self) -> None:
        _check_tensor(self, "'like'", self.like, min_rank=1)
        _check_tensor(self, "result", self.result, min_rank=1)
        shape = shape_of(self.like)
        if not 0 <= self.axis < len(shape):
            raise self.error(f"has axis = {self.axis}; the axes are 0 to {len(shape) - 1}")
        if _element(self.result) != "i32":
            raise self.error(f"gives i32, not {_element(self.result)}")
        _check_result_shape(self, self.result, shape)


class Convert(Op, name="gemm.convert"):
    """A cast of a tensor or a scalar that is defined for every value. `i8` to `i32` are signed.

    To a float it rounds to nearest. To an integer it truncates and saturates, and NaN gives 0. To
    `i1` it tests for not zero, and `i1` itself counts as 0 or 1.

        %q = "gemm.convert"(%c) : (tensor<?x?xf32>) -> tensor<?x?xui8>
    """

    source = Operand()
    result = Result()

    def check(self) -> None:
        for direction, value in (("from", self.source), ("to", self.result)):
            if _element(value) not in CONVERTIBLE_TYPES:
                raise self.error(
                    f"cannot convert {direction} {_element(value)}; "
                    f"the types are {', '.join(CONVERTIBLE_TYPES)}"
                )
        if any(isinstance(value.type, ir.ShapedType) for value in (self.source, self.result)):
            _check_tensor(self, "source", self.source)
            _check_tensor(self, "result", self.result)
            _check_result_shape(self, self.result, shape_of(self.source))


PROBLEM_OPS = (Matmul, Transpose, Broadcast, Iota, Convert)


def _element(value: Value) -> str:
    return str(element_type(value.type))


def _may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes can be the same at run time."""
    return len(first) == len(second) and all(
        a == b or min(a, b) < 0 for a, b in zip(first, second, strict=True)
    )


def _check_tensor(op: Op, role: str, value: Value, min_rank: int = 0) -> None:
    if not isinstance(value.type, ir.RankedTensorType) or not (
        min_rank <= value.type.rank <= MAX_RANK
    ):
        raise op.error(
            f"needs a tensor of rank {min_rank} to {MAX_RANK} as its {role}, not {value.type}"
        )


def _check_element_kept(op: Op, source: Value, result: Value) -> None:
    if _element(source) != _element(result):
        raise op.error(
            f"keeps the element type, so gives {_element(source)}, not {_element(result)}"
        )


def _check_result_shape(op: Op, result: Value, shape: Sequence[int]) -> None:
    if not _may_equal(shape_of(result), shape):
        wanted = ir.RankedTensorType.get(list(shape), element_type(result.type), loc=op.location)
        raise op.error(f"gives {wanted}, not {result.type}")
