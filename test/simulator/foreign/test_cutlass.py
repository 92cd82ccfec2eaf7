"""CUTLASS's kernels give exact products on the simulator. `make test-cutlass` runs these."""

import pytest
from support.foreign.cutlass_cases import WAIVED, Case, run
from support.foreign.proven import CREDITED, check_credits

from gemmc.simulator import Check, SimulationError

CASES = {
    "nvfp4 pair": Case(100, "e2m1", "e2m1", 256, 256, 256, "ue4m3", ctas=2),
    "u8": Case(100, "u8", "u8", 128, 96, 128),
}


@pytest.mark.cutlass
@pytest.mark.parametrize("name", CASES)
def test_the_product_is_exact(name):
    check_credits(f"CUTLASS {name}", run(CASES[name]))


def test_each_credit_names_a_case():
    assert {name for name in CREDITED if not name.startswith("Triton ")} <= {
        f"CUTLASS {name}" for name in CASES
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
