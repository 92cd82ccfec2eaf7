"""Layers that each format's maker has quantised and packed, and the values that it reads back."""

import importlib.util
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch


class Made(NamedTuple):
    format: str
    tensors: dict[str, Any]
    value: Any
    options: dict[str, Any]


def _source_file(package, path, *unused_imports):
    """One file of an installed package, without the rest or what only the rest needs."""
    if not (found := importlib.util.find_spec(package)):
        pytest.skip(f"{package} is not installed")
    spec = importlib.util.spec_from_file_location("packer", Path(found.origin).parent / path)
    module = importlib.util.module_from_spec(spec)
    absent = mock.Mock(try_import=lambda name: (None, "absent"), get_best_device=lambda: "cpu")
    absent.pytorch_utils.Conv1D = type(None)
    with pytest.MonkeyPatch.context() as patch:
        for name in unused_imports:
            patch.setitem(sys.modules, name, absent)
        spec.loader.exec_module(module)
    return module


def _rounded_layer(w, bits, groups):
    """These packers take a layer whose values are rounded already, with its scales and zeros."""
    shape = len(w), int(groups.max()) + 1
    scales = 2.0 ** (torch.randint(-1, 1, shape) - bits - 1)
    zeros = torch.randint(-2, 3, shape).float() + 2 ** (bits - 1)
    s, z = scales[:, groups], zeros[:, groups]
    layer = torch.nn.Linear(w.shape[1], len(w), bias=False).requires_grad_(False)
    layer.weight.data = (((w / s + z).round().clamp(0, 2**bits - 1) - z) * s).half()
    return layer, scales.half(), zeros.half()


def autogptq(w, bits=4, group=32, desc_act=False):
    kernels = ("autogptq_cuda_64", "autogptq_cuda_256")
    source = _source_file(
        "auto_gptq", "nn_modules/qlinear/qlinear_cuda.py", "transformers", *kernels
    )
    n, k = w.shape
    groups = (torch.randperm(k) if desc_act else torch.arange(k)) // group
    packed = source.QuantLinear(bits, group, k, n, bias=False)
    packed.pack(*_rounded_layer(w, bits, groups), groups.int())
    tensors = packed.state_dict()
    return Made("gptq", tensors, packed.float()(torch.eye(k)).T, {})


