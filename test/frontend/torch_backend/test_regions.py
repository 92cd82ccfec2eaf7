"""What joins a product besides its epilogue: further products, norms, and totals of rows."""

import math

import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402
from torch.nn.functional import cross_entropy, layer_norm, linear  # noqa: E402

from gemmc.frontend.specialize.sequence import kernels_of  # noqa: E402
from gemmc.frontend.torch_backend import growth, op, reporting  # noqa: E402

X, W, SQUARE, GAIN = (2, 8, 32), (48, 32), (32, 32), (32,)
FP8 = torch.float8_e4m3fn


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


NORMS = {
    "rms": rms_norm,
    "layer": lambda x, gain: layer_norm(x, GAIN, gain, gain),
    "work on the gain": lambda x, gain: rms_norm(x, 1 + gain.float()).to(x.dtype),
    "two in a row": lambda x, gain: rms_norm(x + rms_norm(x, gain), gain),
    "softmax": lambda x, gain: (x * gain).softmax(-1),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norm_between_products_is_a_sweep_of_their_call(fuse, norm):
    def block(x, w, gain, v):
        y = x + linear(x, w)
        return y, linear(norm(y, gain), v)

    fusion = fuse(block, X, SQUARE, GAIN, W)
    first, second = fusion.entries
    assert (fusion.kept, len(fusion.calls), first.epilogue[0]) == ([], 1, "add")
    assert {"mean", "sum"} & {*second.prologue}


def test_a_norm_serves_every_number_of_rows(fuse, device):
    def block(x, w, gain, v):
        return linear(rms_norm(linear(x, w), gain), v)

    fusion = fuse(block, X, SQUARE, GAIN, W, mode="symbolic")
    others = [randn(*shape, device=device) for shape in [(3, 5, 32), SQUARE, GAIN, (24, 32)]]
    assert fusion.kept == []
    assert_close(fusion.module(*others), block(*others))


STAYS = {
    "no product follows": lambda x, w, gain: rms_norm(linear(x, w), gain),
    "none comes before": lambda x, w, gain: linear(rms_norm(x, gain), w),
    "its gain takes a launch": lambda x, w, gain: linear(rms_norm(linear(x, w), gain.sin()), w),
    "it is of heads that no tile holds": lambda x, w, gain: linear(
        rms_norm(linear(x, w[:24]).view(2, 8, 2, 12), gain[:12]).view(2, 8, 24), w[:, :24]
    ),
}


@pytest.mark.parametrize("function", STAYS.values(), ids=STAYS)
def test_a_norm_stays_where_a_sweep_would_save_nothing(fuse, function):
    assert "rsqrt" in fuse(function, X, SQUARE, GAIN).kept


def test_a_norm_of_rows_that_no_sweep_holds_stays(fuse, monkeypatch):
    monkeypatch.setattr(growth, "LONGEST_ROW", 16)
    fusion = fuse(lambda x, w, gain: linear(rms_norm(linear(x, w), gain), w), X, SQUARE, GAIN)
    assert ("rsqrt" in fusion.kept, len(fusion.calls)) == (True, 2)


def test_an_input_is_quantised_in_the_sweep_of_its_norm(fuse):
    def quantized(x, w, gain):
        h = rms_norm(linear(x, w), gain)
        steps = h.abs().amax(-1, keepdim=True).float() / 448
        return (h / steps).clamp(-448, 448).to(FP8), steps

    def block(x, w, gain, q, scales):
        codes, steps = quantized(x, w, gain)
        return torch._scaled_mm(codes, q.T, steps, scales, out_dtype=x.dtype)

    inputs = randn(16, 32), randn(*SQUARE), randn(*GAIN)
    (codes, steps), q, scales = quantized(*inputs), randn(*W, dtype=FP8), torch.rand(1, 48)
    expected = (codes.float() @ q.float().T * steps * scales).bfloat16()
    fusion = fuse(block, *inputs, q, scales, expected=expected)
    assert (fusion.kept, {"mean", "max"} - {*fusion.entries[1].prologue}) == ([], set())


def adapted(x, w, down, up, bias=None):
    """As `peft` spells it."""
    return (linear(x, w, bias) + linear(linear(x.to(down.dtype), down), up) * 0.3).to(x.dtype)


def test_an_adapter_shares_its_layers_accumulator_before_a_norm(fuse):
    def block(x, gain, v, *weights):
        return linear(rms_norm(x + adapted(x, *weights), gain), v)

    fusion = fuse(block, X, GAIN, W, SQUARE, (8, 32), (32, 8), GAIN)
    assert (fusion.kept, [len(kernel.products) for kernel in fusion.entries]) == ([], [1, 2, 1])
    text, tensors = fusion.calls[0].args
    form = op.load(text)[1].specialize(*(op._on_meta(x.meta["val"]) for x in tensors))
    assert [kernel.problem.is_sweep for kernel in kernels_of(form)] == [False, False, True, False]
    assert {form.arrays[place].dtype for each in form.kernels for place in each.outputs} == {"bf16"}


def test_an_adapter_shares_its_layers_accumulator(fuse):
    fusion = fuse(adapted, X, W, (8, 32), (48, 8))
    assert (fusion.kept, [len(kernel.products) for kernel in fusion.entries]) == ([], [1, 2])


@pytest.mark.parametrize(("dtype", "calls"), [(torch.bfloat16, 1), (torch.float32, 2)], ids=str)
def test_over_many_rows_an_adapter_that_does_not_fold_adds_its_layer(fuse, dtype, calls):
    fusion = fuse(adapted, (512, 32), W, randn(8, 32, dtype=dtype), randn(48, 8, dtype=dtype))
    assert (fusion.kept, len(fusion.calls)) == ([], calls)
    assert (
        "[512, 8]" in fusion.entries[-1].products[-1],
        "add" in fusion.entries[-1].epilogue,
    ) == (True, True)


@pytest.mark.parametrize(
    ("dtype", "products"), [(torch.bfloat16, [2, 2, 2]), (torch.float32, [2, 1, 1, 2])], ids=str
)
def test_a_gate_adds_its_adapters(fuse, dtype, products):
    def block(x, *weights):
        return adapted(x, *weights[:3]).relu() * adapted(x, *weights[3:])

    weights = [x for _ in "ab" for x in (W, randn(8, 32, dtype=dtype), randn(48, 8, dtype=dtype))]
    fusion = fuse(block, X, *weights)
    assert (fusion.kept, [len(kernel.products) for kernel in fusion.entries]) == ([], products)


def test_what_passes_between_kernels_is_rounded_as_in_eager_mode(fuse):
    """The first product is 257, which is 256 in bf16."""
    x, w = torch.ones(8, 257).bfloat16(), torch.ones(8, 257).bfloat16()
    fusion = fuse(
        lambda x, w, v: x @ w.T - x[:, :256] @ v.T + x @ w[:1].T,
        x,
        w,
        w[:, :256],
        expected=x[:, :8] * 256,
        tolerance=2**-8,
    )
    assert len(fusion.entries) == 3


def test_a_product_does_not_move_before_another_that_is_left_behind(fuse):
    fusion = fuse(lambda x, y, w, v: (linear(x, w), linear(y, w), linear(x, v)), X, X, W, W)
    assert len(fusion.calls) == 3


READ_FROM_MEMORY = {
    "Inductor's work": lambda y: y.cumsum(-1),
    "a norm's factor": lambda y: y.pow(2).mean(-1, keepdim=True).rsqrt(),
}


@pytest.mark.parametrize("other", READ_FROM_MEMORY.values(), ids=READ_FROM_MEMORY)
def test_a_product_stays_apart_where_its_epilogue_gains_by_that(fuse, other):
    fusion = fuse(lambda x, w: other(y := linear(x, w)) * linear(y, w), X, SQUARE)
    assert (len(fusion.calls), fusion.entries[1].epilogue) == (2, ("mul",))


def test_a_later_call_widens_its_operand_itself(fuse):
    def function(x, w, other, v):
        y = linear(x, w).relu()
        return linear(other, w), linear(y.float(), v)

    fusion = fuse(function, X, SQUARE, X, torch.randn(W))
    assert (fusion.kept, fusion.entries[0].epilogue) == ([], ("relu",))


def test_a_long_chain_is_several_calls(fuse):
    def chain(x, w):
        results = [x := linear(x, w).relu() for _ in range(18)]
        return results

    fusion = fuse(chain, X, torch.eye(32).bfloat16())
    assert (fusion.kept, len(fusion.calls)) == ([], 2)


def exactly(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-6, atol=2e-5, equal_nan=True)


TOTALS = {
    "sum": lambda y, at: (y.sum(-1), y.mean(-1, keepdim=True).exp()),
    "extremes": lambda y, at: (y.amax(-1), y.amin(2)),
    "searches": lambda y, at: (y.argmax(-1), y.argmin(-1, keepdim=True)),
    "max": lambda y, at: (*y.max(-1), *y.min(-1, keepdim=True)),
    "logsumexp": lambda y, at: y.logsumexp(-1),
    "gather": lambda y, at: y.gather(-1, at[..., None]),
    "log_softmax": lambda y, at: y.log_softmax(-1).gather(-1, at[..., None]),
    "cross_entropy": lambda y, at: cross_entropy(y.view(-1, 48), at.view(-1), reduction="none"),
}


@pytest.mark.parametrize("total", TOTALS.values(), ids=TOTALS)
def test_a_total_of_each_row_stores_no_product(fuse, device, total):
    """The bias makes ties, and then infinities and a NaN."""

    def head(x, w, bias, at):
        return total(linear(x, w, bias), at)

    x, w = (torch.randint(-2, 3, shape, device=device).float() for shape in (X, W))
    bias, at = torch.zeros(48, device=device), torch.randint(48, (2, 8), device=device)
    fusion = fuse(head, x, w, bias, at)
    assert all(result.shape[-1] == 1 for call in fusion.calls for result in call.meta["val"])
    for columns, value in [
        (slice(40), -math.inf),
        (slice(48), -math.inf),
        (7, math.inf),
        (9, math.nan),
    ]:
        bias[columns] = value
        exactly(fusion.module(x, w, bias, at), head(x, w, bias, at))


def test_a_search_finds_the_first_of_those_that_round_alike(fuse):
    w = torch.ones(8, 257).bfloat16()
    w[:3, 0] = 0
    fusion = fuse(lambda x, w: linear(x, w).argmax(-1), torch.ones_like(w), w, tolerance=0)
    assert fusion.kept == []


OTHER_TOTALS = {
    "of columns": lambda y, at: y.sum(0),
    "of heads": lambda y, at: y.view(2, 8, 3, 16).amax(-1),
    "in another type": lambda y, at: y.sum(-1, dtype=torch.float64),
    "spread back later": lambda y, at: y / y.amax(-1, keepdim=True).cos(),
    "a variance": lambda y, at: y.var(-1),
    "two of each row": lambda y, at: y.gather(-1, torch.stack([at, at], -1)),
    "of masked logits": lambda y, at: (
        y.masked_fill(at[..., None] > 9, -1e30).log_softmax(-1).gather(-1, at[..., None])
    ),
}


@pytest.mark.parametrize("total", OTHER_TOTALS.values(), ids=OTHER_TOTALS)
def test_other_totals_are_left(fuse, total):
    fusion = fuse(lambda x, w, at: total(linear(x, w), at), X, W, torch.randint(48, (2, 8)))
    assert [result.shape for result in fusion.calls[0].meta["val"]] == [(16, 48)]


@pytest.mark.usefixtures("evaluated")
@pytest.mark.parametrize(("most", "is_fused"), [(2**10, True), (2**20, False)])
def test_a_total_is_left_if_its_rows_may_outgrow_the_workspace(compiled, device, most, is_fused):
    x, w = randn(16, 32, device=device), randn(*W, device=device)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=most)
    with reporting() as report:
        assert_close(compiled(lambda x, w: linear(x, w).amax(-1))(x, w), linear(x, w).amax(-1))
    assert report.fused[0].epilogue == ("max",) * is_fused


