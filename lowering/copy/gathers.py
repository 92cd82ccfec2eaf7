"""Tensors that are read through an index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gemmc.dialect.analysis.axes import holder_of
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both, integer_type
from gemmc.dialect.ops.problem import Take
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import reinterpret
from gemmc.lowering.core.memory import MAX_EXTENT, GlobalTensor, advance
from gemmc.lowering.core.state import State, rule
from gemmc.runtime.dtypes import DType

# How far an element lies from another, along each dimension.
Step = tuple[int, ...]


@dataclass(frozen=True)
class GatheredTensor:
    """A `stored` tensor, with the dimensions of an `index` in the place of its `axis`.

    It has no addresses of its own. Each reader first resolves its indices to the stored tensor's,
    where a missing row lies past the edge and so reads as zeros. `known` has the rows that were
    looked up ahead, by their steps along the index.
    """

    stored: GlobalTensor
    index: GlobalTensor
    axis: int
    known: Mapping[Step, Int] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    @property
    def sizes(self) -> tuple[str, ...]:
        sizes = self.stored.sizes
        return (*sizes[: self.axis], *self.index.sizes, *sizes[self.axis + 1 :])

    def size(self, dim: int, times: int = 1, limit: int = MAX_EXTENT) -> Int:
        tensor, own = holder_of(dim, self.stored, self.index, self.dims)
        return tensor.size(own, times, limit)

    def part(self, dim: int, part: int, parts: int) -> GatheredTensor:
        tensor, own = holder_of(dim, self.stored, self.index, self.dims)
        cut = tensor.part(own, part, parts)
        return replace(self, index=cut) if dim in self.dims else replace(self, stored=cut)

    @property
    def dims(self) -> range:
        """Those that are the index's."""
        return range(self.axis, self.axis + len(self.index.sizes))

    def looked_up(
        self, corner: Sequence[Int], steps: Sequence[Step], blocks: Sequence[int] = ()
    ) -> GatheredTensor:
        """Reads the index for the elements at `steps` from `corner`, once for each row."""
        size, positions = self.index.dtype.bytes, {}
        for step in steps:
            if (key := self._along_index(step)) not in positions and key not in self.known:
                positions[key] = [_moved(corner, step, blocks, dim) for dim in self.dims]
        exists = {key: self.index.contains(position) for key, position in positions.items()}
        # All the loads come first, so that they are in flight together.
        words = {
            key: inline_ptx.load_global(self.index.address(position, size), exists[key], size)
            for key, position in positions.items()
        }
        found = {key: self._row(word, exists[key]) for key, word in words.items()}
        return replace(self, known={**self.known, **found})

    def resolved(
        self, corner: Sequence[Int], steps: Sequence[Step], blocks: Sequence[int] = ()
    ) -> list[list[Int]]:
        """Where the stored tensor has the elements at `steps` from `corner`.

        With `blocks`, one element serves that many indices of each dimension.
        """
        rows = self.looked_up(corner, steps, blocks).known
        before, after = range(self.axis), range(self.dims.stop, len(corner))
        return [
            [
                *(_moved(corner, step, blocks, dim) for dim in before),
                rows[self._along_index(step)],
                *(_moved(corner, step, blocks, dim) for dim in after),
            ]
            for step in steps
        ]

    def address(self, resolved: Sequence[Int], width: int) -> Value:
        """The row comes last, so that elements of many rows share the rest of the arithmetic."""
        others = [Int(0) if dim == self.axis else index for dim, index in enumerate(resolved)]
        # Pinned, or LLVM would keep each row's offset in two registers through the mainloop.
        row = Int(inline_ptx.pin(resolved[self.axis].value))
        offset = row.wide() * self.stored.stride(self.axis)
        return advance(self.stored.address(others, width), offset)

    def _along_index(self, step: Step) -> Step:
        return step[self.axis : self.dims.stop]

    def _row(self, words: Value, exists: Value) -> Int:
        """The stored tensor's extent stands for any row that it lacks."""
        bits, extent = self.index.dtype.bits, self.stored.size(self.axis)
        row = Int(reinterpret(words, integer_type(bits)), bits)
        is_inside = both(row > -1, row < (extent.wide() if bits > 32 else extent))
        return (row.narrow(32) if bits > 32 else row).where(both(exists, is_inside), extent)


def _moved(corner: Sequence[Int], step: Step, blocks: Sequence[int], dim: int) -> Int:
    return (corner[dim] + step[dim]) // (blocks[dim] if blocks else 1)


def located(
    source: GlobalTensor | GatheredTensor, indices: Sequence[Int]
) -> tuple[GlobalTensor, Sequence[Int]]:
    """The tensor that stores an element, and its indices there."""
    if isinstance(source, GlobalTensor):
        return source, indices
    return source.stored, source.resolved(indices, [(0,) * len(indices)])[0]


@rule(Take.OPERATION_NAME)
def _take(op: Take, state: State) -> list[GatheredTensor]:
    return [GatheredTensor(state[op.source], state[op.index], op.axis)]
