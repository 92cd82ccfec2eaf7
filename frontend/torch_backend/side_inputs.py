"""The operands of an epilogue that do not come from the product.

A kernel may read one, or compute it from what it is made of. The backward of GELU multiplies by a
derivative in f32 that Inductor would never store; computing it reads only the saved input.
"""

from __future__ import annotations

from contextlib import suppress

from torch.fx import Node

from gemmc.frontend.torch_backend import nodes, pointwise
from gemmc.frontend.torch_backend.casts import HALF_TYPES
from gemmc.frontend.torch_backend.memory import is_in_memory
from gemmc.frontend.torch_backend.nodes import CAST, Refusal, aten, example
from gemmc.frontend.torch_backend.steps import Input, Step, frame_of, inputs_of, spanned_axes

_MAX_DEPTH = 16


class SideInputs:
    def __init__(self, product: Node) -> None:
        self._product = example(product)
        self.is_coarse = nodes.type_name(product) in HALF_TYPES
        self._known: dict[Input, Step | Input] = {}

    def get(self, operand: Node, user: Node, is_half: bool, depth: int = 0) -> Step | Input:
        while operand.target is aten.expand.default:
            operand = operand.args[0]
        frame = frame_of(self._product.shape, is_half)
        tensor, shape = example(operand), example(user).shape
        spans = spanned_axes(tensor.shape, shape, frame)
        if spans is None:
            raise Refusal(
                f"an operand of shape {list(tensor.shape)} is neither a vector nor a matrix once "
                f"{list(shape)} is folded to {list(frame)}"
            )
        read = Input(nodes.unshaped(operand), spans, is_half)
        if read not in self._known:
            self._known[read] = self._computed(read, depth) or self._read(read, operand, user)
        return self._known[read]

    def _read(self, read: Input, operand: Node, user: Node) -> Input:
        if example(operand).device != self._product.device:
            raise Refusal(f"an operand is on {example(operand).device}")
        if nodes.is_row_major(read.node) or sum(read.spans or ()) < 2:
            return read
        if nodes.same_shape(example(user).shape, frame_of(self._product.shape, read.is_half)):
            return read._replace(node=operand)
        raise Refusal("an operand would have to be copied to fold its axes")

    def _computed(self, read: Input, depth: int) -> Step | None:
        """None where reading is no dearer. Each element would repeat the work on a vector."""
        node = read.node
        if not pointwise.is_constant(node):
            is_whole = all(read.spans or ())
            if depth == _MAX_DEPTH or is_in_memory(node) or not (is_whole or node.target is CAST):
                return None
        with suppress(Refusal):
            rule = pointwise.rule_for(node, is_coarse=self.is_coarse)
            operands = {
                operand: self._operand(operand, read, depth + 1)
                for operand in nodes.tensors_of(node)
            }
            step = Step(node, rule, operands, read.is_half)
            if sum(map(traffic, inputs_of([step]))) <= traffic(read):
                return step
        return None

    def _operand(self, operand: Node, user: Input, depth: int) -> Step | Input:
        if all(user.spans or ()):
            return self.get(operand, user.node, user.is_half, depth)
        return self._read(user._replace(node=operand), operand, user.node)


def traffic(read: Input) -> int:
    """The bytes moved for each element of the frame: a read, and a write if there was none."""
    if not all(read.spans or ()):
        return 0
    return int(example(read.node).element_size()) * (1 if is_in_memory(read.node) else 2)
