"""Ops that give the warps of a block their roles."""

from __future__ import annotations

from gemmc.dialect.hardware.targets import WARPGROUP_WARPS
from gemmc.dialect.ir.definition import Attribute, Body, Op
from gemmc.dialect.ops.tile_checks import (
    check_between,
    check_indices,
    target_around,
)

_TRADED_REGISTERS = range(24, 257, 8)


class Produce(Op, name="gemm.produce", pure=False):
    """Runs its body on each of the producer's next `crews` crews, of `warps` warps each.

    "gemm.produce"() ({ ^bb0(%crew: i32): ... }) {crews = 3, warps = 1} : () -> ()

    One crew makes all of a position's copies of one way, and commits them.
    """

    crews = Attribute(int)
    warps = Attribute(int)
    body = Body()

    def check(self) -> None:
        check_between(self, "warps", 1, WARPGROUP_WARPS)
        check_between(self, "crews", 1, WARPGROUP_WARPS)
        parent = self.operation.parent
        if (
            parent is None
            or parent.name != Specialize.OPERATION_NAME
            or len(self.body.arguments) != 1
        ):
            raise self.error("must lie directly in a 'gemm.specialize', and take its crew's index")
        check_indices(self, *self.body.arguments)


class LaunchDependents(Op, name="gemm.launch_dependents", pure=False):
    """Lets the stream's next kernel set itself up, once every block has done this or has ended.

    "gemm.launch_dependents"() : () -> ()
    """

    def check(self) -> None:
        if not (target := target_around(self)).has_dependent_launch:
            raise self.error(f"needs dependent launch, which {target.name} lacks")


class Specialize(Op, name="gemm.specialize", pure=False):
    """Runs `producer` on a warpgroup of its own, and `consumer` on each of `teams` teams of warps.

    "gemm.specialize"() ({ ... }, { ^bb0(%team: i32): ... })
        {teams = 2, registers = array<i64: 40, 232>} : () -> ()

    `registers`, if given, is how many a thread of each role keeps.
    """

    teams = Attribute(int)
    registers = Attribute(tuple, None)
    producer = Body()
    consumer = Body()

    def check(self) -> None:
        parts = [op for op in self.producer if isinstance(op, Produce)]
        if len(parts) != len(self.producer.operations) - 1:
            raise self.error("needs a producer that holds only 'gemm.produce' ops")
        for part in parts:
            part.check_fields()
        if (warps := sum(part.crews * part.warps for part in parts)) > WARPGROUP_WARPS:
            raise self.error(f"has crews of {warps} warps in a producer of {WARPGROUP_WARPS}")
        if len(self.producer.arguments) != 0 or len(self.consumer.arguments) != 1:
            raise self.error("needs one block argument: the team's index, for the consumer")
        check_indices(self, *self.consumer.arguments)
        check_between(self, "teams", 1, 2)
        if self.registers is None:
            return
        if len(self.registers) != 2 or any(n not in _TRADED_REGISTERS for n in self.registers):
            raise self.error(
                f"has registers = {list(self.registers)}; it needs the producer's and the "
                "consumer's, each a multiple of 8 from 24 to 256"
            )
        if not (target := target_around(self)).has_register_trading:
            raise self.error(f"trades registers, which {target.name} cannot")
