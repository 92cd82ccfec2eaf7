"""Loads a variant's code into the current CUDA context, and asks how much of it fits."""

from __future__ import annotations

import re
from typing import Any

from gemmc.runtime.devices.architectures import Capability, capability_of
from gemmc.runtime.devices.driver import bindings, call, cuda_version, failure
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Launch, Variant

_LOG_BYTES = 4096
_PORTABLE_CLUSTER = 8
# A kernel that does nothing, to ask the driver about.
_PROBE = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe()\n{\nret;\n}\n\0"
_VERSION = r"version \d+\.\d+"


def load_module(variant: Variant, capability: Capability) -> Any:
    """The cubin where it suits the GPU and the driver; otherwise the driver compiles the PTX."""
    cuda = bindings()
    if variant.cubin and capability_of(variant.target)[0] == capability[0]:
        status, module = cuda.cuModuleLoadData(variant.cubin)
        # A driver that loads lazily may look at the code only when a function is asked for.
        names = (launch.entry.encode() for launch in variant.launches)
        if not status and not any(cuda.cuModuleGetFunction(module, name)[0] for name in names):
            return module
        if not status:
            cuda.cuModuleUnload(module)
    log = bytearray(_LOG_BYTES)
    options = [
        cuda.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
        cuda.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ]
    image = variant.ptx.encode() + b"\0"
    status, module = cuda.cuModuleLoadDataEx(image, len(options), options, [log, len(log)])
    if status == cuda.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        raise Error(
            f"the driver, for CUDA {cuda_version()}, is too old for this kernel's PTX "
            f"({', '.join(re.findall(_VERSION, variant.ptx))}); update it, or compile for sm_86 "
            "or sm_80, whose kernels need only CUDA 12.2"
        )
    if status:
        details = log.partition(b"\0")[0].decode(errors="replace").strip()
        raise Error(
            f"the driver cannot compile the PTX for {variant.target}: "
            f"{failure('cuModuleLoadDataEx', status)}\n{details}".rstrip()
        )
    return module


def load_function(module: Any, variant: Variant, launch: Launch) -> Any:
    _check_parameter_count(variant.ptx, launch)
    attribute = bindings().CUfunction_attribute
    function = call("cuModuleGetFunction", module, launch.entry.encode())
    # Launches may share a function, so its limit only ever grows.
    shared_limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if launch.shared_bytes > call("cuFuncGetAttribute", shared_limit, function):
        call("cuFuncSetAttribute", function, shared_limit, launch.shared_bytes)
    if launch.cluster > _PORTABLE_CLUSTER:
        large_clusters = attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        call("cuFuncSetAttribute", function, large_clusters, 1)
    return function


def _check_parameter_count(ptx: str, launch: Launch) -> None:
    """The driver follows one pointer for each parameter of the code, whatever we supply."""
    declaration = re.search(rf"\.entry\s+{re.escape(launch.entry)}\s*\(([^)]*)\)", ptx)
    if declaration is None:
        raise Error(f"the PTX has no entry named {launch.entry}")
    declared, described = declaration[1].count(".param"), len(launch.parameters)
    if declared != described:
        raise Error(f"{launch.entry} has {declared} parameters, but its launch has {described}")


def resident_clusters(function: Any, launch: Launch, sm_count: int) -> int:
    if launch.cluster == 1:
        per_sm = call(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor",
            *(function, launch.threads, launch.shared_bytes),
        )
        return int(per_sm) * sm_count
    return _active_clusters(function, launch.cluster, launch.threads, launch.shared_bytes, sm_count)


def cluster_counts(shared_bytes: int, sm_count: int) -> tuple[int, ...]:
    """How many clusters of 2 to 8 CTAs run at once, if each CTA takes that much shared memory."""
    cuda = bindings()
    status, module = cuda.cuModuleLoadDataEx(_PROBE, 0, [], [])
    if status:
        # A driver without its PTX compiler still runs cubins, and SMs always come in pairs.
        return (sm_count // 2, *[0] * (_PORTABLE_CLUSTER - 2))
    function = call("cuModuleGetFunction", module, b"probe")
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", function, limit, shared_bytes)
    sizes = range(2, _PORTABLE_CLUSTER + 1)
    return tuple(_active_clusters(function, size, 128, shared_bytes, sm_count) for size in sizes)


def _active_clusters(function: Any, ctas: int, threads: int, shared_bytes: int, sms: int) -> int:
    cuda = bindings()
    cluster = cuda.CUlaunchAttribute()
    cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = cluster.value.clusterDim
    size.x, size.y, size.z = ctas, 1, 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas * sms, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = [cluster], 1
    return int(call("cuOccupancyMaxActiveClusters", function, config))
