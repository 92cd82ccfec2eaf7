"""Every elementwise op, on every type: it assembles, and it computes what the evaluator does."""

import itertools
import re

import numpy as np
import pytest
from mlir import ir
from support.kernels.elementwise import NUMPY, Case, evaluate, every_case, kernel_ptx, run, spacing

from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator.elementwise import RULES
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.lowering.emit import ptxas
from gemmc.lowering.math.elementwise import elementwise_rule, scalar_type
from gemmc.runtime.errors import Error

FAMILIES = every_case()
SAMPLES = 1024

# The last rows are ties, and numbers that are ties only after a first rounding.
FLOATS = [
    *(0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -1.5, np.inf, -np.inf, np.nan, 1e-40, 1e-7, 127.9),
    *(-129.0, 255.5, 65520.0, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 1e30, -1e300),
    *(1 + 2**-8, 1 + 2**-11, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 0.49999997),
]
INTEGERS = [
    *(0, 1, -1, 2, -2, 3, 7, -7, 8, 16, 32, 64, 127, -128, 255, 32767, -32768, 65535),
    *(2**31 - 1, -(2**31), 2**63 - 1, -(2**63)),
    *(2**30 + 2**22 + 1, -(2**30 + 2**22 + 1), 2**60 + 2**52 + 1),
]


def operands_for(case):
    """Every pair of the edge values, then random ones of many sizes."""
    random = np.random.default_rng(0)
    vectors = []
    for position, name in enumerate(case.operands):
        if "f" in name:
            edges = np.array(FLOATS)
            values = random.standard_normal(SAMPLES) * 4.0 ** random.integers(-3, 4, SAMPLES)
        else:
            edges = np.array(INTEGERS)
            values = random.integers(-(2**63), 2**63, SAMPLES) >> random.integers(0, 64, SAMPLES)
        pairs = np.array(list(itertools.product(edges, repeat=2)))
        values[: len(pairs)] = pairs[:, position % 2]
        if case.name == "math.fpowi" and name == "i64":
            values >>= 11  # The evaluator's float64 exponent would lose its parity.
        with np.errstate(all="ignore"):
            vectors.append((values & 1 if name == "i1" else values).astype(NUMPY[name]))
    return vectors


def wrong_elements(got, expected, ulps):
    if expected.dtype.kind in "iub":
        return got != expected
    with np.errstate(all="ignore"):
        a, b = got.astype(np.float64), expected.astype(np.float64)
        same = (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)
        return ~(same | (a != b) & np.isfinite(b) & (abs(a - b) <= ulps * spacing(b, got.dtype)))


def test_the_cases_cover_the_dialect():
    names = {case.name for cases in FAMILIES.values() for case in cases}
    assert names >= RULES.keys() - {"arith.constant"}


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(t, marks=[pytest.mark.thorough] * (t not in ("sm_80", "sm_90a")))
        for t in TARGETS
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_op_assembles(family, target):
    assembly = ptxas.assemble(kernel_ptx(FAMILIES[family], target), target)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())


# Hopper has 16-bit instructions that LLVM emulates on the other targets.
@pytest.mark.parametrize(
    ("family", "target"),
    [(family, "sm_80") for family in FAMILIES] + [("float", "sm_90a"), ("cast", "sm_90a")],
)
def test_every_op_agrees_with_the_evaluator(family, target):
    cases = FAMILIES[family]
    operands = [operands_for(case) for case in cases]
    failures = []
    for case, inputs, results in zip(cases, operands, run(cases, operands, target), strict=True):
        for got, expected in zip(results, evaluate(case, inputs), strict=True):
            # The evaluator rounds a fused multiply-add twice.
            rounded_once = "functions" not in family and case.name != "math.fma"
            ulps = 0 if rounded_once else 9 if "functions" in family and got.itemsize > 2 else 1
            for i in np.flatnonzero(wrong_elements(got, expected, ulps))[:1]:
                failures.append(f"{case} of {[x[i] for x in inputs]}: {got[i]}, not {expected[i]}")
    assert not failures, "\n".join(failures)


def test_common_ops_neither_branch_nor_call():
    cases = FAMILIES["float"] + FAMILIES["common functions"] + FAMILIES["cast"]
    ptx = kernel_ptx([case for case in cases if "f64" not in case.operands], "sm_80")
    assert not re.search(r"\b(bra|call|local)\b", ptx)


@pytest.mark.parametrize("op", ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi"])
def test_dividing_by_zero_gives_zero(op):
    dividends = np.array([7, -7, 0, -(2**31)], np.int32)
    [[result]] = run([Case(f"arith.{op}", "i32 i32")], [[dividends, dividends * 0]])
    assert result.tolist() == [0, 0, 0, 0]


def lowered(text, *operand_types):
    """The IR that the rule of the last op in `text` emits."""
    with create_context(), ir.Location.unknown():
        source = ir.Module.parse(text)
        rule = elementwise_rule(list(source.body)[-1], TARGETS["sm_80"])
        output = ir.Module.create()
        with ir.InsertionPoint(output.body):
            types = [ir.Type.parse(each) for each in operand_types]
            rule([ir.Operation.create("llvm.mlir.undef", [each]).result for each in types])
        output.operation.verify()
        return str(output)


def test_a_splat_constant_gives_its_scalar():
    text = "%c = arith.constant dense<2.5> : tensor<4x8xbf16, {layout = 1}>"
    assert "arith.constant 2.500000e+00 : bf16" in lowered(text)


@pytest.mark.parametrize(("element", "fuses"), [("f32", True), ("bf16", False)])
def test_only_wide_floats_may_skip_a_rounding(element, fuses):
    text = f"""%c = arith.constant dense<2.0> : tensor<4x{element}>
               %y = arith.mulf %c, %c fastmath<contract> : tensor<4x{element}>"""
    assert ("fastmath<contract>" in lowered(text, element, element)) == fuses


def test_a_float_type_without_instructions_is_refused():
    text = "%c = arith.constant 1.0 : f8E5M2\n%y = math.exp %c : f8E5M2"
    with pytest.raises(Error, match=r":2:6: error: 'math.exp' has no code for f8E5M2 on sm_80"):
        lowered(text, "f8E5M2")


def test_a_thread_holds_signless_integers():
    with create_context():
        held = [str(scalar_type(ir.Type.parse(each))) for each in ("ui8", "i1", "bf16")]
    assert held == ["i8", "i1", "bf16"]
