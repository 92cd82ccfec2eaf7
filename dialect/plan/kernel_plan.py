"""The resources that a config gives a kernel. Planning decides them, and the passes obey."""

from __future__ import annotations

from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from gemmc.dialect.plan.workload import T
from gemmc.runtime.errors import Error

PRODUCER, CONSUMER = "producer", "consumer"
# The regions of shared memory, in their order: the pipeline's stages of the operands, the epilogue
# stages, the pipeline's stages of the scales, where warps reduce together, the queue of claimed
# tiles, and the mbarriers.
OPERANDS, EPILOGUE, SCALES, SCRATCH = "operands", "epilogue", "scales", "scratch"
TILE_QUEUE, BARRIERS = "tile_queue", "barriers"
# Tensor memory has regions for `SUMS` and `SCALES`. Its address takes one in shared memory.
SUMS, TENSOR_ADDRESS = "sums", "tensor_address"


@dataclass(frozen=True)
class OperandCopy:
    """How an operand's k-tile reaches shared memory: `width` bytes at a time, into such panels."""

    via: str
    width: int
    swizzle: int


@dataclass(frozen=True)
class RoleBudget:
    """The warps of one role, and the registers of each of their threads."""

    warps: int
    registers: int


@dataclass(frozen=True)
class Region:
    """A range of shared memory, which holds the buffers of one kind one after another."""

    offset: int
    bytes: int


@dataclass(frozen=True)
class KernelPlan:
    """A copy for each operand of the MMA, the roles by name, and the regions that are not empty.

    The copies of block scales follow those of the operands. `tensor` has each region's columns.
    """

    copies: list[OperandCopy]
    roles: dict[str, RoleBudget]
    shared: dict[str, Region]
    tensor: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {name: part for name, part in asdict(self).items() if part or name != "tensor"}

    def copy(self, side: int) -> OperandCopy:
        return _planned(dict(enumerate(self.copies)), side, "copy for operand")

    def role(self, name: str) -> RoleBudget:
        return _planned(self.roles, name, "role")

    def region(self, name: str) -> Region:
        return _planned(self.shared, name, "shared memory for")

    def check_room(self, name: str, needed: int) -> None:
        if needed > (size := self.region(name).bytes):
            raise Error(f"the kernel's plan has {size} bytes for {name!r}; it needs {needed}")

    def columns(self, name: str) -> int:
        return _planned(self.tensor, name, "tensor memory for")


def _planned(entries: dict[Any, T], key: object, what: str) -> T:
    if key not in entries:
        raise Error(f"the kernel's plan has no {what} {key!r}")
    return entries[key]


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind) if is_dataclass(kind) else {}


def parse(kind: Any, value: Any, path: str) -> Any:
    """The inverse of `dataclasses.asdict`. It checks the form, since IR may be written by hand."""
    if types := _field_types(kind):
        required = [each.name for each in fields(kind) if each.default_factory is MISSING]
        if not isinstance(value, dict) or not {*required} <= value.keys() <= types.keys():
            raise Error(f"{path} is a dictionary of {', '.join(required)}; got {value!r}")
        return kind(**{key: parse(types[key], value[key], f"{path}.{key}") for key in value})
    if type(value) is not (container := get_origin(kind) or kind):
        raise Error(f"{path} is of type {container.__name__}; got {value!r}")
    if isinstance(value, dict):
        return {key: parse(get_args(kind)[1], value[key], f"{path}.{key}") for key in value}
    if isinstance(value, list | tuple):
        return container(parse(get_args(kind)[0], item, path) for item in value)
    if isinstance(value, int) and value < 0:
        raise Error(f"{path} cannot be negative; got {value}")
    return value
