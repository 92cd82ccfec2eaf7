"""fp4's conversions and tensor maps, and mma.sync with block scales."""

import ml_dtypes
import numpy as np
import pytest
from support.kernels.ptx import aligned, evaluate, run, zeros

from gemmc.simulator import SimulationError, encode_tensor_map

fp4 = ml_dtypes.float4_e2m1fn


def test_fp4_is_rounded_to_even_and_packed_with_the_first_operand_on_top():
    x = np.append(np.arange(-8, 8, 0.125), [np.inf, -np.inf, -0.0, 1e-9]).astype(np.float32)
    code = ".reg .b8 q; cvt.rn.satfinite.e2m1x2.f32 q, x, y; cvt.u16.u8 out, q;"
    codes = x.clip(-6, 6).astype(fp4).view(np.uint8)
    packed = evaluate(code, np.uint16, x, x[::-1], target="sm_100a")
    np.testing.assert_array_equal(packed, codes << 4 | codes[::-1])
    nan = np.float32([np.nan, -np.nan])
    np.testing.assert_array_equal(evaluate(code, np.uint16, nan, nan, target="sm_100a"), 0x77)


def test_every_pair_of_fp4_is_widened():
    x = np.arange(256, dtype=np.uint16)
    code = ".reg .b8 q; cvt.u8.u16 q, x; cvt.rn.f16x2.e2m1x2 out, q;"
    halves = evaluate(code, np.uint32, x, target="sm_120a").view(np.float16).reshape(-1, 2)
    expected = np.stack([x & 15, x >> 4], axis=1).astype(np.uint8).view(fp4)
    np.testing.assert_array_equal(halves, expected.astype(np.float16))


@pytest.mark.parametrize(
    ("address", "sizes", "box", "swizzle", "packing", "message"),
    [
        (256, (255, 8), (64, 8), 0, "packed", "whole bytes"),
        (256, (256, 8), (16, 8), 0, "packed", "a multiple of 16 bytes"),
        (256, (192, 8), (128, 8), 128, "padded", "a multiple of 128 long"),
        (256, (256, 8), (64, 8), 128, "padded", "box row is 128 long"),
        (256, (256, 8), (128, 8), 0, "padded", "the 128-byte swizzle"),
        (272, (256, 8), (128, 8), 128, "padded", "aligned to 32 bytes"),
    ],
)
def test_an_illegal_map_of_fp4_is_refused(address, sizes, box, swizzle, packing, message):
    with pytest.raises(SimulationError, match=message):
        encode_tensor_map(1, address, sizes, [128], box, swizzle, fp4=packing)


def scaled_ones(kind, scale, registers, a_selectors, b_selectors):
    """Multiplies matrices of fp4 ones, with each lane's register of scales for both."""
    result = zeros((8, 4, 2, 2), np.float32)
    body = f"""
      .reg .f32 c<4>; mov.b32 %r0, 0x22222222; mov.f32 c0, 0f00000000;
      mad.wide.u32 %d0, %t, 4, %arg0; ld.global.b32 %r1, [%d0];
      mma.sync.aligned.m16n8k64.row.col.{kind}.f32.e2m1.e2m1.f32.{scale}
        {{c0, c1, c2, c3}}, {{%r0, %r0, %r0, %r0}}, {{%r0, %r0}}, {{c0, c0, c0, c0}},
        %r1, {{{a_selectors}}}, %r1, {{{b_selectors}}};
      mad.wide.u32 %d0, %t, 16, %arg1; st.global.v4.f32 [%d0], {{c0, c1, c2, c3}};"""
    run(body, aligned(registers, np.uint8), result, target="sm_120a")
    return result.transpose(2, 0, 1, 3).reshape(16, 8)


def test_selectors_choose_the_lanes_and_the_bytes_of_scales():
    exponents = np.random.default_rng(0).integers(-2, 3, (8, 4, 4))  # By quad, lane and byte.
    a, b = np.vstack([exponents[:, 2, :2], exponents[:, 3, :2]]), exponents[:, 1, 2:]
    result = scaled_ones("kind::mxf4.block_scale", "ue8m0", exponents + 127, "0, 1", "2, 1")
    np.testing.assert_array_equal(result, 32 * 2.0**a @ 2.0**b.T)


def test_the_top_bit_of_a_ue4m3_scale_is_ignored():
    kind = "kind::mxf4nvf4.block_scale.scale_vec::4X"
    ones = np.random.default_rng(0).choice([0x38, 0xB8], (32, 4))
    np.testing.assert_array_equal(scaled_ones(kind, "ue4m3", ones, "0, 0", "0, 0"), 64)
