"""A jitted function is one `gemmc.run` to Dynamo, and to whatever else intercepts PyTorch's ops.

Dynamo traces `call_in_graph` itself, so it does only what Dynamo can follow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.autocast import with_narrow_operands
from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.torch_backend.op import RUN, call, text_of
from gemmc.frontend.torch_backend.program import NUMBER, STATIC, TENSOR, TracedProgram
from gemmc.frontend.tracing.arguments import Static, classify, describe, fingerprint
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.trace import Placeholder, Trace, traced_form
from gemmc.runtime.arrays import is_array
from gemmc.runtime.dtypes import dtype_of
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import records_gradient
from gemmc.runtime.weights import Encoding, Weight


class Bindable(Protocol):
    """A jitted function, which may be a method."""

    def _bound_to(self, instance: object) -> Any: ...


class MethodInGraph:
    """Stands for a bound method, the making of which Dynamo cannot follow."""

    def __init__(self, jitted: Bindable, instance: object) -> None:
        self._jitted = jitted
        self._instance = instance

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        return call_in_graph(self._jitted, args, kwargs, out, stream, self._instance)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted._bound_to(self._instance), name)


def call_in_graph(
    jitted: Bindable,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    stream: Any,
    instance: object = None,
) -> Any:
    values = [part for value in (*args, *kwargs.values()) for part in _parts(value)]
    key = None
    # Dynamo may have given up on this frame, which then runs as it is.
    is_compiling = torch.compiler.is_dynamo_compiling()
    if is_compiling and stream is None and not any(_is_for_eager_mode(x, out) for x in values):
        kinds = "".join([_kind(value) for value in values])
        forms = [_form(value) for value in values]  # noqa: F841 (the next line reads it)
        comptime(_note_statics)
        key = _register(kinds, [*kwargs], _autocast_type(values))
    if key is None:
        return _call_outside_graph(jitted, instance, args, kwargs, out, stream)
    text, returns_tuple = getattr(_programs, key)
    tensors, numbers = _sorted(values)
    results = RUN(text, tensors, numbers or None)
    if out is not None:
        outs = out if isinstance(out, (tuple, list)) else (out,)
        if _layouts(outs) != _layouts(results):
            return _call_outside_graph(jitted, instance, args, kwargs, out, stream)
        results = [each.copy_(result) for each, result in zip(outs, results, strict=True)]
    return tuple(results) if returns_tuple else results[0]


def takes(values: Sequence[Any]) -> bool:
    """Whether the op does: there are arrays, and all are PyTorch's."""
    return {_kind(value) for value in values if is_array(value)} == {TENSOR}


def call_as_op(
    jitted: Dispatcher, values: Sequence[Any], keywords: tuple[str, ...], outs: Sequence[Any] | None
) -> Any:
    """A call with bound arguments, under a dispatch mode or a transform."""
    if torch.jit.is_tracing():
        raise error_here("torch.jit.trace cannot record a jitted function; use torch.export")
    for name, value in zip(jitted._binder.names(values, keywords), values, strict=True):
        if _kind(value) == STATIC:
            describe(name, value, needs_data=False)  # Its errors name the argument.
    kinds = "".join(map(_kind, values))
    graph = _trace(jitted._function, kinds, [*map(_form, values)], keywords).graph()
    text = _text(jitted, kinds, graph, _autocast_type(values))
    results = call(text, *_sorted(values))
    if outs is not None:
        if _layouts(outs) != _layouts(results):
            raise error_here(f"out= must be {_layouts(results)}, found {_layouts(outs)}")
        results = [each.copy_(result) for each, result in zip(outs, results, strict=True)]
    return tuple(results) if graph.returns_tuple else results[0]


class _Traced(NamedTuple):
    trace: Trace
    graph: Graph
    text: str


