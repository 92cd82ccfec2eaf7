"""The kernels of the check of a GPU. One that cannot pass would cost every owner native code."""

import numpy as np
import pytest
from support.tools import run_tool

from gemmc.dialect.hardware.targets import TARGETS
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.tools.check.native_kernels import cases_for, check

UNTRIED = ("sm_100a", "sm_103a", "sm_120a", "sm_121a")


def planned(case, target):
    function = case.jitted(target)
    (specialization,) = kernels_of(function.specialize(*case.example()))
    return function._kernels.planned(specialization, target).atom


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        (
            "sm_100a",
            [
                "tcgen05.m128k16",
                "tcgen05.m128k16.pair",
                "tcgen05.m128k64.nvfp4.pair",
                "mma.m16n8k16",
            ],
        ),
        ("sm_120a", ["mma.m16n8k16", "mma.m16n8k32.fp8"]),
    ],
)
def test_the_cases_reach_each_kind_of_instruction(name, kinds):
    atoms = {planned(case, name) for case in cases_for(TARGETS[name])}
    assert atoms >= set(kinds)
    assert {word for atom in atoms for word in atom.split(".")} >= {"mxfp8", "mxfp4", "nvfp4"}


@pytest.mark.parametrize("case", list(cases_for(TARGETS["sm_100a"])), ids=lambda case: case.name)
def test_what_a_case_expects_is_what_its_function_means(case):
    arguments, expected = case.problem(48, 16, 256)
    assert np.count_nonzero(expected()) > 48 * 8
    np.testing.assert_array_equal(case.jitted("sm_100a").reference(*arguments), expected())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "case"),
    [(name, case) for name in UNTRIED for case in cases_for(TARGETS[name])],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_case_passes(target, case):
    check(case, target, sms=1)


@pytest.mark.gpu
def test_this_gpu_passes():
    run = run_tool("profile.main", "--check-gpu")
    assert "passed their check" in run.stdout, run.stderr
