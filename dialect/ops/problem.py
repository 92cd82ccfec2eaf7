"""Problem-level ops: the product, its scaling, and the epilogue's ops beyond `arith` and `math`.

Each `check` looks at one op. The rules for a whole function are in `dialect/rules`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from gemmc.dialect.ir.definition import (
    Attribute,
    Op,
    Operand,
    OptionalOperand,
    Result,
    Value,
)
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.limits import CROP_UNIT, MAX_GATES, MAX_TERMS, STEPS
from gemmc.dialect.ops.problem_checks import (
    ARRAY,
    ENDS,
    INDEX,
    MATRICES,
    MAX_BLOCK,
    SCALAR_OR_TENSOR,
    TENSOR,
    WINDOWS,
    check_below,
    check_block,
    check_divides,
    check_element_kept,
    check_ends,
    check_result_shape,
    element_name,
    spell_shape,
    tensor,
)
from gemmc.dialect.ops.tile_reduce import REDUCIBLE
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.axes import brick_counts, count_blocks, metadata_counts
from gemmc.dialect.rules.epilogue import GROUPED_AXES
from gemmc.dialect.rules.graph import may_equal
from gemmc.dialect.rules.operands import APPENDABLE
from gemmc.runtime.dtypes import ARRAY_TYPES, RESULT, UNPACKED, mlir_names, types_for
from gemmc.runtime.weights import SPARSE_KEPT, SPARSE_TYPES

REDUCTIONS = ("sum", "max", "min", "mean", "logsumexp")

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
    # Vouches that it is symmetric, and so is each result that is made of it element by element.
    symmetric = Attribute(bool, False)
    # Vouches for the product alone. The compiler still has to prove the epilogue symmetric.
    symmetric_sums = Attribute(bool, False)
    result = Result(MATRICES)

    @property
    def grouped_axis(self) -> str | None:
        """The axis that comes in groups. Only a `GroupedMatmul` has one."""
        return None

    def check(self) -> None:
        *lhs_batch, rows, lhs_depth = shape_of(self.lhs)
        *rhs_batch, rhs_depth, columns = shape_of(self.rhs)
        if not may_equal([lhs_depth], [rhs_depth]):
            raise self.error(
                f"has {lhs_depth} columns on the left and {rhs_depth} rows on the right; "
                "they must be equal"
            )
        if self.symmetric or self.symmetric_sums:
            self._check_square(rows, columns)
        batch = self._result_batch(lhs_batch, rhs_batch)
        check_result_shape(self, self.result, (*batch, rows, columns))

    def _check_square(self, rows: int, columns: int) -> None:
        if self.grouped_axis:
            raise self.error("cannot be symmetric; only a 'gemm.matmul' can")
        if not may_equal([rows], [columns]):
            raise self.error(
                f"is symmetric, but has {rows} rows and {columns} columns; they must be equal"
            )

    def _result_batch(self, lhs: list[int], rhs: list[int]) -> list[int]:
        """Takes and gives the extents before the matrix: one or none."""
        if lhs and rhs and not may_equal(lhs, rhs):
            raise self.error(
                f"has a batch of {lhs[0]} on the left and {rhs[0]} on the right; "
                "they must be equal, or the shared operand must have rank 2"
            )
        # A dynamic extent is negative, so the larger batch is the static one.
        return max(lhs, rhs)


class GroupedMatmul(Matmul, name="gemm.grouped_matmul"):
    """One product for each group. The operands' ranks tell which axis is grouped:

        [M, K] x [G, K, N] -> [M, N]      rows
        [G, M, K] x [K, N] -> [M, N]      columns
        [M, K] x [K, N]    -> [G, M, N]   K; an empty group gives zeros

    `ends` holds where each group ends, and a group starts where the one before it ends. Each end is
    first clamped to lie from the previous clamped end, or 0, to the extent. So any ends are valid,
    and one that decreases makes an empty group.

    The group is the problem's batch axis. Rows or columns past the last group are zero in every
    result of the function, whatever its epilogue. The attributes are those of `gemm.matmul`.

        %c = "gemm.grouped_matmul"(%a, %b, %ends)
            : (tensor<?x?xf16>, tensor<?x?x?xf16>, tensor<?xi32>) -> tensor<?x?xf32>
    """

    ends = Operand(ENDS)

    @property
    def grouped_axis(self) -> str:
        return GROUPED_AXES[len(shape_of(self.lhs)), len(shape_of(self.rhs))]

    def _result_batch(self, lhs: list[int], rhs: list[int]) -> list[int]:
        if lhs and rhs:
            raise self.error(
                "has two operands of rank 3; at most one may have a matrix for each group"
            )
        check_ends(self, self.ends, lhs or rhs)
        return [] if lhs or rhs else list(shape_of(self.ends))


class Sweep(Op, name="gemm.sweep"):
    """An argument or a take of one, in the place of the product of a kernel that has none.

    Its rows and columns are the kernel's m and n, and all that may follow a product may follow it.
    gemm-cut-kernels writes it where a function has work that fits no epilogue. Several in one
    function are independent: each has its own extents and results, and they share a launch.

        %y = "gemm.sweep"(%x) : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
    """

    source = Operand(MATRICES)
    result = Result(source)

    def check(self) -> None:
        source = self.source
        while isinstance(source.owner, Transpose):
            source = source.owner.source
        if not isinstance(source.owner, ir.Block | Take):
            raise self.error("needs an argument, transposed or not; compute on its result instead")


class Take(Op, name="gemm.take"):
    """The source at each of the indices along `axis`, or zeros where it has no such index.

    The index's dimensions stand in the place of that axis. A kernel stores no copy: it reads the
    source through the index, so both are in memory. In a tiled kernel the op is a view of memrefs.

        %rows = "gemm.take"(%x, %token) {axis = 0}
            : (tensor<?x64xbf16>, tensor<?xi32>) -> tensor<?x64xbf16>
    """

    source = Operand(ARRAY)
    index = Operand(INDEX)
    axis = Attribute(int)
    result = Result(ARRAY)
    is_view = True

    @property
    def dims(self) -> range:
        """The result's dimensions that are the index's."""
        return range(self.axis, self.axis + len(shape_of(self.index)))

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        shape = list(shape_of(self.source))
        if not 0 <= self.axis < len(shape):
            raise self.error(f"has axis = {self.axis}; the axes are 0 to {len(shape) - 1}")
        if len({type(value.type) for value in (self.source, self.index, self.result)}) > 1:
            raise self.error("takes and gives only tensors, or else only memrefs")
        shape[self.axis : self.axis + 1] = shape_of(self.index)
        check_result_shape(self, self.result, shape)


class Append(Op, name="gemm.append"):
    """An operand whose K, the `axis`, runs on through a second array. No data moves.

    A product of two such operands is the sum of their pieces' products, in one accumulator. The
    pieces agree in type and in stride order. gemm-fold-sums writes it for a sum of products.

    With `ends`, the axis is the product's rows or columns instead, and the tail lies between those
    two. So products of one input share a launch, whatever their widths.

        %both = "gemm.append"(%x, %t) {axis = 1}
            : (tensor<?x512xbf16>, tensor<?x16xbf16>) -> tensor<?x?xbf16>
    """

    source = Operand(MATRICES)
    tail = Operand(MATRICES)
    axis = Attribute(int)
    ends = Attribute(tuple, ())
    result = Result(MATRICES)

    @property
    def earlier(self) -> int:
        """How many arrays its source has had appended."""
        return len(_piece_orders(self.source)) - 1

    def check(self) -> None:
        if element_name(self.result) not in (legal := mlir_names(APPENDABLE)):
            raise self.error(
                f"takes {' or '.join(legal)}, not {element_name(self.result)}; "
                "add the results of two products instead"
            )
        shape = shape_of(self.result)
        if not 0 <= self.axis < len(shape) or shape[self.axis] >= 0:
            raise self.error(f"has axis = {self.axis}; it must be a dynamic axis of the result")
        for piece in (self.source, self.tail):
            check_element_kept(self, piece, self.result)
            if not may_equal(shape_of(piece), shape):
                raise self.error(
                    f"has a piece of shape {spell_shape(shape_of(piece))}; "
                    f"but for its axis, it must have the result's {spell_shape(shape)}"
                )
        if "ends" in self.attributes:
            self._check_ends()
        if len(_piece_orders(self.tail)) > 1:
            raise self.error("needs one array as its tail; append each to the result in turn")
        if len(orders := _piece_orders(self.result)) > MAX_TERMS:
            raise self.error(f"makes an operand of {len(orders)} arrays; the limit is {MAX_TERMS}")
        if len(set(orders)) > 1:
            raise self.error("needs its pieces in one stride order; transpose all of them or none")

    def _check_ends(self) -> None:
        ends, source = self.ends, self.source
        if len(ends) != 2 or not 0 < ends[0] < ends[1] < MAX_BLOCK or math.gcd(*ends) % CROP_UNIT:
            raise self.error(
                f"has ends = {list(ends)}; it takes where the tail starts and where it stops, "
                f"as multiples of {CROP_UNIT}"
            )
        while isinstance(source.owner, Transpose):
            source = source.owner.source
        if isinstance(source.owner, Append) and source.owner.ends[1:] != ends[:1]:
            raise self.error(f"starts at {ends[0]}, which is not where its source stops")


def _piece_orders(operand: Value) -> list[bool]:
    """For each array that an operand runs through, whether it is transposed."""
    match op := operand.owner:
        case Append():
            return _piece_orders(op.source) + _piece_orders(op.tail)
        case Transpose():
            return [not each for each in _piece_orders(op.source)]
    return [False]


class Scale(Op, name="gemm.scale"):
    """`(x - zero) * scale`, with one scale and one zero for each block of the last two axes.

    A block of -1 is the whole axis. It is legal only on the way into the product. `swizzled`
    scales have a block of 1 by some of K, and lie in bricks: 512 along K for each 128 by 4 of them.

        %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>}
            : (tensor<?x512xf8E4M3FN>, tensor<?x4xf32>) -> tensor<?x512xf32>
    """

    source = Operand(MATRICES)
    scales = Operand(SCALAR_OR_TENSOR)
    zeros = OptionalOperand(SCALAR_OR_TENSOR)
    block = Attribute(tuple)
    swizzled = Attribute(bool, False)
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
        if self.swizzled and not min(self.block) == 1 < max(self.block):
            raise self.error(
                f"has block = {list(self.block)}; swizzled scales serve one row or column each, "
                "and some of K"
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
        counts = brick_counts((rows, columns), self.block) if self.swizzled else counts
        shape = shape_of(value)
        wanted = counts if len(shape) == 2 else (*batch, *counts)
        if shape and not may_equal(shape, wanted):
            raise self.error(
                f"has {role} of shape {spell_shape(shape)}; block = {list(self.block)} "
                f"over {spell_shape(shape_of(self.source))} needs {spell_shape(wanted)}"
            )


class Decompress(Op, name="gemm.decompress"):
    """A 2:4 sparse matrix, from two of each four elements along its rows and their positions.

    The metadata has 32 words for each 16 rows by 64 columns, as `runtime/weights.py` lays them out.
    It is legal only on the way into the product, where its rows must run along K.

        %w = "gemm.decompress"(%kept, %metadata)
            : (tensor<?x256xbf16>, tensor<?x256xi32>) -> tensor<?x512xbf16>
    """

    source = Operand(MATRICES)
    metadata = Operand(MATRICES)
    result = Result(MATRICES)

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        types = mlir_names(SPARSE_TYPES)
        if element_name(self.source) not in types or element_name(self.metadata) != "i32":
            raise self.error(f"takes values of {', '.join(types)}, and metadata of i32")
        *outer, kept = shape_of(self.source)
        shape = *outer, kept if kept < 0 else kept * SPARSE_KEPT
        check_result_shape(self, self.result, shape)
        if not may_equal(shape_of(self.metadata), wanted := metadata_counts(shape)):
            raise self.error(
                f"has metadata of shape {spell_shape(shape_of(self.metadata))}; "
                f"a matrix of {spell_shape(shape)} needs {spell_shape(wanted)}"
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
    source's last dimensions, so the same `block` spreads a reduced value back. With `period`, which
    has an entry for each of its dimensions, a source of that length repeats; 0 leaves it as it is.

        %b = "gemm.broadcast"(%bias, %c) {dims = array<i64: 1>}
            : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    """

    source = Operand(SCALAR_OR_TENSOR)
    like = Operand(TENSOR)
    dims = Attribute(tuple)
    block = Attribute(tuple, ())
    period = Attribute(tuple, ())
    result = Result(TENSOR)

    @property
    def blocks(self) -> tuple[int, ...]:
        """`block`, with an entry for every dimension of the source."""
        return _padded(self.block, len(self.dims))

    @property
    def periods(self) -> tuple[int, ...]:
        return self.period or (0,) * len(self.dims)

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
        if "period" in self.attributes:
            self._check_period()
        for extent, dim, block, period in zip(source, dims, self.blocks, self.periods, strict=True):
            if not may_equal([extent], [count := period or count_blocks(shape[dim], block)]):
                unit = " in a period" if period else "" if block == 1 else " blocks"
                raise self.error(
                    f"lays {extent} elements along dimension {dim}, which has {count}{unit}; "
                    "they must be equal"
                )

    def _check_period(self) -> None:
        given = [size for size in self.period if size]
        is_legal = len(given) == 1 and given[0] in WINDOWS and "block" not in self.attributes
        if len(self.period) != len(self.dims) or not is_legal:
            raise self.error(
                f"has period = {list(self.period)}; it needs a power of two from 2 to "
                f"{WINDOWS[-1]} for one source dimension, 0 for each other, and no 'block'"
            )


