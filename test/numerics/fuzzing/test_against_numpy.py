"""Random functions give what NumPy gives, through `.reference` and as kernels."""

import pytest
from support.fuzzing.functions import random_case

import gemmc

TARGETS = ("sm_90a", "sm_80")


def check_references(seeds):
    for seed in seeds:
        case = random_case(seed)
        case.check(case.jitted(case.results).reference(*case.arguments))
        for term in case.refused:
            with pytest.raises(gemmc.Error, match=r"outside .* range|fits in"):
                case.jitted([term]).reference(*case.arguments)


def check_kernel(seed):
    case = random_case(seed)
    case.check(case.jitted(case.results, target=TARGETS[seed % 2])(*case.arguments))


def test_references():
    check_references(range(30))


@pytest.mark.parametrize("seed", range(2))
def test_kernels(seed):
    check_kernel(seed)


@pytest.mark.thorough
def test_many_references():
    check_references(range(30, 1000))


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2, 60))
def test_many_kernels(seed):
    check_kernel(seed)
