"""Replaces each product of a block, and what fuses with it, by a call of a new function."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from mlir import ir
from mlir.dialects import linalg

from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import position_of
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.function_attrs import CONFIG, TARGET
from gemmc.dialect.ir.limits import MAX_GATES
from gemmc.dialect.ir.scf_builder import values_read
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.fusion import Fusion, refusal
from gemmc.passes.linalg.kernel import Port, Scope, cast, constant, create
from gemmc.passes.linalg.labels import ONE, Folding, Shape, Size, tensor_type
from gemmc.passes.linalg.ops import Structured
from gemmc.passes.linalg.products import LinalgProduct, recognise
from gemmc.passes.linalg.remarks import Declined, Remark
from gemmc.passes.linalg.sizes import SizeFacts


def outline(function: ir.OpView) -> list[Remark]:
    """Gives a remark for each op next to a product that is still there afterwards."""
    return [
        Remark(position_of(declined.op.location), declined.message)
        for block in list(_blocks_in(function))
        for declined in Outliner(function, block, joins=False).run()
        if declined.op
    ]


def _blocks_in(op: ir.OpView) -> Iterator[ir.Block]:
    """The blocks that hold a linalg op and can call a function, innermost first."""
    for block in (block for region in op.regions for block in region):
        for child in block:
            if ops.name_of(child).startswith(("scf.", "affine.")):
                yield from _blocks_in(child)
        if any(map(Structured.of, block)):
            yield block


class Outliner:
    """Outlines one block. If the caller `joins` the kernels, they will be cut anew."""

    def __init__(self, function: ir.OpView, block: ir.Block, joins: bool) -> None:
        self._function = function
        self._block = block
        self._joins = joins
        self.sizes = SizeFacts(block, stretches=not joins)
        self._site = CallSite(block, self.sizes)
        self._products = {op: found for op in block if (found := recognise(op, self.sizes))}
        # Not a dictionary: an op's hash changes with its operands.
        self._remarks: list[Declined] = []
        # Of those, the ones for an op that could not start a kernel.
        self.failures: list[Declined] = []

    def run(self) -> list[Declined]:
        """Outlines the products. Gives the first reason for each op that stays."""
        while self._products:
            first = next(iter(self._products))
            if not self.outline(Fusion, [first, *self._partners(first)][:MAX_GATES]):
                del self._products[first]
        remarks = {declined.op: declined for declined in reversed(self._remarks)}
        return [remarks[op] for op in self._block if op in remarks]

    def outline(self, kind: Callable[..., Fusion], members: list[ir.OpView]) -> bool:
        first, body = members[0], list(self._block)
        rest = body[body.index(first) :]
        fusion = kind(rest, self._products, members, self.sizes, False, self._joins)
        try:
            selection = _select(fusion, self._site)
        except Declined as declined:
            self.failures.append(Declined(declined.reason, first))
            self._note(self.failures[-1:])
            return False
        before = (selection.scope.passed_over.get(port.value) for port in selection.arguments)
        self._note([*filter(None, before), *selection.reasons])
        with first.location:
            self._replace(selection, body)
        return True

    def _partners(self, first: ir.OpView) -> list[ir.OpView]:
        """The later products that share an operand with one, and whose results meet its own."""

        def sources(op: Any) -> set[Any]:
            return {_behind(value) for value in list(op.operands)[:-1] if ops.is_tensor(value)}

        def users(op: Any) -> list[Any]:
            found = (user for value in op.results for user in ops.users_in(self._block, value))
            return [user for user in found if user and ops.is_pure(user)]

        def reach(op: ir.OpView) -> set[Any]:
            def onward(each: Any) -> list[Any]:
                return [] if each != op and each in self._products else users(each)

            return set(depth_first([op], onward))

        sharing = [op for op in self._products if op != first and sources(op) & sources(first)]
        return [op for op in sharing if (reach(op) & reach(first)) - (self._products.keys() - {op})]

    def _note(self, reasons: Iterable[Declined]) -> None:
        self._remarks += (declined for declined in reasons if declined.op)

    def _replace(self, selection: KernelSelection, body: list[ir.OpView]) -> None:
        kernel, stem = selection.scope.kernel.function, read(self._function, "sym_name")
        taken = {read(op, "sym_name") for op in self._function.operation.block}
        name = next(name for number in count() if (name := f"{stem}_gemm{number}") not in taken)
        write(kernel, "sym_name", name)
        write(kernel, "sym_visibility", "private")
        write(kernel, "no_inline", ir.UnitAttr.get())
        for key in (TARGET, CONFIG):
            if key in self._function.attributes:
                kernel.attributes[key] = self._function.attributes[key]
        kernel.move_before(self._function)

        # The call follows its last argument, and what stays of the product's users follows it.
        inputs = {selection.scope.visited[0], *(port.value.owner for port in selection.arguments)}
        place = max(position for position, op in enumerate(body) if op in inputs) + 1
        with ir.InsertionPoint(body[place]):
            values = self._site.call(name, selection.arguments, selection.results)
        for op in list(self._block)[place : place - len(body)]:
            self.sizes.learn(op)
        for op in selection.staying:
            if op.is_before_in_block(body[place]):
                op.move_before(body[place])
        for port, value in zip(selection.results, values, strict=True):
            self.sizes.equate(self.sizes.shape(value), self.sizes.shape(port.value))
            port.value.replace_all_uses_with(value)
        self._products = {op: self._reread(found) for op, found in self._products.items()}
        self._erase_unused(set(selection.scope.visited).difference(selection.staying), body)

    def _reread(self, found: LinalgProduct) -> LinalgProduct:
        operands = tuple(found.op.operands)
        return replace(found, structured=replace(found.structured, operands=operands))

    def _erase_unused(self, doomed: set[Any], body: list[ir.OpView]) -> None:
        """Erases the ops that the call replaces, and those that only they used."""
        own = set(body)
        for op in reversed(body):
            is_unused = op in doomed and not any(True for x in op.results for _ in x.uses)
            if is_unused and ops.is_pure(op):
                doomed.update(own.intersection(value.owner for value in values_read(op)))
                doomed.remove(op)
                own.remove(op)
                self.sizes.forget(op)
                self._products.pop(op, None)
                self._remarks = [entry for entry in self._remarks if entry.op != op]
                self.failures = [entry for entry in self.failures if entry.op != op]
                op.erase()


def _behind(value: Any) -> Any:
    """The tensor that a value is a cast or a view of."""
    while True:
        structured = Structured.of(op := value.owner)
        is_unary = structured and structured.input_count == 1 and not structured.reduced_loops(0)
        if not is_unary and ops.name_of(op) not in ops.RESHAPES:
            return value
        value = op.operands[0]


@dataclass(frozen=True)
class KernelSelection:
    """The part of a block that becomes one kernel.

    `staying` are the visited ops that the host still needs, and `reasons` say why.
    """

    scope: Scope
    arguments: list[Port]
    results: list[Port]
    staying: list[ir.OpView]
    reasons: list[Declined]

    @property
    def size(self) -> int:
        fused = {value.owner for value in self.scope.fused}
        return len(fused.difference(self.staying))


def _select(fusion: Fusion, site: CallSite) -> KernelSelection:
    """The largest kernel. Raises if there is none, even of the product alone."""
    found, declined = [], Declined("it is empty")
    for rows in fusion.row_counts():
        try:
            found.append(_legal_selection(fusion, rows, site))
        except Declined as error:
            declined = error
            continue
        if not found[-1].reasons:
            break
    if not found:
        raise declined
    return max(found, key=lambda selection: selection.size)


def _legal_selection(fusion: Fusion, rows: Size, site: CallSite) -> KernelSelection:
    """Bars each op with which the kernel first becomes illegal, until it is legal."""
    barred: dict[ir.OpView, str] = {}

    def tried(bars: Mapping[ir.OpView, str]) -> tuple[KernelSelection, str | None]:
        selection = _selection(fusion.attempt(rows, bars), fusion, site)
        error = refusal(selection.scope.kernel)
        return selection, error.message if error else None

    while True:
        selection, reason = tried(barred)
        if reason is None:
            return selection
        owners = {value.owner for value in selection.scope.fused}
        fused: list[Any] = [op for op in selection.scope.visited if op in owners]

        def up_to(last: int, fused: list[Any] = fused) -> str | None:
            return tried(barred | dict.fromkeys(fused[last + 1 :], ""))[1]

        culprit = bisect.bisect_left(range(len(fused) - 1), True, key=lambda n: bool(up_to(n)))
        barred[fused[culprit]] = up_to(culprit) or reason


def _selection(scope: Scope, fusion: Fusion, site: CallSite) -> KernelSelection:
    """Works back from the host's uses. An op that cannot hand its results over stays, too."""
    block, visited = fusion.ops[0].operation.block, set(scope.visited)
    staying: dict[ir.OpView | None, None] = {}
    results: list[Port] = []
    reasons = []
    if scope.barrier and scope.barrier != fusion.ops[-1]:
        reasons.append(Declined("it may have side effects", scope.barrier))

    def is_needed(value: Value) -> bool:
        return any(user in staying or user not in visited for user in ops.users_in(block, value))

    for op in reversed(scope.visited):
        needed = list(filter(is_needed, op.results))
        is_free = op != fusion.members[0] and ops.is_view(op)
        if not len(op.results) or (needed and is_free and needed[0] in scope.fused):
            staying[op] = None
            continue
        try:
            results[:0] = [_result(value, scope, site) for value in needed]
        except Declined as declined:
            declined.op = declined.op or op
            if op == fusion.members[0]:
                raise
            staying[op] = None
            reasons.append(declined)
    if not results:
        raise Declined("nothing uses its result", fusion.members[0])
    arguments = scope.kernel.close(results)
    scope.kernel.declare("kernel", arguments, results)
    ordered = [op for op in scope.visited if op in staying]
    return KernelSelection(scope, arguments, results, ordered, reasons[::-1])


