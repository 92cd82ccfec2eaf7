"""PyTorch tensors, read directly: one `__dlpack__` costs as much as half a launch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gemmc.runtime.devices.streams import PER_THREAD_STREAM
from gemmc.runtime.dtypes import ARRAY_TYPES, dtype_of
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import is_intercepted, may_have_tangents
from gemmc.runtime.views import Accessors, ArrayView, CopyingLibrary, Shape

_TORCH_TYPES = {name: t.torch for name, t in ARRAY_TYPES.items() if hasattr(torch, t.library_name)}
_NAMES = {torch_type: name for name, torch_type in _TORCH_TYPES.items()}


def refuse_derivatives(tensor: Any) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Error(
            "the tensor requires a gradient, which gemmc does not compute here: it does for a "
            "call of a jitted function on tensors, without out=, stream= or torch.func; "
            "call under torch.no_grad() or pass tensor.detach()"
        )
    refuse_tangent(tensor)


def refuse_tangent(tensor: Any) -> None:
    if may_have_tangents() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise Error("the tensor has a tangent, which gemmc does not compute; pass tensor.detach()")


def refuse_second_derivative() -> None:
    """For a backward pass to call. `once_differentiable` would let some come out as zero."""
    if torch.is_grad_enabled():
        raise Error(
            "gemmc computes no second derivative, so its backward pass cannot run under "
            "create_graph=True; write this layer with PyTorch's ops"
        )


class TorchArrays(CopyingLibrary):
    plain_types = frozenset({torch.Tensor, torch.nn.Parameter})
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    # A build without CUDA lacks it, and has no tensor to ask it for.
    current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    accessors = Accessors(
        device="{0}.device",
        strides="{0}.stride()",
        address="{0}.data_ptr()",
        is_unusual="{0}.requires_grad and library.is_grad_enabled() or {0}.is_neg()",
    )

    def view(self, array: Any) -> ArrayView:
        refuse_derivatives(array)
        if is_intercepted():
            raise Error(
                "PyTorch is tracing or transforming ops, and would not see this use of the "
                "tensor; it sees only a call of a jitted function on tensors, without stream="
            )
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Error(
                f"a {type(array).__name__} defines its own ops, so its memory may not hold its "
                "values; pass a plain tensor"
            )
        if array.is_neg():
            raise Error("the tensor is negated lazily; pass tensor.resolve_neg()")
        if array.is_cuda:
            device = array.get_device()
        elif array.is_cpu:
            device = None
        else:
            raise Error(f"the tensor is on {array.device}; it must be on a CUDA device or the CPU")
        try:
            shape, strides, address = tuple(array.shape), array.stride(), array.data_ptr()
        except RuntimeError as error:
            raise Error(f"the tensor is not a plain strided one: {error}") from None
        if 0 in shape:
            address = 0
        elif not address:
            raise Error(f"the {type(array).__name__}'s values are not in memory as they stand")
        dtype = _NAMES.get(array.dtype) or dtype_of(array.dtype).name
        return ArrayView(dtype, shape, strides, address, device, array, self)

    def mark_written(self, array: Any) -> None:
        # Autograd then notices if a value that it saved for the backward pass was overwritten.
        torch.autograd.graph.increment_version(array)

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[Any, int]:
        if device is None:
            array = torch.empty_strided(shape, strides, dtype=_TORCH_TYPES[dtype], device="cpu")
        elif stream is None or stream == self.current_stream(device):
            array = _allocator(dtype)(tuple(shape), tuple(strides), device)
        else:
            # The allocator hands freed memory on in the order of the stream that it was taken on.
            # It would take all threads' own streams for one, so there it must wait for an event.
            place, is_own = torch.device("cuda", device), stream == PER_THREAD_STREAM
            with torch.cuda.stream(_torch_stream(0 if is_own else stream, place)):
                array = _allocator(dtype)(tuple(shape), tuple(strides), device)
            if is_own:
                array.record_stream(_torch_stream(stream, place))
        return array, array.data_ptr()

    def allocator(self, dtype: str) -> Callable[[Shape, Shape, int], Any]:
        return _allocator(dtype)

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        # NumPy knows bf16 and fp8 only through ml_dtypes, so the values travel as integers.
        dtype = dtype_of(array.dtype)
        bits = array.detach().cpu().view(_TORCH_TYPES[f"i{dtype.bits}"])
        return np.asarray(bits.numpy().view(dtype.numpy))

    def from_numpy(self, values: np.ndarray[Any, Any], device: int | None) -> Any:
        bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
        return bits.view(dtype_of(values.dtype).torch).to("cpu" if device is None else device)

    def restrided(self, view: ArrayView) -> Any:
        array = view.owner.new_empty(0, dtype=_TORCH_TYPES[view.dtype])
        start = view.owner.storage_offset() * view.owner.element_size() // array.element_size()
        return array.set_(view.owner.untyped_storage(), start, view.shape, view.strides)

    def assign(self, target: Any, source: Any, stream: int | None) -> None:
        if stream is None or not target.is_cuda:
            target.copy_(source)
            return
        with torch.cuda.stream(_torch_stream(stream, target.device)):
            target.copy_(source)


@functools.cache
def _allocator(dtype: str) -> Callable[[Shape, Shape, int], Any]:
    element, current_device = _TORCH_TYPES[dtype], torch._C._cuda_getDevice
    # PyTorch's own compiled code allocates with this, which skips the dispatcher.
    on_current_device = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

    def allocate(shape: Shape, strides: Shape, device: int) -> Any:
        if on_current_device and device == current_device():
            return on_current_device(shape, strides, element)
        return torch.empty_strided(shape, strides, dtype=element, device=f"cuda:{device}")

    return allocate


def _torch_stream(handle: int, place: Any) -> Any:
    if handle == 0:
        return torch.cuda.default_stream(place)
    return torch.cuda.ExternalStream(handle, place)
