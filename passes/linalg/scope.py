"""One attempt at a kernel: what is in it so far, and what it may take from the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.kernel import Fused, KernelBuilder, Port, transposed, without_index
from gemmc.passes.linalg.labels import Folding, Frame, Size, fold
from gemmc.passes.linalg.remarks import Declined, blaming
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.linalg.structured import Structured
from gemmc.passes.linalg.terms import Read, Term, opened
from gemmc.runtime.dtypes import ARRAY_TYPES

T = TypeVar("T")

SECOND_PRODUCT = "it multiplies the result of a product, which takes a kernel of its own"

_ARRAY_ELEMENTS = {dtype.mlir for dtype in ARRAY_TYPES.values()}
_CASTS = ("arith.ext", "arith.sitofp", "arith.uitofp", "linalg.yield")


@dataclass
class Scope:
    """A kernel that is a `whole` function can take nothing but that function's arguments."""

    sizes: SizeFacts
    whole: bool
    # Every product of the block that is still there.
    products: Set[ir.OpView]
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
                self.passed_over[term.value] = Declined(declined.reason, op)
            return directly(term)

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
        is_cast = all(ops.name_of(each).startswith(_CASTS) for each in structured.body)
        return is_cast or not structured.input_count or len({u.owner for u in value.uses}) == 1

    def check_available(self, value: Value) -> None:
        if value in self.left:
            raise self.left[value]
        if self.whole and (name := ops.name_of(value.owner)):
            advice = "pass the data as an argument" if name == "arith.constant" else None
            raise Declined(advice or "a kernel cannot compute it on the way to its product")
        element = element_of(value) if ops.is_tensor(value) else without_index(value.type)
        if str(element) not in _ARRAY_ELEMENTS:
            raise Declined(f"no kernel takes an argument of {element}")

    def folding(
        self, term: Read, frame: Frame, axes: Sequence[str], *, copies: bool = False
    ) -> tuple[Folding, tuple[str, ...]]:
        """How a tensor would be an argument. With `copies`, the host may transpose it first."""
        self.check_available(term.value)
        folding, order = fold(term.labels, frame, axes, as_row=True)
        if not folding.is_view and (self.whole or not copies):
            raise Declined("it reads a tensor in an order that would take a copy")
        return folding, order

    def argument(self, term: Read, frame: Frame, axes: Sequence[str]) -> Value:
        """A tensor that `folding` has accepted, with its dimensions along `axes`."""
        folding, order = fold(term.labels, frame, axes, as_row=True)
        value = self.kernel.take(Port(term.value, folding))
        return value if order == tuple(axes) else transposed(value)


def _elementwise_sources(op: Any) -> list[Any]:
    structured = Structured.of(op)
    if structured and not structured.reduced_loops(0):
        return [value.owner for value in structured.operands[: structured.input_count]]
    return [op.operands[0].owner] if ops.name_of(op) in (*ops.RESHAPES, ops.SLICE) else []
