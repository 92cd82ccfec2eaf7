"""Keeps the slow simulator to a sample of the cases, and each process to one BLAS thread."""

import os

# Parallel workers that each start a pool spend their time spinning.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only under --gpu, or when -m names it")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu") or "thorough" in config.getoption("markexpr"):
        return
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
    items[:] = [item for item in items if not item.get_closest_marker("thorough")]
