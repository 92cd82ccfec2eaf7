"""What a function is cut into, for a front end to build in a trace or in IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from gemmc.dialect.rules.graph import TAKE, Nodes, depth_first
from gemmc.dialect.rules.stored_arrays import StoredArray
from gemmc.dialect.rules.views import sharing
from gemmc.runtime.format.aliases import Aliases

T = TypeVar("T")


class Segment(NamedTuple):
    """What one kernel does: from the `inputs` it computes the `nodes`, and stores the `outputs`.

    A sweep has the input or the take that it runs over as `swept`, and the `reason` why it is no
    epilogue. For each (user, operand) that is `crossed`, as in `c + c.T`, it computes the operand
    from memory, and not from the tile that it runs over.
    """

    inputs: tuple[int, ...]
    nodes: tuple[int, ...]
    outputs: tuple[int, ...]
    swept: int | None = None
    reason: str = ""
    crossed: frozenset[tuple[int, int]] = frozenset()

    def rebuild(
        self,
        nodes: Nodes,
        inputs: Mapping[int, T],
        clone: Callable[[int, list[T]], Mapping[int, T]],
        sweep: Callable[[int, T], T],
    ) -> dict[int, T]:
        """Builds the kernel from its `inputs`, and gives its own value for each node.

        `clone` repeats a node's op on new operands, and gives each result of that op by its node.
        """
        values = unswept = dict(inputs)

        def add(numbers: Iterable[int]) -> None:
            for number in (n for n in numbers if n not in values):
                operands = [
                    (unswept if (number, x) in self.crossed else values)[x]
                    for x in nodes[number].operands
                ]
                for result, value in clone(number, operands).items():
                    values.setdefault(result, value)

        add(self._ahead_of_sweep(nodes))
        if self.swept is not None:
            # Work that a crossed operand shares with the tile is done again, from the sweep.
            values = {n: x for n, x in unswept.items() if n in inputs or nodes[n].op == TAKE}
            values[self.swept] = sweep(self.swept, unswept[self.swept])
        add(self.nodes)
        return values

    def _ahead_of_sweep(self, nodes: Nodes) -> list[int]:
        """The takes, which read memory whatever is swept, and all that is in a crossed operand."""
        takes = [number for number in self.nodes if nodes[number].op == TAKE]
        roots = [*takes, *(operand for _, operand in self.crossed)]
        needed = depth_first(roots, lambda n: nodes[n].operands * (n in self.nodes))
        return sorted(set(needed).intersection(self.nodes))


class Cuts(NamedTuple):
    """The kernels in their order. Each of `loaded` is an array of a product, for the first such.

    An intermediate that shares its memory with a view is dense and row-major, whatever loads it.
    """

    segments: list[Segment]
    loaded: dict[int, StoredArray]
    aliases: Aliases

    def is_column_major(self, number: int) -> bool:
        """How an intermediate is best stored."""
        return self.suits_product(number) and bool(self.loaded[number].column_major)

    def suits_product(self, number: int) -> bool:
        return number in self.loaded and number not in sharing(self.aliases)
