"""Repeats a call while another stream loads the GPU's memory, which is when races show."""

import time

from support.guarded import on_gpu

_CALLS_AT_ONCE = 10


def assert_repeats(call, first, seconds):
    """Every `call()` gives the bits of `first`. The simulator finds its races in one call."""
    if not on_gpu():
        return
    import torch

    def bits(tensor):
        return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))

    other_stream, traffic = torch.cuda.Stream(), torch.zeros(2**26, device="cuda")
    wanted, calls, wrong, end = bits(first.contiguous()), 0, 0, time.monotonic() + seconds
    while not calls or time.monotonic() < end:
        with torch.cuda.stream(other_stream):
            for _ in range(_CALLS_AT_ONCE):
                traffic.neg_()
        found = [call() for _ in range(_CALLS_AT_ONCE)]
        wrong += int(sum((bits(each) != wanted).any() for each in found))
        calls += len(found)
    torch.cuda.synchronize()
    assert not wrong, f"{wrong} of {calls} calls gave other bits than the first"
