from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import scf

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.function_attrs import TABLE
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ops.pipeline import AsyncCopy, Pipeline, Shared
from gemmc.dialect.ops.tile import Extent, Grid, LaunchParameter
from gemmc.dialect.ops.warp_specialize import AwaitPriorKernel, LaunchDependents, Role, Specialize
from gemmc.passes.utils.base import Pass

# None of these reaches global memory.
_SET_UP = (Extent, Grid, LaunchParameter, Pipeline, Shared)


class DelayAwait(Pass):
    """Lets the producer find its first tile while the kernel before is still running. Optional.

    Before:  role producer:  for tile: coordinates; for k: copy
    After:   role producer:  for tile: coordinates; await_prior_kernel; for k: copy
             role consumer:  await_prior_kernel; ...

    The divisions take a few tenths of a microsecond, which a short kernel feels. Once the kernel
    before has ended, waiting again costs next to nothing.
    """

    name = "gemm-delay-await"

    def run_on_function(self, function: ir.OpView) -> None:
        # A kernel with a table never starts early.
        if find_all(function, AwaitPriorKernel) or read(function, TABLE):
            return
        roles = _after_set_up(function.regions[0].blocks[0])
        if not isinstance(roles, Specialize) or not find_all(roles, LaunchDependents):
            return
        for role in roles.roles:
            with ir.InsertionPoint(_first_to_wait(role)):
                AwaitPriorKernel.emit([])


def _after_set_up(block: ir.Block) -> Any:
    """Its first op that may reach global memory, or else its terminator."""
    is_set_up = (isinstance(op, _SET_UP) or op.operation.name.startswith("arith.") for op in block)
    return next(op for op, skipped in zip(block, is_set_up, strict=True) if not skipped)


def _first_to_wait(role: Role) -> Any:
    """A role that copies does so only in its tile loop, so it need not wait if that is empty."""
    first = _after_set_up(role.body)
    is_tile_loop = isinstance(first, scf.ForOp) and find_all(first, AsyncCopy)
    return _after_set_up(first.body) if is_tile_loop else first
