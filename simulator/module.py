"""Loading PTX and launching its kernels."""

import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np

from .errors import SimulationError
from .lanes import Array
from .machine import Cluster, Launch
from .memory import GlobalSpace, Memory
from .parser import parse
from .program import Program, link, place_variables
from .scheduler import run_cluster

_MAX_THREADS = 1024
_MAX_CLUSTER = 16


class Module:
    """Decoded PTX. Its `.global` variables keep their values from launch to launch."""

    def __init__(self, ptx: str) -> None:
        source = parse(ptx)
        self._variables, addresses = place_variables(source)
        self._programs = {
            name: link(source, function, addresses)
            for name, function in source.functions.items()
            if function.is_entry
        }

    def launch(
        self,
        entry: str,
        *,
        blocks: int,
        threads: int,
        cluster: int,
        shared_bytes: int,
        parameters: Sequence[bytes],
        memory: Memory,
        seed: int = 0,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Runs a kernel to its end, a cluster at a time, in an order that `seed` decides.

        Each parameter is its raw bytes. `progress` gets the blocks done and the blocks in all.
        """
        program = self._programs.get(entry)
        if program is None:
            raise SimulationError(f"no kernel `{entry}`: the module has {list(self._programs)}")
        _check_geometry(program, blocks, threads, cluster, shared_bytes)
        launch = Launch(
            blocks=blocks,
            threads=threads,
            cluster_size=cluster,
            dynamic_shared_bytes=shared_bytes,
            shared_end=program.dynamic_shared_start + shared_bytes,
            local_bytes=program.local_bytes,
            registers=program.registers,
            memory=GlobalSpace(memory, _pack(program, parameters), self._variables),
        )
        random = Random(seed)
        order = list(range(blocks // cluster))
        random.shuffle(order)
        for done, index in enumerate(order, 1):
            with np.errstate(all="ignore"):  # A GPU raises no floating-point exceptions.
                run_cluster(Cluster(launch, index), program.steps, random)
            if progress:
                progress(done * cluster, blocks)


def load_module(ptx: str) -> Module:
    """Parses and decodes `ptx` once. An unknown instruction is an error here."""
    return Module(ptx)


def _check_geometry(
    program: Program, blocks: int, threads: int, cluster: int, shared_bytes: int
) -> None:
    def require(holds: bool, rule: str, found: int) -> None:
        if not holds:
            raise SimulationError(f"cannot launch `{program.function.name}`: {rule}, found {found}")

    declared = {name: math.prod(sizes) for name, sizes in program.function.directives.items()}
    most = declared.get("maxntid", _MAX_THREADS)
    require(1 <= threads <= most, f"a block has 1 to {most} threads", threads)
    exact = declared.get("reqntid", threads)
    require(threads == exact, f"it needs {exact} threads a block", threads)
    require(1 <= cluster <= _MAX_CLUSTER, f"a cluster has 1 to {_MAX_CLUSTER} blocks", cluster)
    exact = declared.get("reqnctapercluster", cluster)
    require(cluster == exact, f"it needs clusters of {exact} blocks", cluster)
    require(
        blocks > 0 and blocks % cluster == 0,
        f"the block count is a positive multiple of {cluster}",
        blocks,
    )
    require(shared_bytes >= 0, "the size of shared memory is not negative", shared_bytes)


def _pack(program: Program, parameters: Sequence[bytes]) -> Array:
    expected = [place.stop - place.start for place in program.parameters]
    found = [len(parameter) for parameter in parameters]
    if found != expected:
        raise SimulationError(
            f"cannot launch `{program.function.name}`: "
            f"its parameters have {expected} bytes, found {found}"
        )
    packed = np.zeros(program.parameters[-1].stop if expected else 0, np.uint8)
    for place, parameter in zip(program.parameters, parameters, strict=True):
        packed[place] = np.frombuffer(parameter, np.uint8)
    return packed
