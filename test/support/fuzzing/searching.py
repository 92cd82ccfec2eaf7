"""Runs a check on random examples, which are the same on every run.

GEMMC_TEST_EXAMPLES=n multiplies their number and shrinks a failure; GEMMC_TEST_SEED=n draws others.
"""

import os

import hypothesis
from support.guarded import by_device

SCALE = int(os.environ.get("GEMMC_TEST_EXAMPLES", "1"))
SEED = int(os.environ.get("GEMMC_TEST_SEED", "0"))
# Hopper has the most kinds of kernel.
TARGETS = ("sm_90a", "sm_80", "sm_90a", "sm_89", "sm_90a", "sm_86")
SHARDS_ON_GPU, SIMULATED_SHARDS = 2 * len(TARGETS), 3


def shards(on_gpu):
    """A target and a number for each share of the examples."""
    count = SCALE * (SHARDS_ON_GPU if on_gpu else SIMULATED_SHARDS)
    return [(TARGETS[shard % len(TARGETS)], shard) for shard in range(count)]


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