def autoawq(w, group=32):
    utilities = (f"awq.utils.{name}" for name in ("module", "utils", "packing_utils"))
    source = _source_file("awq", "modules/linear/gemm.py", "awq.modules.triton.gemm", *utilities)
    layer, scales, zeros = _rounded_layer(w, 4, torch.arange(w.shape[1]) // group)
    packed = source.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
    unpacking = _source_file("awq", "utils/packing_utils.py")
    value = unpacking.dequantize_gemm(**packed.state_dict(), bits=4, group_size=group)
    return Made("awq", packed.state_dict(), value.T.float(), {"group_size": group})


def calibrate(layer):
    """Fits the scales of a layer to which compressed-tensors has given a scheme."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, w = layer.quantization_scheme.weights, layer.weight.detach()
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = w.reshape(rows, len(w) // rows, columns, -1)
    outer = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = outer = generate_gparam(w.min(), w.max())
    fitted = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, outer)
    for tensor, found in zip((layer.weight_scale, layer.weight_zero_point), fitted, strict=True):
        tensor.data = found.reshape(tensor.shape).to(tensor.dtype)
    for name, value in (("input_scale", 1 / 32), ("input_global_scale", 300)):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(value)


def compressed_tensors(w, preset, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import compress_module, decompress_module

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    layer = torch.nn.Linear(w.shape[1], len(w), bias=False).requires_grad_(False)
    layer.weight.data, layer.quantization_scheme = w.clone(), scheme
    quantization.initialize_module_for_quantization(layer, scheme)
    calibrate(layer)
    compress_module(layer)
    tensors = {name: t.clone() for name, t in layer.state_dict().items() if "input" not in name}
    decompress_module(layer)
    options = {"group_size": scheme.weights.group_size, "block": scheme.weights.block_structure}
    return Made("compressed-tensors", tensors, layer.weight.data, options)


def _in_bytes(w, **changes):
    """Beside fp8 activations, it leaves 4-bit values unpacked."""
    layer = compressed_tensors(w, "W4AFP8", **changes)
    return layer._replace(options=layer.options | {"bits": 4})


def modelopt(w, algorithm):
    types = pytest.importorskip("modelopt.torch.quantization.qtensor")
    if algorithm == "NVFP4":
        values, scales, outer = types.NVFP4QTensor.quantize(w, 16)
        value = values.dequantize(scale=scales, double_scale=outer, block_sizes={-1: 16})
        extra = {"weight_scale_2": outer}
    else:
        kind = types.MXFP8QTensor if algorithm == "MXFP8" else types.FP8QTensor
        values, scales = kind.quantize(w, **{"axis": 0} if "CHANNEL" in algorithm else {})
        value, extra = values.dequantize(scale=scales), {}
        scales = scales.squeeze()  # As it exports them.
    tensors = {"weight": values._quantized_data, "weight_scale": scales, **extra}
    return Made("modelopt", tensors, value, {})


def bitsandbytes(w, **options):
    functions = pytest.importorskip("bitsandbytes.functional")
    values, state = functions.quantize_4bit(w, **{"quant_type": "nf4"} | options)
    tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return Made("nf4", {"weight": values, **tensors}, functions.dequantize_4bit(values, state), {})


_CHANNEL = {"strategy": "channel", "group_size": None}
_TENSOR = {"strategy": "tensor", "group_size": None}
_BLOCK = {"strategy": "block", "group_size": None, "block_structure": [32, 64]}
_CT = compressed_tensors
MAKERS = {
    "gptq-4": autogptq,
    "gptq-8": partial(autogptq, bits=8),
    "gptq-4-reordered": partial(autogptq, desc_act=True),
    "gptq-8-reordered": partial(autogptq, bits=8, desc_act=True),
    "awq": autoawq,
    "ct-4": partial(_CT, preset="W4A16"),
    "ct-4-zeros": partial(_CT, preset="W4A16_ASYM", group_size=32),
    "ct-4-channel": partial(_CT, preset="W4A16", **_CHANNEL),
    "ct-4-tensor-zero": partial(_CT, preset="W4A16_ASYM", **_TENSOR),
    "ct-4-bytes": _in_bytes,
    "ct-4-bytes-zeros": partial(_in_bytes, symmetric=False, **_CHANNEL),
    "ct-4-bytes-block": partial(_in_bytes, **_BLOCK),
    "ct-8": partial(_CT, preset="W8A16"),
    "ct-8-zeros": partial(_CT, preset="W8A16", symmetric=False),
    "ct-int8-channel": partial(_CT, preset="W8A8"),
    "ct-int8-tensor-zero": partial(_CT, preset="W8A8", symmetric=False, **_TENSOR),
    "ct-int8-block": partial(_CT, preset="W8A8", strategy="block", block_structure=[32, 64]),
    "ct-fp8-tensor": partial(_CT, preset="FP8"),
    "ct-fp8-channel": partial(_CT, preset="FP8_DYNAMIC"),
    "ct-fp8-block": partial(_CT, preset="FP8_BLOCK"),
    "ct-nvfp4": partial(_CT, preset="NVFP4"),
    "ct-mxfp4": partial(_CT, preset="MXFP4"),
    "ct-mxfp8": partial(_CT, preset="MXFP8"),
    "modelopt-fp8": partial(modelopt, algorithm="FP8"),
    "modelopt-fp8-channel": partial(modelopt, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-nvfp4": partial(modelopt, algorithm="NVFP4"),
    "modelopt-mxfp8": partial(modelopt, algorithm="MXFP8"),
    "nf4": bitsandbytes,
    "nf4-nested": partial(bitsandbytes, compress_statistics=True),
    "nf4-across-rows": partial(bitsandbytes, blocksize=512, quant_storage=torch.bfloat16),
}


def made(name, n=256, k=256):
    torch.manual_seed(0)
    return MAKERS[name](torch.randn(n, k) / 8)
