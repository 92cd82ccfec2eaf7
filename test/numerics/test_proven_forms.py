"""The fixture that holds the compiler's kernels to proven forms does see them."""

import pytest
from support.foreign import proven
from support.products import product


def test_a_kernel_with_an_unproven_form_fails_its_test(monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    monkeypatch.setattr(proven, "PROVEN", proven.PROVEN - {"tcgen05.ld 16x256b"})
    with pytest.raises(AssertionError, match=r"has exercised \['tcgen05.ld 16x256b'\]"):
        product("f16", "f16").check_on("sm_100a", {"tile": (128, 16, 32), "cluster": (1, 1)})
