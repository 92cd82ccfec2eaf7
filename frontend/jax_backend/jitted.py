"""A call of a jitted function on arrays that JAX is tracing."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gemmc.dialect.rules.graph import ARGUMENT, GUARD, Node
from gemmc.frontend.errors import error_here
from gemmc.frontend.jax_backend.primitive import run
from gemmc.frontend.jax_backend.program import Constant, Program
from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.tracing.arguments import Number, Static, describe
from gemmc.frontend.tracing.graph import Graph, Value, record_like, rewritten
from gemmc.frontend.tracing.promotion import cast, is_float
from gemmc.frontend.tracing.trace import Placeholder, Trace, traced_form
from gemmc.runtime.arrays import is_array
from gemmc.runtime.arrays.jax_arrays import as_jax
from gemmc.runtime.dtypes import dtype_of
from gemmc.runtime.errors import Error


def call_traced(
    function: Dispatcher, values: Sequence[Any], keywords: tuple[str, ...], out: Any, stream: Any
) -> Any:
    """The arguments are bound."""
    if out is not None or stream is not None:
        raise error_here(
            "JAX is tracing this call, and XLA will choose its memory and its stream; "
            "leave out= and stream= out"
        )
    names = function._binder.names(values, keywords)
    arrays, forms, constants, numbers = [], [], [], {}
    for position, (name, value) in enumerate(zip(names, values, strict=True)):
        constant = None
        if isinstance(value, jax.Array) or is_array(value):
            array, dtype = _read(name, value)
            arrays.append(array)
            form: Placeholder | Static = Placeholder(dtype, array.ndim)
            if array.ndim == 0 and jax.typeof(array).weak_type and dtype != "bool":
                # It was a Python number before `jax.jit` took it, and means the same.
                form = Placeholder("f64" if is_float(dtype) else "i64", 0, weak=True)
                numbers[position] = dtype
        else:
            argument = describe(name, value, needs_data=False)
            form = traced_form(argument)
            constant = Constant.of(value if isinstance(argument, Number) else None)
        forms.append(form)
        constants.append(constant)
    graph = Trace(function._function, forms, keywords).graph()
    if numbers:
        graph = _reading_from_memory(graph, numbers)
    results = run(Program(function, graph, names, tuple(constants)), arrays)
    return tuple(results) if graph.returns_tuple else results[0]


def _read(name: str, value: Any) -> tuple[Any, str]:
    try:
        if not isinstance(value := as_jax(value), (jax.Array, np.ndarray)):
            kind = type(value).__name__
            raise Error(f"JAX cannot trace a {kind}; pass jax.numpy.from_dlpack({name})")
        array = jnp.asarray(value)
        return array, dtype_of(array.dtype).name
    except Error as error:
        raise error_here(f"argument '{name}': {error}") from None


def _reading_from_memory(graph: Graph, numbers: Mapping[int, str]) -> Graph:
    """Makes arrays of the numbers at these positions, which only the device knows.

    So the host cannot check that an integer fits its use, and it wraps as JAX's own do.
    """

    def rule(node: Node, operands: list[Value]) -> Value:
        if node.op == ARGUMENT and node.detail in numbers:
            return cast(record_like(node, [], dtype=numbers[int(node.detail)]), node.dtype)
        checked = re.findall(r"arg(\d+)", str(node.detail)) if node.op == GUARD else []
        is_unknown = any(int(position) in numbers for position in checked)
        return operands[0] if is_unknown else record_like(node, operands)

    return rewritten(graph, rule)
