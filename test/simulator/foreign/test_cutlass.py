"""CUTLASS's kernels give exact products on the simulator. `make test-cutlass` runs these."""

import struct

import ml_dtypes
import numpy as np
import pytest
from support.foreign.cutlass_cases import WAIVED, Case, compiled, run
from support.foreign.proven import CREDITED, check_credits
from support.kernels.ptx import aligned, zeros

from gemmc.simulator import Check, Memory, SimulationError, load_module

CASES = {
    "nvfp4 pair": Case(100, "e2m1", "e2m1", 256, 256, 256, "ue4m3", ctas=2),
    "bf16 pair": Case(100, "bf16", "bf16", 256, 256, 64, ctas=2),
    "mxfp8 192": Case(100, "e4m3", "e4m3", 128, 192, 128, "ue8m0"),
    "u8": Case(100, "u8", "u8", 128, 96, 128),
    "sm120 nvfp4": Case(120, "e2m1", "e2m1", 128, 128, 128, "ue4m3"),
}


@pytest.mark.cutlass
@pytest.mark.parametrize("name", CASES)
def test_the_product_is_exact(name):
    check_credits(f"CUTLASS {name}", run(CASES[name]))


@pytest.mark.cutlass
def test_its_conversion_to_fp4_agrees_with_numpy():
    values = aligned(np.random.default_rng(0).permutation(256) / 16 - 8, np.float32)
    codes, memory = zeros(128, np.uint8), Memory()
    parameters = [struct.pack("Q", memory.map(array.view(np.uint8))) for array in (values, codes)]
    module = load_module((compiled("cutlass_fp4.cu", 100) / "kernel.ptx").read_text())
    grid = {"blocks": 1, "threads": 32, "cluster": 1, "shared_bytes": 0}
    module.launch("narrow", **grid, parameters=parameters, memory=memory)
    expected = values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(codes, expected[::2] | expected[1::2] << 4)
    check_credits("CUTLASS conversion", module.forms)


def test_each_credit_names_a_case():
    assert {name for name in CREDITED if not name.startswith("Triton ")} <= {
        f"CUTLASS {name}" for name in (*CASES, "conversion")
    }


@pytest.mark.cutlass
@pytest.mark.parametrize(
    ("check", "message"),
    [
        (Check.TCGEN05_FENCE, "no tcgen05.fence::"),
        (Check.COPY_AFTER_MMA, "overwritten while the tcgen05.(cp|mma)"),
        (Check.WAIT_AFTER_LOAD, "freed while the tcgen05.ld"),
        (Check.STORE_AT_EXIT, "may still read its shared memory"),
    ],
)
def test_each_waiver_is_needed(check, message):
    with pytest.raises(SimulationError, match=message):
        run(CASES["nvfp4 pair"], waived=WAIVED & ~check)
