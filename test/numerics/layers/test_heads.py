"""Work on a product's ranges and heads in its own epilogue, against NumPy."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16
from mlir import ir
from support.fuzzing.layers import random_heads
from support.guarded import Blank, by_device
from support.heads import attention_arrays, attention_inputs, check_heads, no_norm, rms_norm
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.verify.function import verify
from gemmc.frontend.jit import dispatcher
from gemmc.frontend.jit.kernels import Kernels
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.lowering.emit.ptxas import assemble
from gemmc.passes.configure.fuse_heads import FuseHeads

TARGETS = ("sm_90a", "sm_80", "sm_100a", "sm_120a", "sm_89")


def target_for(number):
    """On a GPU, its own."""
    return by_device(TARGETS[max(number, 0)], None)


LLAMA_8B = {"heads": 32, "groups": 8, "width": 128}
thorough = pytest.mark.thorough


@pytest.fixture
def always_fused(monkeypatch):
    monkeypatch.setattr(dispatcher, "is_faster", lambda *_: True)


def count_kernels(function, *arrays):
    """For a typical Hopper card, since the cuts depend on the card."""
    return len(kernels_of(specialization_of(function, *arrays, target="sm_90a")))


def blanks(rows, depth, heads, groups, width):
    shapes = (rows, depth), ((heads + 2 * groups) * width, depth), (width,), (width,)
    return [Blank().output(shape, "f16") for shape in (*shapes, *[(rows, width)] * 2)]


@pytest.mark.parametrize(
    ("norm", "target", "rows", "width"),
    [
        (rms_norm, "sm_90a", 6, 128),
        pytest.param(no_norm, "sm_80", 20, 64, marks=thorough),
        *(pytest.param(rms_norm, each, 70, 64, marks=thorough) for each in TARGETS),
    ],
)
def test_queries_keys_and_values_are_one_kernel(norm, target, rows, width):
    sizes = {"heads": 2, "groups": 1, "width": width}
    function, arrays = attention_inputs(gemmc, norm, **sizes), attention_arrays(rows, **sizes)
    assert count_kernels(function, *arrays) == 1
    check_heads(norm, rows, target, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [no_norm, rms_norm])
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("rows", [1, 16, 300, 4096])
def test_heads_at_a_layers_size(norm, rows, width, always_fused):
    check_heads(norm, rows, **LLAMA_8B | {"width": width})


@thorough
def test_a_sweep_stays_where_tiles_of_whole_heads_would_leave_sms_idle():
    function = attention_inputs(gemmc, rms_norm, **LLAMA_8B)
    counts = [count_kernels(function, *blanks(m, 4096, **LLAMA_8B)) for m in (1, 256, 4096)]
    assert counts == [1, 2, 1]


@pytest.mark.parametrize(
    "work",
    [
        lambda y: y[:, 32:] + 1,
        lambda y: y.unflatten(-1, (-1, 96)).sum(-1, keepdims=True) * y.unflatten(-1, (-1, 96)),
        lambda y: y.unflatten(-1, (-1, 64)).sum(-1),
        lambda y: y.unflatten(-1, (-1, 64))[..., :32] * 2,
        lambda y: y.unflatten(-1, (-1, 64)) * gemmc.iota(y.unflatten(-1, (-1, 64)), 1),
        lambda y: (y[:, :64] * 2, y.sum(-1)),
    ],
)
def test_work_that_no_tile_can_do_stays_in_sweeps(work, always_fused):
    assert count_kernels(lambda x, w: work(x @ w.T), array(4, 16), array(192, 16)) > 1


@thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "width"), [(16, 128), (4096, 64), (4096, 128)])
def test_a_layers_kernel_does_not_spill(target, rows, width, always_fused):
    sizes = LLAMA_8B | {"width": width}
    f = gemmc.jit(attention_inputs(gemmc, rms_norm, **sizes), target=target)
    call = f._trace(blanks(rows, 4096, **sizes), (), None, needs_data=False)
    kernel = f._kernel_for(call, f._specialize(call), None, None)
    assembly = assemble(kernel.ptx, target)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ()), kernel.config


def choose_at_random(monkeypatch, seed):
    def any_config(kernels, kernel, target, card=None):
        entries = kernels.tuning_key(kernel, target).ranked({"split_k": split})
        return entries[random.integers(len(entries))].config

    random = np.random.default_rng(seed)
    split = (1, 1, 2, "stream")[random.integers(4)]
    monkeypatch.setattr(Kernels, "planned", any_config)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=thorough) for n in range(1, 28))])
def test_random_heads_under_random_configs(seed, always_fused, monkeypatch):
    layer = random_heads(seed)
    assert count_kernels(layer.jitted().__wrapped__, *layer.arguments) == 1, str(layer)
    choose_at_random(monkeypatch, seed)
    layer.check(layer.jitted(target=target_for(seed % 7 - 2))(*layer.arguments))


QKV = """
!y = tensor<?x320xf32>
!q = tensor<?x3x64xf32>
!t = tensor<?x3xf32>
!half = tensor<?x3x32xf32>
func.func @qkv(%x: tensor<?x32xbf16>, %w: tensor<32x320xbf16>, %gain: tensor<64xf32>,
               %sin: tensor<?x64xf32>) -> (!q, tensor<?x128xf16>) {
  %y = "gemm.matmul"(%x, %w) : (tensor<?x32xbf16>, tensor<32x320xbf16>) -> !y
  %flat = "gemm.span"(%y) {axis = 1, ends = array<i64: 128>} : (!y) -> tensor<?x192xf32>
  %q = "gemm.reshape"(%flat) {axis = 1, count = 1, sizes = array<i64: -1, 64>}
      : (tensor<?x192xf32>) -> !q
  %mean = "gemm.reduce"(%q) {kind = "mean", block = array<i64: 1, -1>} : (!q) -> !t
  %means = "gemm.broadcast"(%mean, %q) {dims = array<i64: 0, 1>} : (!t, !q) -> !q
  %centred = arith.subf %q, %means : !q
  %gains = "gemm.broadcast"(%gain, %q) {dims = array<i64: 2>} : (tensor<64xf32>, !q) -> !q
  %n = arith.mulf %centred, %gains : !q
  %low = "gemm.span"(%n) {axis = 2, ends = array<i64: 0, 32>} : (!q) -> !half
  %high = "gemm.span"(%n) {axis = 2, ends = array<i64: 32>} : (!q) -> !half
  %minus = arith.negf %high : !half
  %plus = "gemm.convert"(%low) : (!half) -> !half
  %turned = "gemm.concat"(%minus, %plus) {axis = 2} : (!half, !half) -> !q
  %sins = "gemm.broadcast"(%sin, %q) {dims = array<i64: 0, 2>} : (tensor<?x64xf32>, !q) -> !q
  %moved = arith.mulf %turned, %sins : !q
  %rotated = arith.addf %n, %moved : !q
  %v = "gemm.span"(%y) {axis = 1, ends = array<i64: 0, 128>} : (!y) -> tensor<?x128xf32>
  %narrow = arith.truncf %v : tensor<?x128xf32> to tensor<?x128xf16>
  return %rotated, %narrow : !q, tensor<?x128xf16>
}
"""


def qkv_case(rows):
    x, w = array(rows, 32, dtype=bfloat16), array(32, 320, dtype=bfloat16)
    gain, sin = (np.round(array(*shape, dtype=np.float32)) for shape in ((64,), (rows, 64)))
    y = widened(x) @ widened(w)
    q = y[:, 128:].reshape(rows, 3, 64)
    n = (q - q.mean(-1, keepdims=True)) * gain
    rotated = n + np.concatenate([-n[..., 32:], n[..., :32]], -1) * sin[:, None]
    return (x, w, gain, sin), (rotated, y[:, :128].astype(np.float16))


def fused_qkv():
    module = ir.Module.parse(QKV, create_context())
    FuseHeads().run(module.operation)
    verify(module.operation)
    assert "gemm.concat" not in str(module)
    return module


def test_the_evaluator_takes_fused_heads():
    module, (arrays, wanted) = fused_qkv(), qkv_case(5)
    for found, expected in zip(evaluate(module.body.operations[0], arrays), wanted, strict=True):
        np.testing.assert_array_equal(found, expected)


@thorough
@pytest.mark.parametrize("target", TARGETS)
def test_the_dialect_fuses_heads_for_any_rows(target):
    kernel = gemmc.compile(QKV, target=target)
    assert {len(variant.launches) for variant in kernel.program.variants} == {1}
    for arrays, wanted in map(qkv_case, (0, 1, 37)):
        for found, expected in zip(kernel(*arrays), wanted, strict=True):
            np.testing.assert_array_equal(found, expected)


@thorough
@pytest.mark.parametrize(
    "config",
    [
        # A tile lies across the range's start.
        {"tile": (64, 192, 64), "warps": (4, 1), "schedule": "pingpong"},
        # So does this one, whose heads also span its warps.
        {"tile": (192, 16, 64), "swap_ab": True},
        {"tile": (64, 128, 64), "warps": (4, 2), "cluster": (1, 2)},
    ],
)
def test_a_tile_may_hold_several_ranges(config):
    arrays, wanted = qkv_case(150)
    kernel = gemmc.compile(str(fused_qkv()), target="sm_90a", config=config)
    for found, expected in zip(kernel(*arrays), wanted, strict=True):
        np.testing.assert_array_equal(found, expected)


RANGES = """
!x = tensor<?x16xf16>
!w = tensor<16x128xf16>
!y = tensor<?x128xf32>
!half = tensor<?x64xf32>
!t = tensor<?xf32>
func.func @f(%x: !x, %w: !w, %v: !w) -> (!half, !t) {{
  %y = "gemm.matmul"(%x, %w) : (!x, !w) -> !y
  %z = {summed} -> !y
  %high = "gemm.span"(%y) {{axis = 1, ends = array<i64: 64>}} : (!y) -> !half
  %t = "gemm.reduce"(%z) {{kind = "sum", block = array<i64: 1, -1>}} : (!y) -> !t
  %totals = "gemm.broadcast"(%t, %high) {{dims = array<i64: 0>}} : (!t, !half) -> !half
  %r = arith.addf %high, {added} : !half
  return %r, %t : !half, !t
}}
"""
ITS_VIEW = '"gemm.span"(%y) {axis = 1, ends = array<i64: 0>} : (!y)'
ITS_GATE = '"gemm.matmul"(%x, %v) : (!x, !w)'


@thorough
@pytest.mark.parametrize(
    ("summed", "added"), [(ITS_VIEW, "%totals"), (ITS_GATE, "%totals"), (ITS_GATE, "%high")]
)
def test_the_dialect_takes_a_range_beside_a_products_totals(summed, added):
    x, w, v = array(5, 16), array(16, 128), array(16, 128, seed=1)
    y, z = (widened(x) @ widened(each) for each in (w, v))
    totals = (y if summed == ITS_VIEW else z).sum(-1)
    wanted = y[:, 64:] + {"%totals": totals[:, None], "%high": y[:, 64:]}[added]
    found = gemmc.compile(RANGES.format(summed=summed, added=added))(x, w, v)
    for own, expected in zip(found, (wanted, totals), strict=True):
        np.testing.assert_array_equal(own, expected)


CROP = """
!m = tensor<?x?xf32>
func.func @f(%x: !m, %w: !m) -> tensor<?x8xf32> {
  %y = "gemm.matmul"(%x, %w) : (!m, !m) -> !m
  %k = "gemm.crop"(%y) {axis = 1, ends = array<i64: 64, 72>} : (!m) -> tensor<?x8xf32>
  return %k : tensor<?x8xf32>
}
"""


def test_a_call_must_have_the_columns_of_a_crop():
    kernel, x = gemmc.compile(CROP, target="sm_80"), array(4, 8, dtype=np.float32)
    w = array(8, 80, dtype=np.float32)
    np.testing.assert_array_equal(kernel(x, w), (x @ w)[:, 64:72])
    with pytest.raises(gemmc.Error, match="n is at least 72"):
        kernel(x, w[:, :68])


@thorough
def test_a_result_may_still_replace_an_argument_that_only_the_product_reads(always_fused):
    def f(x, w):
        return ((x @ w.T)[:, 64:] * 2).astype("f16")

    x, w = array(4, 64), array(128, 64)
    wanted = (widened(x) @ widened(w).T)[:, 64:] * 2
    gemmc.jit(f)(x, w, out=x)
    np.testing.assert_array_equal(x, wanted.astype(np.float16))


@thorough
def test_a_range_may_be_a_mask(always_fused):
    def f(x, w):
        return (x @ w.T)[:, 64:] > 0

    x, w = array(4, 16), array(128, 16)
    assert count_kernels(f, x, w) == 1
    np.testing.assert_array_equal(gemmc.jit(f)(x, w), f(widened(x), widened(w)))


def batched_rotary(library, x, w, cos, sin):
    q = (x @ w.T).reshape(-1, 5, 4, 16)
    return q * cos[:, None] + library.concatenate([-q[..., 8:], q[..., :8]], -1) * sin[:, None]


@pytest.mark.parametrize(
    "way", ["fused", "compiled", pytest.param("batch_invariant", marks=thorough)]
)
def test_a_batch_of_sequences_shares_the_tables_of_a_rotation(way, always_fused):
    function = partial(batched_rotary, gemmc)
    x, *others = array(3, 5, 32), array(64, 32), array(5, 16, seed=1), array(5, 16, seed=2)
    f = gemmc.jit(function, batch_invariant=way == "batch_invariant")
    if way == "fused":
        assert count_kernels(function, x, *others) == 1
    elif way == "compiled":
        f = f.compile(x[:2], *others)
    np.testing.assert_array_equal(f(x, *others), batched_rotary(np, *map(widened, (x, *others))))


@thorough
def test_a_batch_of_products_shares_a_bias_for_each_head():
    def f(x, w, bias):
        return x @ w.T + bias[:, None]

    arrays = array(2, 3, 5, 32), array(16, 32), array(3, 16)
    np.testing.assert_array_equal(gemmc.jit(f)(*arrays), f(*map(widened, arrays)))


def projections(library, x, wq, wk, wv, sin):
    def rotated(w, heads):
        y = (x @ w.T).reshape(-1, heads, 64)
        return y + library.concatenate([-y[..., 32:], y[..., :32]], -1) * sin[:, None]

    return rotated(wq, 4), rotated(wk, 2), x @ wv.T * 2


def projection_arrays(rows, order="C", depth=72):
    weights = (array(n, depth, seed=at) for at, n in enumerate((256, 128, 128), 1))
    return [array(rows, depth), *(np.asarray(w, order=order) for w in weights), array(rows, 64)]


def check_projections(arrays, target):
    found = gemmc.jit(partial(projections, gemmc), target=target)(*arrays)
    for own, wanted in zip(found, projections(np, *map(widened, arrays)), strict=True):
        np.testing.assert_array_equal(own, wanted)


def test_products_of_one_input_share_a_launch_whatever_their_widths():
    arrays = projection_arrays(6)
    assert count_kernels(partial(projections, gemmc), *arrays) == 1
    check_projections(arrays, "sm_90a")


@thorough
@pytest.mark.parametrize("seed", range(10))
def test_joined_products_under_random_configs(seed, always_fused, monkeypatch):
    arrays = projection_arrays((1, 40, 150)[seed % 3], "CF"[seed % 2], (72, 68, 264)[seed // 4])
    assert count_kernels(partial(projections, gemmc), *arrays) == 1
    choose_at_random(monkeypatch, seed)
    check_projections(arrays, target_for(seed - 5))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 300, 4096])
def test_joined_products_at_a_long_k(rows, always_fused):
    x, *others = projection_arrays(rows, depth=2048)
    check_projections([np.sign(x), *others[:-1], np.round(others[-1])], None)


PIECES = """
!h = tensor<?x?xf16>
func.func @f(%a: !h, %b: !h, %c: !h) -> tensor<?x?xf32> {
  %both = "gemm.append"(%a, %b) {axis = 0, ends = array<i64: 128, 192>} : (!h, !h) -> !h
  %y = "gemm.matmul"(%both, %c) : (!h, !h) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
"""


@thorough
@pytest.mark.parametrize("target", TARGETS[:3])
def test_the_dialect_appends_rows_too(target):
    a, b, c = array(128, 24), array(64, 24, seed=1), array(24, 40)
    kernel, wanted = gemmc.compile(PIECES, target=target), widened(np.vstack([a, b])) @ widened(c)
    module = ir.Module.parse(PIECES, create_context())
    for found in (kernel(a, b, c), *evaluate(module.body.operations[0], (a, b, c))):
        np.testing.assert_array_equal(found, wanted)
    with pytest.raises(gemmc.Error, match="128"):
        kernel(a[:64], b, c)


def test_products_stay_apart_if_one_needs_its_own_kernel(always_fused):
    def f(x, wq, wk, bias):
        return x @ wq.T, x @ wk.T + bias

    assert count_kernels(f, array(4, 16), array(128, 16), array(64, 16), array(64)) == 2
