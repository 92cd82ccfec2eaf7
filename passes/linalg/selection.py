"""Chooses the part of a larger function that becomes a product's kernel."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.call_site import CallSite
from gemmc.passes.linalg.fusion import Fusion, refusal
from gemmc.passes.linalg.kernel import Port
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.scope import Scope
from gemmc.passes.linalg.size import Size

Bars = Mapping[ir.OpView, str]


@dataclass(frozen=True)
class Selection:
    """`staying` are the visited ops that the host still needs, and `reasons` say why."""

    scope: Scope
    arguments: list[Port]
    results: list[Port]
    staying: list[ir.OpView]
    reasons: list[Declined]

    @property
    def size(self) -> int:
        fused = {value.owner for value in self.scope.fused}
        return len(fused.difference(self.staying))


def select(fusion: Fusion, site: CallSite) -> Selection:
    """The largest kernel. Raises if there is none, even of the product alone."""
    found, declined = [], None
    for rows in fusion.row_counts():
        try:
            found.append(_legal_selection(fusion, rows, site))
        except Declined as error:
            declined = error
            continue
        if not found[-1].reasons:
            break
    if not found:
        assert declined is not None
        raise declined
    return max(found, key=lambda selection: selection.size)


def _legal_selection(fusion: Fusion, rows: Size, site: CallSite) -> Selection:
    """Bars each op with which the kernel first becomes illegal, until it is legal."""
    barred: dict[ir.OpView, str] = {}

    def objection(bars: Bars) -> tuple[Selection, str | None]:
        selection = _selection(fusion.attempt(rows, bars), fusion, site)
        error = refusal(selection.scope.kernel)
        return selection, error.message if error else None

    while True:
        selection, reason = objection(barred)
        if reason is None:
            return selection
        fused: list[Any] = list(dict.fromkeys(value.owner for value in selection.scope.fused))

        def up_to(last: int, fused: list[Any] = fused) -> str | None:
            return objection(barred | dict.fromkeys(fused[last + 1 :], ""))[1]

        culprit = bisect.bisect_left(range(len(fused) - 1), True, key=lambda n: bool(up_to(n)))
        barred[fused[culprit]] = up_to(culprit) or reason


def _selection(scope: Scope, fusion: Fusion, site: CallSite) -> Selection:
    """Works back from the host's uses. An op that cannot hand its results over stays, too."""
    block, visited = fusion.ops[0].operation.block, set(scope.visited)
    staying: dict[ir.OpView | None, None] = {}
    results: list[Port] = []
    reasons = []
    if scope.barrier and scope.barrier != fusion.ops[-1]:
        reasons.append(Declined("it may have side effects", scope.barrier))

    def is_needed(value: Value) -> bool:
        return any(user in staying or user not in visited for user in ops.users_in(block, value))

    for op in reversed(scope.visited):
        needed = list(filter(is_needed, op.results))
        if not len(op.results) or (needed and ops.is_view(op) and needed[0] in scope.fused):
            staying[op] = None
            continue
        try:
            results[:0] = [_result(value, scope, site) for value in needed]
        except Declined as declined:
            declined.op = declined.op or op
            if op == fusion.members[0]:
                raise
            staying[op] = None
            reasons.append(declined)
    if not results:
        raise Declined("nothing uses its result", fusion.members[0])
    arguments = scope.kernel.close(results)
    scope.kernel.declare("kernel", arguments, results)
    ordered = [op for op in scope.visited if op in staying]
    return Selection(scope, arguments, results, ordered, reasons[::-1])


def _result(value: Value, scope: Scope, site: CallSite) -> Port:
    if value in scope.left:
        raise scope.left[value]
    port = scope.kernel.give(value, scope.fused[value])
    if port.folding and not site.can_unfold(port.folding):
        raise Declined("the dynamic sizes of its result are not at hand where the kernel is called")
    return port
