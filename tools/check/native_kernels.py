"""Checks each kind of a target's mainloops against NumPy, on the GPU.

`runtime/devices/check_process.py` starts this, and watches it. A kernel is the planner's choice for
a large problem, but for the fields that make its kind. The data is small whole numbers, so every
sum is exact and the results must be equal.
"""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gemmc.dialect.hardware.targets import Target, find_target
from gemmc.dialect.ir.casts import Array
from gemmc.dialect.plan.config import Preset
from gemmc.frontend.jit.function import Jitted, jit
from gemmc.frontend.tracing.matmul_functions import matmul, scale, unpack
from gemmc.runtime import Kernel
from gemmc.runtime.devices.architectures import model_of
from gemmc.runtime.devices.check_process import (
    FAILED,
    PASSED,
    PREPARING,
    RUNNING,
    UNDECIDED,
    announce,
    end_if_orphaned,
)
from gemmc.runtime.devices.driver import use_device
from gemmc.runtime.devices.gpu import open_gpu
from gemmc.runtime.dtypes import DTYPES, is_signless_scale
from gemmc.runtime.errors import Error
from gemmc.tools.check.bricks import swizzled

# The rows of A and of B that a kernel is planned for, and its K.
_LARGE = (4096, 4096, 4096)
# They are so many times those of the problem that shows the arrays' types and layouts.
_GROWTH = 16
# Every SM takes more tiles than it has accumulators.
_WAVES = 3
_EXPERTS = 3
# The driver, Python and `ptxas` say so when the machine is at fault and the kernel is not.
_SHORTAGE = re.compile(r"out.of.memory|allocate|no space|UNAVAILABLE|_MPS_|cannot run|killed", re.I)
# The values 0, 1 and 2 in e2m1, whose sign is the bit above them.
_E2M1_CODES = np.array([0, 2, 4], np.uint8)


