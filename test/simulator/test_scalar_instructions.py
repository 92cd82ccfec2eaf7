"""Scalar instructions against values worked out from the ISA, and against exact arithmetic."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import inf, nan
from numpy import int16 as s16
from numpy import int32 as s32
from numpy import int64 as s64
from numpy import uint16 as u16
from numpy import uint32 as u32
from numpy import uint64 as u64
from support.kernels.ptx import evaluate

from gemmc.simulator import SimulationError

bf16 = ml_dtypes.bfloat16
AS_NUMBER = "; selp.u32 out, 1, 0, %p0"

CASES = [
    ("add.s32 out, x, y", s32([-(2**31), 1]), s32([2**31 - 1, -1]), s32([1, 2])),
    ("div.s32 out, x, y", s32([-3, -3, 3]), s32([-7, 7, -7]), s32([2, -2, -2])),
    ("rem.s64 out, x, y", s64([-1, 1]), s64([-7, 2**60 + 1]), s64([2, -2])),
    ("min.u16 out, x, y", u16([1]), u16([0xFFFF]), u16([1])),
    ("max.s32.relu out, x, y", s32([0, 3]), s32([-1, 3]), s32([-2, 1])),
    ("mul.hi.s32 out, x, y", s32([-1, 1]), s32([-1, 2**30]), s32([1, 4])),
    ("mul.hi.u64 out, x, x", u64([2**64 - 2]), u64([2**64 - 1])),
    ("mul.wide.s16 out, x, x", s32([2**30]), s16([-(2**15)])),
    ("mad.wide.s32 out, x, -4, y", s64([1 - 2**32]), s32([2**30]), s64([1])),
    ("add.cc.u32 %r0, x, y; addc.u32 out, 5, 0", u32([6, 5]), u32([2**32 - 1, 1]), u32([1, 1])),
    ("sub.cc.u32 %r0, x, y; subc.u32 out, 5, 0", u32([4, 5]), u32([0, 1]), u32([1, 1])),
    ("mad.lo.cc.u32 %r0, x, x, -1; madc.hi.u32 out, x, x, 0", u32([2**32 - 1]), u32([2**32 - 1])),
    ("shl.b32 out, x, y", u32([6, 0, 0]), u32([3, 3, 3]), u32([1, 32, 2**31])),
    ("shr.s32 out, x, y", s32([-4, -1, -1]), s32([-8, -8, -8]), u32([1, 40, 2**31])),
    ("shr.u16 out, x, y", u16([0x4000, 0]), u16([0x8000] * 2), u32([1, 65536])),
    ("shf.l.wrap.b32 out, x, y, 36", u32([0x1A]), u32([0xA0000000]), u32([1])),
    ("shf.r.clamp.b32 out, x, y, z", u32([2**31, 1]), u32([0, 0]), u32([1, 1]), u32([1, 99])),
    ("bfe.u32 out, x, 4, y", u32([0xB, 0, 0xAB]), u32([0xABC] * 3), u32([4, 0, 32])),
    ("bfe.s32 out, x, y, 4", s32([-5, 3, -2]), s32([0xB0, 0x30, -(2**31)]), u32([4, 4, 30])),
    ("bfi.b32 out, x, y, 4, 8", u32([0xFFFFF23F]), u32([0x123]), u32([2**32 - 1])),
    ("prmt.b32 out, x, y, 0x7b04U", u32([0x07FF0004]), u32([0x83020100]), u32([0x07060504])),
    ("lop3.b32 out, x, y, z, 0xEA", u32([0xEA]), u32([0xF0]), u32([0xCC]), u32([0xAA])),
    ("szext.wrap.s32 out, x, 4", s32([-1, 7]), s32([0x1F, 0x17])),
    ("popc.b64 out, x", u32([64, 1]), u64([2**64 - 1, 8])),
    ("clz.b32 out, x", u32([32, 28]), u32([0, 8])),
    ("brev.b32 out, x", u32([2**31]), u32([1])),
    ("bfind.s32 out, x", s32([-1, 3, 2]), s32([-1, 8, -8])),
    ("mov.b32 out, {x, y}", u32([0x00020001]), u16([1]), u16([2])),
    ("mov.b64 {_, out}, x", u32([2]), u64([2**33 + 1])),
    ("min.f32 out, x, y", f32([1, -0.0, nan]), f32([nan, 0, nan]), f32([1, -0.0, nan])),
    ("max.NaN.f32 out, x, y", f32([nan, 0]), f32([nan, -0.0]), f32([1, 0])),
    ("add.rp.f32 out, x, y", f32([1 + 2**-23]), f32([1]), f32([1e-30])),
    ("add.rz.f64 out, x, y", f64([1 - 2**-53]), f64([1]), f64([-1e-30])),
    ("mul.rz.f32 out, x, x", f32([np.finfo(f32).max, inf]), f32([1e30, inf])),
    ("mul.ftz.f32 out, x, y", f32([0, -0.0]), f32([1e-40, -1e-30]), f32([1e10, 1e-10])),
    ("add.sat.f32 out, x, x", f32([1, 0, 0]), f32([3, -1, nan])),
    # Rounding to f64 and then to f32 would see a tie, and give 1 + 2^-11.
    ("fma.rn.f32 out, x, x, y", f32([1 + 2**-11 + 2**-23]), f32([1 + 2**-12]), f32([1e-30])),
    ("fma.rn.relu.f16 out, x, x, y", f16([0, 5]), f16([2, 2]), f16([-5, 1])),
    ("add.rn.bf16x2 out, x, x", u32([0x4080C000]), u32([0x4000BF80])),
    ("neg.f16x2 out, x", u32([0xBC003C00]), u32([0x3C00BC00])),
    ("div.approx.f32 out, x, y", f32([0.5, 0]), f32([1, 2.0**127]), f32([2, 2.0**127])),
    ("div.rm.f32 out, x, y", f32([0.33333331]), f32([1]), f32([3])),
    ("ex2.approx.ftz.f32 out, x", f32([8, 0, inf]), f32([3, -130, 200])),
    ("rsqrt.approx.f32 out, x", f32([0.5, inf, nan]), f32([4, 0, -1])),
    ("tanh.approx.f32 out, x", f32([-1, 0]), f32([-inf, 0])),
    ("copysign.f32 out, x, y", f32([-2]), f32([-1]), f32([2])),
    ("testp.finite.f32 %p0, x" + AS_NUMBER, u32([1, 0, 0]), f32([1, inf, nan])),
    ("setp.ne.f32 %p0, x, 0f3F800000" + AS_NUMBER, u32([0, 1, 0]), f32([1, 2, nan])),
    ("setp.ltu.f64 %p0, x, 0d3FF0000000000000" + AS_NUMBER, u32([1, 0, 1]), f64([0, 2, nan])),
    ("setp.lt.u32 %p1|%p0, x, 2" + AS_NUMBER, u32([0, 1]), s32([1, -1])),
    ("mov.pred %p1, -1; setp.lt.xor.u32 %p0, x, 1, %p1" + AS_NUMBER, u32([0, 1]), u32([0, 1])),
    ("setp.gt.f16x2 %p1|%p0, x, y" + AS_NUMBER, u32([1, 0]), u32([0x3C000000, 1]), u32([0, 0])),
    ("set.lt.u32.s32 out, x, 0", s32([-1, 0]), s32([-5, 5])),
    ("cvt.s32.s8 out, x", s32([-1, 1]), u32([0xFF, 0x101])),
    ("cvt.u64.s32 out, x", s64([-1]), s32([-1])),
    ("cvt.sat.s8.s32 out, x", s16([127, -128]), s32([300, -300])),
    ("cvt.rni.s32.f32 out, x", s32([2, -4, 2**31 - 1, 0]), f32([2.5, -3.5, 1e20, nan])),
    ("cvt.rzi.u64.f64 out, x", u64([0, 2**64 - 1, 2**63]), f64([-5, 1e30, nan])),
    ("cvt.rmi.f32.f32 out, x", f32([-2, 1]), f32([-1.5, 1.5])),
    ("cvt.rn.f32.s64 out, x", f32([2.0**60 + 2**37]), s64([2**60 + 2**36 + 1])),
    ("cvt.rz.f16.f32 out, x", f16([65504, 1]), f32([1e9, 1.0009])),
    ("cvt.rn.bf16x2.f32 out, x, y", u32([0x3F804000]), f32([1]), f32([2])),
    ("cvt.pack.sat.s8.s32.b32 out, x, y, 0x1234", u32([0x1234807F]), s32([-200]), s32([300])),
    ("cvt.rna.tf32.f32 out, x", f32([1 + 2**-10]), f32([1 + 2**-11])),
    ("cvt.rn.satfinite.e4m3x2.f32 out, x, y", u16([0x7FFE]), f32([nan]), f32([-inf])),
    ("cvt.rn.f16x2.e5m2x2 out, x", u32([0x3C00C000]), u16([0x3CC0])),
    ("cvt.rn.f16x2.e4m3x2 out, x", u32([0x5F001800]), u16([0x7E01])),
    ("cvt.rn.relu.f16x2.e4m3x2 out, x", u32([0x00003C00]), u16([0xB838])),
    ("cvt.rn.satfinite.e4m3x2.f16x2 out, x", u16([0x7EB8]), u32([0x7C00BC00])),
    ("cvt.rn.satfinite.relu.e5m2x2.f16x2 out, x", u16([0x7B00]), u32([0x7C00BC00])),
    ("cvt.rn.satfinite.relu.e4m3x2.f32 out, x, y", u16([0x0038]), f32([-1]), f32([1])),
    ("cvt.rn.tf32.f32 out, x", f32([1, 1 + 2**-9]), f32([1 + 2**-11, 1 + 3 * 2**-11])),
    ("sub.f16x2 out, x, y", u32([0x42004500]), u32([0x64036405]), u32([0x64006400])),
    ("fma.rn.bf16x2 out, x, x, x", u32([0x40C04000]), u32([0x40003F80])),
    ("mul.bf16x2 out, x, y", u32([0x3F80BF80]), u32([0x00408040]), u32([0x7F007F00])),
    ("popc.b32 out, x", u32([32, 2]), u32([2**32 - 1, 9])),
    ("redux.sync.add.s32 out, x, 7", s32([2] * 3), s32([-1, -2, 5])),
    ("redux.sync.max.u32 out, x, 3", s32([-1] * 2), s32([-1, 5])),
    ("dp4a.s32.u32 out, x, y, 1", s32([-248]), u32([0xFF000102]), u32([0xFF090401])),
    ("dp4a.u32.s32 out, x, x, y", u32([2**32 - 255]), u32([0xFF]), u32([0])),
    ("dp4a.u32.u32 out, x, x, y", u32([65024]), u32([0xFF]), u32([2**32 - 1])),
    ("ld.global.b8 out, [%arg1+1]", u16([0xFE]), u16([0xFE01])),
    ("ld.global.s8 out, [%arg1+1]", s16([-2]), u16([0xFE01])),
]  # fmt: skip


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split()[0])
def test_instruction(case):
    code, expected, *inputs = case
    found = evaluate(f"{code};", expected.dtype, *inputs)
    np.testing.assert_array_equal(found, expected)
    numbers = expected == expected
    assert (np.signbit(found) == np.signbit(expected))[numbers].all()


@pytest.mark.parametrize(("name", "dtype"), [("f16", f16), ("bf16", bf16)])
def test_narrowing_rounds_to_nearest_even(name, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 1024, dtype=u32)
    bits[::2] &= 0xFFFF8000  # Ties.
    values = bits.view(f32)
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype(f32)
    found = evaluate(f"cvt.rn.{name}.f32 out, x;", dtype, values)
    np.testing.assert_array_equal(found.astype(f32), expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)]
)
def test_fp8_saturates_and_rounds(name, dtype):
    random = np.random.default_rng(0)
    values = f32(random.integers(-63, 64, 1024) * 2.0 ** random.integers(-22, 14, 1024))
    largest = float(ml_dtypes.finfo(dtype).max)
    found = evaluate(f"cvt.rn.satfinite.{name}x2.f32 out, 0f00000000, x;", u16, values)
    np.testing.assert_array_equal(found, values.clip(-largest, largest).astype(dtype).view("u1"))


@pytest.mark.parametrize(
    ("mode", "sources"),
    [
        ("f4e", lambda selector, byte: selector + byte),
        ("b4e", lambda selector, byte: (selector - byte) % 8),
        ("rc8", lambda selector, byte: selector),
        ("ecl", max),
        ("ecr", min),
        ("rc16", lambda selector, byte: selector % 2 * 2 + byte % 2),
    ],
)
def test_prmt_modes(mode, sources):
    found = evaluate(f"prmt.b32.{mode} out, 0x83828180, 0x87868584, x;", u32, u32(range(12, 16)))
    expected = [0x80 + sources(selector, byte) for selector, byte in np.ndindex(4, 4)]
    assert found.view("u1").tolist() == expected


@pytest.mark.parametrize(
    "widen",
    [
        "cvt.u16.u32 %h0, %r0; cvt.rn.f16x2.e4m3x2 %r1, %h0",
        "prmt.b32 %r0, %r0, 0, 0x1404; lop3.b32 %r1, %r0, 0x3F003F00, 0x04000400, 0xEA",
    ],
    ids=["cvt", "lop3"],
)
def test_an_uninitialised_byte_spoils_only_its_half_of_a_pair(widen):
    code = f"st.shared.b8 [%smem], x; ld.shared.b32 %r0, [%smem]; {widen}; mov.b32 "
    assert evaluate(code + "{out, _}, %r1;", f16, u16([0x38])) == 1
    with pytest.raises(SimulationError, match="uninitialised shared memory"):
        evaluate(code + "{_, out}, %r1;", f16, u16([0x38]))


def test_f64_fma_rounds_once():
    a, b, noise = np.random.default_rng(0).standard_normal((3, 256))
    c = -a * b + noise * 2.0 ** -(np.arange(256) % 70)
    exact = [
        float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)
    ]
    np.testing.assert_array_equal(evaluate("fma.rn.f64 out, x, y, z;", f64, a, b, c), exact)


def test_blackwell_computes_on_pairs_of_f32():
    x, y, z = np.random.default_rng(0).integers(-99, 99, (3, 64)).astype(np.float32)
    code = "fma.rn.f32x2 out, x, y, z; mul.f32x2 out, out, y; sub.rn.f32x2 out, out, x;"
    pairs = (values.view(np.uint64) for values in (x, y, z))
    result = evaluate(code, np.uint64, *pairs, target="sm_100a").view(np.float32)
    np.testing.assert_array_equal(result, (x * y + z) * y - x)


def test_blackwell_finds_the_greatest_of_three():
    x, y, z = np.random.default_rng(0).standard_normal((3, 32), np.float32)
    result = evaluate("max.f32 out, x, y, z;", np.float32, x, y, z, target="sm_100a")
    np.testing.assert_array_equal(result, np.max([x, y, z], axis=0))


@pytest.mark.parametrize(("type_", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_blackwell_adds_narrow_floats_to_f32(type_, dtype):
    x, y, z = np.random.default_rng(0).integers(-99, 99, (3, 32))
    code = f"fma.rn.f32.{type_} out, x, y, z; sub.f32.{type_} out, x, out;"
    code += f"add.rn.f32.{type_} out, y, out;"
    inputs = x.astype(dtype), y.astype(dtype), z.astype(np.float32)
    result = evaluate(code, np.float32, *inputs, target="sm_100a")
    np.testing.assert_array_equal(result, y + x - (x * y + z))
