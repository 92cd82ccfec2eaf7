"""Lays a kernel out as one list of steps, with its calls inlined and its variables placed."""

from dataclasses import dataclass, replace

import numpy as np

from .decoder import DecodedInstruction
from .errors import Fault, SimulationError
from .instructions import decode
from .lanes import WARP_SIZE, Array
from .memory import VARIABLES_ADDRESS
from .parser import Declaration, Function, Instruction, Label, Scope, Source
from .poison import Register
from .shared import SHARED_START
from .symbols import CARRY, TYPES, DType, Names, Target, Variable, literal, unsigned

_RETURN = "%return"  # The label after an inlined function.
_UNDEFINED_BITS = 0xCDCDCDCDCDCDCDCD  # Not zero, so that a register read too early shows.


@dataclass(frozen=True)
class LinkedKernel:
    """An entry that is ready to run, with the memory that each thread and each CTA needs."""

    function: Function
    steps: list[DecodedInstruction]
    registers: list[Array]
    parameters: list[slice]
    local_bytes: int
    dynamic_shared_start: int


def _dtype(declaration: Declaration) -> DType:
    if declaration.type not in TYPES:
        raise SimulationError(f"`{declaration.names[0]}` has the unknown type .{declaration.type}")
    return TYPES[declaration.type]


class _Segment:
    """Hands out the addresses of one state space."""

    def __init__(self, start: int = 0) -> None:
        self.end = start

    def place(self, declaration: Declaration) -> slice:
        size = _dtype(declaration).itemsize
        start = self.end + -self.end % (declaration.alignment or size)
        self.end = start + size * (declaration.count or 0)
        return slice(start, self.end)


def place_variables(source: Source) -> tuple[Array, dict[str, Variable]]:
    """The initial contents and the addresses of a module's .global and .const variables."""
    segment, contents, variables = _Segment(), bytearray(), {}
    for declaration in source.variables:
        if declaration.space == "shared":
            continue
        (name,) = declaration.names
        place = segment.place(declaration)
        try:
            values = [literal(text, _dtype(declaration)).tobytes() for text in declaration.values]
        except Fault as fault:
            raise SimulationError(f"in the initialiser of `{name}`: {fault}") from None
        contents = (contents.ljust(place.start, b"\0") + b"".join(values)).ljust(place.stop, b"\0")
        variables[name] = Variable("global", VARIABLES_ADDRESS + place.start)
    return np.array(contents, np.uint8), variables


def link(source: Source, entry: Function, variables: dict[str, Variable]) -> LinkedKernel:
    return _Linker(source).link(entry, variables)


class _Linker:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._module = Names()
        self._instructions: list[tuple[Instruction, Names]] = []
        self._register_sizes: list[int] = []
        self._local = _Segment()
        self._shared = _Segment(SHARED_START)

    def link(self, entry: Function, variables: dict[str, Variable]) -> LinkedKernel:
        self._module.update(variables)
        self._module[CARRY] = self._new_register(4)
        names = Names(self._module)
        segment = _Segment()
        parameters = [segment.place(parameter) for parameter in entry.parameters]
        for parameter, place in zip(entry.parameters, parameters, strict=True):
            names[parameter.names[0]] = Variable("param", place.start)
        self._lay_out(entry.body, names, (entry.name,))
        last_line = self._instructions[-1][0].line if self._instructions else 1
        self._instructions.append((Instruction(last_line, "exit", None, "exit", []), names))

        # Dynamic shared memory follows every static array, and all its names are aliases.
        shared = [variable for variable in self._source.variables if variable.space == "shared"]
        dynamic = [variable for variable in shared if variable.count is None]
        for declaration in shared:
            if declaration.count is not None:
                self._declare(declaration, self._module)
        for declaration in sorted(dynamic, key=lambda variable: -(variable.alignment or 1)):
            self._declare(declaration, self._module)

        steps = [decode(instruction, scope) for instruction, scope in self._instructions]
        undefined = {
            size: np.full(WARP_SIZE, _UNDEFINED_BITS, np.uint64).astype(unsigned(size))
            for size in (2, 4, 8)
        }
        undefined[1] = np.zeros(WARP_SIZE, np.uint8)  # A predicate is 0 or 1.
        registers = [undefined[size] for size in self._register_sizes]
        return LinkedKernel(entry, steps, registers, parameters, self._local.end, self._shared.end)

    def _new_register(self, size: int) -> Register:
        self._register_sizes.append(size)
        return Register(len(self._register_sizes) - 1, size)

    def _declare(self, declaration: Declaration, names: Names) -> None:
        for name in declaration.names:
            if declaration.space == "reg":
                names[name] = self._new_register(_dtype(declaration).itemsize)
            elif declaration.space == "shared":
                names[name] = Variable("shared", self._shared.place(declaration).start)
            elif declaration.space in ("local", "param"):
                names[name] = Variable("local", self._local.place(declaration).start)
            else:
                raise SimulationError(f"`{name}` is .{declaration.space} inside a function")

    def _lay_out(self, scope: Scope, outer: Names, callers: tuple[str, ...]) -> None:
        names = Names(outer)
        for statement in scope.statements:
            if isinstance(statement, Declaration):
                self._declare(statement, names)
            elif isinstance(statement, Label):
                names[statement.name] = Target(len(self._instructions), statement.targets)
            elif isinstance(statement, Scope):
                self._lay_out(statement, names, callers)
            elif statement.opcode in ("call", "call.uni"):
                self._inline(statement, names, callers)
            elif statement.opcode in ("ret", "ret.uni") and len(callers) > 1:
                jump = replace(statement, opcode="bra", operands=[_RETURN])
                self._instructions.append((jump, names))
            else:
                self._instructions.append((statement, names))

    def _inline(self, call: Instruction, names: Names, callers: tuple[str, ...]) -> None:
        """The callee's parameters become other names for the caller's `.param` variables."""
        name = next((operand for operand in call.operands if isinstance(operand, str)), "")
        callee = self._source.functions.get(name)
        if callee is None or name in callers:
            raise SimulationError(f"{call}: `{name}` is recursive or not defined in this module")
        formals = [formal.names[0] for formal in callee.results + callee.parameters]
        actuals = [item for items in call.operands if isinstance(items, list) for item in items]
        declared = [found for actual in actuals if (found := names.find(actual)) is not None]
        if not len(formals) == len(actuals) == len(declared):
            raise SimulationError(f"{call}: expected {len(formals)} declared parameters")
        end = Target()
        inner = Names(self._module, {_RETURN: end})
        inner.update(zip(formals, declared, strict=True))
        if call.guard:
            opposite = call.guard[1:] if call.guard[0] == "!" else f"!{call.guard}"
            skip = replace(call, guard=opposite, opcode="bra", operands=[_RETURN])
            self._instructions.append((skip, Names(names, {_RETURN: end})))
        self._lay_out(callee.body, inner, (*callers, name))
        end.index = len(self._instructions)
