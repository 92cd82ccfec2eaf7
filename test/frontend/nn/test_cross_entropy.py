"""`linear_cross_entropy` against PyTorch's own two ops in f64."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.nn import cross_entropy  # noqa: E402
from gemmc.nn import linear_cross_entropy  # noqa: E402

WIDTH, CLASSES = 16, 21


@pytest.fixture
def evaluated(device, monkeypatch):
    """On the CPU, NumPy evaluates the kernels' IR."""

    def evaluating(function):
        def call(*arguments, out=None, **keywords):
            results = function.reference(*arguments, **keywords)
            if out is None:
                return results
            if torch.is_tensor(out):
                return out.copy_(results)
            return [each.copy_(result) for each, result in zip(out, results, strict=True)]

        return call

    for kind in ("", "_logits", "_backward", "_scale") if device == "cpu" else ():
        name = f"cross_entropy{kind}"
        monkeypatch.setattr(cross_entropy, name, evaluating(getattr(cross_entropy, name)))


def data(device, dtype=torch.float64, leading=(3, 3), classes=CLASSES, width=WIDTH):
    torch.manual_seed(0)
    shapes = (*leading, width), (classes, width), (classes,)
    x, w, bias = (
        torch.randn(s).mul(width**-0.25).to(device, dtype).requires_grad_() for s in shapes
    )
    labels = torch.randint(classes, leading, device=device)
    labels.view(-1)[1::4] = -100
    return x, w, labels, bias


def expected(x, w, labels, bias=None, **options):
    logits = functional.linear(x.double(), w.double(), None if bias is None else bias.double())
    loss = functional.cross_entropy(logits.reshape(-1, len(w)), labels.flatten(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def check(arguments, tolerance=1e-12, function=linear_cross_entropy, **options):
    leaves = [x for x in arguments if x is not None and x.requires_grad]
    found, wanted = function(*arguments, **options), expected(*arguments, **options)
    weights = torch.rand_like(wanted).bfloat16() + 1
    ours, theirs = (torch.autograd.grad(y, leaves, weights.to(y)) for y in (found, wanted))
    for x, y in zip((found, *ours), (wanted, *theirs), strict=True):
        assert x.shape == y.shape
        assert (x.double() - y).norm() <= tolerance * y.norm()


@pytest.mark.parametrize(
    ("reduction", "needed"),
    [("mean", "xwb"), ("none", "xwb"), ("sum", "xw"), ("none", "x"), ("mean", "w"), ("sum", "b")],
)
def test_the_loss_and_the_gradients_that_are_needed(reduction, needed, evaluated, device):
    x, w, labels, bias = data(device)
    for name, leaf in zip("xwb", (x, w, bias), strict=True):
        leaf.requires_grad_(name in needed)
    check((x, w, labels, None if needed == "xw" else bias), reduction=reduction)


def test_kernels_overwrite_a_chunk_and_add_to_the_gradients(device):
    x, w, labels, bias = data(device, torch.bfloat16)
    check((x, w, labels, bias), 2**-6)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_logits_may_be_far_apart_or_masked(reduction, device):
    """Small integers times a power of two, so that bf16 holds each logit."""
    x, w, labels, bias = data(device, torch.bfloat16)
    x, w = x.detach().sign() * 2**9, w.detach().sign()
    bias = torch.full_like(bias, -torch.inf).index_fill(0, labels.flatten().clamp(min=0), 0)
    x, w, bias = (each.requires_grad_() for each in (x, w, bias))
    check((x, w, labels, bias), 2**-7, reduction=reduction)


def test_an_ignored_label_may_be_a_class_or_all_there_is(evaluated, device):
    x, w, labels, _ = data(device)
    check((x, w, labels.clamp(min=0)), ignore_index=0)
    for rows, ignored in ((x, torch.full_like(labels, -100)), (x[:0], labels[:0])):
        loss = linear_cross_entropy(rows, w, ignored)
        assert loss.isnan()
        assert not torch.autograd.grad(loss, w)[0].any()


def test_a_scaled_loss_does_not_underflow_in_f16(evaluated, device):
    x, w, labels, _ = data(device, torch.float16)
    w = (w.detach() * 2**-12).requires_grad_()
    labels = labels.repeat(1, 64)
    ours, theirs = (
        torch.autograd.grad(f(x.repeat(1, 64, 1), w, labels) * 2**14, x)[0].double()
        for f in (linear_cross_entropy, expected)
    )
    assert (ours - theirs).norm() < 2**-9 * theirs.norm()


def test_autocast_and_a_second_backward_pass(evaluated, device):
    arguments = data(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        check(arguments, 2**-6)
    loss = linear_cross_entropy(*arguments) * 3
    first = torch.autograd.grad(loss, arguments[1], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, arguments[1]), first, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_once_for_all_sizes(reduction, evaluated, device):
    torch.compiler.reset()
    compiled = torch.compile(
        linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True
    )
    check(data(device, leading=(7,)), function=compiled, reduction=reduction)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(data(device, leading=(10,)), function=compiled, reduction=reduction)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_a_mean_takes_three_products(reduction, products, evaluated, device):
    with FlopCounterMode(display=False) as counter:
        linear_cross_entropy(*data(device), reduction=reduction).sum().backward()
    assert counter.get_total_flops() == products * 2 * 9 * WIDTH * CLASSES


@pytest.mark.parametrize("rows", [2, 9, 257, 1000, 2560, 8192, 100_001])
def test_chunks_cover_the_rows_and_none_holds_all(rows):
    parts = [range(rows)[chunk] for chunk in cross_entropy._chunks(rows)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert max(map(len, parts)) <= (rows / 4 if rows >= 2560 else rows - 1)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda x, w, y, b: linear_cross_entropy(x, w.T, y), r"\[..., K\] and \[N, K\]"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y[0]), r"shape \[3, 3\], a class for"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y.float()), "must be i32 or i64"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y.abs()), "^a label is .* 0 to 20"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y * 0 + 2**32), "^a label is .* 0 to 20"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y, b[1:]), r"bias must have shape \[21\]"),
        (lambda x, w, y, b: linear_cross_entropy(x.float(), w, y), "cast one"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y.numpy()), "must be a PyTorch tensor"),
        (lambda x, w, y, b: linear_cross_entropy(x, w, y, reduction="avg"), '"sum" or "none"'),
    ],
)
def test_misuse(act, message):
    with pytest.raises(gemmc.Error, match=message):
        act(*data("cpu"))


@pytest.mark.gpu
def test_a_large_head_takes_a_quarter_of_its_logits_and_gives_the_same_bits(cuda_build_of_pytorch):
    rows, classes = 4096, 50257
    x, w, labels, bias = arguments = data("cuda", torch.bfloat16, (rows,), classes, 256)
    check(arguments, 2**-6)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = torch.autograd.grad(linear_cross_entropy(*arguments), (x, w, bias))
    extra = torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in first)
    # Beside the logits, a kernel may take a workspace of 64 MB.
    assert extra < rows * classes * 2 / 4 + 2**26
    second = torch.autograd.grad(linear_cross_entropy(x, w, labels, bias), (x, w, bias))
    assert all(map(torch.equal, first, second))
