from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from gemmc.dialect.analysis.axes import body_of, product_of
from gemmc.dialect.analysis.extents import SHAPE_HINT, extents_of, parameters_of
from gemmc.dialect.analysis.kernels import OutlinedKernel, needs_cutting, outline_kernels
from gemmc.dialect.analysis.signature import set_hints
from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.function_attrs import CONFIG, TARGET
from gemmc.dialect.ops.call import emit_call
from gemmc.dialect.ops.problem_views import ViewOp
from gemmc.dialect.rules.views import view_shape
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import recreate
from gemmc.runtime.errors import Error


class CutKernels(Pass):
    """Cuts a function into kernels, where `rules/cuts.py` finds that the fewest bytes move.

    Before:  @f: return matmul(truncf(relu(matmul(norm(x), v))), w)
    After:   @f_kernel0: return norm(sweep(x))
             @f_kernel1: return truncf(relu(matmul(a, v)))
             @f_kernel2: return matmul(b, w)
             @f:         a = f_kernel0(x); b = f_kernel1(a, v); return f_kernel2(b, w)

    Sizes that one kernel knows become hints of those that read its results. Kernels that come out
    equal, as the layers of a model do, are kept once.
    """

    name = "gemm-cut-kernels"

    def run_on_function(self, function: ir.OpView) -> None:
        if product_of(function) is None or not needs_cutting(function):
            return
        scratch = ir.Module.create()
        kernels = outline_kernels(function, scratch)
        _hand_on_sizes(function, kernels)

        *ops, terminator = body = body_of(function)
        taken = {read(op, "sym_name") for op in function.operation.block}
        names: dict[str, str] = {}
        values: dict[Value, list[Value]] = {argument: [argument] for argument in body.arguments}

        def known(value: Value) -> list[Value]:
            """A view is made again, of what the calls give."""
            if value not in values and isinstance(op := value.owner, ViewOp):
                sources = [known(source)[0] for source in op.operands]
                with ir.InsertionPoint(terminator):
                    values[value] = list(recreate(op, sources, [value.type]))
            return values[value]

        for kernel, inputs, outputs in kernels:
            name, type_ = (
                read(kernel, "sym_name"),
                ir.TypeAttr(kernel.attributes["function_type"]).value,
            )
            write(kernel, "sym_name", "kernel")
            if (text := str(kernel)) not in names:
                while name in taken:
                    name += "_"
                write(kernel, "sym_name", names.setdefault(text, name))
                kernel.move_before(function)
            with ir.InsertionPoint(terminator):
                results = emit_call(
                    names[text], ir.FunctionType(type_), [known(x)[0] for x in inputs]
                )
            for value, result in zip(outputs, results, strict=True):
                values.setdefault(value, []).append(result)
        for position, returned in enumerate(list(map(known, terminator.operands))):
            terminator.operands[position] = returned.pop(0)
        for op in reversed(ops):
            op.erase()
        for attribute in (TARGET, CONFIG):
            if attribute in function.attributes:
                del function.attributes[attribute]


def _hand_on_sizes(whole: ir.OpView, kernels: Sequence[OutlinedKernel]) -> None:
    hints = ((value, given.get(SHAPE_HINT)) for value, given in parameters_of(whole))
    shapes: dict[Value, tuple[int, ...]] = {x: hint for x, hint in hints if isinstance(hint, tuple)}

    def shape_for(value: Value) -> tuple[int, ...]:
        if value in shapes or not isinstance(op := value.owner, ViewOp):
            return shapes.get(value, shape_of(value))
        try:
            return view_shape(op.view, list(map(shape_for, op.operands)))
        except Error as error:
            raise op.error(f"{error}, as the hints have it") from None

    for function, inputs, outputs in kernels:
        extents = extents_of(function)
        parameters = [value for value, _ in parameters_of(function)]
        pairs = zip(parameters, [*inputs, *outputs], strict=True)
        used = [(own, value) for own, value in pairs if own in extents.of_value]
        known = extents.hinted | extents.static
        learnt = {
            label.axis: size
            for own, value in used
            for label, size in zip(extents.of_value[own], shape_for(value), strict=False)
            if label.is_full and size >= 0 and label.axis not in known
        }
        set_hints(function, **learnt)
        shapes |= {value: extents.shape(own, known | learnt) for own, value in used}
