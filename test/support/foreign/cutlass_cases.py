"""Has nvcc compile one of CUTLASS's kernels to PTX, and runs that on the simulator."""

import ctypes
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility
from support.foreign.problem import Problem, blocked

from gemmc.simulator import Check, encode_tensor_map, load_module

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemmc-tests"
_TYPES = {
    "bf16": "bfloat16_t",
    "e4m3": "float_e4m3_t",
    "e5m2": "float_e5m2_t",
    "e2m1": "float_e2m1_t",
    "s8": "int8_t",
    "u8": "uint8_t",
}
# Of each CUtensorMapDataType in use, the arguments of `encode_tensor_map`.
_MAP_TYPES = {
    0: (1, None),
    1: (2, None),
    3: (4, None),
    7: (4, None),
    9: (2, None),
    13: (1, "packed"),
    14: (1, "padded"),
}
_Sizes, _Box = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
_int, _pointer = ctypes.c_int, ctypes.c_void_p
# CUTLASS emits no tcgen05.fence, copies scales over those that a product may still be reading,
# and waits neither for its last tcgen05.ld nor for its last TMA store.
WAIVED = Check.TCGEN05_FENCE | Check.WAIT_AFTER_LOAD | Check.COPY_AFTER_MMA | Check.STORE_AT_EXIT
# On sm_120 it has TMA refill a stage that ldmatrix has read, with no proxy fence.
_WAIVED_ON_SM120 = Check.FENCE_BEFORE_LOAD | Check.STORE_AT_EXIT


class Case(NamedTuple):
    arch: int
    a: str
    b: str
    m: int
    n: int
    k: int
    scale: str | None = None
    ctas: int = 1


def run(case, waived=WAIVED):
    """Checks a product of three tiles in one cluster, and returns the forms that computed it."""
    m, n, k = case.m, 3 * case.n + -3 * case.n % 128, 8 * case.k
    problem = Problem(m, n, k, case.a, case.b, case.scale)
    arrays = [problem.a.stored, problem.b.stored, problem.c]
    if case.scale:
        arrays += [blocked(problem.a.scales), blocked(problem.b.scales)]
    addresses = (_pointer * 5)(*map(problem.place, arrays))
    folder = compiled("cutlass_gemm.cu", case.arch, _macros(case))
    parameter, launch = ctypes.create_string_buffer(4096), (ctypes.c_uint * 5)()
    prepare = ctypes.CDLL(folder / "host.so").prepare
    size = prepare(addresses, m, n, k, case.ctas, _encode, parameter, launch)
    *grid, threads, shared_bytes = launch
    assert grid == [case.ctas, 1, 1]
    ptx = (folder / "kernel.ptx").read_text()
    module = load_module(ptx)
    module.launch(
        re.search(r"\.entry (\w+)", ptx)[1],
        blocks=case.ctas,
        threads=threads,
        cluster=case.ctas,
        shared_bytes=shared_bytes,
        parameters=[parameter.raw[:size]],
        memory=problem.memory,
        waived=_WAIVED_ON_SM120 if case.arch == 120 else waived,
    )
    problem.check()
    return module.forms


@ctypes.CFUNCTYPE(None, _pointer, _int, _int, _pointer, _Sizes, _Sizes, _Box, _int)
def _encode(destination, type_, rank, address, sizes, strides, box, swizzle):
    if address:  # It also makes a map for a C to add, which is absent.
        size, fp4 = _MAP_TYPES[type_]
        layout = sizes[:rank], strides[: rank - 1], box[:rank], (0, 32, 64, 128)[swizzle]
        encoded = encode_tensor_map(size, address, *layout, fp4=fp4)
        ctypes.memmove(destination, encoded, len(encoded))


def _macros(case):
    macros = {"ARCH": f"Sm{case.arch}", "SCALED": int(bool(case.scale)), "CLUSTER": case.ctas}
    macros |= {"TILE_M": case.m, "TILE_N": case.n, "TILE_K": case.k}
    macros["SUM"] = "int32_t" if case.a in ("s8", "u8") else "float"
    for name, type_ in (("A", case.a), ("B", case.b)):
        family = "nv" if case.scale == "ue4m3" else "mx"
        scaled = f"{family}_float{4 if type_ == 'e2m1' else 8}_t<{_TYPES[type_]}>"
        macros[f"{name}_TYPE"] = scaled if case.scale else _TYPES[type_]
        macros[f"{name}_ALIGNMENT"] = {"bf16": 8, "e2m1": 32}.get(type_, 16)
    return [f"-D{name}={value}" for name, value in macros.items()]


def compiled(name, arch, macros=()):
    """The folder with a file's PTX and its host code. For a product, that takes a minute."""
    cutlass = importlib.metadata.distribution("nvidia-cutlass")
    root, nvcc = cutlass.locate_file("cutlass_library/source"), find_nvidia_binary_utility("nvcc")
    source, arch = Path(__file__).with_name(name), f"compute_{arch}a"
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-w", f"-gencode=arch={arch},code={arch}"]
    flags += ["-DNDEBUG", "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL", *macros]
    inputs = flags, source.read_text(), cutlass.version, importlib.metadata.version("nvidia-nvvm")
    folder = _CACHE / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    if not (folder / "kernel.ptx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        flags += [f"-I{root}/include", f"-I{root}/tools/util/include"]
        flags += ["-shared", "-Xcompiler=-fPIC", f"-L{Path(nvcc).parents[1]}/lib"]
        with tempfile.TemporaryDirectory() as scratch:
            command = [nvcc, *flags, "--keep", source, "-o", folder / "host.so"]
            subprocess.run(command, cwd=scratch, check=True)
            shutil.copy(Path(scratch, source.name).with_suffix(".ptx"), folder / "kernel.ptx")
    return folder
