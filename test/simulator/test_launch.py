"""The interface: loading, launch geometry, seeds, progress and tensor maps."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from support.kernels.ptx import assembled, kernel, run, zeros

from gemmc.simulator import Memory, SimulationError, encode_tensor_map, load_module


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("frobnicate.b32 %r0;", "unknown instruction frobnicate.b32"),
        ("add.sat.s32 %r0, %r0, 1;", r"unknown instruction: \.sat"),
        ("add.s32 %r0, %nowhere, 1;", "unknown name"),
        ("add.s32 %r0, 1;", "expected 3 operands"),
        ("ld.global.u32 %r0;", "wrong number of operands"),
        ("bra NOWHERE;", "unknown label"),
        ("# what", "cannot parse"),
    ],
)
def test_what_cannot_be_decoded_is_named(body, message):
    with pytest.raises(SimulationError, match=f"PTX line 11.*{message}"):
        load_module(kernel(body))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"entry": "other"}, "no kernel `other`"),
        ({"threads": 128}, "1 to 64 threads"),
        ({"cluster": 1}, "clusters of 2 CTAs"),
        ({"blocks": 3}, "multiple of 2"),
        ({"parameters": [bytes(8)]}, r"\[4\] bytes, found \[8\]"),
    ],
)
def test_a_launch_must_fit_the_kernel(change, message):
    module = load_module(".entry k(.param .u32 n) .maxntid 64, 1, 1 .reqnctapercluster 2 { ret; }")
    launch = {"entry": "k", "blocks": 2, "threads": 64, "cluster": 2, "parameters": [bytes(4)]}
    module.launch(**launch, shared_bytes=0, memory=Memory())
    with pytest.raises(SimulationError, match=message):
        module.launch(**launch | change, shared_bytes=0, memory=Memory())


def test_the_seed_decides_the_order_of_ctas_and_warps():
    def order(seed):
        out = zeros(16)
        body = """
          and.b32 %r0, %t, 31; setp.ne.u32 %p0, %r0, 0; @%p0 ret;
          atom.global.add.u32 %r0, [%arg0], 1; mad.wide.u32 %d0, %r0, 4, %arg1;
          mad.lo.u32 %r1, %b, 128, %t; st.global.u32 [%d0], %r1;"""
        run(body, zeros(1), out, blocks=4, threads=128, seed=seed)
        return out.tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(0, 512, 32))


TWO_KERNELS = """
.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
.visible .entry increment(.param .u64 data) {
  .reg .b32 %r<2>; .reg .b64 %d<2>;
  ld.param.u64 %d0, [data]; bra END;
END:
  st.shared.u32 [dynamic], 1; red.global.add.u32 [%d0], 1;
}
.visible .entry scale(.param .u32 factor, .param .u64 data) {
  .reg .b32 %r<2>; .reg .b64 %d<2>; .reg .pred %p;
  ld.param.u64 %d0, [data]; ld.param.u32 %r0, [factor]; setp.ne.u32 %p, %r0, 0; @%p bra END;
  ld.shared.u32 %r0, [dynamic];
END:
  ld.global.u32 %r1, [%d0]; mul.lo.u32 %r1, %r1, %r0; st.global.u32 [%d0], %r1;
}
"""


def test_launches_of_two_kernels_share_global_memory_only():
    module, memory, data = assembled(TWO_KERNELS), Memory(), zeros(1)
    address = struct.pack("Q", memory.map(data.view(np.uint8)))
    geometry = {"threads": 1, "cluster": 1, "shared_bytes": 4, "memory": memory}
    for _ in range(2):
        module.launch("increment", blocks=3, parameters=[address], **geometry)
        module.launch("scale", blocks=1, parameters=[struct.pack("I", 10), address], **geometry)
    assert data[0] == 330
    with pytest.raises(SimulationError, match="uninitialised shared memory"):
        module.launch("scale", blocks=1, parameters=[bytes(4), address], **geometry)


def test_progress_counts_ctas():
    calls = []
    run("", blocks=4, cluster=2, progress=lambda *counts: calls.append(counts))
    assert calls == [(2, 4), (4, 4)]


def test_a_device_address_is_aligned_like_the_host_s():
    buffer = np.zeros(64, np.uint8)[3:]
    assert Memory().map(buffer) % 256 == buffer.ctypes.data % 256
    with pytest.raises(SimulationError, match="contiguous"):
        Memory().map(buffer[::2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 8}, "address is a multiple of 16"),
        ({"sizes": [0, 4]}, "a size is 1 to"),
        ({"strides": [24]}, "stride is a multiple of 16"),
        ({"strides": []}, "1 strides"),
        ({"box": [8, 257]}, "1 to 256"),
        ({"box": [4, 4]}, "row is a multiple of 16 bytes"),
        ({"swizzle": 64}, "fits the 64-byte swizzle"),
        ({"tf32": True}, "a tf32 element has 4 bytes"),
    ],
)
def test_tensor_map_rules(change, message):
    valid = {"address": 16, "sizes": [9, 4], "strides": [0], "box": [64, 8], "swizzle": 128}
    assert len(encode_tensor_map(2, **valid)) == 128
    with pytest.raises(SimulationError, match=message):
        encode_tensor_map(2, **valid | change)


def test_the_simulator_imports_nothing_of_the_compiler():
    script = (
        "import sys, gemmc; before = set(sys.modules); import gemmc.simulator;"
        "print(*{name.split('.')[1] for name in set(sys.modules) - before if 'gemmc.' in name})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "simulator\n"


def test_each_warp_waits_for_the_kernel_before_it_reaches_global_memory():
    wait, store = "griddepcontrol.wait;", "st.global.u32 [%arg0], 1;"
    run(wait + store, zeros(1), threads=64)
    for body in (store + wait, f"setp.lt.u32 %p0, %t, 32; @%p0 {wait} {store}"):
        with pytest.raises(SimulationError, match="ahead of its own `griddepcontrol"):
            run(body, zeros(1), threads=64)
