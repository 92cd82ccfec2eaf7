"""Says why a function cannot be compiled whole, at the op that is the cause."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir import ir

from gemmc.dialect.ir.scf_builder import values_read, walk
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.kernel import NO_ARRAY
from gemmc.passes.linalg.ops import Structured
from gemmc.passes.linalg.remarks import Declined

_ADVICE = {
    "tensor.pad": "no kernel pads; concatenate with an argument that holds the padding",
    "tensor.insert_slice": "no kernel updates a part of a tensor; concatenate the parts",
}


def why_impure(op: ir.OpView) -> Declined:
    names = [ops.name_of(each) for each in (op, *walk(op))]
    if names[0] == "cf.assert":
        return Declined("it could fail", op)
    if any(name.startswith(("scf.", "affine.for", "affine.if")) for name in names):
        advice = "unroll a loop, and write a choice as 'arith.select' or 'tensor.concat'"
        return Declined(f"it branches or loops; {advice}", op)
    if any(name.startswith("complex.") for name in names):
        return Declined("no kernel has complex numbers; pass their two parts", op)
    return Declined("it may have side effects", op)


def why_left(failures: Sequence[Declined], op: Any) -> Declined:
    """Why an op is in no part. `failures` are of the ops that could not start one."""
    block = op.operation.block

    def sources(each: Any) -> list[Any]:
        owners = (value.owner for value in values_read(each))
        left = (x for x in owners if ops.name_of(x) not in ("", ops.CALL))
        return [x for x in left if x.operation.block == block]

    for each in depth_first([op], sources):
        if reason := _obstacle(each):
            return Declined(reason, each)
        if declined := next((x for x in failures if x.op == each), None):
            return declined
    if not ops.is_tensor(op.results[0]):
        return Declined("only one kernel can compute with a dynamic size; make it static", op)
    if (structured := Structured.of(op)) and structured.reduced_loops(0):
        if any(len(x or ()) > 1 for subscripts in structured.maps for x in subscripts):
            return Declined("it slides a window, as a convolution does; write a product", op)
        return Declined("it is no product, and has no array of its full size to reduce", op)
    if structured or ops.name_of(op).startswith((*ops.ELEMENTWISE, "tensor.splat")):
        return Declined(f"it is {NO_ARRAY}", op)
    return Declined("it is neither elementwise, nor a view, a reduction or a product", op)


def _obstacle(op: ir.OpView) -> str | None:
    """What keeps an op out of every kernel, whatever is around it."""
    name, structured = ops.name_of(op), Structured.of(op)
    if name == "arith.constant" and ops.is_tensor(op.results[0]):
        is_splat = getattr(op.attributes["value"], "is_splat", False)
        return None if is_splat else "pass the data as an argument"
    if structured is None and name.startswith("linalg."):
        return "it is no structured op on dense tensors; write it as 'linalg.generic' ops"
    if structured is None:
        return _ADVICE.get(name)
    if any(None in subscripts for subscripts in structured.maps):
        return "it reverses, shifts or divides an index; do that outside the function"
    if any(map(_gathers, structured.body)):
        return "it gathers elements by a computed index; gather before the call"
    return None


def _gathers(op: ir.OpView) -> bool:
    indices = list(op.operands)[1:] if ops.name_of(op) == "tensor.extract" else []
    plain = ("linalg.index", "arith.constant")
    return any(ops.name_of(x.owner) not in plain and not ops.stretched_index(x) for x in indices)
