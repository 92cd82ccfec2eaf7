"""What only a fake driver can show. test_fake_driver.py runs this in a process of its own."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import fake_driver as driver
from support import tiny_kernels as tiny

from gemmc.runtime import Error, Kernel, arrays, device_for
from gemmc.runtime.dtypes import DTYPES


@dataclass
class DeviceArray:
    values: np.ndarray
    address: int
    device: int


class DeviceArrays:
    """An array library on the fake GPUs."""

    stream = 0x70

    def view(self, array):
        host = arrays.view_of(array.values)
        return host._replace(address=array.address, device=array.device, owner=array, library=self)

    def empty(self, dtype, shape, strides, device, stream):
        driver.log.append(("empty", (dtype, stream)))
        size = math.prod(shape) * DTYPES[dtype].bytes
        data, address = driver.allocate(size) if size else (np.empty(0, np.uint8), 0)
        return DeviceArray(data.view(DTYPES[dtype].numpy).reshape(shape), address, device), address

    def current_stream(self, device):
        return self.stream

    def is_writable(self, array):
        return True

    def mark_written(self, array):
        pass


@pytest.fixture(autouse=True)
def clean_driver(monkeypatch):
    monkeypatch.setitem(arrays._libraries, DeviceArray, DeviceArrays())
    driver.log.clear()
    yield
    assert (driver.thread.contexts, driver.thread.capture_mode) == ([], 0)


def full(value, shape=(12, 8), gpu="hopper"):
    array, _ = DeviceArrays().empty("f32", shape, None, list(driver.MODELS).index(gpu), None)
    array.values[...] = value
    driver.log.pop()
    return array


def logged(kind):
    return [details for name, details in driver.log if name == kind]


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
        ("blackwell", "sm_89"),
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


def test_device_arrays_cannot_be_simulated(monkeypatch):
    kernel, x = Kernel(tiny.axpy()), full(1)
    kernel(1, x, x)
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
        ("sm_90a", "blackwell", "sm_90a runs on that architecture only.*compile for sm_89"),
        ("sm_89", "ampere", "sm_89 runs on that architecture and newer.*compile for sm_80"),
        ("sm_80", "ada", r"needs 147456 bytes of shared memory a block, and ada \S+ has 101376"),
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
    [("ada", "cubin:", "cubin"), ("hopper", "cubin:", "ptx"), ("ada", "rejected", "ptx")],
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
    for stream in (None, 0, Stream()):
        assert (kernel(2, x, x, stream=stream).values == 7).all()
    assert [launch["stream"] for launch in logged("launch")] == [0x70, 0x70, 0, 0, 0x90, 0x90]
    assert logged("empty") == [(t, s) for s in (None, 0, 0x90) for t in ("f32", "u8")]
    assert not logged("synchronize")


def test_the_callers_context_is_restored():
    driver.thread.contexts.append(555)
    assert (Kernel(tiny.tma_copy())(full(5), full(0)).values == 5).all()
    assert driver.thread.contexts.pop() == 555


def test_a_first_call_may_be_captured(request, monkeypatch):
    variant = tiny.tma_copy().variants[0]
    variant = replace(variant, ptx=f"{variant.ptx}// {request.node.name}\n")
    x, spare = full(1), full(0, (12, 0))
    monkeypatch.setattr(device_for([arrays.view_of(x)]), "_dummy_address", 0)
    monkeypatch.setattr(driver, "captured", [])
    result = Kernel(replace(tiny.tma_copy(), variants=(variant,)))(x, spare)
    x.values[...] = 4
    (replay,) = driver.captured
    replay()
    assert (result.values == 4).all()


def test_a_warm_call_encodes_only_the_maps_of_new_addresses():
    kernel, x, spare, out = Kernel(tiny.tma_copy()), full(1), full(0), full(0)
    for _ in range(3):
        kernel(x, spare, out=out)
    assert logged("tensor map") == [256] * 3
    assert (kernel(full(2), spare, out=out).values == 2).all()
    assert len(logged("tensor map")) == 4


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
