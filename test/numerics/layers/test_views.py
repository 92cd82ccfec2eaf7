"""Ranges, reshapes and concatenations, against NumPy."""

import numpy as np
import pytest
import torch
from mlir import ir
from support.traced import array, assert_like_numpy, specialization_of, widened

import gemmc
from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator import evaluate
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.runtime import Kernel

HEADS, GROUPS, WIDTH = 4, 2, 16


def attention_inputs(library):
    def rotated(heads, cos, sin):
        low, high = library.split(heads, [WIDTH // 2], -1)
        turned = library.concatenate([-high, low], -1)
        return (heads * cos[:, None] + turned * sin[:, None]).astype(np.float16)

    def qkv(x, w, cos, sin):
        ends = [HEADS * WIDTH, (HEADS + GROUPS) * WIDTH]
        q, k, v = library.split((x @ w.T).astype(np.float16), ends, -1)
        q = rotated(q.reshape(-1, HEADS, WIDTH), cos, sin).reshape(-1, HEADS * WIDTH)
        return q, rotated(k.reshape(-1, GROUPS, WIDTH), cos, sin), v

    return qkv


def attention_arrays(rows):
    angles = (array(rows, WIDTH, seed=seed) for seed in (1, 2))
    return [array(rows, 32), array((HEADS + 2 * GROUPS) * WIDTH, 32), *angles]


def assert_rotates(kernel, arrays, **options):
    wanted = attention_inputs(np)(*map(widened, arrays))
    for found, expected in zip(kernel(*arrays, **options), wanted, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_rotary_heads_take_one_sweep_each_for_any_number_of_rows():
    f, arrays = gemmc.jit(attention_inputs(gemmc), target="sm_90a"), attention_arrays(6)
    assert f.specialize(*arrays).freedom.names == {"m"}
    assert_rotates(f.reference, arrays)
    assert_rotates(f, arrays)
    kernel = Kernel.from_bytes(f.compile(*arrays).to_bytes())
    assert len(kernel.program.variants[0].launches) == 4
    for rows in (1, 9):
        assert_rotates(kernel, attention_arrays(rows))
    # The keys and values go straight into a cache. The queries' strides ask for a copy.
    cache = np.zeros((6, 2, GROUPS, WIDTH), np.float16)
    outs = np.zeros((6, 128), np.float16)[:, ::2], cache[:, 0], cache[:, 1].reshape(6, -1)
    assert_rotates(f, arrays, out=outs)
    assert cache[:, 0].any() and cache[:, 1].any()
    with pytest.raises(gemmc.Error, match="of an intermediate, the range 64:96 lies in axis 1"):
        kernel(arrays[0], arrays[1][:80], *arrays[2:])


def test_products_read_and_write_views_without_a_copy():
    def joined(library):
        return lambda x, w: library.concatenate(
            [x.reshape(-1, 32)[-3:] @ w.T[:, :8], x.reshape(-1, 32)[:3] @ w[8:].T + 1], -1
        )

    f, x, w = gemmc.jit(joined(gemmc), target="sm_80"), array(5, 2, 16), array(24, 32)
    np.testing.assert_array_equal(f(x, w), joined(np)(widened(x), widened(w)))
    assert len(f.compile(x, w).program.variants[0].launches) == 2
    strided = torch.from_numpy(array(5, 2, 32))[..., :16]
    found = f.reference(strided, torch.from_numpy(w))
    np.testing.assert_array_equal(found.numpy(), joined(np)(widened(strided.numpy()), widened(w)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, v: x @ w + v[:, None],
        lambda x, w, v: (x @ w)[1:-1, 3:11:2] * v[None, 2:],
        lambda x, w, v: (x @ w)[:, 4:4],
        lambda x, w, v: (x @ w)[:, :8].reshape(2, -1, 4),
        lambda x, w, v: (y := (x @ w).reshape(-1), y, y[5:] + 1),
        lambda x, w, v: (x @ w).reshape(6, 2, 8).max(-1)[..., None] - v[:, None, None],
    ],
)
def test_views_mean_what_numpys_do(function):
    assert_like_numpy(function, array(6, 16), array(16, 16), array(6))


def test_a_new_axis_of_totals_is_no_view():
    def normed(x, w):
        return (y := x @ w) / ((y * y).sum(-1) + y.max(-1) ** 2 + 1)[:, None]

    assert_like_numpy(normed, array(6, 16), array(16, 8))
    assert isinstance(specialization_of(normed, array(6, 16), array(16, 8)), Specialization)


def test_one_column_is_broadcast():
    def mixed(x, w, weights):
        return (y := x @ w) * weights[:, 2:3] + y[:, -1:]

    assert_like_numpy(mixed, array(6, 16), array(16, 8), array(6, 4))


def test_a_narrowing_cast_goes_before_a_reshape():
    form = specialization_of(lambda x: (x @ x).unflatten(1, (2, -1)).astype("f16"), array(8, 8))
    assert len(form.kernels) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y[:, :9], r"this slice needs that the range 0:9 lies in axis 1.*\[8, 8\]"),
        (lambda y: y[:, 0], "for one line, write a range such as 0:1"),
        (lambda y: y.reshape(-1, 3), r"this reshape needs that .* fill extents of \(-1, 3\)"),
        (lambda y: y.reshape(-1, -1), "-1 for at most one"),
        (lambda y: y.flatten(1, 0), "first axis, 1, lies after its last, 0"),
        (lambda y: gemmc.concatenate([y, y[:4]], 1), "the parts agree along axis 0"),
        (lambda y: gemmc.concatenate([y, y.sum(0)]), "values of one rank, found 2 and 1"),
        (lambda y: gemmc.concatenate(y), "takes a list or a tuple"),
        (
            lambda y: gemmc.concatenate([y[..., None], (-y)[..., None]], -1),
            "a kernel needs neighbours along one of its last two axes",
        ),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(gemmc.Error, match=message):
        specialization_of(lambda x: function(x @ x), array(8, 8))


SWAPPED_HALVES = """
!m = tensor<?x?xf32>
!half = tensor<?x2x4xf32>
func.func @f(%x: tensor<?x16xf16>, %w: tensor<16x?xf16>) -> !m {
  %part = "gemm.span"(%w) {axis = 1, ends = array<i64: 4, 20>}
      : (tensor<16x?xf16>) -> tensor<16x16xf16>
  %y = "gemm.matmul"(%x, %part) : (tensor<?x16xf16>, tensor<16x16xf16>) -> tensor<?x16xf32>
  %heads = "gemm.reshape"(%y) {axis = 1, count = 1, sizes = array<i64: 2, -1>}
      : (tensor<?x16xf32>) -> tensor<?x2x8xf32>
  %low = "gemm.span"(%heads) {axis = 2, ends = array<i64: 0, 4>} : (tensor<?x2x8xf32>) -> !half
  %high = "gemm.span"(%heads) {axis = 2, ends = array<i64: -4>} : (tensor<?x2x8xf32>) -> !half
  %a = arith.subf %high, %low : !half
  %b = arith.addf %high, %low : !half
  %both = "gemm.concat"(%a, %b) {axis = 2} : (!half, !half) -> tensor<?x2x8xf32>
  %flat = "gemm.reshape"(%both) {axis = 1, count = 2, sizes = array<i64: -1>}
      : (tensor<?x2x8xf32>) -> !m
  return %flat : !m
}
"""


def test_the_dialect_has_them_too():
    x, w = array(5, 16), array(16, 24)
    low, high = np.split((widened(x) @ widened(w)[:, 4:20]).reshape(5, 2, 8), 2, -1)
    wanted = np.concatenate([high - low, high + low], -1).reshape(5, 16)
    module = ir.Module.parse(SWAPPED_HALVES, create_context())
    np.testing.assert_array_equal(evaluate(module.body.operations[0], [x, w])[0], wanted)
    np.testing.assert_array_equal(gemmc.compile(SWAPPED_HALVES, target="sm_80")(x, w), wanted)


@pytest.mark.thorough
def test_a_compiled_model_learns_the_shapes_for_any_rows():
    f = gemmc.jit(lambda x: gemmc.concatenate([y := (x @ x.T)[1:].reshape(-1), -y]))
    shapes = []

    def backend(module, _):
        (result,) = module.graph.output_node().args[0]
        shapes.append(result.meta["example_value"].shape)
        return lambda *_: [torch.empty(0)]

    torch.compile(lambda x: f(x), backend=backend, dynamic=True, fullgraph=True)(torch.ones(5, 8))
    ((size,),) = shapes
    assert isinstance(size, torch.SymInt) and size.node.hint == 40


@pytest.mark.parametrize(
    ("work", "shapes"),
    [
        (lambda np, x, h, w: np.concatenate([x, h], -1) @ w.T, [(3, 0), (3, 11), (7, 11)]),
        (lambda np, x, w: (x @ w)[:, 1:] - (x @ w)[:, :-1], [(2, 1, 8), (8, 5)]),
        (lambda np, x, w: (x @ w).reshape(-1, 3, 5).sum(-1), [(0, 8), (8, 15)]),
    ],
    ids=["a part", "a range", "heads"],
)
def test_an_empty_view_has_no_pitch_to_align(work, shapes):
    arrays = [array(*shape) for shape in shapes]
    found = gemmc.jit(lambda *arrays: work(gemmc, *arrays))(*arrays)
    np.testing.assert_array_equal(found, work(np, *map(widened, arrays)))
