"""A problem-level function under construction, and what it may take from its host."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlir import ir

from gemmc.dialect.ir.attributes import to_attribute, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, element_type, shape_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import RESULT_TYPES, Transpose
from gemmc.dialect.plan.workload import K
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.labels import Folding, Frame, Labels, Size, fold, tensor_type
from gemmc.passes.linalg.ops import Structured
from gemmc.passes.linalg.remarks import Declined, blaming
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.linalg.terms import Read, Term, opened
from gemmc.passes.utils.rewriting import erase_unused
from gemmc.runtime.dtypes import ARRAY_TYPES, DTYPES

T = TypeVar("T")

SECOND_PRODUCT = "it multiplies the result of a product, which takes a kernel of its own"

NO_ARRAY = (
    "made only of constants and smaller tensors, and a kernel needs an array of its shape to run "
    "over; pass that tensor as an argument"
)

ARRAY_ELEMENTS = {dtype.mlir: dtype for dtype in ARRAY_TYPES.values()}
# An operand may also be packed, two to a byte.
OPERAND_ELEMENTS = ARRAY_ELEMENTS | {DTYPES["e2m1"].mlir: DTYPES["e2m1"]}
_CASTS = ("arith.ext", "arith.sitofp", "arith.uitofp", "linalg.yield")


@dataclass(frozen=True)
class Fused:
    """The kernel's value for a tensor that follows from the product, and that tensor's labels."""

    value: Value
    labels: Labels
    frame: Frame


@dataclass(frozen=True)
class Port:
    """A value of the host that the kernel takes or gives. A scalar has no folding."""

    value: Value
    folding: Folding | None

    @property
    def type(self) -> ir.Type:
        """The parameter's type. A tensor of `i1` would be packed there, so it takes a byte each."""
        element = without_index(element_of(self.value))
        if self.folding is None:
            return element
        return tensor_type(
            self.folding.folded, integer_type(8) if element == integer_type(1) else element
        )


class KernelBuilder:
    """Builds the function in a module of its own."""

    def __init__(self) -> None:
        self.module = ir.Module.create()
        with ir.InsertionPoint(self.module.body):
            self.function: Any = ir.Operation.create("func.func", regions=1).opview
        self.body = self.function.regions[0].blocks.append()
        self._arguments: dict[Port, Value] = {}
        self._results: dict[Port, Value] = {}

    def argument(self, port: Port) -> Value:
        if port not in self._arguments:
            self._arguments[port] = self.body.add_argument(port.type, port.value.location)
        return self._arguments[port]

    def result(self, port: Port, value: Value) -> Port:
        self._results[port] = value
        return port

    def take(self, port: Port) -> Value:
        argument = self.argument(port)
        if element_of(port.value) == integer_type(1) and ops.is_tensor(argument):
            return cast("gemm.convert", argument, integer_type(1))
        return argument

    def give(self, value: Value, fused: Fused) -> Port:
        if str(element_of(value)) not in (*RESULT_TYPES, "i1"):
            raise Declined(f"no kernel has a result of {element_of(value)}")
        folding, axes = fold(fused.labels, fused.frame, list(fused.frame))
        with ir.InsertionPoint(self.body):
            result = fused.value
            if element_of(result) == integer_type(1):
                result = cast("arith.extui", result, integer_type(8))
            if axes != tuple(fused.frame):
                result = transposed(result)
        return self.result(Port(value, folding), result)

    def close(self, results: Sequence[Port]) -> list[Port]:
        """Ends the body. Gives what is left of the arguments without the code that is unused."""
        with ir.InsertionPoint(self.body):
            ir.Operation.create("func.return", operands=[self._results[port] for port in results])
        erase_unused(self.function)
        return [port for port, value in self._arguments.items() if any(True for _ in value.uses)]

    def declare(self, name: str, arguments: Sequence[Port], results: Sequence[Port]) -> None:
        """After `close`, gives the function exactly these arguments."""
        for port in arguments:
            argument = self.body.add_argument(port.type, port.value.location)
            if port in self._arguments:
                self._arguments[port].replace_all_uses_with(argument)
        for _ in self._arguments:
            self.body.erase_argument(0)
        signature = ir.FunctionType.get([p.type for p in arguments], [p.type for p in results])
        write(self.function, "sym_name", name)
        write(self.function, "function_type", ir.TypeAttr.get(signature))


def without_index(element: ir.Type) -> ir.Type:
    return integer_type(64) if isinstance(element, ir.IndexType) else element


def like(value: Value, element: ir.Type) -> ir.Type:
    return (
        ir.RankedTensorType.get(list(shape_of(value)), element) if ops.is_tensor(value) else element
    )


def create(name: str, operands: Sequence[Value], type_: ir.Type, **attributes: Any) -> Value:
    given: Mapping[str, ir.Attribute] = {key: to_attribute(v) for key, v in attributes.items()}
    return ir.Operation.create(name, [type_], list(operands), dict(given)).result


def cast(name: str, value: Value, element: ir.Type) -> Value:
    """Casts a value, unless it has that element type already."""
    return value if element_of(value) == element else create(name, [value], like(value, element))


def constant(number: float, type_: ir.Type) -> Value:
    if isinstance(element_type(type_), ir.FloatType):
        return create("arith.constant", [], type_, value=ir.FloatAttr.get(type_, number))
    return create("arith.constant", [], type_, value=ir.IntegerAttr.get(type_, int(number)))


def transposed(value: Value) -> Value:
    *batch, rows, columns = shape_of(value)
    type_ = ir.RankedTensorType.get([*batch, columns, rows], element_of(value))
    return Transpose.emit([value], [type_]).result


