import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmc.runtime import Error
from gemmc.runtime.arrays import is_array, view_of
from gemmc.runtime.arrays.layout import alignment, fold
from gemmc.runtime.dtypes import ARRAY_TYPES, dtype_of
from gemmc.runtime.views import aligned_bytes, overlaps

MATRIX, TRANSPOSED, FOLDED = ((0,), (1,)), ((1,), (0,)), ((0, 1), (2,))
CUBE = aligned_bytes(4 * 6 * 8 * 2).view(np.float16).reshape(4, 6, 8)


@pytest.mark.parametrize("dtype", ARRAY_TYPES.values(), ids=str)
def test_every_spelling_of_a_type(dtype):
    assert dtype.numpy.itemsize == dtype.bytes
    assert {dtype_of(name) for name in (dtype.name, dtype.numpy, dtype.numpy.type)} == {dtype}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("em52", "did you mean e5m2"),
        ("BF16", "did you mean bf16"),
        (np.dtype(">f4"), "'>f4'; the types are"),
        (ml_dtypes.float8_e4m3fnuz, "'float8_e4m3fnuz'; the types are"),
        (None, "'None'; the types are"),
    ],
)
def test_unknown_types(value, message):
    with pytest.raises(Error, match=message):
        dtype_of(value)


@pytest.mark.parametrize(
    ("array", "axes", "folded"),
    [
        (CUBE[0], MATRIX, ((6, 8), (8, 1))),
        (CUBE[0], TRANSPOSED, None),
        (CUBE[0].T, TRANSPOSED, ((6, 8), (8, 1))),
        (CUBE[:, :, :5], FOLDED, ((24, 5), (8, 1))),
        (CUBE[:, :5], FOLDED, None),
        (CUBE[:, 2:3], FOLDED, ((4, 8), (48, 1))),
        (CUBE[0, :1], MATRIX, ((1, 8), (0, 1))),
        (CUBE[0, :1], TRANSPOSED, ((8, 1), (1, 0))),
        (CUBE[0, :1], ((1,),), ((8,), (1,))),
        (CUBE[0, :2], ((1,),), None),
        (CUBE[0, :, ::2], MATRIX, None),
        (CUBE[0, ::-1], MATRIX, None),
        (CUBE[0, :0].T, MATRIX, ((8, 0), (0, 0))),
        (np.broadcast_to(CUBE[0, 0], (3, 8)), MATRIX, ((3, 8), (0, 1))),
        (np.broadcast_to(CUBE[0, 0], (3, 8)), TRANSPOSED, None),
        (CUBE[0, 0, 0, ...], (), ((), ())),
    ],
)
def test_fold(array, axes, folded):
    assert fold(view_of(array), axes) == folded


def test_alignment_counts_the_address_and_the_strides_that_matter():
    odd_pitch = CUBE.reshape(-1)[:30].reshape(6, 5)
    arrays = [CUBE[0], CUBE[0, :, 4:], CUBE[0, :, 1:], odd_pitch, odd_pitch[:1], odd_pitch[1:1]]
    assert [alignment(view_of(array), MATRIX) for array in arrays] == [16, 8, 2, 2, 16, 16]


def test_arrays_that_no_kernel_can_read():
    assert not is_array(np.float32(1))
    with pytest.raises(Error, match="multiples of its 4-byte elements"):
        view_of(aligned_bytes(8, remainder=1).view(np.float32))
    with pytest.raises(Error, match="mask would be lost"):
        view_of(np.ma.zeros(3))


SLICES = st.builds(slice, st.integers(0, 7), st.integers(0, 8), st.integers(1, 3))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.tuples(SLICES, SLICES), st.tuples(SLICES, SLICES))
def test_overlap_is_exact(first, second):
    grid = np.arange(64, dtype=np.int32).reshape(8, 8)
    a, b = grid[first], grid.T[second]
    assert overlaps(view_of(a), view_of(b)) == bool(set(a.flat) & set(b.flat))
