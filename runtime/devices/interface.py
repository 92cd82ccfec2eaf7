"""What a kernel needs of a device. A GPU and the simulator get the very same launches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from gemmc.runtime.card import Card
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Launch, Variant
from gemmc.runtime.views import ArrayView

COUNTER_BYTES = 1024 * 4


class TiledTensor(NamedTuple):
    """A `TensorMap` with its expressions evaluated."""

    element_bytes: int
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    tf32: bool = False

    def check(self) -> None:
        """The driver would say no more than "invalid value"."""
        if not 0 < self.address < 2**64 or self.address % 16:
            raise Error(f"TMA needs an address that is a multiple of 16, found {self.address:#x}")
        if min(self.sizes) < 1 or max(self.sizes) > 2**31:
            raise Error(f"TMA takes sizes of 1 to 2^31, found {self.sizes}")
        if min(self.box) < 1 or max(self.box) > 256:
            raise Error(f"TMA takes boxes of 1 to 256 a side, found {self.box}")
        for stride in self.strides:
            if stride % 16 or not 0 <= stride < 2**40:
                raise Error(f"TMA needs strides in multiples of 16 bytes below 2^40: {stride}")


class Entry(NamedTuple):
    """A launch's code, loaded on a device."""

    launch: Launch
    code: Any
    resident_clusters: int


class BoundLaunch(NamedTuple):
    entry: Entry
    ctas: int
    parameters: Sequence[bytes]


class HostCall(Protocol):
    """One call on host arrays."""

    def place(self, view: ArrayView, writable: bool) -> int:
        """Where the device sees a non-empty array; the same as its own address modulo 256."""

    def workspace(self, size: int) -> int: ...

    def counters(self) -> int:
        """The address of `COUNTER_BYTES` zeros, which the launches must leave as they are."""

    def run(self, launches: Iterable[BoundLaunch]) -> None:
        """Returns when the writable arrays hold the results."""


class Device(Protocol):
    name: str
    targets: tuple[str, ...]
    """Those that `target` may be, the best first."""

    @property
    def target(self) -> str:
        """What to compile for. The first to ask may wait for a check of the GPU."""

    @property
    def card(self) -> Card | None:
        """What to plan for, if it is a real GPU."""

    def refusal(self, variant: Variant) -> str | None:
        """Why the device cannot run `variant`, if it cannot."""

    def load(self, variant: Variant, launch: Launch) -> Entry: ...

    def tensor_map(self, tensor: TiledTensor) -> bytes: ...

    def dummy_address(self) -> int:
        """Somewhere for the map of an empty tensor to point."""

    def host_call(self, work: int, stream: int | None) -> AbstractContextManager[HostCall]:
        """`work` estimates the multiply-adds."""
