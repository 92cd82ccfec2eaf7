"""What each kind of `quantization_config` says of a layer, and what is refused by name."""

import pytest

import gemmc
from gemmc.frontend.nn.schemes import read_config
from gemmc.frontend.weights.layer import Activations

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
INT8 = {"num_bits": 8, "type": "int"}


def compressed(weights=INT8, inputs=None, **changes):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    return config | {"config_groups": {"group_0": group}} | changes


def test_the_first_override_of_gptq_that_matches_holds():
    rules = {r"-:.*\.0\.": {}, r"+:.*down": {"bits": 8, "desc_act": True}, r".*down": {"bits": 4}}
    find = read_config(GPTQ | {"checkpoint_format": "gptq_v2", "dynamic": rules})
    assert find("layers.0.down") is None
    assert (find("layers.1.down").options.bits, find("layers.1.down").required) == (8, ("g_idx",))
    assert (find("layers.1.up").format, find("layers.1.up").options.bits) == ("gptq_v2", 4)
    assert find("layers.1.w2", "layers.1.down").options.bits == 8


def test_a_list_names_whole_parts_of_a_name():
    find = read_config(AWQ | {"modules_to_not_convert": ["mlp.gate", "layers.1", "vision*"]})
    left = ("m.layers.0.mlp.gate", "m.layers.1.up", "m.vision_tower.fc")
    assert [find(name) for name in left] == [None] * 3
    assert all(map(find, ("m.layers.0.mlp.gate_proj", "m.layers.10.up")))


def test_modelopt_mixes_algorithms():
    layers = {"a.q": {"quant_algo": "FP8"}, "a.experts": {"quant_algo": "W4A16_NVFP4"}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    find = read_config(config | {"quantized_layers": layers})
    assert [find(name).options.bits for name in ("a.q", "a.experts.3.up")] == [8, 4]
    assert find("a.k") is None
    assert find("b.experts.3.up", "a.experts.3.up").options.bits == 4


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (compressed(inputs=INT8), Activations("i8", static=True)),
        (
            compressed(inputs=INT8 | {"dynamic": True, "strategy": "token", "symmetric": False}),
            Activations("i8", symmetric=False),
        ),
        (compressed(inputs={"num_bits": 4, "type": "float", "dynamic": "local"}), None),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, Activations("e4m3", False, 128)),
        ({"quant_method": "fp8", "activation_scheme": "static"}, Activations("e4m3", True)),
    ],
)
def test_activations(config, wanted):
    assert read_config(config)("layer").activations == wanted


def test_a_dynamic_scale_for_the_tensor_becomes_one_for_each_token(capsys):
    config = compressed(inputs=INT8 | {"dynamic": True, "strategy": "tensor"})
    assert read_config(config)("layer").activations == Activations("i8")
    assert "a scale for each token" in capsys.readouterr().err


def test_tensors_whose_loss_would_go_unseen_are_required():
    config = compressed(INT8 | {"symmetric": False, "actorder": "group"})
    assert read_config(config)("layer").required == ("weight_zero_point", "weight_g_idx")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq', which is not supported; these are: gptq"),
        ({"bits": 4}, "lacks 'quant_method'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "is malformed"),
        (AWQ | {"version": "gemv"}, "version = 'gemv'"),
        (AWQ | {"modules_to_not_convert": "gate"}, "must be a list of names"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"load_in_4bit": True}, "bnb_4bit_quant_type = 'fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo = 'W4A16_AWQ'"),
        (compressed(INT8 | {"num_bits": 6}), "num_bits = 6"),
        (compressed(format="marlin-24"), "format = 'marlin-24'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_what_we_lack_is_refused_by_name(config, message):
    with pytest.raises(gemmc.Error, match=message):
        read_config(config)
