"""`torch.ops.gemmc.run`, which stands for a kernel in a graph, and compiles before it runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.frontend.torch_backend.program import TracedProgram
from gemmc.runtime.arrays.torch_arrays import refuse_derivatives
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

_DEVICE_KEYS = (torch.DispatchKey.CUDA, torch.DispatchKey.CPU)
# For each set of dispatch keys, whether only the device's follows autograd's. Asking takes 2 us.
_is_last: dict[int, bool] = {}

# `torch.library.custom_op` would wrap every call in several layers of Python.
_library = torch.library.Library("gemmc", "DEF")
# A kernel takes any strides, so Inductor may choose them.
TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
# The numbers are optional because `torch.export` cannot save an empty list of them.
_library.define("run(str program, Tensor[] tensors, Scalar[]? numbers=None) -> Tensor[]", tags=TAGS)
RUN = torch.ops.gemmc.run.default
# Stands in for a size that depends on data. Every block of scales divides it.
_UNKNOWN_SIZE = 128


@functools.cache
def load(text: str) -> tuple[TracedProgram, Dispatcher]:
    program = TracedProgram.parse(text)
    return program, program.dispatcher()


def _run(text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> list[Any]:
    program, function = load(text)
    return list(function(*program.arguments(tensors, numbers or ())))


def _fake(text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> list[Any]:
    program, _ = load(text)
    shapes = program.result_shapes([tensor.shape for tensor in tensors])
    return [
        tensors[0].new_empty(shape, dtype=DTYPES[dtype].torch)
        for dtype, shape in zip(program.result_types(), shapes, strict=True)
    ]


def _differentiated(
    keys: Any, text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None
) -> Any:
    """Refuses a derivative, which PyTorch by default drops for an op that has none."""
    if (bits := keys.raw_repr()) not in _is_last:
        below = keys & torch._C._after_autograd_keyset
        _is_last[bits] = below.highestPriorityTypeId() in _DEVICE_KEYS
    if _is_last[bits]:
        return _run(text, tensors, numbers)  # It checks too, and this spares a second dispatch.
    for tensor in tensors:
        refuse_derivatives(tensor)
    with torch._C._AutoDispatchBelowAutograd():
        return RUN.redispatch(keys & torch._C._after_autograd_keyset, text, tensors, numbers)


def _mapped(*_: object) -> NoReturn:
    raise Error("torch.vmap cannot map a jitted function; a product takes a batch as leading axes")


_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run", _differentiated, "Autograd", with_keyset=True)
torch.library.register_fake(RUN, _fake, lib=_library)
torch.library.register_vmap(RUN, _mapped, lib=_library)


def check(function: Dispatcher, tensors: Sequence[tuple[Any, Sequence[Any]]], target: str) -> None:
    """Raises what a call would, on dense tensors of these types and shapes, short of compiling."""
    with _disable_current_modes():
        dense = [torch.empty([*map(_hint, shape)], dtype=t, device="meta") for t, shape in tensors]
        for specialization in kernels_of(function.specialize(*dense)):
            function._kernels.planned(specialization, target)


def _on_meta(tensor: Any) -> Any:
    """A fake tensor's strides and alignment, at the sizes of the call that is being compiled."""
    shape, strides = ([*map(_hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    empty = torch.empty(0, dtype=tensor.dtype, device="meta")
    return empty.as_strided(shape, strides, _hint(tensor.storage_offset()))


def _hint(size: Any) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


def compile_ahead(function: Dispatcher, tensors: Sequence[Any], every_m: bool = False) -> None:
    """Starts the compiles for fake tensors on a GPU, while Inductor works on the rest of the model.

    That only saves time: a kernel that it misses, or fails at, is compiled by its first call.
    """
    kernels = function._kernels
    if kernels.options.tune:
        return
    with suppress(Error):
        with _disable_current_modes():
            call = function._trace(list(map(_on_meta, tensors)), (), None, needs_data=False)
            form = function._specialize(call)
        gpu = gpu_of(tensors[0].device.index)
        for specialization in kernels_of(form):
            tuned = kernels.tuned(specialization, gpu.target, lambda: gpu.name)
            config = tuned or kernels.planned(specialization, gpu.target, gpu.card)
            kernels.start(specialization, gpu.target, config)
            if every_m or any(not isinstance(size, int) for x in tensors for size in x.shape):
                kernels.start_layer(specialization, gpu.target, gpu.card)
