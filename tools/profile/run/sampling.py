"""Makes a check affordable: by sampling a result, or by running the kernel on a smaller problem."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.analysis.extents import extents_of, parameters_of
from gemmc.dialect.ir.casts import Array
from gemmc.dialect.ops.problem import Broadcast, Convert, Matmul, Scale, Transpose
from gemmc.dialect.plan.workload import BATCH, K, M, N, Sizes

# Of each operand, the reference reads about this many elements.
_ELEMENTS = 2**22
_FEWEST, _MOST, _BATCHES = 128, 1024, 3
# Smaller sizes keep their remainder by this, and so their ragged edges and their whole windows.
_STEP = 128


def is_separable(function: ir.OpView) -> bool:
    """Whether a result's element depends only on its own row and column, not on their place."""
    return all(
        type(op) in (Matmul, Scale, Transpose, Broadcast, Convert)
        or not op.operation.name.startswith("gemm.")
        for op in body_of(function)
    )


class Sample:
    """Rows, columns and batches from all over a problem, which make a smaller one."""

    def __init__(self, function: ir.OpView, sizes: Sizes, seed: int) -> None:
        extents = extents_of(function)
        values = [value for value, _ in parameters_of(function)]
        # For each dimension of each argument and result, its extent and what one element covers.
        self._dimensions = [
            [(name, grain.block) for name, grain in zip(names, grains, strict=True)]
            for names, grains in (
                (extents.of_value.get(value, ()), extents.grains.get(value, ())) for value in values
            )
        ]
        self._indices: dict[str, Array] = {}
        generator = np.random.default_rng(seed)
        wanted = min(max(_ELEMENTS // sizes.k, _FEWEST), _MOST)
        for axis, count in ((BATCH, _BATCHES), (M, wanted), (N, wanted)):
            name, size = extents.of_axis.get(axis), getattr(sizes, axis)
            is_free = name not in (None, extents.of_axis[K], *extents.static)
            if is_free and size > count and is_separable(function):
                blocks = (block for each in self._dimensions for own, block in each if own == name)
                self._indices[str(name)] = _spread(generator, size, count, math.lcm(*blocks))

    def __bool__(self) -> bool:
        return bool(self._indices)

    def __str__(self) -> str:
        return "a sample of " + " ".join(f"{name}={len(x)}" for name, x in self._indices.items())

    def of(self, arrays: list[Any], first: int = 0) -> list[Any]:
        """`first` is the position of the first array among the arguments and the results."""
        return list(map(self._take, arrays, self._dimensions[first:]))

    def _take(self, array: Any, dimensions: list[tuple[str, int]]) -> Any:
        for dim, (name, block) in enumerate(dimensions):
            if name in self._indices and block > 0:
                array = array.take(np.unique(self._indices[name] // block), dim)
        return array


def _spread(generator: np.random.Generator, size: int, count: int, unit: int) -> Array:
    """Whole units, so that they keep their scales: the first, the last, and one of each stretch."""
    units = -(-size // unit)
    edges = np.linspace(0, units, min(max(count // unit, 2), units) + 1).astype(int)
    chosen = np.unique([0, *generator.integers(edges[:-1], edges[1:])[1:-1], units - 1])
    indices: Array = (chosen[:, None] * unit + np.arange(unit)).ravel()
    return indices[indices < size]


def work_of(sizes: Sizes) -> int:
    """Multiply-adds, counting the idle part of a tile."""
    return sizes.batch * max(sizes.m, _STEP) * max(sizes.n, _STEP) * sizes.k


def shrunk(function: ir.OpView, sizes: Sizes, work: int) -> Sizes:
    """Halves the longest extents that no type fixes, until that is all the work or none is left."""
    extents = extents_of(function)
    while work_of(sizes) > work:
        halves = {}
        for axis, name in extents.of_axis.items():
            size = getattr(sizes, axis)
            step = 2 if axis == BATCH else _STEP * extents.parts_along(name)
            if name not in extents.static and size >= 2 * step:
                halves[name] = size // step, size % step + size // step // 2 * step
        if not halves:
            break
        longest = max(halves, key=halves.__getitem__)
        tied = [axis for axis, name in extents.of_axis.items() if name == longest]
        sizes = replace(sizes, **dict.fromkeys(tied, halves[longest][1]))
    return sizes
