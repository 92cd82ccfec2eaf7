"""Hands out a checkpoint's tensors by name, each checked against what its format expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gemmc.frontend.errors import error_here
from gemmc.runtime.arrays import ArrayView, library_of, view_of
from gemmc.runtime.errors import Error


class Tensors:
    """The first tensor taken settles the library, the device and any leading axes.

    `group_size` and `zero_borrows` are what the caller states of them, if anything.
    """

    def __init__(
        self,
        format: str,
        names: Sequence[str],
        tensors: Mapping[str, Any],
        group_size: int | None,
        zero_borrows: bool | None,
    ) -> None:
        self.format = format
        self.group_size = group_size
        self.zero_borrows = zero_borrows
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        self._first: tuple[str, ArrayView] | None = None
        self.leading: tuple[int, ...] = ()
        for name in sorted(self._tensors.keys() - set(names)):
            hint = "; add a bias in the jitted function" if name == "bias" else ""
            raise self.error(f"there is no tensor '{name}'; they are {', '.join(names)}{hint}")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def error(self, message: str) -> Error:
        return error_here(f"load_weight({self.format!r}): {message}")

    def take(self, name: str, types: Sequence[str], axes: Mapping[str, int | None]) -> Any:
        """`axes` gives each axis's name in the format, and its extent if that is known by now."""
        known = [*self.leading, *(axis if size is None else size for axis, size in axes.items())]
        wanted = f"{' or '.join(types)} of shape {_spell(['...'] * bool(self.leading) + [*axes])}"
        if self._first is not None:
            wanted += f" = {_spell(known)}"
        if name not in self:
            raise self.error(f"'{name}' is missing; expected {wanted}")
        view = self._view(name)
        if self._first is None:
            self._first, self.leading = (name, view), view.shape[: -len(axes)]
        sizes = (*self.leading, *axes.values())
        fits = len(view.shape) == len(sizes) and all(
            size in (None, extent) for size, extent in zip(sizes, view.shape, strict=True)
        )
        if view.dtype not in types or not fits:
            raise self.error(
                f"'{name}' is {view.dtype} of shape {_spell(view.shape)}; expected {wanted}"
            )
        first_name, first = self._first
        if _home(view) != _home(first):
            raise self.error(
                f"'{name}' is {_home(view)} but '{first_name}' is {_home(first)}; "
                "they must be of one kind and on one device"
            )
        return view.owner

    def numbers(self, name: str) -> Any:
        """A small integer tensor that describes the others, in NumPy, from wherever it is."""
        view = self._view(name)
        if view.dtype not in ("i32", "i64"):
            raise self.error(f"'{name}' is {view.dtype}; expected i32 or i64")
        return library_of(view.owner).to_numpy(view.owner)

    def _view(self, name: str) -> ArrayView:
        try:
            return view_of(self._tensors[name])
        except Error as error:
            raise self.error(f"'{name}': {error}") from None


def _spell(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _home(view: ArrayView) -> str:
    library = "a NumPy array" if hasattr(view.owner, "flags") else "a PyTorch tensor"
    return library if view.device is None else f"{library} on cuda:{view.device}"
