"""Dense, random arguments for a problem-level function, and their sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.analysis.axes import argument_behind, body_of, products_of, takes_of
from gemmc.dialect.analysis.extents import extents_of, parameters_of
from gemmc.dialect.analysis.operand_chains import OperandChain, operand_chains
from gemmc.dialect.analysis.signature import (
    argument_shapes,
    hinted_sizes,
    parameter_shapes,
    set_hints,
)
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.casts import Array
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.function_attrs import SWAPPED
from gemmc.dialect.ops.problem import GroupedMatmul
from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.dtypes import DTYPES, DType
from gemmc.runtime.errors import Error
from gemmc.runtime.weights import METADATA_FLIP, SPARSE_RUN

# Floats are multiples of 1 / STEPS. Their products then add up exactly in f32, in any order, so an
# epilogue that compares or rounds sees the very accumulator that the reference sees.
STEPS = 64

Generator = np.random.Generator
Shape = tuple[int, ...]
Draw = Callable[[Generator, DType, Shape], Array]


def settle_sizes(function: ir.OpView, defaults: Sizes, given: Mapping[str, int]) -> Sizes:
    """Hints the sizes to run. Two axes share one extent in `x @ x.T`, so defaults go by extent."""
    extents = extents_of(function)
    set_hints(function, **given)
    chosen = {extent: getattr(defaults, axis) for axis, extent in extents.of_axis.items()}
    chosen |= extents.static | {extents.of_axis[axis]: size for axis, size in given.items()}
    for division in extents.divisions:
        if not division.holds(size := chosen[division.extent]):
            raise Error(division.refusal(size))
    set_hints(function, **{axis: chosen[extent] for axis, extent in extents.of_axis.items()})
    return hinted_sizes(function)


def dense_alignments(function: ir.OpView, sizes: Sizes, assumed: Sequence[int]) -> list[int]:
    """Lowers each parameter's `assumed` alignment to what the pitch of a dense array allows."""
    shapes = parameter_shapes(function, sizes)
    return [
        math.gcd(align, shape[-1] * dtype_of_value(value).bytes) if shape and shape[1:] else align
        for align, (value, _), shape in zip(assumed, parameters_of(function), shapes, strict=True)
    ]


def random_arguments(function: ir.OpView, sizes: Sizes, seed: int) -> list[Any]:
    """A float product comes out near 1 whatever K is, which is where activations bend."""
    generator = np.random.default_rng(seed)
    draws: dict[Value, Draw] = {}
    for product in products_of(function):
        draws |= _draws_for_product(operand_chains(product), sizes.k)
        if isinstance(product, GroupedMatmul):
            own = sizes.swapped() if read(function, SWAPPED) else sizes
            draws[product.ends] = partial(_ends, extent=getattr(own, product.grouped_axis))
    shapes = dict(zip(body_of(function).arguments, argument_shapes(function, sizes), strict=True))
    draws = {argument_behind(value): draw for value, draw in draws.items()}
    for take in takes_of(function):
        draws[take.index] = partial(_indices, extent=(shapes[take.source] or ())[take.axis])

    def argument(value: Value, shape: Shape | None) -> Any:
        dtype = dtype_of_value(value)
        draw = draws.get(value, _number if shape is None else _epilogue_input)
        array = draw(generator, dtype, shape or ())
        return array.item() if shape is None else array

    return list(map(argument, shapes, shapes.values()))


def _draws_for_product(chains: tuple[OperandChain, OperandChain], k: int) -> dict[Value, Draw]:
    """Integers span their whole range, so a scale or a wide float operand makes up for them."""
    target = 2.0 ** (1 - round(math.log2(max(k, 1)) / 4))
    excess = [_natural_size(DTYPES[chain.dtype], target) / target for chain in chains]
    adjustable = [bool(chain.scalings) or DTYPES[chain.dtype].bits >= 16 for chain in chains]
    draws: dict[Value, Draw] = {}
    for side, chain in enumerate(chains):
        gain = 1 / excess[side] if adjustable[side] else 1.0
        if adjustable[side] and not adjustable[1 - side]:
            gain /= excess[1 - side]
        operand = DTYPES[chain.dtype]
        size = target if chain.scalings else target * gain
        draws[chain.argument.value] = _bytes if operand.packed else partial(_operand, size=size)
        if chain.metadata:
            draws[chain.metadata.value] = random_metadata
        for scaling in chain.scalings:
            draws[scaling.scales.value] = partial(_scales, size=gain)
            gain = 1.0
            if scaling.zeros is not None:
                draws[scaling.zeros.value] = partial(_zeros, operand=operand, size=size)
    return draws


