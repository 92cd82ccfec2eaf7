"""The types of tiles and of the memory that they come from, with their layouts.

#regs = #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 8c8"}>
#smem = #gemm.smem<{contiguous = 1, swizzle = 128}>
#tmem = #gemm.tmem<{lanes = 0}>

tensor<16x64xf32, #regs>             a tile in registers
tensor<128x64xbf16, #smem>           a tile in shared memory
memref<4x128x64xbf16, #smem>         four stages of it
memref<2x128x256xf32, #tmem>         two stages of a tile in tensor memory
memref<?x?xbf16, strided<[?, 1]>>    a matrix in global memory
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mlir import ir

from gemmc.dialect.hardware.layouts import (
    Point,
    RegisterLayout,
    SharedLayout,
    TensorLayout,
    layout_in_shared,
)
from gemmc.dialect.ir.attributes import argument_attributes
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.plan.workload import DEFAULT_ALIGN
from gemmc.runtime.errors import Error

Layout = RegisterLayout | SharedLayout | TensorLayout

# MLIR prints a dictionary's entries in the order of their names.
_REGS = re.compile(
    r'#gemm\.regs<\{lane = "(?P<lane>[^"]*)"'
    r'(, register = "(?P<register>[^"]*)")?(, warp = "(?P<warp>[^"]*)")?\}>'
)
_SMEM = re.compile(
    r"#gemm\.smem<\{contiguous = (?P<contiguous>[01]) : i64, "
    r"swizzle = (?P<swizzle>0|4|16|32|64|128) : i64\}>"
)
_TMEM = re.compile(r"#gemm\.tmem<\{lanes = (?P<lanes>[01]) : i64\}>")


def tile_type(shape: Point, element: ir.Type, layout: Layout | None = None) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element, _encode(layout) if layout else None)


def stages_type(stages: int, element: ir.Type, layout: SharedLayout | TensorLayout) -> ir.Type:
    return ir.MemRefType.get([stages, *layout.shape], element, memory_space=_encode(layout))


def global_type(shape: Sequence[int], element: ir.Type) -> ir.Type:
    """Row-major, with run-time pitches."""
    strides = [ir.ShapedType.get_dynamic_stride_or_offset()] * (len(shape) - 1) + [1]
    layout = ir.StridedLayoutAttr.get(0, strides) if len(shape) > 1 else None
    return ir.MemRefType.get(list(shape), element, layout)


def alignment_of(memory: Value) -> int:
    """What a tile-level kernel may assume of a memref's address and pitches, in bytes."""
    if not isinstance(memory.owner, ir.Block):
        is_view = getattr(memory.owner, "is_view", False)
        return alignment_of(memory.owner.operands[0]) if is_view else dtype_of_value(memory).bytes
    function = memory.owner.owner
    attributes = argument_attributes(function)[ir.BlockArgument(memory).arg_number]
    return int(attributes.get("gemm.align", DEFAULT_ALIGN))


def is_tile(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def tile_shape(value: Value) -> Point:
    *_, rows, columns = shape_of(value)
    return rows, columns


def layout_of(value: Value) -> Layout | None:
    """The layout of a tile, or of each stage of a buffer."""
    type_: Any = value.type
    encoding = type_.encoding if is_tile(value) else type_.memory_space
    if encoding is None:
        return None
    layout = _decode(str(encoding))
    if isinstance(layout, RegisterLayout):
        return layout
    if isinstance(layout, int):
        return TensorLayout(tile_shape(value), layout)
    return layout_in_shared(tile_shape(value), dtype_of_value(value).bytes, *layout)


def register_layout(value: Value) -> RegisterLayout:
    layout = layout_of(value)
    if not isinstance(layout, RegisterLayout):
        raise Error(f"{value.type} has no register layout; run gemm-assign-layouts first")
    return layout


def shared_layout(value: Value) -> SharedLayout:
    layout = layout_of(value)
    if not isinstance(layout, SharedLayout):
        raise Error(f"{value.type} has no shared layout; run gemm-assign-layouts first")
    return layout


def tensor_layout(value: Value) -> TensorLayout:
    layout = layout_of(value)
    if not isinstance(layout, TensorLayout):
        raise Error(f"{value.type} does not lie in tensor memory")
    return layout


@lru_cache(maxsize=256)
def _decode(text: str) -> RegisterLayout | tuple[int, int] | int:
    """Reads a layout from its text, as Python cannot reach an IRDL attribute's parameters.

    The cache also shares each register layout's table of offsets among its tiles.
    """
    if found := _REGS.fullmatch(text):
        return RegisterLayout.parse(**found.groupdict(default=""))
    if found := _SMEM.fullmatch(text):
        return int(found["contiguous"]), int(found["swizzle"])
    if found := _TMEM.fullmatch(text):
        return int(found["lanes"])
    raise Error(f"{text} is neither a register layout nor a shared layout")


def layout_text(layout: Layout) -> str:
    """The layout as an attribute of the dialect."""
    if isinstance(layout, SharedLayout):
        return f"#gemm.smem<{{contiguous = {layout.contiguous}, swizzle = {layout.mode}}}>"
    if isinstance(layout, TensorLayout):
        return f"#gemm.tmem<{{lanes = {layout.lanes}}}>"
    parts = (f'{name} = "{digits}"' for name, digits in spell_layout(layout).items() if digits)
    return f"#gemm.regs<{{{', '.join(parts)}}}>"


def _encode(layout: Layout) -> ir.Attribute:
    return ir.Attribute.parse(layout_text(layout))


def spell_layout(layout: RegisterLayout) -> dict[str, str]:
    """The arguments of `RegisterLayout.parse`."""
    parts = {"register": layout.register, "lane": layout.lane, "warp": layout.warp}
    return {name: " ".join(map(str, part)) for name, part in parts.items()}
