"""mma.sync and wgmma in every type, against fragment layouts written as CuTe writes them."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.kernels.ptx import aligned, kernel, run, zeros

from gemmc.simulator import SimulationError, load_module

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
FP8, INT8, INT4 = ("e4m3", "e5m2"), ("s8", "u8"), ("s4", "u4")


def bits(type_):
    return 8 * np.dtype(FLOATS[type_]).itemsize if type_ in FLOATS else int(type_[1:])


def sample(type_, *shape):
    """Integers over their whole range, and floats whose sums are exact even in f16."""
    random = np.random.default_rng(shape)
    if type_ in FLOATS:
        return random.integers(-4, 5, shape) / 2
    width = min(bits(type_), 20)
    return random.integers(0, 2**width, shape) - (type_[0] == "s") * 2 ** (width - 1)


def packed(values, type_):
    """The bytes of each row, lowest bits first."""
    if type_ in FLOATS:
        return np.ascontiguousarray(values, FLOATS[type_]).view(np.uint8)
    digits = values[..., None] >> np.arange(bits(type_)) & 1
    return np.packbits(digits.reshape(len(values), -1), axis=1, bitorder="little")


def by_thread(matrix, run_length):
    """A row for each thread, for a matrix of which a warp holds 8 or 16 rows."""
    rows, columns = matrix.shape
    runs = columns // (4 * run_length)
    modes = [
        # The thread: its place in its group, its group and its warp.
        (4, rows * run_length), (8, 1), (max(rows // 16, 1), 16),
        # The value: its place in its run, its half of the rows and its run.
        (run_length, rows), (min(rows // 8, 2), 8), (runs, 4 * rows * run_length),
    ]  # fmt: skip
    shape, strides = zip(*modes, strict=True)
    index = np.dot(strides, np.unravel_index(np.arange(matrix.size), shape, order="F"))
    return matrix.ravel("F")[index].reshape(-1, 32 * shape[2]).T


class Registers:
    """A fragment called `name`, which lies thread by thread at argument number `argument`."""

    def __init__(self, name, argument, type_, matrix, run_length=None):
        width = max(bits(type_), 32)
        self.data = aligned(packed(by_thread(matrix, run_length or width // bits(type_)), type_))
        pitch = self.data.shape[1]
        places = {f"{name}{i}": f"[{name}_at+{i * width // 8}]" for i in range(8 * pitch // width)}
        self.list = "{" + ", ".join(places) + "}"
        declare = f""".reg .b{width} {name}<{len(places)}>; .reg .b64 {name}_at;
          mad.wide.u32 {name}_at, %t, {pitch}, %arg{argument};"""
        self.load = declare + "".join(
            f"ld.global.b{width} {register}, {at};" for register, at in places.items()
        )
        self.store = "".join(f"st.global.b{width} {at}, {r};" for r, at in places.items())

    def assert_holds(self, type_, matrix):
        found = self.data.view(FLOATS.get(type_, np.int32))
        np.testing.assert_array_equal(found, by_thread(matrix, 2))


def mma(types, a, b, c, suffix=""):
    """Gives the registers of D."""
    d_type, a_type, b_type = types
    x, y = Registers("a", 0, a_type, a), Registers("b", 1, b_type, b)
    z = Registers("c", 2, d_type, c, 2)
    body = f"""{x.load} {y.load} {z.load}
      mma.sync.aligned.m{len(a)}n8k{a.shape[1]}.row.col.{".".join(types)}.{d_type}{suffix}
        {z.list}, {x.list}, {y.list}, {z.list};
      {z.store}"""
    run(body, x.data, y.data, z.data)
    return z


def mixes(sums, factors):
    return list(itertools.product(sums, factors, factors))


MMAS = [
    (types, m, k)
    for all_types, shapes in [
        (mixes(["f16", "f32"], ["f16"]) + mixes(["f32"], ["bf16"]), [(16, 8), (16, 16)]),
        (mixes(["f32"], ["tf32"]), [(16, 4), (16, 8)]),
        (mixes(["f64"], ["f64"]), [(8, 4), (16, 4), (16, 8), (16, 16)]),
        (mixes(["f16", "f32"], FP8), [(16, 16), (16, 32)]),
        (mixes(["s32"], INT8), [(8, 16), (16, 16), (16, 32)]),
        (mixes(["s32"], INT4), [(8, 32), (16, 32), (16, 64)]),
    ]
    for types, (m, k) in itertools.product(all_types, shapes)
]


def name(value):
    return ".".join(value) if isinstance(value, tuple) else None


@pytest.mark.parametrize(("types", "m", "k"), MMAS, ids=name)
def test_mma(types, m, k):
    c, a, b = sample(types[0], m, 8), sample(types[1], m, k), sample(types[2], 9, k)[1:]
    mma(types, a, b, c).assert_holds(types[0], a @ b.T + c)


@pytest.mark.parametrize(("m", "k"), [(8, 128), (16, 128), (16, 256)])
@pytest.mark.parametrize(("op", "function"), [("and", np.bitwise_and), ("xor", np.bitwise_xor)])
def test_mma_counts_bits(op, function, m, k):
    c, a, b = sample("s32", m, 8), sample("b1", m, k), sample("b1", 9, k)[1:]
    d = mma(("s32", "b1", "b1"), a, b, c, f".{op}.popc")
    d.assert_holds("s32", function(a[:, None], b).sum(axis=2) + c)


def test_f64_keeps_all_its_bits():
    a, b, c = sample("f64", 8, 4) + 2.0**-40, sample("f64", 8, 4), sample("f64", 8, 8)
    mma(("f64",) * 3, a, b, c).assert_holds("f64", a @ b.T + c)


def descriptor(register, offset):
    """Of an unswizzled K-major operand."""
    fields = 128 >> 4 << 16 | 256 >> 4 << 32
    return f"""add.u32 %r0, %smem, {offset}; shr.u32 %r0, %r0, 4;
      cvt.u64.u32 {register}, %r0; or.b64 {register}, {register}, {fields};"""


def core_matrices(matrix, type_):
    return packed(matrix, type_).reshape(-1, 8, 2, 16).swapaxes(1, 2).ravel()


FENCE = "wgmma.fence.sync.aligned;"
COMMIT = "wgmma.commit_group.sync.aligned;"
WAIT = "wgmma.wait_group.sync.aligned 0;"


def wgmma(types, a, b, c, in_registers=False, suffix="", scale_d="1", times=1, edit=("", "")):
    """Gives the registers of D. %p1 is true and %p2 is false. The last kilobyte is unwritten."""
    d_type, a_type, b_type = types
    image = zeros(4096, np.uint8)
    image[:2048], image[2048:][: 32 * len(b)] = core_matrices(a, a_type), core_matrices(b, b_type)
    x, z = Registers("a", 1, a_type, a), Registers("c", 2, d_type, c, 2)
    signs = "" if d_type == "s32" else ", 1, 1"
    transpositions = ", 0" * (2 - in_registers) if bits(a_type) == 16 else ""
    instruction = f"""
      wgmma.mma_async.sync.aligned.m64n{len(b)}k{a.shape[1]}.{".".join(types)}{suffix}
        {z.list}, {x.list if in_registers else "%d1"}, %d2, {scale_d}{signs}{transpositions};"""
    body = f"""{x.load} {z.load}
      mad.lo.u32 %r0, %t, 32, %smem; mad.wide.u32 %d0, %t, 32, %arg0;
      cp.async.cg.shared.global [%r0], [%d0], 16; cp.async.cg.shared.global [%r0+16], [%d0+16], 16;
      cp.async.wait_all; fence.proxy.async; bar.sync 0;
      {descriptor("%d1", 0)} {descriptor("%d2", 2048)} mov.pred %p1, -1; mov.pred %p2, 0;
      {FENCE} {instruction * times} {COMMIT} {WAIT}
      {z.store}"""
    assert edit[0] in body
    run(body.replace(*edit), image, x.data, z.data, threads=128, shared=5120)
    return z


WGMMAS = [
    *mixes(["f16", "f32"], ["f16"]),
    *mixes(["f32"], ["bf16"]),
    *mixes(["f32"], ["tf32"]),
    *mixes(["f16", "f32"], FP8),
    *mixes(["s32"], INT8),
    *mixes(["s32"], ["b1"]),
]


def operands(types):
    """A, the transpose of B, and C."""
    k = 256 // bits(types[1])
    return sample(types[1], 64, k), sample(types[2], 24, k), sample(types[0], 64, 24)


@pytest.mark.parametrize("in_registers", [False, True], ids=["shared", "registers"])
@pytest.mark.parametrize("types", WGMMAS, ids=name)
def test_wgmma(types, in_registers):
    a, b, c = operands(types)
    d = wgmma(types, a, b, c, in_registers, ".and.popc" * (types[1] == "b1"), times=2)
    d.assert_holds(types[0], 2 * a @ b.T + c)


HALF, BYTES = ("f32", "f16", "f16"), ("s32", "s8", "u8")


@pytest.mark.parametrize(("signs", "sign"), [("-1, 1", -1), ("1, -1", -1), ("-1, -1", 1)])
def test_wgmma_negates(signs, sign):
    types = ("f32", "e4m3", "e5m2")
    a, b, c = operands(types)
    d = wgmma(types, a, b, c, True, edit=("1, 1, 1;", f"1, {signs};"))
    d.assert_holds("f32", sign * a @ b.T + c)


def test_with_a_in_registers_the_one_transposition_is_b_s():
    a, b, c = sample("f16", 64, 16), sample("f16", 8, 16), sample("f32", 64, 8)
    transposed = np.hstack([b[:, :8].T, b[:, 8:].T])
    wgmma(HALF, a, transposed, c, True, edit=("1, 1, 0;", "1, 1, 1;")).assert_holds(
        "f32", a @ b.T + c
    )


UNINITIALISED = "ld.shared.b32 {}, [%smem+4096];" + FENCE


@pytest.mark.parametrize("types", [("f16", "f16", "f16"), BYTES], ids=name)
@pytest.mark.parametrize(("true", "false"), [("1", "0"), ("%p1", "%p2")])
def test_a_false_scale_d_discards_the_accumulator(types, true, false):
    a, b, c = operands(types)
    spoil = (FENCE, UNINITIALISED.format("c0"))
    garbage = c * np.nan if types[0] == "f16" else c
    wgmma(types, a, b, garbage, scale_d=false, edit=spoil).assert_holds(types[0], a @ b.T)
    wgmma(types, a, b, c, scale_d=true).assert_holds(types[0], a @ b.T + c)
    with pytest.raises(SimulationError, match="uninitialised shared memory"):
        wgmma(types, a, b, c, scale_d=true, edit=spoil)


OVERWRITTEN = ".* a register of A is overwritten before the wait for the wgmma"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (COMMIT, COMMIT + "mov.b32 a3, 0;", "mov.b32" + OVERWRITTEN),
        (COMMIT, "ld.shared.v2.b32 {a0, a1}, [%smem];" + COMMIT, "ld.shared" + OVERWRITTEN),
        (WAIT, WAIT.replace("0", "1") + "not.b32 a0, a0;", "not.b32" + OVERWRITTEN),
        (FENCE, UNINITIALISED.format("a1"), "uninitialised shared memory"),
    ],
    ids=["move", "load", "pending group", "uninitialised"],
)
def test_broken_register_operand(old, new, message):
    with pytest.raises(SimulationError, match=message):
        wgmma(BYTES, *operands(BYTES), True, edit=(old, new))


def test_a_s_registers_are_free_once_their_group_is_complete():
    a, b, c = operands(BYTES)
    later = COMMIT + WAIT.replace("0", "1") + "mov.b32 a0, 0;"
    wgmma(BYTES, a, b, c, True, edit=(WAIT, later)).assert_holds("s32", a @ b.T + c)


BOTH = pytest.mark.parametrize(("multiply", "m"), [(mma, 16), (wgmma, 64)])


@BOTH
@pytest.mark.parametrize("suffix", ["", ".satfinite"])
def test_integer_sums_wrap_or_saturate(multiply, m, suffix):
    a, b = sample("s8", m, 32), sample("u8", 8, 32)
    c = np.where(sample("b1", m, 8), 2**31 - 9, 9 - 2**31)
    exact = a @ b.T + c
    expected = exact.clip(-(2**31), 2**31 - 1) if suffix else exact.astype(np.int32)
    assert (expected != exact).any()
    multiply(BYTES, a, b, c, suffix=suffix).assert_holds("s32", expected)


@BOTH
def test_tf32_ignores_the_low_13_bits(multiply, m):
    a, b = np.full((m, 8), 1 + 2**-9 - 2**-23), np.ones((8, 8))
    d = multiply(("f32", "tf32", "tf32"), a, b, np.zeros((m, 8)))
    d.assert_holds("f32", np.full((m, 8), 8 + 2**-7))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_fp8_wgmma_truncates_its_sum_to_14_bits(sign):
    """Each instruction adds 1.75 to a sum whose last bit is worth 1."""
    a, b = np.full((64, 32), sign * 1.75), np.full((8, 32), 2**-5)
    c = np.full((64, 8), sign * 2**13)
    wgmma(("f32", "e4m3", "e4m3"), a, b, c, times=4).assert_holds("f32", c + sign * 4)


FOUR = "{%r0, %r1, %r2, %r3}"


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("mma.m16n8k16.row.col.f16.bf16.bf16.f16", "no mma is known"),
        ("mma.m16n8k32.row.col.s32.s8.u4.s32", "no mma is known"),
        ("mma.m16n8k256.row.col.s32.b1.b1.s32", r"expected one of \.popc"),
        ("wgmma.mma_async.m64n40k32.s32.s8.s8", "no wgmma is known"),
        ("wgmma.mma_async.m64n8k256.s32.b1.b1.xor.popc", r"expected one of \.and"),
        (f"wgmma.mma_async.m64n8k32.s32.s8.s8 {FOUR}, %d0, %d0, 1, 1, 1", "expected 4 operands"),
        (f"wgmma.mma_async.m64n8k8.f32.tf32.tf32 {FOUR}, %d0, %d0, 1", "expected 6 operands"),
    ],
)
def test_what_the_isa_lacks_is_refused(instruction, message):
    with pytest.raises(SimulationError, match=message):
        load_module(kernel(f"{instruction};"))


# CUTLASS's layouts of wgmma.sp's metadata, which mma.sp shares.
# As CuTe's (extent, stride), the thread's modes and then the value's, into a column-major 16 x K.
METADATA_MODES = {
    32: [(2, 16 * 16), (2, 0), (8, 1), (16, 16), (2, 8)],
    64: [(2, 8), (2, 32 * 16), (8, 1), (32, 16)],
}


def words_of(positions, k):
    """Each lane's register, from the two positions in each four. An element has one bit of it."""
    nibbles = positions[..., 0] | positions[..., 1] << 2
    bits = (nibbles[..., None] >> np.arange(4) & 1).reshape(16, k)
    shape, strides = zip(*METADATA_MODES[k], strict=True)
    index = np.dot(strides, np.unravel_index(np.arange(32 * 32), shape, order="F"))
    return (bits.ravel("F")[index].reshape(32, 32).T << np.arange(32)).sum(1).astype(np.uint32)


