"""A derivative as a node of PyTorch's autograd, in eager mode and while a graph is traced alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmc.frontend.autodiff.derivative import Derivative
from gemmc.frontend.torch_backend.program import plain_size
from gemmc.runtime.arrays.torch_arrays import refuse_second_derivative
from gemmc.runtime.dtypes import DTYPES


class JittedFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, *values: Any) -> tuple[Any, ...]:
        results, saved = derivative.forward(values)
        # Autograd notices a change to the tensors that it keeps, and a checkpoint drops them.
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in saved))
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in saved]
        ctx.derivative, ctx.count, ctx.device = derivative, len(values), results[0].device
        flags = zip(results, derivative.differentiable, strict=True)
        ctx.mark_non_differentiable(*(result for result, flag in flags if not flag))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        refuse_second_derivative()

        def zeros(shape: Sequence[Any], dtype: str) -> Any:
            sizes = list(map(plain_size, shape))
            return torch.zeros(sizes, dtype=DTYPES[dtype].torch, device=ctx.device)

        pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        saved = [number if tensor is None else tensor for tensor, number in pairs]
        gradients = ctx.derivative.backward(saved, cotangents, zeros)
        return None, *map(gradients.get, range(ctx.count))
