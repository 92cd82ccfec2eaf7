"""DLPack producers on the fake GPUs. test_fake_driver.py runs this in a process of its own."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support.arrays.producers import Producer
from support.fake import driver
from support.fake.arrays import DeviceArrays, clean_driver, full, logged  # noqa: F401
from support.kernels import tiny

from gemmc.runtime import Kernel
from gemmc.runtime.arrays import events, library_of, view_of
from gemmc.runtime.arrays.dlpack_arrays import DLPackArrays

X = np.arange(96, dtype=np.float32).reshape(12, 8)
SIDE = 0x90


def produced(values, device=0):
    producer = Producer(DLPackArrays(None).from_numpy(values, device))
    driver.log.clear()
    return producer


def values_of(array):
    return library_of(array).to_numpy(array)


def test_a_producer_is_ordered_before_the_default_stream_and_the_call_waits():
    x = produced(X)
    result = Kernel(tiny.axpy())(2, x, x)
    assert set(x.streams) == {1}
    assert [entry for entry in driver.log if entry[0] in ("launch", "synchronize")][1:] == [
        ("synchronize", 0)
    ]
    np.testing.assert_array_equal(values_of(result), 3 * X)


def test_on_a_given_stream_nothing_waits_but_the_consumer():
    x = produced(X)
    result = Kernel(tiny.axpy())(2, x, x, stream=SIDE)
    assert (x.streams[-1], logged("launch")[0]["stream"], logged("synchronize")) == (SIDE, SIDE, [])
    result.__dlpack__(stream=0x50)
    assert logged("wait")[-1] == (0x50, SIDE)


def test_a_producer_that_keeps_to_the_primary_context_is_ordered_before_the_callers():
    class Stubborn(Producer):
        def __dlpack__(self, **options):
            driver.thread.contexts[-1] = 100
            return super().__dlpack__(**options)

    x = Stubborn(DLPackArrays(None).from_numpy(X, 0))
    with driver.green_context(555):
        result = Kernel(tiny.axpy())(2, x, x, stream=2)
    assert set(x.streams) == {1}
    assert [logged("launch")[0][key] for key in ("context", "stream")] == [555, 2]
    assert logged("contexts of a wait")[-1] == (555, 100)
    result.__dlpack__(stream=1)
    assert logged("contexts of a wait")[-1] == (100, 555)
    np.testing.assert_array_equal(values_of(result), 3 * X)


def test_memory_is_held_until_the_kernel_is_done():
    running = threading.Event()
    events._waiter().submit(running.wait, 60)
    x = produced(X)
    alive, address = weakref.ref(x), view_of(x).address
    Kernel(tiny.axpy())(2, x, x, stream=SIDE)
    del x
    gc.collect()
    assert alive() is not None
    running.set()
    events._waiter().submit(gc.collect).result()
    assert (alive(), address in driver.allocations) == (None, False)


def test_the_current_streams_of_two_libraries_are_ordered_both_ways():
    class Other(DeviceArrays):
        stream = SIDE

    x, y = view_of(full(1)), view_of(full(2))._replace(library=Other())
    assert (Kernel(tiny.axpy()).run((2, x, y), None, None).values == 4).all()
    own = DeviceArrays.stream
    assert [entry for entry in driver.log if entry[0] == "wait"] == [
        ("wait", (own, SIDE)),
        ("wait", (SIDE, own)),
    ]


@pytest.mark.parametrize(
    ("shape", "strides"), [((8, 12), (1, 8)), ((12, 4), (8, 2)), ((3, 2, 8), (16, 0, 1))]
)
def test_strided_arrays_are_copied_on_the_device(shape, strides):
    x = produced(X)
    other = library_of(x).restrided(view_of(x)._replace(shape=shape, strides=strides))
    expected = np.lib.stride_tricks.as_strided(X, shape, [4 * step for step in strides])
    np.testing.assert_array_equal(values_of(other), expected)


def test_results_and_state_stay_on_their_own_device():
    kernel = Kernel(tiny.axpy())
    for device in (0, 1, 0):
        x = produced(X + device, device)
        result = kernel(2, x, x)
        assert result.__dlpack_device__() == (2, device)
        np.testing.assert_array_equal(values_of(result), 3 * (X + device))
