"""The rules on plain nodes, and the one answer that they give to every front end."""

import subprocess
import sys

import numpy as np
import pytest

import gemmc
from gemmc.dialect.rules.axes import Label, Use, result_labels, uses_of
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    MATMUL,
    REDUCE,
    SCALE,
    SLICE,
    SPLIT,
    TRANSPOSE,
    Node,
    ProductOptions,
)
from gemmc.dialect.rules.operands import check_products
from gemmc.dialect.rules.signature import Division, LabelledParameter, build_signature
from gemmc.dialect.rules.violations import DIALECT_TERMS, Violation
from gemmc.frontend.errors import PYTHON_TERMS

M, N, K = map(Label, "mnk")


def scaled_product(block):
    """`x @ scale(w, s, block).T`."""
    return [
        Node(ARGUMENT, "e4m3", 2),
        Node(ARGUMENT, "e4m3", 2),
        Node(ARGUMENT, "f32", 2),
        Node(SCALE, "f32", 2, (1, 2), block=block),
        Node(TRANSPOSE, "f32", 2, (3,)),
        Node(MATMUL, "f32", 2, (0, 4)),
    ]


@pytest.mark.parametrize(
    ("node", "labels"),
    [
        (Node(TRANSPOSE, "f32", 2), (Label("n", 2), M)),
        (Node(SLICE, "f32", 2, block=(2, 2)), (Label("m", 2), Label("n", 4))),
        (Node(SPLIT, "f32", 2, block=(3, 1)), (Label("m", 1, 3), Label("n", 2))),
        (Node(REDUCE, "f32", 2, block=(-1, 1)), (Label("m", -1), Label("n", 2))),
        (Node(REDUCE, "f32", 1, block=(-1, 1)), (Label("n", 2),)),
        (Node("math.exp", "f32", 2), (M, Label("n", 2))),
    ],
)
def test_labels_go_forward(node, labels):
    assert result_labels([node], 0, [(M, Label("n", 2))]) == labels
    assert result_labels([node], 0, [None]) is None


def test_labels_go_back_to_the_arguments():
    uses = uses_of(scaled_product((1, 32)), [5], {5: (M, N)})
    assert list(uses)[:3] == [Use(0, (M, K)), Use(1, (N, K)), Use(2, (N, Label("k", 32)))]


def test_a_violation_has_fields_that_each_front_end_words():
    *operands, product = scaled_product((1, 32))
    with pytest.raises(Violation) as raised:
        check_products([*operands, product._replace(options=ProductOptions(acc="f64"))], range(6))
    violation = raised.value
    assert (violation.node, violation.fields["lhs"], violation.fields["accs"][0]) == (
        5,
        "e4m3",
        "f32",
    )
    assert violation.worded(DIALECT_TERMS, MATMUL).startswith(
        "'gemm.matmul' does not support acc = \"f64\"; f8E4M3FN x f8E4M3FN sums in"
    )
    assert violation.worded(PYTHON_TERMS, MATMUL).startswith(
        'the product does not support acc="f64"; e4m3 x e4m3 sums in'
    )


def test_a_signature_counts_bytes_where_no_array_has_k():
    packed = LabelledParameter("a", "i4", (M, Label("k", 2)), packed_axis=1)
    scales = LabelledParameter("s", "f32", (M, Label("k", 32)))
    result = LabelledParameter("y", "f32", (Label("m", 2), Label("n", 2)))
    found = build_signature([packed, scales], [result], {}, [Division(N, 4, "a step of 4")])
    assert [(p.dtype, p.shape) for p in found.arguments + found.results] == [
        ("u8", ("m", "k_bytes")),
        ("f32", ("m", "ceildiv(k_bytes, 16)")),
        ("f32", ("ceildiv(m, 2)", "n // 2")),
    ]


def test_tracing_asks_the_rules_without_mlir():
    script = """if True:
        import sys
        sys.modules["mlir"] = None
        import gemmc, numpy
        x = numpy.zeros((8, 8), numpy.int16)
        gemmc.jit(lambda x: x @ x).specialize(x)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "<string>:6: the product cannot multiply i16 x i16" in run.stderr


def test_a_function_that_changes_is_checked_again():
    options = {}
    f, x = gemmc.jit(lambda x: gemmc.matmul(x, x, **options)), np.zeros((8, 8), np.float16)
    f.specialize(x)
    options["fast_accum"] = True
    with pytest.raises(gemmc.Error, match="fast_accum on f16 x f16"):
        f.specialize(x)
