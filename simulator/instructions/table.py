"""The table from opcode to handler."""

from collections.abc import Callable

from ..decoder import DecodedInstruction, Decoder
from ..errors import Fault, SimulationError
from ..machine import Run
from ..parser import Instruction
from ..symbols import Names

Handler = Callable[[Decoder, str], Run]
"""Decodes an instruction, given the opcode under which the table found it."""

_HANDLERS: dict[str, list[tuple[tuple[str, ...], Handler]]] = {}


def handles(*opcodes: str, types: tuple[str, ...] = ()) -> Callable[[Handler], Handler]:
    """Registers a handler. With `types`, it gets only instructions that name one of them."""

    def register(handler: Handler) -> Handler:
        for opcode in opcodes:
            _HANDLERS.setdefault(opcode, []).append((types, handler))
        return handler

    return register


def decode(instruction: Instruction, names: Names) -> DecodedInstruction:
    """The longest registered prefix of the dotted name is the opcode; the rest are modifiers."""
    parts = instruction.opcode.split(".")
    for length in range(len(parts), 0, -1):
        opcode = ".".join(parts[:length])
        for types, handler in _HANDLERS.get(opcode, ()):
            if not types or any(part in types for part in parts[length:]):
                decoder = Decoder(instruction, names, parts[length:])
                try:
                    return decoder.finish(handler(decoder, opcode))
                except Fault as fault:
                    raise SimulationError(f"{instruction}: {fault}") from None
                except (IndexError, ValueError) as error:
                    raise SimulationError(f"{instruction}: wrong number of operands") from error
    raise SimulationError(f"{instruction}: unknown instruction {instruction.opcode}")
