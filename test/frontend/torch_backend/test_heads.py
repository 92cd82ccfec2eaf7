"""A model's work on heads joins its projections, and gives what eager mode does."""

import pytest

torch = pytest.importorskip("torch")

from support.fusion import Fusion  # noqa: E402

from gemmc.frontend.specialize.sequence import kernels_of  # noqa: E402
from gemmc.frontend.torch_backend import op  # noqa: E402

WIDTH = 64


def normal(*shape):
    return (torch.randn(shape) / 2).bfloat16()


def heads_of(x, w):
    return torch.nn.functional.linear(x, w).view(*x.shape[:2], -1, WIDTH)


def normed(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x, cos, sin):
    turned = torch.cat((-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]), -1)
    return x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)


def attention_inputs(x, wq, wk, wv, gain, cos, sin):
    q, k = (rotated(normed(heads_of(x, w), gain).transpose(1, 2), cos, sin) for w in (wq, wk))
    return q, k, heads_of(x, wv).transpose(1, 2)


def arrays(batch, tokens, tables):
    weights = [normal(heads * WIDTH, 32) for heads in (4, 2, 2)]
    angles = [normal(tables, tokens, WIDTH) for _ in range(2)]
    return [normal(batch, tokens, 32), *weights, normal(WIDTH), *angles]


@pytest.mark.thorough
def test_norms_and_rotations_join_one_product_of_three_weights():
    given = arrays(2, 3, 2)
    fusion = Fusion(attention_inputs, given)
    assert fusion.kept == []
    assert [x.stride() for x in fusion.module(*given)] == [
        x.stride() for x in attention_inputs(*given)
    ]
    (call,) = fusion.calls
    function = op.load(call.args[0])[1]
    tensors = [op._on_meta(x.meta["val"]) for x in call.args[1]]
    form = function._specialize(function._trace(tensors, (), None, needs_data=False))
    assert [kernel.sizes.n for kernel in kernels_of(form)] == [8 * WIDTH]


@pytest.mark.thorough
@pytest.mark.parametrize(("batch", "tokens"), [(2, 3), (1, 5), (3, 1)])
@pytest.mark.usefixtures("evaluated")
def test_a_batch_may_share_its_angles(batch, tokens):
    fusion = Fusion(attention_inputs, arrays(batch, tokens, 1))
    assert "cat" not in fusion.kept


@pytest.mark.thorough
@pytest.mark.parametrize(
    "work",
    [
        # Each head has an operand of its own.
        lambda q, table: normed(q * table[:4], table[0]),
        # A value on the way is needed too.
        lambda q, table: (torch.cat((-q[..., 32:], q[..., :32]), -1) * table[0], q[..., :32] * 2),
        # The rows change their order.
        lambda q, table: normed(q.transpose(0, 1), table[0]),
        # The totals run across the heads.
        lambda q, table: normed(q.transpose(2, 3), table[0, 0]).transpose(2, 3),
        # No tile holds these runs in one another's places.
        lambda q, table: torch.cat((q[..., 24:], q[..., :24]), -1) * table[0],
    ],
)
@pytest.mark.usefixtures("evaluated")
def test_other_work_on_heads_stays_with_inductor(work):
    fusion = Fusion(
        lambda x, w, table: work(heads_of(x, w), table), [*arrays(2, 3, 1)[:2], normal(8, WIDTH)]
    )
    assert "heads" not in fusion.kernel.epilogue


@pytest.mark.thorough
@pytest.mark.usefixtures("evaluated")
def test_a_table_may_run_along_the_tokens_and_then_along_the_batch():
    def f(x, w, table):
        return (normed(heads_of(x, w), 1) * table).permute(2, 0, 1, 3) * table

    fusion = Fusion(f, [*arrays(3, 3, 1)[:2], normal(3, 1, WIDTH)])
    assert "heads" not in fusion.kernel.epilogue
