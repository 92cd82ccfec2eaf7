"""Finds the extents that may change from call to call while the kernels stay, as tokens do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gemmc.frontend.specialize.axis_folding import INDEXED
from gemmc.frontend.specialize.specialization import Specialization, extent_names, members_of
from gemmc.runtime.format.description import Expression
from gemmc.runtime.format.expressions import names_in


class FreeSize(NamedTuple):
    """A kernel's size along a `dim`, as `factors` in the names of the caller's signature."""

    kernel: Specialization
    dim: str
    factors: tuple[Expression, ...]

    @property
    def names(self) -> set[str]:
        return {name for factor in self.factors for name in names_in(factor)}


class Freedom(NamedTuple):
    """The `names` in a signature that steer its kernels only through the classes of `sizes`.

    It also matters which of them are 1, and which of the extents that are `derived` from them.
    """

    names: frozenset[str]
    sizes: tuple[FreeSize, ...]
    derived: tuple[Expression, ...]


def freedom_of(
    kernels: Sequence[Specialization], linked: Sequence[Mapping[str, Expression]]
) -> Freedom:
    """`linked` has, for each kernel, what each of its extents is in the caller's signature."""
    sizes: list[FreeSize] = []
    free: list[Expression] = []
    fixed: set[str] = set()
    for kernel, names in zip(kernels, linked, strict=True):
        for member, extents in members_of(kernel, names):
            along = {dim: member.folded_into(dim) for dim in member.free_dims}
            sizes += [
                FreeSize(member, dim, tuple(extents[name] for name in own))
                for dim, own in along.items()
                if own
            ]
            # The number of lines that an index picks from decides nothing.
            loose = set(member.binding.row_extents(INDEXED)).union(*along.values())
            free += [text for name, text in extents.items() if name in loose]
            fixed.update(*(names_in(text) for name, text in extents.items() if name not in loose))
    named = frozenset(name for text in free for name in names_in(text)) - fixed
    varying = (size for size in sizes if size.names & named)
    derived = dict.fromkeys(text for text in free if not text.isidentifier())
    return Freedom(named, tuple(varying), tuple(derived))


def freedom_alone(kernel: Specialization) -> Freedom:
    """That of a function of one kernel."""
    return freedom_of([kernel], [{name: name for name in extent_names(kernel)}])
