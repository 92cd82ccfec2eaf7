"""Random arguments for a problem-level function."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.elements import dtype_of_value
from gemmc.dialect.indexing import argument_behind, body_of, operand_uses, product_of, product_use
from gemmc.dialect.shapes import argument_shapes
from gemmc.dialect.workload import Sizes
from gemmc.runtime.dtypes import DType

# Floats are multiples of 1 / STEPS. Their products then add up exactly in f32, in any order, so an
# epilogue that compares or rounds sees the very accumulator that the reference sees.
STEPS = 64


def random_arguments(function: ir.OpView, sizes: Sizes, seed: int) -> list[Any]:
    """The product comes out near 1 whatever K is, which is where activations bend."""
    generator = np.random.default_rng(seed)
    product = product_of(function)
    assert product is not None
    operands = {argument_behind(use).value for use in operand_uses(product_use(product))}
    operand_scale = 2.0 ** (1 - round(math.log2(max(sizes.k, 1)) / 4))
    shapes = argument_shapes(function, sizes)
    return [
        _number(generator, dtype_of_value(value))
        if shape is None
        else _array(
            generator, dtype_of_value(value), shape, operand_scale if value in operands else 1
        )
        for value, shape in zip(body_of(function).arguments, shapes, strict=True)
    ]


def _number(generator: np.random.Generator, dtype: DType) -> float | int:
    """Never zero, which as a factor would hide the product."""
    if dtype.kind == "float":
        return int(generator.integers(STEPS // 2, 2 * STEPS)) / STEPS
    return True if dtype.kind == "bool" else int(generator.integers(1, 4))


def _array(
    generator: np.random.Generator, dtype: DType, shape: tuple[int, ...], scale: float
) -> np.ndarray[Any, Any]:
    low, high = {"float": (-STEPS, STEPS), "signed": (-3, 3), "unsigned": (0, 3), "bool": (0, 1)}[
        dtype.kind
    ]
    values = generator.integers(low, high, shape, np.int8, endpoint=True)
    scaled = values * np.float32(scale / STEPS) if dtype.kind == "float" else values
    return np.asarray(scaled, dtype.numpy)