def call_in_training(jitted: Dispatcher, values: Sequence[Any], keywords: tuple[str, ...]) -> Any:
    """An eager call with bound arguments, which records a gradient."""
    kinds = "".join([NUMBER if _is_number(value) else _kind(value) for value in values])
    dtype, pairs = _autocast_type(values), zip(values, kinds, strict=True)
    try:
        forms = [(x.dtype, x.ndim) if kind == TENSOR else fingerprint(x) for x, kind in pairs]
        key = (*forms, keywords, dtype)
    except Error:
        key = None  # Never stored: tracing raises the error again, with the argument's name.
    known = jitted._texts.get(key)
    if known is None or known.trace.graph() is not known.graph:
        *_, trace, graph = jitted._trace(values, keywords, None, needs_data=False)
        text = _text(jitted, kinds, graph, dtype)
        known = jitted._texts.put(key, _Traced(trace, graph, text))
    results = call(known.text, *_sorted(values, kinds))
    return tuple(results) if known.graph.returns_tuple else results[0]


def _autocast_type(values: Sequence[Any]) -> Any:
    """PyTorch's type for the products of a call that records a gradient. Dynamo can trace this."""
    for value in values:
        if records_gradient(value):
            device = value.device.type
            is_on = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
            return torch.get_autocast_dtype(device) if is_on else None
    return None


def _is_number(value: object) -> bool:
    """Outside the op, a NumPy scalar keeps its type, and so need not be a constant."""
    return isinstance(value, np.generic) and not isinstance(value, np.bool_)


def _text(jitted: Dispatcher, kinds: str, graph: Graph, autocast: Any) -> str:
    if autocast in (torch.float16, torch.bfloat16):
        graph = with_narrow_operands(graph, dtype_of(autocast).name)
    return text_of(TracedProgram(jitted._name, kinds, graph, _options(jitted)))


def _sorted(values: Sequence[Any], kinds: Sequence[str] = ()) -> tuple[list[Any], list[Any]]:
    """The tensors and the numbers."""
    pairs = list(zip(values, kinds or [_kind(value) for value in values], strict=True))
    return [x for x, kind in pairs if kind == TENSOR], [x for x, kind in pairs if kind == NUMBER]


def _layouts(arrays: Sequence[Any]) -> list[Any]:
    return [(x.dtype, tuple(x.shape), x.device) if _kind(x) == TENSOR else type(x) for x in arrays]


def _parts(value: Any) -> Sequence[Any]:
    return (value.encoding, *value.arrays) if isinstance(value, Weight) else (value,)


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return TENSOR
    # The op would drop the type of a NumPy scalar, and `torch.export` cannot save a list of both
    # ints and floats. So those are constants.
    if isinstance(value, (bool, np.generic)) or (isinstance(value, float) and _is_exporting()):
        return STATIC
    return NUMBER if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else STATIC


def _is_exporting() -> bool:
    # To the Dynamo of PyTorch 2.11, `torch.compiler.is_exporting()` is always true.
    return bool(torch.compiler._is_exporting_flag)


def _form(value: Any) -> Any:
    """All that tracing sees of an argument, as a constant."""
    if _kind(value) == TENSOR:
        return value.dtype, value.ndim
    if _kind(value) == NUMBER:
        return 0 if isinstance(value, (int, torch.SymInt)) else 0.0
    return value


def _trace(
    function: Callable[..., Any], kinds: str, forms: Sequence[Any], keywords: Sequence[str]
) -> Trace:
    def argument(kind: str, form: Any) -> Placeholder | Static:
        if kind == TENSOR:
            return Placeholder(dtype_of(form[0]).name, form[1])
        is_constant = kind == STATIC and isinstance(form, (float, np.generic))
        return Static(form) if is_constant else traced_form(classify(form))

    return Trace(function, [*map(argument, kinds, forms)], keywords)


