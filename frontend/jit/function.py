"""`gemmc.jit`: a Python function that compiles itself for the arrays that it is called with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar, cast, overload

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.array_copies import require_direct
from gemmc.frontend.jit.calls import Call, listed, spelled
from gemmc.frontend.jit.dispatcher import Dispatcher, parse_options
from gemmc.frontend.jit.explanation import explain
from gemmc.frontend.jit.kernels import Options
from gemmc.frontend.jit.m_buckets import distinct_row_counts, row_counts, with_rows
from gemmc.frontend.jit.problem_lists import Grouper
from gemmc.frontend.specialize.sequence import KernelSequence, kernels_of
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.frontend.tracing.graph import is_recording
from gemmc.runtime import Kernel
from gemmc.runtime.arrays import is_traced_by_jax
from gemmc.runtime.call.problem_lists import for_each_problem, listed_problems
from gemmc.runtime.errors import Error
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.eager import eager, is_intercepted, records_gradient, torch_if_imported

Bound = TypeVar("Bound")

_ATTRIBUTE = "_gemmc_methods"
_MAX_HELD_OBJECTS = 256
_BINDS_TO = {FunctionType: "object", classmethod: "class"}


class _Kept:
    """An attribute that holds an object's bound methods, so that they are freed with it."""

    def __init__(self, instance: object = None) -> None:
        self.instance = instance
        self.methods: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


class Methods(Generic[Bound]):
    """A jitted method's bound forms. Each object has its own, since `self` steers the trace."""

    def __init__(self) -> None:
        # For classes and objects with slots, which take no attribute. Each is held, and so its id.
        self._others: BoundedCache[_Kept] = BoundedCache(_MAX_HELD_OBJECTS)

    def bound(self, instance: object, bind: Callable[[object], Bound]) -> Bound:
        attributes = getattr(instance, "__dict__", None)
        if isinstance(attributes, dict):
            kept = attributes.get(_ATTRIBUTE)
            if kept is None or kept.instance is not instance:  # A copy has its original's.
                kept = attributes[_ATTRIBUTE] = _Kept(instance)
        else:
            kept = self._others.get(id(instance)) or self._others.put(id(instance), _Kept(instance))
        method: Bound | None = kept.methods.get(self)
        if method is None:
            method = kept.methods[self] = bind(instance)
        return method


def _forwarded(name: str) -> property:
    """An attribute of the function, whose own name a decorator has taken."""
    return property(
        lambda self: getattr(self._function, name),
        lambda self, value: setattr(self._function, name, value),
    )


