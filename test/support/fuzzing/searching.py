"""Runs a check on random examples, which are the same on every run.

GEMMC_TEST_EXAMPLES=n multiplies their number and shrinks a failure; GEMMC_TEST_SEED=n draws others.
"""

import os

import hypothesis
from support.guarded import by_device

from gemmc.dialect.hardware.atoms import atoms_of
from gemmc.dialect.hardware.targets import find_target

SCALE = int(os.environ.get("GEMMC_TEST_EXAMPLES", "1"))
SEED = int(os.environ.get("GEMMC_TEST_SEED", "0"))
# Hopper has the most kinds of kernel.
TARGETS = ("sm_90a", "sm_80", "sm_90a", "sm_89", "sm_90a", "sm_86")
# Those of a family differ in little but their rates.
BLACKWELL = ("sm_100a", "sm_120a", "sm_103a", "sm_121a")
SHARDS_ON_GPU, SIMULATED_SHARDS = 2 * len(TARGETS), 3


def shards(on_gpu):
    """A target and a number for each share of the examples."""
    count = SCALE * (SHARDS_ON_GPU if on_gpu else SIMULATED_SHARDS)
    turns = [(TARGETS, count), (BLACKWELL, count * 2 // 3)]
    return [(targets[shard % len(targets)], shard) for targets, n in turns for shard in range(n)]


def has_tensor_memory(target):
    return any(atom.uses_tensor_memory for atom in atoms_of(find_target(target)))


def search(strategy, check_one, target, shard):
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (SCALE > 1)]

    @hypothesis.seed(SEED << 32 | shard)
    @hypothesis.settings(
        # The first example is the simplest, and so the same in every shard.
        max_examples=by_device(1, 2) + 1,
        phases=phases,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy(target))
    def run(example):
        check_one(target, example)

    run()
