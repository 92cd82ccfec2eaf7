"""Runs a kernel on a call's arguments, copying only the arrays that no view can serve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmc.frontend.errors import error_here
from gemmc.frontend.specialize.binding import Binding
from gemmc.frontend.specialize.placement import Placement, bytes_along, row_major
from gemmc.frontend.specialize.sequence import Form, KernelSequence, kernels_of
from gemmc.runtime import Kernel
from gemmc.runtime.arrays import ArrayView, library_of, view_of
from gemmc.runtime.call.fast_path import CallRecord
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.views import broadcast


class Caller:
    def __init__(self, kernel: Kernel, binding: Binding) -> None:
        self._kernel = kernel
        self._sources = binding.sources
        self._results = binding.results
        self._positions = [source.position for source in binding.sources]
        placements = (*(source.placement for source in binding.sources), *binding.results)
        self._is_direct = all(placement.is_direct for placement in placements if placement)

    def call_record(self, values: Sequence[Any], outs: Sequence[Any] | None) -> CallRecord | None:
        """What a shortcut needs to repeat a call; None if the call needs copies."""
        return self._kernel.call_record(self._positions, values, outs) if self._is_direct else None

    def __call__(self, seen: Sequence[Any], out_views: Sequence[Any] | None, stream: Any) -> Any:
        """Arrays come as views. One result goes back bare and several as a tuple."""
        if self._is_direct:
            return self._kernel.run([seen[i] for i in self._positions], out_views, stream)
        values = [value.owner if isinstance(value, ArrayView) else value for value in seen]
        outs = None if out_views is None else [view.owner for view in out_views]
        handle = None if stream is None else stream_handle(stream)
        staged = [_stage(values[s.position], s.placement, handle) for s in self._sources]
        if outs is None:
            return self._kernel(*staged, stream=stream)
        pairs = zip(outs, self._results, strict=True)
        targets = [_temporary(out, handle) if placement.copied else out for out, placement in pairs]
        self._kernel(*staged, out=targets, stream=stream)
        for out, target in zip(outs, targets, strict=True):
            if target is not out:
                library_of(out).assign(out, target, handle)
        return outs[0] if len(outs) == 1 else tuple(outs)


def kernel_arguments(
    form: Form, index: int, seen: Sequence[Any], outs: Sequence[ArrayView] | None
) -> tuple[list[Any], list[Any] | None]:
    """What a function's kernel would get of these views, to measure with. Nothing is written."""
    binding = kernels_of(form)[index].binding
    if isinstance(form, KernelSequence):
        _, inputs, outputs = form.kernels[index]
        stand_ins = {at: _stand_in(form.arrays[at]) for at in inputs + outputs if at in form.stored}
        seen = [stand_ins[at] if at in stand_ins else seen[at] for at in inputs]
        outs = [stand_ins[at] for at in outputs]

    def staged(value: Any, placement: Placement | None) -> Any:
        if placement is None or placement.is_direct:
            return value
        if view_of(value.owner).shape != value.shape:
            raise error_here(
                "to tune for other rows, precompile needs arrays that it need not copy"
            )
        return _stage(value.owner, placement, None)

    arguments = [staged(seen[source.position], source.placement) for source in binding.sources]
    return arguments, None if outs is None else list(map(staged, outs, binding.results))


def _stand_in(view: ArrayView) -> ArrayView:
    """A new array that lies as an intermediate will."""
    return view_of(view.library.empty(view.dtype, view.shape, view.strides, view.device, None)[0])


def require_direct(binding: Binding, taker: str = "a compiled kernel") -> None:
    """A kernel on its own takes each array once, as it is."""
    positions = [source.position for source in binding.sources]
    parameters = binding.signature.arguments
    advice = f"{taker} reads and writes arrays in place, so"
    for (position, _, placement), parameter in zip(binding.sources, parameters, strict=True):
        if placement and placement.expanded:
            raise error_here(f"{advice} broadcast '{parameter.name}' to {placement.shape}, densely")
        if placement and placement.copied:
            raise error_here(f"{advice} '{parameter.name}' must be made contiguous")
        if placement and placement.gathered:
            raise error_here(f"{advice} '{parameter.name}' must be contiguous on its packed axis")
        if positions.count(position) > 1:
            raise error_here(
                f"'{parameter.name}' is used in two ways that need different views, which "
                f"{taker} cannot take; give each use an argument of its own"
            )
    if any(placement.copied for placement in binding.results):
        raise error_here(f"{advice} out= must be made contiguous")


def _stage(array: Any, placement: Placement | None, stream: int | None) -> Any:
    if placement is None:
        return array
    if placement.packed_axis is not None:
        array = bytes_along(array, placement.packed_axis, stream)
    if placement.expanded:
        array = library_of(array).restrided(broadcast(view_of(array), placement.shape))
    if not placement.copied:
        return array
    copy = _empty_like(array, stream)
    library_of(array).assign(copy, array, stream)
    return copy


def _temporary(out: Any, stream: int | None) -> Any:
    view = view_of(out)
    if not view.library.is_writable(out):
        raise error_here("out= is read-only; pass a writable array")
    if any(n > 1 and stride == 0 for n, stride in zip(view.shape, view.strides, strict=True)):
        raise error_here(
            f"out= has strides {view.strides}, so its elements overlap; each needs its own memory"
        )
    return _empty_like(out, stream)


def _empty_like(array: Any, stream: int | None) -> Any:
    view = row_major(view_of(array))
    return view.library.empty(view.dtype, view.shape, view.strides, view.device, stream)[0]
