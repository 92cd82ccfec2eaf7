import pytest
from mlir import ir

from gemmc.dialect.analysis.signature import (
    alignments,
    argument_shapes,
    hinted_sizes,
    set_hints,
    signature_of,
)
from gemmc.dialect.context import create_context
from gemmc.dialect.ir import limits
from gemmc.dialect.plan.workload import Sizes
from gemmc.dialect.verify.function import verify
from gemmc.runtime.errors import Error

HALF, SINGLE = "tensor<?x?xf16>", "tensor<?x?xf32>"


@pytest.fixture
def parse():
    modules = []

    def parse(text):
        modules.append(ir.Module.parse(text, create_context()))
        verify(modules[-1].operation)
        return modules[-1].body.operations[0]

    return parse


def product(a=HALF, b=HALF, c=SINGLE, *, on_a="", on_c="", more="", body=""):
    return f"""
    func.func @f(%a: {a} {on_a}, %b: {b} {more}) -> ({c} {on_c}) {{
      %c = "gemm.matmul"(%a, %b) : ({a}, {b}) -> {c}
      {body}
      return %c : {c}
    }}"""


def shapes(parameters):
    return [parameter.shape for parameter in parameters]


GRAM = f"""
func.func @gram(%x: {HALF}) -> {SINGLE} {{
  %t = "gemm.transpose"(%x) : ({HALF}) -> {HALF}
  %c = "gemm.matmul"(%x, %t) : ({HALF}, {HALF}) -> {SINGLE}
  return %c : {SINGLE}
}}"""

SWAPPED = f"""
func.func @f(%a: {HALF}, %b: {HALF}) -> {SINGLE} attributes {{gemm.swapped = true}} {{
  %at = "gemm.transpose"(%a) : ({HALF}) -> {HALF}
  %bt = "gemm.transpose"(%b) : ({HALF}) -> {HALF}
  %ct = "gemm.matmul"(%bt, %at) : ({HALF}, {HALF}) -> {SINGLE}
  %c = "gemm.transpose"(%ct) : ({SINGLE}) -> {SINGLE}
  return %c : {SINGLE}
}}"""

BATCHED = product(a="tensor<?x?x?xf16>", c="tensor<?x?x?xf32>")


def test_signature_names_extents_and_parameters(parse):
    more = ', %s: f32 loc("alpha"), %unused: tensor<?x3xi8>'
    signature = signature_of(parse(product(b="tensor<64x?xf16>", more=more)))
    assert shapes(signature.arguments) == [("m", "64"), ("64", "n"), None, ("unused3_0", "3")]
    assert [(p.name, p.dtype) for p in (*signature.arguments, *signature.results)] == [
        ("arg0", "f16"),
        ("arg1", "f16"),
        ("alpha", "f32"),
        ("arg3", "i8"),
        ("result", "f32"),
    ]
    assert signature.results[0].axes == ((0,), (1,))


def test_tied_axes_are_one_extent(parse):
    function = parse(GRAM)
    assert shapes(signature_of(function).results) == [("m", "m")]
    set_hints(function, n=24, k=8)
    assert hinted_sizes(function) == Sizes(m=24, n=24, k=8)
    assert argument_shapes(function, Sizes(m=3, n=5, k=7)) == [(3, 7)]
    with pytest.raises(Error, match="ties"):
        set_hints(function, m=1, n=2)


def test_swapping_operands_does_not_show(parse):
    function = parse(SWAPPED)
    assert signature_of(function) == signature_of(parse(product()))
    set_hints(function, m=3, n=5, k=7)
    assert hinted_sizes(function) == Sizes(m=3, n=5, k=7)
    assert argument_shapes(function, hinted_sizes(function)) == [(3, 7), (7, 5)]


def test_in_place_needs_the_same_type_and_axes_and_no_other_read(parse):
    function = parse(f"""
    func.func @f(%a: {HALF}, %b: {HALF}, %plain: {SINGLE}, %both: {SINGLE}, %narrow: {HALF})
        -> ({SINGLE}, {HALF}) {{
      %c = "gemm.matmul"(%a, %b) : ({HALF}, {HALF}) -> {SINGLE}
      %t = "gemm.transpose"(%both) : ({SINGLE}) -> {SINGLE}
      %0 = math.fma %both, %t, %plain : {SINGLE}
      %y = arith.addf %c, %0 : {SINGLE}
      %1 = arith.truncf %c : {SINGLE} to {HALF}
      %z = math.fma %1, %a, %narrow : {HALF}
      return %y, %z : {SINGLE}, {HALF}
    }}""")
    assert signature_of(function).in_place == ((2, 0), (4, 1))


def test_sizes_come_from_types_then_hints_then_defaults(parse):
    text = product(b="tensor<64x?xf16>", on_a="{gemm.shape_hint = array<i64: 0, 64>}")
    assert hinted_sizes(parse(text)) == Sizes(m=0, n=4096, k=64, batch=1)
    assert hinted_sizes(parse(BATCHED)).batch == 16


def test_set_hints_replaces_old_hints_and_keeps_other_attributes(parse):
    hint = "gemm.shape_hint = array<i64: 8, 8>"
    function = parse(product(on_a=f"{{{hint}, other.tag = 1 : i8}}", on_c=f"{{{hint}}}"))
    set_hints(function, m=100, n=None)
    verify(function.operation)
    assert hinted_sizes(function) == Sizes(m=100, n=8, k=8)
    assert "other.tag = 1 : i8" in str(function)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"k": 32}, "k = 32 was given, but the function's types fix it at 64"),
        ({"batch": 2}, "no batch axis"),
        ({"m": -1}, "m must be an integer from 0"),
        ({"rows": 1}, "no size 'rows'"),
    ],
)
def test_set_hints_refuses(parse, sizes, message):
    with pytest.raises(Error, match=message):
        set_hints(parse(product(b="tensor<64x?xf16>")), **sizes)


def test_argument_shapes(parse):
    function = parse(product(b="tensor<64x?xf16>", more=", %s: f32, %unused: tensor<?x3xi8>"))
    assert argument_shapes(function, Sizes(3, 5, 7)) == [(3, 64), (64, 5), None, (1, 3)]
    assert argument_shapes(parse(BATCHED), Sizes(3, 5, 7, 2)) == [(2, 3, 7), (7, 5)]


def test_alignments(parse):
    text = product(
        b="tensor<?x50257xf16>",
        on_a="{gemm.align = 256}",
        more=", %s: f32, %v: tensor<3xf32>, %w: tensor<?xf32> {gemm.align = 8}",
    )
    assert alignments(parse(text)) == [16, 2, 0, 16, 8, 4]


def test_limits(parse):
    def with_arguments(count):
        return product(more="".join(f", %s{i}: f32" for i in range(count - 2)))

    def with_ops(count):
        return product(body="\n".join(f"%{i} = arith.negf %c : {SINGLE}" for i in range(count)))

    def with_results(count):
        returned = f"return {', '.join(['%c'] * count)} : {', '.join([SINGLE] * count)}"
        text = product(on_c=f", {SINGLE}" * (count - 1))
        return text.replace(f"return %c : {SINGLE}", returned)

    for build, limit, what in (
        (with_arguments, limits.MAX_ARGUMENTS, "arguments"),
        (with_ops, limits.MAX_EPILOGUE_OPS, "epilogue ops"),
        (with_results, limits.MAX_RESULTS, "results"),
    ):
        parse(build(limit))
        with pytest.raises(Error, match=f"has {limit + 1} {what}; the limit is {limit}"):
            parse(build(limit + 1))
