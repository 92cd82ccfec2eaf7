"""A shortcut must agree with the planner on PyTorch's own tensors, which here pose as a GPU's."""

import random
from dataclasses import replace

import pytest
from support.kernels import tiny

from gemmc.runtime import Error
from gemmc.runtime.arrays import view_of
from gemmc.runtime.call.argument_checks import Planner
from gemmc.runtime.call.fast_path import Lesson, Shortcuts
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Parameter, Signature

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

AXPY = tiny.axpy().signature


class Recorder:
    """A launcher that launches nothing."""

    ordinal = 0

    def run(self, values, library, stream):
        self.values = values
        return True


@pytest.fixture(autouse=True)
def tensors_pose_as_cuda(monkeypatch):
    library = type(view_of(torch.ones(1)).library)
    view = library.view

    def allocator(self, dtype):
        return lambda shape, strides, _: torch.empty_strided(
            shape, strides, dtype=DTYPES[dtype].torch
        )

    monkeypatch.setattr(library, "view", lambda self, x: view(self, x)._replace(device=0))
    monkeypatch.setattr(library, "allocator", allocator)


class Pair:
    def __init__(self, signature, args, outs=None):
        self.planner, self.recorder, shortcuts = Planner(signature), Recorder(), Shortcuts()
        shortcuts.learn(Lesson(self.planner, lambda _: self.recorder, range(len(args)), args, outs))
        (self.shortcut,) = shortcuts.recent

    def is_served(self, args, outs=None):
        """If so, the planner takes the call too, and finds the same values."""
        result = self.shortcut(args, outs, None)
        if result is None:
            return False
        views, numbers = self.planner.read_arguments(args)
        given = views + self.planner.read_outputs(outs) if outs else views
        self.planner.check_aliasing(given)
        plan = self.planner.plan(given)
        addresses = [view.address for view in (*views, view_of(result))]
        assert self.recorder.values == (*numbers, *addresses, *plan.geometry.values())
        assert outs or plan.allocations == [view_of(result)[:3]]
        return True


def strided(rng, buffer, shape):
    """Often dense in some order, or nearly so, and otherwise anything."""
    order = (
        list(range(len(shape))) if rng.random() < 0.7 else rng.sample(range(len(shape)), len(shape))
    )
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step if rng.random() < 0.85 else rng.randrange(8)
        step = max(strides[axis], 1) * shape[axis] + (rng.random() < 0.15)
    return buffer.as_strided(shape, strides, rng.choice([0, 4, 1000, 2000, 3000]))


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize(
    "axes",
    [((0,), (1,)), ((1,), (0,)), ((0, 1), (2,)), ((0, 1, 2), (3,)), ((0,), (2,)), ((), (0,)), ()],
    ids=str,
)
def test_random_layouts(axes, with_out):
    rank = max((axis for group in axes for axis in group), default=-1) + 1
    signature = tiny.axpy(axes=axes, shape=tuple("ABCD"[:rank])).signature
    rng, buffer, one = random.Random(0), torch.zeros(9000), torch.ones([1] * rank)
    pair, served = Pair(signature, (1.0, one, one), [one + 1] if with_out else None), 0
    for _ in range(400):
        shape = [rng.choice([0, 1, 1, 1, 2, 2, 3, 3]) for _ in range(rank)]
        other = shape if rng.random() < 0.9 else rng.choices([1, 2], k=rng.choice([1, rank]))
        x, y, out = (strided(rng, buffer, each) for each in (shape, other, shape))
        served += pair.is_served((2.0, x, y), [rng.choice([y, out, out])] if with_out else None)
    assert served >= 10


def test_a_packed_argument_counts_its_bytes():
    packed = Parameter("x", "u8", ("M", "B"), tiny.ROW_MAJOR, packed_axis=1)
    result = Parameter("result", "f32", ("M", "ceildiv(B, 3)"), tiny.ROW_MAJOR)
    words = torch.zeros(5, 8, dtype=torch.int32)
    pair = Pair(Signature((packed,), (result,)), (words,))
    assert pair.is_served((words[1:, :2],))
    assert not pair.is_served((words[:, ::2],))
    assert not pair.is_served((words.to(torch.uint8),))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_call_that_pytorch_watches_is_declined():
    x = torch.ones(2, 2)
    pair = Pair(AXPY, (1.0, x, x))

    def declined(x):
        assert not pair.is_served((1.0, x, x))
        return x + 1

    for context in (FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level()):
        with context:
            declined(x)
    make_fx(declined, pre_dispatch=True)(x)
    torch.jit.trace(declined, x, check_trace=False)
    torch.vmap(lambda y: y + declined(x))(x)
    assert pair.is_served((1.0, x, x))


def test_what_the_planner_refuses_is_declined():
    x = torch.ones(2, 2)
    pair, weight = Pair(AXPY, (1.0, x, x)), torch.nn.Parameter(x)
    tensors = [weight, x.double(), x.to("meta"), x.to_sparse(), torch._neg_view(x), x[0], None]
    for args in [(1e39, x, x), ("1", x, x), (1.0, x), *((1.0, x, bad) for bad in tensors)]:
        assert not pair.is_served(args)
        with pytest.raises(Error):
            pair.planner.plan(pair.planner.read_arguments(args)[0])
    with torch.no_grad():
        assert pair.is_served((1.0, x, weight))


def test_out_is_the_very_epilogue_input_and_autograd_hears_of_it():
    x, y = torch.ones(2, 2), torch.ones(2, 2)
    pair, version = Pair(AXPY, (1.0, x, y), [y]), y._version
    assert pair.is_served((1.0, x, y), [y])
    assert y._version > version
    assert not pair.is_served((1.0, x, y), [x])
    assert not Pair(replace(AXPY, in_place=()), (1.0, x, x), [y]).is_served((1.0, x, y), [y])
