"""The `torch.compile` backend. Products and their epilogues become kernels; Inductor does the rest.

Nothing else in gemmc imports this package until PyTorch compiles, traces or trains.
"""

from gemmc.frontend.torch_backend import cpp_wrapper, linear_op  # noqa: F401 (they define ops)
from gemmc.frontend.torch_backend.backend import compile_graph
from gemmc.frontend.torch_backend.report import reporting

__all__ = ["compile_graph", "reporting"]
