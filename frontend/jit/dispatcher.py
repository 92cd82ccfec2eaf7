"""Takes a function's arguments to the kernel for them: traces, specialises, chooses and runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gemmc.dialect.hardware.targets import DEFAULT_TARGET, find_target
from gemmc.dialect.plan.config import Config, parse_preset
from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.array_copies import Caller, kernel_arguments
from gemmc.frontend.jit.calls import Binder, Call, describe_out, listed, spelled, warm_key
from gemmc.frontend.jit.kernels import CompileJob, Kernels, Options, compiles_ahead
from gemmc.frontend.jit.m_buckets import family_of, keeps_kernels, with_rows
from gemmc.frontend.jit.pricing import is_faster
from gemmc.frontend.jit.tuning import Example, Tuner
from gemmc.frontend.specialize.forms import specialize_function
from gemmc.frontend.specialize.free_sizes import freedom_alone
from gemmc.frontend.specialize.sequence import Form, KernelSequence, kernels_of
from gemmc.frontend.tracing.arguments import Static, describe, with_views
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.trace import Placeholder, Trace, traced_form
from gemmc.passes.planning import row_class, sums_over_rows
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.call.fast_path import Family, Serves, Shortcuts
from gemmc.runtime.card import Card
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.errors import Error
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.eager import eager

_MAX_TRACES = 256
_MAX_WARM_CALLS = 4096
_OCTAVES = [2**power for power in range(1, 15)]


class WarmCall(NamedTuple):
    trace: Trace
    graph: Graph
    caller: Caller
    family: Family
    serves: Serves


class Dispatcher:
    """The part of a jitted function that knows no framework, and so can serve a framework's op.

    `target` and `options` are what `jit` was given, for tools to read.
    """

    @eager
    def __init__(
        self,
        function: Callable[..., Any],
        target: str | None,
        options: Options,
        sibling: Dispatcher | None = None,
    ) -> None:
        """Makes one that shares any `sibling`'s kernels, as the bound forms of one method do."""
        self._function: Callable[..., Any] = function
        self._name = str(getattr(function, "__name__", "kernel"))
        self._last_binder = Binder(function, self._name)
        self.target = target
        self.options = options
        self._kernels: Kernels = sibling._kernels if sibling else Kernels(options)
        self._tuner: Tuner = sibling._tuner if sibling else Tuner(self._kernels)
        self._traces: BoundedCache[Trace] = BoundedCache(_MAX_TRACES)
        # For a framework's op, which takes a trace as text.
        self._texts: BoundedCache[Any] = BoundedCache(_MAX_TRACES)
        self._first_rows: BoundedCache[int] = BoundedCache(_MAX_TRACES)
        self._foreseen: BoundedCache[bool] = BoundedCache(_MAX_WARM_CALLS)
        self._shortcuts = Shortcuts()
        self._warm: BoundedCache[WarmCall] = BoundedCache(_MAX_WARM_CALLS)

    @property
    def _binder(self) -> Binder:
        if self._last_binder.declaration.may_have_changed():
            self._last_binder = Binder(self._function, self._name)
        return self._last_binder

    @eager
    def __call__(self, /, *values: Any) -> Any:
        """Calls the function on arguments that need no binding, on the current stream."""
        for shortcut in self._shortcuts.recent:
            if (results := shortcut(values, None, None)) is not None:
                return results
        return self._call_in_general(values, (), None, None)

    @eager
    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same function, evaluated by NumPy."""
        from gemmc.frontend.jit.reference import evaluate_reference

        values, keywords = self._binder.bind(args, kwargs)
        call = self._trace(values, keywords, None)
        results = evaluate_reference(self._specialize(call, False), values)
        return tuple(results) if call.graph.returns_tuple else results[0]

    def specialize(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Form:
        """The fewest problems that these arguments make, which tools can have `Kernels` compile."""
        call = self._trace(*self._binder.bind(args, kwargs), listed(out), needs_data=False)
        return self._specialize(call, False)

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
        if record := warm.caller.call_record(spelled(values, keywords), outs):
            self._shortcuts.learn(record, warm.family, warm.serves)
        return (result,) if warm.graph.returns_tuple and type(result) is not tuple else result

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
        trace = self._traces.get(key) or self._traces.put(key, self._new_trace(*key))
        return Call(names, values, keywords, arguments, views, trace, trace.graph())

    def _new_trace(self, forms: Sequence[Placeholder | Static], keywords: Sequence[str]) -> Trace:
        return Trace(self._function, forms, keywords)

    def _specialize(
        self, call: Call, may_add_kernels: bool = True, target: str | None = None
    ) -> Form:
        """A preset is for the kernel as written, and an invariant one may not change with M."""
        may_add_kernels &= not (self.options.preset or self.options.batch_invariant)

        def compare(fused: Form, apart: Form) -> bool:
            chosen, card = self._target_for(call, target), self._card_for(call, target)
            return is_faster(self._kernels, chosen, card, fused, apart)

        given = call.graph, call.names, call.arguments, call.outs
        return specialize_function(self._name, *given, compare if may_add_kernels else None)

    def _prepare(self, call: Call, stream: Any) -> WarmCall:
        form = self._specialize(call)
        self._foresee_rows(call, form)
        caller = Caller(self._kernel_for(call, form, None, stream), form.binding)
        freedom = form.freedom if isinstance(form, KernelSequence) else freedom_alone(form)
        where = self._target_for(call, None), self._card_for(call, None)
        serves = functools.partial(keeps_kernels, self._kernels, freedom.sizes, *where)
        return WarmCall(call.trace, call.graph, caller, family_of(call, freedom), serves)

    def _kernel_for(self, call: Call, form: Form, target: str | None, stream: Any) -> Kernel:
        configs = self._configs_for(call, form, target, stream)
        if isinstance(form, KernelSequence):
            return self._kernels.link(form, self._target_for(call, target), configs)
        return self._kernels.get(form, self._target_for(call, target), configs[0])

    def _configs_for(self, call: Call, form: Form, target: str | None, stream: Any) -> list[Config]:
        """A config for each of the function's kernels."""
        handle = None if stream is None else stream_handle(stream)
        chosen, card = self._target_for(call, target), self._card_for(call, target)
        configs = []
        for index, specialization in enumerate(kernels_of(form)):
            arguments = functools.partial(kernel_arguments, form, index, call.seen, call.outs)
            example = Example(call.views, handle, arguments)
            configs.append(self._tuner.config(specialization, chosen, card, example))
        return configs

    def _jobs_for(self, call: Call, form: Form, target: str | None) -> list[CompileJob]:
        pairs = zip(kernels_of(form), self._configs_for(call, form, target, None), strict=True)
        chosen = self._target_for(call, target)
        return [
            self._kernels.job(specialization, chosen, config) for specialization, config in pairs
        ]

    def _foresee_rows(self, call: Call, form: Form) -> None:
        """A layer that has met two classes of M on a GPU is likely to meet the others."""
        for specialization in kernels_of(form):
            layer, rows = specialization.layer, row_class(specialization.sizes.m)
            first = self._first_rows.get(layer) or self._first_rows.put(layer, rows)
            if rows != first and not self.options.tune and (card := self._card_for(call, None)):
                target = self._target_for(call, None)
                self._kernels.start_layer(specialization, target, card)
                if not self._foreseen.get((layer, target, card)):
                    self._start_other_rows(call, form, target, card)

    def _start_other_rows(self, call: Call, form: Form, target: str, card: Card) -> None:
        """Compiles those in the background. Cuts and sweeps change with M too, by its octave."""
        if not compiles_ahead():
            return
        kernels = list(kernels_of(form))
        for rows in _OCTAVES:
            with suppress(Error):  # Such as rows that other sizes must follow.
                kernels += kernels_of(self._specialize(with_rows(rows, form.binding, call)))
        for each in kernels:
            self._foreseen.put((each.layer, target, card), True)
            with suppress(Error):  # The call that needs it reports that.
                if each.problem.is_sweep:
                    self._kernels.start(each, target, card)
                elif not sums_over_rows(self._kernels.tuning_key(each, target).workload):
                    self._kernels.start_layer(each, target, card)

    def _card_for(self, call: Call, target: str | None) -> Card | None:
        """The GPU at hand, unless a target was named and nothing ties the code to that GPU."""
        if (target or self.target) and all(view.device is None for view in call.views):
            return None
        device = device_for(call.views)
        return device.card if self._target_for(call, target) in device.targets else None

    def _target_for(self, call: Call, target: str | None) -> str:
        if target is not None:
            return find_target(target).name
        return self.target or device_for(call.views).target or DEFAULT_TARGET


def parse_options(
    target: str | None = None,
    config: Mapping[str, Any] | None = None,
    tune: bool = False,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> tuple[str | None, Options]:
    """Checks what `jit` was given."""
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
        return name, Options(parse_preset(config), batch_invariant, max_sms, tune)
    except Error as error:
        raise error_here(str(error)) from None
