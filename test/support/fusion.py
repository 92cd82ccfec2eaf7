"""Runs the PyTorch backend's pass on a function's ATen graph, and checks it against eager mode."""

import torch
from support.arrays.tensors import assert_close
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from gemmc.frontend.torch_backend.aten.nodes import op_name
from gemmc.frontend.torch_backend.fusion import fuse_products
from gemmc.frontend.torch_backend.op import RUN

_BOOKKEEPING = {"view", "_unsafe_view", "reshape", "permute", "getitem", "sym_size", "expand"}
_BOOKKEEPING |= {"squeeze", "unsqueeze"}


class Fusion:
    """`kept` names the ops that are left for Inductor."""

    def __init__(self, function, arguments, expected=None, mode="fake", tolerance=1e-2):
        module = make_fx(lambda *given: function(*given), select_decomp_table(), tracing_mode=mode)(
            *arguments
        )
        module.graph.eliminate_dead_code()
        self.entries = fuse_products(module.graph)
        module.graph.lint()
        module.recompile()
        self.module = module
        calls = [n for n in module.graph.nodes if isinstance(n.meta.get("val"), torch.Tensor)]
        names = [op_name(node) for node in calls if node.op == "call_function"]
        self.kept = [name for name in names if name not in _BOOKKEEPING]
        copies = [argument.clone() for argument in arguments]
        wanted = function(*copies) if expected is None else expected
        assert_close(module(*arguments), wanted, tolerance)

    @property
    def calls(self):
        return self.module.graph.find_nodes(op="call_function", target=RUN)

    @property
    def kernel(self):
        (entry,) = self.entries
        return entry
