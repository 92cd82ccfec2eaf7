"""Applies the rule of cuts to IR: each kernel of a function, as a function of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from mlir import ir

from gemmc.dialect.analysis.axes import ProblemGraph, body_of, fields_of, products_of
from gemmc.dialect.analysis.extents import ALIGN, PACKED_AXIS, parameters_of
from gemmc.dialect.analysis.operand_chains import INTERLEAVED, operand_dtype
from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, is_packed, shape_of
from gemmc.dialect.ir.function_attrs import CARD, CONFIG, PERSISTENT, RAGGED_PARTS, TARGET
from gemmc.dialect.ops.problem import Matmul, Sweep, Transpose
from gemmc.dialect.ops.problem_views import ViewOp
from gemmc.dialect.plan.workload import DEFAULT_ALIGN, swap_last_two
from gemmc.dialect.rules.cuts import cut
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    MATMUL,
    Dataflow,
    Node,
    Packing,
    ProductOptions,
)
from gemmc.dialect.rules.one_kernel import is_one_kernel
from gemmc.dialect.rules.promises import promised_values
from gemmc.dialect.rules.segments import Segment
from gemmc.dialect.rules.views import Copy, share_memory, sharing
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import CONCAT, RANGE, Aliases


class OutlinedKernel(NamedTuple):
    """A kernel, and the value of the whole function that each of its arguments and results holds.

    It holds an intermediate transposed if that suits the product that loads it.
    """

    function: Any
    inputs: list[Value]
    outputs: list[Value]


def dataflow_of(function: ir.OpView, graph: ProblemGraph | None = None) -> Dataflow:
    """The function's nodes, with what its attributes and those of its products add."""
    graph = graph or ProblemGraph(body_of(function))
    nodes = list(graph.nodes)
    for number, (value, given) in enumerate(parameters_of(function)[: -len(graph.results)]):
        if is_packed(value):
            rank = nodes[number].ndim
            dim = cast(int, given.get(PACKED_AXIS, rank - 1))
            packing = Packing(dim - rank, None, INTERLEAVED in given)
            nodes[number] = nodes[number]._replace(dtype=operand_dtype(value), packing=packing)
    for number in (number for number, node in enumerate(nodes) if node.op == MATMUL):
        op = cast(Matmul, graph.values[number].owner)
        options = ProductOptions(*(getattr(op, name) for name in ProductOptions._fields))
        nodes[number] = nodes[number]._replace(options=options)
    return Dataflow(nodes, graph.results, list(map(shape_of, graph.values)))


def needs_cutting(function: ir.OpView) -> bool:
    return not is_one_kernel(dataflow_of(function))


def require_one_kernel(function: ir.OpView) -> None:
    if needs_cutting(function):
        raise Error("the function is several kernels; run gemm-cut-kernels first")


def outline_kernels(function: ir.OpView, module: ir.Module) -> list[OutlinedKernel]:
    """Adds the kernels of a function that needs cutting to another `module`, in their order."""
    graph = ProblemGraph(body_of(function))
    cuts = cut(dataflow_of(function, graph))
    parameters = parameters_of(function)
    returned = parameters[len(body_of(function).arguments) :]
    turned = {graph.values[number] for number in cuts.loaded if cuts.is_column_major(number)}
    turned -= {value for value, _ in parameters}
    attributes: dict[Value, dict[str, object]] = dict(reversed(parameters))
    attributes = _alignments(graph, cuts.aliases, attributes) | attributes

    kernels, promised = [], promised_values(graph.nodes, graph.results)
    for index, segment in enumerate(cuts.segments):
        inputs = [graph.values[number] for number in segment.inputs]
        if not index:  # A function takes all its arguments, even those that no kernel reads.
            read_by_any = {number for each in cuts.segments for number in each.inputs}
            inputs += [x for n, x in enumerate(body_of(function).arguments) if n not in read_by_any]
        outputs = [
            pair
            for value in (graph.values[number] for number in segment.outputs)
            for pair in [x for x in returned if x[0] == value]
            or [(value, attributes.get(value, {ALIGN: DEFAULT_ALIGN}))]
        ]
        attributes = dict(outputs) | attributes
        with ir.InsertionPoint(module.body), function.location:
            kernel = ir.Operation.create("func.func", regions=1).opview
            _fill(kernel, graph, segment, inputs, [value for value, _ in outputs], turned)
            write(kernel, "sym_name", f"{read(function, 'sym_name')}_kernel{index}")
            write(kernel, "sym_visibility", "private")
            write(kernel, "arg_attrs", [_ours(attributes[value]) for value in inputs])
            write(kernel, "res_attrs", [_ours(given) for _, given in outputs])
        if not promised.issuperset(segment.outputs):
            for product in (op for op in products_of(kernel) if op.symmetric):
                del product.attributes["symmetric"]
                product.symmetric_sums = True
        # A config is a product's.
        for name in (TARGET, CARD, PERSISTENT, RAGGED_PARTS, *[CONFIG] * (segment.swept is None)):
            if name in function.attributes:
                kernel.attributes[name] = function.attributes[name]
        kernels.append(OutlinedKernel(kernel, inputs, [value for value, _ in outputs]))
    return kernels