class PerGroup(Op, name="gemm.per_group"):
    """Gives each row of `like`, whose elements are not read, its group's entry of the source.

    The source has one number for each group, `[G]`, or one row, `[G, N]`. With `axis = 1` the
    groups run along the columns of `like`, and the source is `[G]` or `[G, M]`.

        %b = "gemm.per_group"(%bias, %ends, %c)
            : (tensor<?x?xf32>, tensor<?xi32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    """

    source = Operand(tensor(1))
    ends = Operand(ENDS)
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
        check_ends(self, self.ends, list(source[:1]))
        across = shape[1 - self.axis]
        if source[1:] and not may_equal(source[1:], [across]):
            raise self.error(
                f"has a source of shape {spell_shape(source)}; "
                f"it must be {spell_shape(source[:1])} or {spell_shape((source[0], across))}"
            )
        check_result_shape(self, self.result, shape)


class Reduce(Op, name="gemm.reduce"):
    """The "sum", "max", "min", "mean" or "logsumexp" of each block, in f32, f64, i32 or i64.

    `block` covers the last axes: rows and columns, the only axis of a vector, or with three entries
    the batch too. An entry is a power of two up to 128, or -1 for the whole axis; the batch takes
    1 or -1. The result keeps all whole axes with extent 1, or drops them all, as its type says.

    The last block may be short, and then holds only the elements that exist. With `exact`, sizes
    that would leave a short block are refused. A maximum or minimum is NaN if an element is; one
    of no elements is the type's least or greatest value.

    "mean" is for floats and whole axes. It divides the sum by the number of the source's elements
    that went into it. Rows past the last group of a grouped product go into no reduction.

        %pooled = "gemm.reduce"(%c) {kind = "max", block = array<i64: 2, 2>, exact = true}
            : (tensor<?x?xf32>) -> tensor<?x?xf32>
        %rows = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>}
            : (tensor<?x?xf32>) -> tensor<?xf32>
    """

    source = Operand(tensor(1))
    kind = Attribute(str, among=REDUCTIONS)
    block = Attribute(tuple)
    exact = Attribute(bool, False)
    result = Result(TENSOR)

    @property
    def blocks(self) -> tuple[int, ...]:
        """`block`, with an entry for every dimension of the source."""
        return _padded(self.block, len(shape_of(self.source)))

    @property
    def kept_dims(self) -> tuple[int, ...]:
        """The source's dimension behind each of the result's."""
        drops = len(shape_of(self.result)) < len(shape_of(self.source))
        return tuple(dim for dim, size in enumerate(self.blocks) if not drops or size != WHOLE)

    @property
    def divisors(self) -> tuple[int, ...]:
        """What each dimension of the source must be a multiple of."""
        return tuple(size if self.exact and size != WHOLE else 1 for size in self.blocks)

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        element = element_name(self.source)
        if element not in REDUCIBLE:
            raise self.error(
                f"cannot reduce {element}; the types are {', '.join(REDUCIBLE)}, so widen it first"
            )
        check_block(self, self.block, self.source)
        if self.kind == "mean" and (element.startswith("i") or max(self.block) > 1):
            raise self.error(
                f'has kind = "mean" for block = {list(self.block)} of {element}; a mean is of '
                "floats over whole axes, so take the sum and divide it"
            )
        if self.kind == "logsumexp" and element.startswith("i"):
            raise self.error(f'has kind = "logsumexp" for {element}; convert it to a float first')
        check_divides(self, shape_of(self.source), self.divisors)
        counts = tuple(map(count_blocks, shape_of(self.source), self.blocks))
        check_result_shape(self, self.result, [counts[dim] for dim in self.kept_dims])


