"""Operand chains, and the shapes of packed, scale and zero arguments."""

import pytest
from support.ir.operand_text import Scaled, product_function, verified

from gemmc.dialect.analysis.axes import body_of, product_of, result_uses, uses_in_order
from gemmc.dialect.analysis.operand_chains import OperandChain, Scaling, operand_chains
from gemmc.dialect.analysis.signature import (
    alignments,
    argument_shapes,
    hinted_sizes,
    set_hints,
    signature_of,
)
from gemmc.dialect.ir.attributes import argument_attributes
from gemmc.dialect.plan.workload import Sizes
from gemmc.dialect.verify.function import verify
from gemmc.runtime.call.argument_checks import Checker

GROUPS = Scaled((1, 32), "tensor<?x?xf16>", "tensor<?x?xui8>", transposed=True)


def weights(**options):
    return product_function("f16", "ui4", on_b=[GROUPS, Scaled((-1, -1), "f32")], **options)


def described(function):
    signature = signature_of(function)
    Checker(signature)  # The runtime refuses an extent that no array bears.
    return [(parameter.dtype, parameter.shape) for parameter in signature.arguments]


def test_a_chain_names_arguments_and_axes():
    function = weights()
    a, b, scales, zeros, factor = body_of(function).arguments
    assert operand_chains(product_of(function)) == (
        OperandChain((a, ("m", "k")), "f16", ()),
        OperandChain(
            (b, ("n", "k")),
            "u4",
            (
                Scaling((scales, ("k", "n")), (zeros, ("k", "n")), {"n": 1, "k": 32}),
                Scaling((factor, ()), None, {"n": -1, "k": -1}),
            ),
        ),
    )


def test_scales_are_no_part_of_the_epilogue():
    function = weights()
    uses = uses_in_order(result_uses(function))
    assert [use.value for use in uses if "k" not in use.axes] == [product_of(function).result]


@pytest.mark.parametrize(
    ("element", "widening", "dtype"),
    [
        ("i8", ("arith.extsi", "i32"), "i8"),
        ("i8", ("arith.extui", "i32"), "u8"),
        ("i4", ("arith.extui", "i8"), "u4"),
        ("i8", ("gemm.convert", "bf16"), "i8"),
        ("bf16", ("arith.extf", "f32"), "bf16"),
    ],
)
def test_a_chain_looks_through_a_widening(element, widening, dtype):
    function = product_function(element, "bf16", on_a=[widening])
    assert operand_chains(product_of(function))[0].dtype == dtype


def test_a_signature_counts_bytes_and_blocks():
    assert described(weights()) == [
        ("f16", ("m", "k")),
        ("u8", ("n", "ceildiv(k, 2)")),
        ("f16", ("ceildiv(k, 32)", "n")),
        ("u8", ("ceildiv(k, 32)", "n")),
        ("f32", None),
    ]
    assert [shape for _, shape in described(weights(k=65))[1:3]] == [("n", "33"), ("3", "n")]


def test_two_packed_operands_name_their_bytes():
    function = product_function("i4", "i4", on_a=[Scaled((1, 32))], on_b=[Scaled((1, -1))])
    shapes = [shape for _, shape in described(function)]
    assert shapes == [("m", "k_bytes"), ("m", "ceildiv(k_bytes, 16)"), ("n", "k_bytes"), ("n", "1")]
    bits = product_function("i1", "i1", "i32", options='op = "and_popc"', k=20)
    assert described(bits) == [("u8", ("m", "3")), ("u8", ("n", "3"))]


def test_argument_shapes_are_those_of_the_arrays():
    assert argument_shapes(weights(), Sizes(3, 5, 65)) == [(3, 65), (5, 33), (3, 5), (3, 5), None]


def test_alignments_go_by_the_arrays_too():
    assert alignments(weights()) == [16, 16, 2, 1, 0, 16]
    assert alignments(product_function("i4", "i8", on_a=[Scaled((1, 16))], k=24)) == [4, 8, 8, 16]


def test_hints_count_elements_and_blocks():
    function = weights()
    set_hints(function, m=3, n=5, k=65)
    verify(function.operation.parent)
    assert hinted_sizes(function) == Sizes(3, 5, 65)
    hints = [entry.get("gemm.shape_hint") for entry in argument_attributes(function)]
    assert hints == [(3, 65), (5, 65), (3, 5), (3, 5), None]


def test_one_scaled_argument_on_both_sides():
    function = verified("""
    !m = tensor<?x?xf32>
    func.func @f(%x: tensor<?x?xi8>, %s: !m {gemm.shape_hint = array<i64: 2, 3>}) -> !m {
      %y = "gemm.scale"(%x, %s) {block = array<i64: 64, 32>} : (tensor<?x?xi8>, !m) -> !m
      %t = "gemm.transpose"(%y) : (!m) -> !m
      %c = "gemm.matmul"(%y, %t) : (!m, !m) -> !m
      return %c : !m
    }""")
    assert described(function)[1] == ("f32", ("ceildiv(m, 64)", "ceildiv(k, 32)"))
    assert signature_of(function).in_place == ()
    assert hinted_sizes(function) == Sizes(128, 128, 96)
