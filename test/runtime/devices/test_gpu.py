"""PyTorch's CUDA tensors, streams, graphs and allocator, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.kernels import tiny

from gemmc.runtime import Kernel, device_for, timing
from gemmc.runtime.devices.architectures import capability_of

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda_build_of_pytorch")]

# About 50 ms: long enough for the host to queue everything else first.
DELAY_CYCLES = 100_000_000


def numbers(*shape):
    return torch.randint(-99, 99, shape, device="cuda").float()


def never_loaded(program, request):
    (variant,) = program.variants
    variant = replace(variant, ptx=f"{variant.ptx}// {request.node.name}\n")
    return Kernel(replace(program, variants=(variant,)))


def needs_hopper():
    if device_for([]).target != "sm_90a":
        pytest.skip("needs Hopper")


def test_results_come_from_pytorchs_allocator():
    x, y = numbers(64, 128), numbers(64, 128)
    before = torch.cuda.memory_allocated()
    result = Kernel(tiny.axpy_twice())(2, x, y)
    assert torch.cuda.memory_allocated() - before == 64 * 128 * 4
    assert torch.equal(result, 4 * x + 3 * y)


def test_an_empty_result():
    assert Kernel(tiny.axpy_twice())(2, numbers(0, 8), numbers(0, 8)).shape == (0, 8)


@pytest.mark.parametrize("how", ["current", "stream", "handle"])
def test_a_launch_waits_for_its_stream(how):
    kernel, x, stream = Kernel(tiny.axpy_twice()), numbers(64, 64), torch.cuda.Stream()
    kernel(1, x, x)
    x.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        x.fill_(1)
        if how == "current":
            result = kernel(2, x, x)
    if how != "current":
        result = kernel(2, x, x, stream=stream if how == "stream" else stream.cuda_stream)
    stream.synchronize()
    assert (result == 7).all()


def test_two_streams_never_share_a_workspace():
    kernel = Kernel(tiny.axpy_twice(), max_sms=8)
    streams, inputs = [torch.cuda.Stream() for _ in "ab"], [numbers(128, 512) for _ in "ab"]
    torch.cuda.synchronize()
    pairs = list(zip(inputs, streams, strict=True)) * 100
    results = [kernel(2, x, x, stream=stream) for x, stream in pairs]
    torch.cuda.synchronize()
    assert all(torch.equal(r, 7 * x) for r, (x, _) in zip(results, pairs, strict=True))


@pytest.mark.parametrize("warm", [True, False])
def test_graph_capture_and_replay(request, warm):
    kernel, x = never_loaded(tiny.axpy_twice(), request), numbers(64, 64)
    if warm:
        kernel(2, x, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(2, x, x)
    del kernel
    for _ in range(2):
        x.copy_(numbers(64, 64))
        graph.replay()
        assert torch.equal(result, 7 * x)


def test_tensor_maps_are_built_during_capture(request):
    needs_hopper()
    kernel, x, spare = never_loaded(tiny.tma_copy(), request), numbers(50, 32), numbers(50, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(x, spare)
    x.copy_(numbers(50, 32))
    graph.replay()
    assert torch.equal(result, x)


def test_a_new_thread_gets_a_context_and_gives_it_back(request):
    from cuda.bindings import driver

    needs_hopper()
    kernel = never_loaded(tiny.tma_copy(), request)
    x, out = numbers(50, 32), numbers(50, 32)

    def call():
        kernel(x, x, out=out, stream=0)
        return int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call).result() == 0
    assert torch.equal(out, x)


def test_a_call_from_backward(request):
    kernel = never_loaded(tiny.axpy(), request)
    x, weights = numbers(8, 8).requires_grad_(), numbers(8, 8)
    x.register_hook(lambda gradient: kernel(2, gradient, gradient))
    (x * weights).sum().backward()
    assert torch.equal(x.grad, 3 * weights)


def test_the_cubin_runs_in_preference_to_the_ptx(tmp_path):
    target = device_for([]).target
    if capability_of(target)[0] != torch.cuda.get_device_capability()[0]:
        pytest.skip("this GPU has no target of its own")
    # The PTX that goes with this cubin stores y, so a fallback would show.
    variant = tiny.axpy_variant(
        target=target,
        ptx=tiny.AXPY_PTX.replace("[%rd10], %f3", "[%rd10], %f2"),
        cubin=tiny.assemble(tiny.AXPY_PTX, target, tmp_path),
    )
    x = numbers(8, 8)
    assert torch.equal(Kernel(tiny.axpy(variant))(2, x, x), 3 * x)


def test_streams_and_graphs_at_once_never_share_counters(request):
    kernel, x = never_loaded(tiny.last_arrival(), request), numbers(100_000, 1)
    graphs, streams = [torch.cuda.CUDAGraph() for _ in "ab"], [torch.cuda.Stream() for _ in "abcd"]
    results = []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results += [kernel(x) for _ in range(10)]
    for result in results:
        result.zero_()
    torch.cuda.synchronize()
    for _ in range(3):
        for graph, replaying, eager in zip(graphs, streams[:2], streams[2:], strict=True):
            with torch.cuda.stream(replaying):
                graph.replay()
            results += [kernel(x, stream=eager) for _ in range(10)]
    torch.cuda.synchronize()
    assert {result.item() for result in results} == {100_000}


def test_tables_queued_behind_other_work_and_in_a_graph(request):
    kernel = never_loaded(tiny.axpy_table(), request)
    groups = [[(i, numbers(i + j, 9), numbers(i + j, 9)) for j in range(5)] for i in range(20)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = kernel.grouped(groups[-1])
    torch.cuda._sleep(DELAY_CYCLES)
    results = [kernel.grouped(problems) for problems in groups]
    graph.replay()
    for problems, found in zip([*groups, groups[-1]], [*results, captured], strict=True):
        for (alpha, x, y), result in zip(problems, found, strict=True):
            assert torch.equal(result, alpha * x + y)


@pytest.mark.parametrize("on_host", [False, True])
def test_two_launches_take_longer_than_one(on_host):
    x = numbers(4096, 1024)
    x = x.cpu().numpy() if on_host else x
    once, twice = timing.time_kernels([Kernel(tiny.axpy()), Kernel(tiny.axpy_twice())], [2, x, x])
    assert 5e-6 < once < twice < 3 * once
