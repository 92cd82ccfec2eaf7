"""Builds signatures: each size of a parameter, as an expression in the problem's extents.

A compiled program has the signature of its tensors. A front end whose callers fold, transpose or
rename those builds theirs here too, and `for_caller` puts the one in front of the other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from gemmc.dialect.plan.workload import K
from gemmc.dialect.rules.axes import Label, Uses
from gemmc.dialect.rules.graph import DECOMPRESS, EXCHANGE, POOL, SLICE, SPLIT, Nodes
from gemmc.runtime.format.description import Assumption, Parameter, Program, Signature
from gemmc.runtime.weights import SPARSE_RUN

# How an error names each op whose blocks must divide its source.
DIVIDERS = {POOL: "a window of", SLICE: "a step of", SPLIT: "a split into"}

T = TypeVar("T")


class Division(NamedTuple):
    """A dimension whose size must be a multiple of `divisor`, for a `reason`."""

    label: Label
    divisor: int
    reason: str

    @property
    def extent(self) -> str:
        return self.label.axis

    def holds(self, size: int) -> bool:
        return self.label.count(size) % self.divisor == 0

    def assumption(self) -> str:
        return f"{self.label.spell()} is a multiple of {self.divisor}, as {self.reason} needs"

    def refusal(self, size: int) -> str:
        return f"{self.extent} is {size}, but the function assumes that {self.assumption()}"


class LabelledParameter(NamedTuple):
    """A `Parameter` whose sizes are still labels, or numbers. A packed axis counts bytes."""

    name: str
    dtype: str
    shape: Sequence[Label | int] | None
    axes: tuple[tuple[int, ...], ...] = ()
    packed_axis: int | None = None
    encoding: str = ""


def divisions_of(nodes: Nodes, uses: Uses) -> Iterator[tuple[Division, int]]:
    """What steps, windows, splits and sparsity ask of the sizes, each with the node that asks."""
    for (number, _), operands in uses.items():
        if (node := nodes[number]).op in DIVIDERS:
            for label, size in zip(operands[0].labels, node.block, strict=True):
                if size > 1:
                    yield Division(label, size, f"{DIVIDERS[node.op]} {size}"), number
        elif node.op == EXCHANGE:
            label, (size,) = operands[0].labels[int(node.detail)], node.block
            yield Division(label, size, f"a window of {size}"), number
        elif node.op == DECOMPRESS:
            yield Division(Label(K), SPARSE_RUN, "2:4 sparsity"), number


def is_exact(label: Label, divisions: Collection[Division]) -> bool:
    """Whether the divisions leave none of a dimension's blocks short."""
    return label.block == 1 or any(
        (finer.axis, finer.parts) == (label.axis, label.parts)
        and finer.block < label.block <= finer.block * divisor
        and divisor % (label.block // finer.block) == 0
        and is_exact(finer, divisions)
        for finer, divisor, _ in divisions
    )


def extent_of_sweep(name: str, sweep: int) -> str:
    """What a kernel of several sweeps calls an extent of the one with that number."""
    return f"{name}_{sweep}" if sweep else name


def merged(ties: Collection[tuple[T, T]], key: Callable[[T], Any]) -> dict[T, T]:
    """For each extent in the ties, the least of those that equal it, as m does n in `x @ x.T`."""
    least = {extent: extent for tie in ties for extent in tie}
    for tie in ties:
        kept, dropped = sorted((least[extent] for extent in tie), key=key)
        if kept != dropped:
            least = {extent: kept if own == dropped else own for extent, own in least.items()}
    return least


def build_signature(
    arguments: Sequence[LabelledParameter],
    results: Sequence[LabelledParameter],
    names: Mapping[Label, str],
    divisions: Collection[Division],
    in_place: Iterable[tuple[int, int]] = (),
) -> Signature:
    """An extent goes by the name of its axis, unless `names` gives it another, or a number.

    Scales, zeros and reduced values count blocks, as in `ceildiv(k, 128)`, and a slice has a share,
    as in `n // 2`. A packed argument is any integer array, and counts bytes. When both operands are
    packed, no array has k itself, but each has `k_bytes`.
    """
    has_depth = any(Label(K) in (each.shape or ()) for each in arguments)
    packed = [p.shape[p.packed_axis] for p in arguments if p.shape and p.packed_axis is not None]

    def spell(size: Label | int) -> str:
        if isinstance(size, int) or size.is_whole:
            return str(size) if isinstance(size, int) else "1"
        if size.length:
            return str(size.length)
        if (extent := names.get(size.full, size.axis)).isdigit():
            return str(size.count(int(extent)))
        if size.axis == K and not has_depth and isinstance(byte := packed[0], Label):
            return size._replace(axis="k_bytes", block=size.block // byte.block).spell()
        return names.get(size) or size.spell(extent, is_exact(size, divisions))

    def parameter(given: LabelledParameter) -> Parameter:
        name, dtype, shape, axes, packed_axis, encoding = given
        sizes = None if shape is None else tuple(map(spell, shape))
        stored = dtype if packed_axis is None else "u8"
        return Parameter(name, stored, sizes, axes, packed_axis, encoding)

    parameters = tuple(map(parameter, arguments)), tuple(map(parameter, results))
    return Signature(*parameters, tuple(in_place))


def for_caller(program: Program, caller: Signature, guard: Sequence[Assumption] = ()) -> Program:
    """The same code, for arrays as a caller has them. One compile serves many such callers.

    `guard` is checked ahead of each variant's own. What may be done in place stays the program's.
    """
    signature = replace(caller, in_place=program.signature.in_place)
    variants = tuple(replace(each, guard=(*guard, *each.guard)) for each in program.variants)
    return replace(program, signature=signature, variants=variants)
