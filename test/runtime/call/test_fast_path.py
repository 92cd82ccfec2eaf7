"""A shortcut must agree with the checker on PyTorch's own tensors, which here pose as a GPU's."""

from dataclasses import replace

import pytest
from support.kernels import tiny

from gemmc.runtime import Error
from gemmc.runtime.arrays import view_of
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.fast_path import CallRecord, Shortcuts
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
        self.checker, self.recorder, shortcuts = Checker(signature), Recorder(), Shortcuts()
        shortcuts.learn(
            CallRecord(self.checker, lambda _: self.recorder, range(len(args)), args, outs)
        )
        (self.shortcut,) = shortcuts.recent

    def is_served(self, args, outs=None):
        """If so, the checker takes the call too, and finds the same values."""
        result = self.shortcut(args, outs, None)
        if result is None:
            return False
        views, numbers = self.checker.read_arguments(args)
        given = views + self.checker.read_outputs(outs) if outs else views
        plan = self.checker.plan(given)
        self.checker.check_overlaps(plan, given)
        addresses = [view.address for view in (*views, view_of(result))]
        assert self.recorder.values == (*numbers, *addresses, *plan.geometry.values())
        assert outs or plan.allocations == [view_of(result)[:3]]
        return True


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


def test_what_the_checker_refuses_is_declined():
    x = torch.ones(2, 2)
    pair, weight = Pair(AXPY, (1.0, x, x)), torch.nn.Parameter(x)
    tensors = [weight, x.double(), x.to("meta"), x.to_sparse(), torch._neg_view(x), x[0], None]
    for args in [(1e39, x, x), ("1", x, x), (1.0, x), *((1.0, x, bad) for bad in tensors)]:
        assert not pair.is_served(args)
        with pytest.raises(Error):
            pair.checker.plan(pair.checker.read_arguments(args)[0])
    with torch.no_grad():
        assert pair.is_served((1.0, x, weight))


def test_out_is_the_very_epilogue_input_and_autograd_hears_of_it():
    x, y = torch.ones(2, 2), torch.ones(2, 2)
    pair, version = Pair(AXPY, (1.0, x, y), [y]), y._version
    assert pair.is_served((1.0, x, y), [y])
    assert y._version > version
    assert not pair.is_served((1.0, x, y), [x])
    assert not Pair(replace(AXPY, in_place=()), (1.0, x, x), [y]).is_served((1.0, x, y), [y])
