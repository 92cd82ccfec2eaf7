"""The Triton kernel that vLLM 0.26 runs experts of bf16 with, and its configs."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_FUNCTIONS = (
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_default_config",
)
_NOT_QUANTISED = (False,) * 5


@functools.cache
def _module() -> Any:
    """Only the functions that we call, since the file's imports would load the whole engine."""
    package = importlib.util.find_spec("vllm")
    assert package and package.submodule_search_locations
    namesakes = Path(next(iter(package.submodule_search_locations))).rglob("fused_moe.py")
    path = next(each for each in namesakes if each.with_name("configs").is_dir())
    tree = ast.parse(path.read_text())
    tree.body = [each for each in tree.body if getattr(each, "name", None) in _FUNCTIONS]
    sys.modules["vllm_fused_moe"] = module = ModuleType("vllm_fused_moe")
    vars(module).update(
        __file__=str(path),
        torch=torch,
        triton=importlib.import_module("triton"),
        tl=importlib.import_module("triton.language"),
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(is_rocm=lambda: False),
        Any=Any,
    )
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def configs(tokens: int, top: int, count: int, width: int, inner: int) -> list[dict[str, int]]:
    """Its default, the same twice as wide, and what it has tuned on any Hopper card."""
    default = _module().get_default_config(tokens, count, inner, width, top, None)
    found = [default, default | {"BLOCK_SIZE_N": 2 * default["BLOCK_SIZE_N"], "num_stages": 4}]
    folder = Path(_module().__file__).with_name("configs")
    for card in ("H100_80GB_HBM3", "H200"):
        for path in folder.glob(f"E={count},N={inner},device_name=NVIDIA_{card}.json"):
            table = json.loads(path.read_text())
            found.append(table[min(filter(str.isdigit, table), key=lambda m: abs(int(m) - tokens))])
    return found


def product(
    a: Any, stack: Any, out: Any, weights: Any, sorting: Sequence[Any], config: dict[str, int]
) -> None:
    """`out` is `[T, top, N]`. `a` has a row for each token, or with `weights` for each choice."""
    uses = (False, out.shape[1]) if weights is None else (True, 1)
    _module().invoke_fused_moe_triton_kernel(
        *(a, stack, out, None, None, weights, *sorting),
        *(*uses, config, _module().tl.bfloat16, *_NOT_QUANTISED),
    )
