"""Calls on NumPy arrays, which behave the same on the simulator and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.kernels import tiny

from gemmc.runtime import Error, Kernel, device_for
from gemmc.runtime.format.description import Assumption, Parameter
from gemmc.runtime.views import aligned_bytes


@pytest.fixture(autouse=True, params=["default", pytest.param("gpu", marks=pytest.mark.gpu)])
def every_device():
    """The marker moves a test to the GPU."""


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(1, 1), (7, 45), (0, 5), (5, 0)])
def test_any_shape(shape):
    x, y = numbers(*shape), numbers(*shape, seed=1)
    assert_array_equal(Kernel(tiny.axpy())(0.5, x, y), x / 2 + y, strict=True)


def test_results_lie_in_the_order_of_the_axes():
    x = np.asfortranarray(numbers(5, 9))
    result = Kernel(tiny.axpy(axes=tiny.COLUMN_MAJOR))(2, x, x)
    assert result.strides == (4, 20)
    assert_array_equal(result, 3 * x)


def test_leading_axes_fold_and_rows_may_repeat():
    x, y = numbers(2, 3, 5), np.broadcast_to(numbers(5), (2, 3, 5))
    kernel = Kernel(tiny.axpy(axes=((0, 1), (2,)), shape=("B", "M", "N")))
    assert_array_equal(kernel(2, x, y), 2 * x + y)


def test_windows_of_one_buffer_leave_the_rest_untouched():
    buffer = numbers(10, 11)
    x, y, out = buffer[:5, :5], buffer[5:, 1:6], buffer[:5, 5:10]
    expected = buffer.copy()
    expected[:5, 5:10] = 2 * x + y
    assert Kernel(tiny.axpy())(2, x, y, out=out) is out
    assert_array_equal(buffer, expected)


@pytest.mark.parametrize("rows", [0, 2, 6])
def test_a_launch_is_repeated_with_its_own_parameters(rows):
    x, kernel = numbers(rows, 5), Kernel(tiny.axpy_by_rows(2))
    assert_array_equal(Kernel.from_bytes(kernel.to_bytes())(2, x, x), 3 * x)


def test_in_place():
    x, y = numbers(4, 6), numbers(4, 6, seed=1)
    expected = 2 * x + y
    Kernel(tiny.axpy())(2, x, y, out=y)
    assert_array_equal(y, expected)


def test_launches_meet_in_the_workspace():
    x, y = numbers(6, 40), numbers(6, 40, seed=1)
    assert_array_equal(Kernel(tiny.axpy_twice())(2, x, y), 4 * x + 3 * y)


def test_several_results_come_back_as_a_tuple():
    launches = (tiny.axpy_launch(), tiny.axpy_launch(alpha="-1", out=tiny.matrix(4)))
    program = tiny.axpy(tiny.axpy_variant(launches=launches))
    results = (*program.signature.results, Parameter("second", "f32", ("M", "N"), tiny.ROW_MAJOR))
    kernel = Kernel(replace(program, signature=replace(program.signature, results=results)))
    x, y = numbers(3, 4), numbers(3, 4, seed=1)
    out = kernel(2, x, y)
    assert isinstance(out, tuple)
    assert_array_equal(out, [2 * x + y, y - x])
    assert kernel(3, x, y, out=out)[1] is out[1]
    assert_array_equal(out[0], 3 * x + y)
    with pytest.raises(Error, match=r"out\[1\] overlaps out\[0\]"):
        kernel(2, x, y, out=(out[0], out[0]))


def test_the_first_variant_whose_guard_holds_runs():
    aligned = Assumption("arg1_address % 16 == 0", "{arg1} starts on 16 bytes")
    short = Assumption("arg1_size0 < 3", "{arg1} has under 3 rows")
    first, second = (
        tiny.axpy_variant(guard=(guard,), launches=(tiny.axpy_launch(alpha),))
        for guard, alpha in ((aligned, "10"), (short, "20"))
    )
    kernel = Kernel(tiny.axpy(first, second))
    ones = aligned_bytes(4 * 4 * 8).view(np.float32).reshape(4, 8)
    ones[...] = 1
    assert (kernel(0, ones[:2, :4], ones[:2, :4]) == 11).all()
    assert (kernel(0, ones[:2, 1:5], ones[:2, :4]) == 21).all()
    with pytest.raises(Error) as refusal:
        kernel(0, ones[:, 1:5], ones[:, :4])
    message = str(refusal.value)
    assert "0: the kernel assumes that x starts on 16 bytes (found x's address = 0x" in message
    assert "1: the kernel assumes that x has under 3 rows (found x's size0 = 4)" in message


def test_max_sms_caps_the_resident_clusters():
    program = tiny.axpy(tiny.axpy_variant(launches=(tiny.axpy_launch("resident_clusters"),)))
    x, y = np.ones((5, 1), np.float32), np.zeros((5, 1), np.float32)
    assert (Kernel(program)(0, x, y) > 2).all()
    assert (Kernel(program, max_sms=2)(0, x, y) == 2).all()


@pytest.mark.parametrize(("rows", "spare_columns"), [(21, 4), (21, 0), (1, 4)])
def test_tensor_maps_even_of_an_empty_tensor(rows, spare_columns):
    if device_for([]).target != "sm_90a":
        pytest.skip("needs Hopper")
    x = numbers(rows, 36)[:, 4:24]
    assert_array_equal(Kernel(tiny.tma_copy())(x, numbers(rows, spare_columns)), x)


@pytest.mark.parametrize("rows", ["arg0_size0", "-1"])
def test_a_tensor_maps_rows_must_fit_its_box(rows):
    if device_for([]).target != "sm_90a":
        pytest.skip("needs Hopper")
    x = numbers(9, 32)
    with pytest.raises(Error, match=f"rows, {rows}, are not 0 to its box's 8"):
        Kernel(tiny.trimmed_tma_copy(rows))(x, x)


def test_a_tensor_map_may_repeat_a_row_but_not_start_off_16_bytes():
    if device_for([]).target != "sm_90a":
        pytest.skip("needs Hopper")
    x = np.broadcast_to(numbers(24), (21, 24))
    assert_array_equal(Kernel(tiny.tma_copy())(x, x), x)
    with pytest.raises(Error, match="TMA needs an address that is a multiple of 16"):
        Kernel(tiny.tma_copy())(x[:, 1:5], x)


def test_a_tf32_tensor_map_rounds_what_it_loads():
    if device_for([]).target != "sm_90a":
        pytest.skip("needs Hopper")
    program = tiny.tma_copy()
    (variant,), x = program.variants, numbers(8, 32)
    source, *others = variant.launches[0].parameters
    launch = replace(variant.launches[0], parameters=(replace(source, tf32=True), *others))
    kernel = Kernel(replace(program, variants=(replace(variant, launches=(launch,)),)))
    x[...] = 1 + 3 * 2**-12
    assert_array_equal(kernel(x, x), np.full_like(x, 1 + 2**-10))


def test_the_first_call_may_come_from_a_new_thread():
    x = numbers(3, 3)
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(Kernel(tiny.axpy()), 2, x, x).result(), 3 * x)


def test_ptx_serves_when_the_driver_rejects_the_cubin():
    variant = tiny.axpy_variant(target=device_for([]).target, cubin=b"no cubin" * 64)
    x = numbers(3, 3)
    assert_array_equal(Kernel(tiny.axpy(variant))(2, x, x), 3 * x)


def test_a_size_that_overflows_a_launch_parameter_is_refused():
    launch = tiny.axpy_launch()
    *others, columns = launch.parameters
    launch = replace(
        launch, parameters=(*others, replace(columns, value="arg1_size1 * 1000000000"))
    )
    with pytest.raises(Error, match=r"does not fit the kernel's i32 \(found arg1_size1 = 3\)"):
        Kernel(tiny.axpy(tiny.axpy_variant(launches=(launch,))))(1, numbers(3, 3), numbers(3, 3))
