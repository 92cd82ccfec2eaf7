"""Launches laid out in memory as the driver reads them, so that a call only fills in numbers."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from gemmc.runtime.devices import tensor_maps
from gemmc.runtime.devices.driver import bindings
from gemmc.runtime.devices.interface import Entry
from gemmc.runtime.format.description import Expression, Launch, Scalar, TensorMap
from gemmc.runtime.format.scalars import STRUCT_CODES

# A `CUlaunchConfig`: the grid, the threads, shared bytes, the stream, attributes and their count.
_CONFIG = "3I3II4xQQI"
_SLOT_ALIGNMENT = 8
_MAP_ALIGNMENT = 64


@functools.cache
def early_attribute() -> Any:
    cuda = bindings()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


class FrameLayout:
    """Where each launch's configuration and parameters lie, and what `format` packs there.

    `fields` holds each launch's expressions, from its `blocks`; they may also name its `stream`. A
    tensor map is left blank, and followed by its box. The address, sizes and strides to encode lie
    at `tensors`, once for all the maps that share them.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.format = "<"
        self.fields: list[list[Expression]] = []
        self.offsets: list[list[int]] = []
        self.tensors: dict[tuple[Expression, ...], int] = {}
        for entry in entries:
            self.fields.append([])
            self.offsets.append([])
            self._add_config(entry.launch)
            for parameter in entry.launch.parameters:
                self._add_parameter(parameter)

    def _add_config(self, launch: Launch) -> None:
        attributes = (early_attribute().getPtr(), 1) if launch.early else (0, 0)
        sizes = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        self.offsets[-1].append(self._add(_CONFIG, (*sizes, "stream", *attributes)))

    def _add_parameter(self, parameter: Scalar | TensorMap) -> None:
        if isinstance(parameter, Scalar):
            self.offsets[-1].append(self._add(STRUCT_CODES[parameter.dtype], [parameter.value]))
            return
        if (tensor := _tensor_of(parameter)) not in self.tensors:
            self.tensors[tensor] = self._add(f"{len(tensor)}Q", tensor)
        codes = f"{tensor_maps.MAP_BYTES}x{len(parameter.box)}I"
        self.offsets[-1].append(self._add(codes, parameter.box_sides, _MAP_ALIGNMENT))

    def _add(self, codes: str, fields: Sequence[object], alignment: int = _SLOT_ALIGNMENT) -> int:
        """Gives their offset."""
        self.format += f"{-struct.calcsize(self.format) % alignment}x"
        offset = struct.calcsize(self.format)
        self.format += codes
        self.fields[-1] += map(str, fields)
        return offset


def _tensor_of(tensor_map: TensorMap) -> tuple[Expression, ...]:
    """The driver reads a stride even at rank 1."""
    return tensor_map.address, *tensor_map.sizes, *(tensor_map.strides or ["0"])


class Frame:
    """Memory in a `FrameLayout`, and the arguments of the driver calls that point into it.

    The driver has copied what it needs when a launch returns. One thread uses a frame at a time.
    """

    __slots__ = ("encodings", "launches", "maps", "memory")

    def __init__(self, layout: FrameLayout) -> None:
        size = struct.calcsize(layout.format)
        padded = bytearray(size + _MAP_ALIGNMENT)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(padded)) % _MAP_ALIGNMENT
        self.memory = memoryview(padded)[start : start + size]
        self.encodings: list[tuple[ctypes.c_uint, tuple[Any, ...]]] = []
        """Each map's rows, which are 0 if it is unused, and its `cuTensorMapEncodeTiled` call."""
        self.maps: list[tuple[memoryview, int, memoryview, memoryview]] = []
        """Each map's arguments of `tensor_maps.mend`."""
        self.launches: list[tuple[ctypes.c_uint, tuple[Any, ...]]] = []
        """Each launch's number of CTAs, and its arguments of `cuLaunchKernelEx`."""
        for entry, (config, *offsets) in zip(layout.entries, layout.offsets, strict=True):
            for parameter, offset in zip(entry.launch.parameters, offsets, strict=True):
                if isinstance(parameter, TensorMap):
                    address = layout.tensors[_tensor_of(parameter)]
                    self.encodings.append(self._encoding(parameter, offset, address))
                    self.maps.append(self._map(parameter, offset, address))
            pointers = (ctypes.c_void_p * len(offsets))(*map(self._address, offsets))
            function = ctypes.c_void_p.from_param(int(entry.code))
            arguments = self._pointer(config), function, ctypes.byref(pointers), None
            self.launches.append((ctypes.c_uint.from_buffer(self.memory, config), arguments))

    def _encoding(
        self, tensor_map: TensorMap, offset: int, address: int
    ) -> tuple[ctypes.c_uint, Any]:
        rank = len(tensor_map.sizes)
        element_type, *modes = tensor_maps.modes(
            tensor_map.element_bytes, tensor_map.swizzle, tensor_map.tf32
        )
        sides = offset + tensor_maps.MAP_BYTES
        return ctypes.c_uint.from_buffer(self.memory, sides + 4 * (rank > 1)), (
            *(self._pointer(offset), element_type.value, rank),
            # This is passed by value, and its value is whatever the frame holds at the time.
            ctypes.c_void_p.from_buffer(self.memory, address),
            *(self._pointer(address + 8), self._pointer(address + 8 + 8 * rank)),
            *(self._pointer(sides), ctypes.byref((ctypes.c_uint * rank)(*[1] * rank))),
            *(mode.value for mode in modes),
        )

    def _map(
        self, tensor_map: TensorMap, offset: int, address: int
    ) -> tuple[memoryview, int, memoryview, memoryview]:
        rank = len(tensor_map.sizes)
        fields = self.memory[address + 8 : address + 16 * rank].cast("Q")
        return self.memory[offset:], tensor_map.element_bytes, fields[:rank], fields[rank:]

    def _address(self, offset: int) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory, offset))

    def _pointer(self, offset: int) -> Any:
        return ctypes.byref(ctypes.c_char.from_buffer(self.memory, offset))
