"""Lowers a program to a custom call, in which XLA hands us its own buffers and its stream.

All but the launch happens while JAX lowers: the kernel compiles and loads, and XLA is asked for
its workspace and for any copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from gemmc.frontend.jax_backend.program import Program
from gemmc.frontend.specialize.placement import Placement, byte_view
from gemmc.runtime.arrays import ArrayView, dlpack
from gemmc.runtime.dtypes import DTYPES, dtype_of
from gemmc.runtime.fixed_call import FixedCall, dense_view
from gemmc.runtime.views import broadcast


def on_the_host(*arrays: Any, program: Program) -> list[Any]:
    """JAX's CPU backend has host arrays, which run where NumPy's do."""
    operands, types, call = _prepare(program, arrays, None)

    def run(_context: Any, results: list[Any], *inputs: Any) -> None:
        call.run_on_host([*map(dlpack.address_of, (*inputs, *results))])

    return list(buffer_callback(run, types)(*operands))


def on_gpus(*arrays: Any, program: Program) -> list[Any]:
    ordinals = _local_gpus()
    operands, types, call = _prepare(program, arrays, ordinals[0])
    size = max(map(call.workspace_bytes, ordinals))
    scratch = [jax.ShapeDtypeStruct((size,), "uint8")] if size else []

    def run(context: Any, results: list[Any], *inputs: Any) -> None:
        addresses = [*map(dlpack.address_of, (*inputs, *results))]
        workspace = addresses.pop() if size else 0
        call.launch(addresses, results[0].__dlpack_device__()[1], context.stream, workspace, size)

    return list(buffer_callback(run, types + scratch)(*operands))[: len(types)]


def _local_gpus() -> list[int]:
    """Those that the executable may run on. As XLA does, we compile for one kind."""
    devices = jax.local_devices(backend="cuda")
    return [x.local_hardware_id for x in devices if x.device_kind == devices[0].device_kind]


def _prepare(
    program: Program, arrays: Sequence[Any], device: int | None
) -> tuple[list[Any], list[Any], FixedCall]:
    """The custom call's operands, the types of its results, and what it does with them."""
    form, values = program.specialize(arrays), program.arguments(arrays)
    operands, arguments = [], []
    for position, _, placement in form.binding.sources:
        argument = values[position]
        if placement is not None:
            operand, argument = _staged(argument, placement)
            operands.append(operand)
        arguments.append(argument)
    results = program.results(arrays)
    types = [jax.ShapeDtypeStruct(shape, DTYPES[dtype].numpy) for dtype, shape in results]
    outs = [dense_view(dtype, shape) for dtype, shape in results]
    return operands, types, FixedCall(program.compile(arrays, form, device), arguments, outs)


def _staged(array: Any, placement: Placement) -> tuple[Any, ArrayView]:
    """The operand for an array, which XLA lays out row-major, and the kernel's view of that."""
    axis, shape = placement.packed_axis, placement.shape
    if placement.copied:
        if axis is not None:
            array = jnp.moveaxis(jnp.moveaxis(array, axis, -1).view("uint8"), -1, axis)
        return jnp.broadcast_to(array, shape), dense_view(dtype_of(array.dtype).name, shape)
    view = dense_view(dtype_of(array.dtype).name, array.shape)
    if axis is not None:
        view, is_gathered = byte_view(view, axis)
        array = jnp.moveaxis(array, axis, -1) if is_gathered else array
    return array, broadcast(view, shape) if placement.expanded else view
