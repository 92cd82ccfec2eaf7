"""Says how a caller's arrays fold into the tensors of a function that became one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.passes.linalg.kernel import Port
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.size import Size

# On an argument or a result: {dtype = "bf16", shape = ["d0", "24", "64"], axes = [[0, 1], [2]]},
# the fields of the runtime's `Parameter`.
CALLER = "gemmc.caller"


def callers_views(arguments: Sequence[Port], results: Sequence[Port]) -> list[dict[str, Any]]:
    """Each parameter's attributes: none at all if the kernel's own types are the caller's.

    Otherwise every tensor has them, so that their sizes share names.
    """
    ports = [*arguments, *results]
    tensors = [(port, port.folding) for port in ports if port.folding]
    if all(f.changes_nothing and dtype_of_value(port.value).name != "bool" for port, f in tensors):
        return [{} for _ in ports]
    named = {size.symbols for size in _sizes(arguments) if size.factor == 1}
    if any((symbol,) not in named for size in _sizes(ports) for symbol in size.symbols):
        raise Declined("it both folds axes and divides a dynamic size")
    return [{CALLER: _view(port)} if port.folding else {} for port in ports]


def _sizes(ports: Sequence[Port]) -> list[Size]:
    return [size for port in ports if port.folding for size in port.folding.shape]


def _view(port: Port) -> dict[str, Any]:
    assert port.folding is not None
    return {
        "dtype": dtype_of_value(port.value).name,
        "shape": list(map(str, port.folding.shape)),
        "axes": list(map(list, port.folding.groups)),
    }
