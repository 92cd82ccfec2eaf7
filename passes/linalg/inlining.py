"""Inlines private functions, in which JAX and others leave activations and even products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.scf_builder import walk
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.products import recognise
from gemmc.passes.linalg.sizes import SizeFacts
from gemmc.passes.utils.rewriting import Cloner, replace

# Calls that nest may double a function at each level.
_MAX_OPS = 10_000
_MAX_DEPTH = 32


def inline_calls(module: ir.Operation, with_products: bool) -> None:
    """Inlines what has no side effects, and erases the functions that nothing refers to any more.

    Unless it goes `with_products`, it inlines only the work around one, and that only into the
    function that holds the product.
    """
    body = module.regions[0].blocks[0]
    functions = {read(op, "sym_name"): op for op in body if ops.name_of(op) == "func.func"}
    if not any(_calls_in(function) for function in functions.values()):
        return
    size_of = _sizes(functions, with_products)
    inlined = set()
    for function in functions.values():
        if with_products and read(function, "sym_visibility") == "private":
            continue
        while calls := [x for x in _calls_in(function) if size_of(_callee(x), 0) <= _MAX_OPS]:
            if not with_products and not _has_product(function):
                break
            for call in calls:
                inlined.add(name := _callee(call))
                _inline(call, functions[name])
    while unused := [name for name in inlined if not is_referenced(functions[name], module)]:
        inlined.difference_update(unused)
        for name in unused:
            functions.pop(name).erase()


def is_referenced(function: ir.OpView, module: ir.Operation) -> bool:
    symbol = ir.FlatSymbolRefAttr.get(read(function, "sym_name"), module.context)
    return any(
        op.attributes[name] == symbol for op in walk(module.opview) for name in op.attributes
    )


def _sizes(functions: dict[str, Any], with_products: bool) -> Callable[[str, int], float]:
    """Counts a function's ops with its calls inlined. One that must stay has infinitely many."""
    sizes: dict[str, float] = {}

    def size_of(name: str, depth: int) -> float:
        if name not in sizes:
            sizes[name] = math.inf  # As a call from within will find.
            function = functions.get(name)
            if function and depth < _MAX_DEPTH and _may_inline(function, with_products):
                inner = (size_of(_callee(call), depth + 1) for call in _calls_in(function))
                sizes[name] = len(walk(function)) + sum(inner)
        return sizes[name]

    return size_of


def _may_inline(function: Any, with_products: bool) -> bool:
    blocks = list(function.regions[0])
    if read(function, "sym_visibility") != "private" or "no_inline" in function.attributes:
        return False
    if len(blocks) != 1 or (not with_products and _has_product(function)):
        return False
    *body, _ = blocks[0]
    return all(ops.is_pure(op) or ops.name_of(op) in ("func.call", "cf.assert") for op in body)


def _has_product(function: Any) -> bool:
    sums = (op for op in walk(function) if (x := ops.Structured.of(op)) and x.reduced_loops(0))
    return any(recognise(op, SizeFacts(op.operation.block, stretches=True)) for op in sums)


def _calls_in(function: ir.OpView) -> list[ir.OpView]:
    return [op for op in walk(function) if ops.name_of(op) == "func.call"]


def _callee(call: ir.OpView) -> str:
    return ir.FlatSymbolRefAttr(call.attributes["callee"]).value


def _inline(call: Any, callee: Any) -> None:
    block = callee.regions[0].blocks[0]
    cloner = Cloner(dict(zip(block.arguments, call.operands, strict=True)))
    *body, terminator = block
    with ir.InsertionPoint(call):
        for op in body:
            cloner.clone(op)
    replace(call, list(map(cloner.value, terminator.operands)))
