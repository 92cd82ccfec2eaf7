"""What is profiled: a problem-level function, fitted to dense arrays of given sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.analysis.signature import alignments, parameter_shapes, signature_of
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.plan.config import Preset
from gemmc.dialect.plan.workload import DEFAULT_ALIGN, Sizes, Workload, swap_last_two
from gemmc.frontend.compile import compiler
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.frontend.specialize.to_mlir import emit_module, parse_printed
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Parameter
from gemmc.tools.check.random_arguments import dense_alignments
from gemmc.tools.profile.plan.defaults import ProductKind

DEFAULT_SIZES = Sizes(1024, 1024, 1024)
# For tracing. Whole blocks of scales and whole bytes, and no two axes alike.
EXAMPLE_SIZES = Sizes(512, 768, 1024, 2)


@dataclass(frozen=True)
class Source:
    """A function as MLIR, and what its author chose besides. `numbers` go by parameter's name."""

    name: str
    mlir: str
    sizes: Sizes = DEFAULT_SIZES
    numbers: Mapping[str, float] = field(default_factory=dict)
    preset: Preset = field(default_factory=dict)
    target: str = ""
    max_sms: int | None = None
    batch_invariant: bool = False


@dataclass(frozen=True)
class Subject:
    """`shapes` has one entry, unless the problems are a group. `mlir` holds none of them."""

    operation: str
    source: Source
    product: ProductKind
    mlir: str
    workload: Workload
    shapes: tuple[Sizes, ...]
    is_users: bool

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def largest(self) -> Sizes:
        m, n, k, batch = (max(getattr(s, axis) for s in self.shapes) for axis in (*"mnk", "batch"))
        return Sizes(m, n, k, batch)


def function_of(mlir: str) -> ir.OpView:
    """Shared, so no more than its hints may change."""
    return _shared(mlir)[1]


_shared = lru_cache(maxsize=256)(parse_printed)


def printed(module: ir.Module) -> str:
    """With locations, which hold the arguments' names."""
    return str(module.operation.get_asm(enable_debug_info=True))


def traced_mlir(specialization: Specialization) -> str:
    """Without what the example's own sizes did to its alignment."""
    problem = specialization.problem
    best = tuple(align and DEFAULT_ALIGN for align in problem.alignments)
    return printed(emit_module(replace(problem, alignments=best))[0])


def example(dtype: str, shape: Sequence[int], transposed: bool = False) -> Any:
    """An array to trace with."""
    if transposed:
        return example(dtype, swap_last_two(tuple(shape))).swapaxes(-1, -2)
    return np.empty(shape, DTYPES[dtype].numpy)


def parameters(function: ir.OpView, sizes: Sizes) -> list[tuple[Parameter, tuple[int, ...] | None]]:
    """Each argument and then each result, with its array's shape."""
    signature = signature_of(function)
    shapes = parameter_shapes(function, sizes)
    return list(zip((*signature.arguments, *signature.results), shapes, strict=True))


def fitted(source: Source, shapes: Sequence[Sizes]) -> tuple[str, Workload]:
    """The function with the alignments that dense arrays of all these sizes have."""
    function = function_of(source.mlir)
    found = alignments(function)
    for sizes in set(shapes):
        found = dense_alignments(function, sizes, found)
    return _aligned(source.mlir, tuple(found))


@lru_cache(maxsize=256)
def _aligned(mlir: str, bytes_each: tuple[int, ...]) -> tuple[str, Workload]:
    module, function = parse_printed(mlir)
    compiler.set_alignments(function, bytes_each)
    return printed(module), describe(function)
