"""Casts of 8-bit floats, and all pair rules, against ml_dtypes: every code and every boundary."""

import re

import ml_dtypes
import numpy as np
import pytest
from mlir import ir
from support.kernels.elementwise import NUMPY, Case, PairCase, first_op, kernel_ptx, run

from gemmc.dialect.context import create_context
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.lowering.emit import ptxas
from gemmc.lowering.math.conversions import pair_rule
from gemmc.runtime.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT8 = ["f8E4M3FN", "f8E5M2"]
NARROW = [*FLOAT8, "f8E8M0FNU"]
HALVES = ["f16", "bf16"]
FLOATS = [*HALVES, "f32", "f64"]
INTEGERS = ["i1", "i8", "i16", "i32", "ui8", "ui16", "ui32"]


def cases(kind, name, sources, results):
    return [kind(name, source, result) for source in sources for result in results]


DECODING = [
    *cases(Case, "gemm.convert", NARROW, FLOATS + FLOAT8 + INTEGERS),
    *cases(Case, "arith.extf", NARROW, FLOATS),
    *cases(Case, "gemm.convert", ["i8", "ui8"], FLOATS),
]
ENCODING = cases(Case, "gemm.convert", FLOATS + INTEGERS, FLOAT8)
WIDENING_PAIRS = [
    *cases(PairCase, "gemm.convert", [*FLOAT8, "i8", "ui8"], HALVES),
    *cases(PairCase, "arith.extf", FLOAT8, [*HALVES, "f32"]),
]
NARROWING_PAIRS = [
    *cases(PairCase, "gemm.convert", ["f32"], [*FLOAT8, *HALVES, "i8"]),
    *cases(PairCase, "arith.truncf", ["f32"], HALVES),
]
ALL = DECODING + ENCODING + WIDENING_PAIRS + NARROWING_PAIRS


def every_code(name):
    return np.arange(256, dtype=np.uint8).view(NUMPY[name])


def boundaries(name):
    """Each fp8 value and each tie between two, with its neighbours in the type `name`."""
    points = [[np.nan, np.inf, 464, 480, 61440, 65536, 2**24 + 1, 2**31 - 2, 1e-40, 1e38, 1e300]]
    for each in FLOAT8:
        values = every_code(each)[:128].astype(np.float64)
        points += [values, (values[:-1] + values[1:]) / 2]
    exact = np.concatenate(points)
    signed = np.concatenate([exact, -exact]).astype(NUMPY[name])
    if name == "i1":
        return np.tile(signed, 3)
    bits = signed.view(f"u{signed.itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(signed.dtype)


def converted(x, name):
    x, dtype = x.astype(np.float64), NUMPY[name]
    if name == "i1":
        return x != 0
    if name in INTEGERS:
        return np.clip(np.nan_to_num(x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    if name in FLOAT8:
        # ml_dtypes rounds an f64 to f32 first, so round here to the spacing of the result.
        info = ml_dtypes.finfo(dtype)
        x = np.clip(x, -float(info.max), float(info.max))
        _, exponent = np.frexp(np.maximum(abs(x), float(info.smallest_normal)))
        step = np.ldexp(float(info.eps), exponent - 1)
        x = np.rint(x / step) * step
    return x.astype(dtype)


def check(cases, inputs_of, target):
    operands = [[inputs_of(*case.operands)] for case in cases]
    for case, [x], [got] in zip(cases, operands, run(cases, operands, target), strict=True):
        a, b = got.astype(np.float64), converted(x, *case.results).astype(np.float64)
        same = (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)
        assert same.all(), f"{case} of {x[~same]}: {a[~same]}, not {b[~same]}"


def in_pairs(inputs_of):
    """Each value comes in both places, beside different neighbours."""

    def pairs(name):
        x = inputs_of(name)
        return np.concatenate([np.stack([x, np.roll(x, shift)], 1) for shift in (1, 128, 77)])

    return pairs


@pytest.mark.parametrize("name", FLOAT8)
def test_the_reference_is_ml_dtypes_after_a_clamp(name):
    x, largest = boundaries("f32"), float(ml_dtypes.finfo(NUMPY[name]).max)
    expected = np.clip(x, -largest, largest).astype(NUMPY[name])
    np.testing.assert_array_equal(converted(x, name).astype("f4"), expected.astype("f4"))


# Later targets convert as Hopper does.
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90a"])
class TestOnEveryTarget:
    def test_every_code_converts_to_every_type(self, target):
        check(DECODING, every_code, target)

    def test_every_type_rounds_once_and_saturates(self, target):
        check(ENCODING, boundaries, target)

    def test_pairs_widen_exactly(self, target):
        check(WIDENING_PAIRS, in_pairs(every_code), target)

    def test_pairs_round_once(self, target):
        check(NARROWING_PAIRS, in_pairs(boundaries), target)

    def test_all_assemble_without_branches(self, target):
        ptx = kernel_ptx(ALL, target)
        assembly = ptxas.assemble(ptx, target)
        assert (assembly.spill_bytes, assembly.warnings) == (0, ())
        assert not re.search(r"\b(bra|call|local)\b", ptx)
        assert ("e4m3x2" in ptx) == TARGETS[target].has_fp8_convert

    def test_pairs_of_bytes_widen_without_cvt(self, target):
        assert "cvt.rn" not in kernel_ptx(
            cases(PairCase, "gemm.convert", ["i8", "ui8"], HALVES), target
        )


def test_codes_move_as_bytes():
    x, flags = every_code("f8E5M2"), np.arange(256) % 3 == 0
    moves = [
        Case("arith.select", "i1 f8E5M2 f8E5M2", "f8E5M2"),
        Case("arith.bitcast", "f8E5M2", "i8"),
    ]
    [chosen], [bits] = run(moves, [[flags, x, x[::-1]], [x]])
    assert chosen.tobytes() == np.where(flags, x, x[::-1]).tobytes()
    assert bits.tobytes() == x.tobytes()


@pytest.mark.parametrize(
    "case",
    [
        Case("arith.negf", "f32"),
        Case("gemm.convert", "f32", "ui8"),
        Case("gemm.convert", "f8E8M0FNU", "bf16"),
        Case("arith.truncf", "f32", "f8E5M2"),
        Case("arith.truncf", "f64", "f16"),
    ],
    ids=repr,
)
def test_other_ops_have_no_pair_rule(case):
    with create_context():
        module = ir.Module.parse(case.function())
        assert pair_rule(first_op(module), TARGETS["sm_90a"]) is None


def test_a_cast_that_would_not_saturate_is_refused():
    with pytest.raises(Error, match="no code for f8E5M2 on sm_89; its float result types are f16"):
        kernel_ptx([Case("arith.truncf", "f32", "f8E5M2")], "sm_89")
