"""The parts of a split that may start inside a block of scales."""

from __future__ import annotations

from typing import Any

from gemmc.dialect.analysis.axes import Use
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import RAGGED_PARTS
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ops.group_table import Part
from gemmc.dialect.ops.tile import Extent


def ragged_start(operand: Use) -> Value | None:
    """Where it starts in the whole, if it is such a part. No view of its scales can start there."""
    part: Any = operand.value.owner
    if not isinstance(part, Part) or not read(part.operation.block.owner, RAGGED_PARTS):
        return None
    length = Extent.emit([part.result], [i32()], dim=part.dim).result
    return (Int(length) * part.part).value
