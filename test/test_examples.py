"""Every example runs, and checks its own result."""

import runpy

import pytest
from support.tools import ROOT

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "matches NumPy" in capsys.readouterr().out
