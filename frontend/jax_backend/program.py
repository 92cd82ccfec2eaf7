"""A traced function as the parameter of a JAX primitive, which must be hashable."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax

from gemmc.dialect.rules.graph import ancestors
from gemmc.dialect.rules.stored_arrays import check_uncut_products
from gemmc.frontend.jit.calls import Call
from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.specialize.sequence import Form
from gemmc.frontend.specialize.shape_inference import Shape, infer_shapes
from gemmc.frontend.tracing.arguments import classify
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime import Kernel
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import dtype_of
from gemmc.runtime.fixed_call import dense_view
from gemmc.runtime.support.notices import say_once

_MAX_TUNED_FUNCTIONS = 256


class Constant(NamedTuple):
    """An argument that is no array. What tracing has seen is in the graph, and is None here."""

    value: Any
    text: str
    """It tells 0.0 from -0.0, and 1 from 1.0."""

    @classmethod
    def of(cls, value: Any) -> Constant:
        return cls(value, f"{type(value).__name__} {value}")


def separated(values: Sequence[Any]) -> tuple[list[Any], tuple[Constant | None, ...]]:
    """JAX's arrays, and the other values with None at the place of each array."""
    constants = tuple(None if isinstance(x, jax.Array) else Constant.of(x) for x in values)
    return [x for x in values if isinstance(x, jax.Array)], constants


def joined(arrays: Sequence[Any], constants: Sequence[Constant | None]) -> list[Any]:
    remaining = iter(arrays)
    return [next(remaining) if each is None else each.value for each in constants]


class Batch(NamedTuple):
    """The program that `vmap` began with, and which of its arrays and results gained an axis."""

    member: Program
    mapped: tuple[int, ...]
    has_axis: tuple[bool, ...]


@dataclass(frozen=True, repr=False)
class Program:
    """A `function` that has been traced. `constants` has None at the position of each array.

    The methods take those arrays, or anything else with their `shape` and `dtype`.
    """

    function: Dispatcher
    graph: Graph
    names: tuple[str, ...]
    constants: tuple[Constant | None, ...]
    batch: Batch | None = None

    def __repr__(self) -> str:
        return self.function._name

    @property
    def positions(self) -> list[int]:
        """Of the arrays."""
        return [at for at, constant in enumerate(self.constants) if constant is None]

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        return joined(arrays, self.constants)

    def results(self, arrays: Sequence[Any]) -> list[tuple[str, Shape]]:
        """The type and the shape of each."""
        given = {at: x.shape for at, x in zip(self.positions, arrays, strict=True)}
        shapes = infer_shapes(self.graph, given)
        return [(self.graph.nodes[number].dtype, shapes[number]) for number in self.graph.results]

    def specialize(self, arrays: Sequence[Any]) -> Form:
        return self.function._specialize(self._call(arrays, None))

    def check(self, arrays: Sequence[Any]) -> None:
        """Raises what the rules object to in a graph that no tracing has checked."""
        nodes = self.graph.nodes
        needed = ancestors(nodes, self.graph.results)
        check_uncut_products(nodes, needed)
        self.specialize(arrays)

    def compile(self, arrays: Sequence[Any], form: Form, device: int | None) -> Kernel:
        function = self.function
        if function.options.tune:
            function = _without_measuring(function)
        return function._kernel_for(self._call(arrays, device), form, None, None)

    def _call(self, arrays: Sequence[Any], device: int | None) -> Call:
        values = self.arguments(
            [dense_view(dtype_of(x.dtype).name, x.shape, device) for x in arrays]
        )
        arguments = [x if isinstance(x, ArrayView) else classify(x) for x in values]
        # The graph stands as JAX traced it, so nothing asks for its trace again.
        return Call(self.names, values, (), arguments, None, cast(Any, None), self.graph)


@functools.lru_cache(maxsize=_MAX_TUNED_FUNCTIONS)
def _without_measuring(function: Dispatcher) -> Dispatcher:
    say_once(
        "tune=True has no data to measure on while JAX traces, so only remembered winners count; "
        "call the function or its precompile on real arrays first"
    )
    return Dispatcher(function._function, function.target, replace(function.options, tune=False))
