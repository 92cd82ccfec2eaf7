"""Lays out a group's problems: their shares of the workspace, and a table for each launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmc.runtime.call.variants import SLOT_BYTES, Record
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import WORKSPACE_ALIGNMENT, WORKSPACE_MB

# A persistent kernel counts past the last item, and that must still fit an i32.
_MAX_ITEMS = 2**30

# One problem's, for each launch and each of its repeats.
Records = list[list[Record]]


class Table(NamedTuple):
    """`launch` is the position of the one that reads it."""

    launch: int
    data: bytes
    problems: int
    total_items: int


class Sharing(NamedTuple):
    """Each problem's offset in a workspace of so many `bytes`.

    The problems from one of the `turns` on take it over when those before have finished.
    """

    offsets: list[int]
    turns: list[int]
    bytes: int


def share_workspace(sizes: Sequence[int]) -> Sharing:
    offsets: list[int] = []
    turns, end, most = [0], 0, 0
    for size in sizes:
        start = end + -end % WORKSPACE_ALIGNMENT
        if start and start + size > WORKSPACE_MB << 20:
            turns.append(len(offsets))
            start = 0
        offsets.append(start)
        end = start + size
        most = max(most, end)
    return Sharing(offsets, turns, most)


def tables_of(problems: Sequence[Records], turns: Sequence[int]) -> Iterator[Table]:
    """In the order in which their launches are issued."""
    for start, end in zip(turns, [*turns[1:], len(problems)], strict=True):
        for launch, repeats in enumerate(zip(*problems[start:end], strict=True)):
            for repeat in range(max(map(len, repeats))):
                yield _table(launch, [each[repeat] for each in repeats if repeat < len(each)])


def _table(launch: int, records: Sequence[Record]) -> Table:
    parts, total = [], 0
    for maps, items, scalars in records:
        total += items
        if items < 0 or total > _MAX_ITEMS:
            raise Error(f"the problems have {total} work items; a launch takes up to 2^30")
        parts += [maps, total.to_bytes(SLOT_BYTES, "little"), scalars]
    return Table(launch, b"".join(parts), len(records), total)
