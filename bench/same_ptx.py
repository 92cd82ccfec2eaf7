"""Tells whether a wide sample of kernels has the same PTX here as at another commit, up to names.

A refactor should change none. This file uses only public names, so that it runs on both trees.
"""

from __future__ import annotations

import argparse
import difflib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import gemmc

ROOT = Path(__file__).parents[1]
_TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "i8": np.int8,
    "u8": np.uint8,
    "i32": np.int32,
}


class Sample(NamedTuple):
    """Each argument is a type and a shape, as in `bf16[m,k]`; a last `.T` transposes it."""

    name: str
    function: Callable[..., Any]
    arguments: str
    configs: tuple[dict[str, Any], ...] = ()


def _plain(a: Any, b: Any) -> Any:
    return a @ b.mT


def _blockwise(depth: int, rows: int) -> Callable[..., Any]:
    def product(a: Any, b: Any, s: Any, t: Any) -> Any:
        return gemmc.scale(a, s, (1, depth)) @ gemmc.scale(b, t, (rows, depth)).T

    return product


def _packed(dtype: str, **options: Any) -> Callable[..., Any]:
    return lambda a, b: gemmc.matmul(gemmc.unpack(a, dtype), gemmc.unpack(b, dtype).T, **options)


def _weight_only(dtype: str, depth: int) -> Callable[..., Any]:
    def product(x: Any, q: Any, s: Any, zero: Any = None) -> Any:
        return (x @ gemmc.scale(gemmc.unpack(q, dtype), s, (1, depth), zero).T).astype(x.dtype)

    return product


