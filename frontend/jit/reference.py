"""Evaluates a traced function with NumPy: the same IR as its kernel, without the compiler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.evaluator.views import apply_view
from gemmc.dialect.rules.axes import count_blocks
from gemmc.dialect.rules.views import view_in
from gemmc.frontend.specialize.binding import Source
from gemmc.frontend.specialize.placement import Placement, bytes_along
from gemmc.frontend.specialize.sequence import Form
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.frontend.specialize.to_mlir import emit_module
from gemmc.runtime.arrays import library_of, view_of
from gemmc.runtime.arrays.layout import memory_order
from gemmc.runtime.call.variants import explain
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Parameter
from gemmc.runtime.format.expressions import Expressions
from gemmc.runtime.format.scalars import checked_number

Array = np.ndarray[Any, Any]


def evaluate_reference(form: Form, values: Sequence[Any]) -> list[Any]:
    """The results are of the same kind as the first array, and on its device."""
    if isinstance(form, Specialization):
        return _evaluate_kernel(form, values)
    known = dict(enumerate(values))
    like = next(values[source.position] for source in form.binding.sources if source.placement)

    def at(place: int) -> Any:
        if place not in known:
            node = form.graph.nodes[form.stored[place]]
            sources = [at(form.place_of(source)) for source in node.operands]
            view = apply_view(view_in(node), [library_of(x).to_numpy(x) for x in sources])
            known[place] = library_of(like).from_numpy(view.copy(), view_of(like).device)
        return known[place]

    for kernel in form.kernels:
        results = _evaluate_kernel(kernel.specialization, list(map(at, kernel.inputs)))
        known.update(zip(kernel.outputs, results, strict=True))
    return [at(len(values) + index) for index in range(len(form.binding.results))]


def _evaluate_kernel(specialization: Specialization, values: Sequence[Any]) -> list[Any]:
    binding = specialization.binding
    tensors = [
        _tensor(values[source.position], source, binding.depth)
        if source.placement
        else _scalar(values[source.position], parameter)
        for source, parameter in zip(binding.sources, binding.signature.arguments, strict=True)
    ]
    _check_guard(specialization, tensors)
    module, function = emit_module(specialization.problem)
    with module.context:
        results = evaluate(function, tensors)
    like = next(values[source.position] for source in binding.sources if source.placement)
    return [
        _result(result, placement, parameter.dtype, like)
        for result, placement, parameter in zip(
            results, binding.results, binding.signature.results, strict=True
        )
    ]


def _check_guard(specialization: Specialization, tensors: Sequence[Array]) -> None:
    numbers = {f"arg{index}": x.item() for index, x in enumerate(tensors) if not x.ndim}
    for assumption in specialization.guard:
        if not Expressions([assumption.condition], numbers)(numbers)[0]:
            raise Error(explain(assumption, numbers, specialization.binding.signature.arguments))


def _scalar(number: Any, parameter: Parameter) -> Array:
    dtype = DTYPES[parameter.dtype]
    try:
        return np.asarray(checked_number(number, dtype), dtype.numpy)
    except Error as error:
        raise Error(f"{parameter.name}: {error}") from None


def _tensor(array: Any, source: Source, depth: int | None) -> Array:
    placement = source.placement
    assert placement is not None
    data, axis = library_of(array).to_numpy(array), placement.packed_axis
    data = np.broadcast_to(data if axis is None else bytes_along(data, axis), placement.shape)
    if axis is not None and depth is not None:
        data = data.take(np.arange(count_blocks(depth, DTYPES[source.dtype].per_byte)), axis)
    sizes = [math.prod(data.shape[axis] for axis in group) for group in placement.axes]
    data = data.transpose(memory_order(len(placement.shape), placement.axes)).reshape(sizes)
    return data.view(np.int8) if data.dtype == np.bool_ else data


def _result(tensor: Array, placement: Placement, dtype: str, like: Any) -> Any:
    order = memory_order(len(placement.shape), placement.axes)
    unfolded = np.reshape(tensor, [placement.shape[axis] for axis in order])
    result = np.array(unfolded.transpose(np.argsort(order)), DTYPES[dtype].numpy, order="C")
    return library_of(like).from_numpy(result, view_of(like).device)
