"""What the analyses say of functions that slice, reduce and group."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from mlir import ir

from gemmc.dialect.analysis.axes import granularity, labelled_uses, result_uses
from gemmc.dialect.analysis.signature import (
    alignments,
    hinted_sizes,
    requirements,
    set_hints,
    signature_of,
)
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.plan.workload import WHOLE, Reshape, Sizes, Workload
from gemmc.dialect.verify.function import verify
from gemmc.passes.configure.swap_operands import SwapOperands
from gemmc.runtime.errors import Error
from gemmc.tools.check.comparison import compare_results
from gemmc.tools.check.random_arguments import random_arguments

TYPES = """
!h = tensor<?x?xf16>
!m = tensor<?x?xf32>
!v = tensor<?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
!s = tensor<f32>
"""

POOLED = """
func.func @f(%a: !h, %b: !h, %d: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!h, !h) -> !m
  %p = "gemm.reduce"(%c) {kind = "max", block = array<i64: 2, 4>, exact = true} : (!m) -> !m
  %y = arith.addf %p, %d : !m
  return %y : !m
}"""

GATED = """
func.func @f(%a: !h, %b: !h, %d: !v) -> (!m, !m) {
  %c = "gemm.matmul"(%a, %b) : (!h, !h) -> !m
  %l = "gemm.slice"(%c) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  %r = "gemm.slice"(%c) {part = array<i64: 0, 1>, parts = array<i64: 1, 2>} : (!m) -> !m
  %y = arith.mulf %l, %r : !m
  %top = "gemm.reduce"(%y) {kind = "max", block = array<i64: 1, 32>} : (!m) -> !m
  %each = "gemm.broadcast"(%top, %y) {dims = array<i64: 0, 1>, block = array<i64: 1, 32>}
      : (!m, !m) -> !m
  %bias = "gemm.broadcast"(%d, %y) {dims = array<i64: 1>} : (!v, !m) -> !m
  %z = math.fma %y, %each, %bias : !m
  return %z, %top : !m, !m
}"""

DROPPED = """
func.func @f(%a: !b, %b: !m, %d: !v) -> (!b, !m, !v, !s) {
  %c = "gemm.matmul"(%a, %b) : (!b, !m) -> !b
  %rows = "gemm.reduce"(%c) {kind = "mean", block = array<i64: 1, -1>} : (!b) -> !m
  %each = "gemm.broadcast"(%rows, %c) {dims = array<i64: 0, 1>} : (!m, !b) -> !b
  %y = arith.subf %c, %each : !b
  %least = "gemm.reduce"(%y) {kind = "min", block = array<i64: -1, -1, 1>} : (!b) -> !v
  %columns = arith.addf %least, %d : !v
  %all = "gemm.reduce"(%columns) {kind = "sum", block = array<i64: -1>} : (!v) -> !s
  return %y, %rows, %columns, %all : !b, !m, !v, !s
}"""

GROUPED = """
func.func @f(%a: !m, %b: !b, %up: !b, %e: !e, %d: !m) -> !m {
  %c = "gemm.grouped_matmul"(%a, %b, %e) : (!m, !b, !e) -> !m
  %u = "gemm.grouped_matmul"(%a, %up, %e) : (!m, !b, !e) -> !m
  %bias = "gemm.per_group"(%d, %e, %c) : (!m, !e, !m) -> !m
  %y = math.fma %c, %u, %bias : !m
  return %y : !m
}"""

SIZES = Sizes(m=6, n=72, k=8, batch=3)


@pytest.fixture
def parse():
    modules = []

    def parse(text):
        modules.append(ir.Module.parse(TYPES + text, create_context()))
        verify(modules[-1].operation)
        return modules[-1].body.operations[0]

    return parse


@pytest.mark.parametrize(
    ("text", "last_argument", "results"),
    [
        (POOLED, ("m // 2", "n // 4"), [("m // 2", "n // 4")]),
        (GATED, ("n // 2",), [("m", "n // 2"), ("m", "ceildiv(n // 2, 32)")]),
        (DROPPED, ("n",), [("batch", "m", "n"), ("batch", "m"), ("n",), ()]),
        (GROUPED, ("batch", "n"), [("m", "n")]),
    ],
)
def test_signature(parse, text, last_argument, results):
    signature = signature_of(parse(text))
    assert signature.arguments[-1].shape == last_argument
    assert [result.shape for result in signature.results] == results


def test_only_an_input_that_one_warp_reads_may_be_overwritten(parse):
    assert signature_of(parse(POOLED)).in_place == ((2, 0),)
    assert signature_of(parse(DROPPED)).in_place == ((2, 2),)


def test_granularity_and_parts(parse):
    function = parse(GATED)
    values, scales = result_uses(function)
    assert (granularity(function)[values], granularity(function)[scales]) == ((1, 1), (1, 32))
    for use in (values, scales):
        assert [label.parts for label in labelled_uses(function)[use]] == [1, 2]


def test_requirements(parse):
    def conditions(text):
        return [assumption.condition for assumption in requirements(parse(text))]

    assert conditions(POOLED) == ["arg0_size0 % 2 == 0", "arg1_size1 % 4 == 0"]
    assert conditions(GATED) == ["arg1_size1 % 2 == 0", "arg1_size1 // 2 % 8 == 0"]
    assert conditions(DROPPED) == []


def test_sizes_that_a_window_does_not_divide(parse):
    arguments = np.zeros((6, 8), np.float16), np.zeros((8, 10), np.float16), np.zeros((3, 2), "f")
    with pytest.raises(Error, match=r"n is 10, but .* a multiple of 4, as a window of 4 needs"):
        evaluate(parse(POOLED), arguments)


def test_a_parts_start_and_a_count_of_blocks_lower_the_alignment(parse):
    assert alignments(parse(GATED)) == [16, 16, 16, 16, 4]
    assert alignments(parse(GATED), SIZES) == [16, 8, 16, 16, 4]


def test_hints_cover_arguments_of_a_reduced_shape(parse):
    function = parse(POOLED)
    set_hints(function, m=6, n=72, k=8)
    assert "array<i64: 3, 18>" in str(function)
    assert hinted_sizes(function) == Sizes(6, 72, 8)


def test_workloads(parse):
    gated, dropped, grouped = (describe(parse(text)) for text in (GATED, DROPPED, GROUPED))
    assert [(c.lhs.parts, c.rhs.parts, c.accumulator) for c in gated.contractions] == [
        (1, 2, (0, 0)),
        (1, 2, (0, 1)),
    ]
    assert gated.reshapes == (
        Reshape("reduce", (1, 1), (1, 32)),
        Reshape("spread", (1, 32), (1, 1)),
    )
    assert [result.blocks for result in gated.results] == [(1, 1), (1, 32)]
    assert Reshape("reduce", (1, 1), (WHOLE, 1), across_batch=True) in dropped.reshapes
    assert (grouped.accumulators, grouped.rhs.parts, grouped.tiles.ragged_axis) == ((1, 2), 1, "m")
    assert (grouped.swapped().accumulators, grouped.swapped().tiles.ragged_axis) == ((2, 1), "n")
    for workload in (gated, dropped, grouped):
        assert Workload.from_dict(json.loads(json.dumps(asdict(workload)))) == workload


def test_dropped_axes_as_numpy(parse):
    function = parse(DROPPED)
    a, b, d = arguments = random_arguments(function, SIZES, seed=0)
    rows = (a @ b).mean(-1)
    centred = a @ b - rows[..., None]
    columns = centred.min((0, 1)) + d
    expected = centred, rows, columns, columns.sum()
    for found, wanted in zip(evaluate(function, arguments), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("text", [POOLED, GATED, DROPPED, GROUPED])
def test_swapping_keeps_the_results(parse, text):
    function = parse(text.replace(" {\n", " attributes {gemm.config = {swap_ab = true}} {\n", 1))
    arguments = random_arguments(function, SIZES, seed=0)
    results, workload = evaluate(function, arguments), describe(function)
    with function.context, ir.Location.unknown():
        SwapOperands().run_on_function(function)
    verify(function.operation.parent)
    assert "gemm.swapped" in function.attributes
    assert describe(function) == workload
    assert not any(c.mismatches for c in compare_results(function, arguments, results, SIZES.k))
    results[-1] *= np.float32(1.01)
    assert compare_results(function, arguments, results, SIZES.k)[-1].mismatches
