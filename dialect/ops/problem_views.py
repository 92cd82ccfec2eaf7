"""Problem-level ops that no kernel computes: each result shares memory with the operands."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.ir.definition import Attribute, Op, Operand, Operands, Result
from gemmc.dialect.ir.elements import is_packed, shape_of
from gemmc.dialect.ops.problem_checks import (
    MAX_BLOCK,
    MAX_RANK,
    check_element_kept,
    check_result_shape,
    tensor,
)
from gemmc.dialect.rules.views import view_shape
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD, View


class Span(Op, name="gemm.span"):
    """The elements along `axis` from the first of `ends` to any second, or else to the last.

    A negative end counts from the axis's own. Both must lie in the axis, in order.

        %k = "gemm.span"(%c) {axis = 1, ends = array<i64: 64, 96>}
            : (tensor<?x?xf16>) -> tensor<?x32xf16>
    """

    source = Operand(tensor(1))
    axis = Attribute(int)
    ends = Attribute(tuple)
    result = Result(tensor(1))

    @property
    def view(self) -> View:
        return View(RANGE, self.axis, self.ends)

    def check(self) -> None:
        if len(self.ends) not in (1, 2) or max(map(abs, self.ends)) > MAX_BLOCK:
            raise self.error(f"has ends = {list(self.ends)}; it takes one or two, below 2^31")
        _check_view(self)


class Reshape(Op, name="gemm.reshape"):
    """The same elements, with `sizes` in place of `count` axes from `axis` on.

    One size may be -1, for what the others leave. A count of 0 adds axes of one element.

        %heads = "gemm.reshape"(%q) {axis = 1, count = 1, sizes = array<i64: -1, 16>}
            : (tensor<?x64xf16>) -> tensor<?x4x16xf16>
    """

    source = Operand(tensor(1))
    axis = Attribute(int)
    count = Attribute(int, among=range(MAX_RANK + 1))
    sizes = Attribute(tuple)
    result = Result(tensor(1))

    @property
    def view(self) -> View:
        return View(REFOLD, self.axis, self.sizes, self.count)

    def check(self) -> None:
        given = [size for size in self.sizes if size != -1]
        is_valid = all(0 < size <= MAX_BLOCK for size in given) and self.sizes.count(-1) < 2
        if not is_valid or not 0 < len(self.sizes) <= MAX_RANK:
            raise self.error(
                f"has sizes = {list(self.sizes)}; it takes 1 to {MAX_RANK}, each above 0 and "
                "below 2^31, or -1 for at most one"
            )
        _check_view(self)


class Concat(Op, name="gemm.concat"):
    """The sources one after another along `axis`.

    %both = "gemm.concat"(%low, %high) {axis = 1}
        : (tensor<?x8xf16>, tensor<?x8xf16>) -> tensor<?x16xf16>
    """

    sources = Operands(tensor(1))
    axis = Attribute(int)
    result = Result(tensor(1))

    @property
    def view(self) -> View:
        return View(CONCAT, self.axis)

    def check(self) -> None:
        _check_view(self)


ViewOp = Span | Reshape | Concat


def _check_view(op: ViewOp) -> None:
    view, sources, (result,) = op.view, list(op.operands), op.results
    if len(ranks := {len(shape_of(source)) for source in sources}) != 1:
        raise op.error("needs one operand or more, all of one rank")
    if not 0 <= view.axis <= (rank := ranks.pop()) - view.axes:
        raise op.error(f"has axis = {view.axis}, which leaves the source's {rank} axes")
    for source in sources:
        check_element_kept(op, source, result)
        if is_packed(source):
            raise op.error("takes no packed argument; pass the part as an argument")
    try:
        shape = view_shape(view, list(map(shape_of, sources)))
    except Error as error:
        raise op.error(str(error)) from None
    dynamic = ir.ShapedType.get_dynamic_size()
    check_result_shape(op, result, [dynamic if size < 0 else size for size in shape])