def _alignments(
    graph: ProblemGraph, aliases: Aliases, attributes: Mapping[Value, Mapping[str, object]]
) -> dict[Value, dict[str, object]]:
    """Arrays that share memory are as aligned as all the static sizes and starts among them let."""
    elements: dict[int, int] = {}
    members = sharing(aliases)
    for number in members:
        node, value, root = graph.nodes[number], graph.values[number], aliases.root(number)
        align = cast(int, attributes.get(value, {}).get(ALIGN, DEFAULT_ALIGN))
        sizes = [align // dtype_of_value(value).bytes, *(x for x in shape_of(value)[-1:] if x > 1)]
        sizes += node.block[:1] * (node.op == RANGE and node.detail == node.ndim - 1)
        elements[root] = math.gcd(elements.get(root, 0), *sizes)
    # Parts of one element put those after them anywhere.
    singles = {n for n in members if shape_of(graph.values[n])[-1] == 1}
    for alias in aliases.all:
        if alias.view.op == CONCAT and not singles.isdisjoint(alias.sources):
            elements[aliases.root(alias.value)] = 1
    return {
        (value := graph.values[n]): {
            ALIGN: dtype_of_value(value).bytes * (1 if n in singles else elements[aliases.root(n)])
        }
        for n in members
    }


def aliases_in(caller: ir.OpView, values: Sequence[Value]) -> tuple[Aliases, list[Copy]]:
    """Among the `values` of a function that calls kernels, which come operands first."""
    nodes = [
        Node(dtype="", ndim=0, operands=tuple(map(values.index, op.operands)), **fields_of(op))
        if isinstance(op := value.owner, ViewOp)
        else Node(ARGUMENT if isinstance(op, ir.Block) else MATMUL, "", 0)
        for value in values
    ]
    read_values = (x for op in body_of(caller) if not isinstance(op, ViewOp) for x in op.operands)
    *_, terminator = body_of(caller)
    results = list(map(values.index, terminator.operands))
    return share_memory(nodes, results, [values.index(x) for x in read_values if x in values])


def _fill(
    kernel: Any,
    graph: ProblemGraph,
    segment: Segment,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    turned: set[Value],
) -> None:
    types = [_transposed_type(value) if value in turned else value.type for value in inputs]
    body = ir.Block.create_at_start(kernel.regions[0], types, [value.location for value in inputs])

    def as_stored(original: Value, value: Value) -> Value:
        return (
            Transpose.emit([value], [_transposed_type(value)]).result
            if original in turned
            else value
        )

    def clone(number: int, operands: list[Value]) -> dict[int, Value]:
        op: Any = graph.values[number].owner
        copy = op.operation.clone(ip=ir.InsertionPoint.current)
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        return {graph.numbers[x]: own for x, own in zip(op.results, copy.results, strict=True)}

    def sweep(number: int, source: Value) -> Value:
        return Sweep.emit([source], [graph.values[number].type]).result

    with ir.InsertionPoint(body):
        arguments = zip(inputs, body.arguments, strict=True)
        given = {graph.numbers[x]: as_stored(x, own) for x, own in arguments}
        copies = segment.rebuild(graph.nodes, given, clone, sweep)
        results = [as_stored(value, copies[graph.numbers[value]]) for value in outputs]
        ir.Operation.create("func.return", operands=results)
    signature = ir.FunctionType.get(types, [value.type for value in results])
    write(kernel, "function_type", ir.TypeAttr.get(signature))


def _transposed_type(value: Value) -> ir.Type:
    return ir.RankedTensorType.get(list(swap_last_two(shape_of(value))), element_of(value))


def _ours(attributes: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if name.startswith("gemm.")}
