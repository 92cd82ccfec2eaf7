"""Ops that give the warps of a CTA their roles."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.hardware.targets import REGISTERS_PER_SM, WARP_SIZE, WARPGROUP_WARPS
from gemmc.dialect.ir.definition import Attribute, Body, Op
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ops.tile_checks import target_around

# The role of all the warps together, which run whatever lies outside a `gemm.role`.
WHOLE_CTA = "cta"
_CTA_WARPS = 32
# Of the 16 named barriers, the whole CTA keeps the first and turns take the last two. Each copy of
# a role has one of the others.
_MAX_COPIES, FIRST_TURN_BARRIER = 13, 14
TURN_WARPS = 2 * WARPGROUP_WARPS


class Role(Op, name="gemm.role", pure=False):
    """Runs its body on each of `copies` groups of `warps` warps. Pipelines know it by its `label`.

    "gemm.role"() ({ ^bb0(%copy: i32): ... }) {label = "consumer", warps = 4, copies = 2} : ...

    `registers`, if given, is how many each of its threads keeps. One that `leads` runs only in the
    first CTA of each pair, and acts for both.
    """

    label = Attribute(str)
    warps = Attribute(int, among=range(1, _CTA_WARPS + 1))
    copies = Attribute(int, 1, among=range(1, _MAX_COPIES + 1))
    registers = Attribute(int, None, among=range(24, 257))
    leads = Attribute(bool, False)
    body = Body("copy")

    def check(self) -> None:
        if self.operation.block.owner.operation.name != Specialize.OPERATION_NAME:
            raise self.error("must lie directly in a 'gemm.specialize'")
        if self.registers and self.registers % 8:
            raise self.error(f"has registers = {self.registers}; it needs a multiple of 8")
        if self.registers and not (target := target_around(self)).has_register_trading:
            raise self.error(f"trades registers, which {target.name} cannot")


class Specialize(Op, name="gemm.specialize", pure=False):
    """Runs the `gemm.role`s in its body side by side. They take the CTA's warps in their order.

    "gemm.specialize"() ({ "gemm.role"() ...  "gemm.role"() ... }) : () -> ()
    """

    body = Body()

    @property
    def roles(self) -> list[Role]:
        return [op for op in self.body if isinstance(op, Role)]

    @property
    def sections(self) -> list[list[Role]]:
        """The roles, as they divide into whole warpgroups, which trade registers together.

        A role shares the warpgroup of those before it, if it fits and keeps as many registers.
        """
        sections: list[list[Role]] = []
        for role in self.roles:
            last = sections[-1] if sections else None
            if (
                last
                and last[0].registers == role.registers
                and warps_of([*last, role]) == WARPGROUP_WARPS
            ):
                last.append(role)
            else:
                sections.append([role])
        return sections

    @property
    def warps(self) -> int:
        return sum(map(warps_of, self.sections))

    @property
    def even_registers(self) -> int:
        """How many each thread has before any are traded."""
        return REGISTERS_PER_SM // (self.warps * WARP_SIZE) // 8 * 8

    def check(self) -> None:
        roles, block = self.roles, self.operation.block
        if not roles or len(roles) != len(self.body.operations) - 1:
            raise self.error("needs a body of 'gemm.role' ops, and nothing else")
        if (
            block.owner.operation.name != "func.func"
            or sum(isinstance(op, Specialize) for op in block) > 1
        ):
            raise self.error("must lie directly in a function, and be its only one")
        for role in roles:
            role.check_fields()
        if len({WHOLE_CTA, *(role.label for role in roles)}) <= len(roles):
            raise self.error(f"needs a label of its own for each role, other than '{WHOLE_CTA}'")
        if len({bool(find_all(role, AwaitPriorKernel)) for role in roles}) > 1:
            raise self.error("needs 'gemm.await_prior_kernel' in all of its roles, or in none")
        kept = sum((each[0].registers or 0) * warps_of(each) for each in self.sections)
        if kept and not all(role.registers for role in roles):
            raise self.error("needs 'registers' on all of its roles, or on none")
        for count, what, limit in (
            (self.warps, "warps", _CTA_WARPS),
            (sum(role.copies for role in roles), "copies of roles", _MAX_COPIES),
            (kept * WARP_SIZE, "registers", self.even_registers * self.warps * WARP_SIZE),
        ):
            if count > limit:
                raise self.error(f"has {count} {what} in all; the limit is {limit}")


class AwaitTurn(Op, name="gemm.await_turn", pure=False):
    """Waits until the other of a role's two warpgroups has passed the turn to this one.

    "gemm.await_turn"() : () -> ()

    With `only`, just the warpgroup of that number does. Turns order no access to memory.
    """

    only = Attribute(int, None, among=(0, 1))

    def check(self) -> None:
        _check_takes_turns(self)


class PassTurn(Op, name="gemm.pass_turn", pure=False):
    """Lets the role's other warpgroup through its next `gemm.await_turn`, and does not wait.

    "gemm.pass_turn"() {only = 1} : () -> ()
    """

    only = Attribute(int, None, among=(0, 1))

    def check(self) -> None:
        _check_takes_turns(self)


def _check_takes_turns(op: Op) -> None:
    role = _role_of(op)
    if role is None or (role.warps, role.copies) != (TURN_WARPS, 1):
        raise op.error(f"must lie in a 'gemm.role' that has one copy of {TURN_WARPS} warps")


class LaunchDependents(Op, name="gemm.launch_dependents", pure=False):
    """Lets the stream's next kernel set itself up, once every CTA has done this or has ended.

    "gemm.launch_dependents"() : () -> ()
    """

    def check(self) -> None:
        _check_has_dependent_launch(self)


class AwaitPriorKernel(Op, name="gemm.await_prior_kernel", pure=False):
    """Waits until the stream's kernel before has ended, ahead of any access to global memory.

    "gemm.await_prior_kernel"() : () -> ()

    A function that has none waits before its first op. One that has any needs one in each role.
    """

    def check(self) -> None:
        _check_has_dependent_launch(self)


def _check_has_dependent_launch(op: Op) -> None:
    if not (target := target_around(op)).has_dependent_launch:
        raise op.error(f"needs dependent launch, which {target.name} lacks")


def warps_of(section: list[Role]) -> int:
    """The warps of the whole warpgroups that these roles take."""
    used = sum(role.warps * role.copies for role in section)
    return used + -used % WARPGROUP_WARPS


def roles_in(block: ir.Block) -> list[Role]:
    """The roles in a function's body."""
    return [role for op in block if isinstance(op, Specialize) for role in op.roles]


def role_around(op: ir.OpView) -> str:
    """The label of the role that runs an op."""
    role = _role_of(op)
    return WHOLE_CTA if role is None else role.label


def _role_of(op: ir.OpView) -> Role | None:
    parent = op.operation.parent
    if parent is None:
        return None
    return parent.opview if isinstance(parent.opview, Role) else _role_of(parent.opview)
