"""Problem-level ops with which an epilogue works on heads. `rules/heads.py` says where they can."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.ir.definition import Attribute, Op, Operand, Result
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.limits import CROP_UNIT
from gemmc.dialect.ops.problem_checks import (
    MATRICES,
    MAX_BLOCK,
    WINDOWS,
    check_divides,
    check_element_kept,
    check_result_shape,
)


class Exchange(Op, name="gemm.exchange"):
    """Along `axis`, the two halves of each `window` change places, as a rotary embedding needs.

    So element `i` comes from `i ^ (window / 2)`. The window must divide the axis. The op also
    applies to tiles.

        %turned = "gemm.exchange"(%c) {axis = 1, window = 128}
            : (tensor<?x?xf32>) -> tensor<?x?xf32>
    """

    source = Operand(MATRICES)
    axis = Attribute(int)
    window = Attribute(int, among=WINDOWS)
    result = Result(source)

    def check(self) -> None:
        shape = shape_of(self.source)
        _check_matrix_axis(self, self.axis, shape)
        check_divides(self, shape[: self.axis + 1], (*[1] * self.axis, self.window))


class Crop(Op, name="gemm.crop"):
    """The range between two `ends` along `axis`, which only the tiles within it compute and store.

    Unlike a `gemm.span`, it needs no source in memory. Work that follows it is a later kernel's.
    Its start is a multiple of 64, so that what a warp stores at once lies on one side of it.

        %k = "gemm.crop"(%c) {axis = 1, ends = array<i64: 4096, 5120>}
            : (tensor<?x?xbf16>) -> tensor<?x1024xbf16>
    """

    source = Operand(MATRICES)
    axis = Attribute(int)
    ends = Attribute(tuple)
    result = Result(MATRICES)

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        shape = list(shape_of(self.source))
        _check_matrix_axis(self, self.axis, shape)
        extent = MAX_BLOCK if shape[self.axis] < 0 else shape[self.axis]
        if len(self.ends) != 2 or not 0 <= self.ends[0] < self.ends[1] <= extent:
            raise self.error(
                f"has ends = {list(self.ends)}; it takes a start and a later stop, "
                f"from 0 to {extent}"
            )
        if self.ends[0] % CROP_UNIT:
            raise self.error(
                f"starts at {self.ends[0]}; that must be a multiple of {CROP_UNIT}, "
                "so write 'gemm.span'"
            )
        shape[self.axis] = self.ends[1] - self.ends[0]
        check_result_shape(self, self.result, shape)


def _check_matrix_axis(op: Op, axis: int, shape: Sequence[int]) -> None:
    if axis not in (rows := len(shape) - 2, rows + 1):
        raise op.error(f"has axis = {axis}; it is {rows} for rows or {rows + 1} for columns")
