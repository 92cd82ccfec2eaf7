"""The user's own function as the subject: `file.mlir` or `module.py:function`."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from gemmc.dialect.analysis.extents import extents_of
from gemmc.dialect.analysis.signature import signature_of
from gemmc.dialect.ir import attributes
from gemmc.dialect.ir.function_attrs import TARGET, preset_of
from gemmc.dialect.plan.workload import BATCH, Access, K, M, N, Workload
from gemmc.frontend.compile import compiler
from gemmc.frontend.compile.importing import import_linalg
from gemmc.frontend.compile.isolation import run_isolated
from gemmc.frontend.compile.parsing import decode, parse_module, read_file
from gemmc.runtime.errors import Error
from gemmc.tools.command_line import input_name
from gemmc.tools.profile.cli.sweep_flags import GEMM, Point
from gemmc.tools.profile.cli.type_names import COLUMN, ROW, TF32, VOID, Tensor
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.defaults import FAST_ACCUM, Product, Types, wish_of
from gemmc.tools.profile.plan.operations import DEFAULT_GROUPS
from gemmc.tools.profile.plan.problems import (
    DEFAULT_SIZES,
    Source,
    Subject,
    fitted,
    function_of,
    printed,
    settle_sizes,
)
from gemmc.tools.profile.plan.python_functions import trace_function


class UserFunction:
    """It is read in a child, which a parser's abort or the user's own use of CUDA cannot spoil."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._sources: dict[tuple[Tensor, ...], Source] = {}

    def subject_for(self, point: Point) -> Subject:
        source = self._source(point)
        given = {axis: point[axis] for axis in "mnk" if axis in point}
        if point.get("batch_count", 1) > 1 or ("batch_count" in point and _is_batched(source)):
            given[BATCH] = point["batch_count"]
        try:
            shapes = (settle_sizes(source, given),)
        except Error as error:
            raise NoKernel(str(error)) from None
        mlir, workload = fitted(source, shapes)
        product = _product_of(workload)
        if not wish_of(point).admits(product):
            has = ", ".join(f"{name}={tensor}" for name, tensor in product.tensors.items())
            raise NoKernel(f"{source.name} has {has} and accum={product.types.accum}")
        source = replace(source, numbers={**source.numbers, **_factors(source, point)})
        return Subject(GEMM, source, product, mlir, workload, shapes, True)

    def _source(self, point: Point) -> Source:
        python = re.fullmatch(r"(.+\.py)(?::(.*))?", self._path, re.DOTALL)
        operands = tuple(point.get(name, Tensor()) for name in "AB") if python else ()
        if operands not in self._sources:
            read = (
                partial(trace_function, python[1], python[2] or "", operands)
                if python
                else partial(_read_mlir, self._path)
            )
            self._sources[operands] = run_isolated(read, f"reading {self._path}", fork=True)
        return self._sources[operands]


def _read_mlir(path: str) -> Source:
    name = input_name(path)
    module = parse_module(decode(read_file(path), name))
    import_linalg(module)
    functions = compiler.problem_functions(module)
    if len(functions) != 1:
        raise Error(f"{name}: found {len(functions)} functions that hold a product; one is needed")
    (function,) = functions
    extents = extents_of(function)
    hinted = {
        a: extents.hinted[name] for a, name in extents.of_axis.items() if name in extents.hinted
    }
    groups = DEFAULT_GROUPS if "gemm.grouped_matmul" in str(function) else 1
    return Source(
        attributes.read(function, "sym_name"),
        printed(module),
        replace(DEFAULT_SIZES, **{BATCH: groups} | hinted),
        preset=preset_of(function),
        target=attributes.read(function, TARGET, ""),
    )


def _is_batched(source: Source) -> bool:
    return BATCH in extents_of(function_of(source.mlir)).of_axis


def _factors(source: Source, point: Point) -> dict[str, float]:
    """--alpha and --beta reach the numbers of those names."""
    arguments = signature_of(function_of(source.mlir)).arguments
    numbers = {each.name: each.dtype for each in arguments if each.shape is None}
    for name, neutral in (("alpha", 1), ("beta", 0)):
        if name not in numbers and point.get(name, neutral) != neutral:
            raise NoKernel(f"{source.name} takes no number that is called {name}")
    return {name: point[name] for name in ("alpha", "beta") if name in point and name in numbers}


def _product_of(workload: Workload) -> Product:
    """C is the first input that is as large as the product, and D the first result."""

    def layout(access: Access, row_axis: str) -> str:
        return COLUMN if len(access.axes) > 1 and access.contiguous_axis == row_axis else ROW

    options, result = workload.product, workload.results[0]
    addend = next((each for each in workload.inputs if {M, N} <= set(each.axes)), None)
    a, b = (
        TF32 if operand.dtype == "f32" and options.precision else operand.dtype
        for operand in workload.operands
    )
    return Product(
        Types(a, b, options.acc or options.dtype, addend.dtype if addend else VOID, result.dtype),
        tuple(map(layout, (*workload.operands, addend or result, result), (M, K, M, M))),
        FAST_ACCUM if options.fast_accum else (options.op or "").removesuffix("_popc"),
    )
