"""A column-parallel and a row-parallel layer on two processes. It takes the path of a new file."""

import copy
import sys

import torch
import torch.distributed as dist
from support.arrays.tensors import assert_close, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gemmc.frontend.torch_backend import compile_graph, reporting

RANKS = 2


def check(rank, meeting_place):
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32, bias=False)
    whole, x = torch.nn.Sequential(*layers).bfloat16(), randn(16, 32)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (RANKS,)), plan)
    options = {"fallback_by_default": True}
    with reporting() as report:
        result = torch.compile(sharded, backend=compile_graph, options=options, fullgraph=True)(x)
        result.backward(x)
    expected = whole(x)
    expected.backward(x)
    assert_close(result, expected)
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad)
    assert (len(report.fused), report.left) == (5, [])
    first, second, *_ = report.fused
    assert first.products == ("addmm of bf16[16, 32] and bf16[32, 64]",)
    assert "relu" in first.epilogue
    assert second.products == ("mm of bf16[16, 64] and bf16[64, 32]",)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, the ranks share one import of PyTorch.
    torch.multiprocessing.start_processes(check, (sys.argv[1],), RANKS, start_method="fork")