def _natural_size(dtype: DType, target: float) -> float:
    if dtype.kind == "float":
        return 4.0 if dtype.packed else target
    return dtype.largest + 1.0


def _steps(generator: Generator, low: int, high: int, shape: Shape, size: float) -> Array:
    steps = generator.integers(low, high, shape, np.int16, endpoint=True)
    return np.asarray(steps * np.float32(size / STEPS))


def _bytes(generator: Generator, dtype: DType, shape: Shape) -> Array:
    return generator.integers(0, 255, shape, np.uint8, endpoint=True)


def random_metadata(generator: Generator, dtype: DType, shape: Shape) -> Array:
    """Any two positions of each four, in ascending order."""
    pairs = itertools.combinations(range(SPARSE_RUN), 2)
    nibbles = np.array([(low | high << 2) ^ METADATA_FLIP for low, high in pairs], np.uint8)
    choices = (nibbles[:, None] << 4 | nibbles).ravel()
    return generator.choice(choices, (*shape[:-1], shape[-1] * dtype.bytes)).view(dtype.numpy)


def _operand(generator: Generator, dtype: DType, shape: Shape, size: float) -> Array:
    if dtype.kind != "float":
        return _bytes(generator, dtype, shape).view(dtype.numpy)
    if dtype.bits >= 32:
        # Every bit counts, so that a product in a narrower type shows.
        return generator.uniform(-size, size, shape).astype(dtype.numpy)
    return _steps(generator, -STEPS, STEPS, shape, size).astype(dtype.numpy)


def _scales(generator: Generator, dtype: DType, shape: Shape, size: float) -> Array:
    """Never zero, which would hide the product."""
    if dtype.kind == "float" and not dtype.mantissa:
        return np.asarray(size * 2.0 ** generator.integers(-1, 2, shape)).astype(dtype.numpy)
    return _steps(generator, STEPS // 2, 2 * STEPS - 1, shape, size).astype(dtype.numpy)


def _zeros(generator: Generator, dtype: DType, shape: Shape, operand: DType, size: float) -> Array:
    """Among the operand's own values, as far as their type allows."""
    if operand.kind == dtype.kind == "float":
        return _steps(generator, -STEPS, STEPS, shape, size).astype(dtype.numpy)
    low, high = (-1, 1) if operand.kind == "float" else operand.finite_range
    if dtype.kind != "float":
        low, high = max(low, dtype.finite_range[0]), min(high, dtype.largest)
    zeros = generator.integers(int(low), int(high), shape, endpoint=True)
    return np.asarray(zeros).astype(dtype.numpy)


def _ends(generator: Generator, dtype: DType, shape: Shape, extent: int) -> Array:
    """Uneven groups that nearly fill the extent, so that what lies past them is checked too."""
    last = extent - extent // 16
    ends = np.sort(generator.integers(0, last, shape, dtype.numpy, endpoint=True))
    ends[-1:] = last
    return ends


def _indices(generator: Generator, dtype: DType, shape: Shape, extent: int) -> Array:
    """A few are negative or past the end, so that their zeros are checked too."""
    margin = extent // 32 + 1
    return generator.integers(-margin, extent + margin, shape, dtype.numpy)


def _number(generator: Generator, dtype: DType, shape: Shape) -> Array:
    """Never zero, which as a factor would hide the product."""
    if dtype.kind == "float":
        return _scales(generator, dtype, shape, 1.0)
    return np.asarray(generator.integers(1, 4, shape)).astype(dtype.numpy)


def _epilogue_input(generator: Generator, dtype: DType, shape: Shape) -> Array:
    if dtype.kind == "float" and not dtype.mantissa:
        return _scales(generator, dtype, shape, 1.0)
    if dtype.kind == "float":
        return _steps(generator, -STEPS, STEPS, shape, 1.0).astype(dtype.numpy)
    low = -3 if dtype.kind == "signed" else 0
    return np.asarray(generator.integers(low, 3, shape, np.int8, endpoint=True), dtype.numpy)
