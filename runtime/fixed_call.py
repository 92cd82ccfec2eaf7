"""A kernel's call inside another compiler's executable, which fixes all but the addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmc.runtime.arrays.layout import dense_strides
from gemmc.runtime.call.argument_checks import checker_for
from gemmc.runtime.devices import gpu_of, stream_handle
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import WORKSPACE_ALIGNMENT
from gemmc.runtime.kernel import Kernel
from gemmc.runtime.views import MAX_ALIGNMENT, ArrayLibrary, ArrayView, Shape


class _LentMemory(ArrayLibrary):
    """The executable's memory. All that a call can get of it is the workspace."""

    def __init__(self, address: int = 0, size: int = 0) -> None:
        self._start = address + -address % WORKSPACE_ALIGNMENT
        self._end = address + size

    def view(self, array: ArrayView) -> ArrayView:
        return array

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[None, int]:
        if self._start + shape[0] > self._end:
            raise Error(
                f"cuda:{device} needs more workspace than the GPUs that the call was compiled for; "
                "make only GPUs of one kind visible"
            )
        return None, self._start


def dense_view(dtype: str, shape: Shape, device: int | None = None) -> ArrayView:
    """A row-major array that has no memory yet, and will be aligned."""
    shape = tuple(shape)
    return ArrayView(dtype, shape, dense_strides(shape, ()), 0, device, None, _LentMemory())


class FixedCall:
    """The arrays among `args`, and the `outs`, are views. A run takes their addresses in turn.

    Its caller sees to it that no result overlaps another array.
    """

    def __init__(self, kernel: Kernel, args: Sequence[Any], outs: Sequence[ArrayView]) -> None:
        self._kernel = kernel
        self._given, self._argument_count = [*args, *outs], len(args)
        checker = checker_for(kernel.program.signature)
        try:
            views, self._numbers = checker.read_arguments(args)
            self._geometry = tuple(checker.plan([*views, *outs]).geometry.values())
        except Error as error:
            raise Error(f"{kernel.name}: {error}") from None
        self._has_elements = [0 not in view.shape for view in (*views, *outs)]

    def workspace_bytes(self, ordinal: int) -> int:
        """What `launch` needs on a GPU, at any address. This loads the code there."""
        values = self._values([MAX_ALIGNMENT] * len(self._has_elements))
        size = self._kernel.workspace_bytes(values, gpu_of(ordinal))
        return size and size + WORKSPACE_ALIGNMENT

    def launch(
        self, addresses: Sequence[int], ordinal: int, stream: int, workspace: int, size: int
    ) -> None:
        """Queues the call on a GPU's stream. The workspace has `size` bytes."""
        lender = _LentMemory(workspace, size)
        self._kernel.queue(self._values(addresses), lender, ordinal, stream_handle(stream))

    def run_on_host(self, addresses: Sequence[int]) -> None:
        own = iter(self._nonempty(addresses))
        given = [x._replace(address=next(own)) if type(x) is ArrayView else x for x in self._given]
        self._kernel.run(given[: self._argument_count], given[self._argument_count :], None)

    def _values(self, addresses: Sequence[int]) -> tuple[Any, ...]:
        return *self._numbers, *self._nonempty(addresses), *self._geometry

    def _nonempty(self, addresses: Sequence[int]) -> list[int]:
        return [
            x if is_kept else 0 for x, is_kept in zip(addresses, self._has_elements, strict=True)
        ]
