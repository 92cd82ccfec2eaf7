"""gemm-profile from end to end: on the simulator, on a fake driver and on a GPU."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.tools import EXAMPLE, ROOT, error_of

from gemmc.runtime import gpu_unavailable_reason

SMALL = "--m=16 --n=24 --k=64"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(flags, module="gemmc.tools.profile.main"):
    return [sys.executable, "-m", module, *flags.split()]


def profile(flags, **how):
    return subprocess.run(command(flags, **how), capture_output=True, text=True, timeout=300)


def rows_in(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def printed_rows(run):
    assert run.returncode == 0, run.stderr
    tables = run.stdout.split("CSV Results:\n\n")[1:]
    return [row for each in tables for row in csv.DictReader(each.split("\n\n")[0].splitlines())]


def test_mixed_input_gives_a_verified_row_and_the_usual_labels(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    run = profile(
        "--operation=Gemm --accum=f32 --m 16 --n=24 --k=64 --A=f16:column --B=e5m2 --C=f16 "
        "--alpha=2 --beta=-1 --providers=cutlass --output=out.csv --save-workspace=always"
    )
    assert run.returncode == 0, run.stderr
    (row,) = rows_in("out.gemm.csv")
    found = [row[x] for x in ("Provider", "Disposition", "B", "Runtime", "GB/s", "GFLOPs")]
    assert found == ["gemmc", "passed", "fe5m2:column", "", "", ""]
    assert re.findall(r"^ +([\w /]+):", run.stdout, re.MULTILINE) == [
        *("Problem ID", "Provider", "OperationKind", "Operation", "Status", "Verification"),
        *("Disposition", "reference_host", "Note", "Arguments", "Bytes", "FLOPs", "FLOPs/Byte"),
    ]
    assert "Defaults: --B=fe5m2:column --C=f16:row --D=f16:row\n" in run.stdout
    a, b, c, d = (np.loadtxt(f"{row['Operation']}_gemmc_{x}.mat", delimiter=",") for x in "ABCD")
    np.testing.assert_allclose(d, 2 * a @ b - c, atol=0.01)


def test_problems_that_share_a_kernel_each_save_their_tensors(tmp_path):
    flags = "--m=2,3 --n=8 --k=16 --config=tile=64x8x64 --save-workspace=always"
    first, second = printed_rows(profile(flags))
    name = first["Operation"]
    assert second["Operation"] == name
    saved = (np.loadtxt(f"{name}_gemmc_D{end}.mat", delimiter=",") for end in ("", "_problem2"))
    assert [each.shape for each in saved] == [(2, 8), (3, 8)]


def test_a_test_list_runs_every_operation_and_a_row_without_a_kernel_fails_the_run(tmp_path):
    (tmp_path / "tests.csv").write_text(
        "kernel,m,n,k,problem-sizes,scale_vec_size_k\n"
        "cutlass_simt_sgemm,8,8,8\n"
        "*e4m3*,,,,[24x16x64][8x8x32]\n"
        "*bf16*s4*,9,16,101,,64\n"
    )
    run = profile("--testlist-file=tests.csv --output=o --verbose=false")
    assert "no kernel for tests.csv:2: every gemmc kernel is a tensorop" in error_of(run)
    found = [rows_in(f"o.{kind}gemm.csv") for kind in ("grouped_", "blockwise_")]
    assert [(row["Problem"], row["Disposition"]) for (row,) in found] == [
        (number, "passed") for number in "23"
    ]


def test_an_interrupted_sweep_of_a_users_function_keeps_its_rows():
    flags = f"{EXAMPLE} --m=1:8 --n=16 --k=16:4096:16 --cta_m=64 --cta_n=16 --cta_k=64"
    with subprocess.Popen(
        command(f"{flags} --output=o --junit-output=o"),
        stdout=subprocess.PIPE,
        text=True,
        # A shell's background job ignores the signal, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if "Problem ID: 2" in line)
        process.send_signal(signal.SIGINT)
        assert "Wrote results to 'o.gemm.csv'" in process.stdout.read()
    assert process.returncode == 130
    rows = rows_in("o.gemm.csv")
    assert len(rows) >= 2 and {row["Disposition"] for row in rows} == {"passed"}
    assert "_linear_gelu_" in rows[0]["Operation"]


@pytest.fixture
def fake_gpu(tmp_path, monkeypatch):
    if gpu_unavailable_reason() is None or not shutil.which("cc"):
        pytest.skip("the fake driver needs a C compiler, and no real one")
    paths = filter(None, [str(ROOT / "test"), os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GEMMC_DEVICE", "cuda")


@pytest.mark.usefixtures("fake_gpu")
def test_further_launches_are_timed_together_and_their_product_counts_once(tmp_path):
    (tmp_path / "rows.py").write_text(
        "def centred(x, w):\n    y = x @ w.T\n    return y - y.max(axis=1, keepdims=True)\n"
    )
    run = profile(
        f"rows.py:centred {SMALL} --config=tile=64x8x64,split_k=1 --workspace-count=1 "
        "--warmup-iterations=0 --profiling-iterations=1",
        module="support.fake.profiler_gpu",
    )
    (row,) = printed_rows(run)
    # The fake driver takes 8 ms for each launch of this module.
    assert (row["Disposition"], row["Runtime"]) == ("passed", "24")
    assert int(row["Flops"]) == 2 * 16 * 24 * (64 + 1)
    assert "a call runs 3 kernels" in run.stdout


@pytest.mark.usefixtures("fake_gpu")
def test_a_group_keeps_to_sm_count_by_a_launch_for_each_wave():
    run = profile(
        "--problem-sizes=[16x8x32][8x24x16] --sm-count=2 --config=tile=64x8x64,cluster=1x1 "
        "--workspace-count=1 --warmup-iterations=0 --profiling-iterations=1",
        module="support.fake.profiler_gpu",
    )
    assert [(row["Disposition"], row["Runtime"]) for row in printed_rows(run)] == [("passed", "16")]


@pytest.mark.usefixtures("fake_gpu")
def test_a_search_survives_a_crash_times_cublas_and_is_remembered(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    problem = f"{SMALL} --A=f16:column --beta=2 --batch_count=2"
    problem += " --config=schedule=cooperative,swap_ab=false,warps=4x1,cluster=1x1,split_k=1"
    search = f"{problem} --enable-kernel-performance-search --candidates=4"
    planned = profile(f"{search} --mode=dry_run", module="support.fake.profiler_gpu")
    widths = [int(row["cta_n"]) for row in printed_rows(planned)]
    fastest, crashing = min(widths), max(widths)
    assert fastest < crashing
    monkeypatch.setenv("CRASHING_WIDTH", str(crashing))
    run = profile(
        f"{search} --providers=cublas "
        "--warmup-iterations=0 --profiling-iterations=1 --output=o --plot=p.png",
        module="support.fake.profiler_gpu",
    )
    assert f"{widths.count(crashing)} of 4 rows did not pass" in error_of(run)
    found = {
        (x["Provider"], x["cta_n"], x["Disposition"], x["Runtime"]) for x in rows_in("o.gemm.csv")
    }
    assert found == {
        *(("gemmc", str(width), "passed", str(width)) for width in widths if width != crashing),
        ("gemmc", str(crashing), "failed", ""),
        ("cuBLAS", "", "passed", "32"),
    }
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    store = json.loads((tmp_path / "tuning.json").read_text())
    (winner,) = store["winners"]
    assert winner["config"]["tile"][1] == fastest
    winner["config"]["stages"] = 3
    (tmp_path / "tuning.json").write_text(json.dumps(store))
    later = profile(f"{problem} --mode=dry_run --explain", module="support.fake.profiler_gpu")
    assert [(row["stages"], row["Disposition"]) for row in printed_rows(later)] == [
        ("3", "not_run")
    ]
    assert "it won a search" in later.stdout and "Illegal configs" in later.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "peers"),
    [
        ("--m=1000 --n=1032 --k=8200 --A=f16:* --B=f16:* --C=f32:* --alpha=2 --beta=1", 8),
        ("--m=300 --n=512 --k=4096 --A=* --B=*", 6),
        ("--problem-sizes=[640x1280x256][16x8x8] --beta=0,1", 2),
        ("--operation=blockwise_gemm --m=1500 --n=2112 --k=7168", 0),
    ],
)
def test_rows_are_verified_and_timed_on_a_gpu(flags, peers):
    run = profile(f"{flags} --providers=cublas --sleep-duration=0 --profiling-iterations=10")
    rows = [row for row in printed_rows(run) if row["Disposition"] != "not_supported"]
    assert {row["Disposition"] for row in rows} == {"passed"}
    assert all(float(row["GFLOPs"]) > 0 for row in rows)
    if "not installed" not in run.stderr:
        assert sum(row["Provider"] == "cuBLAS" for row in rows) >= peers


def test_a_block_scaled_pair_is_verified(monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    # So many rows that the check takes a sample, with its bricks of scales.
    run = profile("--kernels=*sm100*ue4m3xe2m1*256x128x256*2sm* --m=1100 --n=40 --k=96")
    (row,) = printed_rows(run)
    found = [row[x] for x in ("OperationKind", "Disposition", "cta_m", "inst_m", "Bytes")]
    assert found == ["block_scaled_gemm", "passed", "256", "256", str(1140 * 48 + 1100 * 40 * 2)]
    assert "on a sample of m=" in run.stdout


@pytest.mark.thorough
def test_a_sparse_product_is_verified_and_its_name_runs_it_again():
    (row,) = printed_rows(profile(f"--operation=spgemm --A=e4m3 {SMALL}"))
    assert (row["Disposition"], row["gemm_kind"], row["inst_k"]) == ("passed", "spgemm", "64")
    # Each element of A takes half of its own bits, and one of metadata.
    assert int(row["Bytes"]) == 16 * 64 * 5 // 8 + 24 * 64 + 16 * 24 * 2
    (again,) = printed_rows(profile(f"--mode=dry_run --kernels={row['Operation']} {SMALL}"))
    assert (again["OperationKind"], again["Operation"]) == ("spgemm", row["Operation"])
