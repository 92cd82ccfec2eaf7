"""Random products of any types, layouts and scalings for hypothesis, and presets that suit them."""

import itertools
from dataclasses import replace

from hypothesis import strategies as st
from support.fuzzing.searching import has_tensor_memory
from support.guarded import ROW_MAJOR, Layout
from support.products import NUMBER, RANGES, OperandCase, Product, Scaling

from gemmc import Error
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.plan import workload
from gemmc.dialect.plan.workload import (
    WHOLE,
    Access,
    Blocking,
    Contraction,
    K,
    M,
    N,
    Sizes,
    Workload,
)
from gemmc.passes.planning import best_candidate
from gemmc.runtime.dtypes import DTYPES

_FP8, _BYTES, _NIBBLES = ("e4m3", "e5m2"), ("i8", "u8"), ("i4", "u4")
_UNPACKED = ("f16", "bf16", "f32", "f64", *_FP8, *_BYTES)
_UP_TO_16_BITS = ("f16", "bf16", *_FP8, *_BYTES, *_NIBBLES, "e2m1")
# What each of two operands is drawn from.
_FAMILIES = [
    *((types, types) for types in (_FP8, _BYTES, _NIBBLES, ("b1",), _UNPACKED, _UP_TO_16_BITS)),
    (("f16", "bf16"), _UP_TO_16_BITS[2:]),
    (("f32",), ("f32",)),
    (("e2m1",), ("e2m1",)),
]
# The scales that tensor cores can apply.
_BLOCK_SCALES = dict.fromkeys(_FP8, ((32, "e8m0"),)) | {"e2m1": ((32, "e8m0"), (16, "e4m3"))}
_PRESET_CHOICES = {
    "rows": (16, 48, 64, 64, 128, 128, 192, 256),
    "columns": (8, 16, 24, 48, 64, 128, 192, 208, 256),
    "depth": (8, 16, 32, 48, 64, 96, 128, 128, 256, 512, 768),
    "warps": ((1, 1), (2, 2), (4, 1), (4, 1), (8, 1), (4, 2), (2, 4)),
    "stages": (1, 2, 3, 5),
    "cluster": ((1, 1), (1, 1), (2, 1), (1, 2), (2, 2)),
    "schedule": ("multistage", "cooperative", "pingpong"),
    "swap_ab": (False, True),
    "split_k": (1, 1, 2, 3, 7, "stream", "stream"),
}
_ATTEMPTS = 600

layouts = st.builds(
    Layout,
    order=st.sampled_from(["row", "column"]),
    align=st.sampled_from([16, 16, 16, 8, 4, 2, 1]),
    gap=st.integers(0, 9),
    skewed=st.sampled_from(["both", "address", "pitch"]),
)


@st.composite
def _scalings(draw, dtype, takes_zeros):
    rows = draw(st.sampled_from([1, 1, 128, None, 24, 512, 3]))
    depth = draw(st.sampled_from([128, None, 32, 16, 48, 256, 64]))
    types = ["f32", "f16", "bf16", "e4m3", "e8m0", *[NUMBER] * (rows is depth is None)]
    zeros = [None] * 5
    if takes_zeros:
        zeros += [NUMBER, "f16", "i32", "u8" if dtype.startswith("u") else "i8"]
    dtype, zero = draw(st.sampled_from(types)), draw(st.sampled_from(zeros))
    return Scaling(rows, depth, dtype, zero, draw(layouts))


@st.composite
def _operands(draw, dtype, other):
    takes_zeros = DTYPES[dtype].bits < 16 or not DTYPES[other].packed
    count = 0 if dtype in ("b1", "f64") else draw(st.sampled_from([0, 1, 1, 0, 2]))
    scalings = tuple(draw(_scalings(dtype, takes_zeros and not index)) for index in range(count))
    layout = draw(st.just(ROW_MAJOR) | layouts)
    return OperandCase(dtype, scalings, layout, draw(st.sampled_from([False, False, True])))


