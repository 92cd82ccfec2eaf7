import dataclasses
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.tools import EXAMPLE, PRODUCT, error_of, run_tool

from gemmc.runtime import Kernel, load
from gemmc.tools.check.comparison import compare

ODD_SIZES = ("--m=33", "--n=21", "--k=19")


@pytest.fixture(scope="module")
def kernel_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernel") / "linear_gelu.gemm"
    run = run_tool("gemm-opt", EXAMPLE, "--target=sm_80", "--emit=kernel", "-o", path)
    assert run.returncode == 0, run.stderr
    return path


def test_the_mlir_example_passes_and_shows_the_choices():
    run = run_tool("gemm-run", EXAMPLE, "--config=stages=3")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith("linear_gelu: m=128 n=192 k=96\n")
    assert re.search(r"^  stages +3$", run.stdout, re.MULTILINE)
    assert run.stdout.endswith("PASS\n")


def test_text_is_compiled_for_the_real_pitches():
    run = run_tool("gemm-run", "-", "--target=sm_80", *ODD_SIZES, stdin=PRODUCT)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "variant" not in run.stdout


WIDE = """
!w = tensor<?x?xi64>
func.func @wide(%a: tensor<?x?xi8>, %b: tensor<?x?xi8>, %v: !w, %n: i64) -> (!w, tensor<?xi64>) {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi8>, tensor<?x?xi8>) -> tensor<?x?xi32>
  %wide = "gemm.convert"(%c) : (tensor<?x?xi32>) -> !w
  %ns = "gemm.broadcast"(%n, %c) {dims = array<i64>} : (i64, tensor<?x?xi32>) -> !w
  %square = arith.muli %wide, %wide : !w
  %scaled = arith.muli %square, %ns : !w
  %y = arith.addi %scaled, %v : !w
  %rows = "gemm.reduce"(%y) {kind = "sum", block = array<i64: 1, -1>} : (!w) -> tensor<?xi64>
  return %y, %rows : !w, tensor<?xi64>
}
"""


def test_i64_goes_in_and_out():
    run = run_tool("gemm-run", "-", "--m=40", "--n=32", "--k=32", stdin=WIDE)
    assert run.returncode == 0, run.stdout + run.stderr


def test_integers_that_are_equal_only_as_floats_differ():
    wanted = np.array([2**60, 5])
    assert compare(wanted | 1, wanted, wanted, 0, 1, integers_only=True).mismatches == 1


def test_linalg_is_imported():
    run = run_tool("gemm-run", EXAMPLE.with_name("linear_relu_linalg.mlir"), "--target=sm_80")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith("PASS\n")


def test_a_kernel_file_runs_at_any_size(kernel_file):
    run = run_tool("gemm-run", kernel_file, *ODD_SIZES)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_kernel_that_disagrees_with_its_mlir_fails(kernel_file, tmp_path):
    program = load(kernel_file).program
    other = program.mlir.replace("5.000000e-01", "5.200000e-01")
    Kernel(dataclasses.replace(program, mlir=other)).save(tmp_path / "wrong.gemm")
    run = run_tool("gemm-run", tmp_path / "wrong.gemm", *ODD_SIZES)
    assert run.returncode == 1
    assert "elements are wrong" in run.stdout
    assert run.stdout.endswith("FAIL\n")


def test_a_truncated_kernel_file_is_one_message(kernel_file, tmp_path):
    (tmp_path / "cut.gemm").write_bytes(kernel_file.read_bytes()[:-1])
    assert "truncated" in error_of(run_tool("gemm-run", tmp_path / "cut.gemm"))


def test_a_compiled_kernel_takes_no_target(kernel_file):
    assert "compiled already" in error_of(run_tool("gemm-run", kernel_file, "--target=sm_89"))


def test_sizes_past_the_machine_are_refused_at_once():
    run = run_tool("gemm-run", EXAMPLE, "--m=100000000", "--n=100000000")
    assert "GiB of memory" in error_of(run)


def test_sizes_past_the_simulator_are_refused_before_compiling(monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    run = run_tool("gemm-run", EXAMPLE, "--m=2048", "--n=2048", "--k=2048")
    assert "too large to simulate" in error_of(run)
    assert not run.stdout


@pytest.mark.parametrize(("dtype", "epsilon"), [(bfloat16, 2**-7), (np.float32, 2**-23)])
def test_the_tolerance_passes_rounding_and_little_more(dtype, epsilon):
    exact = np.random.default_rng(0).normal(size=(8, 8))
    exact[0, :3] = np.inf, np.nan, 1.5
    rounded = exact.astype(dtype)
    assert compare(rounded, exact, rounded, epsilon, k=64).mismatches == 0
    for wrong in (1.5 + max(3 * epsilon, 1e-5), np.nan, np.inf):
        found = rounded.copy()
        found[0, 2] = wrong
        comparison = compare(found, exact, rounded, epsilon, k=64)
        assert (comparison.mismatches, comparison.worst) == (1, (0, 2))


def test_integers_may_be_off_by_one_only_rarely():
    exact = np.arange(2000)
    for errors, mismatches in [([1], 0), ([2], 1), ([1] * 9, 9)]:
        found = exact + np.pad(errors, (0, exact.size - len(errors)))
        assert compare(found, exact, exact, 0, k=1).mismatches == mismatches
