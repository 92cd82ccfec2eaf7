"""The types and checks that tile-level ops share. Lowering relies on them, and repeats none."""

from __future__ import annotations

from collections.abc import Sequence
from types import NoneType

from mlir import ir

from gemmc.dialect.hardware.copy_kinds import MBARRIER_BYTES
from gemmc.dialect.hardware.layouts import (
    COLUMN,
    ROW,
    RegisterLayout,
    SharedLayout,
    TensorLayout,
    count_of,
)
from gemmc.dialect.hardware.targets import DEFAULT_TARGET, TARGETS, WARP_SIZE, Target
from gemmc.dialect.ir.definition import IS_MEMREF, IS_TENSOR, Constraint, Op, Value, one_of_types
from gemmc.dialect.ir.diagnostics import errors_at
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.function_attrs import target_of
from gemmc.dialect.ir.types import Layout, is_tile, layout_of, tile_shape
from gemmc.runtime.dtypes import DTYPES

# Far more than a thread's registers hold. Lowering emits code for each.
MAX_THREAD_ELEMENTS = 1024
DIMS = (ROW, COLUMN)
_ELEMENTS = {dtype.mlir for dtype in DTYPES.values() if dtype.bits >= 8 or dtype.kind == "bool"}


def target_around(op: Op) -> Target:
    parent = op.operation.parent
    while parent is not None and parent.name != "func.func":
        parent = parent.parent
    if parent is None:
        return TARGETS[DEFAULT_TARGET]
    with errors_at(parent.location):
        return target_of(parent.opview)


def check_has_tma(op: Op, feature: str) -> None:
    if not (target := target_around(op)).has_tma:
        raise op.error(f"needs TMA for {feature}, which {target.name} lacks")


def check_barriers_at(op: Op, offset: int) -> None:
    if offset < 0 or offset % MBARRIER_BYTES:
        raise op.error(f"has offset {offset}; barriers need a multiple of {MBARRIER_BYTES}")


def check_between(op: Op, name: str, least: int, most: int) -> None:
    if (value := getattr(op, name)) is not None and not least <= value <= most:
        raise op.error(f"has {name} = {value}; it must be from {least} to {most}")


def checked_layout(op: Op, value: Value) -> Layout | None:
    _check_element(op, value)
    with errors_at(op.location):
        return layout_of(value)


def _check_element(op: Op, value: Value) -> None:
    if str(element_of(value)) not in _ELEMENTS:
        raise op.error(f"has elements of {element_of(value)}, which a kernel cannot hold")


def result_of(name: str, irdl: Sequence[str] = IS_MEMREF) -> Constraint:
    """A value that the op `name` gives, whose own verifier has checked its type."""
    return Constraint(
        f"the result of a '{name}'",
        irdl,
        lambda value: isinstance(value.owner, Op) and value.owner.operation.name == name,
    )


def _is_global(memory: Value) -> bool:
    type_ = memory.type
    return isinstance(type_, ir.MemRefType) and type_.memory_space is None and type_.rank <= 3


def _tile(words: str, *layouts: type) -> Constraint:
    """A two-dimensional tensor of static shape, with a valid layout of one of those classes."""

    def accepts(value: Value) -> bool:
        return is_tile(value) and len(shape_of(value)) == 2 and min(shape_of(value)) > 0

    def examine(op: Op, value: Value, role: str) -> None:
        if not isinstance(layout := checked_layout(op, value), layouts):
            raise op.error(f"needs a register layout on {role}, not {value.type}")
        if isinstance(layout, RegisterLayout):
            _check_register_layout(op, layout, value, role)

    return Constraint(f"a static 2-D tensor{words}", IS_TENSOR, accepts, examine)


ELEMENT = one_of_types("a scalar", *sorted(_ELEMENTS))
GLOBAL = Constraint(
    "a memref of rank 0 to 3 in global memory",
    IS_MEMREF,
    _is_global,
    lambda op, memory, _: _check_element(op, memory),
)
TILE = _tile("", RegisterLayout, SharedLayout, NoneType)
SCALES_TILE = _tile("", RegisterLayout, SharedLayout, TensorLayout, NoneType)
REGISTER_TILE = _tile(" in registers", RegisterLayout)
# A tile that is in registers, or will be once it has a layout.
UNSHARED_TILE = _tile(" outside shared memory", RegisterLayout, NoneType)


def _check_register_layout(op: Op, layout: RegisterLayout, tile: Value, role: str) -> None:
    if (lanes := count_of(layout.lane)) != WARP_SIZE:
        raise op.error(f"has a layout of {lanes} lanes on {role}; a warp has {WARP_SIZE}")
    if (elements := count_of(layout.register)) > MAX_THREAD_ELEMENTS:
        raise op.error(
            f"gives each thread {elements} elements of {role}; the limit is {MAX_THREAD_ELEMENTS}"
        )
    if layout.shape != tile_shape(tile):
        raise op.error(
            f"has a layout of {list(layout.shape)} on {role}, a tile of {list(tile_shape(tile))}"
        )
    # Lanes and warps may hold copies.
    digits = (*layout.register, *(digit for digit in layout.lane + layout.warp if digit.stride))
    covered = {ROW: 1, COLUMN: 1}
    for digit in sorted(digits, key=lambda digit: digit.stride):
        if digit.stride != covered[digit.dim]:
            raise op.error(
                f"has a layout on {role} that skips or repeats elements: "
                f"the stride of {digit} must be {covered[digit.dim]}"
            )
        covered[digit.dim] *= digit.extent
