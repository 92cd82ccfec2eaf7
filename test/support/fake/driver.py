"""A pytest plugin that stands in for `libcuda.so.1`, below the real cuda-python.

So the bindings' own argument conversion is tested too. It has the functions of R535, the oldest
driver that gemmc takes, and launches run on the simulator. The library stays loaded for good, so
only a process of its own may use this plugin.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import threading
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64
from ctypes import c_void_p as pointer
from typing import NamedTuple

from support.fake.libcuda import functions, install

from gemmc import simulator
from gemmc.runtime.views import aligned_bytes

INVALID_VALUE, INVALID_IMAGE, INVALID_CONTEXT, INVALID_PTX, ILLEGAL_ADDRESS = 1, 200, 201, 218, 700
OUT_OF_MEMORY, UNSUPPORTED_PTX_VERSION, CAPTURE_UNSUPPORTED, UNKNOWN = 2, 222, 900, 999
SM_COUNT = 4
BLOCKS_PER_SM = 2
L2_BYTES = 1024
# The attributes of a clock at 1 GHz, and of memory at 1 GB/s.
RATES = {13: 10**6, 36: 10**3, 37: 4000}
LAZY_MODULE = 2**40


class Model(NamedTuple):
    major: int
    minor: int
    shared_bytes: int


# The first takes host arrays.
MODELS = {
    "hopper": Model(9, 0, 227 * 1024),
    "ampere": Model(8, 0, 163 * 1024),
    "orin": Model(8, 7, 163 * 1024),
    "ada": Model(8, 9, 99 * 1024),
    "blackwell": Model(12, 0, 99 * 1024),
    "turing": Model(7, 5, 64 * 1024),
    "b200": Model(10, 0, 227 * 1024),
    "thor": Model(11, 0, 227 * 1024),
}


class Context(NamedTuple):
    device: int
    identity: int
    sms: int = SM_COUNT


class Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = 0


thread = Thread()
contexts = {100 + device: Context(device, device) for device in range(len(MODELS))}
stream_contexts = {}
"""For the streams that have one. Any other belongs to whichever context is current."""
memory = simulator.Memory()
allocations = {}
modules = [None]
entries = [None]
log = []
"""(function, details) for the calls that tests look at."""
captures = {}
"""For each stream that is being captured, the capture's number and the launches so far."""
graphs = {}
events = {}
event_streams = {}
event_contexts = {}
handles = itertools.count(0x1000)
clock = [0.0]


def milliseconds(ptx):
    """What a launch adds to the clock that events read."""
    return 1.0


@contextlib.contextmanager
def capturing(stream):
    """Gives the list that the stream's launches go to instead of running."""
    captures[stream] = next(handles), []
    try:
        yield captures[stream][1]
    finally:
        del captures[stream]


@contextlib.contextmanager
def green_context(handle, sms=SM_COUNT, device=0):
    """Makes a new context current, and then destroys it."""
    contexts[handle] = Context(device, next(handles), sms)
    thread.contexts.append(handle)
    try:
        yield
        assert thread.contexts[-1] == handle
    finally:
        thread.contexts.pop()
        del contexts[handle]


def current():
    return contexts[thread.contexts[-1]]


