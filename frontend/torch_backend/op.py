"""`torch.ops.gemmc.run`, which stands for a kernel in a graph, and compiles before it runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from gemmc.dialect.rules.graph import MATMUL, ancestors
from gemmc.frontend.autodiff.derivative import Derivative, Run
from gemmc.frontend.errors import Site
from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.jit.replay import GraphFunction
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.frontend.specialize.shape_inference import infer_shapes
from gemmc.frontend.torch_backend.autograd import JittedFunction
from gemmc.frontend.torch_backend.program import (
    NUMBER,
    STATIC,
    TENSOR,
    TracedProgram,
    plain_size,
    size_hint,
)
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays.torch_arrays import refuse_derivatives, refuse_tangent
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.eager import is_intercepted, may_have_tangents, records_gradient

_DEVICE_KEYS = (torch.DispatchKey.CUDA, torch.DispatchKey.CPU)
# For each set of dispatch keys, whether only the device's follows autograd's. Asking takes 2 us.
_is_last: dict[int, bool] = {}

# `torch.library.custom_op` would wrap every call in several layers of Python.
_library = torch.library.Library("gemmc", "DEF")
# A kernel takes any strides, so Inductor may choose them.
TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
# The numbers are optional because `torch.export` cannot save an empty list of them.
_library.define("run(str program, Tensor[] tensors, Scalar[]? numbers=None) -> Tensor[]", tags=TAGS)
RUN = torch.ops.gemmc.run.default
# Each runs once, when the op first meets fake tensors. Until then nothing needs Inductor.
before_tracing: list[Callable[[], None]] = []
_MAX_DERIVATIVES = 4096
# The lines of the programs that were traced in this process, for their errors to name.
_sites: dict[str, tuple[Site | None, ...]] = {}
_derivatives: BoundedCache[Derivative] = BoundedCache(_MAX_DERIVATIVES)


def text_of(program: TracedProgram) -> str:
    _sites[text := str(program)] = program.graph.sites
    return text


def _parse(text: str) -> TracedProgram:
    program = TracedProgram.parse(text)
    graph = replace(program.graph, sites=_sites.get(text, program.graph.sites))
    return replace(program, graph=graph)


@functools.cache
def load(text: str) -> tuple[TracedProgram, GraphFunction]:
    program = _parse(text)
    return program, program.dispatcher()


def _run(text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> list[Any]:
    program, function = load(text)
    return list(function(*program.arguments(tensors, numbers or ())))


def _fake(text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None) -> list[Any]:
    while before_tracing:
        with _disable_current_modes():
            before_tracing.pop()()
    program, _ = load(text)
    shapes = program.result_shapes([tensor.shape for tensor in tensors])
    return [
        tensors[0].new_empty(shape, dtype=DTYPES[dtype].torch)
        for dtype, shape in zip(program.result_types(), shapes, strict=True)
    ]


def _differentiated(
    keys: Any, text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None = None
) -> Any:
    """Records a gradient. It refuses any other derivative, which PyTorch by default would drop."""
    if records_gradient(*tensors) and not torch._C._are_functorch_transforms_active():
        return _with_gradient(text, tensors, numbers or (), as_op=True)
    if (bits := keys.raw_repr()) not in _is_last:
        below = keys & torch._C._after_autograd_keyset
        _is_last[bits] = below.highestPriorityTypeId() in _DEVICE_KEYS
    if _is_last[bits]:
        return _run(text, tensors, numbers)  # It checks too, and this spares a second dispatch.
    for tensor in tensors:
        refuse_derivatives(tensor)
    with torch._C._AutoDispatchBelowAutograd():
        return RUN.redispatch(keys & torch._C._after_autograd_keyset, text, tensors, numbers)


def call(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
    """What the op does. It goes through PyTorch's dispatcher only if something watches that."""
    if is_intercepted():
        _teach_flop_counters()
        return list(RUN(text, tensors, numbers or None))
    if records_gradient(*tensors):
        return _with_gradient(text, tensors, numbers, as_op=False)
    return _run(text, tensors, numbers)


