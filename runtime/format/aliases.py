"""Arrays that share memory, so that no kernel need make one of the other.

All is in expressions, which serve a linked program. They fold to numbers where sizes are known.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gemmc.runtime.format.description import Assumption, Expression
from gemmc.runtime.format.expressions import FUNCTIONS, evaluate, names_in, substituted

RANGE, REFOLD, CONCAT = VIEWS = "gemm.span", "gemm.reshape", "gemm.concat"
Extents = Sequence[Expression]


class Strided(NamedTuple):
    """An array. A step counts elements, and is 0 where the extent is at most 1."""

    extents: Extents
    steps: Sequence[Expression]
    address: Expression

    def stride(self, group: Sequence[int]) -> Expression:
        """The step of the innermost of these axes that has more than one element."""
        if len(group) < 2:
            return self.steps[group[0]] if group else "0"
        *outer, inner = group
        if (is_single := folded(f"{self.extents[inner]} <= 1")).isdigit():
            return self.stride(outer) if int(is_single) else self.steps[inner]
        return f"({self.steps[inner]}) + ({is_single}) * ({self.stride(outer)})"

    def joins(self, group: Sequence[int]) -> Iterator[Expression]:
        """What it takes for these axes to fold into one."""
        for at, axis in enumerate(group[:-1]):
            inner = product([self.stride(group), *(self.extents[a] for a in group[at + 1 :])])
            yield f"{self.extents[axis]} == 1 or ({self.steps[axis]}) == ({inner})"

    def unless_empty(self, conditions: Iterable[Expression]) -> Expression:
        """That they all hold, or the array has no elements."""
        if not (kept := [f"({each})" for each in map(folded, conditions) if each != "1"]):
            return "1"
        empty = (folded(f"{extent} == 0") for extent in self.extents)
        return folded(" or ".join([*(each for each in empty if each != "0"), " and ".join(kept)]))


class View(NamedTuple):
    """What one of `VIEWS` does from `axis` on, as the dialect's op of that name describes.

    `sizes` are a range's start and any stop, or the extents that replace so many `axes`.
    """

    op: str
    axis: int
    sizes: tuple[int, ...] = ()
    axes: int = 1

    def shape(self, sources: Sequence[Extents]) -> tuple[Expression, ...]:
        first, run = sources[0], self._run(sources[0])
        if self.op == CONCAT:
            own = [" + ".join(f"({source[self.axis]})" for source in sources)]
        elif self.op == RANGE:
            own = [self._length(run[0])]
        else:
            fixed = product(str(size) for size in self.sizes if size >= 0)
            rest = product(run) if fixed == "1" else f"({product(run)}) // {fixed}"
            own = [rest if size < 0 else str(size) for size in self.sizes]
        return (*first[: self.axis], *map(folded, own), *first[self.axis + self.axes :])

    def needs(self, sources: Sequence[Extents]) -> Iterator[Assumption]:
        """What it asks of its sources' shapes."""
        first, run = sources[0], self._run(sources[0])
        if self.op == RANGE:
            start, stop = self.bounds(run[0])
            spelt = ":".join([*map(str, self.sizes), ""][:2])
            condition = f"min({start}, ({stop}) - ({start}), ({run[0]}) - ({stop})) >= 0"
            yield Assumption(folded(condition), f"the range {spelt} lies in axis {self.axis}")
        elif self.op == REFOLD:
            own = self.shape(sources)[self.axis :][: len(self.sizes)]
            message = f"the elements from axis {self.axis} on fill extents of {self.sizes}"
            yield Assumption(folded(f"({product(run)}) == ({product(own)})"), message)
        for other in sources[1:]:
            for axis in (axis for axis in range(len(first)) if axis != self.axis):
                condition = folded(f"({first[axis]}) == ({other[axis]})")
                yield Assumption(condition, f"the parts agree along axis {axis}")

    def bounds(self, extent: Expression) -> tuple[Expression, Expression]:
        """Where a range starts and stops."""
        ends = [f"({extent}) - {-size}" if size < 0 else str(size) for size in self.sizes]
        return folded(ends[0]), folded([*ends, extent][1])

    def _length(self, extent: Expression) -> Expression:
        start, stop = self.bounds(extent)
        if self.sizes[0] < 0 and (stop_at := [*self.sizes, 0][1]) <= 0:
            return str(max(stop_at - self.sizes[0], 0))
        return f"max(({stop}) - ({start}), 0)"

    def _run(self, source: Extents) -> Extents:
        return source[self.axis : self.axis + self.axes]


class Alias(NamedTuple):
    """A view between values. If it `holds` its sources they lie in it, and else it lies in one."""

    view: View
    sources: tuple[int, ...]
    value: int
    holds: bool

    @property
    def guests(self) -> tuple[int, ...]:
        return self.sources if self.holds else (self.value,)

    @property
    def host(self) -> int:
        return self.value if self.holds else self.sources[0]

    @property
    def run(self) -> range:
        """The host's axes that a reshape takes as one."""
        view = self.view
        return range(view.axis, view.axis + (len(view.sizes) if self.holds else view.axes))

    def joins(self, host: Strided) -> Expression:
        """What it asks of its host's strides."""
        return host.unless_empty(host.joins(self.run) if self.view.op == REFOLD else ())

    def renumbered(self, number: Callable[[int], int]) -> Alias:
        return self._replace(sources=tuple(map(number, self.sources)), value=number(self.value))


class Aliases:
    """Finds where a *guest* lies: a value without memory of its own, in that of its *root*."""

    def __init__(self, aliases: Iterable[Alias]) -> None:
        self.all = tuple(aliases)
        self.guests = {guest: alias for alias in self.all for guest in alias.guests}

    def root(self, value: int) -> int:
        return self.root(self.guests[value].host) if value in self.guests else value

    def array(
        self, value: int, root: Strided, width: int, shape_of: Callable[[int], Extents]
    ) -> Strided:
        """`width` is an element's, in bytes."""
        if (alias := self.guests.get(value)) is None:
            return root
        host, extents = self.array(alias.host, root, width, shape_of), shape_of(value)
        view, axis = alias.view, alias.view.axis
        if view.op == REFOLD:
            run = alias.run
            stop = run.stop + len(extents) - len(host.extents)
            steps = [
                product([f"{extents[at]} > 1", host.stride(run), *extents[at + 1 : stop]])
                for at in range(axis, stop)
            ]
            return Strided(
                extents, [*host.steps[:axis], *steps, *host.steps[run.stop :]], host.address
            )
        if view.op == RANGE:
            start, _ = view.bounds(host.extents[axis])
        else:
            before = alias.sources[: alias.sources.index(value)]
            start = " + ".join(f"({shape_of(each)[axis]})" for each in before) or "0"
        steps = list(host.steps)
        steps[axis] = product([f"{extents[axis]} > 1", steps[axis]])
        offset = product([start, host.steps[axis], str(width)])
        address = host.address if offset == "0" else folded(f"{host.address} + ({offset})")
        return Strided(extents, steps, address)


def folded(text: Expression) -> Expression:
    is_constant = set(names_in(text)) <= {"and", "or", "not", *FUNCTIONS}
    return str(int(evaluate(text, {}))) if is_constant else substituted(text, {})


def product(factors: Iterable[Expression]) -> Expression:
    kept = [factor for factor in map(folded, factors) if factor != "1"]
    return "0" if "0" in kept else folded(" * ".join(f"({each})" for each in kept) or "1")
