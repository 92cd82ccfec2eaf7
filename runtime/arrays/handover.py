"""Orders a kernel among the work of its arrays' libraries, and gives it their kind of results.

PyTorch and CuPy have a current stream, and a kernel on it needs nothing more. This is for calls
that mix libraries, and for the libraries that only DLPack reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gemmc.runtime.arrays.dlpack_arrays import DLPackArray, DLPackArrays
from gemmc.runtime.arrays.events import Event
from gemmc.runtime.views import ArrayView

# Launches on the views that it is given, and returns the results that it allocated.
Run = Callable[[Sequence[ArrayView]], list[Any]]


def run_in_order(run: Run, views: Sequence[ArrayView], stream: int | None) -> list[Any]:
    """The kernel runs on `stream`, or else on the current one of the first array's library."""
    lead, device = views[0].library, views[0].device
    libraries = {view.library for view in views}
    foreign = [library for library in libraries if isinstance(library, DLPackArrays)]
    if not foreign and (len(libraries) == 1 or device is None or stream is not None):
        return run(views)

    own = lead.current_stream(device) if stream is None and device is not None else stream or 0
    held: list[object] = []
    views = [_borrowed(view, own, held) for view in views]
    if device is None:
        return _adopted(run(views), None)

    # Whoever passes stream= orders it among the current streams, as in those libraries.
    known = () if stream is not None else libraries.difference(foreign)
    others = {library.current_stream(device) for library in known} - {own}
    for other in others:
        Event(device, other).precede(own)
    results = run(views)
    done = Event(device, own)
    for other in others:
        done.precede(other)
    if stream is None and any(library.is_mutable for library in foreign):
        # Such a library might overwrite an input, or read an out=, on a stream that we do not know.
        done.wait()
    elif held:
        done.hold(held)
    return _adopted(results, done)


def _borrowed(view: ArrayView, stream: int, held: list[object]) -> ArrayView:
    """A view that is ready on `stream`. Its capsule, and all memory taken for it, go in `held`."""
    if not isinstance(view.library, DLPackArrays):
        return view
    imported = view.library.take(view.owner, stream)
    held.append(imported)
    return view._replace(address=imported.view.address, library=view.library.collecting(held))


def _adopted(results: list[Any], ready: Event | None) -> list[Any]:
    return [each.adopted(ready) if isinstance(each, DLPackArray) else each for each in results]