def export(*types, needs_context=True, unsafe_in_capture=False):
    def register(function):
        def guarded(*args):
            if needs_context and not thread.contexts:
                return INVALID_CONTEXT
            if unsafe_in_capture and captures and thread.capture_mode != 2:
                return CAPTURE_UNSUPPORTED
            try:
                return function(*args) or 0
            except simulator.SimulationError:
                traceback.print_exc()
                return ILLEGAL_ADDRESS
            except Exception:
                traceback.print_exc()
                return UNKNOWN

        functions[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(guarded)

    return register


def store(address, value, kind=c_int):
    kind.from_address(address).value = value


def read(address, kind, count):
    return tuple((kind * count).from_address(address))


def allocate(size):
    """Returns the bytes and their device address."""
    data = aligned_bytes(size)
    data.fill(0xFF)
    address = memory.map(data)
    allocations[address] = data
    return data, address


def host_address(address, size):
    (found,) = [
        data.ctypes.data + address - start
        for start, data in list(allocations.items())
        if start <= address <= start + data.size - size
    ]
    return found


@export(c_uint, needs_context=False)
def cuInit(flags):
    if first := os.environ.get("CUDA_VISIBLE_DEVICES"):
        name, model = list(MODELS.items())[int(first)]
        MODELS.clear()
        MODELS[name] = model
        contexts.clear()
        contexts[100] = Context(0, 0)
    return INVALID_VALUE if flags else 0


@export(pointer, needs_context=False)
def cuDeviceGetCount(count):
    store(count, len(MODELS))


@export(pointer, c_int, needs_context=False)
def cuDeviceGet(device, ordinal):
    store(device, ordinal)


@export(pointer, c_int, c_int, needs_context=False)
def cuDeviceGetName(name, size, device):
    text = list(MODELS)[device].encode() + b"\0"
    ctypes.memmove(name, text, len(text))


@export(pointer, c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(value, attribute, device):
    major, minor, shared_bytes = list(MODELS.values())[device]
    known = {16: SM_COUNT, 38: L2_BYTES, 75: major, 76: minor, 97: shared_bytes, 120: major >= 9}
    store(value, (known | RATES)[attribute])


@export(pointer, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(context, device):
    store(context, 100 + device, pointer)


@export(pointer, needs_context=False)
def cuCtxGetCurrent(context):
    store(context, thread.contexts[-1] if thread.contexts else 0, pointer)


@export(pointer, needs_context=False)
def cuDriverGetVersion(version):
    """A test that wants a green context gets a driver that has them."""
    store(version, 12040 if len(contexts) > len(MODELS) else 12020)


@export(pointer, pointer, needs_context=False)
def cuCtxGetId(context, identity):
    store(identity, contexts[context].identity, c_uint64)


@export(pointer)
def cuCtxGetDevice(device):
    store(device, current().device)


@export(pointer, pointer, c_int, needs_context=False)
def cuCtxGetDevResource(context, resource, kind):
    assert kind == 1 and len(contexts) > len(MODELS)
    store(resource + 96, contexts[context].sms)


@export(pointer, pointer, needs_context=False)
def cuStreamGetCtx(stream, context):
    if stream not in stream_contexts and not thread.contexts:
        return INVALID_CONTEXT
    return store(context, stream_contexts.get(stream) or thread.contexts[-1], pointer)


@export(pointer, needs_context=False)
def cuCtxPushCurrent(context):
    thread.contexts.append(context)


@export(pointer)
def cuCtxPopCurrent(context):
    store(context, thread.contexts.pop(), pointer)


@export(pointer)
def cuThreadExchangeStreamCaptureMode(mode):
    previous, thread.capture_mode = thread.capture_mode, c_int.from_address(mode).value
    store(mode, previous)


def add_module(handle, ptx, form):
    modules.append((ptx, simulator.load_module(ptx), current()))
    log.append(("load", form))
    store(handle, len(modules) - 1, pointer)


@export(pointer, c_char_p, unsafe_in_capture=True)
def cuModuleLoadData(handle, image):
    """Our cubins are PTX behind a tag. One that is "lazy" is refused only later."""
    if image.startswith(b"lazy:"):
        return store(handle, LAZY_MODULE, pointer)
    if not image.startswith(b"cubin:"):
        return INVALID_IMAGE
    return add_module(handle, image.removeprefix(b"cubin:").decode(), "cubin")


@export(pointer, c_char_p, c_uint, pointer, pointer, unsafe_in_capture=True)
def cuModuleLoadDataEx(handle, image, count, options, values):
    if b".version 9." in image:
        return UNSUPPORTED_PTX_VERSION
    if b".version" not in image:
        settings = dict(
            zip(read(options, c_int, count), read(values, c_uint64, count), strict=True)
        )
        message = b"ptxas fatal: missing .version\0"
        ctypes.memmove(settings[5], message, min(len(message), settings[6]))
        return INVALID_PTX
    return add_module(handle, image.decode(), "ptx")


@export(pointer)
def cuModuleUnload(module):
    log.append(("unload", module))


@export(pointer, pointer, c_char_p)
def cuModuleGetFunction(handle, module, name):
    if module == LAZY_MODULE:
        return INVALID_IMAGE
    ptx, code, context = modules[module]
    declared = re.search(rf"\.entry {name.decode()}\((.*?)\)", ptx, re.DOTALL)[1]
    declared = declared.split(",") if declared else []
    cluster = re.search(r"\.reqnctapercluster (\d+)", ptx)
    entries.append(
        {
            "launch": functools.partial(code.launch, name.decode(), memory=memory),
            "context": context,
            "ptx": ptx,
            "sizes": [128 if "[" in p else int(re.search(r"\d+", p)[0]) // 8 for p in declared],
            "cluster": int(cluster[1]) if cluster else 1,
            8: 48 * 1024,  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        }
    )
    return store(handle, len(entries) - 1, pointer)


@export(pointer, c_int, pointer)
def cuFuncGetAttribute(value, attribute, function):
    store(value, entries[function][attribute])


@export(pointer, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    entries[function][attribute] = value


@export(pointer, pointer, c_int, c_size_t)
def cuOccupancyMaxActiveBlocksPerMultiprocessor(count, function, threads, shared_bytes):
    store(count, BLOCKS_PER_SM * (shared_bytes <= entries[function][8]))


@export(pointer, pointer, pointer)
def cuOccupancyMaxActiveClusters(count, function, config):
    entry = entries[function]
    *dimensions, shared_bytes = read(config, c_uint, 7)
    (attributes,), (attribute_count,) = read(config + 40, c_uint64, 1), read(config + 48, c_uint, 1)
    assert min(dimensions) >= 1 and dimensions[0] % entry["cluster"] == 0
    assert attribute_count == 1 and read(attributes, c_int, 1) == (4,)
    size, *others = read(attributes + 8, c_uint, 3)
    assert entry["cluster"] in (1, size) and others == [1, 1]
    store(count, current().sms // size * (shared_bytes <= entry[8]))


@export(pointer, c_int, c_uint, *[pointer] * 5, *[c_int] * 4)
def cuTensorMapEncodeTiled(out, dtype, rank, address, sizes, strides, box, steps, *modes):
    interleave, swizzle, promotion, fill = modes
    sizes, box = read(sizes, c_uint64, rank), read(box, c_uint, rank)
    assert strides and 0 not in sizes and host_address(address, 1)
    if any(value % 16 for value in (address, *read(strides, c_uint64, rank - 1))):
        return INVALID_VALUE
    assert (interleave, fill, read(steps, c_uint, rank)) == (0, 0, (1,) * rank)
    log.append(("tensor map", (0, 64, 128, 256)[promotion]))
    encoded = simulator.encode_tensor_map(
        *({0: 1, 1: 2, 2: 4, 4: 8, 11: 4}[dtype], address, sizes),
        *(read(strides, c_uint64, rank - 1), box, (0, 32, 64, 128)[swizzle]),
        tf32=dtype == 11,
    )
    # Real drivers set this bit on Blackwell for some tensors that are too small for it.
    is_blackwell = list(MODELS.values())[current().device].major >= 10
    ctypes.memmove(
        out, (int.from_bytes(encoded, "little") | is_blackwell << 85).to_bytes(128, "little"), 128
    )


def large_tensor_bits():
    """Bit 85 of each tensor map of the last launch."""
    parameters = next(details for name, details in log[::-1] if name == "launch")["parameters"]
    return [int.from_bytes(each, "little") >> 85 & 1 for each in parameters if len(each) == 128]


@export(pointer, pointer, pointer, pointer)
def cuLaunchKernelEx(config, function, parameters, extra):
    entry = entries[function]
    blocks, y, z, threads, ty, tz, shared = read(config, c_uint, 7)
    (stream,) = read(config + 32, c_uint64, 1)
    assert (y, z, ty, tz, extra) == (1, 1, 1, 1, None)
    assert shared <= entry[8] and entry["context"] == current()
    assert stream_contexts.get(stream, thread.contexts[-1]) == thread.contexts[-1]
    pointers = read(parameters, c_uint64, len(entry["sizes"]))
    values = list(map(ctypes.string_at, pointers, entry["sizes"]))
    (attributes,), (early,) = read(config + 40, c_uint64, 1), read(config + 48, c_uint, 1)
    assert not early or (early, *read(attributes, c_int, 3)[::2]) == (1, 6, 1)

    def launch():
        clock[0] += milliseconds(entry["ptx"])
        shape = {"blocks": blocks, "threads": threads, "cluster": entry["cluster"]}
        entry["launch"](**shape, shared_bytes=shared, parameters=values)

    details = {"stream": stream, "blocks": blocks, "parameters": values, "early": bool(early)}
    log.append(("launch", details | {"context": thread.contexts[-1]}))
    if stream in captures:
        captures[stream][1].append(launch)
    else:
        launch()


@export(pointer, c_uint)
def cuStreamCreate(stream, flags):
    assert flags == 1
    store(stream, next(handles), pointer)


@export(pointer)
def cuStreamDestroy(stream):
    assert stream not in captures


@export(*[pointer] * 6)
def cuStreamGetCaptureInfo_v2(stream, status, identity, *others):
    assert others == (None, None, None)
    store(status, stream in captures)
    if stream in captures:
        store(identity, captures[stream][0], c_uint64)


@export(pointer, c_int)
def cuStreamBeginCapture(stream, mode):
    assert mode == 2
    captures[stream] = next(handles), []
    thread.mode_before_capture, thread.capture_mode = thread.capture_mode, mode


@export(pointer, pointer)
def cuStreamEndCapture(stream, graph):
    identity, graphs[identity] = captures.pop(stream)
    thread.capture_mode = thread.mode_before_capture
    store(graph, identity, pointer)


@export(pointer, pointer, c_uint64)
def cuGraphInstantiateWithFlags(executable, graph, flags):
    graphs[handle := next(handles)] = graphs[graph]
    store(executable, handle, pointer)


@export(pointer, pointer)
def cuGraphLaunch(executable, stream):
    for launch in graphs[executable]:
        launch()


@export(pointer)
def cuGraphDestroy(graph):
    del graphs[graph]


@export(pointer)
def cuGraphExecDestroy(executable):
    del graphs[executable]


@export(pointer, c_uint)
def cuEventCreate(event, flags):
    store(event, next(handles), pointer)


@export(pointer, pointer)
def cuEventRecord(event, stream):
    events[event], event_streams[event] = clock[0], stream or 0
    event_contexts[event] = thread.contexts[-1]


@export(pointer, pointer, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    log.append(("wait", (stream or 0, event_streams[event])))
    log.append(("contexts of a wait", (thread.contexts[-1], event_contexts[event])))


@export(pointer, unsafe_in_capture=True)
def cuEventSynchronize(event):
    if threading.current_thread() is threading.main_thread():
        log.append(("synchronize", event_streams[event]))


@export(pointer, pointer, pointer)
def cuEventElapsedTime(elapsed, start, end):
    store(elapsed, events[end] - events[start], ctypes.c_float)


@export(pointer)
def cuEventDestroy(event):
    del events[event]


@export(unsafe_in_capture=True)
def cuCtxSynchronize():
    log.append(("synchronize", "all"))


@export(pointer, unsafe_in_capture=True)
def cuStreamSynchronize(stream):
    log.append(("synchronize", stream or 0))


@export(pointer, c_size_t, unsafe_in_capture=True)
def cuMemAlloc(address, size):
    return store(address, allocate(size)[1], c_uint64) if size else INVALID_VALUE


@export(c_uint64)
def cuMemFree(address):
    del allocations[address]


@export(c_uint64, pointer, c_size_t)
def cuMemcpyHtoD(device, host, size):
    ctypes.memmove(host_address(device, size), host, size)


@export(pointer, c_uint64, c_size_t)
def cuMemcpyDtoH(host, device, size):
    ctypes.memmove(host, host_address(device, size), size)


@export(c_uint64, pointer, c_size_t, pointer)
def cuMemcpyHtoDAsync(device, host, size, stream):
    assert stream not in captures, "a replay would read the host's memory again"
    log.append(("upload", stream or 0))
    ctypes.memmove(host_address(device, size), host, size)


@export(c_uint64, c_uint64, c_size_t, pointer)
def cuMemcpyDtoDAsync(destination, source, size, stream):
    ctypes.memmove(host_address(destination, size), host_address(source, size), size)


@export(pointer, pointer)
def cuMemcpy2DAsync(request, stream):
    fields = read(request, c_uint64, 16)
    (source, source_pitch), (target, target_pitch) = (fields[4:7:2], fields[11:14:2])
    width, height = fields[14:]
    assert min(source_pitch, target_pitch) >= width
    for row in range(height):
        to, start = target + row * target_pitch, source + row * source_pitch
        ctypes.memmove(host_address(to, width), host_address(start, width), width)


@export(c_uint64, ctypes.c_ubyte, c_size_t, pointer)
def cuMemsetD8Async(device, value, size, stream):
    log.append(("memset", stream or 0))
    ctypes.memset(host_address(device, size), value, size)


install()
