"""Runs a function on stand-ins, to record its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gemmc.dialect.rules.epilogue import check_computed, check_per_group
from gemmc.dialect.rules.graph import ARGUMENT, MATMUL, Node, ancestors
from gemmc.dialect.rules.stored_arrays import check_uncut_products
from gemmc.dialect.rules.violations import Violation
from gemmc.frontend.errors import PYTHON_TERMS, Site, error_at, in_python_terms
from gemmc.frontend.tracing.arguments import Argument, Number, Static
from gemmc.frontend.tracing.closure_guard import Dependencies
from gemmc.frontend.tracing.contraction import with_shared_products_rounded
from gemmc.frontend.tracing.graph import Graph, Recorder, Value, recording
from gemmc.frontend.tracing.matmul_functions import decoded
from gemmc.frontend.tracing.tracer import Tracer, operand_of
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.weights import Encoding

_WITHOUT_PRODUCT = "_gemmc_without_product"


class Placeholder(NamedTuple):
    """All that tracing knows of an array or a number."""

    dtype: str
    ndim: int
    weak: bool = False


def traced_form(argument: Argument) -> Placeholder | Static:
    if isinstance(argument, ArrayView):
        return Placeholder(argument.dtype, len(argument.shape))
    if isinstance(argument, Number):
        return Placeholder(argument.dtype, 0, argument.weak)
    return argument


def without_product(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of ours that may be all sweeps. In a user's function, that is a mistake."""
    setattr(function, _WITHOUT_PRODUCT, True)
    return function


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
        _check(self._latest[1], function)

    @property
    def dependencies(self) -> Dependencies:
        return self._latest[0]

    def graph(self) -> Graph:
        """The same object for as long as the function means the same."""
        dependencies, graph = self._latest
        if not dependencies.may_have_changed():
            return graph
        dependencies, fresh = self._trace()
        if fresh != graph:
            _check(graph := fresh, self._function)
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
                else _stand_in(recorder, argument, position)
                for position, argument in enumerate(self._arguments)
            ]
            values = list(_with_weights(iter(values)))
            split = len(values) - len(self._keywords)
            keywords = dict(zip(self._keywords, values[split:], strict=True))
            returned = self._function(*values[:split], **keywords)
            return dependencies, _finish(recorder, returned, self._function)


def _stand_in(recorder: Recorder, argument: Placeholder, position: int) -> Tracer:
    dtype, ndim, weak = argument
    value = recorder.add(Node(ARGUMENT, dtype, ndim, detail=position))
    formula = f"arg{position}" if weak and dtype == "i64" else ""
    return Tracer(value._replace(weak=weak, formula=formula), "")


def _with_weights(values: Iterator[Any]) -> Iterator[Any]:
    """Makes each encoding, and the arrays that follow it, the one matrix that they stand for."""
    for value in values:
        yield decoded(value, values) if isinstance(value, Encoding) else value


def _definition_site(function: object) -> Site | None:
    code = getattr(function, "__code__", None)
    return code and Site(code.co_filename, code.co_firstlineno)


def _finish(recorder: Recorder, returned: Any, function: object) -> Graph:
    site, multiplies = _definition_site(function), any(x.op == MATMUL for x in recorder.nodes)
    if not multiplies and not hasattr(function, _WITHOUT_PRODUCT):
        raise error_at(site, "the function has no product; it needs one 'a @ b' or gemmc.matmul")
    returns_tuple = isinstance(returned, (tuple, list))
    results = []
    for result in returned if returns_tuple and returned else [returned]:
        value = operand_of(result) if isinstance(result, Tracer) else None
        if not isinstance(value, Value):
            raise error_at(
                site,
                "the function must return a traced value or a tuple of them, "
                f"found {type(result).__name__}",
            )
        results.append(value.number)
    graph = Graph(tuple(recorder.nodes), tuple(results), returns_tuple, tuple(recorder.sites))
    return with_shared_products_rounded(graph)


def _check(graph: Graph, function: object) -> None:
    """Asks the rules what they can tell without the arguments' shapes and strides."""
    if hasattr(function, _WITHOUT_PRODUCT):
        return
    nodes, needed = graph.nodes, ancestors(graph.nodes, graph.results)
    try:
        check_computed(nodes, graph.results)
    except Violation as violation:
        raise error_at(_definition_site(function), violation.worded(PYTHON_TERMS)) from None
    with in_python_terms(nodes, graph.sites):
        check_uncut_products(nodes, needed)
        check_per_group(nodes, needed)
