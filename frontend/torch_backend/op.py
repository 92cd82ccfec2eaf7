"""`torch.ops.gemmc.run`, the op that stands for a kernel in PyTorch's graphs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gemmc.frontend.jit import Jitted
from gemmc.frontend.torch_backend import background
from gemmc.frontend.torch_backend.program import Program
from gemmc.runtime.dtypes import DTYPES

# `torch.library.custom_op` would wrap every call in several layers of Python.
_library = torch.library.Library("gemmc", "DEF")
# A kernel takes any strides, so Inductor may choose them.
_library.define(
    "run(str program, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
RUN = torch.ops.gemmc.run.default


@functools.cache
def load(text: str) -> tuple[Program, Jitted]:
    program = Program.parse(text)
    return program, program.jitted()


def _run(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    program, function = load(text)
    background.wait_for(function)
    return list(function(*program.arguments(tensors, numbers)))


def _fake(text: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    program, _ = load(text)
    shapes = program.result_shapes([tensor.shape for tensor in tensors])
    return [
        tensors[0].new_empty(shape, dtype=DTYPES[dtype].torch)
        for dtype, shape in zip(program.result_types(), shapes, strict=True)
    ]


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake(RUN, _fake, lib=_library)
