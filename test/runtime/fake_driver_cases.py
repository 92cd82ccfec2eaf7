"""What only a fake driver can show. test_fake_driver.py runs this in a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.fake import driver
from support.fake.arrays import DeviceArrays, clean_driver, full, logged  # noqa: F401 (a fixture)
from support.kernels import tiny

from gemmc.runtime import Error, Kernel, arrays, device_for, timing
from gemmc.runtime.devices.interface import TiledTensor
from gemmc.runtime.format.description import Scalar


def new_ptx(request):
    """Text that no other test has loaded."""
    return f"{tiny.AXPY_PTX}// {request.node.name}\n"


@pytest.mark.parametrize(
    ("gpu", "target"),
    [
        ("hopper", "sm_90a"),
        ("ampere", "sm_80"),
        ("orin", "sm_86"),
        ("ada", "sm_89"),
        ("blackwell", "sm_120a"),
        ("b200", "sm_100a"),
        ("thor", "sm_89"),
    ],
)
def test_each_gpu_has_a_target_and_runs_sm_80_code(gpu, target):
    x = full(1, gpu=gpu)
    assert device_for([arrays.view_of(x)]).target == target
    result = Kernel(tiny.axpy())(2, x, x)
    assert result.device == x.device
    assert (result.values == 3).all()


def test_an_old_gpu_is_refused():
    with pytest.raises(Error, match=r"turing \(sm_75\), and gemmc needs sm_80 or newer"):
        device_for([arrays.view_of(full(1, gpu="turing"))])


def test_host_arrays_go_to_the_gpu_by_default_and_free_what_they_take(monkeypatch):
    monkeypatch.delenv("GEMMC_DEVICE")
    before = len(driver.allocations)
    x = np.ones((2, 3), np.float32)
    assert (Kernel(tiny.axpy_twice())(2, x, x, stream=9) == 7).all()
    assert [launch["stream"] for launch in logged("launch")] == [9, 9]
    assert logged("synchronize") == [0, 9]
    assert len(driver.allocations) == before


@pytest.mark.parametrize(("rows_at_once", "launches"), [(12, 1), (4, 3)])
def test_a_launch_is_issued_for_each_repeat_also_in_a_warm_call(rows_at_once, launches):
    kernel, x = Kernel(tiny.axpy_by_rows(rows_at_once)), full(1)
    for _ in range(2):
        assert (kernel(2, x, x).values == 3).all()
    assert len(logged("launch")) == 2 * launches


def test_device_arrays_cannot_be_simulated(monkeypatch):
    kernel, x = Kernel(tiny.axpy()), full(1)
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    with pytest.raises(Error, match="GEMMC_DEVICE=simulator, but the arrays are on cuda:0"):
        kernel(1, x, x)


def test_arrays_on_two_devices_are_named():
    with pytest.raises(Error, match="y is on cuda:1 but x is on cuda:0"):
        Kernel(tiny.axpy())(1, full(1), full(1, gpu="ampere"))
    with pytest.raises(Error, match="out is on the host but x is on cuda:0"):
        Kernel(tiny.axpy())(1, full(1), full(1), out=np.ones((12, 8), np.float32))


@pytest.mark.parametrize(
    ("target", "gpu", "message"),
    [
        ("sm_90a", "blackwell", "sm_90a runs on that architecture only.*compile for sm_120a"),
        ("sm_89", "ampere", "sm_89 runs on that architecture and newer.*compile for sm_80"),
        ("sm_80", "ada", r"needs 147456 bytes of shared memory a CTA, and ada \S+ has 101376"),
    ],
)
def test_a_variant_that_the_gpu_cannot_run_is_refused_or_skipped(target, gpu, message):
    launch = replace(tiny.axpy_launch(alpha="100"), shared_bytes=144 * 1024)
    unfit, x = tiny.axpy_variant(target=target, launches=(launch,)), full(1, gpu=gpu)
    with pytest.raises(Error, match=message):
        Kernel(tiny.axpy(unfit))(2, x, x)
    assert (Kernel(tiny.axpy(unfit, tiny.axpy_variant()))(2, x, x).values == 3).all()


@pytest.mark.parametrize(
    ("gpu", "tag", "loaded"),
    [
        ("ada", "cubin:", "cubin"),
        ("hopper", "cubin:", "ptx"),
        ("ada", "rejected", "ptx"),
        ("ada", "lazy:", "ptx"),
    ],
)
def test_the_cubin_is_used_where_it_can_be(request, gpu, tag, loaded):
    ptx, x = new_ptx(request), full(1, gpu=gpu)
    program = tiny.axpy(tiny.axpy_variant(ptx=ptx, cubin=(tag + ptx).encode()))
    for kernel in (Kernel(program), Kernel(program)):
        assert (kernel(2, x, x).values == 3).all()
    assert logged("load") == [loaded]


def test_bad_ptx_gives_the_drivers_log():
    with pytest.raises(Error, match="CUDA_ERROR_INVALID_PTX\nptxas fatal: missing"):
        Kernel(tiny.axpy(tiny.axpy_variant(ptx="junk")))(1, full(1), full(1))


def test_a_driver_that_is_too_old_is_named_as_the_cause():
    with pytest.raises(Error, match=r"for CUDA 12\.2, is too old .* \(version 9\.9\); update it"):
        Kernel(tiny.axpy(tiny.axpy_variant(ptx=".version 9.9")))(1, full(1), full(1))


def test_too_few_parameters_never_reach_the_driver():
    launch = replace(tiny.axpy_launch(), parameters=tiny.axpy_launch().parameters[:-1])
    with pytest.raises(Error, match="axpy has 9 parameters, but its launch has 8"):
        Kernel(tiny.axpy(tiny.axpy_variant(launches=(launch,))))(1, full(1), full(1))


def test_resident_clusters_come_from_the_driver_and_max_sms():
    for max_sms in (None, 3):
        Kernel(tiny.axpy(), max_sms=max_sms)(1, full(1), full(1))
    assert [launch["blocks"] for launch in logged("launch")] == [8, 3]


def test_launches_and_memory_follow_the_stream():
    class Stream:
        def __cuda_stream__(self):
            return 0, 0x90

    kernel, x = Kernel(tiny.axpy_twice()), full(1)
    for stream in (None, 1, Stream()):
        assert (kernel(2, x, x, stream=stream).values == 7).all()
    assert [launch["stream"] for launch in logged("launch")] == [0x70, 0x70, 0, 0, 0x90, 0x90]
    assert logged("empty") == [(t, s) for s in (None, 0, 0x90) for t in ("f32", "u8")]
    assert not logged("synchronize")


def test_a_context_of_another_gpu_is_set_aside_and_restored():
    with driver.green_context(555, device=1):
        assert (Kernel(tiny.tma_copy())(full(5), full(0)).values == 5).all()
    assert logged("launch")[0]["context"] == 100


@pytest.mark.parametrize("stream", [None, 0, 1, 2])
@pytest.mark.parametrize("on_host", [False, True])
def test_a_call_runs_in_the_current_context_and_on_its_sms(stream, on_host):
    kernel, x = Kernel(tiny.axpy()), full(1).values if on_host else full(1)

    def run_cold_and_warm():
        for _ in range(2):
            assert (arrays.library_of(x).to_numpy(kernel(2, x, x, stream=stream)) == 3).all()

    run_cold_and_warm()
    for sms in (1, 2):  # The second context has the handle of the first, and none of its code.
        with driver.green_context(555, sms):
            run_cold_and_warm()
    run_cold_and_warm()
    places = [(launch["context"], launch["blocks"]) for launch in logged("launch")]
    assert places[::2] == places[1::2] == [(100, 8), (555, 2), (555, 4), (100, 8)]


@pytest.mark.parametrize("table", [False, True])
def test_a_stream_takes_a_call_to_its_own_context(monkeypatch, table):
    monkeypatch.setattr(driver, "stream_contexts", {8: 100, 9: 556})
    monkeypatch.setitem(driver.contexts, 556, driver.Context(0, next(driver.handles), 1))
    kernel, x = Kernel(tiny.axpy_table() if table else tiny.axpy()), full(1)
    with driver.green_context(555):
        for stream in (8, 9, 0, 9):
            args = 2, x, x
            (y,) = (
                kernel.grouped([args], stream=stream) if table else [kernel(*args, stream=stream)]
            )
            assert (y.values == 3).all()
    assert [launch["context"] for launch in logged("launch")] == [100, 556, 555, 556]


def test_a_part_of_a_gpu_is_tuned_under_its_own_name():
    with driver.green_context(555, 2):
        assert device_for([]).name == "2 SMs of hopper (sm_90)"
    assert device_for([]).name == "hopper (sm_90)"


def test_a_first_call_may_be_captured(request, monkeypatch):
    variant = tiny.tma_copy().variants[0]
    variant = replace(variant, ptx=f"{variant.ptx}// {request.node.name}\n")
    x, spare = full(1), full(0, (12, 0))
    monkeypatch.setattr(device_for([arrays.view_of(x)]), "_dummy_address", 0)
    with driver.capturing(DeviceArrays.stream) as graph:
        result = Kernel(replace(tiny.tma_copy(), variants=(variant,)))(x, spare)
    x.values[...] = 4
    (replay,) = graph
    replay()
    assert (result.values == 4).all()


def test_a_call_that_recurs_is_kept_and_encodes_no_more_maps():
    kernel, x, other = Kernel(tiny.tma_copy()), full(1), full(2)
    spare, out, counts = full(0), full(0), []
    for source in (x, x, x, other, x, other, other, x):
        driver.log.clear()
        assert (kernel(source, spare, out=out).values == source.values).all()
        counts.append(len(logged("tensor map")))
    assert counts == [3, 3, 0, 3, 0, 3, 0, 0]


def test_on_blackwell_only_a_tensor_of_128_kb_keeps_bit_85_of_its_map():
    (variant,) = (program := tiny.tma_copy()).variants
    kernel = Kernel(replace(program, variants=(replace(variant, target="sm_100a"),)))
    x, wide = full(1, (2, 8), "b200"), full(0, (2, 2**14 + 4), "b200")
    for columns, bit in ((2**14 - 8, 0), (2**14 - 4, 1), (2**14 - 8, 0)):
        assert (kernel(x, wide[:, :columns]).values == 1).all()
        assert driver.large_tensor_bits() == [0, bit, 0]
    for size, bit in ((2**15 - 1, 0), (2**15, 1)):
        tensor = TiledTensor(4, wide.address, (size,), (), (32,), 0)
        assert device_for([arrays.view_of(x)]).tensor_map(tensor)[10] >> 5 == bit


def test_a_warm_call_sees_new_numbers_and_new_aliasing():
    kernel, x, y, out = Kernel(tiny.axpy()), full(1), full(-0.0), full(9)
    for alpha in (0.0, -0.0, 2, 0.0):
        kernel(alpha, x, y, out=out)
        assert out.values[0, 0].tobytes() == np.float32(alpha).tobytes()
    with pytest.raises(Error, match="out overlaps x"):
        kernel(0.0, x, y, out=x)


def test_threads_share_a_kernel_from_its_first_call(request):
    kernel, x = Kernel(tiny.axpy(tiny.axpy_variant(ptx=new_ptx(request)))), full(1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda alpha: kernel(alpha, x, x), range(12)))
    assert [set(result.values.flat) for result in results] == [{n + 1} for n in range(12)]
    assert logged("load") == ["ptx"]


def test_a_warm_call_takes_a_shortcut_at_any_size(monkeypatch):
    kernel = Kernel(tiny.tma_copy())
    kernel(full(1), full(0))
    monkeypatch.setattr(kernel, "run", None)
    for rows in (1, 40, 12):
        assert (kernel(full(rows, (rows, 8)), full(0, (rows, 4))).values == rows).all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (lambda: full(1, (12, 36)), "assumes that x has at most 32 columns"),
        (lambda: full(1, (12, 9))[:, 1:], "TMA needs an address that is a multiple of 16"),
        (lambda: full(1, (13, 8)), r"spare has shape \(12, 8\), but its axis 0 must be M = 13"),
    ],
)
def test_what_a_shortcut_declines_gets_its_error(x, message):
    kernel = Kernel(tiny.tma_copy())
    kernel(full(1), full(0))
    with pytest.raises(Error, match=f"tma_copy: .*{message}"):
        kernel(x(), full(0))
    assert len(logged("launch")) == 1


def test_early_and_empty_launches():
    launches = (replace(tiny.axpy_launch("9"), blocks="0"), replace(tiny.axpy_launch(), early=True))
    kernel, x = Kernel(tiny.axpy(tiny.axpy_variant(launches=launches))), full(1)
    for operand in (x, x, x.values):
        kernel(2, operand, operand)
    assert [launch["early"] for launch in logged("launch")] == [True] * 3


def counters_of(kernel, stream):
    x = full(1)
    kernel(x, stream=stream)
    return int.from_bytes(logged("launch")[-1]["parameters"][0], "little")


def test_only_launches_that_cannot_overlap_share_counters():
    kernel, other = Kernel(tiny.last_arrival()), Kernel(tiny.last_arrival())
    eager = [counters_of(kernel, stream) for stream in (0, 2, 8, 9)]
    assert eager == [counters_of(other, stream) for stream in (0, 2, 8, 9)]
    with ThreadPoolExecutor(1) as pool:
        apart = [*eager, pool.submit(counters_of, kernel, 2).result()]
    with driver.green_context(555):
        apart.append(counters_of(kernel, 0))
    for _ in range(2):
        with driver.capturing(8):
            apart.append(counters_of(kernel, 8))
            assert counters_of(other, 8) == apart[-1]
    assert min(np.diff(sorted(apart))) >= 4096
    assert counters_of(kernel, 8) == eager[2]


def test_counters_are_cleared_once_and_outside_a_capture():
    kernel, x = Kernel(tiny.last_arrival()), full(1, gpu="ampere")
    with driver.capturing(DeviceArrays.stream) as graph:
        result = kernel(x)
    (replay,) = graph
    for _ in range(2):
        result.values[...] = 0
        replay()
        assert result.values.tolist() == kernel(x).values.tolist() == [12]
    assert len(logged("memset")) == 1
    assert logged("memset") != [DeviceArrays.stream]


def group(*shapes):
    return [[index + 1, full(index, shape), full(1, shape)] for index, shape in enumerate(shapes)]


def test_a_table_goes_up_on_the_stream_or_once_for_a_graph():
    kernel, problems = Kernel(tiny.axpy_table()), group((3, 5), (0, 4), (9, 2))
    results = kernel.grouped(problems, stream=8)
    assert [set(result.values.flat) for result in results] == [{1}, set(), {7}]
    assert logged("upload") == [launch["stream"] for launch in logged("launch")] == [8]
    with driver.capturing(8) as graph:
        results = kernel.grouped(problems, stream=8)
    kernel.grouped(group((1, 1)), stream=8)
    problems[2][1].values[...] = 5
    (replay,) = graph
    replay()
    assert (results[2].values == 16).all()


def test_a_table_holds_tensor_maps():
    program = tiny.axpy_table()
    (launch,), (source, *_) = (
        program.variants[0].launches,
        tiny.tma_copy().variants[0].launches[0].parameters,
    )
    source = replace(source, address="arg1_address", sizes=("4", "arg1_size0"), strides=("16",))
    launch = replace(launch, table=(Scalar("i32", "7"), source))
    kernel, problems = (
        Kernel(tiny.axpy(tiny.axpy_variant(launches=(launch,), ptx=tiny.AXPY_TABLE_PTX))),
        group((3, 4), (2, 4)),
    )
    with driver.capturing(8):
        kernel.grouped(problems, stream=8)
    table = int.from_bytes(logged("launch")[0]["parameters"][0], "little")
    records = driver.allocations[table].reshape(2, 256)
    for record, (_, x, _), end in zip(records, problems, (3, 5), strict=True):
        expected = driver.simulator.encode_tensor_map(
            4, x.address, (4, x.shape[0]), (16,), (32, 8), 128
        )
        assert record[:128].tobytes() == bytes(expected)
        assert record[128:144].view(np.int64).tolist() == [end, 7]


@pytest.mark.parametrize("on_host", [False, True])
def test_timing_rotates_copies_and_leaves_the_arrays_alone(on_host):
    x, y = (a.values if on_host else a for a in (full(1), full(2)))
    kernels = [Kernel(tiny.axpy()), Kernel(tiny.axpy_twice())]
    before = len(driver.allocations)
    for outs in ([y], None):
        assert timing.time_kernels(kernels, [3, x, y], outs, rounds=1) == pytest.approx(
            [1e-3, 2e-3]
        )
    assert (getattr(y, "values", y) == 2).all()
    read = {launch["parameters"][3] for launch in logged("launch")}
    assert len(read) * 3 * 12 * 8 * 4 > 3 * driver.L2_BYTES
    assert not driver.graphs
    assert not driver.events
    assert not on_host or len(driver.allocations) == before
