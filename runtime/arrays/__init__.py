"""Reads the arrays of any supported library as one kind of view."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import cast

import numpy as np

from gemmc.runtime.arrays.numpy_arrays import NumPyArrays
from gemmc.runtime.errors import Error
from gemmc.runtime.views import ArrayLibrary, ArrayView, CopyingLibrary, TensorLibrary

__all__ = [
    "ArrayLibrary",
    "ArrayView",
    "is_array",
    "is_traced_by_jax",
    "library_of",
    "tensor_library_of",
    "view_of",
]

_libraries: dict[type, ArrayLibrary] = {np.ndarray: NumPyArrays()}


def is_array(value: object) -> bool:
    """It makes no adapter, which `torch.compile` could not trace."""
    kind = type(value)
    return kind in _libraries or (hasattr(kind, "__dlpack__") and not isinstance(value, np.generic))


def view_of(array: object) -> ArrayView:
    """Describes an array's memory, without copying it."""
    library = _libraries.get(type(array)) or _find_library(array)
    if library is None:
        raise Error(
            f"expected a PyTorch tensor or a NumPy array, found {type(array).__name__}; "
            "CuPy's, JAX's and any with __dlpack__ serve too"
        )
    return library.view(array)


def library_of(array: object) -> CopyingLibrary:
    """Of a caller's array, or of one that its library made."""
    return cast(CopyingLibrary, view_of(array).library)


def tensor_library_of(value: object) -> TensorLibrary | None:
    """The library of an array that has been read before, if a shortcut can read it too."""
    library = _libraries.get(type(value))
    return cast(TensorLibrary, library) if hasattr(library, "accessors") else None


def is_traced_by_jax(values: Iterable[object]) -> bool:
    """Whether any of them stands for an array under `jax.jit` or another of JAX's transforms."""
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", None)
    return tracer is not None and any(isinstance(value, tracer) for value in values)


def _find_library(value: object) -> ArrayLibrary | None:
    return _libraries.setdefault(type(value), _new_library(value)) if is_array(value) else None


def _new_library(array: object) -> ArrayLibrary:
    """Nobody can hold a library's array before it is imported, so we never import one first."""

    def class_of(module: str, name: str) -> type | None:
        kind = getattr(sys.modules.get(module), name, None)
        return kind if kind is not None and isinstance(array, kind) else None

    if isinstance(array, np.ndarray):
        return _libraries[np.ndarray]
    if tensor := class_of("torch", "Tensor"):
        from gemmc.runtime.arrays.torch_arrays import TorchArrays

        return _libraries.setdefault(tensor, TorchArrays())
    if ndarray := class_of("cupy", "ndarray"):
        from gemmc.runtime.arrays.cupy_arrays import CuPyArrays

        return _libraries.setdefault(ndarray, CuPyArrays())
    if class_of("jax", "Array"):
        from gemmc.runtime.arrays.jax_arrays import JaxArrays

        return JaxArrays()
    from gemmc.runtime.arrays.dlpack_arrays import DLPackArrays

    return DLPackArrays.of(array)
