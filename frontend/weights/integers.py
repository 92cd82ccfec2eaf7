"""Integers of 4 or 8 bits that are packed, or can be: GPTQ, AWQ and compressed-tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.rules.axes import count_blocks
from gemmc.frontend.specialize.placement import bytes_along
from gemmc.frontend.weights.floats import read_bytes
from gemmc.frontend.weights.repacking import (
    codes_of,
    column_major_copy,
    columns_at,
    loaded_nibbles,
    packed,
    reinterpreted,
    row_major_copy,
    transposed,
    zeros_for,
)
from gemmc.frontend.weights.tensors import SCALE_TYPES, Tensors
from gemmc.runtime.arrays import library_of, view_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import Encoding, Weight

WIDTHS = (4, 8)
_WORD = ("i32",)
_WORD_BITS = 32
_LARGEST_F16_SCALE = DTYPES["f16"].largest / 16
_ONE_IN_EACH_CODE = {4: 0x1111_1111, 8: 0x0101_0101}
# Flipping it takes 128 off a byte, which is then signed.
_SIGN = 0x80
# For each of eight columns, the nibble of an AWQ word that holds it.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class _Groups(NamedTuple):
    """How much of K shares a scale, and the order of K that puts each group together."""

    size: int | None
    order: Any = None


def read_gptq(tensors: Tensors) -> Weight:
    per_word = _WORD_BITS // (bits := _gptq_bits(tensors))
    words = tensors.take("qweight", _WORD, {f"K/{per_word}": None, "N": None})
    k, n = per_word * words.shape[-2], words.shape[-1]
    scales = tensors.take("scales", SCALE_TYPES, {"K/g": None, "N": n})
    count = scales.shape[-2]
    stored = tensors.take(
        "qzeros", _WORD, {"K/g": count, f"N/{per_word}": count_blocks(n, per_word)}
    )
    groups = _groups(tensors, k, count, "scales", "g_idx")
    is_less_one = tensors.format == "gptq"
    zeros = _plus_one(tensors, stored, n, bits) if is_less_one else codes_of(stored, bits)[..., :n]
    values = bytes_along(transposed(words), -1)
    return _weight(values, bits, transposed(scales), transposed(zeros), groups)


def _gptq_bits(tensors: Tensors) -> int:
    """A row of `qzeros` has a code for each column of `qweight`, so its length gives their bits."""
    stated = tensors.options.bits
    shapes = [tensors.view(name).shape for name in ("qweight", "qzeros") if name in tensors]
    if len(shapes) < 2 or not all(shapes):
        return stated or 4
    n, words = (shape[-1] for shape in shapes)
    fitting = [bits for bits in (4, 8, 2, 3) if count_blocks(n * bits, _WORD_BITS) == words]
    if not fitting or stated in fitting:
        return stated or 4
    return _checked_bits(tensors, fitting[0], f"'qzeros' has {words} words for N = {n}")


def _checked_bits(tensors: Tensors, bits: int, evidence: str) -> int:
    if bits not in WIDTHS:
        raise tensors.error(
            f"{evidence}, so the values have {bits} bits; only 4 and 8 are supported"
        )
    if tensors.options.bits not in (None, bits):
        raise tensors.error(f"bits is {tensors.options.bits}, but {evidence}, which means {bits}")
    return bits


def _plus_one(tensors: Tensors, words: Any, count: int, bits: int) -> Any:
    """Packers take the one off each code, or off the whole word, where a 0 borrows."""
    ones, borrows = _ONE_IN_EACH_CODE[bits], tensors.options.zero_borrows
    by_code = (codes_of(words, bits)[..., :count] + 1) & (1 << bits) - 1
    by_word = codes_of(words + ones, bits)[..., :count]
    if borrows is None and (by_code != by_word).any():
        raise tensors.error(
            "'qzeros' holds a zero point of 0, and packers differ on whether storing it minus one "
            f"borrows from the next; pass zero_borrows=True if this one subtracted {ones:#010x} "
            "from each word, as GPTQModel 7.3.4 does, or zero_borrows=False if it worked on each "
            "zero point"
        )
    return by_word if borrows else by_code


def read_awq(tensors: Tensors) -> Weight:
    tensors.check_bits(4)
    words = tensors.take("qweight", _WORD, {"K": None, "N/8": None})
    k, n = words.shape[-2], 8 * words.shape[-1]
    if k % 2:
        raise tensors.error(f"'qweight' has K = {k} rows; expected [K, N/8] with an even K")
    scales = tensors.take("scales", SCALE_TYPES, {"K/g": None, "N": n})
    count = scales.shape[-2]
    groups = _Groups(tensors.group_size(k, count, "scales"))
    stored = tensors.take("qzeros", _WORD, {"K/g": count, "N/8": n // 8})
    codes, zeros = (_in_eights(codes_of(each), _AWQ_NIBBLES) for each in (words, stored))
    return _weight(packed(transposed(codes)), 4, transposed(scales), transposed(zeros), groups)


def _in_eights(codes: Any, order: Any) -> Any:
    return codes.reshape(*codes.shape[:-1], codes.shape[-1] // 8, 8)[..., order].reshape(
        codes.shape
    )


def read_pack_quantized(tensors: Tensors) -> Weight:
    """compressed-tensors stores values and zero points plus half their range, which cancels."""
    words = tensors.take("weight_packed", _WORD, {"N": None, "K/8": None})
    bits, k = _packed_bits_and_k(tensors, n := words.shape[-2], words.shape[-1])
    per_word, offset = _WORD_BITS // bits, 1 << bits - 1
    scales = tensors.take_rows("weight_scale", SCALE_TYPES, n)
    count = scales.shape[-1]
    groups = _groups(tensors, k, count, "weight_scale", "weight_g_idx")
    zeros: Any = offset
    if tensors.type_of(name := "weight_zero_point") == "i8":  # One for the tensor is not packed.
        zeros = _unsigned(tensors, name, tensors.take_rows(name, ("i8",), n, count), bits)
    elif name in tensors:
        axes = {f"N/{per_word}": count_blocks(n, per_word), "K/g": count}
        zeros = transposed(codes_of(transposed(tensors.take(name, _WORD, axes)), bits)[..., :n])
    return _weight(bytes_along(words, -1)[..., : k * bits // 8], bits, scales, zeros, groups)


def read_unpacked_nibbles(tensors: Tensors) -> Weight:
    """compressed-tensors gives each 4-bit value a byte where the activations are floats."""
    wide = read_bytes(replace(tensors, options=tensors.options._replace(bits=8)), ("i8",))
    values, scales, *stored = wide.arrays
    codes = _unsigned(tensors, "weight", values, 4)
    zeros = _unsigned(tensors, "weight_zero_point", stored[0], 4) if stored else 8
    if wide.shape[-1] % 2:  # A row would end within a byte.
        return wide
    weight = _weight(packed(codes), 4, scales, zeros, _Groups(None))
    return replace(weight, encoding=weight.encoding._replace(block=wide.encoding.block))


def _unsigned(tensors: Tensors, name: str, signed: Any, bits: int) -> Any:
    codes = reinterpreted(signed, "u8") + (1 << bits - 1)
    if bits == 4 and (codes >= 1 << bits).any():
        raise tensors.error(f"'{name}' holds a number outside the 4-bit range of -8 to 7")
    return codes


def _packed_bits_and_k(tensors: Tensors, n: int, words: int) -> tuple[int, int]:
    """A row's last word may be part empty, so several widths can fit a short row."""
    given = tensors.options.bits
    bits = given or 4
    if "weight_shape" not in tensors:
        return bits, words * _WORD_BITS // bits
    stated = tensors.numbers("weight_shape")
    k = int(stated.flat[-1]) if stated.size and stated.ndim and stated.shape[-1] > 1 else -1
    fitting = [each for each in range(1, 9) if count_blocks(k * each, _WORD_BITS) == words]
    if k < 0 or not fitting or (stated[..., -2:] != (n, k)).any():
        raise tensors.error(
            f"'weight_shape' holds {stated.tolist()}, but 'weight_packed' has room for [N, K] = "
            f"[{n}, {words * _WORD_BITS // bits}] of {bits} bits"
        )
    evidence = f"'weight_packed' has {words} words for K = {k}"
    if given is None and len(fitting) > 1 and {*fitting} & {*WIDTHS}:
        raise tensors.error(
            f"{evidence}, which values of {fitting[0]} to {fitting[-1]} bits all take; "
            "pass bits= from the checkpoint's quantization config"
        )
    bits = _checked_bits(tensors, bits if bits in fitting else fitting[-1], evidence)
    if k * bits % 8:
        raise tensors.error(f"K is {k}, and 4-bit values need an even K")
    return bits, k


