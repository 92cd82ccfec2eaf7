"""Calls generated headers, on the real driver or on the fake one; see test_c_header.py."""

import ctypes
import subprocess
import sys
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from support.arrays.quantized import E2M1, dequantized, integers, pack, powers_of_two, swizzled
from support.fake import libcuda
from support.kernels import tiny
from support.kernels.c_programs import library
from support.tools import EXAMPLE

import gemmc
from gemmc.runtime import Kernel
from gemmc.runtime.c_header import c_header
from gemmc.runtime.devices.driver import call
from gemmc.runtime.format.description import Assumption
from gemmc.tools import gemm_opt

fake = sys.modules.get("support.fake.driver")
needs_fake = pytest.mark.skipif(not fake, reason="looks inside the driver")
INVALID_VALUE, NO_BINARY_FOR_GPU = 1, 209


class Status(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", ctypes.c_char_p))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("rank", c_int),
        ("shape", c_int64 * 8),
        ("strides", c_int64 * 8),
    )


class Scratch(ctypes.Structure):
    _fields_ = (("workspace", c_uint64), ("workspace_bytes", c_size_t), ("counters", c_uint64))


ALIGNED = Assumption("arg1_address % 64 == 0", "{arg1} is aligned to 64 bytes")
NARROW = Assumption("arg1_size1 <= 8", "{arg1} has at most 8 columns")
PROGRAMS = {
    "twice": tiny.axpy_twice(),
    "folded": tiny.axpy(axes=((0, 2), (3,)), shape=("B", "1", "M", "N")),
    "guarded": tiny.axpy(
        tiny.axpy_variant(guard=(ALIGNED,), launches=(tiny.axpy_launch("7"),)),
        tiny.axpy_variant(guard=(NARROW,)),
    ),
    "refused": tiny.axpy(tiny.axpy_variant(target="sm_90a", cubin=b"none" * 64)),
    "lazy": tiny.axpy(tiny.axpy_variant(target="sm_90a", cubin=b"lazy:" * 64)),
    "recent": tiny.axpy(tiny.axpy_variant(ptx=".version 9.9")),
    "banded": tiny.axpy_by_rows(2),
    "counted": tiny.last_arrival(),
    "copy": tiny.tma_copy(),
    "trimmed": tiny.trimmed_tma_copy("arg0_size0"),
    "linked": tiny.linked_axpys(),
}
FUNCTIONS = ("load", "workspace_bytes", "launch")


def link_fake_driver(folder):
    """Adds what only C calls, and gives every function a symbol, as the real driver does."""

    @fake.export(c_void_p, c_size_t, c_void_p)
    def cuMemAllocAsync(address, size, stream):
        fake.store(address, fake.allocate(size)[1], c_uint64)

    @fake.export(c_uint64, c_void_p)
    def cuMemFreeAsync(address, stream):
        del fake.allocations[address]

    names = [name.decode() for name in fake.functions]
    source = "static void *(*lookup)(const char *); void connect_to(void *f) { lookup = f; }"
    source += "".join(libcuda.FORWARDER.replace("NAME", name) for name in names)
    aliases = (f'int {name}_v2() __attribute__((alias("{name}")));\n' for name in names)
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", folder / "driver.so"]
    subprocess.run(command, input=source + "".join(aliases), text=True, check=True)
    ctypes.CDLL(str(folder / "driver.so"), ctypes.RTLD_GLOBAL).connect_to(libcuda.lookup)


def exports(name):
    return "".join(
        f"void (*{name}_{f})(void) = (void (*)(void))gemmc_{name}_{f};\n" for f in FUNCTIONS
    )


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    """One library of all the headers, and of the example."""
    folder = tmp_path_factory.mktemp("headers")
    link_fake_driver(folder) if fake else ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    source = ""
    for name, program in PROGRAMS.items():
        (folder / f"{name}.h").write_text(c_header(Kernel(program), name=name))
        source += f'#include "{name}.h"\n' * 2 + exports(name)
    source += "void unload(gemmc_kernel *kernel) { gemmc_unload(kernel); }\n"
    words = [EXAMPLE, "--m=70", "--n=48", "--k=40", "--emit=c", "-o", folder / "linear_gelu.h"]
    assert gemm_opt.run([*map(str, words), "--name=named"]) == 0
    renames = [f"-Dgemmc_linear_gelu_{f}=gemmc_named_{f}" for f in FUNCTIONS]
    return library(folder, source, EXAMPLE.with_suffix(".c"), "-Dmain=example", *renames)


@pytest.fixture(autouse=True)
def _context():
    call("cuInit", 0)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    yield
    call("cuCtxPopCurrent")