@dataclass
class Scope:
    """One attempt at a kernel. A `whole` function's can take only that function's arguments.

    One that `spreads` totals back is a whole function's, or will be joined to others and cut anew.
    """

    sizes: SizeFacts
    whole: bool
    # Every product of the block that is still there.
    products: Set[ir.OpView]
    spreads: bool = True
    # Whether the host may transpose any of its arguments first.
    copies: bool = False
    kernel: KernelBuilder = field(default_factory=KernelBuilder)
    fused: dict[Value, Fused] = field(default_factory=dict)
    # What follows from the product and is not in the kernel, and so cannot be an argument of it.
    left: dict[Value, Declined] = field(default_factory=dict)
    # The ops that gave the values of both, in order.
    visited: list[ir.OpView] = field(default_factory=list)
    # The first user with side effects, past which nothing may move.
    barrier: ir.OpView | None = None
    # For each dynamic number of elements that a sum took in, a value that counts them.
    counts: dict[Size, Fused] = field(default_factory=dict)
    # Why the op that makes an argument could not be looked through.
    passed_over: dict[Value, Declined] = field(default_factory=dict)
    # Ops that are known to be in no product's epilogue.
    _free: set[Any] = field(default_factory=set)

    @property
    def is_part(self) -> bool:
        """Whether it will be joined to others."""
        return self.spreads and not self.whole

    def lone_axes(self, frame: Frame) -> tuple[str, ...]:
        """The axes of a tensor of one element. Parts pass it as a matrix, as no view has rank 0."""
        return tuple(frame)[-2:] if self.is_part else ()

    def resolve(self, term: Read, through: Callable[[Term], T], directly: Callable[[Read], T]) -> T:
        """Looks `through` the op that made a value if that works, else takes it `directly`."""
        op: Any = term.value.owner
        if term.value in self.fused:
            raise Declined(SECOND_PRODUCT)
        if isinstance(op, ir.Block):
            return directly(term)
        with blaming(op):
            try:
                if (inner := opened(term, self.sizes)) is not None:
                    return through(inner)
            except Declined as declined:
                if self.whole or term.value in self.left:
                    raise
                if self.is_part and not self._has_array(term.value):
                    raise Declined(f"it reads a tensor that is {NO_ARRAY}") from None
                self.passed_over[term.value] = Declined(declined.reason, op)
            return directly(term)

    def _has_array(self, value: Value) -> bool:
        """Whether a sweep could compute a tensor, as it follows from an array of its own size."""

        def sources(each: Value) -> list[Value]:
            return ops.viewed(each.owner) or ops.spanning_inputs(each.owner, self.sizes.shape)

        def is_array(each: Value) -> bool:
            if structured := Structured.of(op := each.owner):
                return bool(structured.reduced_loops(0))
            return not ops.name_of(op).startswith(ops.ELEMENTWISE) and not ops.viewed(op)

        return any(map(is_array, depth_first([value], sources)))

    def is_worth_repeating(self, value: Value) -> bool:
        """Whether the kernel should compute an input of its epilogue, and not load it."""
        op: Any = value.owner
        structured = Structured.of(op)
        if self.whole or value in self.left or structured is None or ops.is_view(op):
            return True
        if op not in self._free:
            if not self.products.isdisjoint(chain := list(depth_first([op], _elementwise_sources))):
                return False  # It belongs to that product's kernel.
            self._free.update(chain)
        if self.is_part:
            return True  # It may have no array, and the cuts are still to come.
        is_cast = all(ops.name_of(each).startswith(_CASTS) for each in structured.body)
        return is_cast or not structured.input_count or len({u.owner for u in value.uses}) == 1

    def check_available(self, value: Value, elements: Container[str] = ARRAY_ELEMENTS) -> None:
        if value in self.left:
            raise self.left[value]
        if self.whole and (name := ops.name_of(value.owner)):
            advice = "pass the data as an argument" if name == "arith.constant" else None
            raise Declined(advice or "a kernel cannot compute it on the way to its product")
        element = element_of(value) if ops.is_tensor(value) else without_index(value.type)
        if str(element) not in elements:
            raise Declined(f"no kernel takes an argument of {element}")

    def check_tensor(self, term: Read, frame: Frame, axes: list[str], copies: bool = False) -> None:
        """Declines what cannot be an argument. With `copies`, the host may transpose it first."""
        self.check_available(term.value)
        folding, _ = fold(term.labels, frame, axes, as_row=True)
        if not folding.is_view and (self.whole or not (copies or self.copies)):
            raise Declined("it reads a tensor in an order that would take a copy")

    def check_packed(self, term: Read, frame: Frame, axes: list[str]) -> None:
        """The same for a packed operand, whose bytes a kernel takes only as they lie."""
        self.check_available(term.value, OPERAND_ELEMENTS)
        folding, order = fold(term.labels, frame, axes, as_row=True)
        if not folding.is_view or order[-1] != K or not term.labels[-1]:
            raise Declined(f"a tensor of {element_of(term.value)} must have its summed axis last")

    def argument(self, term: Read, frame: Frame, axes: Sequence[str]) -> Value:
        """A tensor that `check_tensor` has accepted, with its dimensions along `axes`."""
        folding, order = fold(term.labels, frame, axes, as_row=True)
        value = self.kernel.take(Port(term.value, folding))
        return value if order == tuple(axes) else transposed(value)


def _elementwise_sources(op: Any) -> list[Any]:
    structured = Structured.of(op)
    if structured and not structured.reduced_loops(0):
        return [value.owner for value in structured.operands[: structured.input_count]]
    return [op.operands[0].owner] if ops.name_of(op) in (*ops.RESHAPES, ops.SLICE) else []
