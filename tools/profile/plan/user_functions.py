"""The user's own function as the subject: `file.mlir` or `module.py:function`.

The latter is traced on the module's own example arguments, or on guessed ones.
"""

from __future__ import annotations

import inspect
import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

from gemmc.dialect.analysis.axes import product_of
from gemmc.dialect.analysis.extents import extents_of
from gemmc.dialect.analysis.kernels import needs_cutting
from gemmc.dialect.analysis.signature import signature_of
from gemmc.dialect.ir import attributes
from gemmc.dialect.ir.function_attrs import TARGET, preset_of
from gemmc.dialect.plan.workload import BATCH, Access, K, M, N, Workload
from gemmc.dialect.rules.graph import ARGUMENT, MATMUL, SCALE, TRANSPOSE
from gemmc.frontend.compile import compiler
from gemmc.frontend.compile.importing import import_linalg
from gemmc.frontend.compile.isolation import run_isolated
from gemmc.frontend.compile.parsing import decode, parse_module, read_file
from gemmc.frontend.jit.function import Jitted, jit
from gemmc.frontend.specialize.sequence import KernelSequence
from gemmc.frontend.tracing.arguments import Static, classify
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.trace import Placeholder, Trace, traced_form
from gemmc.runtime.dtypes import ARRAY_TYPES
from gemmc.runtime.errors import Error
from gemmc.tools.check.random_arguments import settle_sizes
from gemmc.tools.command_line import input_name
from gemmc.tools.profile.cli.sweep_flags import GEMM, Point
from gemmc.tools.profile.cli.type_names import COLUMN, ROW, TF32, VOID, Tensor, stored_as
from gemmc.tools.profile.cli.values import NoKernel, suggestion, warn
from gemmc.tools.profile.plan.defaults import FAST_ACCUM, ProductKind, Types, wish_of
from gemmc.tools.profile.plan.operations import DEFAULT_GROUPS
from gemmc.tools.profile.plan.problems import (
    DEFAULT_SIZES,
    EXAMPLE_SIZES,
    Source,
    Subject,
    example,
    fitted,
    function_of,
    printed,
    traced_mlir,
)

_M, _N, _K = EXAMPLE_SIZES.m, EXAMPLE_SIZES.n, EXAMPLE_SIZES.k
_NUMBER = re.compile(r"alpha|beta|gamma|eps(ilon)?|factor|scale|temperature")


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
            shapes = (settle_sizes(function_of(source.mlir), source.sizes, given),)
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
    if needs_cutting(function) or not product_of(function):
        raise Error(f"{name}: a profile is of one product's kernel; write a function for each")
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


def _product_of(workload: Workload) -> ProductKind:
    """C is the first input that is as large as the product, and D the first result."""

    def layout(access: Access, row_axis: str) -> str:
        return COLUMN if len(access.axes) > 1 and access.contiguous_axis == row_axis else ROW

    options, result = workload.product, workload.results[0]
    addend = next((each for each in workload.inputs if {M, N} <= set(each.axes)), None)
    a, b = (
        TF32 if operand.dtype == "f32" and options.precision else operand.dtype
        for operand in workload.operands
    )
    return ProductKind(
        Types(a, b, options.acc or options.dtype, addend.dtype if addend else VOID, result.dtype),
        tuple(map(layout, (*workload.operands, addend or result, result), (M, K, M, M))),
        FAST_ACCUM if options.fast_accum else (options.op or "").removesuffix("_popc"),
    )


def trace_function(path: str, name: str, operands: Sequence[Tensor]) -> Source:
    """`operands` are what the flags say of A and B."""
    variables = _run(path)
    jitted = _find(variables, path, name)
    parameters = inspect.signature(jitted).parameters
    needed = [each.name for each in parameters.values() if each.default is each.empty]
    has_examples = all(each in variables for each in needed)
    try:
        values = (
            {each: variables[each] for each in needed} if has_examples else _guess(jitted, operands)
        )
        specialization = jitted.specialize(**values)
    except Error as error:
        origin = "are" if has_examples else "were guessed; to state them, define"
        raise Error(
            f"{error}. The arguments {origin} the module's variables called {', '.join(needed)}"
        ) from None
    if isinstance(specialization, KernelSequence):
        raise Error(
            f"{name} is {len(specialization.kernels)} kernels, and a profile is of one product's "
            "configs; profile a function for each, or pass tune=True to gemmc.jit"
        )
    values = {each.name: each.default for each in parameters.values()} | values
    options = jitted.options
    return Source(
        specialization.problem.name,
        traced_mlir(specialization),
        specialization.sizes if has_examples else DEFAULT_SIZES,
        {each: value for each, value in values.items() if type(value) in (int, float)},
        options.preset | ({"split_k": 1} if options.batch_invariant else {}),
        jitted.target or "",
        options.max_sms,
        options.batch_invariant,
    )


