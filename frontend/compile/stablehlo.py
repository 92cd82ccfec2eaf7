"""Turns StableHLO into linalg with jaxlib's passes. Its MLIR is not ours, so text goes between."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, stablehlo
from jaxlib.mlir.passmanager import PassManager

from gemmc.passes.linalg.convert_linalg import UNSIGNED

_EXPAND = "func.func(stablehlo-legalize-composite-to-call,chlo-legalize-to-stablehlo)"
# The conversion leaves casts, and in a reduction's body it wraps each scalar in a tensor.
_LOWER = "stablehlo-legalize-to-linalg,stablehlo-convert-to-signless,canonicalize,cse"
_PRODUCTS = ("stablehlo.dot", "stablehlo.dot_general", "stablehlo.convolution")


class ConversionError(Exception):
    def __init__(self, location: Any, message: str) -> None:
        found = re.search(r'"([^"]*)":(\d+):(\d+)', str(location))
        self.position = (found[1], int(found[2]), int(found[3])) if found else None
        self.message = message


def to_linalg(text: str) -> str:
    """The text of the same module, whose ops have the locations of those that they came from."""
    with _context(), ir.Location.unknown():
        try:
            module = ir.Module.parse(text)
            PassManager.parse(f"builtin.module({_EXPAND})").run(module.operation)
            for op in list(_ops_in(module.operation)):
                if op.name == "func.func":
                    _mark_unsigned_parameters(op)
                elif op.name in _PRODUCTS:
                    _widen_unsigned_operands(op)
                elif op.name == "stablehlo.concatenate":
                    _keep_concatenation(op)
            PassManager.parse(f"builtin.module({_LOWER})").run(module.operation)
        except ir.MLIRError as error:
            first = error.error_diagnostics[0]
            raise ConversionError(first.location, first.message) from None
        for op in _ops_in(module.operation):
            if op.name.startswith(("stablehlo.", "chlo.")):
                raise ConversionError(op.location, f"jaxlib cannot turn '{op.name}' into linalg")
        return str(module.operation.get_asm(enable_debug_info=True))


def _context() -> Any:
    context, upstream = ir.Context(), ir.DialectRegistry()
    # This process may yet be forked.
    context.enable_multithreading(False)
    _jax_mlir_ext.register_dialects(upstream)
    context.append_dialect_registry(upstream)
    stablehlo.register_dialect(context)
    chlo.register_dialect(context)
    stablehlo.register_stablehlo_passes()
    return context


def _ops_in(root: Any) -> Iterator[Any]:
    for op in (op.operation for region in root.regions for block in region for op in block):
        yield op
        yield from _ops_in(op)


def _is_unsigned(type_: Any) -> bool:
    return bool(getattr(getattr(type_, "element_type", None), "is_unsigned", False))


def _mark_unsigned_parameters(function: Any) -> None:
    """linalg's integers have no sign, but the caller's arrays do."""
    signature = function.attributes["function_type"].value
    for key, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
        given = function.attributes[key] if key in function.attributes else [()] * len(types)
        entries = []
        for type_, own in zip(types, given, strict=True):
            entry = {own[index].name: own[index].attr for index in range(len(own))}
            entry |= {UNSIGNED: ir.UnitAttr.get()} if _is_unsigned(type_) else {}
            entries.append(ir.DictAttr.get(entry))
        if any(map(_is_unsigned, types)):
            function.attributes[key] = ir.ArrayAttr.get(entries)


def _widen_unsigned_operands(product: Any) -> None:
    """jaxlib would drop their signs first, and then widen them as if they were signed."""
    element = product.results[0].type.element_type
    for index, operand in enumerate(list(product.operands)):
        if _is_unsigned(operand.type):
            wide = ir.RankedTensorType.get(operand.type.shape, element)
            with ir.InsertionPoint(product), product.location:
                product.operands[index] = stablehlo.convert(wide, operand)


def _keep_concatenation(op: Any) -> None:
    """jaxlib would make a loop that branches on its index, in which the parts are hard to find."""
    (result,), attributes = op.results, {"dim": op.attributes["dimension"]}
    with ir.InsertionPoint(op), op.location:
        kept = ir.Operation.create("tensor.concat", [result.type], list(op.operands), attributes)
    result.replace_all_uses_with(kept.result)
    op.erase()
