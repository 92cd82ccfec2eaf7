"""JAX's arrays. They come and go through DLPack, in memory from JAX's own allocator."""

from __future__ import annotations

from typing import Any

import jax

from gemmc.runtime.arrays import dlpack
from gemmc.runtime.arrays.dlpack_arrays import DLPackArray, DLPackArrays
from gemmc.runtime.devices.contexts import context_kept
from gemmc.runtime.errors import Error


class JaxArrays(DLPackArrays):
    is_mutable = False

    def __init__(self) -> None:
        super().__init__(_adopt)

    def take(self, array: Any, stream: int) -> dlpack.Import:
        if isinstance(array, jax.core.Tracer):
            raise Error(
                "the array is being traced by JAX and has no memory; call outside jax.jit, "
                "jax.grad and jax.vmap, or through jax.pure_callback"
            )
        return super().take(array, stream)

    def _allocate(self, size: int, device: int, stream: int) -> tuple[object, int]:
        place = next(x for x in jax.local_devices(backend="cuda") if x.local_hardware_id == device)
        with context_kept(), jax.ensure_compile_time_eval():
            array = jax.numpy.empty(size, "uint8", device=place)
        imported = self.take(array, stream)
        return imported, imported.view.address


def _adopt(array: DLPackArray) -> Any:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Error(f"JAX would narrow the {array.dtype} result; set jax_enable_x64")
    return jax.dlpack.from_dlpack(array)
