"""Loading PTX and launching its kernels."""

import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np

from .errors import Check, SimulationError
from .lanes import Array
from .linker import LinkedKernel, link, place_variables
from .machine import Cluster, Launch
from .memory import GlobalSpace, Memory
from .parser import parse
from .scheduler import run_cluster

_MAX_THREADS = 1024
_MAX_CLUSTER = 16


class Module:
    """Decoded PTX. Its `.global` variables keep their values from launch to launch.

    `forms` gathers the forms and layouts of Blackwell's instructions that its launches execute.
    """

    def __init__(self, ptx: str) -> None:
        source = parse(ptx)
        self.forms: set[str] = set()
        self._variables, addresses = place_variables(source)
        self._kernels = {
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
        waived: Check = Check.NONE,
    ) -> None:
        """Runs a kernel to its end, a cluster at a time, in an order that `seed` decides.

        `blocks` counts CTAs, and `progress` gets those done and those in all. Each parameter is its
        raw bytes.
        """
        kernel = self._kernels.get(entry)
        if kernel is None:
            raise SimulationError(f"no kernel `{entry}`: the module has {list(self._kernels)}")
        _check_geometry(kernel, blocks, threads, cluster, shared_bytes)
        launch = Launch(
            ctas=blocks,
            threads=threads,
            cluster_size=cluster,
            dynamic_shared_bytes=shared_bytes,
            shared_end=kernel.dynamic_shared_start + shared_bytes,
            local_bytes=kernel.local_bytes,
            registers=kernel.registers,
            memory=GlobalSpace(memory, _pack(kernel, parameters), self._variables),
            waived=waived,
            forms=self.forms,
        )
        random = Random(seed)
        order = list(range(blocks // cluster))
        random.shuffle(order)
        for done, index in enumerate(order, 1):
            with np.errstate(all="ignore"):  # A GPU raises no floating-point exceptions.
                run_cluster(Cluster(launch, index), kernel.steps, random)
            if progress:
                progress(done * cluster, blocks)


def load_module(ptx: str) -> Module:
    """Parses and decodes `ptx` once. An unknown instruction is an error here."""
    return Module(ptx)


def _check_geometry(
    kernel: LinkedKernel, ctas: int, threads: int, cluster: int, shared_bytes: int
) -> None:
    def require(holds: bool, rule: str, found: int) -> None:
        if not holds:
            raise SimulationError(f"cannot launch `{kernel.function.name}`: {rule}, found {found}")

    declared = {name: math.prod(sizes) for name, sizes in kernel.function.directives.items()}
    most = declared.get("maxntid", _MAX_THREADS)
    require(1 <= threads <= most, f"a CTA has 1 to {most} threads", threads)
    exact = declared.get("reqntid", threads)
    require(threads == exact, f"it needs {exact} threads a CTA", threads)
    require(1 <= cluster <= _MAX_CLUSTER, f"a cluster has 1 to {_MAX_CLUSTER} CTAs", cluster)
    exact = declared.get("reqnctapercluster", cluster)
    require(cluster == exact, f"it needs clusters of {exact} CTAs", cluster)
    require(
        ctas > 0 and ctas % cluster == 0,
        f"the number of CTAs is a positive multiple of {cluster}",
        ctas,
    )
    require(shared_bytes >= 0, "the size of shared memory is not negative", shared_bytes)


def _pack(kernel: LinkedKernel, parameters: Sequence[bytes]) -> Array:
    expected = [place.stop - place.start for place in kernel.parameters]
    found = [len(parameter) for parameter in parameters]
    if found != expected:
        raise SimulationError(
            f"cannot launch `{kernel.function.name}`: "
            f"its parameters have {expected} bytes, found {found}"
        )
    packed = np.zeros(kernel.parameters[-1].stop if expected else 0, np.uint8)
    for place, parameter in zip(kernel.parameters, parameters, strict=True):
        packed[place] = np.frombuffer(parameter, np.uint8)
    return packed
