"""QuACK 0.6.5 on Hopper. Each of its configs is a peer, so that its best one counts."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from bench.peers.peer import Call, Peer, is_installed, optional
from bench.peers.quantised import Quantised, packed


class Config(NamedTuple):
    """The fields of its `GemmConfig` that we vary."""

    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    pingpong: bool = False

    def __str__(self) -> str:
        schedule = " pingpong" * self.pingpong
        return f"{self.tile_m}x{self.tile_n} in {self.cluster_m}x{self.cluster_n}{schedule}"

    def bound(self, run: Callable[[Any, Any], Any]) -> Call:
        """`run` takes QuACK's interface, and this config in its terms."""
        interface = importlib.import_module("quack.gemm_interface")
        chosen = interface.GemmConfig(**self._asdict(), is_dynamic_persistent=False)
        return partial(run, interface, chosen)


_CONFIGS = (
    *(Config(128, n, 2, 1, pingpong=True) for n in (128, 160, 192, 208)),
    *(Config(m, n, 1, 2, pingpong=True) for m, n in ((128, 192), (192, 128))),
    *(Config(m, n, 1, 2) for m, n in ((128, 256), (256, 128), (256, 192))),
    *(Config(m, n, 2, 1) for m, n in ((128, 256), (256, 192))),
)
_GATED_TILE_UNIT = 32


def dense(a: Any, b: Any) -> list[Peer]:
    """`a @ b`."""
    out = a.new_empty(len(a), b.shape[1])

    def run(interface: Any, config: Any) -> Any:
        # Below the autotuner, which takes no config.
        interface.gemm_tuned.fn(a, b, out, config=config)
        return out

    return _with_each(_CONFIGS, run)


def swiglu(a: Any, b: Any) -> list[Peer]:
    """The gates and their partners alternate in the columns of `b`."""

    def run(interface: Any, config: Any) -> Any:
        return interface.gemm_gated(a, b, activation="swiglu", store_preact=False, config=config)[1]

    return _with_each([each for each in _CONFIGS if each.tile_n % _GATED_TILE_UNIT == 0], run)


def w4a16(x: Any, weight: Quantised) -> list[Peer]:
    """For 4-bit integers in groups of 128, with the config that it chooses."""

    def prepare() -> Call:
        module = importlib.import_module("quack.gemm_w4")
        arrays = module.prepare_w4_weight(packed(weight.codes, 4), weight.scales, "int4")
        return partial(module.gemm_w4a16, x, *arrays, wformat="int4")

    is_taken = weight.element == "u4" and weight.group_size == 128 and weight.groups is None
    return [optional("QuACK", prepare)] if is_taken and runs_here() else []


def _with_each(configs: Sequence[Config], run: Callable[[Any, Any], Any]) -> list[Peer]:
    if not runs_here():
        return []
    return [optional(f"QuACK {each}", partial(each.bound, run)) for each in configs]


def runs_here() -> bool:
    return is_installed("quack") and torch.cuda.get_device_capability()[0] == 9
