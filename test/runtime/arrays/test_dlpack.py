"""JAX's arrays and those of any DLPack producer, in host memory."""

import gc
import os
import re
import weakref

import numpy as np
import pytest
from support.arrays.producers import OldProducer, Producer
from support.kernels import tiny
from support.tools import ROOT

import gemmc
from gemmc.runtime import Error, Kernel
from gemmc.runtime.arrays import is_array, library_of, view_of
from gemmc.runtime.arrays.dlpack_arrays import planes
from gemmc.runtime.dtypes import ARRAY_TYPES

X = np.arange(96, dtype=np.float32).reshape(12, 8)


@gemmc.jit
def masked(x, w, mask):
    return x @ w.mT + mask


def masked_arguments():
    """The mask repeats along part of the batch, so the call must copy it."""
    random = np.random.default_rng(0)
    shapes = [(2, 2, 8, 16), (2, 2, 8, 16), (2, 1, 8, 8)]
    return [random.integers(-4, 4, shape).astype(np.float16) for shape in shapes]


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_a_producer_is_read_in_place(producer):
    part = X[2:, 1::2].T
    view = view_of(producer(part))
    assert view[:5] == ("f32", (4, 10), (2, 8), part.ctypes.data, None)


def test_results_speak_dlpack_and_live_as_long_as_their_consumer():
    result = Kernel(tiny.axpy())(2, Producer(X), Producer(X))
    memory = weakref.ref(view_of(result).owner._view.owner)
    values, address = np.from_dlpack(result), view_of(result).address
    assert np.shares_memory(values, np.asarray(result))
    del result
    gc.collect()
    assert values.ctypes.data == address
    assert memory() is not None
    np.testing.assert_array_equal(values, 3 * X)
    del values
    assert memory() is None


def test_results_go_through_the_producers_namespace():
    class Standard(Producer):
        def __array_namespace__(self):
            return np

    result = Kernel(tiny.axpy())(2, Standard(X), X)
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, 3 * X)


def test_out_is_written_in_place_unless_it_is_read_only():
    kernel, out = Kernel(tiny.axpy()), Producer(np.zeros_like(X))
    assert kernel(2, X, X, out=out) is out
    np.testing.assert_array_equal(out.array, 3 * X)
    out.array.flags.writeable = False
    with pytest.raises(Error, match=r"read-?only"):
        kernel(2, X, X, out=out)


def test_an_empty_array():
    empty = Producer(np.empty((0, 8), np.float32))
    assert np.from_dlpack(Kernel(tiny.axpy())(2, empty, empty)).shape == (0, 8)


@pytest.mark.parametrize("dtype", ARRAY_TYPES.values(), ids=str)
def test_every_type_comes_from_pytorch_and_goes_back(dtype):
    torch = pytest.importorskip("torch")
    producer = Producer(torch.ones(2, 3).to(dtype.torch).T)
    library = library_of(producer)
    returned = torch.from_dlpack(library.from_numpy(library.to_numpy(producer), None))
    assert (returned.dtype, returned.float().tolist()) == (dtype.torch, [[1, 1]] * 3)


def test_what_is_no_usable_producer_is_refused():
    class Elsewhere(Producer):
        def __dlpack_device__(self):
            return 10, 0

    class Confused(Producer):
        def __dlpack__(self, **options):
            return self.array

    assert not is_array(np.float32(1))
    for array, message in [
        (Producer(X.astype(np.complex64)), "type code 5 with 1 x 64 bits"),
        (Producer(X.astype(">f4")), "gives no DLPack tensor"),
        (Elsewhere(X), "device type 10"),
        (Confused(X), "must return an unused DLPack capsule"),
    ]:
        with pytest.raises(Error, match=message):
            view_of(array)


def test_copies_of_arrays_and_of_out():
    arrays = masked_arguments()
    out = np.zeros((2, 2, 8, 16), np.float32)
    masked(*map(Producer, arrays), out=Producer(out[..., ::2]))
    np.testing.assert_array_equal(out[..., ::2], masked.reference(*arrays))
    assert not out[..., 1::2].any()


