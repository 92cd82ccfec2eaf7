"""Values that lie along K as a kernel reads them: fp8, int8, NVFP4, MXFP8 and MXFP4."""

from __future__ import annotations

from typing import Any

from gemmc.dialect.rules.axes import count_blocks
from gemmc.frontend.weights.repacking import (
    column_major_copy,
    loaded_nibbles,
    reinterpreted,
    row_major_copy,
)
from gemmc.frontend.weights.tensors import SCALE_TYPES, Tensors
from gemmc.runtime.weights import Encoding, Weight

_EXPONENTS = ("u8", "e8m0")
_MX_GROUP, _NVFP4_GROUP = 32, 16
_USUAL_BLOCK = (128, 128)


def read_fp8_block(tensors: Tensors) -> Weight:
    values = tensors.take("weight", ("e4m3",), {"N": None, "K": None})
    return _in_blocks(tensors, values, "weight_scale_inv", tensors.options.block or _USUAL_BLOCK)


def read_bytes(tensors: Tensors, types: tuple[str, ...]) -> Weight:
    """A `weight` of 8 bits. The shape of its scales tells what each covers."""
    values = tensors.take("weight", types, {"N": None, "K": None})
    (n, k), name, block = values.shape[-2:], "weight_scale", tensors.options.block
    found = tensors.own_shape(name) if name in tensors else ()
    if tensors.type_of(name) in _EXPONENTS:
        tensors.check_block(1, _MX_GROUP)
        return _in_blocks(tensors, values, name, (1, _MX_GROUP))
    if block or (len(found) == 2 and found[0] != n and not tensors.is_single(name)):
        if not block and (n, k) != (_USUAL_BLOCK[0] * found[0], _USUAL_BLOCK[1] * found[1]):
            raise tensors.error(
                f"'{name}' has shape {list(found)} for [N, K] = [{n}, {k}]; expected one scale, "
                "[N, K/g], or blocks whose size you pass as block=(rows, columns)"
            )
        return _in_blocks(tensors, values, name, block or _USUAL_BLOCK)
    tensors.check_bits(8)
    scales = tensors.take_rows(name, SCALE_TYPES, n)
    group = tensors.group_size(k, scales.shape[-1], name)
    arrays = [row_major_copy(values), column_major_copy(scales)]
    encoding = _byte_encoding(tensors, (1, group))
    if encoding.zero is None:
        zeros = tensors.take_rows("weight_zero_point", ("i8",), n, scales.shape[-1])
        arrays.append(column_major_copy(zeros))
    return Weight(tuple(values.shape), encoding, tuple(arrays))


def _in_blocks(tensors: Tensors, values: Any, name: str, block: tuple[int, int]) -> Weight:
    tensors.check_bits(8)
    tensors.check_block(*block)
    sides = zip("NK", values.shape[-2:], block, strict=True)
    axes = {
        axis if size == 1 else f"ceil({axis}/{size})": count_blocks(extent, size)
        for axis, extent, size in sides
    }
    arrays = [row_major_copy(values), _scales(tensors, name, (*SCALE_TYPES, *_EXPONENTS), axes)]
    encoding = _byte_encoding(tensors, block)
    if encoding.zero is None:
        arrays.append(column_major_copy(tensors.take("weight_zero_point", ("i8",), axes)))
    return Weight(tuple(values.shape), encoding, tuple(arrays))


def _byte_encoding(tensors: Tensors, block: tuple[int, int | None]) -> Encoding:
    element = str(tensors.type_of("weight"))
    has_zeros = element == "i8" and "weight_zero_point" in tensors
    return Encoding(element, block, None if has_zeros else 0)


def read_mxfp4(tensors: Tensors) -> Weight:
    blocks = tensors.take("blocks", ("u8",), {"N": None, "K/32": None, "16": 16})
    *leading, n, groups, _ = blocks.shape
    return _e2m1(tensors, blocks.reshape(*leading, n, 16 * groups), "scales", _MX_GROUP, _EXPONENTS)


def read_fp4(tensors: Tensors, name: str, outer: str, *, divides: bool) -> Weight:
    """NVFP4, under the global scale named `outer`. MXFP4 if the scales are exponents."""
    values = tensors.take(name, ("u8",), {"N": None, "K/2": None})
    if tensors.type_of("weight_scale") in _EXPONENTS:
        return _e2m1(tensors, values, "weight_scale", _MX_GROUP, _EXPONENTS)
    inner = _e2m1(tensors, values, "weight_scale", _NVFP4_GROUP, ("e4m3",))
    factor = row_major_copy(tensors.take_single(outer, SCALE_TYPES), "f32")
    arrays = *inner.arrays, 1 / factor if divides else factor
    return Weight(inner.shape, inner.encoding._replace(has_global_scale=True), arrays)


def _e2m1(tensors: Tensors, values: Any, name: str, group: int, types: tuple[str, ...]) -> Weight:
    tensors.check_bits(4)
    *leading, n, pairs = values.shape
    scales = _scales(tensors, name, types, {"N": n, f"K/{group}": count_blocks(2 * pairs, group)})
    tensors.check_block(1, group)
    # Saved kernels take MXFP4 in its plain order.
    if group == _MX_GROUP:
        values, in_runs = row_major_copy(values), False
    else:
        values, in_runs = loaded_nibbles(values, "e2m1")
    encoding = Encoding("e2m1", (1, group), 0, in_runs)
    return Weight((*leading, n, 2 * pairs), encoding, (values, scales))


def _scales(tensors: Tensors, name: str, types: tuple[str, ...], axes: dict[str, int]) -> Any:
    scales = tensors.take(name, types, axes)
    if tensors.type_of(name) not in _EXPONENTS:
        return column_major_copy(scales)
    return reinterpreted(column_major_copy(reinterpreted(scales, "u8")), "e8m0")
