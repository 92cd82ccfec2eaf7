"""The table from opcode to handler, and what a handler works with: modifiers and operands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from . import poison
from .errors import Fault, SimulationError
from .lanes import ALL, WARP_SIZE, Array, Lanes, flags, indices, lanes_where, lowest, select
from .machine import Jump, Run, Wait, Warp
from .parser import Address, Instruction, Operand
from .poison import Flow, Register
from .symbols import SPECIAL_REGISTERS, TYPES, DType, Names, Target, Variable, literal, unsigned

Read = Callable[[Warp], Array]
Write = Callable[[Warp, Lanes, Array], None]


@dataclass(slots=True)
class DecodedInstruction:
    """One step of a kernel, with what the scheduler and the checks need to know about it."""

    instruction: Instruction
    run: Run
    guard: Callable[[Warp], Lanes] | None
    members: Callable[[Warp, Lanes], Lanes] | None  # Lanes that must execute it together.
    inputs: list[Register]
    outputs: list[Register]
    controls: list[Register]  # Inputs in which poison is an error.
    flow: Flow
    touched: frozenset[int]  # Registers that no wgmma may be writing.
    is_copy: bool
    is_private: bool  # It changes only its own thread's registers, local memory or path.
    targets: list[int]  # The steps that it may jump to.


class Decoder:
    """A handler takes each modifier that it understands; one left over is an error."""

    def __init__(self, instruction: Instruction, names: Names, modifiers: list[str]) -> None:
        self.instruction = instruction
        self.line = instruction.line
        self.operands = instruction.operands
        self.names = names
        self.modifiers = modifiers
        self.flow: Flow = poison.any_input
        self.members: Callable[[Warp, Lanes], Lanes] | None = None
        self.is_copy = False
        self.forms: list[str] = []  # Those of `Module.forms` that no operand decides.
        # Unless a handler says, an instruction is private if it has a result and joins no lanes.
        self.is_private: bool | None = None
        self.targets: list[int] = []
        self.touched: set[int] = set()
        self._inputs: list[Register] = []
        self._outputs: list[Register] = []
        self._controls: list[Register] = []

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is among `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        modifier = self.take(*choices)
        if modifier is None:
            raise Fault(f"unknown instruction: expected one of .{', .'.join(choices)}")
        return modifier

    def ignore(self, *choices: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def ignore_ordering(self) -> None:
        """Memory is sequentially consistent here, which satisfies every ordering and scope."""
        self.ignore("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc")
        self.ignore("cta", "cluster", "gpu", "sys")

    def ignore_cache_hints(self) -> None:
        if self.take("L2::cache_hint"):
            self.operands = self.operands[:-1]
        self.modifiers = [m for m in self.modifiers if not m.startswith(("L1::", "L2::"))]

    def aligned(self) -> None:
        """The whole warp executes this instruction together."""
        self.ignore("sync", "aligned")
        self.members = whole_warp

    def synchronises(self, mask: Operand) -> None:
        """The lanes in the operand `mask` execute this instruction together."""
        self.ignore("sync")
        read = self.control(mask, "u32")
        self.members = lambda warp, lanes: int(read(warp)[lowest(lanes)])

    def register(self, operand: Operand) -> Register | None:
        found = self.names.find(operand) if isinstance(operand, str) else None
        return found if isinstance(found, Register) else None

    def variable(self, name: str) -> Variable | None:
        found = self.names.find(name)
        return found if isinstance(found, Variable) else None

    def target(self, operand: Operand) -> Target:
        found = self.names.find(self.text(operand))
        if not isinstance(found, Target):
            raise Fault(f"unknown label `{operand}`")
        return found

    def text(self, operand: Operand) -> str:
        if not isinstance(operand, str):
            raise Fault("expected a register, a name or a number as the operand")
        return operand

    def items(self, operand: Operand) -> list[str]:
        """The members of `{a, b}` or `a|b`, or a lone operand."""
        return operand if isinstance(operand, list) else self.text(operand).split("|")

    def brackets(self, operand: Operand) -> Address:
        if not isinstance(operand, Address):
            raise Fault("expected an address in brackets as the operand")
        return operand

    def integer(self, operand: Operand) -> int:
        return int(literal(self.text(operand), TYPES["s64"])[0])

    def source(self, operand: Operand, type_: str) -> Read:
        """Reads a value that flows into the instruction's results."""
        return self._reader(self.text(operand), TYPES[type_], self._inputs)

    def reader(self, operand: Operand, type_: str) -> Read:
        """Reads a value whose poison the handler follows by itself."""
        return self._reader(self.text(operand), TYPES[type_], [])

    def control(self, operand: Operand, type_: str) -> Read:
        """Reads a value that steers the instruction, such as a count or a coordinate."""
        return self._reader(self.text(operand), TYPES[type_], self._controls)

    def uniform(self, operand: Operand, type_: str) -> Callable[[Warp, Lanes], int]:
        """Reads a control value on which the executing lanes must agree."""
        read = self.control(operand, type_)

        def read_uniform(warp: Warp, lanes: Lanes) -> int:
            values = select(read(warp), lanes).tolist()
            if values.count(values[0]) != len(values):
                raise Fault(f"the lanes of a warp disagree on `{operand}`: {sorted(set(values))}")
            return int(values[0])

        return read_uniform

    def scalar(self, operand: Operand, type_: str) -> Callable[[Warp, int], int]:
        """Reads one lane's control value, or its address if the operand is in brackets."""
        base, offset, _ = operand if isinstance(operand, Address) else (operand, 0, None)
        read = self.control(base, type_)
        return lambda warp, lane: int(read(warp)[lane]) + offset

    def address(self, operand: Operand, in_table: bool = False) -> Callable[[Warp, Lanes], Array]:
        """Reads the addresses of the executing lanes. Any value may index a table."""
        read = self.reader if in_table else self.control
        base, offset, _ = self.brackets(operand)
        register = self.register(base)
        if register and register.size == 4:
            narrow = read(base, "u32")
            return lambda warp, lanes: select(narrow(warp), lanes).astype(np.int64) + offset
        wide = read(base, "s64")
        return lambda warp, lanes: select(wide(warp), lanes) + offset

    def destination(self, operand: Operand) -> Write:
        if operand == "_":
            return lambda warp, lanes, value: None
        register = self.register(operand)
        if register is None:
            raise Fault(f"`{operand}` is not a register")
        self._outputs.append(register)
        self.touched.add(register.number)
        return _writer(register)

    def elementwise(self, function: Callable[..., Array], *types: str) -> Run:
        """The whole of `op d, a, b, ...`, given d as a function of sources of these types."""
        if len(self.operands) != len(types) + 1:
            raise Fault(f"expected {len(types) + 1} operands, found {len(self.operands)}")
        write = self.destination(self.operands[0])
        reads = [self.source(*pair) for pair in zip(self.operands[1:], types, strict=True)]
        if len(reads) == 1:
            (a,) = reads
            return lambda warp, lanes: write(warp, lanes, function(a(warp)))
        if len(reads) == 2:
            a, b = reads
            return lambda warp, lanes: write(warp, lanes, function(a(warp), b(warp)))
        return lambda warp, lanes: write(warp, lanes, function(*[read(warp) for read in reads]))

    def finish(self, run: Run) -> DecodedInstruction:
        if self.modifiers:
            raise Fault(f"unknown instruction: .{self.modifiers[0]} is not supported here")
        guard = self._guard(self.instruction.guard) if self.instruction.guard else None
        computes = bool(self._outputs) and self.members is None
        return DecodedInstruction(
            self.instruction,
            _noting(self.forms, run) if self.forms else run,
            guard,
            self.members,
            self._inputs,
            self._outputs,
            self._controls,
            self.flow,
            frozenset(self.touched),
            self.is_copy,
            computes if self.is_private is None else self.is_private,
            self.targets,
        )

    def _guard(self, predicate: str) -> Callable[[Warp], Lanes]:
        read = self.control(predicate.removeprefix("!"), "pred")
        invert = ALL if predicate.startswith("!") else 0
        return lambda warp: lanes_where(read(warp)) ^ invert

    def _reader(self, text: str, dtype: DType, uses: list[Register]) -> Read:
        if text.startswith("!"):
            positive = self._reader(text[1:], dtype, uses)
            return lambda warp: ~positive(warp)
        register = self.register(text)
        uses.append(register or Register.absent(dtype.itemsize))
        if register:
            self.touched.add(register.number)
            return _register_reader(register, dtype)
        if special := SPECIAL_REGISTERS.get(text):
            return lambda warp: np.broadcast_to(special(warp), WARP_SIZE).astype(dtype)
        name, _, offset = text.partition("+")
        if variable := self.variable(name):
            address = variable.address + self.integer(offset or "0")
            if variable.space == "shared":
                return lambda warp: _constant(str(warp.cta.shared_base + address), dtype)
            text = str(address)
        value = _constant(text, dtype)
        return lambda warp: value


