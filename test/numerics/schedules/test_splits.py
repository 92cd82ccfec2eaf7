"""Cutting K among blocks changes no exact result, and no bit from one run to the next."""

import numpy as np
import pytest
from support.arrays.quantized import dequantized, integers, powers_of_two
from support.guarded import Guarded, assert_equal, by_device, on_gpu, small_integers, to_numpy

import gemmc
from gemmc.runtime import Kernel
from gemmc.runtime.devices import simulated

SMALL = {"tile": (64, 32, 64), "stages": 3}
CONFIGS = {
    "even": ("sm_90a", SMALL | {"split_k": 3}),
    "stream": ("sm_90a", SMALL | {"split_k": "stream"}),
    "stream-pingpong-cluster": (
        "sm_90a",
        SMALL | {"split_k": "stream", "schedule": "pingpong", "cluster": (2, 1)},
    ),
    "even-ampere": ("sm_80", SMALL | {"split_k": 5}),
    "stream-ampere": ("sm_80", SMALL | {"split_k": "stream"}),
}
WIDE = {"tile": (128, 256, 64), "cluster": (2, 1)}
ON_GPU = {
    "even-wide": ("sm_90a", WIDE | {"split_k": 2}),
    "stream-wide": ("sm_90a", WIDE | {"split_k": "stream"}),
    "even-multistage": ("sm_90a", SMALL | {"split_k": 7, "schedule": "multistage"}),
    "stream-multistage": ("sm_90a", SMALL | {"split_k": "stream", "schedule": "multistage"}),
    "most-swapped": ("sm_90a", {"tile": (64, 8, 64), "swap_ab": True, "split_k": 64}),
}
each_config = pytest.mark.parametrize(
    ("target", "config"),
    [
        *(pytest.param(*case, id=name) for name, case in CONFIGS.items()),
        *(
            pytest.param(*case, id=name, marks=pytest.mark.thorough)
            for name, case in ON_GPU.items()
        ),
    ],
)


def biased(a, b, bias):
    return gemmc.relu(a @ b.T + bias)


@each_config
def test_the_epilogue_runs_once_on_the_whole_sum(target, config):
    function = gemmc.jit(biased, target=target, config=config)
    # The simulator runs three clusters at once: these leave one tile over, two, and none.
    sizes = [(70, 40, 900), (9, 40, 1100), (5, 70, 0), (5, 9, 70)]
    if on_gpu():
        sizes += [(1000, 1100, 3000), (2500, 2100, 1500), (3, 40, 70000), (4000, 4100, 520)]
    for m, n, k in sizes:
        a, b, bias = small_integers(m, k), small_integers(n, k, seed=1), small_integers(n) * 16
        with Guarded() as arrays:
            out = arrays.output((m, n), "f32")
            function(
                arrays.input(a, "f16"), arrays.input(b, "f16"), arrays.input(bias, "f32"), out=out
            )
        assert_equal(out, np.maximum(a @ b.T + bias, 0))


