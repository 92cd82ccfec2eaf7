"""Triton's kernels, which run on real GPUs, give exact products on the simulator."""

import importlib.metadata

import pytest
from support.foreign.proven import CREDITED, check_credits
from support.foreign.triton_cases import WAIVED, Case, run, stop_compiler

from gemmc.simulator import Check, SimulationError

pytestmark = pytest.mark.skipif(
    "3.9.0" not in [found.version for found in importlib.metadata.distributions(name="triton")],
    reason="needs Triton 3.9.0, as Gluon changes between releases",
)


def sm100(*arguments, **options):
    """Where it can, a tile spans several atoms of its swizzle, so that every stride counts."""
    return Case(100, "explicit", *arguments, **options)


CASES = {
    "sm80 bf16": Case(80, "pointers", "bf16", "bf16", 64, 32, 32),
    "sm80 f16 transposed": Case(80, "pointers", "f16", "f16", 32, 64, 32, mn_major="b"),
    "sm80 tf32": Case(80, "pointers", "tf32", "tf32", 32, 32, 32),
    "sm80 s8": Case(80, "pointers", "s8", "s8", 32, 32, 64),
    "sm90 bf16": Case(90, "tensor_maps", "bf16", "bf16", 128, 32, 32, mn_major="a"),
    "sm90 f16": Case(90, "tensor_maps", "f16", "f16", 64, 128, 64, mn_major="b"),
    "sm90 tf32": Case(90, "tensor_maps", "tf32", "tf32", 64, 32, 32),
    "sm90 fp8": Case(90, "tensor_maps", "e4m3", "e5m2", 64, 32, 32),
    "sm90 s8": Case(90, "tensor_maps", "s8", "s8", 64, 32, 128),
    "f16 A 32": sm100("f16", "f16", 128, 8, 64, mn_major="a", swizzle=32),
    "f16 A 64": sm100("f16", "f16", 256, 16, 64, mn_major="a", swizzle=64, ctas=2),
    "bf16 A 128": sm100("bf16", "bf16", 128, 32, 128, mn_major="a"),
    "bf16 B 32": sm100("bf16", "bf16", 128, 64, 32, mn_major="b", swizzle=32),
    "f16 B 64": sm100("f16", "f16", 128, 64, 64, mn_major="b", swizzle=64),
    "bf16 B 128": sm100("bf16", "bf16", 256, 256, 64, mn_major="b", ctas=2),
    "64 rows": sm100("bf16", "bf16", 64, 32, 64, load="32x32b"),
    "64 rows of a pair": sm100("bf16", "bf16", 128, 64, 64, ctas=2, load="16x128b"),
    "A in tensor memory": sm100("tf32", "tf32", 128, 32, 32, copies_a=True),
    "tf32 32": sm100("tf32", "tf32", 128, 16, 16, swizzle=32, load="16x64b"),
    "tf32 64": sm100("tf32", "tf32", 128, 32, 16, swizzle=64, load="32x32b"),
    "tf32 128": sm100("tf32", "tf32", 256, 32, 32, ctas=2),
    "fp8 A 32": sm100("e4m3", "e5m2", 128, 8, 64, mn_major="a", swizzle=32),
    "s8 A 64": sm100("s8", "s8", 128, 16, 128, mn_major="a", swizzle=64),
    "s8 A 128": sm100("s8", "s8", 256, 32, 128, mn_major="a", ctas=2),
    "s8 B 32": sm100("s8", "s8", 256, 128, 64, mn_major="b", swizzle=32, ctas=2),
    "fp8 B 64": sm100("e5m2", "e4m3", 256, 256, 64, mn_major="b", swizzle=64, ctas=2),
    "fp8 B 128": sm100("e4m3", "e4m3", 128, 256, 128, mn_major="b"),
    "mxfp8": sm100("e5m2", "e4m3", 128, 16, 128, "ue8m0"),
    "mxfp8 pair": sm100("e4m3", "e5m2", 256, 64, 128, "ue8m0", mn_major="b", swizzle=32, ctas=2),
    "mxfp4": sm100("e2m1", "e2m1", 128, 128, 128, "ue8m0", swizzle=64),
    "mxfp4 pair": sm100("e2m1", "e2m1", 256, 32, 256, "ue8m0", ctas=2),
    "nvfp4": sm100("e2m1", "e2m1", 128, 16, 64, "ue4m3", swizzle=32),
    "nvfp4 pair": sm100("e2m1", "e2m1", 256, 256, 256, "ue4m3", ctas=2),
    "sm100 pointers": Case(100, "pointers", "bf16", "bf16", 128, 32, 32),
    "sm103 warp roles": Case(103, "tensor_maps", "bf16", "bf16", 128, 64, 64, specialize=True),
    "sm100 nvfp4": Case(100, "tensor_maps", "e2m1", "e2m1", 128, 128, 256, "ue4m3"),
    # Beside fp8, the order of a byte's two fp4 elements does not cancel.
    "fp8 x fp4": Case(100, "tensor_maps", "e4m3", "e2m1", 128, 128, 128, "ue8m0"),
    "fp4 x fp8": Case(100, "tensor_maps", "e2m1", "e4m3", 128, 128, 128, "ue8m0"),
    "sm120 bf16": Case(120, "tensor_maps", "bf16", "bf16", 64, 32, 64),
    "sm120 e4m3 x e5m2": Case(120, "tensor_maps", "e4m3", "e5m2", 128, 128, 128, "ue8m0"),
    "sm121 e5m2 x e4m3": Case(121, "tensor_maps", "e5m2", "e4m3", 128, 128, 128, "ue8m0"),
    "sm120 mxfp4": Case(120, "tensor_maps", "e2m1", "e2m1", 128, 128, 128, "ue8m0"),
    "sm120 nvfp4": Case(120, "tensor_maps", "e2m1", "e2m1", 128, 128, 128, "ue4m3"),
    "sm120 converted fp4": Case(120, "tensor_maps", "e4m3", "e2m1", 128, 128, 128, "ue8m0"),
}


@pytest.fixture(scope="session", autouse=True)
def _compiler_stops():
    yield
    stop_compiler()


@pytest.mark.parametrize("name", CASES)
def test_the_product_is_exact(name):
    check_credits(f"Triton {name}", run(CASES[name]))


def test_each_credit_names_a_case():
    assert {name for name in CREDITED if not name.startswith("CUTLASS ")} <= {
        f"Triton {name}" for name in CASES
    }


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (Check.TCGEN05_FENCE, "no tcgen05.fence::"),
        (Check.FENCE_BEFORE_LOAD, "overwritten through the async proxy"),
        (Check.COPY_AFTER_MMA, "overwritten while the tcgen05.(cp|mma)"),
    ],
)
def test_each_waiver_is_needed(check, message):
    with pytest.raises(SimulationError, match=message):
        run(CASES["sm100 nvfp4"], waived=WAIVED & ~check)
