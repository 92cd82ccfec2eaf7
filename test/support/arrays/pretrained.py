"""What the tests of `from_pretrained` write their checkpoints with, and ask of a model."""

import pytest
import torch
from support.arrays import makers, models
from support.arrays.layers import written
from support.arrays.models import tensors_in
from support.arrays.tensors import assert_close

from gemmc.nn import Linear

TOKENS = torch.tensor([[1, 5, 9, 60, 33], [7, 7, 2, 41, 18]])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
LAYER = "model.layers.0.mlp.up_proj"


def by(maker, **options):
    return lambda name, w: maker(w.contiguous(), **options)[1:3]


def written_gptq(name, w):
    _, tensors, value = written("gptq", *w.shape)
    return tensors | {"scales": tensors["scales"] / 128}, value / 128


def assert_same_logits(model, oracle, tolerance=5e-3):
    found = model(TOKENS.to(next(model.parameters()).device)).logits
    assert_close(found.float().cpu(), oracle(TOKENS).logits, tolerance)


def layers_of(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, Linear)}


def compress(folder, groups, ignored):
    """compressed-tensors fits the scales, and writes the checkpoint and its config."""
    import compressed_tensors as ct

    model = models.dense_model("Qwen2")
    config = ct.QuantizationConfig(config_groups=groups, ignore=ignored)
    ct.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            makers.calibrate(layer)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def compressed(folder, preset, **changes):
    ct = pytest.importorskip("compressed_tensors")
    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = ct.quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    compress(folder, {"all": scheme}, ["lm_head"])
    return {key: tensor.clone() for key, tensor in tensors_in(folder).items()}
