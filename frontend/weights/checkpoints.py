"""`gemmc.load_weight`, and the table of checkpoint formats.

Whatever the format, a weight ends up with its elements contiguous along K, and its scales and its
i8 zero points contiguous along N. 4-bit values other than MXFP4 are interleaved, if K is a multiple
of 32. Every one of these is a copy, so that no later write to a tensor can reach just a part of a
weight.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.operands import K_BLOCK_MULTIPLE
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.tracer import as_number
from gemmc.frontend.weights import floats, integers, nf4, sparse
from gemmc.frontend.weights.repacking import (
    codes_of,
    plain_bytes,
    reinterpreted,
    with_array_operations,
)
from gemmc.frontend.weights.tensors import Options, Tensors
from gemmc.runtime.support.eager import eager
from gemmc.runtime.weights import Weight

# What the checkpoints store of a layer's activations.
INPUT_NAMES = ("input_scale", "input_zero_point", "input_global_scale")


class Format(NamedTuple):
    names: tuple[str, ...]
    read: Callable[[Tensors], Weight]


def _compressed_tensors(tensors: Tensors) -> Weight:
    if tensors.type_of("weight") == "i8" and tensors.options.bits == 4:
        return integers.read_unpacked_nibbles(tensors)
    if "weight" in tensors:
        return floats.read_bytes(tensors, ("i8", "e4m3"))
    if tensors.type_of("weight_packed") == "u8":
        return floats.read_fp4(tensors, "weight_packed", "weight_global_scale", divides=True)
    return integers.read_pack_quantized(tensors)


def _modelopt(tensors: Tensors) -> Weight:
    if tensors.type_of("weight") == "u8":
        return floats.read_fp4(tensors, "weight", "weight_scale_2", divides=False)
    return floats.read_bytes(tensors, ("e4m3",))


_GPTQ = Format(("qweight", "qzeros", "scales", "g_idx"), integers.read_gptq)
FORMATS = {
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "awq": Format(("qweight", "qzeros", "scales"), integers.read_awq),
    "compressed-tensors": Format(
        (
            *("weight_packed", "weight", "weight_scale", "weight_zero_point", "weight_shape"),
            *("weight_g_idx", "weight_global_scale"),
        ),
        _compressed_tensors,
    ),
    "modelopt": Format(("weight", "weight_scale", "weight_scale_2"), _modelopt),
    "fp8-block": Format(("weight", "weight_scale_inv"), floats.read_fp8_block),
    "mxfp4": Format(("blocks", "scales"), floats.read_mxfp4),
    "nf4": Format(nf4.NAMES, nf4.read_nf4),
    sparse.FORMAT: Format(sparse.NAMES, sparse.read_sparse),
}


@eager
def load_weight(
    format: str,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    block: tuple[int, int] | None = None,
    zero_borrows: bool | None = None,
    reorder: bool = False,
    **tensors: Any,
) -> Weight:
    """A quantised `[N, K]` weight, or a stack of them, from tensors under their checkpoint names.

    It is an argument for a jitted function, as `w` in `x @ w.T`. The formats are "gptq",
    "gptq_v2", "awq", "compressed-tensors", "modelopt", "fp8-block", "mxfp4" and "nf4".
    "2:4" compresses a `weight` that is pruned to two of each four elements along K.

    `bits` is the values' width. `group_size` is how much of K shares a scale, or -1 for all of it,
    and `block` the rows and columns that do. `zero_borrows` says whether a "gptq" packer took one
    off its zero points a word at a time. Each is needed only where the tensors leave a doubt.

    `reorder` admits activation reordering. If the weight then has an `order`, it is for
    `x[..., w.order]`.
    """
    options = checked_options(format, Options(group_size, zero_borrows, bits, block, reorder))
    return with_array_operations(lambda given: read(format, given, options)[0], tensors)


def checked_options(format: str, options: Options) -> Options:
    if not isinstance(format, str) or format not in FORMATS:
        raise error_here(f"unknown weight format {format!r}; they are {', '.join(FORMATS)}")
    group_size, zero_borrows, bits, block, reorder = options
    size = as_number(group_size)
    if group_size is not None and not (type(size) is int and (size > 0 or size == WHOLE)):
        raise error_here(
            f"group_size is a positive integer, or -1 for all of K; found {group_size!r}"
        )
    if not isinstance(zero_borrows, bool | None):
        raise error_here(f"zero_borrows is True, False or None, found {zero_borrows!r}")
    if zero_borrows is not None and format != "gptq":
        raise error_here(f"only 'gptq' takes zero_borrows; {format!r} subtracts nothing from zeros")
    width = as_number(bits)
    if bits is not None and not (type(width) is int and width in integers.WIDTHS):
        raise error_here(f"bits is {bits!r}; only 4 and 8 are supported")
    if not isinstance(reorder, bool):
        raise error_here(f"reorder is True or False, found {reorder!r}")
    is_pair = isinstance(block, tuple | list) and [*map(type, block)] == [int, int]
    if block is not None and not (is_pair and min(block) > 0 and block[1] % K_BLOCK_MULTIPLE == 0):
        raise error_here(
            f"block is (rows, columns), with columns a multiple of {K_BLOCK_MULTIPLE}; "
            f"found {block!r}"
        )
    size, width = (None if number is None else int(number) for number in (size, width))
    return Options(size, zero_borrows, width, block and (block[0], block[1]), reorder)


def read(
    format: str, given: Mapping[str, Any], options: Options
) -> tuple[Weight, dict[str, tuple[str, ...]]]:
    """The weight, and the names of each tensor's last axes. The first tensor has the values."""
    present = {name: _as_data(each) for name, each in given.items() if each is not None}
    tensors, names = Tensors(format, present, options), FORMATS[format].names
    for name in sorted(present.keys() - set(names)):
        hint = "; add a bias in the jitted function" if name == "bias" else ""
        hint += "; gemmc.nn.Linear quantises activations" if name in INPUT_NAMES else ""
        raise tensors.error(f"there is no tensor '{name}'; they are {', '.join(names)}{hint}")
    weight = FORMATS[format].read(tensors)
    tensors.check_all_used()
    if options.block not in (None, weight.encoding.block):
        raise tensors.error(f"block is {options.block}, but the tensors hold {weight.encoding}")
    return weight, tensors.axes


def _as_data(tensor: Any) -> Any:
    """A weight is a constant, so a model's parameter serves as it is. Pairs of fp4 are bytes."""
    tensor = tensor.detach() if getattr(tensor, "requires_grad", False) else tensor
    is_fp4 = str(getattr(tensor, "dtype", "")) == "torch.float4_e2m1fn_x2"
    return reinterpreted(tensor, "u8") if is_fp4 else tensor


def stored_values(format: str, name: str, weight: Weight) -> Any:
    """The bits of the tensor that held a weight's values."""
    if (encoding := weight.encoding).sparse:
        return sparse.dense_bytes(weight)
    rows = plain_bytes(weight)
    if name == "qweight":
        return (integers.awq_words if format == "awq" else integers.gptq_words)(rows, encoding)
    if name == "weight_packed":
        return integers.unsigned_rows(rows, encoding)
    if encoding.element == "u4":  # Each value had a signed byte.
        return codes_of(rows) - 8
    return nf4.swapped(rows) if format == "nf4" else rows
