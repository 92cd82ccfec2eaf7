"""What the pass fuses in an ATen graph, and that the graph still means the same."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402
from support.fusion import Fusion  # noqa: E402
from torch.nn.functional import gelu, layer_norm, linear, silu  # noqa: E402

CAST = "convert_element_type"
X, W, BIAS, Y = (2, 8, 32), (48, 32), (48,), (2, 8, 48)

EPILOGUES = {
    "gelu": lambda y, r: gelu(y),
    "tanh gelu": lambda y, r: gelu(y, approximate="tanh"),
    "silu and a residual": lambda y, r: torch.add(r, silu(y), alpha=-2),
    "squared relu": lambda y, r: y.relu().square(),
    "soft cap": lambda y, r: 3 * torch.tanh(y / 3),
    "clamp": lambda y, r: (1 - y).clamp(0.5, 1.25) / (r.abs() + 1),
    "mask": lambda y, r: y.masked_fill((r > 0.1) & ~(r > 0.3).logical_or(r < -1), -2.5),
    "to int8": lambda y, r: (r.float() * 99 + (y > 99)).round().clamp(-9, 50).to(torch.int8),
    "math": lambda y, r: ((y.exp() + 1).log() + y.sigmoid().rsqrt().sqrt()).reciprocal().erf(),
}


@pytest.mark.parametrize("name", ["gelu", "tanh gelu"])
def test_a_linear_layer_and_its_activation_are_one_kernel(fuse, name):
    fusion = fuse(lambda x, w, b: EPILOGUES[name](linear(x, w, b), None), X, W, BIAS)
    assert (fusion.kept, fusion.kernel.results) == ([], 1)


@pytest.mark.parametrize("name", list(EPILOGUES)[2:])
def test_elementwise_ops_keep_their_meaning(fuse, name):
    fusion = fuse(lambda x, w, r: EPILOGUES[name](linear(x, w), r), X, W, Y, tolerance=3e-2)
    assert fusion.kept == []


def test_a_comparison_rounds_its_sides_as_eager_mode_does(fuse):
    tenth = torch.full(Y, 0.1, dtype=torch.bfloat16)
    assert fuse(lambda x, w, r: torch.where(r > 0.1, 7, linear(x, w)), X, W, tenth).kept == []


@pytest.mark.parametrize("shape", [(), (48,), (1, 1, 48), (2, 8, 1), (2, 8, 48)])
def test_operands_that_fold_are_fused(fuse, shape):
    assert fuse(lambda x, w, v: linear(x, w) * v, X, W, shape).kept == []


@pytest.mark.parametrize("shape", [(2, 1, 48), (8, 48), (8, 1)])
def test_an_operand_along_part_of_the_rows_is_left(fuse, shape):
    fusion = fuse(lambda x, w, v: linear(x, w) * v, X, W, shape)
    assert fusion.kept == ["mul"]
    assert "neither a vector nor a matrix" in fusion.kernel.stops[0]


def test_a_vector_for_each_head_folds_into_the_columns(fuse):
    assert fuse(lambda x, w, v: linear(x, w).view(2, 8, 3, 16) + v, X, W, (3, 16)).kept == []


def test_a_value_with_other_users_is_a_second_result(fuse):
    fusion = fuse(lambda x, w: ((y := linear(x, w)), y.relu(), y.clone()), X, W)
    assert (fusion.kept, fusion.kernel.results) == ([], 3)


def test_what_would_widen_the_result_is_left_to_the_norm(fuse):
    kernel = fuse(lambda x, w, r: layer_norm(linear(x, w) + r, [48]), X, W, Y).kernel
    assert (kernel.epilogue, kernel.results) == (("add",), 1)
    assert kernel.stops == (f"{CAST}: fusing it would move more bytes",)


def test_an_operand_is_stored_for_the_kernel_only_if_others_use_it_too(fuse):
    def block(x, w, is_shared):
        residual = x.sin()
        inner = layer_norm(residual if is_shared else x, [32])
        return layer_norm(linear(inner, w) + residual, [32])

    for is_shared, epilogue in [(True, ("add",)), (False, ())]:
        assert fuse(partial(block, is_shared=is_shared), X, (32, 32)).kernel.epilogue == epilogue


def test_a_widened_result_is_fused_if_it_is_stored_anyway(fuse):
    assert fuse(lambda x, w: linear(x, w).float(), X, W).kept == []


def test_a_derivative_is_computed_in_the_kernel_and_never_stored(fuse):
    backward = torch.ops.aten.gelu_backward
    assert fuse(lambda x, w, saved: backward(linear(x, w), saved), X, W, Y).kept == []


def test_work_on_a_vector_is_not_repeated_for_every_row(fuse):
    assert fuse(lambda x, w, v: linear(x, w) * v.exp(), X, W, BIAS).kept == ["exp"]


def test_what_needs_the_whole_product_stays_outside(fuse):
    fusion = fuse(lambda x, w: (y := linear(x, w)) - y.amax(-1, keepdim=True), X, W)
    assert fusion.kept == ["amax", "sub"]
    assert "amax: its total is spread back, and no product follows" in fusion.kernel.stops
    fusion = fuse(lambda x, w: (y := linear(x, w)) - y.cumsum(-1), X, W)
    assert "sub: an operand needs the whole product first" in fusion.kernel.stops


def test_a_sum_of_products_joins_the_later_one(fuse):
    fusion = fuse(lambda x, w, v, u: linear(x, w) + linear(v, u), X, W, X, W)
    assert [entry.epilogue for entry in fusion.entries] == [(), ("add",)]


def test_nothing_moves_across_a_write(fuse):
    def function(x, w, r):
        y = linear(x, w)
        r.add_(1)
        return y + r

    assert "changed in place" in fuse(function, X, W, Y).kernel.stops[0]


STAYS = {
    "broadcasts the product": lambda y, r: y + r[None].expand(3, *Y),
    "not among the elementwise ops": lambda y, r: y.div(2, rounding_mode="floor").cumsum(0),
    "wraps around": lambda y, r: (y > 1e4).to(torch.int8).add(100).mul(3),
    "do not compute in i64": lambda y, r: (y > 1e4).long(),
    "copied to fold its axes": lambda y, r: y + r.transpose(0, 1).contiguous().transpose(0, 1),
    "64 ops": lambda y, r: sum([y] * 70) * 0,
}


@pytest.mark.parametrize("reason", STAYS)
def test_the_report_says_why_an_op_stays(fuse, reason):
    fusion = fuse(lambda x, w, r: STAYS[reason](linear(x, w), r), X, W, Y)
    assert fusion.kept
    assert reason in str(fusion.kernel)


def test_inductors_option_turns_epilogues_off(fuse):
    with torch._inductor.config.patch(epilogue_fusion=False):
        assert fuse(lambda x, w: linear(x, w).relu(), X, W).kept == ["relu"]


def test_too_many_results_leave_the_product_alone(fuse):
    fusion = fuse(lambda x, w: [y + i for y in [linear(x, w)] for i in range(6)], X, W)
    assert fusion.kept == ["add"] * 6
    assert "4 results" in fusion.kernel.stops[0]


def test_symbolic_sizes_stay_symbolic(fuse, device):
    def function(x, w, r, v):
        return gelu(linear(x, w) + r) * v

    fusion = fuse(function, X, W, Y, (2, 8, 1), mode="symbolic")
    others = [
        randn(*shape, device=device) for shape in [(3, 5, 32), (24, 32), (3, 5, 24), (3, 5, 1)]
    ]
    assert fusion.kept == []
    assert_close(fusion.module(*others), function(*others))


GATES = {
    "chunk": lambda h: h.chunk(2, -1),
    "slices": lambda h: (h[..., 24:], h[..., :24]),
    "interleaved": lambda h: (h[..., ::2], h[..., 1::2]),
}


@pytest.mark.parametrize("halves", GATES.values(), ids=GATES)
def test_a_gate_over_one_weight_is_one_kernel(fuse, halves):
    def function(x, w, bias, r):
        gate, up = halves(linear(x, w, bias))
        return silu(gate) * up + r

    fusion = fuse(function, X, W, BIAS, (2, 8, 24))
    assert (fusion.kept, fusion.kernel.results) == ([], 1)


def test_a_gate_over_two_weights_is_one_kernel_that_can_save_both_products(fuse):
    def function(x, w, v, bias):
        gate, up = linear(x, w), linear(x, v, bias)
        return silu(gate) * up, gate, up

    fusion = fuse(function, X, W, W, BIAS)
    assert (fusion.kept, len(fusion.kernel.products), fusion.kernel.results) == ([], 2, 3)


NO_GATES = {
    "halves of the rows": lambda h: h[:, :4] * h[:, 4:],
    "halves cut in two ways": lambda h: h[..., ::2] * h[..., :24],
    "thirds": lambda h: h[..., :16] * h[..., 16:32],
    "overlapping": lambda h: h[..., 1:25] * h[..., :24],
    "halves of each head": lambda h: torch.mul(*h.view(2, 8, 2, 24).chunk(2, -1)),
    "a half that is used outside": lambda h: [(a * b, a) for a, b in [h.chunk(2, -1)]],
}


@pytest.mark.parametrize("after", NO_GATES.values(), ids=NO_GATES)
def test_other_slices_are_left(fuse, after):
    assert fuse(lambda x, w: after(linear(x, w)), X, W).kernel.epilogue == ()


def test_halves_need_not_meet(fuse):
    assert fuse(lambda x, w: [half.relu() for half in linear(x, w).chunk(2, -1)], X, W).kept == []


def test_products_of_one_input_share_a_launch_in_twos(fuse):
    fusion = fuse(lambda x, *weights: [linear(x, w) for w in weights], X, W, W, W)
    assert [len(kernel.products) for kernel in fusion.entries] == [2, 1]


def test_grouped_products(fuse):
    def function(x, w, y, ends):
        return torch._grouped_mm(x, w.mT, ends).relu(), torch._grouped_mm(x.T, y, ends) * 2

    ends = torch.tensor([8, 16, 32], dtype=torch.int32)
    assert fuse(function, (32, 32), (3, *W), (32, 48), ends).kept == []


def test_batched_products(fuse):
    def function(q, k, c):
        return torch.baddbmm(c, q, k.mT, beta=0.5, alpha=2), torch.bmm(q, k.mT) / 4

    assert fuse(function, X, (2, 24, 32), (2, 1, 24)).kept == []


def test_with_beta_0_not_even_a_nan_is_read(fuse):
    nans = torch.full(BIAS, torch.nan, dtype=torch.bfloat16)
    assert fuse(lambda x, w, c: torch.addmm(c, x, w.T, beta=0), (8, 32), W, nans).kept == []


def test_integer_products_are_exact(fuse):
    a, b = (torch.randint(-128, 128, (32, 32), dtype=torch.int8) for _ in "ab")
    fusion = fuse(lambda a, b: torch._int_mm(a, b.T).relu() * 3, a, b, tolerance=0)
    assert fusion.kept == []


def test_an_i32_product_wraps_before_it_becomes_a_float(fuse):
    a, wrapped = torch.full((24, 2**17), -128, dtype=torch.int8), torch.full((24, 24), -(2.0**31))
    assert not fuse(lambda a: torch._int_mm(a, a.T).float(), a, expected=wrapped).kept


def test_an_int8_weight_is_read_as_it_is_stored(fuse):
    weight = torch.randint(-128, 128, W, dtype=torch.int8)
    assert fuse(lambda x, w, s: linear(x, w.to(x.dtype)) * s, X, weight, BIAS).kept == []


def test_a_cast_that_rounds_stays_before_the_product(fuse):
    assert fuse(lambda x, w: linear(x, w.to(x.dtype)), X, torch.randn(W)).kept == [CAST]


def test_a_product_that_no_kernel_takes_is_left_with_the_reason():
    a = torch.ones(4, 4, dtype=torch.int64)
    fusion = Fusion(torch.mm, [a, a + 1])
    assert fusion.kept == ["mm"]
    assert "left mm of i64[4, 4] and i64[4, 4]" in str(fusion.kernel)
    assert fusion.kernel.reason.startswith("the product cannot multiply i64 x i64")
