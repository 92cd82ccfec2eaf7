"""What one element of a tensor is, as a scalar expression that is opened an op at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.labels import ZERO, Label, Labels, extent_of, reshaped
from gemmc.passes.linalg.ops import Structured
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.sizes import SizeFacts


@dataclass(frozen=True)
class Read:
    """A tensor's element at the place that `labels` give; or a scalar from outside the body."""

    value: Value
    labels: Labels = ()


@dataclass(frozen=True)
class Constant:
    value: ir.Attribute


@dataclass(frozen=True)
class Position:
    """A `linalg.index`."""

    label: Label


@dataclass(frozen=True)
class Partial:
    """What a reduction has gathered so far for one of its results."""

    result: int


# Compared by identity, as a term that is used twice would be compared twice at every level.
@dataclass(frozen=True, eq=False)
class Apply:
    """One result of a scalar op."""

    result: Value
    operands: tuple[Term, ...]

    @property
    def name(self) -> str:
        return ops.name_of(self.result.owner)


Term: TypeAlias = Read | Constant | Position | Partial | Apply


def yielded(structured: Structured, loops: Labels, result: int, sizes: SizeFacts) -> Term:
    """What a structured op's body gives for one result, where the loops have these labels."""
    if not ops.is_pure(structured.op):
        raise Declined("its body has side effects")
    terms: dict[Value, Term] = {}
    for position, argument in enumerate(structured.body.arguments):
        output = position - structured.input_count
        if output >= 0 and structured.reduced_loops(output):
            terms[argument] = Partial(output)
        elif any(True for _ in argument.uses):
            labels = structured.labels(position, loops, sizes.shape)
            terms[argument] = Read(structured.operands[position], labels)
    *body, terminator = structured.body
    for op in body:
        operands = tuple(terms.get(value) or Read(value) for value in op.operands)
        for value in op.results:
            terms[value] = _in_body(op, operands, loops, sizes) or Apply(value, operands)
    value = terminator.operands[result]
    return terms.get(value) or Read(value)


def _in_body(op: Any, operands: tuple[Term, ...], loops: Labels, sizes: SizeFacts) -> Term | None:
    match ops.name_of(op):
        case "arith.constant":
            return Constant(op.attributes["value"])
        case "linalg.index":
            return Position(loops[read(op, "dim")])
        case "arith.select" if stretch := ops.stretched_index(op.results[0]):
            size, loop = stretch
            if sizes.number(size) == extent_of(loops[loop]):
                return Position(loops[loop])
        case "tensor.extract" if isinstance(operands[0], Read) and ops.is_tensor(op.operands[0]):
            return _extracted(op, operands[1:], sizes)
    return None


def _extracted(op: Any, indices: tuple[Term, ...], sizes: SizeFacts) -> Read | None:
    tensor, *values = op.operands
    labels = []
    for value, index, size in zip(values, indices, sizes.shape(tensor), strict=True):
        first = () if sizes.number(value) == ZERO else None
        label = index.label if isinstance(index, Position) else first
        if label is None or extent_of(label) != size:
            return None
        labels.append(label)
    return Read(tensor, tuple(labels))


def opened(term: Read, sizes: SizeFacts) -> Term | None:
    """The same element in terms of what its op reads; None if the op is no elementwise one."""
    op: Any = term.value.owner
    name = ops.name_of(op)
    if not name or not all(map(ops.is_tensor_or_scalar, [term.value, *op.operands])):
        return None
    if name == "arith.constant":
        value = op.attributes["value"]
        if isinstance(value, ir.DenseElementsAttr) and value.is_splat:
            return Constant(value.get_splat_value())
        return None if isinstance(op.results[0].type, ir.ShapedType) else Constant(value)
    if name in ops.RESHAPES:
        return Read(op.operands[0], reshaped(term.labels, sizes.shape(op.operands[0])))
    if name == "tensor.splat":
        return Read(op.operands[0])
    if name == "tensor.extract":
        return _extracted(op, tuple(map(Read, list(op.operands)[1:])), sizes)
    if name.startswith(("arith.", "math.")):
        return Apply(
            term.value, tuple(Read(x, term.labels * ops.is_tensor(x)) for x in op.operands)
        )
    structured = Structured.of(op)
    result = ir.OpResult(term.value).result_number if structured else 0
    if structured is None or structured.reduced_loops(result):
        return None
    loops = structured.solve(structured.input_count + result, term.labels, sizes.shape)
    return yielded(structured, loops, result, sizes)


def constant_of(term: Term | None, sizes: SizeFacts) -> float | None:
    """The number that a term is everywhere, if it is one: as in a `linalg.fill`."""
    try:
        while isinstance(term, Read):
            term = opened(term, sizes)
    except Declined:
        return None
    if isinstance(term, Constant) and isinstance(term.value, ir.FloatAttr):
        return term.value.value
    return ops.integer_of(term.value) if isinstance(term, Constant) else None


def axes_in(term: Term) -> set[str]:
    """The axes that a term varies along, as far as it has been opened."""
    axes: set[str] = set()
    for each in depth_first([term], lambda t: list(t.operands) if isinstance(t, Apply) else []):
        if isinstance(each, Read | Position):
            labels = each.labels if isinstance(each, Read) else (each.label,)
            axes.update(digit.axis for label in labels for digit in label)
    return axes


def gathered(term: Term, result: int) -> tuple[str, Term] | None:
    """The op with which a reduction's body takes in one more element, and that element."""
    if isinstance(term, Apply) and len(term.operands) == 2 and Partial(result) in term.operands:
        return term.name, term.operands[1 - term.operands.index(Partial(result))]
    return None