class Loaded:
    def __init__(self, c, name, max_sms=0):
        self.c, self.name = c, name
        self.kernel = (c_uint64 * 2048)()
        self.status = self._call("load", c_int(max_sms))

    def _call(self, function, *arguments):
        address = c_void_p.in_dll(self.c, f"{self.name}_{function}").value
        kind = ctypes.CFUNCTYPE(Status, c_void_p, *map(type, arguments))
        return kind(address)(self.kernel, *arguments)

    def launch(self, *arguments, scratch=None):
        status = self._call(
            "launch", *arguments, ctypes.cast(scratch and byref(scratch), c_void_p), c_void_p()
        )
        call("cuStreamSynchronize", 0)
        return status.message.decode() if status.code else None

    def workspace_bytes(self, *arguments):
        size = c_size_t()
        assert self._call("workspace_bytes", *arguments, ctypes.pointer(size)).code == 0
        return size.value


def uploaded(array, offset=0):
    address = int(call("cuMemAlloc", array.nbytes + offset + 16)) + offset
    if array.size:
        call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
    strides = (stride // array.itemsize for stride in array.strides)
    return Tensor(address, array.ndim, (c_int64 * 8)(*array.shape), (c_int64 * 8)(*strides))


def downloaded(tensor, dtype=np.float32):
    array = np.empty(tensor.shape[: tensor.rank], dtype)
    call("cuMemcpyDtoH", array.ctypes.data, tensor.address, array.nbytes)
    return array


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_launches_meet_in_a_workspace_of_the_headers_or_the_callers(c):
    kernel, x = Loaded(c, "twice"), ramp(5, 7)
    arguments = c_float(2), uploaded(x), uploaded(x + 1), uploaded(x)
    assert kernel.workspace_bytes(*arguments) == x.nbytes
    workspace = uploaded(x).address
    for scratch in (None, Scratch(workspace, x.nbytes, 0)):
        result = uploaded(x * 0)
        assert kernel.launch(*arguments[:3], result, scratch=scratch) is None
        np.testing.assert_array_equal(downloaded(result), 2 * (2 * x + x + 1) + x + 1)
    assert "too small" in kernel.launch(*arguments, scratch=Scratch(workspace, x.nbytes - 1, 0))


def test_linked_kernels_load_their_own_modules_and_meet_in_the_workspace(c):
    kernel, x = Loaded(c, "linked"), ramp(5, 7)
    arguments = c_float(2), uploaded(x), uploaded(x + 1), uploaded(x * 0)
    assert kernel.launch(*arguments) is None
    np.testing.assert_array_equal(downloaded(arguments[-1]), tiny.linked_result(2, x, x + 1))
    c.unload(kernel.kernel)


def test_a_launch_is_repeated_with_its_own_parameters(c):
    x = ramp(6, 7)
    result = uploaded(x * 0)
    assert Loaded(c, "banded").launch(c_float(3), uploaded(x), uploaded(x), result) is None
    np.testing.assert_array_equal(downloaded(result), 4 * x)


def test_axes_fold(c):
    x = ramp(2, 1, 3, 5)
    result = uploaded(x * 0)
    assert Loaded(c, "folded").launch(c_float(3), uploaded(x), uploaded(x), result) is None
    np.testing.assert_array_equal(downloaded(result), 4 * x)


@pytest.mark.parametrize(
    ("which", "field", "axis", "value", "message"),
    [
        (1, "shape", 2, 4, "y must have the shape (B, 1, M, N)"),
        (0, "shape", 1, 2, "x must have the shape"),
        (0, "shape", 0, -1, "no negative extent"),
        (0, "strides", 0, 16, "no gaps between axes (0, 2)"),
        (0, "strides", 3, 2, "stride 1 on axis 3"),
        (0, "strides", 2, 2**62, "too large"),
        (2, "strides", slice(0, 3), [12, 0, 4], "result: its elements overlap"),
    ],
)
def test_bad_arguments_are_named(c, which, field, axis, value, message):
    tensors = [uploaded(ramp(2, 1, 3, 5)) for _ in range(3)]
    getattr(tensors[which], field)[axis] = value
    assert message in Loaded(c, "folded").launch(c_float(1), *tensors)


def test_the_first_variant_whose_guard_holds_runs(c):
    kernel, x, wide = Loaded(c, "guarded"), ramp(3, 8), ramp(3, 9)
    for offset, alpha in ((0, 7), (4, 2)):
        result = uploaded(x)
        assert kernel.launch(c_float(2), uploaded(x, offset), uploaded(x), result) is None
        np.testing.assert_array_equal(downloaded(result), (alpha + 1) * x)
    refusal = kernel.launch(c_float(2), uploaded(wide, 4), uploaded(wide), uploaded(wide))
    assert refusal == "the kernel assumes that x has at most 8 columns"


def test_counters_start_at_zero(c):
    kernel, x, result = Loaded(c, "counted"), uploaded(ramp(6, 2)), uploaded(np.zeros(1, np.int32))
    assert kernel.launch(x, result) is None
    assert downloaded(result, np.int32).tolist() == [6]
    assert kernel.launch(x, result, scratch=Scratch(0, 0, 0)) == "the scratch has no counters"


def test_tensor_maps_and_clusters_also_with_an_empty_array(c):
    x = ramp(20, 12)
    result = uploaded(x * 0)
    assert Loaded(c, "copy").launch(uploaded(x), uploaded(ramp(20, 0)), result) is None
    np.testing.assert_array_equal(downloaded(result), x)


def test_a_tensor_maps_rows_must_fit_its_box(c):
    arrays = (uploaded(ramp(9, 32)) for _ in range(3))
    assert "too large" in Loaded(c, "trimmed").launch(*arrays)


def test_a_result_may_overlap_only_the_argument_that_it_replaces(c):
    kernel, x, y = Loaded(c, "banded"), uploaded(ramp(4, 4)), uploaded(ramp(4, 4))
    assert "overlaps x" in kernel.launch(c_float(2), x, y, x)
    shifted = Tensor(y.address + 4, y.rank, y.shape, y.strides)
    assert "the very same view" in kernel.launch(c_float(2), x, y, shifted)
    assert kernel.launch(c_float(2), x, y, y) is None
    np.testing.assert_array_equal(downloaded(y), 3 * ramp(4, 4))


def test_a_kernel_must_have_been_loaded(c):
    kernel, x = Loaded(c, "counted"), uploaded(ramp(2, 2))
    kernel.name = "copy"
    assert "has not been loaded" in kernel.launch(x, x, uploaded(ramp(2, 2)))
    assert Loaded(c, "copy", max_sms=1).status.code == INVALID_VALUE


@needs_fake
@pytest.mark.parametrize("name", ["refused", "lazy"])
def test_a_driver_that_refuses_the_cubin_gets_the_ptx(c, name):
    x, out = uploaded(ramp(3, 4)), uploaded(ramp(3, 4))
    assert Loaded(c, name).launch(c_float(2), x, x, out) is None
    np.testing.assert_array_equal(downloaded(out), 3 * ramp(3, 4))


@needs_fake
def test_a_driver_that_is_too_old_is_named_as_the_cause(c):
    assert b"the driver is too old" in Loaded(c, "recent").status.message


@needs_fake
def test_a_gpu_that_cannot_run_the_code_is_refused_and_nothing_leaks(c):
    before = set(fake.allocations)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 1)))
    refused, portable = Loaded(c, "copy"), Loaded(c, "twice")
    assert (refused.status.code, portable.status.code) == (NO_BINARY_FOR_GPU, 0)
    c.unload(portable.kernel)
    call("cuCtxPopCurrent")
    assert fake.log[-1][0] == "unload" and set(fake.allocations) == before


