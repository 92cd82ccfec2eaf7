"""Several devices, through PyTorch's own engine."""

import os
import subprocess
import sys

import pytest
from support.tools import ROOT

torch = pytest.importorskip("torch")


@pytest.mark.thorough
def test_tensor_parallel_layers_run_our_kernels_on_their_shards(tmp_path):
    if sys.platform != "linux" or not torch.distributed.is_gloo_available():
        pytest.skip("it needs gloo on Linux")
    command = [sys.executable, "-m", "support.tensor_parallel", tmp_path / "meeting"]
    # The GPU is hidden before PyTorch is imported, or the forked ranks would inherit its driver.
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "GEMMC_DEVICE": "simulator"}
    env = os.environ | settings
    run = subprocess.run(
        command, cwd=ROOT / "test", env=env, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr
