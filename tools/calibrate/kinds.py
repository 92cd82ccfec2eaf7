"""The kinds of work that are timed. Their names are part of the format of stored timings."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import gemmc
from gemmc.dialect.hardware.targets import DEFAULT_TARGET
from gemmc.dialect.plan.workload import Sizes, Workload
from gemmc.frontend.jit.kernels import Kernels, Options
from gemmc.frontend.specialize.problem import Problem
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.runtime.dtypes import DTYPES
from gemmc.tools.calibrate.layers import DENSE, EXPERTS, Layer

# An example's sizes, at which every pitch is aligned, that of the scales too.
M, N, K, GROUPS = 256, 512, 1024, 4
_BLOCK = 128
_MOST_ROWS_LOG2, _USUAL_ROWS_LOG2 = 14, 10
# A sustained product's multiplications, and its fewest rows.
_SUSTAINED_WORK_LOG2, _SUSTAINED_ROWS = (33, 38.5), 256


@dataclass(frozen=True)
class Kind:
    """A function, example arguments for it, and its share of the time.

    The layers' K must be a multiple of `k_unit`, and their N of `n_unit`. A weight's gradient sums
    over the tokens. A kind that `is_sustained` has large products, timed under the power limit.
    """

    name: str
    share: int
    function: Callable[..., Any]
    example: Callable[[], Sequence[Any]]
    k_unit: int = 16
    n_unit: int = 16
    is_gradient: bool = False
    is_sustained: bool = False

    @cached_property
    def _specialization(self) -> Specialization:
        found = gemmc.jit(self.function).specialize(*self.example())
        assert isinstance(found, Specialization), "each kind is one kernel"
        return found

    @property
    def problem(self) -> Problem:
        return self._specialization.problem

    @cached_property
    def workload(self) -> Workload:
        return Kernels(Options({})).tuning_key(self._specialization, DEFAULT_TARGET).workload

    def draw(self, generator: random.Random) -> Sizes:
        """A layer at some number of tokens, most often where the choice of config is hardest."""
        layers = DENSE if self.workload.tiles.are_uniform else EXPERTS
        fitting = [each for each in layers if each.k % self.k_unit == each.n % self.n_unit == 0]
        n, k, experts = generator.choice(fitting)
        tokens = round(2 ** generator.triangular(-1, _MOST_ROWS_LOG2 + 0.5, _USUAL_ROWS_LOG2)) or 1
        if self.is_sustained:
            tokens = round(2 ** generator.uniform(*_SUSTAINED_WORK_LOG2) / (n * k))
            tokens = min(max(tokens, _SUSTAINED_ROWS), 2**_MOST_ROWS_LOG2)
        if self.is_gradient:
            return Sizes(n, k, 128 + 4 * tokens, experts)
        return Sizes(tokens * min(experts, 4), n, k, experts)

    def rows_of(self, sizes: Sizes) -> int:
        """The tokens, once for each expert that they go to."""
        return sizes.k if self.is_gradient else sizes.m

    def layer_of(self, sizes: Sizes) -> Layer:
        n, k = (sizes.m, sizes.n) if self.is_gradient else (sizes.n, sizes.k)
        return Layer(n, k, sizes.batch)


def _array(dtype: str, *shape: int) -> Any:
    return np.zeros(shape, DTYPES[dtype].numpy)


def _operands(dtype: str, *groups: int) -> list[Any]:
    return [_array(dtype, M, K), _array(dtype, *groups, N, K)]


def _transposed() -> list[Any]:
    return [_array("bf16", K, M).T, _array("bf16", K, N).T]


def _block_scales(*groups: int) -> list[Any]:
    return [_array("f32", M, K // _BLOCK), _array("f32", *groups, N // _BLOCK, K // _BLOCK)]


def _four_bit_weight(*groups: int) -> Any:
    tensors = _array("i32", *groups, N, K // 8), _array("bf16", *groups, N, K // _BLOCK)
    return gemmc.load_weight(
        "compressed-tensors", weight_packed=tensors[0], weight_scale=tensors[1], group_size=_BLOCK
    )


def _fp8_weight() -> Any:
    scales = _block_scales()[1]
    return gemmc.load_weight("fp8-block", weight=_array("e4m3", N, K), weight_scale_inv=scales)


def _int8_weight() -> Any:
    tensors = {"weight": _array("i8", N, K), "weight_scale": _array("bf16", N, 1)}
    return gemmc.load_weight("compressed-tensors", **tensors)


def _nvfp4_weight() -> Any:
    scales = {"weight_scale": _array("e4m3", N, K // 16), "weight_scale_2": _array("f32", 1)}
    return gemmc.load_weight("modelopt", weight=_array("u8", N, K // 2), **scales)


def _pruned(dtype: str) -> list[Any]:
    x, w = _operands(dtype)
    return [x, gemmc.load_weight("2:4", weight=w)]


def linear(x: Any, w: Any) -> Any:
    return (x @ w.T).astype("bf16")


def gelu(x: Any, w: Any, bias: Any) -> Any:
    return gemmc.gelu(x @ w.T + bias, approximate="tanh").astype("bf16")


def residual(x: Any, w: Any, addend: Any) -> Any:
    return (x @ w.T + addend).astype("bf16")


def swiglu(x: Any, gate: Any, up: Any) -> Any:
    return (gemmc.silu(x @ gate.T) * (x @ up.T)).astype("bf16")


def tf32(x: Any, w: Any) -> Any:
    return gemmc.matmul(x, w.T, precision="tf32")


def row_scaled(x: Any, w: Any, x_scales: Any, w_scales: Any) -> Any:
    return linear(*(gemmc.scale(v, s, block=(1, None)) for v, s in ((x, x_scales), (w, w_scales))))


def token_scaled(x: Any, w: Any, x_scales: Any) -> Any:
    return linear(gemmc.scale(x, x_scales, block=(1, None)), w)


def experts(x: Any, w: Any, ends: Any) -> Any:
    return gemmc.matmul(x, w.mT, ends=ends).astype("bf16")


def blockwise(x: Any, w: Any, x_scales: Any, w_scales: Any, ends: Any = None) -> Any:
    x = gemmc.scale(x, x_scales, block=(1, _BLOCK))
    return experts(x, gemmc.scale(w, w_scales, block=(_BLOCK, _BLOCK)), ends)


def gated_experts(x: Any, w: Any, ends: Any, token: Any) -> Any:
    gate, value = gemmc.split(gemmc.matmul(x[token], w.mT, ends=ends), 2)
    return (gemmc.silu(gate) * value).astype("bf16")


def gated_blockwise(x: Any, w: Any, x_scales: Any, w_scales: Any, ends: Any, token: Any) -> Any:
    x = gemmc.scale(x, x_scales, block=(1, _BLOCK))
    return gated_experts(x, gemmc.scale(w, w_scales, block=(_BLOCK, _BLOCK)), ends, token)


def _row_scales() -> list[Any]:
    return [_array("f32", M, 1), _array("f32", N, 1)]


def _ends() -> Any:
    return _array("i32", GROUPS)


def _routing() -> list[Any]:
    return [_ends(), _array("i64", M)]


# The first is small, since nothing is timed while it compiles.
_KINDS = (
    Kind("tf32", 2, tf32, lambda: _operands("f32")),
    Kind("int8 by rows", 3, row_scaled, lambda: _operands("i8") + _row_scales()),
    Kind("residual", 4, residual, lambda: [*_operands("bf16"), _array("bf16", M, N)]),
    Kind("fp8 by rows", 6, row_scaled, lambda: _operands("e4m3") + _row_scales()),
    Kind("input gradient", 7, linear, lambda: [_array("bf16", M, K), _array("bf16", K, N).T]),
    Kind("gelu", 12, gelu, lambda: [*_operands("bf16"), _array("bf16", N)]),
    Kind("fp8 by blocks", 13, blockwise, lambda: _operands("e4m3") + _block_scales(), _BLOCK),
    Kind("linear", 22, linear, lambda: _operands("bf16")),
    Kind("weight gradient", 7, linear, _transposed, is_gradient=True),
    Kind("swiglu", 6, swiglu, lambda: [*_operands("bf16"), _array("bf16", N, K)]),
    Kind("4-bit weights", 8, linear, lambda: [_array("bf16", M, K), _four_bit_weight()], _BLOCK),
    Kind(
        "fp8 by 4-bit weights",
        3,
        token_scaled,
        lambda: [_array("e4m3", M, K), _four_bit_weight(), _array("f32", M, 1)],
        _BLOCK,
    ),
    Kind("fp8 weights", 3, linear, lambda: [_array("bf16", M, K), _fp8_weight()], _BLOCK),
    Kind("int8 weights", 2, linear, lambda: [_array("bf16", M, K), _int8_weight()], _BLOCK),
    Kind("nvfp4 weights", 2, linear, lambda: [_array("bf16", M, K), _nvfp4_weight()], _BLOCK),
    Kind("experts", 5, experts, lambda: [*_operands("bf16", GROUPS), _ends()]),
    Kind(
        "fp8 experts",
        3,
        blockwise,
        lambda: [*_operands("e4m3", GROUPS), *_block_scales(GROUPS), _ends()],
        _BLOCK,
    ),
    Kind("gated experts", 5, gated_experts, lambda: _operands("bf16", GROUPS) + _routing()),
    Kind(
        "gated fp8 experts",
        3,
        gated_blockwise,
        lambda: [*_operands("e4m3", GROUPS), *_block_scales(GROUPS), *_routing()],
        _BLOCK,
        2 * _BLOCK,
    ),
    Kind(
        "4-bit experts",
        3,
        experts,
        lambda: [_array("bf16", M, K), _four_bit_weight(GROUPS), _ends()],
        _BLOCK,
    ),
    Kind(
        "gated 4-bit experts",
        3,
        gated_experts,
        lambda: [_array("bf16", M, K), _four_bit_weight(GROUPS), *_routing()],
        _BLOCK,
        _BLOCK,
    ),
    Kind("2:4 weights", 3, linear, lambda: _pruned("bf16"), _BLOCK),
    Kind("2:4 fp8 weights", 3, linear, lambda: _pruned("e4m3"), _BLOCK),
    Kind("2:4 int8 weights", 2, linear, lambda: _pruned("i8"), _BLOCK),
    Kind("sustained", 12, linear, lambda: _operands("bf16"), is_sustained=True),
    Kind(
        "expert gradient",
        4,
        experts,
        lambda: [*_transposed(), _ends()],
        is_gradient=True,
        is_sustained=True,
    ),
    Kind(
        "sustained experts",
        5,
        experts,
        lambda: [*_operands("bf16", GROUPS), _ends()],
        is_sustained=True,
    ),
    Kind(
        "sustained gated experts",
        5,
        gated_experts,
        lambda: _operands("bf16", GROUPS) + _routing(),
        is_sustained=True,
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}
