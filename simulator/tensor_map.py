"""Tensor maps: the 128 bytes that tell TMA how a tensor lies in global memory."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .errors import Fault, SimulationError
from .lanes import Array
from .memory import Buffer

TENSOR_MAP_BYTES = 128
_MAX_RANK = 5
_MAGIC = b"TMAP"
# The real encoding is opaque, so this one is the simulator's own. It leaves the second word free,
# because on Blackwell a caller clears a bit there.
_ENCODING = struct.Struct("<4s3B?8xQ5Q5Q5HB13x")
_FP4 = (None, "packed", "padded")
_PADDED_ROW = 128


def encode_tensor_map(
    element_bytes: int,
    address: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    tf32: bool = False,
    fp4: str | None = None,
) -> bytes:
    """The counterpart of cuTensorMapEncodeTiled, with no interleave and zero fill.

    Axes run from the innermost. `strides` are in bytes and omit that axis. `swizzle` is in bytes.
    With `tf32` the data type is TFLOAT32, whose loads round f32 to tf32. With `fp4` it is
    16U4_ALIGN8B ("packed") or 16U4_ALIGN16B ("padded", whose loads leave a gap after each 8 bytes).
    Then `element_bytes` is 1, and sizes, boxes and coordinates count 4-bit elements.
    """

    def require(holds: bool, rule: str, found: object) -> None:
        if not holds:
            raise SimulationError(f"invalid tensor map: {rule}, found {found}")

    rank = len(sizes)
    require(1 <= rank <= _MAX_RANK, "the rank is 1 to 5", rank)
    require(len(box) == rank, f"the box has {rank} axes", box)
    require(len(strides) == rank - 1, f"there are {rank - 1} strides", strides)
    require(element_bytes in (1, 2, 4, 8), "an element has 1, 2, 4 or 8 bytes", element_bytes)
    require(not tf32 or element_bytes == 4, "a tf32 element has 4 bytes", element_bytes)
    require(address >= 0 and address % 16 == 0, "the address is a multiple of 16", hex(address))
    require(all(1 <= size <= 2**32 for size in sizes), "a size is 1 to 2^32", sizes)
    require(
        all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides),
        "a stride is a multiple of 16 below 2^40",
        strides,
    )
    require(all(1 <= extent <= 256 for extent in box), "a box extent is 1 to 256", box)
    require(swizzle in (0, 32, 64, 128), "the swizzle is 0, 32, 64 or 128", swizzle)
    require(fp4 in _FP4, 'fp4 is "packed" or "padded"', fp4)
    if fp4:
        require(element_bytes == 1, "two fp4 elements have 1 byte", element_bytes)
        require(sizes[0] % 2 == box[0] % 2 == 0, "a row of fp4 has whole bytes", (sizes, box))
    if fp4 == "padded":
        require(sizes[0] % _PADDED_ROW == 0, "a padded row is a multiple of 128 long", sizes[0])
        require(box[0] == _PADDED_ROW, "a padded box row is 128 long", box[0])
        require(swizzle == 128, "a padded box has the 128-byte swizzle", swizzle)
        offsets = (address, *strides)
        require(not any(at % 32 for at in offsets), "padded rows are aligned to 32 bytes", offsets)
    row = box[0] // 2 if fp4 == "packed" else box[0] * element_bytes
    require(row % 16 == 0, "a box row is a multiple of 16 bytes", row)
    require(not swizzle or row <= swizzle, f"a box row fits the {swizzle}-byte swizzle", row)

    axes = (sizes, (element_bytes, *strides), box)
    padded = [value for values in axes for value in (*values, *[0] * (_MAX_RANK - rank))]
    header = (_MAGIC, rank, element_bytes, swizzle, tf32, address)
    return _ENCODING.pack(*header, *padded, _FP4.index(fp4))


@dataclass(frozen=True)
class TensorMap:
    """A decoded map. Axes run from the innermost, which counts bytes here, not elements."""

    address: int
    element_bits: int
    swizzle: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    tf32: bool
    fp4: str | None

    @property
    def box_shape(self) -> tuple[int, ...]:
        return self.box[::-1]

    def clip(self, buffer: Buffer, corner: Sequence[int]) -> tuple[Array, tuple[slice, ...]]:
        """The part of the box at `corner` inside the tensor: a view of it, and its place."""
        if len(corner) != len(self.box):
            raise Fault(f"{len(corner)} coordinates for a tensor map of rank {len(self.box)}")
        bits = corner[0] * self.element_bits
        if bits % 128 or (self.fp4 == "padded" and corner[0] % _PADDED_ROW):
            raise Fault(f"misaligned access: the box starts {bits / 8:.12g} bytes into a row")
        corner = (bits // 8, *corner[1:])
        start, span = self.address - buffer.address, 1
        shape, place = [], []
        for at, extent, size, stride in zip(
            corner, self.box, self.sizes, self.strides, strict=True
        ):
            low, high = max(at, 0), min(at + extent, size)
            if low >= high:
                return np.empty((0,) * len(corner), np.uint8), (slice(0),) * len(corner)
            start += low * stride
            span += (high - low - 1) * stride
            shape.append(high - low)
            place.append(slice(low - at, high - at))
        if start < 0 or start + span > len(buffer.data):
            raise buffer.out_of_bounds(buffer.address + start, span)
        view: Array = np.ndarray(shape[::-1], np.uint8, buffer.data.data, start, self.strides[::-1])
        return view, tuple(place[::-1])


@lru_cache(maxsize=64)
def decode_tensor_map(encoded: bytes) -> TensorMap:
    magic, rank, element_bytes, swizzle, tf32, address, *axes, fp4 = _ENCODING.unpack(encoded)
    if magic != _MAGIC:
        raise Fault("the operand does not point to a tensor map")
    sizes, strides, box = (axes[at : at + rank] for at in range(0, len(axes), _MAX_RANK))
    bits = 4 if fp4 else 8 * element_bytes
    sizes[0], box[0] = sizes[0] * bits // 8, box[0] * bits // 8
    strides[0] = 1
    return TensorMap(
        address, bits, swizzle, tuple(sizes), tuple(strides), tuple(box), tf32, _FP4[fp4]
    )
