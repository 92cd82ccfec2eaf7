"""From a caller's tensors straight to a `Launcher`, by functions written for kinds of call.

A shortcut that returns None has done nothing. The caller then takes the general way, which serves
every call and words the errors, and hands the shortcuts a record of it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

from gemmc.runtime.arrays import view_of
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.fast_path_codegen import Family, Writer, equality_is_exact
from gemmc.runtime.call.launcher import Launcher
from gemmc.runtime.devices import stream_handle
from gemmc.runtime.format.expressions import FUNCTIONS
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.eager import is_intercepted, may_have_tangents
from gemmc.runtime.views import TensorLibrary

_MAX_SHORTCUTS = 256
_MAX_RECENT = 8
_MAX_LAUNCHERS = 4096


class CallRecord(NamedTuple):
    """A call that the general way has served. `positions` picks the kernel's arguments."""

    checker: Checker
    launcher: Callable[[int], Launcher]
    positions: Sequence[int]
    args: Sequence[Any]
    outs: Sequence[Any] | None


class _Shortcut(NamedTuple):
    call: Callable[..., Any]
    launchers: dict[Hashable, Launcher]


class Shortcuts:
    def __init__(self) -> None:
        self.recent: tuple[Callable[..., Any], ...] = ()
        """To be tried in turn. Each takes `args`, `outs` and `stream`."""
        self._known: BoundedCache[_Shortcut] = BoundedCache(_MAX_SHORTCUTS)

    def learn(self, record: CallRecord, family: Family | None = None) -> Callable[..., Any] | None:
        """The shortcut, if any, that calls which would choose as this one did now take."""
        args, outs = record.args, record.outs
        passed = [*(args[at] for at in record.positions), *(outs or ())]
        tensors = [value for value in passed if hasattr(value, "data_ptr")]
        if not tensors:
            return None
        first = view_of(tensors[0])
        library = cast(TensorLibrary, first.library)
        if first.device is None or not hasattr(library, "plain_types"):
            return None
        if not {*map(type, passed)} <= {int, float, *library.plain_types}:
            return None
        kinds = tuple(getattr(value, "dtype", type(value)) for value in passed)
        constants = (x for at, x in enumerate(args) if at not in record.positions)
        others = tuple((type(x), x if equality_is_exact(x) else id(x)) for x in constants)
        meant = family and family._replace(meaning=id(family.meaning))
        form: Any = record.checker.signature, tuple(record.positions), kinds, others, meant
        shortcut = self._known.get(form) or self._known.put(form, _write(record, library, family))
        if len(shortcut.launchers) >= _MAX_LAUNCHERS:
            shortcut.launchers.clear()
        shortcut.call(args, outs, None, record.launcher(first.device))
        rest = [call for call in self.recent if call is not shortcut.call]
        self.recent = (shortcut.call, *rest[: _MAX_RECENT - 1])
        return shortcut.call


def _write(record: CallRecord, library: TensorLibrary, family: Family | None) -> _Shortcut:
    writer = Writer(record.checker, library, family)
    source = writer.write(record.positions, record.args, record.outs)
    scope: dict[str, Any] = writer.constants | {
        **FUNCTIONS,
        "launchers": {},
        "library": library,
        "tensors": library.plain_types,
        "is_grad_enabled": library.is_grad_enabled,
        "is_intercepted": is_intercepted,
        "may_have_tangents": may_have_tangents,
        "stream_handle": stream_handle,
    }
    exec(compile(source, "<gemmc shortcut>", "exec"), scope)
    return _Shortcut(scope["call"], scope["launchers"])
