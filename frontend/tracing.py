"""Runs a function on stand-ins, to record its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gemmc.frontend.arguments import Argument, Number, Static
from gemmc.frontend.dependencies import Dependencies
from gemmc.frontend.errors import Site, error_at
from gemmc.frontend.graph import ARGUMENT, SCALE, UNPACK, Graph, Node, Recorder, Value, recording
from gemmc.frontend.product_functions import scale, unpack
from gemmc.frontend.tracer import Tracer, operand_of
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import Encoding


class Placeholder(NamedTuple):
    """All that tracing knows of an array or a number."""

    dtype: str
    ndim: int


def traced_form(argument: Argument) -> Placeholder | Static:
    if isinstance(argument, ArrayView):
        return Placeholder(argument.dtype, len(argument.shape))
    return Placeholder(argument.dtype, 0) if isinstance(argument, Number) else argument


class Trace:
    """A function's graph for one kind of arguments, kept true to the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Placeholder | Static],
        keywords: Sequence[str],
    ) -> None:
        self._function = function
        self._arguments = arguments
        self._keywords = keywords
        self._latest = self._trace()

    def graph(self) -> Graph:
        """The same object for as long as the function means the same."""
        dependencies, graph = self._latest
        if not dependencies.may_have_changed():
            return graph
        dependencies, fresh = self._trace()
        if fresh != graph:
            graph = fresh
        self._latest = dependencies, graph
        return graph

    def _trace(self) -> tuple[Dependencies, Graph]:
        statics = [a.value for a in self._arguments if isinstance(a, Static)]
        dependencies = Dependencies(
            [self._function, *(value for value in statics if not isinstance(value, Encoding))]
        )
        with recording() as recorder:
            values: list[Any] = [
                argument.value
                if isinstance(argument, Static)
                else Tracer(recorder.add(Node(ARGUMENT, *argument, detail=position)), "")
                for position, argument in enumerate(self._arguments)
            ]
            values = list(_with_weights(iter(values)))
            split = len(values) - len(self._keywords)
            keywords = dict(zip(self._keywords, values[split:], strict=True))
            returned = self._function(*values[:split], **keywords)
            return dependencies, _finish(recorder, returned, _definition_site(self._function))


def _with_weights(values: Iterator[Any]) -> Iterator[Any]:
    """Makes each encoding, and the arrays that follow it, the one matrix that they stand for."""
    for value in values:
        if not isinstance(value, Encoding):
            yield value
            continue
        elements, scales = next(values), next(values)
        if DTYPES[value.element].packed:
            elements = unpack(elements, value.element)
        zero = next(values) if value.zero is None else value.zero or None
        yield scale(elements, scales, value.block, zero)


def _definition_site(function: object) -> Site | None:
    code = getattr(function, "__code__", None)
    return code and Site(code.co_filename, code.co_firstlineno)


def _finish(recorder: Recorder, returned: Any, site: Site | None) -> Graph:
    if recorder.product is None:
        raise error_at(site, "the function has no product; it needs one 'a @ b' or gemmc.matmul")
    returns_tuple = isinstance(returned, (tuple, list))
    dependent = {recorder.product}
    for number, node in enumerate(recorder.nodes):
        if not dependent.isdisjoint(node.operands):
            dependent.add(number)
    results = []
    for position, result in enumerate(returned if returns_tuple and returned else [returned]):
        value = operand_of(result) if isinstance(result, Tracer) else None
        if not isinstance(value, Value):
            raise error_at(
                site,
                "the function must return a traced value or a tuple of them, "
                f"found {type(result).__name__}",
            )
        if value.number not in dependent:
            raise error_at(site, f"result {position} does not depend on the product; all must")
        results.append(value.number)
    _check_epilogue(recorder, results)
    nodes, sites = tuple(recorder.nodes), tuple(recorder.sites)
    return Graph(nodes, recorder.product, recorder.options, tuple(results), returns_tuple, sites)


def _check_epilogue(recorder: Recorder, results: Sequence[int]) -> None:
    needed = set(results)
    for number, node in reversed(list(enumerate(recorder.nodes))):
        if number not in needed or number == recorder.product:
            continue
        if any(recorder.nodes[operand].op in (SCALE, UNPACK) for operand in node.operands):
            raise error_at(
                recorder.sites[number],
                "a weight or what is scaled or unpacked can only be an operand of the product",
            )
        needed.update(node.operands)
