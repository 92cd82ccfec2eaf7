"""With this folder on PYTHONPATH, every process gets the fake driver. See processes.py."""

import os
import sys
import time

from support.fake import driver

from gemmc import simulator


def break_the_check(fault):
    from gemmc.tools.check import native_kernels

    def launch(module, *arguments, **options):
        """Otherwise it leaves the result unwritten."""
        if fault == "hang":
            time.sleep(100)

    def cuMemAlloc(*arguments):
        return driver.OUT_OF_MEMORY

    def cuModuleLoadDataEx(*arguments):
        return driver.UNSUPPORTED_PTX_VERSION

    if refusal := {"no memory": cuMemAlloc, "old driver": cuModuleLoadDataEx}.get(fault):
        driver.export()(refusal)
    if fault:
        simulator.Module.launch = launch
    # One small kernel shows how a check ends, and the simulator takes a minute for them all.
    bf16, small = native_kernels.Operand("bf16"), {"tile": (128, 32, 64), "stages": 2}
    case = native_kernels.Case("bf16", bf16, bf16, small | {"atom": "tcgen05.m128k16"})
    native_kernels.cases_for = lambda target: [case]


if "native_kernels" in " ".join(sys.orig_argv[:3]):
    break_the_check(os.environ.get("FAKE_FAULT", ""))