@pytest.mark.parametrize("split", [3, "stream"])
def test_scales_batches_and_reductions_follow_a_split(split):
    def function(a, b, a_scales, b_scales):
        y = gemmc.scale(a, a_scales) @ gemmc.scale(b, b_scales, (1, None)).mT
        return y, y.max(axis=-1)

    m, n, k = by_device((9, 20, 1600), (200, 300, 5000))
    a, b = integers(-9, 9, 2, m, k), integers(-9, 9, n, k)
    a_scales, b_scales = powers_of_two(2, m, -(-k // 128)), powers_of_two(n, 1)
    wanted = dequantized(a, a_scales, (1, 128)) @ (b * b_scales).T
    with Guarded() as arrays:
        values = zip((a, b, a_scales, b_scales), ("i8", "i8", "f32", "f32"), strict=True)
        config = {"tile": (64, 32, 128), "split_k": split}
        y, largest = gemmc.jit(function, config=config)(*(arrays.input(*each) for each in values))
    assert_equal(y, wanted)
    assert_equal(largest, wanted.max(axis=-1))


@pytest.mark.parametrize("split", [6, "stream"])
def test_every_run_gives_the_same_bits(split, monkeypatch):
    function = gemmc.jit(
        lambda x, w, bias: gemmc.gelu(x @ w.T + bias), config=SMALL | {"split_k": split}
    )
    n, k = by_device((16, 1536), (512, 7168))
    draw, arrays, results = np.random.default_rng(0).standard_normal, Guarded(), set()
    arguments = [arrays.input(draw(shape), "f16") for shape in ((1, k), (n, k), (n,))]
    for seed in range(by_device(4, 200)):
        monkeypatch.setenv("GEMMC_SIMULATOR_SEED", str(seed))
        results.add(to_numpy(function(*arguments)).tobytes())
    assert len(results) == 1


def test_stream_k_keeps_to_max_sms():
    a, b, bias = small_integers(130, 800), small_integers(9, 800, seed=1), small_integers(9)
    with Guarded() as arrays:
        arguments = arrays.input(a, "f16"), arrays.input(b, "f16"), arrays.input(bias, "f32")
        kernel = gemmc.jit(biased, config=SMALL | {"split_k": "stream"}).compile(*arguments)
        found = Kernel(kernel.program, max_sms=2)(*arguments)
    assert_equal(found, np.maximum(a @ b.T + bias, 0))


def test_batch_invariant_refuses_a_split():
    function = gemmc.jit(biased, config={"split_k": 2}, batch_invariant=True)
    with pytest.raises(gemmc.Error, match=r"batch_invariant .* split_k is 1; got 2"):
        function.compile(*(np.zeros(shape, np.float16) for shape in ((8, 64), (8, 64), 8)))


@pytest.mark.gpu
@pytest.mark.parametrize("split", [4, "stream"])
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graphs"])
def test_two_streams_do_not_share_a_workspace(split, captured):
    torch = pytest.importorskip("torch")
    function = gemmc.jit(lambda a, b, c: a @ b.T + c, config=SMALL | {"split_k": split})
    streams, runs, totals = [torch.cuda.Stream(), torch.cuda.Stream()], [], []
    for number, stream in enumerate(streams, 1):
        a = torch.full((8, 4096), number, dtype=torch.float16, device="cuda")
        b, total = (
            torch.ones(256, 4096, dtype=torch.float16, device="cuda"),
            torch.zeros(8, 256).cuda(),
        )
        torch.cuda.synchronize()

        def run(a=a, b=b, total=total):
            function(a, b, total, out=total)

        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=streams[0]):
                run()
        runs.append((stream, graph.replay if captured else run, run))
        totals.append(total)
    for _ in range(1000):
        for stream, call, _ in runs:
            with torch.cuda.stream(stream):
                call()
    torch.cuda.synchronize()
    assert [total.unique().tolist() for total in totals] == [[4096e3], [8192e3]]


@pytest.mark.parametrize("name", ["stream", "stream-ampere"])
def test_a_product_that_is_streamed_twice_has_the_same_bits(name, monkeypatch):
    def gaps(a, b):
        x = a @ b.T
        return x - x.max(axis=1, keepdims=True)

    def load(device, variant, launch):
        """A GPU may hold fewer blocks of a launch with a larger epilogue."""
        resident = 3 if launch == variant.launches[0] else 2
        return original(device, variant, launch)._replace(resident_clusters=resident)

    original = simulated.SimulatedDevice.load
    monkeypatch.setattr(simulated.SimulatedDevice, "load", load)
    m, n, k = by_device((24, 32, 1500), (1000, 1100, 9000))
    a, b = (np.random.default_rng(rows).normal(size=(rows, k)).astype("f2") for rows in (m, n))
    target, config = CONFIGS[name]
    found = gemmc.jit(gaps, target=target, config=config)(a, b)
    assert_equal(found.max(axis=1), np.zeros(m))
    x = a.astype(float) @ b.T.astype(float)
    np.testing.assert_allclose(found, x - x.max(axis=1, keepdims=True), atol=k * 1e-5)