@dataclass(frozen=True)
class Operand:
    """A matrix of [rows, K], with a scale of type `scales` for each `block`, if it has one."""

    dtype: str
    scales: str = ""
    block: tuple[int, int] = (1, 1)
    is_k_major: bool = True
    is_swizzled: bool = False

    def drawn(self, random: np.random.Generator, *shape: int) -> tuple[Array, Any, Array]:
        """Its array, that of its scales, and the values that they stand for."""
        values = random.integers(-2, 3, shape, np.int8)
        if DTYPES[self.dtype].packed:
            codes = values.view(np.uint8) & 15
            if self.dtype == "e2m1":
                codes = _E2M1_CODES[np.abs(values)] | codes & 8
            stored = codes[..., 0::2] | codes[..., 1::2] << 4
        else:
            stored = values.astype(DTYPES[self.dtype].numpy, order="C" if self.is_k_major else "F")
        if not self.scales:
            return stored, None, values.astype(np.float32)
        (rows, k), (height, depth) = shape, self.block
        factors = random.integers(1, 3, (-(-rows // height), k // depth)).astype(np.float32)
        spread = factors.repeat(height, 0)[:rows].repeat(depth, 1)
        if is_signless_scale(self.scales, self.block):
            # The PTX ISA does not promise that a GPU ignores these signs.
            factors *= random.choice([-1, 1], factors.shape)
        scales = factors.astype(DTYPES[self.scales].numpy)
        return stored, swizzled(scales) if self.is_swizzled else scales, values * spread

    def traced(self, x: Any, scales: Any) -> Any:
        x = unpack(x, self.dtype) if DTYPES[self.dtype].packed else x
        return scale(x, scales, block=self.block, swizzled=self.is_swizzled) if self.scales else x


@dataclass(frozen=True)
class Case:
    name: str
    a: Operand
    b: Operand
    preset: Preset = field(default_factory=dict)
    result: str = "bf16"
    is_grouped: bool = False

    def jitted(self, target: str) -> Jitted:
        def product(a: Any, a_scales: Any, b: Any, b_scales: Any, ends: Any) -> Any:
            a, b = self.a.traced(a, a_scales), self.b.traced(b, b_scales)
            return matmul(a, b.mT, ends=ends).astype(self.result)

        return jit(product, target=target, config={"split_k": 1} | self.preset)

    def example(self) -> list[Any]:
        """The arguments of a large problem, without data."""

        def grown(x: Array) -> Array:
            return np.empty_like(x, shape=(*x.shape[:-2], *(_GROWTH * n for n in x.shape[-2:])))

        small, _ = self.problem(*(size // _GROWTH for size in _LARGE))
        return [grown(x) if np.ndim(x) > 1 else x for x in small]

    def sizes(self, kernel: Kernel, sms: int) -> tuple[int, int, int]:
        """Several waves of tiles with ragged edges, and more k-tiles than stages."""
        config = kernel.config
        rows, columns, depth = config["tile"]
        if config["swap_ab"]:
            rows, columns = columns, rows
        k_tiles = config["stages"] + 1
        # One more row of tiles leaves a last wave that is part full.
        m, n = (sms + 1) * rows - 16, _WAVES * columns - 16
        return m, n, -(-k_tiles * depth // 512) * 512

    def problem(self, m: int, n: int, k: int) -> tuple[list[Any], Callable[[], Array]]:
        """The arguments, and what gives their result."""
        random = np.random.default_rng(0)
        *a, lhs = self.a.drawn(random, m, k)
        *b, rhs = self.b.drawn(random, *[_EXPERTS] * self.is_grouped, n, k)
        # One group is empty, and the others meet inside a tile.
        ends = np.array([m // 3 + 5] * (_EXPERTS - 1) + [m], np.int32)

        def expected() -> Array:
            matrices = rhs if self.is_grouped else [rhs] * _EXPERTS
            groups = zip(np.split(lhs, ends[:-1]), matrices, strict=True)
            exact: Array = np.concatenate([x @ w.T for x, w in groups])
            return exact.astype(DTYPES[self.result].numpy)

        return [*a, *b, ends if self.is_grouped else None], expected


def cases_for(target: Target) -> Iterator[Case]:
    bf16, transposed, int8 = Operand("bf16"), Operand("f16", is_k_major=False), Operand("i8")
    yield Case("bf16", bf16, bf16, {"cluster": (1, 1)})
    if target.max_cluster > 1:
        yield Case("transposed f16 in pairs", transposed, transposed, {"cluster": (2, 1)}, "f32")
    elif target.has_register_trading:
        yield Case("transposed f16", transposed, transposed, {"schedule": "pingpong"}, "f32")
    yield Case("int8 with K split", int8, int8, {"split_k": 3}, "i32")
    yield Case("grouped bf16", bf16, bf16, is_grouped=True)
    for name, operand in (
        ("MXFP8", Operand("e4m3", "e8m0", (1, 32))),
        ("MXFP4", Operand("e2m1", "e8m0", (1, 32))),
        ("NVFP4", Operand("e2m1", "e4m3", (1, 16))),
        ("NVFP4 with swizzled scales", Operand("e2m1", "e4m3", (1, 16), is_swizzled=True)),
    ):
        yield Case(name, operand, operand)
    yield Case(
        "blockwise fp8", Operand("e4m3", "f32", (1, 128)), Operand("e4m3", "f32", (128, 128))
    )
    yield Case("int4 weights", bf16, Operand("i4", "bf16", (1, 128)))


def check(case: Case, target: str, sms: int) -> None:
    """Raises an `Error` if the kernel does not give NumPy's result."""
    announce(PREPARING, f"compiling the kernel for {case.name}")
    kernel = case.jitted(target).compile(*case.example())
    arguments, expected = case.problem(*case.sizes(kernel, sms))
    announce(RUNNING, f"the kernel for {case.name}")
    found = kernel(*(each for each in arguments if each is not None))
    announce(PREPARING, f"comparing the result for {case.name}")
    if wrong := np.count_nonzero(found != expected()):
        raise Error(f"{wrong:,} of {found.size:,} elements are wrong")


def main(ordinal: int, model: str) -> None:
    end_if_orphaned()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["GEMMC_DEVICE"] = "cuda"
    try:
        use_device(ordinal)
        if str(found := model_of(0)) != model:
            raise Error(f"CUDA_VISIBLE_DEVICES has changed, so a new process sees {found} there")
        gpu = open_gpu(0)
        target, sms = find_target(gpu.targets[0]), gpu.card.sms
    except Error as error:
        return announce(UNDECIDED, str(error))
    for case in cases_for(target):
        try:
            check(case, target.name, sms)
        except (Error, MemoryError, OSError) as error:
            is_fault = isinstance(error, Error) and not _SHORTAGE.search(str(error))
            reason = f"for {case.name}, {str(error) or 'memory ran out'}"
            return announce(FAILED if is_fault else UNDECIDED, reason)
    return announce(PASSED)
