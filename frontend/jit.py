"""`gemmc.jit`: a Python function that compiles itself for the arrays that it is called with."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

from gemmc.dialect.config import Config, parse_preset
from gemmc.dialect.targets import DEFAULT_TARGET, find_target
from gemmc.frontend.arguments import Argument, Binder, describe, fingerprint, with_views
from gemmc.frontend.errors import error_here, unsupported
from gemmc.frontend.graph import Graph, is_recording
from gemmc.frontend.kernels import Job, Kernels, Options
from gemmc.frontend.resizing import with_rows
from gemmc.frontend.rows import distinct_row_counts
from gemmc.frontend.specialization import Specialization, specialize
from gemmc.frontend.staging import Launcher, kernel_arguments, require_direct
from gemmc.frontend.tracer import as_number
from gemmc.frontend.tracing import Trace, traced_form
from gemmc.frontend.tuning import Example, Tuner
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.bounded_cache import BoundedCache
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.errors import Error

_MAX_TRACES = 256
_MAX_WARM_CALLS = 4096


class _Call(NamedTuple):
    """A call, traced."""

    names: tuple[str, ...]
    values: Sequence[Any]
    arguments: list[Argument]
    outs: list[ArrayView] | None
    trace: Trace
    graph: Graph

    @property
    def views(self) -> list[ArrayView]:
        return [view for view in self.arguments if isinstance(view, ArrayView)]


class _WarmCall(NamedTuple):
    trace: Trace
    graph: Graph
    launcher: Launcher


class Jitted:
    """Takes the function's arguments, and `out=` and `stream=`."""

    def __init__(self, function: Callable[..., Any], target: str | None, options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = str(getattr(function, "__name__", "kernel"))
        self._binder = Binder(function, self._name)
        self._target = target
        self._kernels = Kernels(options)
        self._tuner = Tuner(self._kernels)
        self._traces: BoundedCache[Trace] = BoundedCache(_MAX_TRACES)
        self._warm: BoundedCache[_WarmCall] = BoundedCache(_MAX_WARM_CALLS)

    def __repr__(self) -> str:
        return f"<gemmc.jit function {self._name}>"

    def __reduce__(self) -> str:
        """As for a plain function: a copy is the same object, and a pickle holds only its name."""
        return str(getattr(self, "__qualname__", self._name))

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        if is_recording():
            if out is not None or stream is not None:
                raise error_here("out= and stream= belong to the outermost jitted call")
            return self._function(*args, **kwargs)
        values, keywords = self._binder.bind(args, kwargs)
        outs = _listed(out)
        try:
            seen, out_views = with_views(values), None if outs is None else with_views(outs)
            key = _warm_key(seen, keywords, out_views)
        except Error:
            key = None  # Never stored: tracing raises the error again, with the argument's name.
        warm = self._warm.get(key)
        if warm is None or warm.trace.graph() is not warm.graph:
            warm = self._warm.put(key, self._prepare(self._trace(values, keywords, outs), stream))
        result = warm.launcher(seen, out_views, stream)
        return (result,) if warm.graph.returns_tuple and type(result) is not tuple else result

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same function, evaluated by NumPy."""
        from gemmc.frontend.reference import evaluate_reference

        values, keywords = self._binder.bind(args, kwargs)
        call = self._trace(values, keywords, None)
        results = evaluate_reference(self._specialize(call), values)
        return tuple(results) if call.graph.returns_tuple else results[0]

    def compile(
        self, /, *args: Any, target: str | None = None, out: Any = None, **kwargs: Any
    ) -> Kernel:
        """The kernel for arguments like these, tuned for their sizes. It reads no data."""
        call = self._trace(*self._binder.bind(args, kwargs), _listed(out), needs_data=False)
        specialization = self._specialize(call)
        require_direct(specialization.binding)
        return self._kernel_for(call, specialization, target, None)

    def specialize(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Specialization:
        """For tools: the problem that these arguments make, which `Kernels` can compile."""
        call = self._trace(*self._binder.bind(args, kwargs), _listed(out), needs_data=False)
        return self._specialize(call)

    def precompile(
        self,
        /,
        *args: Any,
        m: Iterable[int] | None = None,
        target: str | None = None,
        out: Any = None,
        **kwargs: Any,
    ) -> None:
        """Fills the cache for arguments like these with each number of rows in `m`, in parallel."""
        call = self._trace(*self._binder.bind(args, kwargs), _listed(out), needs_data=False)
        example = self._specialize(call)

        def resized(rows: int) -> _Call:
            arguments, outs = with_rows(rows, example.binding, call.arguments, call.outs)
            return call._replace(arguments=arguments, outs=outs)

        counts = None if m is None else distinct_row_counts(_row_counts(m), example.binding)
        chosen = self._target_for(call, target)
        jobs = []
        for each in [call] if counts is None else map(resized, counts):
            specialization = self._specialize(each)
            config = self._config_for(each, specialization, chosen, None)
            jobs.append(Job(specialization.problem, chosen, config))
        for failure in self._kernels.compile_all(jobs).values():
            raise failure

    def grouped(self, problems: object) -> None:
        raise unsupported(".grouped, for unrelated problems in one launch,")

    def _trace(
        self,
        values: Sequence[Any],
        keywords: tuple[str, ...],
        outs: Sequence[Any] | None,
        needs_data: bool = True,
    ) -> _Call:
        names = self._binder.names(values, keywords)
        arguments = [
            describe(name, value, needs_data) for name, value in zip(names, values, strict=True)
        ]
        views = None if outs is None else [_describe_out(out, needs_data) for out in outs]
        forms = tuple(map(traced_form, arguments))
        key = forms, keywords
        trace = self._traces.get(key) or self._traces.put(key, Trace(self._function, *key))
        return _Call(names, values, arguments, views, trace, trace.graph())

    def _specialize(self, call: _Call) -> Specialization:
        return specialize(self._name, call.graph, call.names, call.arguments, call.outs)

    def _prepare(self, call: _Call, stream: Any) -> _WarmCall:
        specialization = self._specialize(call)
        kernel = self._kernel_for(call, specialization, None, stream)
        return _WarmCall(call.trace, call.graph, Launcher(kernel, specialization.binding))

    def _kernel_for(
        self, call: _Call, specialization: Specialization, target: str | None, stream: Any
    ) -> Kernel:
        target = self._target_for(call, target)
        config = self._config_for(call, specialization, target, stream)
        return self._kernels.get(specialization, target, config)

    def _config_for(
        self, call: _Call, specialization: Specialization, target: str, stream: Any
    ) -> Config:
        pairs = zip(call.arguments, call.values, strict=True)
        seen = [view if isinstance(view, ArrayView) else value for view, value in pairs]
        example = Example(
            call.views,
            None if stream is None else stream_handle(stream),
            functools.partial(kernel_arguments, specialization.binding, seen, call.outs),
        )
        return self._tuner.config(specialization, target, example)

    def _target_for(self, call: _Call, target: str | None) -> str:
        if target is not None:
            return find_target(target).name
        return self._target or device_for(call.views).target or DEFAULT_TARGET


def _listed(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, (tuple, list)) else (out,)


def _warm_key(values: Sequence[Any], keywords: tuple[str, ...], outs: Sequence[Any] | None) -> Any:
    results = None if outs is None else tuple(map(fingerprint, outs))
    # The device decides the target of host arrays.
    return tuple(map(fingerprint, values)), keywords, results, os.environ.get("GEMMC_DEVICE")


def _describe_out(out: object, needs_data: bool) -> ArrayView:
    view = describe("out", out, needs_data)
    if not isinstance(view, ArrayView):
        raise error_here(f"out= takes an array or a tuple of arrays, found {type(out).__name__}")
    return view


def _row_counts(m: object) -> list[int]:
    counts = [as_number(rows) for rows in (m if isinstance(m, Iterable) else [m])]
    valid = [rows for rows in counts if type(rows) is int and rows >= 0]
    if len(valid) != len(counts):
        raise error_here(f"m= takes numbers of rows, such as range(1, 257), found {m!r}")
    return valid


@overload
def jit(
    f: Callable[..., Any],
    *,
    target: str | None = None,
    config: Mapping[str, Any] | None = None,
    tune: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Jitted: ...


@overload
def jit(
    *,
    target: str | None = None,
    config: Mapping[str, Any] | None = None,
    tune: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    f: Callable[..., Any] | None = None,
    *,
    target: str | None = None,
    config: Mapping[str, Any] | None = None,
    tune: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Makes one kernel of a function that holds a matrix product and elementwise work after it.

    `target` defaults to the arrays' GPU, else sm_90a. `config` presets any of the compiler's
    choices, and `tune` measures the rest. `batch_invariant` keeps each row's sum in one order
    whatever the number of rows. `max_sms` keeps a persistent kernel off the other SMs.
    """
    for option, value in (("tune", tune), ("batch_invariant", batch_invariant)):
        if not isinstance(value, bool):
            raise error_here(f"{option} is True or False, found {value!r}")
    if tune and batch_invariant:
        raise error_here(
            "tune=True picks a config for each range of rows, and batch_invariant=True needs one "
            "for all; drop one of them, or preset a tuned config with config="
        )
    if max_sms is not None and (type(max_sms) is not int or max_sms < 1):
        raise error_here(f"max_sms is a positive integer or None, found {max_sms!r}")
    try:
        name = None if target is None else find_target(target).name
        options = Options(parse_preset(config), batch_invariant, max_sms, tune)
    except Error as error:
        raise error_here(str(error)) from None
    decorate = functools.partial(Jitted, target=name, options=options)
    return decorate if f is None else decorate(f)
