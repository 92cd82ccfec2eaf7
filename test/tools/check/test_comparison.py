"""gemm-run's data and tolerances, against products that are off as the hardware's would be."""

import ml_dtypes
import numpy as np
import pytest
from support.ir.operand_text import Scaled, product_function

from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.evaluator.gemm_ops import scale, unpack
from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.dtypes import DTYPES
from gemmc.tools.check.comparison import compare_results
from gemmc.tools.check.random_arguments import random_arguments

SIZES = Sizes(m=48, n=40, k=512)
F8 = "f8E4M3FN"
BLOCKS, ROWS = Scaled((1, 128)), Scaled((1, -1), "tensor<?x?xbf16>")
GROUPS = Scaled((1, 32), "tensor<?x?xf16>", "tensor<?x?xui8>")
MICROSCALED = [Scaled((1, 32), "tensor<?x?xf8E8M0FNU>"), Scaled((-1, -1), "f32")]


def passes(function, arguments, found):
    (comparison,) = compare_results(function, arguments, [found], SIZES.k)
    return comparison.mismatches == 0


@pytest.mark.parametrize(
    ("a", "b", "on_a", "on_b"),
    [
        ("f32", "f32", [], []),
        (F8, "f8E5M2", [], []),
        ("i8", "bf16", [], []),
        ("f16", "f4E2M1FN", [], []),
        (F8, F8, [BLOCKS], [Scaled((128, 128))]),
        ("i4", "i4", [ROWS], [ROWS]),
        ("ui8", "i8", [Scaled((-1, -1), "tensor<f32>", "i8")], []),
        ("f16", "ui4", [], [GROUPS]),
        (F8, "bf16", [Scaled((1, 16), zeros="tensor<?x?xf16>")], []),
        ("bf16", "f4E2M1FN", [], MICROSCALED),
    ],
)
def test_a_float_product_is_near_one_and_a_lost_term_shows(a, b, on_a, on_b):
    function = product_function(a, b, on_a=on_a, on_b=on_b)
    arguments = random_arguments(function, SIZES, seed=0)
    (result,) = evaluate(function, arguments)
    assert 0.1 < result.std() < 10
    assert passes(function, arguments, result)
    damaged = arguments[0].copy()
    damaged[:, -1] = 0
    assert not passes(function, arguments, evaluate(function, [damaged, *arguments[1:]])[0])
    result[0, 0] = np.nan
    assert not passes(function, arguments, result)


@pytest.mark.parametrize(("element", "options"), [("i8", ""), ("i1", 'op = "xor_popc"')])
def test_integers_span_their_range_and_must_be_exact(element, options):
    function = product_function(element, element, "i32", options=options)
    arguments = random_arguments(function, SIZES, seed=0)
    assert len(np.unique(arguments[0])) == 256
    (result,) = evaluate(function, arguments)
    assert passes(function, arguments, result)
    result[0, 0] += 1
    assert not passes(function, arguments, result)


def test_f64_must_be_summed_in_f64():
    function = product_function("f64", "f64", "f64")
    a, b = arguments = random_arguments(function, SIZES, seed=0)
    assert passes(function, arguments, a[:, ::-1] @ b[:, ::-1].T)
    assert not passes(function, arguments, (a @ b.T).astype(np.float32).astype(np.float64))


def truncated_to_tf32(a, b):
    a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
    return a @ b.T


def summed_in_f16(a, b):
    total = np.zeros((SIZES.m, SIZES.n), np.float16)
    for k in range(0, SIZES.k, 16):
        total = np.float16(total + np.float32(a[:, k : k + 16]) @ np.float32(b[:, k : k + 16]).T)
    return np.float32(total)


@pytest.mark.parametrize(
    ("element", "options", "kernel"),
    [
        ("f32", 'precision = "tf32"', truncated_to_tf32),
        ("f16", 'acc = "f16", fast_accum = true', summed_in_f16),
    ],
)
def test_a_coarse_product_passes_only_where_it_was_allowed(element, options, kernel):
    allowed = product_function(element, element, options=options)
    arguments = random_arguments(allowed, SIZES, seed=0)
    assert passes(allowed, arguments, kernel(*arguments))
    assert not passes(product_function(element, element), arguments, kernel(*arguments))


def test_a_scaled_weight_may_be_rounded_to_the_other_operands_type():
    function = product_function("bf16", "ui4", on_b=[GROUPS], epilogue="i8")
    a, q, *factors = arguments = random_arguments(function, SIZES, seed=0)
    weights = scale(GROUPS.block, unpack(q, DTYPES["u4"], 1, SIZES.k), *factors)
    found = np.int8(np.float32(a) @ np.float32(weights.astype(ml_dtypes.bfloat16)).T)
    assert not np.array_equal(found, evaluate(function, arguments)[0])
    assert passes(function, arguments, found)