def _with_gradient(
    text: str, tensors: Sequence[Any], numbers: Sequence[Any], as_op: bool
) -> list[Any]:
    program, _ = load(text)
    values, shapes = program.arguments(tensors, numbers), [tensor.shape for tensor in tensors]
    needed = tuple(at for at, x in enumerate(values) if getattr(x, "requires_grad", False))
    is_symbolic = as_op and not all(type(size) is int for shape in shapes for size in shape)
    key = None if is_symbolic else (text, as_op, needed, *shapes)
    if key is None or (derivative := _derivatives.get(key)) is None:
        graph, by_position = _parse(text).graph, program.argument_shapes(shapes)
        prepare = functools.partial(_prepare, program, as_op)
        derivative = Derivative(graph, by_position, needed, len(values), prepare)
        if key is not None:
            _derivatives.put(key, derivative)
    for tensor in tensors if may_have_tangents() else ():
        refuse_tangent(tensor)
    return list(JittedFunction.apply(derivative, *values))


def _prepare(whole: TracedProgram, as_op: bool, graph: Graph, is_backward: bool) -> Run:
    """One program of a derivative. Its first call shows which arguments it is given."""
    name, options = whole.name + "_backward" * is_backward, dict(whole.options)
    if is_backward:
        options.pop("config", None)  # A preset is for the products as they were written.

    @functools.cache
    def text_for(kinds: str) -> str:
        return text_of(TracedProgram(name, kinds, graph, options))

    def run(values: Sequence[Any]) -> Sequence[Any]:
        kinds = [STATIC if x is None else TENSOR if torch.is_tensor(x) else NUMBER for x in values]
        pairs = list(zip(values, kinds, strict=True))
        tensors = [value for value, kind in pairs if kind == TENSOR]
        numbers = [plain_size(value) for value, kind in pairs if kind == NUMBER]
        text = text_for("".join(kinds))
        return list(RUN(text, tensors, numbers or None)) if as_op else call(text, tensors, numbers)

    return run


def _flops(text: str, tensors: Sequence[Any], *_: Any, **__: Any) -> Any:
    """Two for each multiplication. Groups count as if they filled their axis."""
    program, _function = load(text)
    graph, total = program.graph, 0
    shapes = infer_shapes(graph, program.argument_shapes([tensor.shape for tensor in tensors]))
    for number in ancestors(graph.nodes, graph.results):
        if (node := graph.nodes[number]).op == MATMUL:
            result = shapes[number][-2:] if node.operands[2:] else shapes[number]
            total += 2 * math.prod(result) * shapes[node.operands[0]][-1]
    return plain_size(total)


def _teach_flop_counters() -> None:
    """A counter copies the formulas when it is made, which may be before this file is imported."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), FlopCounterMode):
            counter.flop_registry.setdefault(torch.ops.gemmc.run, _flops)


def _mapped(*_: object) -> NoReturn:
    raise Error("torch.vmap cannot map a jitted function; a product takes a batch as leading axes")


_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run", _differentiated, "Autograd", with_keyset=True)
torch.library.register_fake(RUN, _fake, lib=_library)
torch.library.register_vmap(RUN, _mapped, lib=_library)
register_flop_formula(torch.ops.gemmc.run, get_raw=True)(_flops)


def check(function: Dispatcher, tensors: Sequence[tuple[Any, Sequence[Any]]], target: str) -> None:
    """Raises what a call would, on dense tensors of these types and shapes, short of compiling."""
    with _disable_current_modes():
        dense = [
            torch.empty([*map(size_hint, shape)], dtype=t, device="meta") for t, shape in tensors
        ]
        for specialization in kernels_of(function.specialize(*dense)):
            function._kernels.planned(specialization, target)


def _on_meta(tensor: Any) -> Any:
    """A fake tensor's strides and alignment, at the sizes of the call that is being compiled."""
    shape, strides = ([*map(size_hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    empty = torch.empty(0, dtype=tensor.dtype, device="meta")
    return empty.as_strided(shape, strides, size_hint(tensor.storage_offset()))


def compile_ahead(function: Dispatcher, tensors: Sequence[Any], every_m: bool = False) -> None:
    """Starts the compiles for fake tensors on a GPU, while Inductor works on the rest of the model.

    That only saves time: a kernel that it misses, or fails at, is compiled by its first call.
    """
    kernels = function._kernels
    if kernels.options.tune:
        return
    with suppress(Error):
        with _disable_current_modes():
            call = function._trace(list(map(_on_meta, tensors)), (), None, needs_data=False)
            form = function._specialize(call)
        gpu = gpu_of(tensors[0].device.index)
        for specialization in kernels_of(form):
            kernels.start(specialization, gpu.target, gpu.card, is_urgent=True)
        if every_m or any(not isinstance(size, int) for x in tensors for size in x.shape):
            function._start_other_rows(call, form, gpu.target, gpu.card)
