"""A problem-level function under construction, in a module of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from gemmc.dialect.ir.attributes import to_attribute, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, element_type, shape_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import RESULT_TYPES, Transpose
from gemmc.passes.linalg.labels import Folding, Frame, Labels, fold, tensor_type
from gemmc.passes.linalg.ops import is_tensor
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.utils.rewriting import erase_unused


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
    def __init__(self) -> None:
        self.module = ir.Module.create()
        with ir.InsertionPoint(self.module.body):
            self.function: Any = ir.Operation.create("func.func", regions=1).opview
        self.body = self.function.regions[0].blocks.append()
        self._arguments: dict[Port, Value] = {}
        self._results: dict[Port, Value] = {}

    def take(self, port: Port) -> Value:
        if port not in self._arguments:
            self._arguments[port] = self.body.add_argument(port.type, port.value.location)
        argument = self._arguments[port]
        if element_of(port.value) == integer_type(1) and is_tensor(argument):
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
        self._results[port := Port(value, folding)] = result
        return port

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
    return ir.RankedTensorType.get(list(shape_of(value)), element) if is_tensor(value) else element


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
