"""Every example runs, and checks its own result."""

import runpy

import pytest
from support.tools import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def marked(path):
    """Training runs a dozen kernels several times each."""
    return pytest.param(
        path, id=path.stem, marks=[pytest.mark.thorough] * (path.stem == "training")
    )


@pytest.mark.parametrize("path", [*map(marked, EXAMPLES)])
def test_example(path, capsys):
    if "import torch" in path.read_text():
        pytest.importorskip("torch")
    runpy.run_path(str(path), run_name="__main__")
    assert "matches NumPy" in capsys.readouterr().out
