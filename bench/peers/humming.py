"""Humming 0.1.19, with the config that it chooses."""

from __future__ import annotations

import importlib
import json
import os
from functools import partial
from typing import Any

import torch

from bench.peers.peer import Call, Peer, is_installed, optional
from bench.peers.quantised import Quantised

_TYPES = {"u4": "uint4", "u8": "uint8", "e4m3": "float8e4m3", "e2m1": "float4e2m1"}
_INPUT_TYPES = {torch.int8: "int8", torch.float8_e4m3fn: "float8e4m3"}

# Otherwise each worker's import starts further interpreters, to build helpers that its wheel holds.
os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")


def humming(x: Any, weight: Quantised, x_scales: Any = None) -> list[Peer]:
    """`x` is bf16, or has 8 bits and a scale for each row."""
    if not is_installed("humming") or weight.element not in _TYPES or weight.groups is not None:
        return []
    return [optional("Humming", partial(_prepare, x, weight, x_scales))]


def _prepare(x: Any, weight: Quantised, x_scales: Any) -> Call:
    inputs = None if x_scales is None else {"dtype": _INPUT_TYPES[x.dtype]}
    loaded = layer(weight, *checkpoint(weight), inputs)
    return partial(
        loaded, x, input_scale=x_scales, tuning_config=json.dumps(tuning(loaded, len(x)))
    )


def layer(like: Quantised, scheme: Any, tensors: Any, inputs: Any = None, **more: Any) -> Any:
    layers = importlib.import_module("humming.layer")
    with torch.device(like.codes.device):
        made = layers.HummingLayer(
            *like.codes.shape, scheme, inputs, torch_dtype=torch.bfloat16, **more
        )
    made.load_from_tensors(tensors)
    made.transform()
    return made


def tuning(loaded: Any, rows: int, kind: str = "dense") -> Any:
    """The config for so many rows. Left to itself, Humming would compile for every number."""
    tune = importlib.import_module("humming.tune")
    return tune.get_heuristics_config(loaded.humming_config, rows, gemm_type=kind)


def checkpoint(weight: Quantised) -> tuple[dict[str, Any], dict[str, Any]]:
    """Humming's description of the weight, and its tensors."""
    scheme: dict[str, Any] = {"dtype": _TYPES[weight.element]}
    tensors = {"weight": weight.words(), "weight_scale": weight.scales}
    if weight.scales.shape[1] > 1:
        scheme["group_size"] = weight.group_size
    if weight.scales.dtype == torch.uint8:
        scheme["scale_dtype"] = "float8e8m0"
        tensors["weight_scale"] = weight.scales.view(torch.float8_e8m0fnu)
    if weight.global_scale is not None:
        scheme |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        tensors["weight_scale_2"] = weight.global_scale
    return scheme, tensors
