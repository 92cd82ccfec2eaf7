"""A layer's tensors and options, as a format's reader asks for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.axes import count_blocks
from gemmc.dialect.rules.operands import K_BLOCK_MULTIPLE
from gemmc.frontend.errors import error_here
from gemmc.frontend.weights.repacking import broadcast_copy
from gemmc.runtime.arrays import ArrayView, library_of, view_of
from gemmc.runtime.errors import Error

SCALE_TYPES = ("f16", "bf16", "f32")


class Options(NamedTuple):
    """What a caller states of a layer. `load_weight` says what each means."""

    group_size: int | None = None
    zero_borrows: bool | None = None
    bits: int | None = None
    block: tuple[int, int] | None = None
    reorder: bool = False


@dataclass
class Tensors:
    """Hands out a checkpoint's tensors by name, each checked against what its format expects.

    The first tensor taken holds the values. It settles the library, the device and any leading
    axes. `axes` has the names of the last axes of each tensor that was taken.
    """

    format: str
    tensors: Mapping[str, Any]
    options: Options
    leading: tuple[int, ...] = ()
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def error(self, message: str) -> Error:
        return error_here(f"load_weight({self.format!r}): {message}")

    def take(self, name: str, types: Sequence[str], axes: Mapping[str, int | None]) -> Any:
        """`axes` gives each axis's name in the format, and its extent if that is known by now."""
        known = [*self.leading, *(axis if size is None else size for axis, size in axes.items())]
        wanted = f"{' or '.join(types)} of shape {_spell(['...'] * bool(self.leading) + [*axes])}"
        if self.axes:
            wanted += f" = {_spell(known)}"
        if name not in self:
            raise self.error(f"'{name}' is missing; expected {wanted}")
        view = self.view(name)
        if not self.axes:
            self.leading = view.shape[: -len(axes)]
        sizes = (*self.leading, *axes.values())
        fits = len(view.shape) == len(sizes) and all(
            size in (None, extent) for size, extent in zip(sizes, view.shape, strict=True)
        )
        if view.dtype not in types or not fits:
            raise self.error(
                f"'{name}' is {view.dtype} of shape {_spell(view.shape)}; expected {wanted}"
            )
        self.axes[name] = tuple(axes)
        first = self.view(first_name := next(iter(self.axes)))
        if _home(view) != _home(first):
            raise self.error(
                f"'{name}' is {_home(view)} but '{first_name}' is {_home(first)}; "
                "they must be of one kind and on one device"
            )
        return view.owner

    def is_single(self, name: str) -> bool:
        """Whether a tensor has one element for each matrix, in at most two axes of its own."""
        return name in self and self.own_shape(name) in ((), (1,), (1, 1))

    def take_single(self, name: str, types: Sequence[str]) -> Any:
        """A tensor that `is_single`, as `[..., 1, 1]`."""
        rank = len(self.own_shape(name)) if self.is_single(name) else 0
        taken = self.take(name, types, dict.fromkeys(("rows", "columns")[:rank], 1))
        return taken.reshape(*self.leading, 1, 1)

    def take_rows(self, name: str, types: Sequence[str], n: int, groups: int | None = None) -> Any:
        """A factor of each row and group, `[..., N, K/g]`, which may be stored just once."""
        if groups in (None, 1) and self.is_single(name):
            return broadcast_copy(self.take_single(name, types), (*self.leading, n, 1))
        if groups in (None, 1) and name in self and len(self.own_shape(name)) == 1:
            return self.take(name, types, {"N": n})[..., None]
        return self.take(name, types, {"N": n, "K/g": groups})

    def own_shape(self, name: str) -> tuple[int, ...]:
        return self.view(name).shape[len(self.leading) :]

    def type_of(self, name: str) -> str | None:
        return self.view(name).dtype if name in self else None

    def numbers(self, name: str, types: Sequence[str] = ("i32", "i64")) -> Any:
        """A small tensor that describes the others, in NumPy, from wherever it is."""
        if (dtype := self.type_of(name)) not in types:
            raise self.error(f"'{name}' is {dtype or 'missing'}; expected {' or '.join(types)}")
        self.axes[name] = ()
        return library_of(self.tensors[name]).to_numpy(self.tensors[name])

    def view(self, name: str) -> ArrayView:
        try:
            return view_of(self.tensors[name])
        except Error as error:
            raise self.error(f"'{name}': {error}") from None

    def check_all_used(self) -> None:
        """A name that the format knows may belong to another of its schemes."""
        for name in sorted(self.tensors.keys() - self.axes.keys()):
            raise self.error(
                f"'{name}' has no meaning beside {', '.join(self.axes)} of these types"
            )

    def group_size(
        self, k: int, groups: int, scales: str, stated: tuple[str, int] | None = None
    ) -> int | None:
        """None for one group. `stated` has a tensor that gives each k its group, and their size."""
        size, source = (
            (stated[1], f"'{stated[0]}' has groups of {stated[1]}") if stated else (None, "")
        )
        if (given := self.options.group_size) is not None:
            wanted = k if given == WHOLE else min(given, k)
            if size not in (None, wanted):
                raise self.error(f"group_size is {given}, but {source}")
            size, source = wanted, f"group_size is {given}"
        if size and groups != count_blocks(k, size):
            raise self.error(
                f"'{scales}' has {groups} groups along K; expected {count_blocks(k, size)}, "
                f"as K = {k} and {source}"
            )
        if groups == 1:
            return None
        legal = [
            g for g in range(K_BLOCK_MULTIPLE, k, K_BLOCK_MULTIPLE) if count_blocks(k, g) == groups
        ]
        found = f"'{scales}' has {groups} groups along K = {k}"
        if not legal or size not in (None, *legal):
            raise self.error(
                f"{found}; expected K/g of them, "
                f"where the group size g is K or a multiple of {K_BLOCK_MULTIPLE}"
            )
        # Groups that do not divide K may as well be of a size that no kernel takes.
        if size is None and (len(legal) > 1 or k % legal[0]):
            sizes = " to ".join(map(str, sorted({legal[0], legal[-1]})))
            raise self.error(
                f"{found}, which does not settle their size, as the last may be short: groups of "
                f"{sizes} fit; pass group_size= from the checkpoint's quantization config"
            )
        return size or legal[0]

    def check_block(self, rows: int, columns: int) -> None:
        """For a scheme whose scale block is fixed."""
        if (given := self.options.group_size) not in (None, columns):
            raise self.error(f"group_size is {given}, but this format's is {columns}")
        if self.options.block not in (None, (rows, columns)):
            raise self.error(f"block is {self.options.block}, but this format's is {rows, columns}")

    def check_bits(self, bits: int) -> None:
        if self.options.bits not in (None, bits):
            raise self.error(f"bits is {self.options.bits}, but these values have {bits}")


def _spell(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _home(view: ArrayView) -> str:
    library = "a NumPy array" if hasattr(view.owner, "flags") else "a PyTorch tensor"
    return library if view.device is None else f"{library} on cuda:{view.device}"
