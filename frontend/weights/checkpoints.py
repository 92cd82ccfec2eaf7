"""`gemmc.load_weight`: one reader for each checkpoint format.

Whatever the format, a weight ends up with its elements contiguous along K, and its scales and its
i8 zero points contiguous along N. 4-bit integers are interleaved, if K is a multiple of 32.
Every one of these is a copy, so that no later write to a tensor can reach just a part of a weight.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.axes import count_blocks
from gemmc.frontend.errors import error_here
from gemmc.frontend.specialize.placement import bytes_along
from gemmc.frontend.tracing.tracer import as_number
from gemmc.frontend.weights.repacking import (
    codes_of,
    column_major_copy,
    interleaved,
    packed,
    reinterpreted,
    row_major_copy,
    transposed,
    with_array_operations,
)
from gemmc.runtime.arrays import ArrayView, library_of, view_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import eager
from gemmc.runtime.weights import INTERLEAVED_RUN, Encoding, Weight

_WORD = ("i32",)
_SCALE = ("f16", "bf16", "f32")
_GROUP_MULTIPLE = 16
_LARGEST_F16_SCALE = DTYPES["f16"].largest / 16
_ONE_IN_EACH_NIBBLE = 0x1111_1111
# For each of eight columns, the nibble of an AWQ word that holds it.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass
class Tensors:
    """Hands out a checkpoint's tensors by name, each checked against what its format expects.

    The first tensor taken settles the library, the device and any leading axes.
    `group_size` and `zero_borrows` are what the caller states of them, if anything.
    """

    format: str
    tensors: Mapping[str, Any]
    group_size: int | None
    zero_borrows: bool | None
    leading: tuple[int, ...] = ()
    _first: tuple[str, ArrayView] | None = None

    def __post_init__(self) -> None:
        self.tensors = {name: each for name, each in self.tensors.items() if each is not None}
        _, names = _FORMATS[self.format]
        for name in sorted(self.tensors.keys() - set(names)):
            hint = "; add a bias in the jitted function" if name == "bias" else ""
            raise self.error(f"there is no tensor '{name}'; they are {', '.join(names)}{hint}")

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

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
            return view_of(self.tensors[name])
        except Error as error:
            raise self.error(f"'{name}': {error}") from None


def _spell(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _home(view: ArrayView) -> str:
    library = "a NumPy array" if hasattr(view.owner, "flags") else "a PyTorch tensor"
    return library if view.device is None else f"{library} on cuda:{view.device}"


@eager
def load_weight(
    format: str, *, group_size: int | None = None, zero_borrows: bool | None = None, **tensors: Any
) -> Weight:
    """A quantised `[N, K]` weight, or a stack of them, from tensors under their checkpoint names.

    It is an argument for a jitted function, as `w` in `x @ w.T`. The formats are "gptq",
    "gptq_v2", "awq", "compressed-tensors", "fp8-block" and "mxfp4".

    `group_size` is how much of K shares a scale, or -1 for all of it. `zero_borrows` says whether a
    "gptq" packer took one off its zero points a word at a time. Each is needed only where the
    tensors leave a doubt.
    """
    if not isinstance(format, str) or format not in _FORMATS:
        raise error_here(f"unknown weight format {format!r}; they are {', '.join(_FORMATS)}")
    size = as_number(group_size)
    if group_size is not None and not (type(size) is int and (size > 0 or size == WHOLE)):
        raise error_here(
            f"group_size is a positive integer, or -1 for all of K; found {group_size!r}"
        )
    if not isinstance(zero_borrows, bool | None):
        raise error_here(f"zero_borrows is True, False or None, found {zero_borrows!r}")
    if zero_borrows is not None and format != "gptq":
        raise error_here(f"only 'gptq' takes zero_borrows; {format!r} subtracts nothing from zeros")
    read, _ = _FORMATS[format]
    stated = None if size is None else int(size)
    return with_array_operations(
        lambda given: read(Tensors(format, given, stated, zero_borrows)), tensors
    )


def _gptq(tensors: Tensors) -> Weight:
    words = tensors.take("qweight", _WORD, {"K/8": None, "N": None})
    k, n = 8 * words.shape[-2], words.shape[-1]
    scales = tensors.take("scales", _SCALE, {"K/g": None, "N": n})
    groups = scales.shape[-2]
    group = _group_size(tensors, k, groups, "scales", order="g_idx")
    stored = tensors.take("qzeros", _WORD, {"K/g": groups, "N/8": count_blocks(n, 8)})
    zeros = _plus_one(tensors, stored, n) if tensors.format == "gptq" else codes_of(stored)[..., :n]
    values = bytes_along(transposed(words), -1)
    return _four_bit(values, transposed(scales), transposed(zeros), group)


def _plus_one(tensors: Tensors, words: Any, count: int) -> Any:
    """Packers take the one off each nibble, or off the whole word, where a 0 borrows."""
    by_nibble = (codes_of(words)[..., :count] + 1) & 15
    by_word = codes_of(words + _ONE_IN_EACH_NIBBLE)[..., :count]
    if tensors.zero_borrows is None and (by_nibble != by_word).any():
        raise tensors.error(
            "'qzeros' holds a zero point of 0, and packers differ on whether storing it minus one "
            "borrows from the next; pass zero_borrows=True if this one subtracted 0x11111111 from "
            "each word, as GPTQModel 7.3.4 does, or zero_borrows=False if it worked on each nibble"
        )
    return by_word if tensors.zero_borrows else by_nibble


def _awq(tensors: Tensors) -> Weight:
    def in_order(words: Any) -> Any:
        codes = codes_of(words)
        return codes.reshape(*words.shape, 8)[..., _AWQ_NIBBLES].reshape(codes.shape)

    words = tensors.take("qweight", _WORD, {"K": None, "N/8": None})
    k, n = words.shape[-2], 8 * words.shape[-1]
    if k % 2:
        raise tensors.error(f"'qweight' has K = {k} rows; expected [K, N/8] with an even K")
    scales = tensors.take("scales", _SCALE, {"K/g": None, "N": n})
    groups = scales.shape[-2]
    group = _group_size(tensors, k, groups, "scales")
    zeros = in_order(tensors.take("qzeros", _WORD, {"K/g": groups, "N/8": n // 8}))
    values = packed(transposed(in_order(words)))
    return _four_bit(values, transposed(scales), transposed(zeros), group)


def _compressed_tensors(tensors: Tensors) -> Weight:
    """Values and zero points are both stored plus 8, which cancels."""
    words = tensors.take("weight_packed", _WORD, {"N": None, "K/8": None})
    n, k = words.shape[-2], 8 * words.shape[-1]
    if "weight_shape" in tensors:
        stated = tensors.numbers("weight_shape")
        if stated.ndim == 0 or stated.shape[-1] < 2 or (stated[..., -2:] != (n, k)).any():
            raise tensors.error(
                f"'weight_shape' holds {stated.tolist()}; expected [N, K] = [{n}, {k}], "
                "as 'weight_packed' must hold eight 4-bit values in each of its words"
            )
    scales = tensors.take("weight_scale", _SCALE, {"N": n, "K/g": None})
    groups = scales.shape[-1]
    group = _group_size(tensors, k, groups, "weight_scale", order="weight_g_idx")
    zeros: Any = 8
    if "weight_zero_point" in tensors:
        stored = tensors.take(
            "weight_zero_point", _WORD, {"N/8": count_blocks(n, 8), "K/g": groups}
        )
        zeros = transposed(codes_of(transposed(stored))[..., :n])
    return _four_bit(bytes_along(words, -1), scales, zeros, group)


def _fp8_block(tensors: Tensors) -> Weight:
    values = tensors.take("weight", ("e4m3",), {"N": None, "K": None})
    rows, columns = (count_blocks(extent, 128) for extent in values.shape[-2:])
    blocks = {"ceil(N/128)": rows, "ceil(K/128)": columns}
    scales = tensors.take("weight_scale_inv", ("f32", "bf16", "f16", "e8m0"), blocks)
    _check_fixed_group(tensors, 128)
    arrays = row_major_copy(values), column_major_copy(scales)
    return Weight(tuple(values.shape), Encoding("e4m3", (128, 128), 0), arrays)


def _mxfp4(tensors: Tensors) -> Weight:
    blocks = tensors.take("blocks", ("u8",), {"N": None, "K/32": None, "16": 16})
    *leading, n, groups, _ = blocks.shape
    exponents = tensors.take("scales", ("u8", "e8m0"), {"N": n, "K/32": groups})
    scales = reinterpreted(column_major_copy(reinterpreted(exponents, "u8")), "e8m0")
    _check_fixed_group(tensors, 32)
    arrays = row_major_copy(blocks).reshape(*leading, n, 16 * groups), scales
    return Weight((*leading, n, 32 * groups), Encoding("e2m1", (1, 32), 0), arrays)


def _four_bit(values: Any, scales: Any, zeros: Any, group: int | None) -> Weight:
    """Each array has N before K. `zeros` may be one number."""
    shape = (*values.shape[:-1], 2 * values.shape[-1])
    in_runs = 0 not in shape and shape[-1] % INTERLEAVED_RUN == 0
    # Under f16 scales a kernel may dequantise to f16, so they stay f16 only if every element fits.
    overflows = view_of(scales).dtype == "f16" and (abs(scales) > _LARGEST_F16_SCALE).any()
    scales = column_major_copy(scales, "f32" if overflows else None)
    arrays = (interleaved if in_runs else row_major_copy)(values), scales
    if isinstance(zeros, int):
        return Weight(shape, Encoding("u4", (1, group), zeros, in_runs), arrays)
    arrays_and_zeros = *arrays, reinterpreted(column_major_copy(zeros), "i8")
    return Weight(shape, Encoding("u4", (1, group), None, in_runs), arrays_and_zeros)


def _group_size(tensors: Tensors, k: int, groups: int, scales: str, order: str = "") -> int | None:
    """None for one group. The tensor named `order`, if there is one, gives each k its group."""
    size = _ordered_group_size(tensors, order, k) if order in tensors else None
    source = f"'{order}' has groups of {size}"
    if tensors.group_size is not None:
        stated = k if tensors.group_size == WHOLE else min(tensors.group_size, k)
        if size not in (None, stated):
            raise tensors.error(f"group_size is {tensors.group_size}, but {source}")
        size, source = stated, f"group_size is {tensors.group_size}"
    if size and groups != count_blocks(k, size):
        raise tensors.error(
            f"'{scales}' has {groups} groups along K; expected {count_blocks(k, size)}, "
            f"as K = {k} and {source}"
        )
    if groups == 1:
        return None
    legal = [g for g in range(_GROUP_MULTIPLE, k, _GROUP_MULTIPLE) if count_blocks(k, g) == groups]
    found = f"'{scales}' has {groups} groups along K = {k}"
    if not legal or size not in (None, *legal):
        raise tensors.error(
            f"{found}; expected K/g of them, "
            f"where the group size g is K or a multiple of {_GROUP_MULTIPLE}"
        )
    # Groups that do not divide K may as well be of a size that no kernel takes.
    if size is None and (len(legal) > 1 or k % legal[0]):
        sizes = " to ".join(map(str, sorted({legal[0], legal[-1]})))
        raise tensors.error(
            f"{found}, which does not settle their size, as the last may be short: groups of "
            f"{sizes} fit; pass group_size= from the checkpoint's quantization config"
        )
    return size or legal[0]


def _check_fixed_group(tensors: Tensors, size: int) -> None:
    if tensors.group_size not in (None, size):
        raise tensors.error(f"group_size is {tensors.group_size}, but this format's is {size}")


def _ordered_group_size(tensors: Tensors, name: str, k: int) -> int | None:
    indices = tensors.numbers(name)
    if indices.shape not in ((k,), (*tensors.leading, k)):
        raise tensors.error(f"'{name}' has shape {list(indices.shape)}; expected [K] = [{k}]")
    if (indices == -1).all():  # As compressed-tensors leaves it when nothing was reordered.
        return None
    size = int((indices.reshape(-1, k)[0] == 0).sum())
    if not size or (indices != np.arange(k) // size).any():
        raise tensors.error(
            f"'{name}' reorders K, and activation reordering (desc_act, actorder) is not "
            f"supported; {name}[k] must be k // g"
        )
    return size


_GPTQ_NAMES = ("qweight", "qzeros", "scales", "g_idx")
_FORMATS: dict[str, tuple[Callable[[Tensors], Weight], tuple[str, ...]]] = {
    "gptq": (_gptq, _GPTQ_NAMES),
    "gptq_v2": (_gptq, _GPTQ_NAMES),
    "awq": (_awq, ("qweight", "qzeros", "scales")),
    "compressed-tensors": (
        _compressed_tensors,
        ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
    ),
    "fp8-block": (_fp8_block, ("weight", "weight_scale_inv")),
    "mxfp4": (_mxfp4, ("blocks", "scales")),
}
