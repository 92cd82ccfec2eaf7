"""Each type's record, against what NumPy and ml_dtypes know of the type."""

import struct

import ml_dtypes
import numpy as np
import pytest

from gemmc.runtime.dtypes import ARRAY_TYPES, DTYPES, OPERAND, QUANTIZED, RESULT, SCALE, ZERO

FLOATS = [dtype for dtype in DTYPES.values() if dtype.kind == "float" and not dtype.table]


def library_type(dtype):
    return np.dtype(ml_dtypes.float4_e2m1fn) if dtype.packed else dtype.numpy


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_floats_fields_give_its_range(dtype):
    limits = ml_dtypes.finfo(library_type(dtype))
    assert (dtype.exponent, dtype.mantissa) == (limits.nexp, limits.nmant)
    assert dtype.largest == float(limits.max)
    assert not dtype.mantissa or dtype.smallest_normal == float(limits.smallest_normal)


@pytest.mark.parametrize("dtype", [each for each in FLOATS if each.bits <= 16], ids=str)
def test_a_floats_fields_give_every_codes_value(dtype):
    codes = np.arange(1 << dtype.exponent + dtype.mantissa, dtype=f"u{dtype.bytes}")
    with np.errstate(invalid="ignore"):
        values = codes.view(library_type(dtype)).astype(np.float64)
    finite = np.isfinite(values)
    assert [dtype.magnitude(code) for code in codes[finite].tolist()] == values[finite].tolist()
    assert dtype.beyond == next(map(str, values[~finite].tolist()), None)


@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3", "e5m2"])
def test_overflow_is_where_rounding_stops_being_finite(name):
    dtype = DTYPES[name]
    tie = np.float32(dtype.overflow)
    around = np.array([np.nextafter(tie, np.float32(0)), tie, np.nextafter(tie, np.float32("inf"))])
    with np.errstate(over="ignore"):
        finite = np.isfinite(around.astype(dtype.numpy).astype(np.float32))
    assert finite.tolist() == [True, dtype.beyond == "nan", False]


@pytest.mark.parametrize("dtype", ARRAY_TYPES.values(), ids=str)
def test_an_array_types_names_agree(dtype):
    assert dtype.numpy.itemsize == dtype.bytes
    if dtype.struct_code:
        assert np.frombuffer(struct.pack("<" + dtype.struct_code, 1), dtype.numpy).tolist() == [1]
    if dtype.kind in ("signed", "unsigned"):
        assert dtype.finite_range == (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


def test_the_records_name_each_use_and_no_other():
    uses = {use for dtype in DTYPES.values() for use in dtype.serves_as}
    assert uses == {OPERAND, SCALE, ZERO, RESULT, QUANTIZED}
