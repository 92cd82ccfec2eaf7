"""Ops by which CTAs take their work tiles at run time, in the order in which they become free."""

from __future__ import annotations

from gemmc.dialect.ir.definition import I32, Attribute, Constraint, Op, Operand, Result
from gemmc.dialect.ir.scf_builder import users_of
from gemmc.dialect.ops.group_table import GROUP_LIST
from gemmc.dialect.ops.tile_checks import check_barriers_at, check_has_tma, result_of
from gemmc.dialect.ops.warp_specialize import WHOLE_CTA, role_around, roles_in

QUEUE_TYPE = "!gemm.tile_queue"
_QUEUE = result_of("gemm.make_tile_queue", ["irdl.base @gemm::@tile_queue"])


class TileQueue(Op, name="gemm.make_tile_queue"):
    """Hands the numbers of a CTA's work tiles from the role that claims them to all of its roles.

    %queue = "gemm.make_tile_queue"(%list, %work_tiles, %ctas) {offset = 229440}
        : (memref<?x4xi32, ...>, i32, i32) -> !gemm.tile_queue

    It lies at `offset` in shared memory. Each of the `ctas` starts on the work tile of its own
    number, and the list of groups has the counter of the others.
    """

    entries = Operand(GROUP_LIST)
    work_tiles = Operand(I32)
    ctas = Operand(I32)
    offset = Attribute(int)
    result = Result(Constraint(QUEUE_TYPE, _QUEUE.irdl, lambda v: str(v.type) == QUEUE_TYPE))

    @property
    def claimers(self) -> set[str]:
        """The labels of the roles that claim."""
        return {role_around(op) for op in users_of(self.result) if isinstance(op, ClaimTile)}

    def check(self) -> None:
        check_has_tma(self, "its mbarriers")
        check_barriers_at(self, self.offset)
        readers = {role_around(op) for op in users_of(self.result) if isinstance(op, NextTile)}
        if len(claimers := self.claimers) != 1 or WHOLE_CTA in claimers:
            raise self.error("needs 'gemm.claim_tile' in exactly one role")
        if readers != {role.label for role in roles_in(self.operation.block)}:
            raise self.error("needs 'gemm.next_tile' in every role, and nowhere else")


class ClaimTile(Op, name="gemm.claim_tile", pure=False):
    """Takes the first work tile that no CTA has, to follow this CTA's `turn`.

    "gemm.claim_tile"(%queue, %turn) : (!gemm.tile_queue, i32) -> ()

    Each work tile must do so exactly once: the counter is then back at zero when the launch ends.
    """

    queue = Operand(_QUEUE)
    turn = Operand(I32)


class NextTile(Op, name="gemm.next_tile", pure=False):
    """Waits for the work tile that was claimed in that `turn`. It may lie past the last one.

    %next = "gemm.next_tile"(%queue, %turn) : (!gemm.tile_queue, i32) -> i32

    Every copy of every role must come here in each turn.
    """

    queue = Operand(_QUEUE)
    turn = Operand(I32)
    work_tile = Result(I32)
