"""A problem as the rules see it: a list of nodes, which tracing records and IR is read into."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

# An operand of a product, and an array that follows it along K, the axis in `detail`. Its `start`
# counts the arrays that the operand has had appended before. With a `block`, the axis is N instead,
# and that has where the array starts and stops.
APPEND = "gemm.append"
ARGUMENT = "argument"
BROADCAST = "gemm.broadcast"
CONSTANT = "arith.constant"
CONVERT = "gemm.convert"
# A copy in memory, which is column-major if its `detail` is 1. No kernel has such a node.
COPY = "copy"
# The range in `block` of the axis in `detail`, of which a kernel stores no more than that.
CROP = "gemm.crop"
DECOMPRESS = "gemm.decompress"
# Along the axis in `detail`, the two halves of each window in `block` change places.
EXCHANGE = "gemm.exchange"
GROUPED_MATMUL = "gemm.grouped_matmul"
GUARD = "guard"
IOTA = "gemm.iota"
# Its operand, which must have extent 1 along the axis in `detail`.
LONE = "lone"
MATMUL = "gemm.matmul"
# The widening of a search's rank, which shares 64 bits with an index and so must fit an i32.
NARROW_RANK = "arith.extsi"
PER_GROUP = "gemm.per_group"
POOL = "pool"
REDUCE = "gemm.reduce"
SCALE = "gemm.scale"
SLICE = "gemm.slice"
SPLIT = "split"
SPREAD = "spread"
SWEEP = "gemm.sweep"
# Its first operand at the indices that its second holds, along the axis in `detail`.
TAKE = "gemm.take"
TRANSPOSE = "gemm.transpose"
UNPACK = "unpack"
# As the `detail` of a scale: its scales lie in bricks, as tensor cores take them.
SWIZZLED = "swizzled"
# Each gives fewer elements than it takes. A pool is a reduction whose blocks must divide the shape.
RESHAPES = (POOL, REDUCE, SLICE, SPLIT)
# What a kernel's epilogue starts from. To the rules, a sweep is a product that sums nothing.
ROOTS = (MATMUL, SWEEP)

T = TypeVar("T")


class Packing(NamedTuple):
    """How elements lie in bytes. `axis` is counted from the end.

    Without a `length`, every bit of the array is an element's.
    """

    axis: int
    length: int | None
    interleaved: bool = False


class ProductOptions(NamedTuple):
    """The attributes of a product."""

    op: str | None = None
    acc: str | None = None
    precision: str | None = None
    fast_accum: bool | None = None
    exact: bool | None = None
    symmetric: bool | None = None
    symmetric_sums: bool | None = None

    @property
    def is_square(self) -> bool:
        return bool(self.symmetric or self.symmetric_sums)

    def for_sums_alone(self) -> ProductOptions:
        """Those for a kernel that stores values which `symmetric` does not vouch for."""
        return self._replace(symmetric=None, symmetric_sums=True) if self.symmetric else self


class Node(NamedTuple):
    """One value. `op` is an MLIR op's name, or one of the others above. Operands are earlier nodes.

    `detail` is an argument's position, a constant's text, an axis, a comparison's predicate, a
    reduction's kind, a guard's condition or an op's fast-math flags. An unpack has `packing`, as
    has a packed argument of IR. A scale and a broadcast have a `block`, and so has each of
    `RESHAPES`: for every axis of its operand a block, a step or a number of parts. `start` then
    holds the offsets or the part. A product has `options`, and any ends as a third operand.

    A broadcast has `dims`, and any periods in `start`. Tracing records none, and only IR tells a
    rank 0 that `is_tensor` from a scalar.
    """

    op: str
    dtype: str
    ndim: int
    operands: tuple[int, ...] = ()
    detail: int | str = ""
    packing: Packing | None = None
    block: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    dims: tuple[int, ...] = ()
    is_tensor: bool = False
    options: ProductOptions = ProductOptions()


Nodes = Sequence[Node]


@dataclass(frozen=True)
class Dataflow:
    """A function to cut. A size in `shapes` is negative if it is not known.

    `column_major` has the arguments that lie so, where a transpose does not say it.
    """

    nodes: Nodes
    results: Sequence[int]
    shapes: Sequence[tuple[int, ...]]
    column_major: Collection[int] = ()


def may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes can be the same at run time."""
    return len(first) == len(second) and all(
        a == b or min(a, b) < 0 for a, b in zip(first, second, strict=True)
    )


def depth_first(roots: Sequence[T], operands_of: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """The roots and all that they depend on, once each and operands first."""
    seen: set[T] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        item, expanded = pending.pop()
        if expanded:
            yield item
        elif item not in seen:
            seen.add(item)
            pending.append((item, True))
            pending += [(operand, False) for operand in reversed(operands_of(item))]


def ancestors(nodes: Nodes, roots: Iterable[int]) -> list[int]:
    """The roots and all that they depend on, if only for a shape, in the order of the nodes."""
    return sorted(depth_first(list(roots), lambda number: nodes[number].operands))


def following(nodes: Nodes, roots: Collection[int], among: Sequence[int]) -> set[int]:
    """The roots, and the nodes that depend on one."""
    found = set(roots)
    for number in among:
        if not found.isdisjoint(nodes[number].operands):
            found.add(number)
    return found


def array_under(nodes: Nodes, unpack: Node) -> int:
    """The array whose bits an unpack reads, directly or through a take."""
    source = nodes[unpack.operands[0]]
    return (source if source.op == TAKE else unpack).operands[0]


def is_elementwise(node: Node) -> bool:
    return node.op == CONVERT or node.op.startswith(("arith.", "math."))


def works_on_heads(node: Node) -> bool:
    """Whether it is a crop, an exchange or a broadcast with a period, which no sweep can hold."""
    return node.op in (CROP, EXCHANGE) or (node.op == BROADCAST and any(node.start))


def depends_on_product(nodes: Nodes, number: int) -> bool:
    return any(nodes[each].op in ROOTS for each in ancestors(nodes, [number]))