class Jitted(Dispatcher):
    """Takes the function's arguments, and `out=` and `stream=`."""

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
        is_jitted = isinstance(function, Jitted)
        self._binds_to: str = function._binds_to if is_jitted else _BINDS_TO.get(type(function), "")
        function = function._function if is_jitted else function
        if isinstance(function, (staticmethod, classmethod)):
            function = function.__func__
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, target, options, sibling)
        self._methods: Methods[Jitted] = Methods()
        self._class: type | None = None
        self._grouper = Grouper(self._kernels)
        self._torch = torch_if_imported()  # So that each call need not look for it.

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
        """Binds in a class as the function would: to the object, to the class or to nothing."""
        if self._binds_to == "class":
            instance = type(instance) if owner is None else owner
        elif instance is None or not self._binds_to:
            return self
        if (torch := torch_if_imported()) and torch.compiler.is_dynamo_compiling():
            from gemmc.frontend.torch_backend.jitted import MethodInGraph

            return cast(Jitted, MethodInGraph(self, instance))
        return self._bound_to(instance)

    def _bound_to(self, instance: object) -> Jitted:
        """The method of an object, or with None the function itself."""
        return self if instance is None else self._methods.bound(instance, self._bind)

    def _bind(self, instance: object) -> Jitted:
        return Jitted(MethodType(self._function, instance), self.target, self.options, self)

    def __call__(self, /, *args: Any, out: Any = None, stream: Any = None, **kwargs: Any) -> Any:
        if self._class and args and isinstance(args[0], self._class):  # As in `Base.f(self, x)`.
            return self.__get__(args[0])(*args[1:], out=out, stream=stream, **kwargs)
        if (torch := self._torch or torch_if_imported()) and torch.compiler.is_dynamo_compiling():
            from gemmc.frontend.torch_backend.jitted import call_in_graph

            return call_in_graph(self, args, kwargs, out, stream)
        if is_recording():
            if out is not None or stream is not None:
                raise error_here("out= and stream= belong to the outermost jitted call")
            return self._function(*args, **kwargs)
        outs = None if out is None else listed(out)
        shortcuts = self._shortcuts.recent
        if not kwargs:
            # Most calls spell their arguments as binding would, so they need not wait for it.
            for shortcut in shortcuts:
                if (results := shortcut(args, outs, stream)) is not None:
                    return results
        values, keywords = self._binder.bind(args, kwargs)
        bound = spelled(values, keywords)
        if bound is not args:
            for shortcut in shortcuts:
                if (results := shortcut(bound, outs, stream)) is not None:
                    return results
        if is_traced_by_jax(values):
            from gemmc.frontend.jax_backend import call_traced

            return call_traced(self, values, keywords, out, stream)
        if stream is None and is_intercepted():
            from gemmc.frontend.torch_backend.jitted import call_as_op, takes

            if takes(values):
                return call_as_op(self, values, keywords, outs)
        elif out is None and stream is None and records_gradient(*values):
            from gemmc.frontend.torch_backend.jitted import call_in_training, takes

            if takes(values):
                return call_in_training(self, values, keywords)
        return self._call_in_general(values, keywords, outs, stream)

    @eager
    def compile(
        self, /, *args: Any, target: str | None = None, out: Any = None, **kwargs: Any
    ) -> Kernel:
        """The kernel for arguments like these, tuned for their sizes. It reads no data."""
        call = self._trace(*self._binder.bind(args, kwargs), listed(out), needs_data=False)
        # It may meet other sizes, at which a kernel that saves time here costs it or is refused.
        form = self._specialize(call, False)
        require_direct(form.binding)
        return self._kernel_for(call, form, target, None)

    @eager
    def explain(
        self, /, *args: Any, target: str | None = None, out: Any = None, **kwargs: Any
    ) -> None:
        """Prints the kernels and launches for arguments like these, and why the cuts lie there."""
        call = self._trace(*self._binder.bind(args, kwargs), listed(out), needs_data=False)
        form = self._specialize(call, target=target)
        self._kernel_for(call, form, target, None)
        programs = map(self._kernels.program, self._jobs_for(call, form, target), kernels_of(form))
        print(explain(self._name, call.graph, form, [each.variants[0] for each in programs]))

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
        counts = None if m is None else distinct_row_counts(row_counts(m), example.binding)
        calls = [call] if counts is None else [with_rows(m, example.binding, call) for m in counts]
        forms = ((each, self._specialize(each, target=target)) for each in calls)
        jobs = [job for each, form in forms for job in self._jobs_for(each, form, target)]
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
        # A framework's op is one problem.
        if is_intercepted() or is_traced_by_jax(value for args in problems for value in args):
            return for_each_problem(lambda args: self(*args, stream=stream), problems)
        bound = for_each_problem(lambda args: self._binder.bind(tuple(args), {}), problems)
        if (results := self._grouper.run_warm(bound, stream)) is not None:
            return results
        calls = for_each_problem(lambda each: self._trace(*each, None), bound)
        target, card = self._target_for(calls[0], None), self._card_for(calls[0], None)
        return self._grouper.run(calls, self._specialize_one, target, card, stream)

    def _specialize_one(self, call: Call) -> Specialization:
        if isinstance(form := self._specialize(call, False), KernelSequence):
            what = f"is {len(form.kernels)} kernels" if form.kernels[1:] else "takes views"
            raise error_here(
                f"{self._name} {what}, and .grouped runs one kernel on whole arrays; call it on "
                "each problem, or group a function for each kernel"
            )
        return form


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
    """Makes kernels of a function that holds matrix products, and other work around them.

    `target` defaults to the arrays' GPU, else sm_90a. `config` presets any of the compiler's
    choices, and `tune` measures the rest. `batch_invariant` keeps each row's sum in one order
    whatever the number of rows. `max_sms` keeps the product off the other SMs.
    """
    name, options = parse_options(target, config, tune, batch_invariant, max_sms)
    decorate = functools.partial(Jitted, target=name, options=options)
    return decorate if f is None else decorate(f)