class Slice(Op, name="gemm.slice"):
    """Every `step`-th row and column from `offset`; or one `part` of so many equal `parts`.

    Each attribute has two entries, for the last two axes. A step or a number of parts must divide
    its extent. A *split* is a slice with `parts`, of which only one entry is above 1.

        %odd = "gemm.slice"(%c) {offset = array<i64: 0, 1>, step = array<i64: 1, 2>}
            : (tensor<?x8xf32>) -> tensor<?x4xf32>
        %right = "gemm.slice"(%c) {part = array<i64: 0, 1>, parts = array<i64: 1, 2>}
            : (tensor<?x8xf32>) -> tensor<?x4xf32>
    """

    source = Operand(MATRICES)
    offset = Attribute(tuple, (0, 0))
    step = Attribute(tuple, (1, 1))
    part = Attribute(tuple, (0, 0))
    parts = Attribute(tuple, (1, 1))
    result = Result(MATRICES)

    @property
    def is_split(self) -> bool:
        return "parts" in self.attributes

    @property
    def divisors(self) -> tuple[int, ...]:
        """By how much each dimension of the source shrinks."""
        return _padded(self.parts if self.is_split else self.step, len(shape_of(self.source)))

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        if set(self.attributes) not in ({"offset", "step"}, {"part", "parts"}):
            raise self.error("needs either 'offset' and 'step', or 'part' and 'parts'")
        if self.is_split:
            if len(self.parts) != 2 or min(self.parts) != 1 or not 1 < max(self.parts) <= MAX_GATES:
                raise self.error(
                    f"has parts = {list(self.parts)}; it must be rows and columns, "
                    f"one of them 1 and the other from 2 to {MAX_GATES}"
                )
            check_below(self, "part", "parts")
        else:
            if len(self.step) != 2 or not set(self.step).issubset(STEPS):
                raise self.error(
                    f"has step = {list(self.step)}; it must be rows and columns, "
                    f"each one of {', '.join(map(str, STEPS))}"
                )
            check_below(self, "offset", "step")
        shape = tuple(map(count_blocks, shape_of(self.source), self.divisors))
        check_divides(self, shape_of(self.source), self.divisors)
        check_result_shape(self, self.result, shape)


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


def _padded(block: Sequence[int], rank: int) -> tuple[int, ...]:
    """An attribute that covers the last axes, with a 1 for each axis before them."""
    return (*(1,) * (rank - len(block)), *block)
