"""Finds the loops and the operands of a tiled kernel."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from mlir import ir
from mlir.dialects import scf

from gemmc.dialect.hardware.atoms import TiledAtom
from gemmc.dialect.hardware.layouts import RegisterLayout, SharedLayout
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import config_of
from gemmc.dialect.ir.scf_builder import MAINLOOP, find_all, users_of
from gemmc.dialect.ir.types import layout_of, tile_shape
from gemmc.dialect.ops.grid_reduce import FOLLOWS
from gemmc.dialect.ops.mma import Extract, Mma, Scaled, Sparse, Unpack
from gemmc.dialect.ops.pipeline import LocalLoad
from gemmc.dialect.ops.split_k import SplitKReduce
from gemmc.dialect.ops.tile import Grid, Load
from gemmc.runtime.errors import Error


def mainloops_of(function: ir.OpView) -> list[Any]:
    """The loops that are marked as mainloops."""
    return [loop for loop in find_all(function, scf.ForOp) if MAINLOOP in loop.attributes]


def mainloop_of(function: ir.OpView) -> Any:
    """The one mainloop, for a pass that cannot take several. None if nothing is multiplied."""
    loops = mainloops_of(function)
    if len(loops) != 1 and find_all(function, Mma):
        raise Error(f"the kernel needs one loop marked '{MAINLOOP}'; it has {len(loops)}")
    return loops[0] if loops else None


def tile_loop_of(function: ir.OpView) -> Any:
    """The `scf.for` over a CTA's work tiles."""
    loop = mainloop_of(function).operation.parent.opview
    if not isinstance(loop, scf.ForOp) or not find_all(function, Grid):
        raise Error("the kernel has no loop over work tiles; run gemm-schedule-tiles first")
    return loop


def accumulators_of(function: ir.OpView) -> list[Value]:
    """The finished sums that the epilogue starts from."""
    return [op.result for op in find_all(function, SplitKReduce)] or list(
        mainloop_of(function).results
    )


def tiled_atom(mma: Mma, function: ir.OpView) -> TiledAtom:
    return TiledAtom(mma.instruction, *tile_shape(mma.result), config_of(function).warps)


def accumulator_layout(function: ir.OpView) -> RegisterLayout | None:
    """The layout that an epilogue's tiles follow; None unless it is a tile-level launch."""
    if mmas := find_all(function, Mma):
        return tiled_atom(mmas[0], function).accumulator_layout
    digits = read(function, FOLLOWS)
    return RegisterLayout.parse(**digits) if digits else None


def side_of(extract: Extract) -> int:
    """0 if it is a slice of the left operand, and 1 if of the right."""
    use = next(iter(extract.result.uses), None)
    while use is not None and not isinstance(use.owner, Mma):
        use = next((use for result in use.owner.results for use in result.uses), None)
    if use is None:
        raise extract.error("must lead to a 'gemm.mma'")
    side: int = use.operand_number
    return side


def takes_scales(extract: Extract) -> bool:
    """Whether it is a slice of an operand's block scales, and not of the operand."""
    return any(
        isinstance(op, Scaled) and op.scales == extract.result for op in users_of(extract.result)
    )


def takes_metadata(extract: Extract) -> bool:
    """Whether it is a slice of a sparse operand's metadata."""
    users = users_of(extract.result)
    return any(isinstance(op, Sparse) and op.metadata == extract.result for op in users)


def is_paired(root: ir.OpView) -> bool:
    """Whether two CTAs run an MMA inside it together."""
    return any(mma.instruction.ctas > 1 for mma in find_all(root, Mma))


def reads_in_place(root: ir.OpView) -> bool:
    """Whether each MMA inside it takes its left operand straight from shared memory."""
    return all(isinstance(layout_of(mma.lhs), SharedLayout) for mma in find_all(root, Mma))


def load_behind(extract: Extract) -> Load:
    """The load of the operand that is being sliced."""
    op = extract.source.owner
    op = op.source.owner if isinstance(op, Unpack) else op
    if not isinstance(op, Load):
        raise extract.error("needs a tile from a 'gemm.load', unpacked or not")
    return op


def loads_by_slice(mainloop: Any) -> list[list[Any]]:
    """The local loads of a k-tile, in the groups that its MMAs separate."""
    ops = (op for op in mainloop.body if isinstance(op, (LocalLoad, Mma)))
    return [list(group) for kind, group in groupby(ops, type) if kind is LocalLoad]