def _result(value: Value, scope: Scope, site: CallSite) -> Port:
    if value in scope.left:
        raise scope.left[value]
    port = scope.kernel.give(value, scope.fused[value])
    if port.folding and not site.can_unfold(port.folding):
        raise Declined("the dynamic sizes of its result are not at hand where the kernel is called")
    return port


class CallSite:
    """Calls a kernel from `block`: folds the arguments, and unfolds the results."""

    def __init__(self, block: ir.Block, sizes: SizeFacts) -> None:
        self._arguments = [(value, sizes.shape(value)) for value in block.arguments]

    def can_unfold(self, folding: Folding) -> bool:
        """Whether each of a result's dynamic sizes can be had from a tensor that is at hand."""
        shapes = [folding.folded, *(shape for _, shape in self._arguments)]
        known = [size for shape in shapes for size in shape]
        dynamic = (size for size in folding.shape if size.static is None)
        return all(any(_static_ratio(each, size) for each in known) for size in dynamic)

    def call(self, name: str, arguments: Sequence[Port], results: Sequence[Port]) -> list[Value]:
        operands = list(map(self._fold, arguments))
        callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
        op = ir.Operation.create("func.call", [port.type for port in results], operands, callee)
        return list(map(self._unfold, op.results, results))

    def _fold(self, port: Port) -> Value:
        if port.folding is None:
            return cast("arith.index_cast", port.value, port.type)
        shape, folded = port.folding.shape, port.folding.folded
        value = _retyped(port.value, tensor_type(shape, element_of(port.value)))
        order, ends = _in_order(port.folding)
        value = self._transposed(value, shape, order)
        if (ordered := tuple(shape[dim] for dim in order)) != folded:
            value = _collapsed(value, ordered, ends, _squeezed(folded))
            value = self._expanded(value, _squeezed(folded), _proper_dims(folded), folded)
        return cast("arith.extui", value, ir.ShapedType(port.type).element_type)

    def _unfold(self, value: Value, port: Port) -> Value:
        assert port.folding is not None, "a result is a tensor"
        shape, folded = port.folding.shape, port.folding.folded
        value = cast("arith.trunci", value, element_of(port.value))
        order, ends = _in_order(port.folding)
        if (ordered := tuple(shape[dim] for dim in order)) != folded:
            value = _collapsed(value, folded, _proper_dims(folded), _squeezed(folded))
            value = self._expanded(value, _squeezed(folded), ends, ordered)
        value = self._transposed(value, ordered, [order.index(dim) for dim in range(len(order))])
        return _retyped(value, port.value.type)

    def _transposed(self, value: Value, shape: Shape, order: list[int]) -> Value:
        if order == sorted(order):
            return value
        result = [shape[dim] for dim in order]
        sizes = self._dynamic_sizes(result, value, shape)
        empty = create("tensor.empty", sizes, tensor_type(result, element_of(value)))
        moved: Value = linalg.transpose(value, outs=[empty], permutation=order).results[0]
        return moved

    def _expanded(self, value: Value, shape: Shape, ends: Sequence[int], result: Shape) -> Value:
        if shape == result:
            return value
        return create(
            "tensor.expand_shape",
            [value, *self._dynamic_sizes(result, value, shape)],
            tensor_type(result, element_of(value)),
            reassociation=_reassociation(ends, len(result)),
            static_output_shape=tuple(size.in_type for size in result),
        )

    def _dynamic_sizes(self, wanted: Iterable[Size], value: Value, shape: Shape) -> list[Value]:
        index = ir.IndexType.get()
        tensors = [(value, shape), *self._arguments]
        values = []
        for size in (size for size in wanted if size.static is None):
            ratio, _, tensor, dim = min(
                (ratio, place, tensor, dim)
                for place, (tensor, sizes) in enumerate(tensors)
                for dim, known in enumerate(sizes)
                if (ratio := _static_ratio(known, size))
            )
            found = create("tensor.dim", [tensor, constant(dim, index)], index)
            if ratio > 1:
                found = create("arith.divui", [found, constant(ratio, index)], index)
            values.append(found)
        return values


