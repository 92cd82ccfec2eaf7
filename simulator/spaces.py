"""Loads and stores in every state space, and the generic addresses that lead to them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from . import poison
from .decoder import Decoder
from .errors import Fault, check_alignment, first_offender
from .lanes import Array
from .machine import Cta, Warp
from .memory import PARAMETERS_ADDRESS
from .parser import Operand
from .shared import RANK_SHIFT, Loaded

_PARAMETER_SPACES = ("param", "param::entry", "param::func")

# Where each space starts among generic addresses. Parameters and constants are in buffers.
_WINDOW_BITS = 60
WINDOWS = {
    **dict.fromkeys(("global", "const"), 0),
    **dict.fromkeys(_PARAMETER_SPACES, PARAMETERS_ADDRESS),
    **dict.fromkeys(("shared", "shared::cta", "shared::cluster"), 1 << _WINDOW_BITS),
    "local": 2 << _WINDOW_BITS,
}
SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")

_OFFSET_MASK = (1 << RANK_SHIFT) - 1
_SHARED_MASK = (1 << 32) - 1


def map_to_rank(addresses: Array, ranks: Array) -> Array:
    result: Array = addresses & ~(_SHARED_MASK ^ _OFFSET_MASK) | ranks << RANK_SHIFT
    return result


def locate_shared(warp: Warp, address: int, space: str | None) -> tuple[Cta, int]:
    """The CTA that a shared address names, and the address within it."""
    if space is None and address >> _WINDOW_BITS != 1:
        raise Fault(f"generic address {address:#x} is not in shared memory")
    rank = (address & _SHARED_MASK) >> RANK_SHIFT
    if rank == warp.cta.rank:
        return warp.cta, address & _OFFSET_MASK
    if space not in (None, "shared::cluster"):
        raise Fault(f"out of bounds: {address:#x} is not in this CTA's shared memory")
    return warp.cta.cluster.cta(rank), address & _OFFSET_MASK


def own_shared(warp: Warp, addresses: Array, space: str | None) -> Array:
    """Addresses in the executing CTA's shared memory. Others come out out of bounds."""
    own: Array = addresses - warp.cta.shared_base
    return own & _SHARED_MASK if space else own - WINDOWS["shared"]


def space_of(decoder: Decoder, operand: Operand) -> str | None:
    """Takes the state space. A variable knows its own: a call's `.param` is local, for one."""
    space = decoder.take(*WINDOWS)
    variable = decoder.variable(decoder.brackets(operand).base)
    return variable.space if variable else space


class Space(NamedTuple):
    """Both functions take the warp, its accessing lanes by index, and their addresses."""

    load: Callable[[Warp, Array, Array, int, int], Loaded]
    store: Callable[[Warp, Array, Array, Array, Array | None], None]


def _load_global(warp: Warp, lanes: Array, addresses: Array, size: int, line: int) -> Loaded:
    return warp.global_memory().load(addresses, size), warp.memory.load_poison(addresses, size)


def _store_global(
    warp: Warp, lanes: Array, addresses: Array, data: Array, taint: Array | None
) -> None:
    warp.global_memory().store(addresses, data)
    if not warp.memory.store_poison(addresses, data.shape[1], taint):
        poison.refuse(taint, "reaches global memory")


def _load_shared(warp: Warp, lanes: Array, addresses: Array, size: int, line: int) -> Loaded:
    return warp.cta.shared.load(own_shared(warp, addresses, "shared"), size, line, warp.clock)


def _store_shared(
    warp: Warp, lanes: Array, addresses: Array, data: Array, taint: Array | None
) -> None:
    warp.cta.shared.store(own_shared(warp, addresses, "shared"), data, taint, warp.clock)


def _local_bytes(warp: Warp, lanes: Array, addresses: Array, size: int) -> tuple[Array, Array]:
    room = warp.local.shape[1]
    outside = (addresses < 0) | (addresses > room - size)
    if outside.any():
        at = first_offender(outside)
        raise Fault(f"out of bounds: offset {addresses[at]} of {room} bytes of local memory", at)
    check_alignment(addresses, size, "local")
    return lanes[:, None], addresses[:, None] + np.arange(size)


def _load_local(warp: Warp, lanes: Array, addresses: Array, size: int, line: int) -> Loaded:
    where = _local_bytes(warp, lanes, addresses, size)
    taint = warp.local_poison[where]
    return warp.local[where], taint if taint.any() else None


def _store_local(
    warp: Warp, lanes: Array, addresses: Array, data: Array, taint: Array | None
) -> None:
    where = _local_bytes(warp, lanes, addresses, data.shape[1])
    warp.local[where] = data
    warp.local_poison[where] = 0 if taint is None else taint


def _shared_of(cta: Cta) -> Space:
    load, store = cta.shared.load, cta.shared.store
    return Space(
        lambda warp, lanes, at, size, line: load(at & _OFFSET_MASK, size, line, warp.clock),
        lambda warp, lanes, at, data, taint: store(at & _OFFSET_MASK, data, taint, warp.clock),
    )


def _split(warp: Warp, addresses: Array) -> Iterator[tuple[Space, Array, Array]]:
    """Groups generic addresses by where they lead: the space, the positions, the addresses."""
    windows = addresses >> _WINDOW_BITS
    keys = np.where(windows == 1, addresses >> RANK_SHIFT, windows)
    for key in set(keys.tolist()):
        which = np.flatnonzero(keys == key)
        some = addresses[which]
        if windows[which[0]] == 1:
            yield _shared_of(locate_shared(warp, int(some[0]), None)[0]), which, some
        elif key == 2:
            yield _LOCAL, which, some - WINDOWS["local"]
        else:
            yield _GLOBAL, which, some


def _generic(base: int) -> Space:
    """Generic addresses, less `base`."""

    def load(warp: Warp, lanes: Array, addresses: Array, size: int, line: int) -> Loaded:
        data = np.empty((len(lanes), size), np.uint8)
        taint = np.zeros((len(lanes), size), np.int32)
        for space, which, some in _split(warp, addresses + base):
            data[which], found = space.load(warp, lanes[which], some, size, line)
            taint[which] = 0 if found is None else found
        return data, taint if taint.any() else None

    def store(warp: Warp, lanes: Array, addresses: Array, data: Array, taint: Array | None) -> None:
        for space, which, some in _split(warp, addresses + base):
            part = None if taint is None else taint[which]
            space.store(warp, lanes[which], some, data[which], part)

    return Space(load, store)


_GLOBAL = Space(_load_global, _store_global)
_PARAMETERS = Space(
    lambda warp, lanes, at, size, line: (warp.memory.load(at + PARAMETERS_ADDRESS, size), None),
    lambda warp, lanes, at, data, taint: warp.memory.store(at + PARAMETERS_ADDRESS, data),
)
_LOCAL = Space(_load_local, _store_local)
SPACES: dict[str | None, Space] = {
    **dict.fromkeys(("global", "const"), _GLOBAL),
    **dict.fromkeys(_PARAMETER_SPACES, _PARAMETERS),
    **dict.fromkeys(("shared", "shared::cta"), Space(_load_shared, _store_shared)),
    "shared::cluster": _generic(WINDOWS["shared"]),
    "local": _LOCAL,
    None: _generic(0),
}
