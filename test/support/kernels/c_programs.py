"""Builds C against generated headers."""

import ctypes
import shutil
import subprocess
import sys

import pytest

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]


def cuda_include():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    from cuda.pathfinder import find_nvidia_header_directory

    return find_nvidia_header_directory("cudart") or pytest.skip("needs cuda.h")


def compile_c(folder, *words, compiler=("cc", "-std=c99")):
    command = [*compiler, *WARNINGS, "-isystem", cuda_include(), "-I.", *map(str, words)]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def library(folder, source, *words):
    """The driver's functions come from whichever library has been loaded globally."""
    (folder / "library.c").write_text(source)
    compile_c(folder, "-shared", "-fPIC", "library.c", *words, "-lm", "-o", "library.so")
    return ctypes.CDLL(str(folder / "library.so"))
