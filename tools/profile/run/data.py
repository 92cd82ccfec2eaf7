"""The arrays that kernels are checked and timed on, and the files of `--save-workspace`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.analysis.axes import body_of, products_of
from gemmc.dialect.analysis.operand_chains import operand_chains
from gemmc.dialect.analysis.signature import signature_of
from gemmc.dialect.ir.casts import Array
from gemmc.dialect.plan.workload import DEFAULT_ALIGN, K, Sizes
from gemmc.runtime.dtypes import DTYPES, DType
from gemmc.runtime.views import aligned_bytes
from gemmc.tools.check.bricks import swizzled
from gemmc.tools.check.random_arguments import random_arguments, random_metadata
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.type_names import COLUMN, is_float, stored_as
from gemmc.tools.profile.cli.values import Distribution
from gemmc.tools.profile.plan.problems import Subject, function_of, parameters

_ZEROS = Distribution("uniform", (0, 0))
_SCALES = Distribution("uniform", (0.5, 1.5))
_SCALE_ROWS = {"a_scales": attrgetter("m"), "b_scales": attrgetter("n")}


class Data(NamedTuple):
    """One problem's arguments and the arrays for its results: NumPy's, or views on a GPU."""

    sizes: Sizes
    arguments: list[Any]
    results: list[Any]

    def poison(self) -> None:
        """Sets every bit of the results. In a float that is a NaN that no GPU computes."""
        for result in self.results:
            bits_of(result)[...] = np.iinfo(bits_of(result).dtype).max

    def padded(self) -> Data:
        """With every pitch aligned, as a kernel that was compiled for other sizes may need."""
        arguments = [_padded(x) if isinstance(x, np.ndarray) else x for x in self.arguments]
        return Data(self.sizes, arguments, list(map(_padded, self.results)))


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def make_data(subject: Subject, sizes: Sizes, options: Options, index: int = 0) -> Data:
    """`index` tells the problems of a group apart."""
    function, seed = function_of(subject.mlir), options.seed + index
    described = parameters(function, sizes)
    values = list(body_of(function).arguments)
    arguments = random_arguments(function, sizes, seed) if subject.is_users else [0] * len(values)
    chains = {
        chain.argument.value: (side, chain)
        for product in products_of(function)
        for side, chain in enumerate(operand_chains(product))
    }
    given = options.dist if options.initialization_enabled else _ZEROS
    generator = np.random.default_rng(seed)
    for position, (value, (parameter, shape)) in enumerate(zip(values, described, strict=False)):
        dtype = DTYPES[parameter.dtype]
        if shape is None:
            number = subject.source.numbers.get(parameter.name, arguments[position])
            arguments[position] = number if dtype.kind == "float" or number % 1 else int(number)
        elif value in chains and (given or not subject.is_users):
            side, chain = chains[value]
            draw = given or _operand_distribution(subject, side, sizes.k)
            axis = chain.argument.axes.index(K)
            arguments[position] = _operand(draw, generator, DTYPES[chain.dtype], shape, axis)
        elif parameter.name == "e" and subject.product.sparse:
            arguments[position] = random_metadata(generator, dtype, shape)
        elif parameter.name in _SCALE_ROWS and subject.product.is_block_scaled:
            rows, count = (
                _SCALE_ROWS[parameter.name](sizes),
                -(-sizes.k // subject.product.block[2]),
            )
            arguments[position] = swizzled(
                _SCALES.fill(generator, dtype, (*shape[:-2], rows, count))
            )
        elif not subject.is_users:
            draw = (given or _spread(dtype, 1)) if parameter.name == "c" else _SCALES
            arguments[position] = draw.fill(generator, dtype, shape)
    results = [_empty(shape or (), DTYPES[p.dtype].numpy) for p, shape in described[len(values) :]]
    return Data(sizes, arguments, results)


def _operand_distribution(subject: Subject, side: int, k: int) -> Distribution:
    """Real-valued, and sized so that the product neither overflows nor saturates the result."""
    types = subject.product.types
    own, other = (DTYPES[stored_as(types[index])] for index in (side, 1 - side))
    if _is_scalable(own):
        rest = k**-0.25 if _is_scalable(other) else 1 / (_natural_deviation(other) * math.sqrt(k))
        # An 8-bit float has few small values.
        return _spread(own, max(rest, 0.125) if own.bits == 8 else rest)
    has_room = types.d in ("bf16", "f32", "f64", "i32", "u32") or (
        is_float(types.d) and other.bits > 8
    )
    if has_room or own.bits == 1:
        return _spread(own, 2)
    return Distribution("gaussian", (0, max(0.4, (1024 / k) ** 0.25)))


def _is_scalable(dtype: DType) -> bool:
    return dtype.kind == "float" and not dtype.packed


def _natural_deviation(dtype: DType) -> float:
    return 2 if dtype.kind == "float" else 2.0 ** (dtype.bits - 1 - (dtype.kind == "signed") * 0.8)


def _spread(dtype: DType, deviation: float) -> Distribution:
    """Normal floats, or integers over the whole range of a byte at most."""
    if dtype.kind == "float":
        return Distribution("gaussian", (0, deviation))
    count = 2 ** min(dtype.bits, 8)
    low = -count / 2 if dtype.kind == "signed" else 0
    return Distribution("uniform", (low - 0.5, low + count - 0.5))


def _operand(
    draw: Distribution, generator: np.random.Generator, dtype: DType, shape: tuple[int, ...], k: int
) -> Array:
    """`shape` counts bytes along the axis `k` if the type is packed."""
    elements = tuple(n * dtype.per_byte if axis == k else n for axis, n in enumerate(shape))
    array = draw.fill(generator, dtype, elements)
    if not dtype.packed:
        return array
    fields = array.reshape(*shape[: k + 1], dtype.per_byte, *shape[k + 1 :])
    packed = np.zeros(shape, np.uint8)
    for index, field in enumerate(np.moveaxis(fields, k + 1, 0)):
        packed |= field << np.uint8(index * dtype.bits)
    return packed


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _padded(array: Array) -> Array:
    if array.ndim < 2:
        return array
    length = array.shape[-1]
    wide = _empty((*array.shape[:-1], length + -length % DEFAULT_ALIGN), array.dtype)
    wide[..., :length] = array
    return wide[..., :length]


def save_workspace(
    prefix: str, subject: Subject, data: Data, reference: Sequence[Array], suffix: str
) -> None:
    signature = signature_of(function_of(subject.mlir))
    names = [each.name for each in signature.arguments]
    results = [each.name for each in signature.results] if subject.is_users else ["d"]
    for start, labels, arrays in (
        (prefix, names, data.arguments),
        (prefix, results, data.results),
        (f"{prefix}_verified_by_host", results, reference),
    ):
        for name, array in zip(labels, arrays, strict=True):
            if isinstance(array, np.ndarray):
                label, matrix = _as_matrix(subject, name, array)
                np.savetxt(f"{start}_{label}{suffix}.mat", matrix, "%.17g", ", ")


def _as_matrix(subject: Subject, name: str, array: Array) -> tuple[str, Array]:
    """A, B, C and D as their logical rows, with a batch's matrices one below the other."""
    if not subject.is_users and (tensor := subject.product.tensors.get(name.upper())):
        name, array = name.upper(), array.swapaxes(-1, -2) if tensor.layout == COLUMN else array
    numbers = np.atleast_2d(array.astype(np.float64))
    return name, numbers.reshape(-1, numbers.shape[-1])
