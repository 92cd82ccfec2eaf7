"""Runs one of Triton's kernels on the simulator."""

import functools
import multiprocessing
import os
import struct
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from support.foreign.problem import Problem, blocked

from gemmc.simulator import Check, encode_tensor_map, load_module

_TILES, _STEPS = 2, 3
# Triton emits no tcgen05.fence, lets TMA overwrite the address of its tensor memory with no proxy
# fence, and copies scales over those that a product may still be reading.
WAIVED = Check.TCGEN05_FENCE | Check.FENCE_BEFORE_LOAD | Check.COPY_AFTER_MMA


class Case(NamedTuple):
    arch: int
    kernel: str
    a: str
    b: str
    m: int
    n: int
    k: int
    scale: str | None = None
    mn_major: str = ""  # "a" or "b". With both, a wrong order of K would cancel.
    specialize: bool = False
    ctas: int = 1
    swizzle: int = 128  # This and the rest are for the explicit kernel.
    load: str = "16x256b"
    copies_a: bool = False  # To tensor memory.


def run(case, waived=WAIVED):
    """Checks the product, and returns the forms that computed it."""
    cache = os.path.join(os.environ["GEMMC_CACHE_DIR"], "triton")
    ptx, types, layouts, launch = _compiler().submit(_compile, case, cache).result()
    n, k = _TILES * case.n, _STEPS * case.k
    problem = Problem(case.m, n, k, case.a, case.b, case.scale)
    parameters = []
    for name, array in _arrays(case, problem).items():
        if types[name].startswith("*"):
            parameters.append(struct.pack("Q", problem.place(array)))
        else:
            parameters += _descriptor(array, problem.place(array), layouts.pop(0))
    # The last two point to scratch memory, which these kernels do not use.
    parameters += [struct.pack("i", n), struct.pack("i", k), bytes(8), bytes(8)]
    module = load_module(ptx)
    module.launch(
        **launch,
        blocks=_TILES * case.ctas,
        cluster=case.ctas,
        parameters=parameters,
        memory=problem.memory,
        waived=waived if case.arch in (100, 103) else Check.NONE,
    )
    problem.check()
    return module.forms


@functools.cache
def _compiler():
    """Triton brings an LLVM of its own and reports its leaks at exit, so it gets a process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def stop_compiler():
    """Parallel workers may end without their exit handlers, which would leave it running."""
    _compiler().shutdown()
    _compiler.cache_clear()


def _compile(case, cache):
    from support.foreign.triton_compiler import compile_case

    return compile_case(case, cache)


def _arrays(case, problem):
    """In the order of the kernels' arguments."""
    factors = {"a": problem.a, "b": problem.b}
    arrays = {name: factor.stored for name, factor in factors.items()} | {"c": problem.c}
    if case.mn_major:
        arrays[case.mn_major] = arrays[case.mn_major].T.copy()
    if case.scale:
        for name, (_, scales, _) in factors.items():
            arrays[f"{name}_scales"] = blocked(scales) if case.kernel == "tensor_maps" else scales
    return arrays


def _descriptor(array, address, layout):
    """A tensor map, then its sizes, then its strides in elements."""
    sizes, fp4 = [*array.shape[::-1]], "padded" if layout["fp4_padded"] else None
    sizes[0] *= 2 if fp4 else 1
    box, swizzle = layout["block_size"][::-1], (0, 32, 64, 128)[layout["swizzle"]]
    strides = array.strides[-2::-1]
    return [
        encode_tensor_map(array.itemsize, address, sizes, strides, box, swizzle, fp4=fp4),
        *(struct.pack("i", size) for size in array.shape),
        *(struct.pack("q", stride // array.itemsize) for stride in array.strides),
    ]
