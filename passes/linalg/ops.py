"""Reads upstream ops: small questions about any, and a structured op's loops and subscripts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import linalg

from gemmc.dialect.ir.attributes import from_attribute, read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.scf_builder import walk
from gemmc.passes.linalg.labels import ONE, Label, Labels, Shape, Size, extent_of, joined, reshaped
from gemmc.passes.linalg.remarks import Declined

RESHAPES = ("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape")
SLICE, CONCAT = "tensor.extract_slice", "tensor.concat"
CALL = "func.call"
ELEMENTWISE = ("arith.", "math.")
_PURE = ("linalg.", "tensor.", "arith.", "math.", "affine.apply")
_EQUAL = 0  # Of `arith.cmpi`.
# A sum of (coefficient, loop) terms, largest coefficient first. No terms is the constant 0, and
# None is any other expression.
Subscript = tuple[tuple[int, int], ...] | None
ShapeOf = Callable[[Value], Shape]


def name_of(op: Any) -> str:
    """An op's name; empty for the block that owns an argument."""
    return "" if isinstance(op, ir.Block) else op.operation.name


def is_tensor(value: Value) -> bool:
    """Whether a value is a dense tensor of a known rank."""
    return isinstance(value.type, ir.RankedTensorType) and value.type.encoding is None


def is_tensor_or_scalar(value: Value) -> bool:
    return is_tensor(value) or not isinstance(value.type, ir.ShapedType)


def is_pure(op: ir.OpView) -> bool:
    """Whether it may be moved, or erased when nothing uses it."""
    return bool(len(op.results)) and all(
        name_of(each).startswith(_PURE)
        and not any(isinstance(x.type, ir.MemRefType) for x in each.operands)
        for each in (op, *walk(op))
    )


def is_view(op: ir.OpView) -> bool:
    """Whether it only moves elements, as a transpose does."""
    if name_of(op).startswith("linalg.") and len(op.regions):
        return len(op.regions[0].blocks[0].operations) == 1
    return name_of(op) in (*RESHAPES, SLICE)


def viewed(op: Any) -> list[Value]:
    """The tensors whose elements an op only selects or rearranges; none if it does more."""
    name = name_of(op)
    if not name or not all(map(is_tensor_or_scalar, [*op.operands, *op.results])):
        return []
    if name == CONCAT:
        return list(op.operands)
    is_unary = name in (*RESHAPES, SLICE) or _is_mask_cast(op) or _is_transpose(op)
    return [op.operands[0]] if is_unary else []


def _is_mask_cast(op: ir.OpView) -> bool:
    """A mask lies in memory as bytes, so a cast between the two moves nothing."""
    if name_of(op) not in ("arith.extui", "arith.trunci") or not is_tensor(op.results[0]):
        return False
    return {str(element_of(x)) for x in (op.operands[0], op.results[0])} == {"i1", "i8"}


def _is_transpose(op: ir.OpView) -> bool:
    """Whether it gives each element of its one input once. It may add or drop dimensions of 1."""
    structured = Structured.of(op)
    if not structured or len(structured.operands) != 2 or structured.input_count != 1:
        return False
    *body, terminator = structured.body
    if body or terminator.operands[0] != structured.body.arguments[0]:
        return False
    plain: list[Subscript] = [(), *(((1, loop),) for loop in range(structured.loop_count))]
    if structured.reduced_loops(0) or any(x not in plain for own in structured.maps for x in own):
        return False
    source, result = (
        sorted(plain.index(own) for own, size in zip(each, shape_of(x), strict=True) if size != 1)
        for each, x in zip(structured.maps, structured.operands, strict=True)
    )
    return is_tensor(op.operands[0]) and source == result and len(set(source)) == len(source)


def spanning_inputs(op: Any, shape: ShapeOf) -> list[Value]:
    """The tensors of which a structured or an elementwise op reads another element at each step."""
    if structured := Structured.of(op):
        loops = {loop for loop, size in enumerate(structured.extents(shape)) if size != ONE}
        inputs = enumerate(structured.operands[: structured.input_count])
        return [x for at, x in inputs if is_tensor(x) and loops <= set(structured.loops_in(at))]
    return list(filter(is_tensor, op.operands)) if name_of(op).startswith(ELEMENTWISE) else []


def users_in(block: ir.Block, value: Value) -> list[ir.OpView | None]:
    """For each use, the block's op that holds it; None for a use in another block."""
    users = []
    for use in value.uses:
        op: Any = use.owner.operation
        while op.block != block and name_of(op.parent) != "func.func":
            op = op.parent
        users.append(op.opview if op.block == block else None)
    return users


def constant_integer(value: Value) -> int | None:
    op: Any = value.owner
    return integer_of(op.attributes["value"]) if name_of(op) == "arith.constant" else None


def integer_of(attribute: ir.Attribute) -> int | None:
    number = from_attribute(attribute)
    return int(number) if isinstance(number, int) else None


def mixed_list(op: ir.OpView, name: str) -> list[int | Value]:
    """An op's `sizes` or the like, of which an attribute holds those that are static."""
    dynamic = iter(getattr(op, name))
    static: tuple[int, ...] = read(op, f"static_{name}")
    return [next(dynamic) if n == ir.ShapedType.get_dynamic_size() else n for n in static]


