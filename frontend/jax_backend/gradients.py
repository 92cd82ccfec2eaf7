"""Reverse mode for a program: its `Derivative`, as a `jax.custom_vjp`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from gemmc.dialect.rules.graph import ARGUMENT
from gemmc.frontend.autodiff.derivative import Derivative, Run
from gemmc.frontend.jax_backend.placing import placed_alike
from gemmc.frontend.jax_backend.program import Constant, Program, joined, separated
from gemmc.frontend.jit.replay import GraphFunction, options_for_backward
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.dtypes import DTYPES

# Binds a program to its arrays.
Bind = Callable[[Program, Sequence[Any]], list[Any]]

_MAX_DERIVATIVES = 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Residuals:
    """What a forward pass has saved. `constants` has None at the place of each array."""

    arrays: list[Any]
    constants: tuple[Constant | None, ...] = field(metadata={"static": True})
    derivative: Derivative = field(metadata={"static": True})


def _primal(bind: Bind, program: Program, *arrays: Any) -> list[Any]:
    return bind(program, arrays)


def _forward(bind: Bind, program: Program, *primals: Any) -> tuple[list[Any], _Residuals]:
    arrays = [jnp.asarray(each.value) for each in primals]
    needed = (at for at, each in zip(program.positions, primals, strict=True) if each.perturbed)
    derivative = _derivative(bind, program, tuple(x.shape for x in arrays), tuple(needed))
    results, saved = derivative.forward(program.arguments(arrays))
    return list(results), _Residuals(*separated(saved), derivative)


def _backward(
    bind: Bind, program: Program, residuals: _Residuals, cotangents: Sequence[Any]
) -> tuple[Any, ...]:
    saved = joined(list(map(jnp.asarray, residuals.arrays)), residuals.constants)
    given = [
        jnp.asarray(x) if is_used and not isinstance(x, SymbolicZero) else None
        for x, is_used in zip(cotangents, residuals.derivative.differentiable, strict=True)
    ]

    def zeros(shape: Shape, dtype: str) -> Any:
        like = next(x for x in given if x is not None)
        return placed_alike([jnp.zeros(shape, DTYPES[dtype].numpy), like])[0]

    gradients = residuals.derivative.backward(saved, given, zeros)
    return tuple(map(gradients.get, program.positions))


with_gradient = jax.custom_vjp(_primal, nondiff_argnums=(0, 1))
with_gradient.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.lru_cache(maxsize=_MAX_DERIVATIVES)
def _derivative(
    bind: Bind, program: Program, shapes: tuple[Shape, ...], needed: tuple[int, ...]
) -> Derivative:
    def prepare(graph: Graph, is_backward: bool) -> Run:
        function, names = program.function, program.names
        if is_backward:
            options = options_for_backward(function.options)
            function = GraphFunction(f"{program}_backward", graph, function.target, options)
        read = {node.detail for node in graph.nodes if node.op == ARGUMENT}

        def run(values: Sequence[Any]) -> list[Any]:
            arrays, constants = separated(
                [x if at in read else None for at, x in enumerate(values)]
            )
            own = function._binder.names(values, ()) if is_backward else names
            return bind(Program(function, graph, own, constants), arrays)

        return run

    given = dict(zip(program.positions, shapes, strict=True))
    return Derivative(program.graph, given, needed, len(program.constants), prepare)
