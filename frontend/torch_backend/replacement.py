"""Traces the chosen steps as one function, and puts its call in their place."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node, map_arg

from gemmc.dialect.hardware.targets import DEFAULT_TARGET
from gemmc.dialect.rules.graph import depth_first
from gemmc.frontend.torch_backend import nodes, op, pointwise, products
from gemmc.frontend.torch_backend.growth import AtenStep, Input, Region, frame_of, inputs_of, walk
from gemmc.frontend.torch_backend.nodes import Refusal, aten, example, type_name
from gemmc.frontend.torch_backend.program import TENSOR, TracedProgram
from gemmc.frontend.tracing.trace import Placeholder, Trace
from gemmc.runtime.dtypes import dtype_of
from gemmc.runtime.errors import Error

_MAX_RESULTS = 4
_MAX_INPUTS = 16


class Replacement:
    """A call that can replace some steps. Making one changes nothing, and may raise a `Refusal`."""

    def __init__(self, region: Region, steps: Sequence[AtenStep]) -> None:
        self.region = region
        self.steps = steps
        fused = {step.node for step in steps}
        self.results = [
            step for step in steps if not fused.issuperset(products.users_of(step.node))
        ]
        self._product = region.seeds[0]
        self._inputs = inputs_of(self.results)
        if len(self.results) > _MAX_RESULTS or len(self._inputs) > _MAX_INPUTS:
            raise Refusal(
                f"the kernel would have more than {_MAX_INPUTS} inputs or {_MAX_RESULTS} results"
            )
        try:
            self._text = self._trace()
        except Error as error:
            raise Refusal(str(error)) from None

    def apply(self) -> None:
        graph, product = self._product.graph, self._product
        with graph.inserting_before(product):
            tensors = [self._argument(read) for read in self._inputs]
            call = self._call(op.RUN, self._text, tensors)
            results = [self._call(operator.getitem, call, i) for i in range(len(self.results))]
        for step, result in zip(self.results, results, strict=True):
            if sizes := self.region.sizes[step.node]:
                # The sizes may be computed after the product, but not after this node.
                with graph.inserting_before(step.node):
                    result = self._call(aten.reshape.default, result, list(sizes))
            step.node.replace_all_uses_with(result)
        _erase_unused(self.region.sizes)
        if products.target_of(product):
            op.compile_ahead(op.load(self._text)[1], map_arg(tensors, example))

    def _trace(self) -> str:
        """Traces and checks the program: an error at its first call would come too late."""
        tensors = [(_stored_type(read.node), self._shape(read)) for read in self._inputs]
        forms = [Placeholder(dtype_of(dtype).name, len(shape)) for dtype, shape in tensors]
        graph = Trace(self._evaluate, forms, ()).graph()
        options = {"tune": True} if config.max_autotune or config.max_autotune_gemm else {}
        text = str(TracedProgram(nodes.op_name(self._product), TENSOR * len(forms), graph, options))
        program, function = op.load(text)
        program.result_shapes([shape for _, shape in tensors])
        op.check(function, tensors, products.target_of(self._product) or DEFAULT_TARGET)
        return text

    def _evaluate(self, *arguments: Any) -> tuple[Any, ...]:
        given = dict(zip(self._inputs, arguments, strict=True))
        rounded = self._rounded()

        @functools.cache
        def traced(value: AtenStep | Input) -> Any:
            if isinstance(value, Input):
                return given[value]
            result = value.rule(lambda operand: traced(value.operands[operand]))
            return result.astype(type_name(value.node)) if value in rounded else result

        return tuple(map(traced, self.results))

    def _rounded(self) -> set[AtenStep | Input]:
        """The steps that round to 16 bits. As under Inductor, the rest stay in f32."""
        steps = [step for step in walk(self.results) if isinstance(step, AtenStep)]
        if config.emulate_precision_casts:
            return {*steps}
        telling = [step for step in steps if pointwise.shows_rounding(step.node)]
        # Later steps see the very value that is stored, which a backward pass may read.
        return {*self.results, *walk(telling)}

    def _shape(self, read: Input) -> Sequence[Any]:
        if read.spans is None:
            return tuple(example(read.node).shape)
        return _spanning(frame_of(example(self._product).shape, read.is_half), read.spans)

    def _argument(self, read: Input) -> Node:
        _move_before(read.node, self._product)
        if (dtype := _stored_type(read.node)) != example(read.node).dtype:
            return self._call(aten.view.dtype, read.node, dtype)
        shape = self._shape(read)
        if read.spans is None or nodes.same_shape(example(read.node).shape, shape):
            return read.node
        sizes = [self._size(extent, axis) for axis, extent in enumerate(shape, -len(shape))]
        return self._call(aten.reshape.default, read.node, sizes)

    def _size(self, extent: Any, axis: int) -> int | Node:
        """A symbolic extent of the frame is one of a factor's."""
        if isinstance(extent, int):
            return extent
        lhs, rhs = products.factors(self._product)
        source = rhs if axis == -1 else lhs
        if example(source).ndim < -axis:  # Groups along K make a leading axis of their own.
            source, axis = nodes.arguments(self._product)["offs"], 0
        return self._call(aten.sym_size.int, source, axis % example(source).ndim)

    def _call(self, target: Any, *args: Any) -> Node:
        node = self._product.graph.call_function(target, args)
        with example(self._product).fake_mode:
            node.meta["val"] = target(*map_arg(args, example))
        node.meta["stack_trace"] = self._product.meta.get("stack_trace")
        return node


def _stored_type(node: Node) -> Any:
    return torch.uint8 if example(node).dtype == nodes.PACKED_FP4 else example(node).dtype


def _spanning(frame: Sequence[Any], spans: Sequence[bool]) -> Sequence[Any]:
    """An input's shape, less leading axes of 1, so that a bias stays a vector whatever the rows."""
    shape = [extent if spanned else 1 for extent, spanned in zip(frame, spans, strict=True)]
    return shape[spans.index(True) :] if any(spans) else []


def _move_before(node: Node, anchor: Node) -> None:
    needed = depth_first([node], lambda x: x.all_input_nodes if x > anchor else [])
    for late in sorted(x for x in needed if x > anchor):
        anchor.prepend(late)


def _erase_unused(candidates: Iterable[Node]) -> None:
    """Erases dead nodes at once, since the next product's choices depend on who uses a value."""
    pending = set(candidates)
    while pending:
        node = max(pending)
        pending.remove(node)
        if not node.users and nodes.is_pure(node):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