def _static_ratio(known: Size, size: Size) -> int | None:
    ratio = known.over(size)
    return ratio.static if ratio else None


def _in_order(folding: Folding) -> tuple[list[int], list[int]]:
    """A permutation after which the groups follow one another, and where each then ends."""
    order = folding.order
    dims = list(range(len(folding.shape)))
    if order != sorted(order):
        dims = order + [dim for dim in dims if dim not in order]
    return dims, [dims.index(group[-1]) for group in folding.groups if group]


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != ONE)


def _proper_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size != ONE]


def _reassociation(ends: Sequence[int], rank: int) -> list[list[int]]:
    """The groups of a reshape. Dimensions of extent 1 join the group after them, or the last."""
    starts = [0, *(end + 1 for end in ends[:-1])] if ends else []
    return [list(range(a, b)) for a, b in zip(starts, [*starts[1:], rank], strict=False)]


def _collapsed(value: Value, shape: Shape, ends: Sequence[int], result: Shape) -> Value:
    if shape == result:
        return value
    groups, type_ = _reassociation(ends, len(shape)), tensor_type(result, element_of(value))
    return create("tensor.collapse_shape", [value], type_, reassociation=groups)


def _retyped(value: Value, type_: ir.Type) -> Value:
    return value if value.type == type_ else create("tensor.cast", [value], type_)
