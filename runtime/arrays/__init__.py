"""Reads the arrays of any supported library as one kind of view."""

from __future__ import annotations

import sys

import numpy as np

from gemmc.runtime.arrays.layout import Axes, Folded, alignment, fold
from gemmc.runtime.arrays.numpy_arrays import NumPyArrays
from gemmc.runtime.arrays.view import ArrayLibrary, ArrayView
from gemmc.runtime.errors import Error

__all__ = [
    "ArrayLibrary",
    "ArrayView",
    "Axes",
    "Folded",
    "alignment",
    "fold",
    "is_array",
    "view_of",
]

_libraries: dict[type, ArrayLibrary] = {np.ndarray: NumPyArrays()}


def is_array(value: object) -> bool:
    return _library_of(type(value)) is not None


def view_of(array: object) -> ArrayView:
    """Describes an array's memory, without copying it."""
    library = _libraries.get(type(array)) or _library_of(type(array))
    if library is None:
        raise Error(f"expected a PyTorch tensor or a NumPy array, found {type(array).__name__}")
    return library.view(array)


def _library_of(array_type: type) -> ArrayLibrary | None:
    # Nobody can hold a tensor before PyTorch is imported, so we never import it ourselves.
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is not None and tensor not in _libraries:
        from gemmc.runtime.arrays.torch_arrays import TorchArrays

        _libraries.setdefault(tensor, TorchArrays())
    for base in array_type.__mro__:
        if base in _libraries:
            return _libraries.setdefault(array_type, _libraries[base])
    return None
