"""gemmc compiles matrix products, and the work around them, into GPU kernels.

Names load on first use, so that `import gemmc.runtime` brings in none of the compiler.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmc import nn as nn
    from gemmc import runtime
    from gemmc.frontend.compile.compiler import compile
    from gemmc.frontend.jit.blas import gemm
    from gemmc.frontend.jit.function import jit
    from gemmc.frontend.tracing.functions import (
        abs,
        clip,
        cos,
        erf,
        exp,
        gelu,
        iota,
        log,
        maximum,
        minimum,
        relu,
        round,
        rsqrt,
        sigmoid,
        silu,
        sin,
        sqrt,
        tanh,
        where,
    )
    from gemmc.frontend.tracing.matmul_functions import matmul, per_group, scale, unpack
    from gemmc.frontend.tracing.shape_functions import (
        concatenate,
        logsumexp,
        pool,
        quantize,
        split,
        take_along_axis,
    )
    from gemmc.frontend.weights.checkpoints import load_weight
    from gemmc.runtime.errors import Error

__all__ = [
    "Error",
    "abs",
    "clip",
    "compile",
    "concatenate",
    "cos",
    "erf",
    "exp",
    "gelu",
    "gemm",
    "iota",
    "jit",
    "load_weight",
    "log",
    "logsumexp",
    "matmul",
    "maximum",
    "minimum",
    "per_group",
    "pool",
    "quantize",
    "relu",
    "round",
    "rsqrt",
    "runtime",
    "scale",
    "sigmoid",
    "silu",
    "sin",
    "split",
    "sqrt",
    "take_along_axis",
    "tanh",
    "unpack",
    "where",
]

# Every other public name is an elementwise function for use in traced code.
_HOMES = {
    "Error": "runtime.errors",
    "compile": "frontend.compile.compiler",
    "gemm": "frontend.jit.blas",
    "jit": "frontend.jit.function",
    "load_weight": "frontend.weights.checkpoints",
    **dict.fromkeys(
        ("matmul", "per_group", "scale", "unpack"), "frontend.tracing.matmul_functions"
    ),
    **dict.fromkeys(
        ("concatenate", "logsumexp", "pool", "quantize", "split", "take_along_axis"),
        "frontend.tracing.shape_functions",
    ),
}

if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept any misspelling.

    def __getattr__(name):
        if name in ("nn", "runtime"):  # `__all__` lacks the first, which needs PyTorch.
            return _import_module(f"gemmc.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'gemmc' has no attribute '{name}'")
        home = _import_module(f"gemmc.{_HOMES.get(name, 'frontend.tracing.functions')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return __all__