def test_a_loss_trains_on_the_totals_that_its_kernel_keeps(compiled, device):
    def loss(x, w, labels):
        return cross_entropy(linear(x, w).float(), labels, ignore_index=3)

    leaves = [randn(*shape, device=device).requires_grad_() for shape in [(16, 32), W]]
    labels = torch.arange(16, device=device)
    with reporting() as report:
        found, expected = compiled(loss)(*leaves, labels), loss(*leaves, labels)
    assert_close(found, expected, 1e-4)
    assert_close(*(torch.autograd.grad(each, leaves) for each in (found, expected)))
    assert {"max", "logsumexp", "log_softmax"} <= {*report.fused[0].epilogue}


@pytest.mark.parametrize("label", [-1, 48])
def test_a_label_out_of_range_is_still_an_error(fuse, device, label):
    if device == "cuda":
        pytest.skip("the error would end this process's use of the GPU")
    x, w, labels = randn(16, 32), randn(*W), torch.arange(16)
    fusion = fuse(lambda x, w, labels: cross_entropy(linear(x, w), labels), x, w, labels)
    assert "log_softmax" in fusion.kernel.epilogue
    with pytest.raises(RuntimeError, match="out of bounds"):
        fusion.module(x, w, torch.full_like(labels, label))


AFTER_A_MASK = {
    "a gate": (lambda y: torch.mul(*(y + 1 - 1).chunk(2, -1)), []),
    "what keeps no zero": (lambda y: y.relu().exp(), ["exp"]),
}


@pytest.mark.parametrize(("after", "kept"), AFTER_A_MASK.values(), ids=AFTER_A_MASK)
def test_experts_fuse_through_their_bias_and_a_mask_of_the_last_rows(fuse, after, kept):
    def experts(x, w, bias, ids, ends, mask):
        return after((torch._grouped_mm(x, w.mT, ends) + bias[ids]).masked_fill(mask, 0))

    ids, ends = torch.arange(32) // 8 - 1, torch.tensor([8, 16, 24], dtype=torch.int32)
    fusion = fuse(
        experts,
        (32, 32),
        (3, *W),
        (3, 48),
        ids,
        ends,
        torch.arange(32)[:, None] >= 24,
        tolerance=2e-2,
    )
    assert fusion.kept == ["iota", "index", *kept]


def test_a_mask_that_fills_the_last_rows_with_another_number_is_left(fuse):
    def experts(x, w, ends, mask):
        return torch._grouped_mm(x, w.mT, ends).masked_fill(mask, 2)

    ends, mask = torch.tensor([8, 16, 24], dtype=torch.int32), torch.arange(32)[:, None] >= 24
    assert "zeroes the rows" in fuse(experts, (32, 32), (3, *W), ends, mask).kernel.stops[0]
