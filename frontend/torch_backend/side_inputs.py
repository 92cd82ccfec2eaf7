"""The operands of a region's steps that do not come from its products.

A kernel may read one, or compute it from what it is made of. The backward of GELU multiplies by a
derivative in f32 that Inductor would never store; computing it reads only the saved input.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from torch.fx import Node

from gemmc.frontend.torch_backend.aten import nodes, pointwise
from gemmc.frontend.torch_backend.aten.nodes import CAST, Refusal, aten, example, type_name
from gemmc.frontend.torch_backend.steps import (
    AtenStep,
    Frame,
    Input,
    inputs_of,
    is_in_memory,
    is_staged,
    spanned_axes,
    traffic,
)

_MAX_DEPTH = 16


class Reader(NamedTuple):
    """Where an operand is needed. `is_coarse` is as for `pointwise.rule_for`."""

    frame: Frame
    is_coarse: bool
    is_swept: bool = False


class SideInputs:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._known: dict[tuple[Input, Reader], AtenStep | Input] = {}

    def get(self, operand: Node, user: Node, reader: Reader, depth: int = 0) -> AtenStep | Input:
        while operand.target is aten.expand.default:
            operand = operand.args[0]
        tensor, shape, frame = example(operand), example(user).shape, reader.frame
        spans = spanned_axes(tensor.shape, shape, frame.shape)
        if spans is None:
            raise Refusal(
                f"an operand of shape {list(tensor.shape)} is neither a vector nor a matrix once "
                f"{list(shape)} is folded to {list(frame.shape)}"
            )
        read = Input(nodes.unshaped(operand), frame, spans)
        if (read, reader) not in self._known:
            found = _looked_up(read, frame) or self._computed(read, reader, depth)
            self._known[read, reader] = found or self._read(read, operand, user, frame)
        return self._known[read, reader]

    def _read(self, read: Input, operand: Node, user: Node, frame: Frame) -> Input:
        if example(operand).device != self._device:
            raise Refusal(f"an operand is on {example(operand).device}")
        if nodes.is_row_major(read.node) or sum(read.spans) < 2:
            return read
        if nodes.same_shape(example(user).shape, frame.shape):
            return read._replace(node=operand)
        raise Refusal("an operand would have to be copied to fold its axes")

    def _computed(self, read: Input, reader: Reader, depth: int) -> AtenStep | None:
        """An input's step; None if reading is no dearer.

        Each element redoes a vector's work, for which only a sweep has the time.
        """
        node = read.node
        if not pointwise.is_constant(node):
            is_cheap = all(read.spans) or node.target is CAST or reader.is_swept
            if depth == _MAX_DEPTH or is_in_memory(node) or not is_cheap:
                return None
        with suppress(Refusal):
            rule = pointwise.rule_for(node, is_coarse=reader.is_coarse)
            operands = {
                x: self._operand(x, read, reader, depth + 1) for x in nodes.tensors_of(node)
            }
            step = AtenStep(node, rule, operands, reader.frame)
            reads = inputs_of([step])
            stages_more = any(map(is_staged, reads)) and not is_staged(read)
            if sum(map(traffic, reads)) + stages_more <= traffic(read):
                return step
        return None

    def _operand(self, operand: Node, user: Input, reader: Reader, depth: int) -> AtenStep | Input:
        if all(user.spans):
            return self.get(operand, user.node, reader, depth)
        if not nodes.same_shape(example(operand).shape, example(user.node).shape):
            raise Refusal("it broadcasts to a vector")
        read = user._replace(node=operand)
        computed = self._computed(read, reader, depth)
        return computed or self._read(read, operand, user.node, reader.frame)


def _looked_up(read: Input, frame: Frame) -> AtenStep | None:
    """The step for rows that an index picks from a table, as each token's expert picks its bias."""
    node = read.node
    if node.target is not aten.index.Tensor or len(node.args[1]) != 1 or not is_staged(read):
        return None
    table, (index,) = node.args
    tensors = example(table), example(index)
    is_plain = [x.ndim for x in tensors] == [2, 1] and tensors[0].device == tensors[1].device
    if not is_plain or not nodes.same_shape(example(node).shape, frame.shape):
        return None
    is_static = isinstance(tensors[0].shape[0], int)
    if not is_static or type_name(index) not in ("i32", "i64") or not is_in_memory(table):
        return None
    operands: dict[Node, AtenStep | Input] = {table: Input(table), index: Input(index, of=node)}
    return AtenStep(node, lambda traced: traced(table)[traced(index)], operands, frame)
