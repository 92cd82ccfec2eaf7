"""Products of scaled operands, in each order in which PyTorch takes their scales."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays.quantized import E2M1, dequantized, integers, pack, powers_of_two  # noqa: E402
from support.arrays.tensors import assert_close, randn  # noqa: E402
from torch.nn.functional import ScalingType, SwizzleType, scaled_mm  # noqa: E402

FP8 = torch.float8_e4m3fn
W, BIAS = (48, 32), (48,)


@pytest.mark.parametrize("shapes", [((), ()), ((16, 1), (1, 48))], ids=["tensor", "row"])
def test_scaled_products(fuse, shapes):
    a, b, bias = randn(16, 32, dtype=FP8), randn(*W, dtype=FP8), randn(*BIAS)
    scales = [torch.rand(shape) + 0.5 for shape in shapes]
    expected = ((a.float() @ b.float().T) * scales[0] * scales[1] + bias).relu().bfloat16()

    def function(a, b, s, t, bias):
        return torch._scaled_mm(a, b.T, s, t, bias, out_dtype=torch.bfloat16).relu()

    assert fuse(function, a, b, *scales, bias, expected=expected).kept == []


def test_a_product_with_scales_in_blocks(fuse):
    a, b = randn(256, 512, dtype=FP8), randn(256, 512, dtype=FP8)
    s, t = torch.rand(4, 256) + 0.5, torch.rand(2, 4) + 0.5
    weight = b.float() * t.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = ((a.float() * s.T.repeat_interleave(128, 1)) @ weight.T).bfloat16()

    def function(a, b, s, t):
        return torch._scaled_mm(a, b.T, s.T, t.T, out_dtype=torch.bfloat16)

    assert fuse(function, a, b, s, t, expected=expected).kept == []


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_scales_in_pytorchs_own_order(fuse, name):
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    size, scale_type = (16, FP8) if name == "nvfp4" else (32, torch.float8_e8m0fnu)
    # For MXFP4, `F.scaled_mm` counts the scales as if K were its bytes.
    arguments, values, depth = [], [], 96 if name == "mxfp4" else 160
    for rows in (150, 272):
        codes, scales = integers(0, 16, rows, depth), powers_of_two(rows, depth // size)
        values.append(torch.tensor(dequantized(E2M1[codes], scales, (1, size))))
        packed = torch.tensor(pack(codes)).view(torch.float4_e2m1fn_x2)
        stored = torch.tensor(E2M1[codes]).to(FP8) if name == "mxfp8" else packed
        arguments += [stored, to_blocked(torch.tensor(scales).to(scale_type))]
    bias = randn(272)
    expected = (values[0] @ values[1].T + bias).relu().bfloat16()

    def function(a, s, b, t, bias):
        return torch._scaled_mm(a, b.T, s, t, bias, out_dtype=torch.bfloat16).relu()

    assert fuse(function, *arguments, bias, expected=expected).kept == []

    def by_recipes(a, s, b, t, bias, whole):
        recipes, swizzle = [ScalingType.BlockWise1x32], SwizzleType.SWIZZLE_32_4_4
        if name == "nvfp4":
            recipes = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
            s, t = [s, whole[0]], [t, whole[1]]
        return scaled_mm(a, b.T, s, recipes, t, recipes, swizzle, swizzle, bias).relu()

    whole = torch.tensor([0.25, 4])
    assert {*fuse(by_recipes, *arguments, bias, whole, expected=expected).kept} <= {"select"}


def scaled_side(recipe, rows, depth, is_right):
    """An operand with K last, its scales as `F.scaled_mm` documents them, and its value."""
    x, block = randn(rows, depth, dtype=FP8), RECIPES[recipe]
    height, width = block[0] or rows, block[1] or depth
    scales = torch.rand(rows // height, depth // width) + 0.5
    value = x.float() * scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    if recipe == "BlockWise128x128":
        scales = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4), value=torch.nan).T
    elif recipe == "BlockWise1x128":
        scales = scales.T.contiguous().T
    return x, scales.view(1, -1) if is_right and recipe == "RowWise" else scales, value


RECIPES = {
    "TensorWise": (None, None),
    "RowWise": (1, None),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}


@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [
        ("TensorWise", "TensorWise", 32),
        ("RowWise", "RowWise", 32),
        ("BlockWise1x128", "BlockWise1x128", 256),
        ("BlockWise1x128", "BlockWise128x128", 384),
        ("BlockWise128x128", "BlockWise1x128", 512),
    ],
)
def test_scales_by_their_recipe(fuse, device, left, right, depth):
    (a, s, x), (b, t, y) = (
        scaled_side(left, 128, depth, False),
        scaled_side(right, 256, depth, True),
    )

    def function(a, b, s, t):
        return scaled_mm(
            a, b.T, s, getattr(ScalingType, left), t, getattr(ScalingType, right)
        ).relu()

    expected = (x @ y.T).relu().bfloat16()
    assert fuse(function, a, b, s, t, expected=expected).kept == []
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert_close(function(*(each.cuda() for each in (a, b, s, t))), expected.cuda())


@pytest.mark.parametrize("grouped", ["rows", "k", "batch"])
def test_scaled_groups(fuse, device, grouped):
    a, b = randn(3, 32, 48, dtype=FP8), randn(3, 16, 48, dtype=FP8)
    s, t = torch.rand(3, 32) + 0.5, torch.rand(3, 16) + 0.5
    expected = (a.float() @ b.float().mT * s[..., None] * t[:, None]).relu().bfloat16()
    ends = torch.arange(1, 4, dtype=torch.int32)
    arguments = [a, b, s, t]
    if grouped == "rows":
        arguments, expected = (
            [a.flatten(0, 1), b, s.flatten(), t, ends * 32],
            expected.flatten(0, 1),
        )
    elif grouped == "k":
        joined = (x.transpose(0, 1).flatten(1) for x in (a, b))
        arguments = [*joined, s.flatten(), t.flatten(), ends * 48]

    def function(a, b, *others):
        return torch._scaled_grouped_mm(a, b.mT, *others, out_dtype=torch.bfloat16).relu()

    assert fuse(function, *arguments, expected=expected).kept == []
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert_close(function(*(each.cuda() for each in arguments)), expected.cuda())
