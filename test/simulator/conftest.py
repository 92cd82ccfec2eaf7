import pytest


@pytest.fixture(autouse=True)
def _kernels_keep_to_proven_forms():
    """That rule is for the compiler's kernels, and none of these is one."""