def _run(path: str) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise Error(f"{path}: there is no such file")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    sys.argv = [path]
    try:
        with redirect_stdout(sys.stderr):  # Standard output is the report's.
            return runpy.run_path(path)
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        where = f"{path}:{lines[-1]}" if lines else path
        raise Error(f"{where}: importing it raised {type(error).__name__}: {error}") from None


def _find(variables: dict[str, Any], path: str, name: str) -> Jitted:
    """The name may be left out if there is one jitted function."""
    jitted = [key for key, value in variables.items() if isinstance(value, Jitted)]
    if not name and len(jitted) != 1:
        raise Error(f"name one function, as in {path}:{next(iter(jitted), 'function')}")
    function = variables.get(name or jitted[0])
    if not callable(function):
        functions = [key for key, value in variables.items() if callable(value)]
        raise Error(f"{path} has no function '{name}'{suggestion(name, functions)}")
    return function if isinstance(function, Jitted) else jit(function)


def _guess(jitted: Jitted, operands: Sequence[Tensor]) -> dict[str, Any]:
    """The product shows the operands' shapes and their scales'. The rest go by their names."""
    parameters = list(inspect.signature(jitted).parameters.values())
    values: dict[str, Any] = {}
    forms: list[Placeholder | Static] = []
    for each in parameters:
        if each.default is not each.empty:
            values[each.name] = each.default
        elif each.annotation in (int, "int"):
            values[each.name] = 1
        elif each.annotation in (float, "float") or _NUMBER.fullmatch(each.name):
            values[each.name] = 0.5
        known = each.name in values
        forms.append(traced_form(classify(values[each.name])) if known else Placeholder("bf16", 2))
    names = [each.name for each in parameters]
    graph = Trace(inspect.unwrap(jitted), forms, names).graph()

    stated = [stored_as(each.dtype or "") for each in operands]
    types = [dtype for dtype in (*stated, "bf16") if dtype in ARRAY_TYPES]
    for product in (node for node in graph.nodes if node.op == MATMUL):
        for side, shape in enumerate(((_M, _K), (_K, _N))):
            dtype = stated[side] if stated[side] in ARRAY_TYPES else types[0]
            found = _behind(graph, product.operands[side], shape, dtype, operands[side].layout)
            values = {names[position]: array for position, array in found.items()} | values
    wide = types[0] if types[0] in ("f16", "f32", "f64") else "bf16"
    values = {name: values[name] if name in values else _by_name(name, wide) for name in names}
    guesses = ", ".join(f"{name}={_described(value)}" for name, value in values.items())
    warn(f"the module has no example arguments, so they are taken to be {guesses}")
    return values


def _behind(
    graph: Graph, number: int, shape: tuple[int, ...], dtype: str, layout: str | None
) -> dict[int, Any]:
    """An array for each argument that makes up an operand, by position."""
    node = graph.nodes[number]
    if node.op == ARGUMENT:
        return {int(node.detail): example(dtype, shape, layout == COLUMN)} if node.ndim else {}
    if node.op == TRANSPOSE:
        flipped = layout if layout not in ("row", COLUMN) else "row" if layout == COLUMN else COLUMN
        return _behind(graph, node.operands[0], shape[::-1], dtype, flipped)
    found: dict[int, Any] = {}
    for index, operand in enumerate(node.operands):
        if node.op == SCALE and index:
            blocks = tuple(
                1 if b < 0 else -(-n // b) for n, b in zip(shape, node.block, strict=True)
            )
            found |= _behind(graph, operand, blocks, "f32", None)
        else:
            found |= _behind(graph, operand, shape, dtype, layout)
    return found


def _by_name(name: str, dtype: str) -> Any:
    words = set(name.lower().split("_"))
    is_scale = "scale" in name.lower()
    if is_scale and words & {"a", "x", "row", "rows", "token", "lhs"}:
        return example("f32", (_M, 1))
    if is_scale or "bias" in name.lower() or name == "b":
        return example("f32" if is_scale else dtype, (_N,))
    return example(dtype, (_M, _N))


def _described(value: Any) -> str:
    if not hasattr(value, "shape"):
        return repr(value)
    extents = ({_M: "M", _N: "N", _K: "K", 1: "1"}.get(n, "blocks") for n in value.shape)
    return f"{value.dtype}[{','.join(extents)}]"