def _after(epilogue: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, *inputs: epilogue(a @ b.mT, *inputs)


def _grouped(epilogue: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, ends: epilogue(gemmc.matmul(a, b.mT, ends=ends))


def _swiglu(y: Any) -> Any:
    gate, value = gemmc.split(y, 2)
    return (gemmc.silu(gate) * value).astype("bf16")


def _softmax(y: Any) -> Any:
    powers = gemmc.exp(y - y.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _grouped_blockwise(a: Any, b: Any, s: Any, t: Any, ends: Any) -> Any:
    return gemmc.matmul(gemmc.scale(a, s), gemmc.scale(b, t, (128, 128)).mT, ends=ends)


_BF16, _FP8 = "bf16[m,k] bf16[n,k]", "e4m3[m,k] e4m3[n,k]"
_EXPERTS = "bf16[m,k] bf16[8,n,k] i32[8]"
_SCHEDULES: tuple[dict[str, Any], ...] = (
    {"schedule": "multistage"},
    {"schedule": "pingpong"},
    {"schedule": "cooperative", "cluster": (2, 1)},
    {"split_k": 3},
    {"split_k": "stream"},
)
SAMPLES = [
    Sample("bf16", _plain, _BF16, (*_SCHEDULES, {"atom": "mma"}, {"swap_ab": True})),
    Sample("transposed", _plain, "f16[k,m].T f16[k,n].T"),
    Sample("batched", _plain, "f16[4,m,k] f16[4,n,k]"),
    Sample("cp_async", _plain, "f16[m,k+4] f16[n,k+4]", _SCHEDULES[:2]),
    Sample("unaligned", _plain, "f16[m,k+1] f16[n+1,k+1]"),
    Sample("f32", _plain, "f32[m,k] f32[n,k]"),
    Sample("tf32", lambda a, b: gemmc.matmul(a, b.T, precision="tf32"), "f32[m,k] f32[n,k]"),
    Sample("f64", _plain, "f64[m,k] f64[n,k]"),
    Sample("fp8", _plain, "e4m3[m,k] e5m2[n,k]"),
    Sample("fast_accum", lambda a, b: gemmc.matmul(a, b.T, fast_accum=True), _FP8),
    Sample("f16_sums", lambda a, b: gemmc.matmul(a, b.T, acc="f16"), "f16[m,k] f16[n,k]"),
    Sample("gathered", _plain, "e4m3[k,m].T e4m3[n,k]"),
    Sample("int8", _plain, "u8[m,k] i8[n,k]"),
    Sample("widened", _plain, "bf16[m,k] i8[n,k]"),
    Sample("int4", _packed("i4"), "u8[m,k/2] u8[n,k/2]"),
    Sample("xor", _packed("b1", op="xor_popc"), "u8[m,k/8] u8[n,k/8]"),
    Sample("blockwise", _blockwise(128, 128), f"{_FP8} f32[m,k/128] f32[n/128,k/128]", _SCHEDULES),
    Sample("mxfp8", _blockwise(32, 1), f"{_FP8} e8m0[m,k/32] e8m0[n,k/32]"),
    Sample("w4", _weight_only("u4", 128), "bf16[m,k] u8[n,k/2] bf16[k/128,n].T i8[k/128,n].T"),
    Sample("mxfp4", _weight_only("e2m1", 32), "bf16[m,k] u8[n,k/2] e8m0[n,k/32]"),
    Sample("gelu", _after(lambda y, b: gemmc.gelu(y + b).astype("bf16")), f"{_BF16} bf16[n]"),
    Sample("residual", _after(lambda y, r: (y.astype("e4m3").T, y + r)), f"{_BF16} f32[m,n]"),
    Sample("split", _after(_swiglu), _BF16),
    Sample("gates", lambda x, v, w: gemmc.relu(x @ v.T) * (x @ w.T), f"{_BF16} bf16[n,k]"),
    Sample("pool", _after(lambda y: gemmc.pool(y, (2, 2), "max") - y[1::2, ::2]), _BF16),
    Sample("quantize", _after(lambda y: gemmc.quantize(y, "e4m3", (128, 128))), _BF16),
    Sample("softmax", _after(_softmax), _BF16),
    Sample("experts", _grouped(_swiglu), _EXPERTS, _SCHEDULES[:4]),
    Sample("expert_windows", _grouped(lambda y: gemmc.pool(y, (2, 1))), _EXPERTS),
    Sample("expert_sums", _grouped(lambda y: y.sum(0)), _EXPERTS),
    Sample("groups_of_k", _grouped(gemmc.relu), f"{_BF16} i32[8]"),
    Sample(
        "fp8_experts",
        _grouped_blockwise,
        "e4m3[m,k] e4m3[8,n,k] f32[m,k/128] f32[8,n/128,k/128] i32[8]",
    ),
]


def _kernels() -> Iterator[tuple[str, Sample, str, int, dict[str, Any]]]:
    """Each sample with many rows and with few, for an older GPU, and under each of its configs."""
    older = itertools.cycle(["sm_80", "sm_89"])
    for sample in SAMPLES:
        settings: list[tuple[str, int, dict[str, Any]]]
        settings = [("sm_90a", 2048, {}), ("sm_90a", 16, {}), (next(older), 2048, {})]
        for target, m, config in [*settings, *(("sm_90a", 2048, c) for c in sample.configs)]:
            yield f"{sample.name} {target} m={m} {config or ''}".strip(), sample, target, m, config


def _array(text: str, m: int) -> Any:
    dtype, extents, transpose = re.split(r"[][]", text)
    shape = []
    for extent in extents.split(","):
        extent = re.sub("[nk]", "2048", extent).replace("m", str(m))
        whole, _, divisor = extent.partition("/")
        shape.append(sum(map(int, whole.split("+"))) // int(divisor or 1))
    array = np.empty(shape, _TYPES[dtype])
    return array.T if transpose else array


def _without_names(ptx: str) -> str:
    """Numbers registers and labels in the order of their first use."""
    ptx = re.sub(r"\s*//.*|\s*\.reg .*", "", ptx)
    names: dict[str, int] = {}
    pattern = r"(%[a-z]+|\$L__BB)\d+(_\d+)?"
    return re.sub(pattern, lambda m: f"{m[1]}{names.setdefault(m[0], len(names))}", ptx)


def _compile_all(pattern: str) -> dict[str, str]:
    found = {}
    for name, sample, target, m, config in _kernels():
        if re.search(pattern, name):
            function = gemmc.jit(sample.function, target=target, config=config)
            kernel = function.compile(*(_array(text, m) for text in sample.arguments.split()))
            variant = kernel.program.variants[0]
            modules = getattr(variant, "modules", [variant])  # An older tree has only one.
            found[name] = _without_names("\n".join(module.ptx for module in modules))
    return found


def _start(tree: Path, pattern: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, __file__, "--print", "--only", pattern]
    environment = os.environ | {"PYTHONPATH": str(tree / "python")}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.same_ptx", description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--only", default="", help="a regular expression for the kernels' names")
    parser.add_argument("--diff", action="store_true", help="show how each kernel differs")
    parser.add_argument("--print", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.print:
        json.dump(_compile_all(options.only), sys.stdout)
        return
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        children = [_start(tree, options.only) for tree in (Path(other), ROOT)]
        outputs = [child.communicate()[0] for child in children]
    if any(child.returncode for child in children):
        raise SystemExit("error: a kernel did not compile")
    before, after = map(json.loads, outputs)
    changed = [name for name in after if before[name] != after[name]]
    for name in changed:
        print(f"differs: {name}")
        if options.diff:
            old, new = (ptx[name].splitlines() for ptx in (before, after))
            print(*difflib.unified_diff(old, new, lineterm=""), sep="\n")
    print(f"{len(after) - len(changed)} of {len(after)} kernels are the same")
    raise SystemExit(bool(changed))


if __name__ == "__main__":
    main()
