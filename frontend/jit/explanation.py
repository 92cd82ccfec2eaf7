"""What `f.explain` prints: each kernel of a call, its launches, and why it ends where it does."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gemmc.dialect.plan.config import SWEEPS, cross
from gemmc.dialect.plan.workload import Sizes
from gemmc.dialect.rules.graph import (
    COPY,
    CROP,
    EXCHANGE,
    MATMUL,
    POOL,
    REDUCE,
    SLICE,
    SPLIT,
    TRANSPOSE,
    ancestors,
)
from gemmc.dialect.rules.views import sharing
from gemmc.frontend.specialize.sequence import Form, KernelSequence, kernels_of
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Variant

_NAMED_OPS = {MATMUL: "product", REDUCE: "reduction", POOL: "pool", SLICE: "slice", SPLIT: "part"}
_NAMED_OPS |= {CROP: "range", EXCHANGE: "exchange"}


def explain(name: str, graph: Graph, form: Form, variants: Sequence[Variant]) -> str:
    """`variants` has the code of each kernel."""
    launches = sum(len(variant.launches) for variant in variants)
    counts = f"{_counted(len(variants), 'kernel')} in {_counted(launches, 'launch', 'es')}"
    lines = [f"{name}: {counts}, for {variants[0].target}"]
    for index, (kernel, variant) in enumerate(zip(kernels_of(form), variants, strict=True)):
        sizes = kernel.sizes
        if variant.config["atom"] in SWEEPS:
            shapes = (cross(_shape(each.sizes)) for each in kernel.members or [kernel])
            lines.append(f"kernel {index + 1}: a sweep of {', and one of '.join(shapes)}")
        else:
            lines.append(f"kernel {index + 1}: a product of {cross([*_shape(sizes), sizes.k])}")
        if isinstance(form, KernelSequence):
            counted = Counter(_rows_of(form, index)).items()
            rows = [(label, f"{n} times " * (n > 1) + text) for (label, text), n in counted]
        else:
            rows = [("holds", _work(graph, ancestors(graph.nodes, graph.results)))]
        lines += [f"  {label:<7} {text}" for label, text in (*rows, *_launches(variant))]
    return "\n".join(lines)


def _shape(sizes: Sizes) -> list[int]:
    return [sizes.batch] * (sizes.batch > 1) + [sizes.m, sizes.n]


def _rows_of(sequence: KernelSequence, index: int) -> Iterator[tuple[str, str]]:
    graph, kernel, segment = sequence.graph, sequence.kernels[index], sequence.cuts.segments[index]
    if segment.reason:
        yield "why", segment.reason
    yield "holds", _work(graph, segment.nodes)
    yield "reads", ", ".join(dict.fromkeys(_name(sequence, place) for place in kernel.inputs))
    for place in kernel.outputs:
        array, number = sequence.arrays[place], sequence.stored[place]
        size = math.prod(array.shape) * DTYPES[array.dtype].bytes
        text = f"{_name(sequence, place)}: {array.dtype} {array.shape}, {size:,} bytes"
        readers = [n for n, later in enumerate(sequence.kernels, 1) if place in later.inputs]
        if number not in graph.results:
            where = f"from {_lines(graph, [number])}"
            if number in sharing(sequence.cuts.aliases):
                why = "a view is of an array in memory"
            elif loaded := sequence.cuts.loaded.get(number):
                why = f"kernel {readers[0]} takes its {loaded.role} from memory"
            else:
                why = f"the fewest bytes from which kernel {readers[0]} can go on"
            text += f", {where}; {why}"
        yield "writes", text


def _name(sequence: KernelSequence, place: int) -> str:
    aliases = sequence.cuts.aliases
    if (number := sequence.stored.get(place)) not in aliases.guests:
        return sequence.names[place]
    return f"a view of {sequence.names[sequence.place_of(aliases.root(number or 0))]}"


def _work(graph: Graph, numbers: Sequence[int]) -> str:
    nodes = graph.nodes
    work = [n for n in numbers if nodes[n].op not in (COPY, TRANSPOSE) and nodes[n].operands]
    kinds = Counter(_NAMED_OPS.get(nodes[number].op, "other op") for number in work)
    listed = (_counted(kinds[kind], kind) for kind in sorted(kinds, key="other op".__eq__))
    return f"{', '.join(listed) or 'a copy'}, from {_lines(graph, work or numbers)}"


def _lines(graph: Graph, numbers: Iterable[int]) -> str:
    lines: dict[str, list[int]] = {}
    for file, line in sorted(set(filter(None, (graph.sites[number] for number in numbers)))):
        lines.setdefault(os.path.basename(file), []).append(line)
    places = (f"{file}:{','.join(map(str, own))}" for file, own in lines.items())
    return " and ".join(places) or "the function"


def _launches(variant: Variant) -> Iterator[tuple[str, str]]:
    config = variant.config
    if config["atom"] in SWEEPS:
        yield "tile", cross(config["tile"][:2])
    else:
        triangle = ", one triangle" * bool(config.get("triangle"))
        yield "tile", f"{cross(config['tile'])}, {config['atom']}, {config['schedule']}{triangle}"
    for launch in variant.launches:
        early = ", dependent" * launch.early
        yield "launch", f"{launch.entry}: CTAs of {launch.threads} threads{early}"


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"
