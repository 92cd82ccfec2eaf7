"""How a function that has been cut runs its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Attribute, Constraint, Op, Result, Value
from gemmc.dialect.ops.grid_reduce import LAUNCH_OF

_FUNCTION = Constraint(
    "a function",
    ['irdl.base "!builtin.function"'],
    lambda value: isinstance(value.type, ir.FunctionType),
)


class Kernel(Op, name="gemm.kernel"):
    """A kernel of the same module as a function on tensors, at whichever level it now is.

    %f = "gemm.kernel"() {symbol = "mlp_kernel0"} : () -> ((!x, !w) -> !h)
    %h = call_indirect %f(%x, %w) : (!x, !w) -> !h

    A `func.call` would tie its callee's type, which the passes change. A call's result that the
    caller does not return is an intermediate, and lies in the workspace.
    """

    symbol = Attribute(str)
    result = Result(_FUNCTION)

    def check(self) -> None:
        caller = self.operation.parent
        siblings = caller.block if caller is not None and caller.parent is not None else ()
        if not any(self.symbol in (read(op, "sym_name"), read(op, LAUNCH_OF)) for op in siblings):
            raise self.error(f"names the kernel '{self.symbol}', which the module does not have")


class Call(NamedTuple):
    kernel: Kernel
    arguments: list[Value]
    results: list[Value]


def emit_call(symbol: str, type_: ir.FunctionType, arguments: Sequence[Value]) -> list[Value]:
    kernel = Kernel.emit([], [type_], symbol=symbol).result
    return list(
        ir.Operation.create("func.call_indirect", type_.results, [kernel, *arguments]).results
    )


def calls_in(function: ir.OpView) -> list[Call]:
    blocks = function.regions[0].blocks if function.operation.name == "func.func" else ()
    calls = (op for block in blocks for op in block if op.operation.name == "func.call_indirect")
    return [
        Call(kernel, list(op.operands)[1:], list(op.results))
        for op in calls
        if isinstance(kernel := op.operands[0].owner, Kernel)
    ]


def caller_in(module: ir.Operation) -> ir.OpView | None:
    """The function that calls kernels, if the module has exactly one."""
    callers = list(filter(calls_in, module.regions[0].blocks[0]))
    return callers[0] if len(callers) == 1 else None
