"""JAX's arrays. They come and go through DLPack, in memory from JAX's own allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import jax

from gemmc.runtime.arrays import dlpack
from gemmc.runtime.arrays.dlpack_arrays import DLPackArray, DLPackArrays
from gemmc.runtime.arrays.layout import dense_strides
from gemmc.runtime.devices.contexts import context_kept
from gemmc.runtime.errors import Error
from gemmc.runtime.weights import Weight

_as_jax: WeakKeyDictionary[DLPackArray, Any] = WeakKeyDictionary()


class JaxArrays(DLPackArrays):
    is_mutable = False

    def __init__(self) -> None:
        super().__init__(_adopt)

    def take(self, array: Any, stream: int) -> dlpack.Import:
        if isinstance(array, jax.core.Tracer):
            raise Error(
                "the array is being traced by JAX and has no memory; under jax.jit and the other "
                "transforms, only a call of a jitted function takes it"
            )
        return super().take(array, stream)

    def _allocate(self, size: int, device: int, stream: int) -> tuple[object, int]:
        place = next(x for x in jax.local_devices(backend="cuda") if x.local_hardware_id == device)
        with context_kept(), jax.disable_jit(False):
            array = _allocator(size, place)()
        imported = self.take(array, stream)
        return imported, imported.view.address


@functools.lru_cache(maxsize=1024)
def _allocator(size: int, device: Any) -> Callable[[], Any]:
    """An eager `jax.numpy.empty` is several operations, and takes many times as long."""

    def compiled() -> Any:
        place = jax.sharding.SingleDeviceSharding(device)
        with jax.disable_jit(False):
            empty = jax.jit(lambda: jax.numpy.empty(size, "uint8"), out_shardings=place)
            return empty.lower().compile()

    # A new thread has none of the caller's settings, such as a mesh of other devices.
    with ThreadPoolExecutor(1) as pool:
        allocate: Callable[[], Any] = pool.submit(compiled).result()
    return allocate


def _adopt(array: DLPackArray) -> Any:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Error(f"JAX would narrow the {array.dtype} result; set jax_enable_x64")
    return jax.dlpack.from_dlpack(array)


def as_jax(array: Any) -> Any:
    """One of a weight's arrays as JAX's own. One that is not row-major is copied, once."""
    if not isinstance(array, DLPackArray):
        return array
    if array not in _as_jax:
        view, library = array.view(), JaxArrays()
        with context_kept(), jax.ensure_compile_time_eval():
            if view.strides == dense_strides(view.shape, ()):
                _as_jax[array] = library.adopt(array)
            else:
                _as_jax[array] = library.from_numpy(library.to_numpy(array), view.device)
    return _as_jax[array]


# A weight passes through `jax.jit` as its arrays do.
jax.tree_util.register_pytree_node(
    Weight,
    lambda w: ((tuple(map(as_jax, w.arrays)), as_jax(w.order)), (w.shape, w.encoding)),
    lambda fixed, arrays: Weight(*fixed, *arrays),
)
