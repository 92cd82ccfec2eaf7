"""Says how a caller's arrays fold into the tensors of an imported function."""

from __future__ import annotations

# On an argument or a result: {dtype = "bf16", shape = ["d0", "24", "64"], axes = [[0, 1], [2]]},
# the fields of the runtime's `Parameter`.
CALLER = "gemmc.caller"