@pytest.mark.parametrize("sizes", ["70 48 40", "9 21 13"], ids=["aligned", "unaligned"])
def test_the_example(c, sizes):
    words = [b"linear_gelu", *sizes.encode().split()]
    assert c.example(len(words), (ctypes.c_char_p * 4)(*words)) == 0
    call("cuCtxPopCurrent")


@needs_fake
@pytest.mark.parametrize(
    ("gpu", "flags"),
    [
        ("b200", "--target=sm_100a --config=cluster=2x1"),
        ("blackwell", "--target=sm_120a --config=tile=64x64x32"),
    ],
)
def test_the_example_on_blackwell(c, gpu, flags, tmp_path, monkeypatch):
    words = [EXAMPLE, "--m=140", "--n=48", "--k=40", "--emit=c", "-o", tmp_path / "linear_gelu.h"]
    assert gemm_opt.run([*map(str, words), *flags.split()]) == 0
    program = library(tmp_path, "int unused;\n", EXAMPLE.with_suffix(".c"), "-Dmain=example")
    monkeypatch.setitem(fake.MODELS, "hopper", fake.MODELS[gpu])
    test_the_example(program, "140 48 40")


@needs_fake
def test_nvfp4_with_swizzled_scales_in_pairs(c, tmp_path, monkeypatch):
    def product(p, s, q, t):
        a, b = (
            gemmc.scale(gemmc.unpack(codes, "e2m1"), scales, (1, 16), swizzled=True)
            for codes, scales in ((p, s), (q, t))
        )
        return a @ b.T

    arrays, values = [], []
    for rows in (140, 40):
        codes, scales = integers(0, 16, rows, 96), powers_of_two(rows, 6, dtype=float8_e4m3fn)
        arrays += [pack(codes), swizzled(scales)]
        values.append(dequantized(E2M1[codes], scales, (1, 16)))
    kernel = gemmc.jit(product, target="sm_100a", config={"cluster": (2, 1)}).compile(*arrays)
    assert kernel.config["atom"].endswith("nvfp4.pair")
    monkeypatch.setitem(fake.MODELS, "hopper", fake.MODELS["b200"])
    loaded = Loaded(library(tmp_path, c_header(kernel) + exports("product")), "product")
    tensors = [*map(uploaded, arrays), uploaded(ramp(140, 40))]
    assert loaded.launch(*tensors) is None
    np.testing.assert_array_equal(downloaded(tensors[-1]), values[0] @ values[1].T)
    assert set(fake.large_tensor_bits()) == {0}
    tensors[1].shape[1] = 512
    assert "s must have the shape" in loaded.launch(*tensors)
