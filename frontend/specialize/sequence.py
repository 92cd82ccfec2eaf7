"""What a call compiles to: one kernel, or a sequence of them with the arrays that link them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.dialect.rules.graph import ARGUMENT
from gemmc.dialect.rules.segments import Cuts
from gemmc.frontend.specialize.binding import Binding
from gemmc.frontend.specialize.free_sizes import Freedom
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.linking import Linkage


class SequencedKernel(NamedTuple):
    """A kernel, and the *places* of its arguments and results.

    Places are numbered through the call's arguments, its results, the intermediates, and the values
    that lie in another's memory.
    """

    specialization: Specialization
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class KernelSequence:
    """The kernels of one call. `binding` is to the whole what it is to one kernel.

    `names` and `arrays` go by place, and `stored` has the node of each place after the arguments.
    """

    name: str
    graph: Graph
    kernels: tuple[SequencedKernel, ...]
    linkage: Linkage
    binding: Binding
    freedom: Freedom
    cuts: Cuts
    names: tuple[str, ...]
    arrays: dict[int, ArrayView]
    stored: dict[int, int]

    def place_of(self, number: int) -> int:
        return place_of(self.graph, self.stored, number)


# What a call compiles to.
Form = Specialization | KernelSequence


def kernels_of(form: Form) -> list[Specialization]:
    return [form] if isinstance(form, Specialization) else [x.specialization for x in form.kernels]


def place_of(graph: Graph, stored: Mapping[int, int], number: int) -> int:
    if (node := graph.nodes[number]).op == ARGUMENT:
        return int(node.detail)
    return next(place for place, own in stored.items() if own == number)