def _groups(tensors: Tensors, k: int, count: int, scales: str, name: str) -> _Groups:
    """The tensor of that `name`, if there is one, gives each k its group."""
    indices = tensors.numbers(name) if name in tensors else np.full(k, -1)
    if indices.shape not in ((k,), (*tensors.leading, k)):
        raise tensors.error(f"'{name}' has shape {list(indices.shape)}; expected [K] = [{k}]")
    if (indices == -1).all():  # As compressed-tensors leaves it when nothing was reordered.
        return _Groups(tensors.group_size(k, count, scales))
    size = int((indices.reshape(-1, k)[0] == 0).sum())
    if not size or (np.sort(indices) != np.arange(k) // size).any():
        raise tensors.error(f"'{name}' must hold k // g for each k, in any order")
    groups = _Groups(tensors.group_size(k, count, scales, (name, size)))
    if (indices == np.arange(k) // size).all():
        return groups
    if not tensors.options.reorder:
        raise tensors.error(
            f"'{name}' reorders K (desc_act, actorder), so the other operand must follow; "
            "use gemmc.nn.Linear, or pass reorder=True and multiply x[..., weight.order]"
        )
    order = np.broadcast_to(indices, (*tensors.leading, k)).argsort(kind="stable")
    return groups._replace(order=np.ascontiguousarray(order, np.int64))


def _weight(values: Any, bits: int, scales: Any, zeros: Any, groups: _Groups) -> Weight:
    """Takes unsigned codes, in arrays with N before K. `zeros` may be one number."""
    shape, order = (*values.shape[:-1], 8 // bits * values.shape[-1]), None
    if groups.order is not None:
        codes = columns_at(codes_of(values, bits), groups.order)
        values = packed(codes) if bits == 4 else codes
        order = library_of(values).from_numpy(groups.order, view_of(values).device)
    if bits == 8:
        # Signed bytes need no zero point where the scheme is symmetric.
        element, in_runs, zeros = "i8", False, zeros ^ _SIGN
        arrays = [reinterpreted(row_major_copy(values ^ _SIGN), "i8"), column_major_copy(scales)]
    else:
        values, in_runs = loaded_nibbles(values, element := "u4")
        # Under f16 scales a kernel may dequantise to f16, so they stay f16 only if all of it fits.
        overflows = view_of(scales).dtype == "f16" and (abs(scales) > _LARGEST_F16_SCALE).any()
        arrays = [values, column_major_copy(scales, "f32" if overflows else None)]
    zero = zeros if isinstance(zeros, int) else None
    if zero is None:
        arrays.append(reinterpreted(column_major_copy(zeros), "i8"))
    return Weight(shape, Encoding(element, (1, groups.size), zero, in_runs), tuple(arrays), order)


def unsigned_rows(rows: Any, encoding: Encoding) -> Any:
    """The bytes of compressed-tensors' words, from those of the weight."""
    *outer, count = rows.shape
    words = zeros_for(rows, (*outer, count + -count % (_WORD_BITS // 8)))
    words[..., :count] = rows ^ _SIGN if encoding.element == "i8" else rows
    return words


def gptq_words(rows: Any, encoding: Encoding) -> Any:
    return transposed(reinterpreted(unsigned_rows(rows, encoding), "i32"))


def awq_words(rows: Any, encoding: Encoding) -> Any:
    return packed(_in_eights(transposed(codes_of(rows)), np.argsort(_AWQ_NIBBLES)))
