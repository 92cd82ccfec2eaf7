"""Gradients beside quantised operands, and straight through those that a function makes itself."""

from __future__ import annotations

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    CONVERT,
    DECOMPRESS,
    REDUCE,
    SCALE,
    SPREAD,
    SWIZZLED,
    TRANSPOSE,
    UNPACK,
    ancestors,
    depth_first,
)
from gemmc.dialect.rules.operands import K_BLOCK_MULTIPLE
from gemmc.frontend.autodiff.cotangents import Shares, Term
from gemmc.frontend.autodiff.tape import Tape, number_of, value_of
from gemmc.frontend.tracing.functions import iota
from gemmc.frontend.tracing.promotion import is_float
from gemmc.frontend.tracing.quantizing import SCALE_TYPES, quantized
from gemmc.frontend.tracing.tracer import Tracer

CONSTANT_OPERAND = (
    "a scaled or packed operand is a constant, but this one is made from an argument that needs a "
    "gradient; detach that, or give scale the results of quantize as they are"
)
QUANTIZE = (
    "quantize has a derivative only as the operand scale(*quantize(x, ...), block); "
    "quantise in a function whose arguments need no gradient"
)


def decoded(tape: Tape, operand: Tracer, dtype: str, is_left: bool) -> Tracer:
    """An operand that can be summed along its other axis.

    Packing, sparsity and most blocks of scales lie along K, and only a product undoes them. So
    such an operand is multiplied by the identity.
    """
    nodes = tape.nodes

    def inner(number: int) -> tuple[int, ...]:
        return nodes[number].operands[: nodes[number].op in (TRANSPOSE, CONVERT, SCALE)]

    links = [nodes[number] for number in depth_first([number_of(operand)], inner)]
    blocks = (size for link in links if link.op == SCALE for size in link.block)
    is_coarse = all(size == WHOLE or not size % K_BLOCK_MULTIPLE for size in blocks)
    if is_coarse and all(link.op not in (UNPACK, DECOMPRESS) for link in links):
        return operand
    depth = tape.shape(operand)[-1 if is_left else -min(operand.ndim, 2)]
    square = tape.zeros((depth, depth))
    identity = (iota(square, 0) == iota(square, 1)).astype(dtype)
    return (operand @ identity if is_left else identity @ operand).astype(dtype)


def of_scale(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    source, scales, *zeros = tape.operands(y)
    node = tape.node(y)
    if not zeros and (original := _before_quantizing(tape, y)) is not None:
        return [(original, Term(g))]
    broadcasts = set(node.block) <= {1, WHOLE} and node.detail != SWIZZLED
    if any(map(tape.varies, (scales, *zeros))) or not broadcasts or not is_float(source.dtype):
        raise tape.refusal(y, CONSTANT_OPERAND)
    return [(source, Term(g, scales.astype("f32")))]


def _before_quantizing(tape: Tape, y: Tracer) -> Tracer | None:
    """The `x` of `scale(*quantize(x))`. Recording that again finds the same nodes, if it is one."""
    nodes, (source, scales) = tape.nodes, tape.operands(y)
    values = tape.operands(source)[0] if tape.node(source).op == UNPACK else source
    behind = [nodes[number] for number in reversed(ancestors(nodes, [number_of(values)]))]
    spread = next((node for node in behind if node.op == SPREAD), None)
    if spread is None or scales.dtype not in SCALE_TYPES:
        return None
    quotients = (node for node in behind if node.op == "arith.divf")
    exact = next(node for node in quotients if nodes[node.operands[0]].op == REDUCE)
    x, limit = tape[spread.operands[1]], float(nodes[exact.operands[1]].detail)
    again = quantized(value_of(x), source.dtype, [*tape.node(y).block], limit, scales.dtype)
    return x if [each.number for each in again] == [*map(number_of, (values, scales))] else None