def sparse_mma(type_, sums, kept, b, words, selector):
    k = b.shape[1]
    x, y = Registers("a", 0, type_, kept), Registers("b", 1, type_, b)
    z = Registers("c", 2, sums, np.zeros((16, 8), int), 2)
    body = f"""{x.load} {y.load} {z.load}
      .reg .b64 e_at; .reg .b32 e;
      mad.wide.u32 e_at, %t, 4, %arg3; ld.global.b32 e, [e_at];
      mma.sp::ordered_metadata.sync.aligned.m16n8k{k}.row.col.{sums}.{type_}.{type_}.{sums}
        {z.list}, {x.list}, {y.list}, {z.list}, e, {selector};
      {z.store}"""
    run(body, x.data, y.data, z.data, aligned(words))
    return z


@pytest.mark.parametrize(
    ("type_", "sums", "k", "selector"),
    [("f16", "f32", 32, 0), ("bf16", "f32", 32, 1), ("s8", "s32", 64, 0)],
)
def test_the_metadata_places_the_kept_elements(type_, sums, k, selector):
    ranks = np.random.default_rng(0).random((16, k // 4, 4)).argsort(-1)
    positions, kept, b = np.sort(ranks[..., :2]), sample(type_, 16, k // 2), sample(type_, 8, k)
    dense = np.zeros(ranks.shape)
    np.put_along_axis(dense, positions, kept.reshape(positions.shape), -1)
    words = words_of(positions, k)
    if k == 32:
        words[np.arange(32) // 2 % 2 != selector] = 0
    found = sparse_mma(type_, sums, kept, b, words, selector)
    found.assert_holds(sums, dense.reshape(16, k) @ b.T)


def test_positions_that_do_not_ascend_are_a_fault():
    words = np.full(32, 0x4444_4444, np.uint32)
    words[5] = 0x4444_4414
    with pytest.raises(SimulationError, match="illegal metadata 0b0001 for row 1, from k = 20"):
        sparse_mma("f16", "f32", sample("f16", 16, 16), sample("f16", 8, 32), words, 0)
