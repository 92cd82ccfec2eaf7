"""Runs small kernels, written in PTX, on the simulator. ptxas must accept each of them first."""

import functools
import os
import re
import struct
import subprocess
from typing import NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility

from gemmc.simulator import Memory, encode_tensor_map, load_module


class Tiled(NamedTuple):
    """An array passed as a tensor map. `box` has NumPy's order of axes."""

    array: np.ndarray
    box: tuple
    swizzle: int = 0
    tf32: bool = False
    columns: int | None = None  # If the map's rows are shorter than the array's.


def kernel(body, arguments=(), header="", target="sm_90a"):
    """Wraps `body`, which may use these registers:

    %arg0...  the arguments: global addresses, or generic addresses of tensor maps
    %t, %b    the thread and the block; %smem: the address of dynamic shared memory
    %p0..., %h0..., %r0..., %d0...   free predicates and 16-, 32- and 64-bit registers
    """
    parameters, loads = [], []
    for i, argument in enumerate(arguments):
        if isinstance(argument, Tiled):
            parameters.append(f".param .align 64 .b8 param{i}[128]")
            loads.append(f"mov.u64 %arg{i}, param{i}; cvta.param.u64 %arg{i}, %arg{i};")
        else:
            parameters.append(f".param .u64 param{i}")
            loads.append(f"ld.param.u64 %arg{i}, [param{i}];")
    return f"""
.version {8.7 if target == "sm_90a" else 8.8}
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
{header}
.visible .entry test({", ".join(parameters)}) {{
  .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %b, %smem; .reg .b64 %d<16>, %arg<8>;
  mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %smem, dynamic;
  {" ".join(loads)}
{body}
  ret;
}}
"""


@functools.cache
def assembled(ptx):
    """Loads `ptx`, having checked that it is real PTX wherever there is a ptxas to ask."""
    if ptxas := find_nvidia_binary_utility("ptxas"):
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [ptxas, f"-arch={target}", "-O0", "-o", os.devnull, "--input-as-string", ptx]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    return load_module(ptx)


class Scratch(np.ndarray):
    """A view of this type is mapped as a workspace is."""


def run(
    body,
    *arguments,
    threads=32,
    blocks=1,
    cluster=1,
    shared=1024,
    header="",
    target="sm_90a",
    **options,
):
    memory = Memory()
    assembled(kernel(body, arguments, header, target)).launch(
        "test",
        blocks=blocks,
        threads=threads,
        cluster=cluster,
        shared_bytes=shared,
        parameters=[_parameter(memory, argument) for argument in arguments],
        memory=memory,
        **options,
    )


def _parameter(memory, argument):
    array = argument.array if isinstance(argument, Tiled) else argument
    address = memory.map(array.reshape(-1).view(np.uint8), scratch=isinstance(array, Scratch))
    if not isinstance(argument, Tiled):
        return struct.pack("Q", address)
    sizes = (argument.columns or array.shape[-1], *array.shape[-2::-1])
    strides, box = array.strides[-2::-1], argument.box[::-1]
    return encode_tensor_map(
        array.itemsize, address, sizes, strides, box, argument.swizzle, argument.tf32
    )


def aligned(values, dtype=None):
    """A copy of `values` at a multiple of 256 bytes, as a device allocation would be."""
    values = np.asarray(values, dtype)
    raw = np.zeros(values.nbytes + 256, np.uint8)
    start = -raw.ctypes.data % 256
    result = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    result[...] = values
    return result


def zeros(shape, dtype=np.uint32):
    return aligned(np.zeros(shape, dtype))


def evaluate(code, dtype, *inputs, **options):
    """Runs `code` in one thread for each element: from x, y and z it computes out."""
    out = zeros(len(inputs[0]), dtype)
    arrays = [out, *map(aligned, inputs)]
    lines = []
    for i, (name, array) in enumerate(zip(["out", "x", "y", "z"], arrays, strict=False)):
        bits = 8 * array.itemsize
        lines.append(f".reg .b{bits} {name}; mad.wide.u32 %arg{i}, %t, {bits // 8}, %arg{i};")
        lines.append(f"ld.global.b{bits} {name}, [%arg{i}];")
    lines += [code, f"st.global.b{8 * out.itemsize} [%arg0], out;"]
    run("\n".join(lines), *arrays, threads=len(out), **options)
    return out


def without(text, part):
    """Breaks a kernel by dropping `part`."""
    assert part in text
    return text.replace(part, "")
