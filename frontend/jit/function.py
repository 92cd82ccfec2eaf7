"""`gemmc.jit`: a Python function that compiles itself for the arrays that it is called with."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, cast, overload

from gemmc.dialect.hardware.targets import DEFAULT_TARGET, find_target
from gemmc.dialect.plan.config import Config, parse_preset
from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.array_copies import Caller, kernel_arguments, require_direct
from gemmc.frontend.jit.calls import Binder, Call, describe_out, listed, spelled, warm_key
from gemmc.frontend.jit.kernels import Kernels, Options
from gemmc.frontend.jit.m_buckets import distinct_row_counts, family_of, row_counts
from gemmc.frontend.jit.methods import Methods
from gemmc.frontend.jit.problem_lists import Grouper
from gemmc.frontend.jit.resizing import with_rows
from gemmc.frontend.jit.tuning import Example, Tuner
from gemmc.frontend.specialize.specialization import Specialization, specialize
from gemmc.frontend.tracing.arguments import describe, with_views
from gemmc.frontend.tracing.graph import Graph, is_recording
from gemmc.frontend.tracing.trace import Trace, traced_form
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.call.fast_path import Shortcuts
from gemmc.runtime.call.fast_path_codegen import Family
from gemmc.runtime.call.problem_lists import for_each_problem, listed_problems
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.errors import Error
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.eager import eager, is_intercepted

_MAX_TRACES = 256
_MAX_WARM_CALLS = 4096
_BINDS_TO = {FunctionType: "object", classmethod: "class"}


class _WarmCall(NamedTuple):
    trace: Trace
    graph: Graph
    caller: Caller
    family: Family


def _forwarded(name: str) -> property:
    """An attribute of the function, whose own name a decorator has taken."""
    return property(
        lambda self: getattr(self._function, name),
        lambda self, value: setattr(self._function, name, value),
    )


class Jitted:
    """Takes the function's arguments, and `out=` and `stream=`.

    `target` and `options` are what `jit` was given, for tools to read.
    """

    __defaults__ = _forwarded("__defaults__")
    __kwdefaults__ = _forwarded("__kwdefaults__")

    @eager
    def __init__(
        self,
        function: Any,
        target: str | None,
        options: Options,
        sibling: Jitted | None = None,
    ) -> None:
        """It shares the kernels of a `sibling`, as the objects that one method is bound to do."""
        is_jitted = isinstance(function, Jitted)
        self._binds_to: str = function._binds_to if is_jitted else _BINDS_TO.get(type(function), "")
        function = function._function if is_jitted else function
        if isinstance(function, (staticmethod, classmethod)):
            function = function.__func__
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._name = str(getattr(function, "__name__", "kernel"))
        self._last_binder = Binder(function, self._name)
        self._methods: Methods[Jitted] = Methods()
        self._class: type | None = None
        self.target = target
        self.options = options
        self._kernels: Kernels = sibling._kernels if sibling else Kernels(options)
        self._tuner: Tuner = sibling._tuner if sibling else Tuner(self._kernels)
        self._grouper = Grouper(self._kernels)
        self._traces: BoundedCache[Trace] = BoundedCache(_MAX_TRACES)
        self._shortcuts = Shortcuts()
        self._warm: BoundedCache[_WarmCall] = BoundedCache(_MAX_WARM_CALLS)

    def __repr__(self) -> str:
        return f"<gemmc.jit function {self._name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A function's copy is itself, and its pickle its name. A method goes with its object."""
        if type(self._function) is MethodType:
            return Jitted, (self._function, self.target, self.options)
        return str(getattr(self, "__qualname__", self._name))

    def __set_name__(self, owner: type, name: str) -> None:
        if self._binds_to == "object":
            self._class = owner

    def __get__(self, instance: object, owner: type | None = None) -> Jitted:
        """In a class it binds as the function would: to the object, to the class or to nothing."""
        if self._binds_to == "class":
            instance = type(instance) if owner is None else owner
        elif instance is None or not self._binds_to:
            return self
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            from gemmc.frontend.torch_backend.jitted import MethodInGraph

            return cast(Jitted, MethodInGraph(self, instance))
        return self._bound_to(instance)

    def _bound_to(self, instance: object) -> Jitted:
        """With None, the function itself."""
        return self if instance is None else self._methods.bound(instance, self._bind)

    def _bind(self, instance: object) -> Jitted:
        return Jitted(MethodType(self._function, instance), self.target, self.options, self)

    @property
    def _binder(self) -> Binder:
        if self._last_binder.declaration.may_have_changed():
            self._last_binder = Binder(self._function, self._name)
        return self._last_binder

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        if self._class and args and isinstance(args[0], self._class):  # As in `Base.f(self, x)`.
            return self.__get__(args[0])(*args[1:], out=out, stream=stream, **kwargs)
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            from gemmc.frontend.torch_backend.jitted import call_in_graph

            return call_in_graph(self, args, kwargs, out, stream)
        if is_recording():
            if out is not None or stream is not None:
                raise error_here("out= and stream= belong to the outermost jitted call")
            return self._function(*args, **kwargs)
        outs = None if out is None else listed(out)
        if not kwargs:
            # Most calls spell their arguments as binding would, so they need not wait for it.
            for shortcut in self._shortcuts.recent:
                if (results := shortcut(args, outs, stream)) is not None:
                    return results
        values, keywords = self._binder.bind(args, kwargs)
        bound = spelled(values, keywords)
        if bound is not args:
            for shortcut in self._shortcuts.recent:
                if (results := shortcut(bound, outs, stream)) is not None:
                    return results
        if stream is None and is_intercepted():
            from gemmc.frontend.torch_backend.jitted import call_as_op, takes

            if takes(values):
                return call_as_op(self, values, keywords, outs)
        return self._call_in_general(values, keywords, outs, stream)

    def _call_in_general(
        self,
        values: Sequence[Any],
        keywords: tuple[str, ...],
        outs: Sequence[Any] | None,
        stream: Any,
    ) -> Any:
        try:
            seen, out_views = with_views(values), None if outs is None else with_views(outs)
            key = warm_key(seen, keywords, out_views)
        except Error:
            key = None  # Never stored: tracing raises the error again, with the argument's name.
        warm = self._warm.get(key)
        if warm is None or warm.trace.graph() is not warm.graph:
            warm = self._warm.put(key, self._prepare(self._trace(values, keywords, outs), stream))
        result = warm.caller(seen, out_views, stream)
        if lesson := warm.caller.lesson(spelled(values, keywords), outs):
            self._shortcuts.learn(lesson, warm.family)
        return (result,) if warm.graph.returns_tuple and type(result) is not tuple else result

    @eager
    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same function, evaluated by NumPy."""
        from gemmc.frontend.jit.reference import evaluate_reference

        values, keywords = self._binder.bind(args, kwargs)
        call = self._trace(values, keywords, None)
        results = evaluate_reference(self._specialize(call), values)
        return tuple(results) if call.graph.returns_tuple else results[0]

    @eager
    def compile(
        self, /, *args: Any, target: str | None = None, out: Any = None, **kwargs: Any
    ) -> Kernel:
        """The kernel for arguments like these, tuned for their sizes. It reads no data."""
        call = self._trace(*self._binder.bind(args, kwargs), listed(out), needs_data=False)
        specialization = self._specialize(call)
        require_direct(specialization.binding)
        return self._kernel_for(call, specialization, target, None)

    def specialize(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Specialization:
        """For tools: the problem that these arguments make, which `Kernels` can compile."""
        call = self._trace(*self._binder.bind(args, kwargs), listed(out), needs_data=False)
        return self._specialize(call)

    @eager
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
        call = self._trace(*self._binder.bind(args, kwargs), listed(out), needs_data=False)
        example = self._specialize(call)

        def resized(rows: int) -> Call:
            arguments, outs = with_rows(rows, example.binding, call.arguments, call.outs)
            return call._replace(arguments=arguments, outs=outs)

        counts = None if m is None else distinct_row_counts(row_counts(m), example.binding)
        chosen = self._target_for(call, target)
        jobs = []
        for each in [call] if counts is None else map(resized, counts):
            specialization = self._specialize(each)
            config = self._config_for(each, specialization, chosen, None)
            jobs.append(self._kernels.job(specialization, chosen, config))
        for failure in self._kernels.compile_all(jobs).values():
            raise failure

    @eager
    def grouped(self, problems: Sequence[Sequence[Any]], *, stream: Any = None) -> list[Any]:
        """Runs the function on each tuple of arguments, all in one launch."""
        if is_recording():
            raise error_here(".grouped cannot be called inside a jitted function")
        try:
            if not listed_problems(problems):
                return []
        except Error as error:
            raise error_here(str(error)) from None
        if is_intercepted():  # PyTorch's op is one problem.
            return for_each_problem(lambda args: self(*args, stream=stream), problems)
        bound = for_each_problem(lambda args: self._binder.bind(tuple(args), {}), problems)
        if (results := self._grouper.run_warm(bound, stream)) is not None:
            return results
        calls = for_each_problem(lambda each: self._trace(*each, None), bound)
        return self._grouper.run(calls, self._specialize, self._target_for(calls[0], None), stream)

    def _trace(
        self,
        values: Sequence[Any],
        keywords: tuple[str, ...],
        outs: Sequence[Any] | None,
        needs_data: bool = True,
    ) -> Call:
        names = self._binder.names(values, keywords)
        arguments = [
            describe(name, value, needs_data) for name, value in zip(names, values, strict=True)
        ]
        views = None if outs is None else [describe_out(out, needs_data) for out in outs]
        forms = tuple(map(traced_form, arguments))
        key = forms, keywords
        trace = self._traces.get(key) or self._traces.put(key, Trace(self._function, *key))
        return Call(names, values, keywords, arguments, views, trace, trace.graph())

    def _specialize(self, call: Call) -> Specialization:
        return specialize(self._name, call.graph, call.names, call.arguments, call.outs)

    def _prepare(self, call: Call, stream: Any) -> _WarmCall:
        specialization = self._specialize(call)
        kernel = self._kernel_for(call, specialization, None, stream)
        family = family_of(call, specialization)
        return _WarmCall(call.trace, call.graph, Caller(kernel, specialization.binding), family)

    def _kernel_for(
        self, call: Call, specialization: Specialization, target: str | None, stream: Any
    ) -> Kernel:
        target = self._target_for(call, target)
        config = self._config_for(call, specialization, target, stream)
        return self._kernels.get(specialization, target, config)

    def _config_for(
        self, call: Call, specialization: Specialization, target: str, stream: Any
    ) -> Config:
        example = Example(
            call.views,
            None if stream is None else stream_handle(stream),
            functools.partial(kernel_arguments, specialization.binding, call.seen, call.outs),
        )
        return self._tuner.config(specialization, target, example)

    def _target_for(self, call: Call, target: str | None) -> str:
        if target is not None:
            return find_target(target).name
        return self.target or device_for(call.views).target or DEFAULT_TARGET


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
    whatever the number of rows. `max_sms` keeps the product off the other SMs.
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