def _noting(forms: list[str], run: Run) -> Run:
    def note_and_run(warp: Warp, lanes: Lanes) -> Jump | Wait | None:
        warp.forms.update(forms)
        return run(warp, lanes)

    return note_and_run


def each_lane(issue: Callable[[Warp, int], None]) -> Run:
    """Runs an instruction of which each executing thread issues its own."""

    def run(warp: Warp, lanes: Lanes) -> None:
        for position, lane in enumerate(indices(lanes).tolist()):
            try:
                issue(warp, lane)
            except Fault as fault:
                raise Fault(str(fault), position) from None

    return run


def whole_warp(warp: Warp, lanes: Lanes) -> Lanes:
    return ALL


@lru_cache(maxsize=4096)
def _constant(text: str, dtype: DType) -> Array:
    return literal(text, dtype).repeat(WARP_SIZE)


def _register_reader(register: Register, dtype: DType) -> Read:
    """Registers hold unsigned integers. One wider than the type gives its low bits."""
    number, bits = register.number, unsigned(dtype.itemsize)
    if register.size < dtype.itemsize:
        raise Fault(f"a {8 * register.size}-bit register for a {8 * dtype.itemsize}-bit operand")
    if register.size > dtype.itemsize:
        return lambda warp: warp.registers[number].astype(bits).view(dtype)
    if dtype == bits:
        return lambda warp: warp.registers[number]
    return lambda warp: warp.registers[number].view(dtype)


def _writer(register: Register) -> Write:
    """A narrower value is extended by its own signedness, and a wider one gives its low bits."""
    number, size = register
    bits = unsigned(size)

    def write(warp: Warp, lanes: Lanes, value: Array) -> None:
        if value.dtype is not bits:
            value = value.view(bits) if value.itemsize == size else value.astype(bits)
        if lanes != ALL:
            value = np.where(flags(lanes), value, warp.registers[number])
        warp.registers[number] = value

    return write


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
