"""`torch.ops.gemmc.run`, the op that stands for a kernel in PyTorch's graphs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.torch_backend import background
from gemmc.frontend.torch_backend.program import TracedProgram
from gemmc.runtime.arrays.torch_arrays import refuse_derivatives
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


@functools.cache
def load(text: str) -> tuple[TracedProgram, Dispatcher]:
    program = TracedProgram.parse(text)
    return program, program.dispatcher()


def _run(text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> list[Any]:
    program, function = load(text)
    background.wait_for(function)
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
