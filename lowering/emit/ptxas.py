"""Assembles PTX with `ptxas`, and reads its report. It imports no MLIR: cache keys need it."""

from __future__ import annotations

import errno
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gemmc.runtime.errors import Error

_WARNING = re.compile(r"^ptxas.*(?:warning|Potential Performance Loss|\(C\d+\)).*$", re.MULTILINE)
_IN_WHEEL = ("cu13", "bin", "ptxas")
# A heap in huge pages saves ptxas up to a tenth of its time. Other C libraries ignore this.
_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=33554432"}


@dataclass(frozen=True)
class Assembly:
    """Each figure is per thread, and the largest of any function in the PTX."""

    cubin: bytes
    registers: int
    spill_bytes: int
    stack_bytes: int
    warnings: tuple[str, ...]


def find_ptxas() -> str | None:
    """The `nvidia-cuda-nvcc` wheel's `ptxas`, else a CUDA toolkit's, else the one on PATH."""
    return _wheels_ptxas() or _toolkits_ptxas() or shutil.which("ptxas")


def _wheels_ptxas() -> str | None:
    """The usual place, found without the pathfinder, which is slow to import."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (os.path.join(folder, *_IN_WHEEL) for folder in folders)
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def _toolkits_ptxas() -> str | None:
    from cuda.pathfinder import find_nvidia_binary_utility

    path: str | None = find_nvidia_binary_utility("ptxas")
    return path


def identity() -> str:
    """Changes when `ptxas` does, without the cost of running it."""
    path = find_ptxas()
    if path is None:
        return "none"
    status = os.stat(path)
    return f"{os.path.realpath(path)}:{status.st_size}:{status.st_mtime_ns}"


def assemble(ptx: str, target: str) -> Assembly | None:
    """None where there is no `ptxas`: the driver then compiles the PTX when it loads it."""
    ptxas = find_ptxas()
    if ptxas is None:
        return None
    try:
        with tempfile.TemporaryDirectory(prefix="gemmc-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx)
            run = subprocess.run(
                [ptxas, "--verbose", f"--gpu-name={target}", "kernel.ptx", "-o", "kernel.cubin"],
                cwd=folder,
                env=_ALLOCATOR | dict(os.environ),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            if run.returncode != 0 and shutil.disk_usage(folder).free == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if run.returncode != 0:
                report = "\n".join(run.stdout.splitlines()[:10]) or f"status {run.returncode}"
                raise Error(f"{ptxas} cannot assemble the kernel for {target}:\n{report}")
            cubin = Path(folder, "kernel.cubin").read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Error(
                f"cannot write the kernel to {tempfile.gettempdir()}: {error.strerror}; "
                "make room there, or set TMPDIR to another folder"
            ) from None
        raise Error(f"cannot run {ptxas}: {error}") from None
    return Assembly(
        cubin,
        registers=_largest(r"Used (\d+) registers", run.stdout),
        spill_bytes=_largest(r"(\d+) bytes spill stores", run.stdout),
        stack_bytes=_largest(r"(\d+) bytes stack frame", run.stdout),
        warnings=tuple(_WARNING.findall(run.stdout)),
    )


def _largest(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)), default=0)
