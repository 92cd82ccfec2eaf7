"""Applies the table of axes to IR: which problem axis each dimension of each value runs along."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.ops.problem import (
    Append,
    Broadcast,
    Matmul,
    PerGroup,
    Reduce,
    Scale,
    Slice,
    Sweep,
    Take,
    Transpose,
)
from gemmc.dialect.ops.problem_heads import Crop, Exchange
from gemmc.dialect.ops.problem_views import ViewOp
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.dialect.rules.axes import (
    Label,
    Labels,
    Uses,
    axes_of,
    operand_labels,
    result_labels,
    rule_of,
    uses_of,
)
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    BROADCAST,
    CROP,
    EXCHANGE,
    MATMUL,
    PER_GROUP,
    POOL,
    REDUCE,
    ROOTS,
    SCALE,
    SLICE,
    SPLIT,
    SWEEP,
    SWIZZLED,
    TAKE,
    Node,
    ancestors,
    depth_first,
)

T = TypeVar("T")

Axes = tuple[str, ...]
_PRODUCT_LABELS = Label(BATCH), Label(M), Label(N)


class Use(NamedTuple):
    """A value, with the axis of each of its dimensions."""

    value: Value
    axes: Axes


class Range(NamedTuple):
    """Some of a product's rows or columns."""

    axis: str
    start: int
    stop: int


def body_of(function: ir.OpView) -> ir.Block:
    return function.regions[0].blocks[0]


def products_of(function: ir.OpView) -> list[Matmul]:
    """The function's products, grouped or not. It has none unless it is at the problem level."""
    return [op for block in function.regions[0].blocks for op in block if isinstance(op, Matmul)]


def product_of(function: ir.OpView) -> Matmul | None:
    """The first product. A kernel's others have its types, its options and one of its operands."""
    blocks = function.regions[0].blocks
    return next((op for block in blocks for op in block if isinstance(op, Matmul)), None)


def sweep_of(function: ir.OpView) -> Sweep | None:
    """The first sweep. A kernel's others take its config."""
    blocks = function.regions[0].blocks
    return next((op for block in blocks for op in block if isinstance(op, Sweep)), None)


def is_problem(op: ir.OpView) -> bool:
    """Whether an op is a function at the problem level."""
    return op.operation.name == "func.func" and bool(product_of(op) or sweep_of(op))


def grouped_axis_of(function: ir.OpView) -> str | None:
    return product.grouped_axis if (product := product_of(function)) else None


class ProblemGraph:
    """A problem-level body whose ops and types are legal, as the nodes that the rules take."""

    def __init__(self, body: ir.Block) -> None:
        self.values: list[Value] = list(body.arguments)
        self.nodes: list[Node] = []
        self.numbers = {value: number for number, value in enumerate(self.values)}
        # Few types recur, and reading one is slow.
        typed: dict[ir.Type, Node] = {}

        def node_for(value: Value) -> Node:
            if (type_ := value.type) not in typed:
                dtype, is_tensor = dtype_of_value(value).name, isinstance(type_, ir.ShapedType)
                typed[type_] = Node(ARGUMENT, dtype, len(shape_of(value)), is_tensor=is_tensor)
            return typed[type_]

        self.nodes += [node_for(value)._replace(detail=at) for at, value in enumerate(self.values)]
        *ops, terminator = body
        for op in ops:
            operands = tuple(self.numbers[operand] for operand in op.operands)
            for result in op.results:
                self.numbers[result] = len(self.nodes)
                self.values.append(result)
                self.nodes.append(node_for(result)._replace(operands=operands, **fields_of(op)))
        self.results = [self.numbers[value] for value in terminator.operands]

    @cached_property
    def known(self) -> dict[int, Labels]:
        """The labels of every node that takes its elements or its shape from a product."""
        known: dict[int, Labels] = {}
        for number, node in enumerate(self.nodes):
            given = [known.get(operand) for operand in node.operands]
            if node.op in ROOTS:
                known[number] = _PRODUCT_LABELS[-node.ndim :]
            elif (labels := result_labels(self.nodes, number, given)) is not None:
                known[number] = labels
        return known

    @cached_property
    def uses(self) -> Uses:
        return uses_of(self.nodes, self.results, self.known)

    @cached_property
    def results_by_sweep(self) -> list[list[int]]:
        """For each sweep, the positions of the results that depend on it."""
        sweeps = [number for number, node in enumerate(self.nodes) if node.op == SWEEP]
        behind = [set(ancestors(self.nodes, [result])) for result in self.results if sweeps]
        return [[at for at, each in enumerate(behind) if sweep in each] for sweep in sweeps]


def dependent_labels(body: ir.Block) -> dict[Value, Labels]:
    graph = ProblemGraph(body)
    return {graph.values[number]: labels for number, labels in graph.known.items()}


def dependent_axes(body: ir.Block) -> dict[Value, Axes]:
    return {value: axes_of(labels) for value, labels in dependent_labels(body).items()}


def labelled_uses(function: ir.OpView) -> dict[Use, Labels]:
    """Every use that the results need, if only for its shape, with operands first."""
    graph = ProblemGraph(body_of(function))
    return {Use(graph.values[number], axes_of(labels)): labels for number, labels in graph.uses}


