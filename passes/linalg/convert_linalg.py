"""The pass, and how it turns a whole function into one kernel with the same name and parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.extents import SHAPE_HINT
from gemmc.dialect.ir.attributes import argument_attributes, read, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ops.problem_checks import MAX_RANK
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.fusion import Fusion, refusal
from gemmc.passes.linalg.inlining import inline_calls, is_referenced
from gemmc.passes.linalg.joining import join
from gemmc.passes.linalg.kernel import KernelBuilder, Port, Scope
from gemmc.passes.linalg.labels import Folding, Size
from gemmc.passes.linalg.obstacles import why_impure
from gemmc.passes.linalg.outlining import outline
from gemmc.passes.linalg.products import recognise
from gemmc.passes.linalg.remarks import Declined, Remark
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.linalg.views import add_copies
from gemmc.passes.utils.base import Pass
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

AUTO, ALWAYS, NEVER = "auto", "always", "never"
# On an argument or a result: {dtype = "bf16", shape = ["d0", "24", "64"], axes = [[0, 1], [2]]},
# the fields of the runtime's `Parameter`.
CALLER = "gemmc.caller"
# On an argument or a result of linalg, whose integers have no sign: the caller's are unsigned.
UNSIGNED = "gemmc.unsigned"


@dataclass(frozen=True)
class ConvertLinalg(Pass):
    """Rewrites each product of `linalg`, with the ops around it, as a problem-level function.

    A function that is one kernel is replaced. Any other keeps what does not fit and calls the rest;
    or, if nothing may be outlined, becomes one function for gemm-cut-kernels.

    Before:  %c = linalg.matmul ins(%x, %w) outs(%zeros)
             %y = linalg.generic ins(%c, %bias) { arith.addf }
             %p = linalg.softmax ins(%y)
    After:   func.func private @f_gemm0(...) { gemm.matmul, gemm.broadcast, arith.addf }
             %y = call @f_gemm0(%x, %w, %bias)
             %p = linalg.softmax ins(%y)
    """

    name = "convert-linalg-to-gemm"
    outline: str = field(
        default=AUTO,
        metadata={
            "help": "'always' keeps every function's type; 'never' fails unless all of it fits"
        },
    )

    def __post_init__(self) -> None:
        if self.outline not in (AUTO, ALWAYS, NEVER):
            raise Error(
                f"option 'outline' of pass '{self.name}' is '{self.outline}'; "
                f"it must be {AUTO}, {ALWAYS} or {NEVER}"
            )

    def run(self, module: ir.Operation) -> None:
        self.convert(module)

    def convert(self, module: ir.Operation) -> list[Remark]:
        """Runs the pass, and tells why ops stayed out."""
        remarks = []
        if has_linalg(module):
            with module.context:
                inline_calls(module, with_products=self.outline == NEVER)
        for op in list(module.regions[0].blocks[0]):
            if op.operation.name == "func.func" and has_linalg(op.operation):
                with op.context, op.location:
                    remarks += self._convert(op, module)
        return remarks

    def _convert(self, function: ir.OpView, module: ir.Operation) -> list[Remark]:
        # Folding changes a function's type, which those that refer to it would not follow.
        if self.outline == NEVER or (self.outline == AUTO and not is_referenced(function, module)):
            try:
                _replace(function, may_cut=self.outline == NEVER)
                return []
            except LocatedError:
                if self.outline == NEVER:
                    raise
        return outline(function)


def has_linalg(root: ir.Operation) -> bool:
    found = False

    def visit(op: ir.Operation) -> ir.WalkResult:
        nonlocal found
        found = op.name.startswith("linalg.")
        if op.name == "gpu.module":
            return ir.WalkResult.SKIP
        return ir.WalkResult.INTERRUPT if found else ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _replace(function: ir.OpView, may_cut: bool) -> None:
    """Replaces a function, or changes nothing and raises a `LocatedError` at what is in the way."""
    problem = f"@{read(function, 'sym_name')} cannot be compiled whole"
    scratch = ir.Module.create()
    try:
        kernel = _whole(function, scratch, may_cut)
    except Declined as declined:
        if op := declined.op:
            problem = f"'{op.operation.name}' does not fit, so {problem}"
        raise LocatedError((op or function).location, f"{problem}: {declined.reason}") from None
    except LocatedError as error:
        place = ir.Location.file(*error.position) if error.position else function.location
        raise LocatedError(place, f"{problem}: {error.message}") from None
    kernel.function.move_before(function)
    function.erase()


def _whole(function: ir.OpView, scratch: ir.Module, may_cut: bool) -> KernelBuilder:
    block, *others = function.regions[0].blocks
    if others:
        raise Declined("it has several blocks")
    sizes = SizeFacts(block, stretches=False)
    *body, terminator = block
    for op in body:
        if not ops.is_pure(op) and not sizes.is_proven(op):
            raise why_impure(op)
    products = {op: found for op in body if (found := recognise(op, sizes))}
    if not products:
        raise Declined("none of its linalg ops is a sum of products")
    members = list(products)
    fusion = Fusion(body[body.index(members[0]) :], products, members, sizes, whole=True)
    for rows in fusion.row_counts():
        with suppress(Declined, LocatedError):
            scope = fusion.attempt(rows, {})
            results = [_result(value, scope) for value in terminator.operands]
            return _finish(function, scope, results, may_cut=False)
    if not may_cut:
        raise Declined("it is not one kernel")
    try:
        return _joined(function, scratch, apart=False)
    except LocatedError:
        # Parts that are each legal may join into one kernel that is not, as `y` and `y + y.T` do.
        return _joined(function, scratch, apart=True)


def _joined(function: ir.OpView, scratch: ir.Module, apart: bool) -> KernelBuilder:
    copy: Any = function.operation.clone(ip=ir.InsertionPoint(scratch.body))
    return _finish(copy, *join(copy, apart), may_cut=True)


def _finish(
    function: ir.OpView, scope: Scope, results: Sequence[Port], may_cut: bool
) -> KernelBuilder:
    kernel, block = scope.kernel, function.regions[0].blocks[0]
    used = kernel.close(results)
    if may_cut:
        add_copies(kernel.body)
    arguments = [_argument(value, used, scope) for value in block.arguments]
    kernel.declare(read(function, "sym_name"), arguments, results)
    for name in function.attributes:
        if name not in kernel.function.attributes:
            kernel.function.attributes[name] = function.attributes[name]
    given = argument_attributes(function) + argument_attributes(function, "res_attrs")
    views = _callers_views(arguments, results, given)
    entries = list(map(_attributes, [*arguments, *results], given, views))
    for key, part in (
        ("arg_attrs", entries[: len(arguments)]),
        ("res_attrs", entries[len(arguments) :]),
    ):
        if any(part):
            write(kernel.function, key, part)
    if error := refusal(kernel, may_cut):
        raise error
    return kernel


def _result(value: Value, scope: Scope) -> Port:
    if value not in scope.fused:
        raise Declined("one of its results is not in the product's kernel")
    return scope.kernel.give(value, scope.fused[value])


def _argument(value: Value, used: Sequence[Port], scope: Scope) -> Port:
    ports = [port for port in used if port.value == value]
    if len(ports) > 1:
        raise Declined("one kernel cannot read an argument in two shapes")
    if ports:
        return ports[0]
    scope.check_available(value)
    shape = scope.sizes.shape(value)
    dims = tuple(range(len(shape)))
    groups = (dims[:-1], dims[-1:]) if len(dims) > MAX_RANK else tuple((dim,) for dim in dims)
    return Port(value, Folding(shape, groups) if ops.is_tensor(value) else None)


def _attributes(port: Port, given: dict[str, Any], view: dict[str, Any]) -> dict[str, Any]:
    """A parameter's attributes. A hint is in the caller's shape, so it folds too."""
    hint = given.get(SHAPE_HINT)
    if port.folding and isinstance(hint, tuple) and len(hint) == len(port.folding.shape):
        folded = tuple(math.prod(hint[dim] for dim in group) for group in port.folding.groups)
        given = given | {SHAPE_HINT: folded}
    return given | view


def _callers_views(
    arguments: Sequence[Port], results: Sequence[Port], given: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Each parameter's attributes: none at all if the kernel's own types are the caller's.

    Otherwise every tensor has them, so that their sizes share names.
    """
    ports = [*arguments, *results]
    tensors = [(port, port.folding) for port in ports if port.folding]
    is_plain = (f.changes_nothing and dtype_of_value(x.value).name != "bool" for x, f in tensors)
    if all(is_plain) and not any(UNSIGNED in each for each in given):
        return [{} for _ in ports]
    named = {size.symbols for size in _sizes(arguments) if size.factor == 1}
    if any((symbol,) not in named for size in _sizes(ports) for symbol in size.symbols):
        raise Declined("it both folds axes and divides a dynamic size; make that size static")
    pairs = zip(ports, given, strict=True)
    return [{CALLER: _view(port, UNSIGNED in own)} if port.folding else {} for port, own in pairs]


def _sizes(ports: Sequence[Port]) -> list[Size]:
    return [size for port in ports if port.folding for size in port.folding.shape]


def _view(port: Port, is_unsigned: bool) -> dict[str, Any]:
    """A packed array counts bytes along its last axis."""
    assert port.folding is not None
    dtype, shape = dtype_of_value(port.value), list(port.folding.shape)
    name = f"u{dtype.bits}" if is_unsigned and dtype.kind == "signed" else dtype.name
    if name not in DTYPES:
        raise Declined(f"no array of a kernel's has type {name}")
    if dtype.packed:
        if (size := shape[-1].over(Size(dtype.per_byte))) is None:
            raise Declined(f"the last dimension of a tensor of {dtype.mlir} must fill whole bytes")
        name, shape[-1] = "u8", size
    return {
        "dtype": name,
        "shape": list(map(str, shape)),
        "axes": list(map(list, port.folding.groups)),
    }
