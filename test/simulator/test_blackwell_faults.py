"""Deliberate faults in the compiler's Blackwell kernels, each of which must be caught."""

import functools
import re

import pytest
from support.products import STRIDED, Scaling, product

from gemmc.runtime import Error
from gemmc.simulator import Module, load_module

MX, NV = Scaling(1, 32, "e8m0"), Scaling(1, 16, "e4m3")
KERNELS = {
    "pair": (product("bf16", "bf16").but(STRIDED), "sm_100a", (128, 32, 64), (2, 1)),
    "mxfp8": (product("e4m3", "e5m2", MX, MX), "sm_100a", (128, 32, 128), (1, 1)),
    "nvfp4": (product("e2m1", "e2m1", NV, NV), "sm_100a", (128, 32, 128), (1, 1)),
    "sm120": (product("e2m1", "e2m1", MX, MX), "sm_120a", (128, 32, 128), (1, 1)),
}
WRONG = "elements of .* are wrong"


@functools.cache
def compiled(name):
    case, target, tile, cluster = KERNELS[name]
    config = {"tile": tile, "cluster": cluster, "stages": 2, "split_k": 1}
    return case.compile(target, config, max_sms=cluster[0])


def check(name):
    """One cluster takes three tiles of three k-tiles, so it reuses each stage and accumulator."""
    case, _, (rows, columns, depth), (ctas, _) = KERNELS[name]
    case.check(compiled(name), {"b": 1, "m": ctas * rows, "n": 3 * columns, "k": 3 * depth})


def dropped(opcode):
    return lambda ptx: re.sub(rf"{opcode}[^;]*;", "", ptx)


def replaced(old, new):
    return lambda ptx: re.sub(old, new, ptx)


def altered(opcode, position, operation, constant):
    """Applies `operation` to one operand of every such instruction, or to its address."""

    def alter(match):
        operands = re.findall(r"\{[^}]*\}|[^,\s]+", match[2])
        old = operands[position].strip("[]{}")
        operands[position] = operands[position].replace(old, "altered")
        return (
            f"{{ .reg .b{operation[-2:]} altered; {operation} altered, {old}, {constant}; "
            f"{match[1]} {', '.join(operands)}; }}"
        )

    return lambda ptx: re.sub(rf"({opcode}\S*)\s([^;]*);", alter, ptx)


MMA = "tcgen05.mma"
SUMS, A, B, SHAPE, A_SCALES, B_SCALES = range(6)
FAULTS = {
    "no fence before a sync": ("pair", dropped("tcgen05.fence::before"), "fence::before"),
    "no fence after a sync": ("pair", dropped("tcgen05.fence::after"), "fence::after"),
    "no proxy fence for scales": ("nvfp4", dropped("fence.proxy.async"), "tcgen05.cp.*no fence"),
    "no wait for a load": ("pair", dropped("tcgen05.wait::ld"), "while the tcgen05.ld"),
    "no commit": ("mxfp8", dropped("tcgen05.commit"), "deadlock"),
    "an arrival for a commit": (
        "mxfp8",
        replaced(r"tcgen05\.commit\S*", "mbarrier.arrive.shared.b64 _,"),
        "may still (read|use) it",
    ),
    "a commit to one CTA": ("pair", altered("tcgen05.commit", 1, "and.b16", 1), "deadlock"),
    "TMA unaware of the pair": ("pair", replaced(r"\.cta_group::2(?= \[%rd)", ""), "different"),
    "no cluster barrier": (
        "pair",
        replaced(r"barrier\.cluster\.arrive;\s*barrier\.cluster\.wait;", ""),
        "is freed while|is not allocated|has exited",
    ),
    "nothing freed": ("mxfp8", dropped("tcgen05.dealloc"), "exits with the tensor memory"),
    "wgmma's descriptor": ("pair", altered(MMA, B, "xor.b64", 1 << 46), "bit 46 must be 1"),
    "a wrong swizzle": ("pair", altered(MMA, B, "xor.b64", 4 << 61), WRONG),
    "a wrong leading offset": ("pair", altered(MMA, A, "and.b64", ~(0x3FFF << 16)), WRONG),
    "no transposition": (
        "pair",
        altered(MMA, SHAPE, "xor.b32", 1 << 15),
        WRONG + "|is read before",
    ),
    "a wrong type": ("mxfp8", altered(MMA, SHAPE, "xor.b32", 1 << 10), WRONG),
    "half the columns": ("mxfp8", altered(MMA, SHAPE, "sub.u32", 2 << 17), "uninitialised tensor"),
    "always accumulating": ("pair", replaced(rf"({MMA}.*), \S+;", r"\1, 1;"), "uninitialised"),
    "always the first scale": ("mxfp8", altered(MMA, SHAPE, "and.b32", ~(3 << 29)), WRONG),
    "a wrong type of scale": ("nvfp4", altered(MMA, SHAPE, "xor.b32", 1 << 23), WRONG),
    "a scale's column": ("nvfp4", altered(MMA, B_SCALES, "add.u32", 1), "uninitialised|" + WRONG),
    "swapped halves of a load": ("pair", altered("tcgen05.ld", 1, "xor.b32", 16 << 16), WRONG),
    "a scale's byte": ("sm120", altered("mma.sync", 6, "shr.b32", 8), WRONG),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_kernel_is_right_without_a_fault(name):
    check(name)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(fault, monkeypatch):
    name, break_, symptom = FAULTS[fault]
    ptx = compiled(name).ptx
    assert break_(ptx) != ptx
    broken, launch = load_module(break_(ptx)), Module.launch
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    monkeypatch.setattr(Module, "launch", lambda _, *rest, **named: launch(broken, *rest, **named))
    with pytest.raises((Error, AssertionError), match=symptom):
        check(name)