def _options(jitted: Dispatcher) -> dict[str, Any]:
    options = jitted.options
    given = {
        "target": jitted.target,
        "config": options.preset,
        "tune": options.tune,
        "batch_invariant": options.batch_invariant,
        "max_sms": options.max_sms,
    }
    return {name: value for name, value in given.items() if value}


def _is_for_eager_mode(value: object, out: Any) -> bool:
    return isinstance(value, np.ndarray) or (out is not None and records_gradient(value))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside_graph(
    jitted: Bindable,
    instance: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    out: Any,
    stream: Any,
) -> Any:
    """Breaks the graph. A call that is wrong then raises the error that it does in eager mode."""
    return jitted._bound_to(instance)(*args, out=out, stream=stream, **kwargs)


class _Programs(ModuleType):
    """Each attribute is a function's program as it is now, and whether that returns a tuple.

    Dynamo reads a module's attribute again before every run, and compiles anew if it has changed.
    So a change to a closure variable or a global takes effect, as it does in eager mode.
    """

    def __init__(self) -> None:
        super().__init__("gemmc_programs")
        self.readers: dict[str, Callable[[], tuple[str, bool]]] = {}

    def __getattr__(self, key: str) -> tuple[str, bool]:
        if key not in self.readers:
            raise AttributeError(key)
        return self.readers[key]()


_programs = _Programs()
# Dynamo compiles on one thread at a time, and a `comptime` function cannot return anything.
_noted: list[Statics | None] = []


def _note_statics(context: Any) -> None:
    _noted[:] = [_read_statics(context)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(kinds: str, keywords: Sequence[str], autocast: Any) -> str | None:
    """The attribute of `_programs` for the call just noted, or None if it cannot be traced now."""
    if (statics := _noted.pop()) is None:
        return None
    jitted = statics.jitted._bound_to(statics.instance)
    try:
        trace = _trace(jitted._function, kinds, statics.forms, keywords)
    except (Error, TypeError, AttributeError, NameError):  # What it misses may await assignment.
        return None
    if trace.dependencies.may_include(statics.assigned):
        return None
    latest: tuple[Graph, str] | None = None

    def read() -> tuple[str, bool]:
        nonlocal latest
        graph = trace.graph()
        if latest is None or latest[0] is not graph:
            latest = graph, _text(jitted, kinds, graph, autocast)
        return latest[1], graph.returns_tuple

    key = f"program{len(_programs.readers)}"
    _programs.readers[key] = read
    return key


class Statics(NamedTuple):
    jitted: Any
    instance: Any
    forms: list[Any]
    assigned: set[str | None]
    """The names that await an assignment. None stands for a change to a container."""


def _read_statics(context: Any) -> Statics | None:
    """Takes those locals of a `comptime` context out of Dynamo. None if one is no constant.

    Dynamo's own constants would not do. It takes two closures of one code for the same, and it
    holds back what the compiled code has assigned so far, which a trace of the real objects would
    miss.
    """
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    seen: dict[int, Any] = {}

    def local(name: str) -> Any:
        return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()

    def guard(variable: Any) -> None:
        variable = variable.realize()
        if type(variable) is variables.UserFunctionVariable and variable.source:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        elif isinstance(variable, variables.CellVariable):  # Of a function made in compiled code.
            variables.VariableTracker.visit(guard, effects.load_cell(variable), seen)

    def real(variable: Any) -> Any:
        variable = variable.realize()
        is_object = isinstance(variable, variables.UserDefinedObjectVariable) and variable.source
        if is_object and variable.python_type() is not Encoding:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            return variable.value
        variables.VariableTracker.visit(guard, variable, seen)
        return variable.as_python_constant()

    assigned: set[str | None] = set()
    for variable in effects._get_modified_vars():
        if not isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew)):
            assigned.update(effects.store_attr_mutations.get(variable) or [None])
    try:
        forms = [*map(real, local("forms").items)]
        return Statics(real(local("jitted")), real(local("instance")), forms, assigned)
    except NotImplementedError:
        return None