def test_a_group_of_producers():
    x, w, mask = (array[0, 0] for array in masked_arguments())
    problems = [(x, w, mask), (x[:4], w, mask[:4])]
    results = masked.grouped([tuple(map(Producer, problem)) for problem in problems])
    for result, problem in zip(results, problems, strict=True):
        np.testing.assert_array_equal(np.from_dlpack(result), masked.reference(*problem))


def test_a_device_copy_takes_few_calls():
    dense = view_of(np.empty((2, 3, 12, 8), np.float32))
    repeated = view_of(np.broadcast_to(np.empty((2, 1, 12, 8), np.float32), dense.shape))
    assert [(plane.width, plane.height) for plane in planes(dense, dense)] == [(2304, 1)]
    assert [(plane.width, plane.height) for plane in planes(dense, repeated)] == [(384, 2)] * 3


def test_jax_arrays_give_jax_arrays(jax):
    arrays = masked_arguments()
    given = [jax.numpy.asarray(array) + 0 for array in arrays]
    assert view_of(given[0]).address == given[0].unsafe_buffer_pointer()
    for result in (masked(*given), masked.reference(*given)):
        assert isinstance(result, jax.Array)
        np.testing.assert_array_equal(result + 0, masked.reference(*arrays))


@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "e5m2", "bool", "u8"])
def test_jaxs_narrow_types(jax, dtype):
    array = jax.numpy.ones((2, 3), ARRAY_TYPES[dtype].numpy)
    library = library_of(array)
    returned = library.from_numpy(library.to_numpy(array), None)
    assert (view_of(array).dtype, returned.dtype, returned.all()) == (dtype, array.dtype, True)


def test_jaxs_allocator_gives_new_memory_on_its_device_whatever_is_set(jax):
    from gemmc.runtime.arrays.jax_arrays import _allocator

    first, last = jax.local_devices()[0], jax.local_devices()[-1]
    arrays = []

    def allocate(size):
        arrays.extend(_allocator(size, last)() for _ in range(2))

    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=[first])):
        allocate(100)
    jax.jit(lambda: allocate(200))()
    assert [array.nbytes for array in arrays] == [100, 100, 200, 200]
    assert len({array.unsafe_buffer_pointer() for array in arrays}) == 4
    assert all(array.devices() == {last} for array in arrays)


def test_a_checkpoint_in_jax(jax):
    random = np.random.default_rng(0)
    tensors = {
        "weight_packed": random.integers(-(2**31), 2**31, (16, 8), np.int32),
        "weight_scale": random.random((16, 4), np.float32),
    }
    x = random.random((4, 64), np.float32).astype(np.float16)
    given = gemmc.load_weight("compressed-tensors", **jax.tree.map(jax.numpy.asarray, tensors))
    own = gemmc.load_weight("compressed-tensors", **tensors)
    assert [view_of(a).strides for a in given.arrays] == [view_of(a).strides for a in own.arrays]
    found = masked.reference(jax.numpy.asarray(x), given, 0)
    np.testing.assert_array_equal(found, masked.reference(x, own, 0))


def test_what_jax_cannot_do_is_refused(jax):
    kernel, x = Kernel(tiny.axpy()), jax.numpy.asarray(X)
    with pytest.raises(Error, match="read-only"):
        kernel(2, x, x, out=x + 1)
    with pytest.raises(Error, match="being traced by JAX"):
        jax.jit(lambda x: kernel(2, x, x))(x)
    with pytest.raises(Error, match="jax_enable_x64"):
        library_of(x).from_numpy(np.ones(2), None)
    through_callback = jax.jit(lambda x: jax.pure_callback(lambda y: kernel(2, y, y), x, x))
    np.testing.assert_array_equal(through_callback(x), 3 * X)


def test_the_manuals_example(jax):
    page = (ROOT / "docs" / "reference" / "arrays.md").read_text()
    (example,) = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    exec(example, names := {})
    assert isinstance(names["y"], jax.Array)
    assert (names["y"] == 64).all() and (names["dw"] == 16).all()