def stretched_index(index: Value) -> tuple[Value, int] | None:
    """The size and the loop in `size == 1 ? 0 : linalg.index`: a broadcast decided at run time."""
    select: Any = index.owner
    if name_of(select) != "arith.select":
        return None
    condition, zero, loop = select.operands
    test: Any = condition.owner
    if (name_of(test), name_of(loop.owner)) != ("arith.cmpi", "linalg.index"):
        return None
    size, one = test.operands
    found = read(test, "predicate"), constant_integer(one), constant_integer(zero)
    return (size, read(loop.owner, "dim")) if found == (_EQUAL, 1, 0) else None


@dataclass(frozen=True)
class Structured:
    """A structured op, whose `operands` are the inputs and then one `outs` for each result."""

    op: ir.OpView
    operands: tuple[Value, ...]
    maps: tuple[tuple[Subscript, ...], ...]
    loop_count: int

    @staticmethod
    def of(op: Any) -> Structured | None:
        """Reads a structured op; None for any other, and for one on memrefs or sparse tensors."""
        if isinstance(op, ir.Block) or not op.operation.name.startswith("linalg."):
            return None
        attribute = linalg.get_indexing_maps(op)
        if attribute is None or not all(map(is_tensor_or_scalar, op.operands)):
            return None
        maps = [each.value for each in attribute]
        subscripts = tuple(tuple(map(_subscript, each.results)) for each in maps)
        return (
            Structured(op, tuple(op.operands), subscripts, maps[0].n_dims) if op.results else None
        )

    @property
    def body(self) -> ir.Block:
        return self.op.regions[0].blocks[0]

    @property
    def input_count(self) -> int:
        return len(self.operands) - len(self.op.results)

    def loops_in(self, position: int) -> list[int]:
        """The loops that an operand varies along, in the order of its dimensions."""
        return [loop for subscript in self.maps[position] for _, loop in subscript or ()]

    def loop_dimensions(self) -> list[tuple[int, Value, int]]:
        """Each (loop, operand, dimension) whose subscript is that loop and nothing else."""
        return [
            (subscript[0][1], operand, dim)
            for operand, subscripts in zip(self.operands, self.maps, strict=True)
            for dim, subscript in enumerate(subscripts)
            if subscript and len(subscript) == 1 and subscript[0][0] == 1
        ]

    def extents(self, shape_of: ShapeOf) -> list[Size]:
        found = {loop: shape_of(operand)[dim] for loop, operand, dim in self.loop_dimensions()}
        return [found[loop] for loop in range(self.loop_count)]

    def reduced_loops(self, result: int) -> list[int]:
        kept = self.loops_in(self.input_count + result)
        return [loop for loop in range(self.loop_count) if loop not in kept]

    def labels(self, position: int, loops: Labels, shape_of: ShapeOf) -> Labels:
        """An operand's labels, given those of the loops."""
        shape = shape_of(self.operands[position])
        pairs = zip(self.maps[position], shape, strict=True)
        return tuple(_label(subscript, loops, size) for subscript, size in pairs)

    def solve(self, position: int, labels: Labels, shape_of: ShapeOf) -> Labels:
        """The loops' labels, given those of an operand that varies along all of them."""
        extents = self.extents(shape_of)
        found: dict[int, Label] = {}
        for subscript, label in zip(self.maps[position], labels, strict=True):
            own = [loop for _, loop in subscript or ()]
            try:
                found.update(zip(own, reshaped((label,), [extents[i] for i in own]), strict=True))
            except Declined:
                raise Declined(_NOT_A_TILING) from None
        loops = tuple(found.get(loop, ()) for loop in range(self.loop_count))
        if list(map(extent_of, loops)) != extents:
            raise Declined("it repeats the product along a new axis")
        if self.labels(position, loops, shape_of) != labels:
            raise Declined(_NOT_A_TILING)
        return loops


_NOT_A_TILING = "an indexing map skips elements or visits them twice"


def _label(subscript: Subscript, loops: Sequence[Label], size: Size) -> Label:
    if subscript is None:
        raise Declined("an indexing map is neither 0 nor a sum of multiples of loops")
    terms = [(coefficient, loops[loop]) for coefficient, loop in subscript if loops[loop]]
    covered = ONE
    for coefficient, label in reversed(terms):
        if Size(coefficient) != covered:
            raise Declined(_NOT_A_TILING)
        covered *= extent_of(label)
    if covered != size:
        raise Declined(_NOT_A_TILING)
    return joined(label for _, label in terms)


def _subscript(expression: ir.AffineExpr) -> Subscript:
    match expression:
        case ir.AffineDimExpr():
            return ((1, expression.position),)
        case ir.AffineConstantExpr(value=0):
            return ()
        case ir.AffineMulExpr(lhs=ir.AffineDimExpr() as loop, rhs=ir.AffineConstantExpr() as by):
            return ((by.value, loop.position),)
        case ir.AffineAddExpr():
            left, right = _subscript(expression.lhs), _subscript(expression.rhs)
            if left is not None and right is not None:
                return tuple(sorted(left + right, reverse=True))
    return None
