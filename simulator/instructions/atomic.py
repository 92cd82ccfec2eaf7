"""atom and red. Lanes take their turns in order."""

from collections.abc import Callable

import numpy as np

from .. import poison
from ..decoder import Decoder, handles
from ..errors import Fault
from ..floats import FORMATS
from ..lanes import WARP_SIZE, Array, Lanes, indices
from ..machine import Run, Warp
from ..operands import Vector
from ..spaces import SPACES, space_of
from ..symbols import TYPES
from .floating import float_values
from .warp import REDUCTIONS


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_OPERATIONS: dict[str, Callable[..., Array]] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": _compare_and_swap,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _operation(decoder: Decoder, type_: str, space: str | None) -> Callable[..., Array]:
    operation = _OPERATIONS[decoder.require(*_OPERATIONS)]
    format_ = FORMATS.get(type_.removesuffix("x2"))
    if format_ is None:
        return operation
    decoder.ignore("noftz")
    flush = type_ == "f32" and space in ("global", None)  # As the ISA has it.
    values = float_values(type_, flush)

    def apply(*carried: Array) -> Array:
        result = operation(*map(values, carried))
        return format_.encode(format_.flush(result) if flush else result)

    return apply


@handles("atom", "red")
def atomic(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore_ordering()
    decoder.ignore_cache_hints()
    decoder.ignore("v2", "v4", "v8")
    type_ = decoder.require(*TYPES)
    operands = list(decoder.operands)
    result = Vector(decoder, operands.pop(0), type_) if opcode == "atom" else None
    name = space_of(decoder, operands[0])
    space, address = SPACES[name], decoder.address(operands[0])
    sources = [Vector(decoder, operand, type_) for operand in operands[1:]]
    operation = _operation(decoder, type_, name)
    dtype, size, line = TYPES[type_], sources[0].size, decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        addresses, active = address(warp, lanes), indices(lanes)
        arguments = []
        for source in sources:
            data, taint = source.read(warp)
            poison.refuse(None if taint is None else taint[active], "reaches an atomic")
            arguments.append(data)
        previous = np.zeros((WARP_SIZE, size), np.uint8)
        for turn in _turns(addresses):
            some, at = active[turn], addresses[turn]
            try:
                old, taint = space.load(warp, some, at, size, line)
                poison.refuse(taint, "reaches an atomic")
            except Fault as fault:
                raise Fault(str(fault), int(turn[fault.position])) from None
            new = operation(old.view(dtype), *(data[some].view(dtype) for data in arguments))
            space.store(warp, some, at, new.view(np.uint8), None)
            previous[some] = old
        if result:
            result.write(warp, lanes, previous, None)

    return run


def _turns(addresses: Array) -> list[Array]:
    """Splits positions into groups within which no address repeats."""
    earlier = np.tril(addresses[:, None] == addresses, -1).sum(axis=1)
    return [np.flatnonzero(earlier == turn) for turn in range(earlier.max() + 1)]
