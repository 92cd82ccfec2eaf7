"""A quantised weight in no library's layout, from which each of them makes its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from gemmc.runtime.dtypes import DTYPES

E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_TABLES = {"e2m1": (*E2M1_MAGNITUDES, *(-x for x in E2M1_MAGNITUDES)), "nf4": DTYPES["nf4"].table}


class Quantised(NamedTuple):
    """An `[N, K]` matrix. The integer elements, "u4" and "u8", are stored plus half their range."""

    element: str
    codes: Any
    """A byte for each element."""
    scales: Any
    """`[N, K/g]`. Bytes are the exponents of e8m0."""
    global_scale: Any = None
    groups: Any = None
    """With activation reordering, the group of each k."""

    @property
    def bits(self) -> int:
        return 8 if self.element in ("u8", "e4m3") else 4

    @property
    def group_size(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def words(self) -> Any:
        """The codes, packed along K into i32."""
        return packed(self.codes, self.bits).view(torch.int32)

    def double(self) -> Any:
        if self.element in _TABLES:
            table = torch.tensor(_TABLES[self.element], device=self.codes.device)
            values = table.double()[self.codes.int()]
        elif self.element == "e4m3":
            values = self.codes.view(torch.float8_e4m3fn).double()
        else:
            values = self.codes.double().sub_(2 ** (self.bits - 1))
        scales = self.scales.double()
        if self.scales.dtype == torch.uint8:
            scales = (scales - 127).exp2()
        if self.global_scale is not None:
            scales = scales * self.global_scale
        if self.groups is not None:
            return values.mul_(scales[:, self.groups])
        return values.unflatten(1, (-1, self.group_size)).mul_(scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Stack:
    """The matrices of `count` experts. They take a few in turn, which are all that is repacked."""

    matrices: Sequence[Quantised]
    count: int

    def __getitem__(self, expert: int) -> Quantised:
        return self.matrices[expert % len(self.matrices)]

    def stacked(self, arrays_of: Callable[[Quantised], Mapping[str, Any]]) -> dict[str, Any]:
        """Of each name, one tensor for all the experts. What is no tensor is the same for all."""
        each = list(islice(cycle(map(arrays_of, self.matrices)), self.count))
        return {
            name: torch.stack([one[name] for one in each]) if torch.is_tensor(value) else value
            for name, value in each[0].items()
        }


def packed(x: Any, bits: int) -> Any:
    """The low `bits` of each byte, as bytes along the last axis, lowest bits first."""
    count = 8 // bits
    fields = x.view(torch.uint8) & (2**bits - 1)
    result = fields[:, ::count].contiguous()
    for index in range(1, count):
        result |= fields[:, index::count] << index * bits
    return result
