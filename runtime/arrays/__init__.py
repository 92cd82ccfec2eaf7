"""Reads the arrays of any supported library as one kind of view."""

from __future__ import annotations

import sys
from typing import cast

import numpy as np

from gemmc.runtime.arrays.numpy_arrays import NumPyArrays
from gemmc.runtime.errors import Error
from gemmc.runtime.views import ArrayLibrary, ArrayView, CopyingLibrary

__all__ = ["ArrayLibrary", "ArrayView", "is_array", "library_of", "view_of"]

_libraries: dict[type, ArrayLibrary] = {np.ndarray: NumPyArrays()}


def is_array(value: object) -> bool:
    return type(value) in _libraries or _find_library(value) is not None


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


def _find_library(value: object) -> ArrayLibrary | None:
    kind = type(value)
    if not hasattr(kind, "__dlpack__") or isinstance(value, np.generic):
        return None
    return _libraries.setdefault(kind, _new_library(value))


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