def _block_scalings(depth, dtype):
    plain = st.builds(lambda layout: Scaling(1, depth, dtype, layout=layout), layouts)
    return plain | st.just(Scaling(1, depth, dtype, swizzled=True))


@st.composite
def products(draw):
    lhs, rhs = (draw(st.sampled_from(types)) for types in draw(st.sampled_from(_FAMILIES)))
    a, b = draw(_operands(lhs, rhs)), draw(_operands(rhs, lhs))
    kinds = _BLOCK_SCALES.get(lhs, ()) if _BLOCK_SCALES.get(lhs) == _BLOCK_SCALES.get(rhs) else ()
    if scales := draw(st.sampled_from([*kinds, None])):
        a, b = (replace(x, scalings=(draw(_block_scalings(*scales)),)) for x in (a, b))
    types, options = {a.dtype, b.dtype}, [{}, {}]
    # Zero points and nested scales need more bits than f16 sums have.
    suits_f16 = all(len(x.scalings) < 2 and not any(s.zero for s in x.scalings) for x in (a, b))
    if "b1" in types:
        options = [{"op": "xor_popc"}, {"op": "and_popc"}]
    elif "f64" not in types and not types <= RANGES.keys():
        if types <= set(_FP8):
            options.append({"fast_accum": True})
        if "f32" in types:
            options.append({"precision": "tf32"})
        if types <= {"f16", *_FP8} and suits_f16:
            options.append({"acc": "f16"})
    counts = [None, None, 261, 77, 1] if any(DTYPES[t].packed for t in types) else [None]
    case = Product(a, b, draw(st.sampled_from(options)), draw(st.sampled_from(counts)))
    return case.mirrored() if draw(st.booleans()) else case


def legal_preset(case, target, rng, accumulators=(1, 1), is_split=False, gathered=None, **fields):
    """Empty at times, and whenever none is found: then the compiler chooses.

    An index picks from the operand on the side that is `gathered`. `fields` are further ones of
    the workload.
    """
    per_byte = max(DTYPES[operand.dtype].per_byte for operand in (case.a, case.b))
    tail_bits = (case.count or 0) % per_byte * 8 // per_byte
    parts = accumulators if is_split else (1, 1)
    operands = _access(case.a, M, parts[0]), _access(case.b, N, parts[1])
    operands = [replace(x, gathered=side == gathered) for side, x in enumerate(operands)]
    problem = Workload(
        tuple(Contraction(*operands, at) for at in itertools.product(*map(range, accumulators))),
        (),
        (Access(case.dtype, (M, N)),),
        product=workload.Product(case.dtype, **case.options, tail_bits=tail_bits),
        **fields,
    )
    fixed = {"atom": rng.choice(["wgmma", "wgmma", "wgmma", "mma"])}
    if has_tensor_memory(target) and fixed["atom"] == "wgmma":
        fixed = {"atom": "tcgen05", "schedule": "cooperative", "rows": rng.choice([128, 128, 256])}
    elif TARGETS[target].max_cluster == 1:
        fixed = {"cluster": (1, 1)} | (
            {} if TARGETS[target].has_tma else {"schedule": "multistage"}
        )
    for _ in range(_ATTEMPTS * (rng.random() < 0.85)):
        preset = {name: rng.choice(values) for name, values in _PRESET_CHOICES.items()} | fixed
        preset["tile"] = tuple(map(preset.pop, ("rows", "columns", "depth")))
        try:
            best_candidate(problem, Sizes(), TARGETS[target], preset)
        except Error:
            continue
        return preset
    return {}


def _access(operand, axis, parts):
    blockings = tuple(
        Blocking(
            *("f32" if s.dtype == NUMBER else s.dtype, s.rows or WHOLE, s.depth or WHOLE),
            has_zeros=bool(s.zero),
            depth_run=s.layout.align * (s.rows == 1 and s.layout.order == "row"),
        )
        for s in operand.scalings
    )
    axes = (axis, K) if operand.layout.order == "row" else (K, axis)
    align = max(operand.layout.align, DTYPES[operand.dtype].bytes)
    return Access(operand.dtype, axes, align, blockings, parts=parts)
