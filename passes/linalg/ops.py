"""Small questions about upstream ops."""

from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.ir.attributes import from_attribute, read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.scf_builder import walk

RESHAPES = ("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape")
SLICE = "tensor.extract_slice"
_PURE = ("linalg.", "tensor.", "arith.", "math.", "affine.apply")
_EQUAL = 0  # Of `arith.cmpi`.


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
