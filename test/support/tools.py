"""Runs the command-line tools as a user does, and damages text as a user might."""

import subprocess
import sys
from pathlib import Path

from hypothesis import strategies as st

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "linear_gelu.mlir"
PRODUCT = """\
func.func @product(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
"""


def run_tool(name, *words, stdin="", **settings):
    command = [sys.executable, "-m", f"gemmc.tools.{name.replace('-', '_')}", *map(str, words)]
    settings.setdefault("stdout", subprocess.PIPE)
    return subprocess.run(
        command, input=stdin, stderr=subprocess.PIPE, text=True, timeout=300, **settings
    )


def error_of(run):
    """The message of a run that failed as it should: status 1, one error, no traceback."""
    assert run.returncode == 1, run.stderr
    assert run.stderr.count("error: ") == 1, run.stderr
    assert "Traceback" not in run.stderr
    return run.stderr


_INSERTIONS = [*'(){}[]<>,:=%"?x-09\n', "index", "i0", "-1", "99999999999999999999", "f64", "é"]


@st.composite
def damaged(draw, text):
    """`text` with a few spans deleted, replaced or taken from elsewhere in it."""
    random = draw(st.randoms(use_true_random=True))  # Uniform places, not mostly the first ones.
    for _ in range(draw(st.integers(1, 3))):
        start, origin = random.randrange(len(text)), random.randrange(len(text))
        patch = random.choice(["", random.choice(_INSERTIONS), text[origin : origin + 12]])
        text = text[:start] + patch + text[start + random.choice([0, 1, 1, 4, 40]) :]
    return text
