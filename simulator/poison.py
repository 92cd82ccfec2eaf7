"""Follows values read from uninitialised memory, to see whether they reach a result.

A value's poison has one integer for each lane and byte: 0, or the PTX line of the offending read.
A warp keeps poison only for the registers that have some, so a clean kernel pays nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .errors import Fault, first_offender
from .lanes import ALL, WARP_SIZE, Array, Lanes, flags, select
from .machine import Warp
from .tcgen05.tensor_memory import IN_TENSOR_MEMORY


class Register(NamedTuple):
    number: int
    size: int

    @staticmethod
    def absent(size: int) -> "Register":
        """Stands for an immediate, which is never poisoned."""
        return Register(-1, size)


Flow = Callable[[Warp, list[Array]], Array]
"""From the poison of an instruction's inputs to that of its outputs, laid side by side.

A result with one column poisons every output byte alike.
"""


def any_input(warp: Warp, inputs: list[Array]) -> Array:
    """Each output byte depends on all the inputs of its lane."""
    if not inputs:
        return np.zeros((WARP_SIZE, 1), np.int32)
    return worst(np.hstack(inputs))


def same_bytes(warp: Warp, inputs: list[Array]) -> Array:
    """Each output byte depends on that byte of each input."""
    result: Array = np.max(inputs, axis=0)
    return result


def same_halves(warp: Warp, inputs: list[Array]) -> Array:
    """Each half depends on that half of each input."""
    halves = same_bytes(warp, inputs).reshape(WARP_SIZE, 2, -1)
    result: Array = halves.max(axis=2).repeat(halves.shape[2], axis=1)
    return result


def side_by_side(warp: Warp, inputs: list[Array]) -> Array:
    return np.hstack(inputs)


def worst(poison: Array) -> Array:
    result: Array = poison.max(axis=1, keepdims=True)
    return result


def of(warp: Warp, register: Register) -> Array:
    found = warp.poison.get(register.number)
    return np.zeros((WARP_SIZE, register.size), np.int32) if found is None else found


def assign(warp: Warp, lanes: Lanes, register: Register, poison: Array) -> None:
    if poison.shape[1] != register.size:
        poison = worst(poison).repeat(register.size, axis=1)
    if lanes != ALL:
        poison = np.where(flags(lanes)[:, None], poison, of(warp, register))
    if poison.any():
        warp.poison[register.number] = poison
    else:
        warp.poison.pop(register.number, None)


def propagate(
    warp: Warp, lanes: Lanes, flow: Flow, inputs: Sequence[Register], outputs: Sequence[Register]
) -> None:
    poison = flow(warp, [of(warp, register) for register in inputs])
    start = 0
    for register in outputs:
        part = poison if poison.shape[1] == 1 else poison[:, start : start + register.size]
        assign(warp, lanes, register, part)
        start += register.size


def refuse(poison: Array | None, use: str) -> None:
    if poison is not None and poison.any():
        at = first_offender(poison)
        is_tensor, line = divmod(int(poison[at].max()), IN_TENSOR_MEMORY)
        memory = "tensor" if is_tensor else "shared"
        raise Fault(f"uninitialised {memory} memory, read at line {line}, {use}", at)


def refuse_in_control(warp: Warp, lanes: Lanes, registers: Sequence[Register]) -> None:
    for register in registers:
        if register.number in warp.poison:
            refuse(select(of(warp, register), lanes), "decides an address or a branch")