def granularity(function: ir.OpView) -> dict[Use, tuple[int, ...]]:
    """For each dimension of those uses, how much of its axis one element covers, or WHOLE."""
    return {use: tuple(x.block for x in labels) for use, labels in labelled_uses(function).items()}


def result_uses(function: ir.OpView) -> list[Use]:
    graph = ProblemGraph(body_of(function))
    return [Use(graph.values[number], axes_of(graph.known[number])) for number in graph.results]


def is_loaded(value: Value) -> bool:
    """Whether a kernel reads it from memory: an argument, or rows that it takes of one."""
    return isinstance(value.owner, ir.Block | Take)


def argument_behind(loaded: Value) -> Value:
    """The argument that holds a loaded value's elements."""
    return loaded.owner.source if isinstance(loaded.owner, Take) else loaded


def sized_by(loaded: Value, dim: int) -> tuple[Value, int]:
    """The argument, and its dimension, that has the size of one dimension of a loaded value."""
    op = loaded.owner
    return holder_of(dim, op.source, op.index, op.dims) if isinstance(op, Take) else (loaded, dim)


def holder_of(dim: int, source: T, index: T, indexed: range) -> tuple[T, int]:
    """Whose dimension a take's `dim` is, and which. Those that are `indexed` are the index's."""
    if dim in indexed:
        return index, dim - indexed.start
    return source, dim if dim < indexed.start else dim - len(indexed) + 1


def takes_of(function: ir.OpView) -> list[Take]:
    return [op for op in body_of(function) if isinstance(op, Take)]


def crop_of(result: Use) -> Range | None:
    """What a kernel's result has of the product, unless that is all."""
    while isinstance(op := result.value.owner, Transpose):
        (result,) = operand_uses(result)
    return Range(result.axes[op.axis], *op.ends) if isinstance(op, Crop) else None


def operand_uses(use: Use, *, shapes: bool = False) -> list[Use]:
    """What a value is computed from; nothing if it is loaded.

    `shapes` adds the operands that only lend their shape, the ends of groups, appended arrays,
    and a `gemm.scale`'s scales and zeros, whose dimensions count blocks of their axes.
    """
    op: Any = use.value.owner
    if is_loaded(use.value):
        return []
    if isinstance(op, Slice | Reduce):
        # A result no longer names the axes that it has dropped.
        drops = len(use.axes) < len(shape_of(op.source))
        return [
            Use(op.source, dependent_axes(op.operation.block)[op.source] if drops else use.axes)
        ]
    node = Node(dtype="", ndim=len(use.axes), **fields_of(op))
    operands = list(op.operands)
    ranks = [len(shape_of(operand)) for operand in operands]
    found = operand_labels(node, tuple(map(Label, use.axes)), ranks)
    return list(map(Use, operands, map(axes_of, found)))[
        : None if shapes else rule_of(node.op).reads
    ]


def uses_in_order(roots: list[Use], *, shapes: bool = False) -> Iterator[Use]:
    """Every use that `roots` depend on, once, operands first."""
    return depth_first(roots, lambda use: operand_uses(use, shapes=shapes))


def product_use(product: Matmul | Sweep) -> Use:
    return Use(product.result, (BATCH, M, N)[-len(shape_of(product.result)) :])


def swept_argument(sweep: Sweep) -> Use:
    return next(uses_in_order([product_use(sweep)]))


def is_reduced_over_batch(use: Use) -> bool:
    """Whether a value is computed from a reduction over the batch axis."""
    return any(
        isinstance(op := each.value.owner, Reduce)
        and (operand_uses(each)[0].axes[0], op.blocks[0]) == (BATCH, WHOLE)
        for each in uses_in_order([use], shapes=True)
    )


def fields_of(op: ir.OpView) -> dict[str, Any]:
    """Those of an op's node that its name and its attributes give."""
    match op:
        case Matmul():
            return {"op": MATMUL}
        case Scale():
            return {"op": SCALE, "block": op.block, "detail": SWIZZLED * op.swizzled}
        case Broadcast():
            return {"op": BROADCAST, "block": op.blocks, "dims": op.dims, "start": op.periods}
        case Crop():
            return {"op": CROP, "detail": op.axis, "block": op.ends}
        case Exchange():
            return {"op": EXCHANGE, "detail": op.axis, "block": (op.window,)}
        case PerGroup():
            return {"op": PER_GROUP, "detail": op.axis}
        case Take():
            return {"op": TAKE, "detail": op.axis}
        case Append():
            return {"op": APPEND, "detail": op.axis, "block": op.ends, "start": (op.earlier,)}
        case Slice():
            return {"op": SPLIT if op.is_split else SLICE, "block": op.divisors}
        case Reduce():
            return {"op": POOL if op.exact else REDUCE, "block": op.blocks, "detail": op.kind}
        case _ if isinstance(op, ViewOp):
            name, axis, sizes, axes = op.view
            return {"op": name, "detail": axis, "block": sizes, "start": (axes,)}
    return {"op": op.operation.name}
