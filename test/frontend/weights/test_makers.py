"""`load_weight` reads what each format's maker packs as that maker's own dequantiser does."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays import makers  # noqa: E402
from support.arrays.makers import MAKERS, made  # noqa: E402

import gemmc  # noqa: E402

linear = gemmc.jit(lambda x, w: x @ w.mT)


def value_of(weight):
    x = torch.eye(weight.shape[-1], dtype=torch.bfloat16)
    if weight.order is not None:
        x = x[:, weight.order].movedim(0, -2)
    return linear.reference(x, weight).mT


def assert_is(found, expected):
    """compressed-tensors dequantises 4-bit floats to bf16."""
    tolerance = 2.0**-7 if expected.dtype == torch.bfloat16 else 2.0**-21
    torch.testing.assert_close(found, expected.float(), rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", MAKERS)
def test_a_weight_has_its_makers_value(name):
    format, tensors, value, options = made(name)
    weight = gemmc.load_weight(format, reorder=True, **options, **tensors)
    assert (weight.order is not None) == name.endswith("reordered")
    assert_is(value_of(weight), value)


@pytest.mark.parametrize("name", ["gptq-8-reordered", "ct-4-tensor-zero", "modelopt-nvfp4"])
def test_each_matrix_of_a_stack_keeps_its_own_scales_and_order(name):
    layers = [MAKERS[name](torch.randn(32, 64) / size) for size in (8, 16, 4)]
    stacked = {key: torch.stack([x.tensors[key] for x in layers]) for key in layers[0].tensors}
    weight = gemmc.load_weight(layers[0].format, reorder=True, **layers[0].options, **stacked)
    assert_is(value_of(weight), torch.stack([layer.value for layer in layers]))


def test_pytorchs_type_for_pairs_of_e2m1():
    format, tensors, value, _ = made("ct-nvfp4", 32, 64)
    tensors["weight_packed"] = tensors["weight_packed"].view(torch.float4_e2m1fn_x2)
    assert_is(value_of(gemmc.load_weight(format, **tensors)), value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: makers.autogptq(w, bits=3), "have 3 bits"),
        (lambda w: makers.autogptq(w, bits=2), "have 2 bits"),
        (lambda w: makers.autogptq(w, desc_act=True), "reorders K.* gemmc.nn.Linear"),
        (lambda w: makers.compressed_tensors(w, "W6A16"), "have 6 bits"),
        (lambda w: makers.compressed_tensors(w, "MXFP6A16"), "'weight_scale' is u8 of shape"),
        (lambda w: makers.bitsandbytes(w, quant_type="fp4"), "no tensor .*bitsandbytes__fp4"),
    ],
)
def test_what_we_lack_is_refused(make, message):
    format, tensors, _, _ = make(torch.randn(32, 128))
    with pytest.raises(gemmc.Error, match=message):
        gemmc.load_weight(format, **tensors)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("ct-nvfp4", "weight_global_scale", lambda t: None, "'weight_global_scale' is missing"),
        ("ct-int8-block", "weight", lambda t: t, r"pass as block=\(rows, columns\)"),
        ("modelopt-nvfp4", "weight_scale", lambda t: t.float(), "is f32 .* expected e4m3"),
        ("nf4", "weight.quant_map", lambda t: -t, "is not NF4's table"),
        ("nf4", "weight", lambda t: t[1:], "has 4095 bytes; expected 64 x 128 / 2"),
        ("nf4-nested", "weight.nested_absmax", lambda t: None, "nested_absmax' is missing"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:], "does not describe"),
    ],
)
def test_a_damaged_tensor_is_named(name, tensor, change, message):
    format, tensors, _, _ = made(name, 64, 128)
    with pytest.raises(gemmc.Error, match=message):
        gemmc.load_weight(format, **tensors | {tensor: change(tensors[tensor])})


@pytest.mark.parametrize(("bits", "k"), [(3, 16), (3, 24), (4, 16), (7, 16), (8, 24)])
def test_a_width_is_inferred_only_where_no_other_fits(bits, k):
    w, channel = torch.randn(8, k), {"strategy": "channel", "group_size": None}
    format, tensors, value, _ = makers.compressed_tensors(w, f"W{bits}A16", **channel)
    with pytest.raises(gemmc.Error, match=f"words for K = {k}, which .* pass bits="):
        gemmc.load_weight(format, **tensors)
    if bits in (4, 8):
        assert_is(value_of(gemmc.load_weight(format, bits=bits, **tensors)), value)


@pytest.mark.parametrize(
    ("name", "tensor"), [("ct-4-bytes", "weight"), ("ct-4-bytes-zeros", "weight_zero_point")]
)
@pytest.mark.parametrize("number", [-9, 8, 127])
def test_bytes_become_nibbles_if_they_fit(name, tensor, number):
    format, tensors, _, options = made(name, 8, 128)
    assert gemmc.load_weight(format, **options, **tensors).arrays[0].nbytes == 8 * 64
    tensors[tensor][5, -1] = number
    with pytest.raises(gemmc.Error, match=f"'{tensor}' holds a number outside the 4-bit range"):
        gemmc.load_weight(format, **options, **tensors)
