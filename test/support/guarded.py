"""Arrays with guards around them and between their rows, on the device that the tests run on."""

import os
from dataclasses import dataclass

import numpy as np

from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.views import aligned_bytes

GUARD_BYTES = 256
# All ones is a NaN in every float type. As an integer it is -1, which is too likely a result.
FLOAT_POISON, INTEGER_POISON = 0xFF, 0xA5
_FP8_LIMITS = {"e4m3": 448, "e5m2": 57344}


def on_gpu():
    return os.environ.get("GEMMC_DEVICE") == "cuda"


def by_device(simulator, gpu):
    return gpu if on_gpu() else simulator


def small_integers(*shape, seed=0):
    """Their products sum exactly in f32, and none is 0, so every dropped or doubled term shows."""
    return np.random.default_rng([seed, *shape]).choice([-3.0, -2.0, -1.0, 1.0, 2.0, 3.0], shape)


def converted(values, dtype):
    """What `.astype(dtype)` means in a kernel, for values that f32 holds exactly."""
    numpy_type = np.dtype(DTYPES[dtype].numpy)
    values = np.asarray(values)
    if numpy_type.kind in "iu" and values.dtype != numpy_type:
        limits = np.iinfo(numpy_type)
        values = np.clip(np.trunc(values.astype(np.float64)), limits.min, limits.max)
    elif dtype in _FP8_LIMITS and values.dtype != numpy_type:
        values = np.clip(values, -_FP8_LIMITS[dtype], _FP8_LIMITS[dtype])
    with np.errstate(over="ignore"):
        return values.astype(numpy_type)


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    import torch

    name = next(n for n, t in DTYPES.items() if f"torch.{t.library_name}" == str(array.dtype))
    bits = array.cpu().view(getattr(torch, f"int{8 * array.element_size()}"))
    return bits.numpy().view(DTYPES[name].numpy)


def assert_equal(found, wanted, dtype=None):
    """`wanted` is rounded to `dtype` if there is one. A NaN equals only a NaN."""
    found = to_numpy(found)
    wanted = np.asarray(wanted) if dtype is None else converted(wanted, dtype)
    assert found.shape == wanted.shape
    assert dtype is None or found.dtype == wanted.dtype
    if found.dtype != wanted.dtype or found.tobytes() != wanted.tobytes():
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        assert_nowhere((found != wanted) & ~(np.isnan(found) & np.isnan(wanted)), found, wanted)


def assert_nowhere(wrong, found, wanted):
    """Says where the wrong elements lie, which usually names the tile or the edge at fault."""
    if wrong.any():
        places = np.argwhere(wrong)
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} elements of {found.shape} are wrong, within {places.min(axis=0)} to "
            f"{places.max(axis=0)}; at {first} found {found[first]}, wanted {wanted[first]}"
        )


@dataclass(frozen=True)
class Layout:
    """`order` names the lines that are contiguous, and `gap` adds 16-byte units between them.

    An `align` under 16 bytes is exact: `skewed` says whether the address, the pitch or both are
    an odd multiple of it.
    """

    order: str = "row"
    align: int = 16
    gap: int = 0
    skewed: str = "both"

    def place(self, shape, itemsize):
        """The byte offset and the byte strides of an array. Every line has a guard after it."""
        skew = max(self.align, itemsize) % 16
        axes = list(range(len(shape)))
        if self.order == "column" and len(shape) > 1:
            axes[-2:] = axes[-1], axes[-2]
        strides, step = [0] * len(shape), itemsize
        for axis in reversed(axes):
            strides[axis] = step
            step = (step * max(shape[axis], 1) // 16 + 1 + self.gap) * 16
            step += 0 if self.skewed == "address" else skew
        return GUARD_BYTES + (0 if self.skewed == "pitch" else skew), tuple(strides)


ROW_MAJOR, COLUMN_MAJOR = Layout("row"), Layout("column")


class _Buffer:
    """On a GPU the array is a CUDA tensor, since a host array's guards would stay on the host."""

    def __init__(self, shape, dtype, offset, strides, values):
        self._type = np.dtype(DTYPES[dtype].numpy)
        self._geometry = shape, offset, strides
        reach = sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        self._initial = aligned_bytes((offset + reach + GUARD_BYTES) // 16 * 16 + 16)
        self._initial.fill(INTEGER_POISON if self._type.kind in "iub" else FLOAT_POISON)
        if values is not None:
            self._window(self._initial)[...] = converted(values, dtype)
        if on_gpu():
            import torch

            size = self._type.itemsize
            self._memory = torch.from_numpy(self._initial).to("cuda", copy=True)
            elements = self._memory.view(DTYPES[dtype].torch)
            self.array = elements.as_strided(shape, [s // size for s in strides], offset // size)
        else:
            self._memory = aligned_bytes(self._initial.size)
            self._memory[...] = self._initial
            self.array = self._window(self._memory)

    def _window(self, memory, dtype=None):
        shape, offset, strides = self._geometry
        return np.ndarray(shape, dtype or self._type, memory.data, offset, strides)

    def stray_writes(self, writable):
        """Byte offsets from the array's first element."""
        changed = (to_numpy(self._memory) != self._initial).view(np.uint8)
        if writable:
            self._window(changed, f"u{self._type.itemsize}")[...] = 0
        return np.flatnonzero(changed) - self._geometry[1]


class Guarded:
    """Makes arrays. Leaving the `with` block checks that only the outputs' elements changed.

    with Guarded() as arrays:
        f(arrays.input(a, "f16"), arrays.input(b, "f16"), out=arrays.output(shape, "f32"))
    """

    def __init__(self):
        self._buffers = []

    def input(self, values, dtype, layout=ROW_MAJOR):
        return self._add(np.shape(values), dtype, layout, values, writable=False)

    def output(self, shape, dtype, layout=ROW_MAJOR, values=None):
        """Full of poison, unless it has `values`."""
        return self._add(tuple(shape), dtype, layout, values, writable=True)

    def _add(self, shape, dtype, layout, values, writable):
        offset, strides = layout.place(shape, np.dtype(DTYPES[dtype].numpy).itemsize)
        buffer = _Buffer(shape, dtype, offset, strides, values)
        self._buffers.append((buffer, writable, f"{dtype}{list(shape)}, byte strides {strides}"))
        return buffer.array

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for buffer, writable, description in [] if error_type else self._buffers:
            stray = buffer.stray_writes(writable)
            assert not stray.size, (
                f"{stray.size} stray bytes written around the {'output' if writable else 'input'} "
                f"{description}, from offset {stray[0]} to {stray[-1]}"
            )


class Blank:
    """Makes host arrays laid out as `Guarded`'s and never touched, to compile for any size."""

    def output(self, shape, dtype, layout=ROW_MAJOR):
        numpy_type = np.dtype(DTYPES[dtype].numpy)
        offset, strides = layout.place(shape, numpy_type.itemsize)
        memory = aligned_bytes(offset + max(np.multiply(shape, strides), default=0) + GUARD_BYTES)
        return np.ndarray(shape, numpy_type, memory.data, offset, strides)


@dataclass(frozen=True)
class Pitched:
    """A matrix layout in so many elements, for a case that names its own."""

    pitch: int
    offset: int = 0

    def place(self, shape, itemsize):
        return GUARD_BYTES + self.offset * itemsize, (self.pitch * itemsize, itemsize)
